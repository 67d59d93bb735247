import { isIP } from 'node:net';
import { checkServerIdentity } from 'node:tls';
import { buildConnector, Pool } from 'undici';
import { describeTarget } from './discovery.js';
import type { Target } from './srv.js';

const CONNECT_TIMEOUT_MS = 2000;

/** A pool of connections to each gateway. */
export class Connections {
  readonly #pools = new Map<string, Pool>();
  readonly #unconnected = new WeakSet<object>();

  constructor(private readonly tls: { ca: string | undefined; withoutSni?: boolean }) {}

  /** Whether `error` is from before there was a connection, so that nothing was sent. */
  neverOpened(error: unknown): error is Error {
    return error instanceof Error && this.#unconnected.has(error);
  }

  async close(): Promise<void> {
    await Promise.all([...this.#pools.values()].map((pool) => pool.destroy()));
    this.#pools.clear();
  }

  to(target: Target): Pool {
    const key = `${target.name} ${describeTarget(target)}`;
    const known = this.#pools.get(key);
    if (known) return known;
    const connect = this.#connectorTo(target);
    const pool = new Pool(`https://${describeTarget(target)}`, {
      connect: (options, done) =>
        connect(options, (...result) => {
          if (result[0]) this.#unconnected.add(result[0]);
          done(...result);
        }),
    });
    this.#pools.set(key, pool);
    return pool;
  }

  #connectorTo({ name }: Target): buildConnector.connector {
    const common = { ca: this.tls.ca, timeout: CONNECT_TIMEOUT_MS };
    if (!this.tls.withoutSni) return buildConnector({ ...common, servername: isIP(name) ? undefined : name });
    const connect = buildConnector({ ...common, checkServerIdentity: (_, shown) => checkServerIdentity(name, shown) });
    // undici would make an SNI name of either.
    return ({ host: _host, servername: _servername, ...rest }, done) => connect(rest, done);
  }
}
