import { once } from 'node:events';
import { authorize } from '../control/grants.js';
import { WeftError } from '../resources/errors.js';
import type { Call, Streamed } from './operation.js';

const RECHECK_MS = 1000;

/** Sends streamed replies, for as long as the caller's token and grant hold. */
export class Streams {
  #open = 0;

  get open(): number {
    return this.#open;
  }

  /** Throws only while an error can still be the answer. */
  async send(call: Call, reply: Streamed, headers: Record<string, string>): Promise<void> {
    const { services, incoming, outgoing, token, identity, need } = call;
    const { view, tokens, config } = services;
    if (this.#open >= config.limits.watches)
      throw new WeftError('unavailable', 'this gateway has too many open streams');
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
      (commit) => commit?.changes.some(({ table }) => table === 'projects') === false || recheckGrant(),
    );
    const timer = setInterval(() => tokens.verify(token).catch(end), RECHECK_MS);
    outgoing.on('close', end);
    if (outgoing.destroyed || incoming.socket.destroyed) end();
    this.#open++;
    try {
      const chunks = await reply.open(ended.signal);
      outgoing.writeHead(200, { ...headers, 'content-type': reply.contentType }).flushHeaders();
      for await (const chunk of incoming.method === 'HEAD' ? [] : chunks) {
        if (ended.signal.aborted) break;
        if (!outgoing.write(chunk)) await once(outgoing, 'drain', { signal: ended.signal });
      }
      ended.signal.throwIfAborted();
      outgoing.end();
    } catch (error) {
      if (!outgoing.headersSent) throw error;
      // A broken connection is the only way left to say that the stream is not whole.
      outgoing.destroy();
    } finally {
      this.#open--;
      end();
      stopListening();
      clearInterval(timer);
    }
  }
}
