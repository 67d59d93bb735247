import { once } from 'node:events';
import { createWebSocketStream, type WebSocket, WebSocketServer } from 'ws';
import { authorize } from '../control/grants.js';
import { WeftError } from '../resources/errors.js';
import { MAX_FRAME_BYTES } from '../resources/session-frames.js';
import type { Call, Streamed, Upgraded } from './operation.js';
import type { HeaderList } from './replies.js';

const RECHECK_MS = 1000;
const PING_MS = 15_000;

/** Sends streamed replies and holds WebSockets, for as long as the caller's token and grant hold. */
export class Streams {
  #open = 0;
  readonly #openBy = new Map<string, number>();

  get open(): number {
    return this.#open;
  }

  /** Throws only while an error can still be the answer. */
  send(call: Call, reply: Streamed, headers: HeaderList): Promise<void> {
    const { incoming, outgoing } = call;
    return this.#whileAllowed(call, async (signal) => {
      try {
        const chunks = await reply.open(signal);
        outgoing.writeHead(200, [...headers, 'content-type', reply.contentType]).flushHeaders();
        for await (const chunk of incoming.method === 'HEAD' ? [] : chunks) {
          if (signal.aborted) break;
          if (!outgoing.write(chunk)) await once(outgoing, 'drain', { signal });
        }
        signal.throwIfAborted();
        outgoing.end();
      } catch (error) {
        if (!outgoing.headersSent) throw error;
        // A broken connection is the only way left to say that the stream is not whole.
        outgoing.destroy();
      }
    });
  }

  /** Resolves once the WebSocket is open. The conversation goes on after that. */
  upgrade(call: Call, reply: Upgraded): Promise<void> {
    const { incoming } = call;
    return new Promise((opened, refuse) => {
      const handshake = (signal: AbortSignal): Promise<WebSocket> =>
        new Promise((resolve, reject) => {
          const fail = (why: string): void =>
            reject(new WeftError('bad_request', `this route needs a WebSocket: ${why}`));
          if (signal.aborted || !/upgrade/i.test(incoming.headers.connection ?? ''))
            return fail('the request asks for no upgrade');
          signal.addEventListener('abort', () => fail('the caller has left'));
          const server = new WebSocketServer({ noServer: true, clientTracking: false, maxPayload: MAX_FRAME_BYTES });
          server
            .on('wsClientError', ({ message }) => fail(message))
            .handleUpgrade(incoming, incoming.socket, Buffer.alloc(0), resolve);
        });
      this.#whileAllowed(call, async (signal) => {
        const socket = await handshake(signal);
        opened();
        // A caller that vanished shows only when something is sent to it.
        const pings = setInterval(() => socket.ping(), PING_MS);
        const stream = createWebSocketStream(socket, {
          readableObjectMode: true,
          readableHighWaterMark: 2,
          decodeStrings: false,
        }).on('error', () => {});
        await reply.converse(stream, signal).finally(() => {
          clearInterval(pings);
          stream.end();
          // The caller's goodbye may be behind input that nobody will read.
          socket.removeAllListeners('message').resume();
        });
      }).catch(refuse);
    });
  }

  async #whileAllowed(call: Call, work: (signal: AbortSignal) => Promise<void>): Promise<void> {
    const { services, incoming, outgoing, token, identity, need } = call;
    const { view, tokens, config } = services;
    if (this.#open >= config.limits.watches)
      throw new WeftError('unavailable', 'this gateway has too many open streams');
    const owner = need.project ?? identity.user;
    const count = (change: number): void => {
      this.#open += change;
      const own = (this.#openBy.get(owner) ?? 0) + change;
      if (own > 0) this.#openBy.set(owner, own);
      else this.#openBy.delete(owner);
    };
    if (!identity.admin && (this.#openBy.get(owner) ?? 0) >= config.limits.watches / 4)
      throw new WeftError('too_many_requests', `${owner} has a quarter of this gateway's streams open already`);
    const ended = new AbortController();
    const end = (): void => ended.abort();
    const recheckGrant = (): void => {
      try {
        authorize(view, identity, need);
      } catch {
        end();
      }
    };
    const stopListening = view.changed.listen(
      (commit) =>
        commit?.changes.some(({ table }) => table === 'projects' || table === 'api-keys') === false || recheckGrant(),
    );
    const timer = setInterval(() => tokens.verify(token).catch(end), RECHECK_MS);
    outgoing.on('close', end);
    if (outgoing.destroyed || incoming.socket.destroyed) end();
    count(1);
    try {
      await work(ended.signal);
    } finally {
      count(-1);
      end();
      stopListening();
      clearInterval(timer);
    }
  }
}
