// A gateway's connections to one host's proxy, and whether that host answers.

import { once } from 'node:events';
import * as http2 from 'node:http2';
import { connect, type SecureContext, type TLSSocket } from 'node:tls';
import { Pool } from 'undici';
import { hostCertificateName } from '../resources/addressing.js';
import { messageOf } from '../resources/errors.js';
import { valueIn } from '../rpc/header-lists.js';
import { MOST_HEADER_BYTES, wire } from '../rpc/proxy-wire.js';
import { checkPeer } from '../rpc/transport.js';
import type { Endpoint } from '../runtime/listen.js';
import type { Log } from '../runtime/log.js';
import { HostExchange, type ProxyRequest, type Upgraded, type Word } from './host-exchange.js';
import type { Answer } from './paths.js';

/** Silence is counted in ticks, so that a gateway that was held up itself does not blame the host. */
const TICK_MS = 250;
const PING_AFTER_TICKS = 4;
const AVOID_AFTER_TICKS = 12;
const IDLE_MS = 60_000;
/** nghttp2 ends a whole session after a thousand quick resets, and one tenant's callers could send those. */
const STREAMS_PER_SESSION = 500;
const SESSION_MEGABYTES = 256;

export interface HostAddress extends Endpoint {
  name: string;
  keyHash: string;
}

interface LinkOptions {
  secureContext(): SecureContext;
  slowness: number;
  /** After this much silence, its calls fail. */
  lostAfterMs: number;
  log: Log;
  /** `answers` has changed. */
  onChange(): void;
}

interface Session {
  ready: Promise<http2.ClientHttp2Session>;
  started: number;
  open: number;
}

export class HostLink {
  /** While false, it gets no calls. */
  answers = true;
  #pool: Pool;
  #session: Session | undefined;
  readonly #sockets = new Set<TLSSocket>();
  readonly #asks = new Set<AbortController>();
  #busy = 0;
  #silentTicks = 0;
  #pinging = false;
  #retired = false;
  #watch: NodeJS.Timeout | undefined;

