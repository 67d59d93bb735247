// The kept-alive connections to providers and peers.

import { type buildConnector, Client, Pool } from 'undici';
import { codeOf } from '../resources/errors.js';
import type { Outbound } from '../runtime/outbound.js';
import type { ModelAnswer } from './model-call.js';
import { exchange, type RemoteRequest, Unanswered } from './remote-exchange.js';

/** Under the minute after which many load balancers drop a connection. A server's own hint takes its place. */
const KEEP_ALIVE_MS = 30_000;
/** A connection that was dead already fails within a round trip. After that, the server has probably begun the work. */
const STALE_WITHIN_MS = 2000;
const CLOSED = new Set<unknown>(['UND_ERR_SOCKET', 'ECONNRESET', 'EPIPE']);
const SETTINGS = { keepAliveTimeout: KEEP_ALIVE_MS, headersTimeout: 0, bodyTimeout: 0 };

export interface Endpoint {
  /** The same for all that can share connections. */
  id: string;
  origin: string;
  ca: string | undefined;
  /** With no slash at its end. */
  base: string;
  search: string;
}

export function endpointOf(url: string, ca: string | undefined): Endpoint {
  const { origin, pathname, search } = new URL(url);
  return { id: `${origin} ${ca ?? ''}`, origin, ca, base: pathname.replace(/\/+$/, ''), search };
}

export class RemoteLinks {
  readonly #links = new Map<string, { pool: Pool; connect: buildConnector.connector }>();
  /** The errors of connections that had been answered on before. */
  readonly #afterUse = new WeakSet<Error>();
  #turn: Promise<void> | undefined;

  constructor(
    private readonly outbound: Outbound,
    private readonly slowness: number,
  ) {}

  async request(endpoint: Endpoint, request: RemoteRequest): Promise<ModelAnswer> {
    const { pool, connect } = this.#links.get(endpoint.id) ?? this.#open(endpoint);
    const sentAt = performance.now();
    try {
      const answer = await exchange(pool, request);
      if ('bytes' in answer) await this.#endOfTurn();
      return answer;
    } catch (error) {
      const wasStale =
        error instanceof Unanswered &&
        this.#afterUse.has(error.cause) &&
        CLOSED.has(codeOf(error.cause)) &&
        performance.now() - sentAt < STALE_WITHIN_MS * this.slowness;
      if (!wasStale) throw error;
    }
    // Not through the pool, whose other connections are likely to be dead too.
    const client = new Client(endpoint.origin, { ...SETTINGS, connect });
    const answer = exchange(client, request);
    client.close().catch(() => {});
    return answer;
  }

  /** Calls that are under way finish. */
  keepOnly(inUse: readonly Endpoint[]): void {
    const ids = new Set(inUse.map(({ id }) => id));
    for (const [id, { pool }] of this.#links) {
      if (ids.has(id)) continue;
      this.#links.delete(id);
      pool.close().catch(() => {});
    }
  }

  async stop(): Promise<void> {
    await Promise.all([...this.#links.values()].map(({ pool }) => pool.destroy()));
  }

  /** The answers of one turn of the event loop go on together, for the reason that calls start together. */
  #endOfTurn(): Promise<void> {
    this.#turn ??= new Promise((resolve) =>
      setImmediate(() => {
        this.#turn = undefined;
        resolve();
      }),
    );
    return this.#turn;
  }

  #open({ id, origin, ca }: Endpoint): { pool: Pool; connect: buildConnector.connector } {
    const dial = this.outbound.connector({ ca });
    const connect: buildConnector.connector = (options, done) =>
      dial(options, (...result) => {
        const [, socket] = result;
        socket?.on('error', (error: Error) => socket.bytesRead > 0 && this.#afterUse.add(error));
        done(...result);
      });
    const link = { pool: new Pool(origin, { ...SETTINGS, connect }), connect };
    this.#links.set(id, link);
    return link;
  }
}