  constructor(
    readonly host: HostAddress,
    private readonly options: LinkOptions,
  ) {
    // The scheme is http, or undici would connect anew for each call whose Host header differs.
    this.#pool = new Pool('http://localhost', {
      connect: (_, done) =>
        void this.#dial('http/1.1').then(
          (socket) => done(null, socket),
          (error) => done(error, null),
        ),
      headersTimeout: 0,
      bodyTimeout: 0,
      keepAliveTimeout: IDLE_MS,
      maxHeaderSize: 2 * MOST_HEADER_BYTES,
    });
  }

  /** `onOver` is called once in any case. */
  send(request: ProxyRequest, onOver: (broken: boolean) => void): Promise<Answer | Upgraded | Word> {
    this.#begin();
    const witness = {
      onHeard: this.#heard,
      onOver: (broken: boolean): void => {
        this.#end();
        onOver(broken);
      },
    };
    return new Promise((resolve, reject) => new HostExchange(request, witness, resolve, reject).start(this.#pool));
  }

  /** For what is not a call. It never fails, and ends when the host is avoided. */
  async ask(what: 'reserve' | 'release' | 'ping', headers: string[] = []): Promise<Word> {
    const asking = new AbortController();
    const timer = setTimeout(() => asking.abort(), this.options.lostAfterMs);
    if (what !== 'ping') this.#asks.add(asking);
    const request = { method: 'GET', path: '/', headers: [wire.ask, what, ...headers], signal: asking.signal };
    const reply = await this.send(request, () => {}).catch(() => undefined);
    clearTimeout(timer);
    this.#asks.delete(asking);
    if (reply && 'outcome' in reply) return reply;
    if (reply && 'body' in reply) reply.body.destroy();
    return { outcome: 'unreachable', headers: [] };
  }

  /** Undefined if nothing could be sent. */
  async openStream(
    headers: http2.OutgoingHttpHeaders,
    signal: AbortSignal,
  ): Promise<http2.ClientHttp2Stream | undefined> {
    if (!this.#session || this.#session.started >= STREAMS_PER_SESSION) this.#session = this.#newSession();
    const shared = this.#session;
    shared.started++;
    shared.open++;
    this.#begin();
    const session = await shared.ready.catch(() => undefined);
    const leave = (): void => {
      this.#end();
      if (--shared.open === 0 && shared.started >= STREAMS_PER_SESSION) session?.close();
    };
    let stream: http2.ClientHttp2Stream | undefined;
    try {
      if (session && !session.closed && !session.destroyed)
        stream = session.request(headers, { endStream: false, signal });
      else if (this.#session === shared) this.#session = undefined;
    } finally {
      if (!stream) leave();
    }
    return stream?.on('error', () => {}).once('close', leave);
  }

  /** Until it answers a ping. */
  avoid(cause: string): void {
    if (!this.answers || this.#retired) return;
    this.answers = false;
    this.options.log.warn({ host: this.host.name, cause }, "a host's proxy does not answer");
    this.#keepWatch();
    // The calls that wait for these have not been sent, and can go elsewhere.
    for (const socket of this.#sockets) if (!socket.authorized) socket.destroy(new Error(cause));
    for (const asking of this.#asks) asking.abort();
    this.options.onChange();
  }

  /** It gets no more calls, and closes after the last. */
  retire(): void {
    this.#retired = true;
    if (this.#busy === 0) this.close();
  }

  close(): void {
    this.#retired = true;
    clearInterval(this.#watch);
    this.#pool.destroy().catch(() => {});
    this.#cutOff('the gateway has closed the connection');
  }

  readonly #heard = (): void => {
    this.#silentTicks = 0;
  };

  #begin(): void {
    this.#busy++;
    this.#keepWatch();
  }

  #end(): void {
    // Later, since undici is in the middle of that call.
    if (--this.#busy === 0 && this.#retired) setImmediate(() => this.#busy === 0 && this.close());
  }

  #keepWatch(): void {
    this.#watch ??= setInterval(() => this.#tick(), TICK_MS * this.options.slowness).unref();
  }

  #tick(): void {
    if (this.#busy === 0 && (this.answers || this.#retired)) {
      clearInterval(this.#watch);
      this.#watch = undefined;
      this.#silentTicks = 0;
      return;
    }
    const silentMs = ++this.#silentTicks * TICK_MS * this.options.slowness;
    if (this.#silentTicks >= AVOID_AFTER_TICKS) this.avoid('it is silent');
    if (silentMs >= this.options.lostAfterMs) {
      this.#silentTicks = 0;
      this.#cutOff('it is silent');
    }
    if (!this.#pinging && (this.#silentTicks >= PING_AFTER_TICKS || !this.answers)) void this.#ping();
  }

  async #ping(): Promise<void> {
    this.#pinging = true;
    const { outcome } = await this.ask('ping');
    this.#pinging = false;
    if (outcome !== 'done' || this.answers) return;
    this.answers = true;
    this.options.log.info({ host: this.host.name }, "a host's proxy answers again");
    this.options.onChange();
  }

  #cutOff(cause: string): void {
    for (const socket of this.#sockets) socket.destroy(new Error(cause));
  }

  async #dial(protocol: 'h2' | 'http/1.1'): Promise<TLSSocket> {
    const { name, keyHash, address, port } = this.host;
    const socket = connect({
      host: address,
      port,
      secureContext: this.options.secureContext(),
      ALPNProtocols: [protocol],
      checkServerIdentity: (_, certificate) => checkPeer(certificate, { name: hostCertificateName(name), keyHash }),
    });
    this.#sockets.add(socket);
    socket.on('error', () => {}).once('close', () => this.#sockets.delete(socket));
    try {
      await once(socket.setNoDelay(), 'secureConnect');
    } catch (error) {
      this.avoid(messageOf(error));
      throw error;
    }
    this.#heard();
    return socket;
  }

  #newSession(): Session {
    const open = async (): Promise<http2.ClientHttp2Session> => {
      const socket = await this.#dial('h2');
      const session = http2.connect('http://localhost', {
        createConnection: () => socket,
        maxSessionMemory: SESSION_MEGABYTES,
        maxHeaderListPairs: 1024,
        settings: { enablePush: false },
      });
      return session.on('error', () => {}).once('close', forget);
    };
    const forget = (): void => {
      if (this.#session === shared) this.#session = undefined;
    };
    const shared = { ready: open(), started: 0, open: 0 };
    return shared;
  }
}

/** What the host said went wrong. */
export function detailOf({ outcome, headers }: Word): string {
  return new URLSearchParams(`detail=${valueIn(headers, wire.detail) ?? outcome}`).get('detail')?.slice(0, 300) ?? '';
}
