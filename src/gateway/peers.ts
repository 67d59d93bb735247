import type { Readable } from 'node:stream';
import { buildConnector, Pool } from 'undici';
import { z } from 'zod';
import type { Office } from '../raft-view/office.js';
import type { View } from '../raft-view/view.js';
import { applianceName, hostPort } from '../resources/addressing.js';
import type { AgentConfig } from '../resources/config.js';
import type { Cluster } from '../resources/messages.js';
import type { MutualTls } from '../runtime/pki.js';
import type { Running } from '../runtime/teardown.js';

export const PEER_ROUTES = {
  health: '/v1/health',
  write: '/v1/write',
  standing: '/v1/standing',
  join: '/v1/join',
  promote: '/v1/promote',
};

const PROBE_EVERY_MS = 400;
const CONNECT_MS = 3000;
const SILENT_AFTER_MS = 2000;
/** Giving up closes the connection, and a peer that is merely slow would drown in new handshakes. */
const PROBE_TIMEOUT_MS = 10_000;

const healthSchema = z.object({
  /** In touch with a quorum, and taking calls. */
  ready: z.boolean(),
  /** It is stopping in good order, and answers every write that it has taken. */
  leaving: z.boolean().default(false),
  leading: z.boolean(),
  revision: z.int(),
  /** The DCs whose agents it hears. */
  hears: z.array(z.string()),
});

const refusalSchema = z.object({ cause: z.string() });

type Health = z.output<typeof healthSchema>;

interface Peer {
  pool: Pool;
  /** When the latest probe was sent, until it ends. */
  askedAt?: number | undefined;
  last?: Health & { at: number; lag: number };
}

function refusalBy(dc: string, status: number, answer: unknown): Error {
  return new Error(`DC ${dc} says: ${refusalSchema.safeParse(answer).data?.cause ?? `status ${status}`}`);
}

/** What this agent knows of the others, by asking each directly. None of it goes through etcd. */
export class Peers implements Running {
  /** Only while `serving` does this agent count as healthy, to itself and to the others. */
  phase: 'starting' | 'serving' | 'leaving' = 'starting';
  readonly #peers = new Map<string, Peer>();
  readonly #timer: NodeJS.Timeout;

  constructor(
    private readonly config: AgentConfig,
    tls: MutualTls,
    private readonly view: View,
    private readonly office: Office,
  ) {
    for (const { name, address } of config.dcs.filter((each) => each.name !== config.dc)) {
      const servername = applianceName(name, config.zone);
      const build = (): buildConnector.connector =>
        buildConnector({ ca: tls.ca, cert: tls.cert, key: tls.key, servername, timeout: CONNECT_MS * view.slowness });
      let connector = build();
      tls.renewed?.listen(() => {
        connector = build();
      });
      const connect: buildConnector.connector = (options, done) => connector(options, done);
      this.#peers.set(name, {
        pool: new Pool(`https://${hostPort(address, config.ports.peer)}`, { connect, keepAliveTimeout: 30_000 }),
      });
    }

    this.#timer = setInterval(() => void this.probeAll(), PROBE_EVERY_MS * view.slowness);
  }

  get #silentAfterMs(): number {
    return SILENT_AFTER_MS * this.view.slowness;
  }

  async probeAll(): Promise<void> {
    // One that hangs must not delay the next for long. But each that overlaps costs both ends a TLS handshake.
    const isDue = ([dc, { askedAt }]: [string, Peer]): boolean =>
      askedAt === undefined || performance.now() - askedAt > this.#silentAfterMs / (this.healthOf(dc) ? 2 : 1);
    const probe = async ([, peer]: [string, Peer]): Promise<void> => {
      const at = performance.now();
      peer.askedAt = at;
      await this.#probe(peer).catch(() => {});
      if (peer.askedAt === at) peer.askedAt = undefined;
    };
    await Promise.all([...this.#peers].filter(isDue).map(probe));
  }

  /** Throws the peer's own words if it refuses. */
  async ask(dc: string, path: string, question: object, timeoutMs: number, signal: AbortSignal): Promise<unknown> {
    const pool = this.#requirePool(dc);
    const over = new AbortController();
    const abort = (): void => over.abort();
    const timer = setTimeout(abort, timeoutMs);
    signal.addEventListener('abort', abort);
    try {
      signal.throwIfAborted();
      const { statusCode, body } = await pool.request({
        method: 'POST',
        path,
        body: JSON.stringify(question),
        signal: over.signal,
      });
      const answer = await body.json();
      if (statusCode === 200) return answer;
      throw refusalBy(dc, statusCode, answer);
    } finally {
      clearTimeout(timer);
      signal.removeEventListener('abort', abort);
    }
  }

  /** An answer that streams, and may be silent for any time once it has begun. */
  async open(dc: string, path: string, question: object, timeoutMs: number): Promise<Readable> {
    const pool = this.#requirePool(dc);
    const request = { path, body: JSON.stringify(question), headersTimeout: timeoutMs, bodyTimeout: 0 };
    const { statusCode, body } = await pool.request({ method: 'POST', ...request });
    if (statusCode === 200) return body;
    throw refusalBy(dc, statusCode, await body.json());
  }

  ownHealth(): Health {
    const hears = [...this.#peers.keys()].filter((dc) => this.healthOf(dc));
    return {
      ready: this.isHealthy(this.config.dc),
      leaving: this.phase === 'leaving',
      leading: this.office.term !== undefined,
      revision: this.view.revision,
      hears,
    };
  }

  /** Undefined for an agent that is dead, frozen or cut off. */
  healthOf(dc: string): Peer['last'] {
    const last = this.#peers.get(dc)?.last;
    return last && performance.now() - last.at < this.#silentAfterMs ? last : undefined;
  }

  isHealthy(dc: string): boolean {
    return dc === this.config.dc ? this.view.fresh && this.phase === 'serving' : (this.healthOf(dc)?.ready ?? false);
  }

  /** Silence counts only if no other agent hears `dc` either: otherwise the fault may be this agent's own. */
  troubleOf(dc: string): 'silent' | 'idle' | undefined {
    if (!this.view.fresh || this.phase === 'leaving') return undefined;
    const health = this.healthOf(dc);
    if (health) return health.leading ? undefined : 'idle';
    return [...this.#peers.keys()].some((other) => this.healthOf(other)?.hears.includes(dc)) ? undefined : 'silent';
  }

  /** The DC that takes writes, if this agent is sure of one that it can reach. */
  get leader(): string | undefined {
    if (this.office.term) return this.config.dc;
    const { holder } = this.office;
    return this.view.fresh && holder !== undefined && this.healthOf(holder) ? holder : undefined;
  }

  poolOf(dc: string): Pool | undefined {
    return this.#peers.get(dc)?.pool;
  }

  describe(): Cluster {
    const heard = [...this.#peers.keys()].flatMap((dc) => this.healthOf(dc) ?? []);
    const ownLag = Math.max(0, ...heard.map(({ revision }) => revision - this.view.revision));
    const members = this.config.dcs.map(({ name, address }) => {
      const lag = name === this.config.dc ? ownLag : this.healthOf(name)?.lag;
      return { name, address, healthy: this.isHealthy(name), lag };
    });
    const { leader = '' } = this;
    const inOffice = leader === this.config.dc || this.healthOf(leader)?.leading;
    return { leader: inOffice ? leader : null, members, answeredBy: this.config.dc };
  }

  async stop(): Promise<void> {
    clearInterval(this.#timer);
    await Promise.all([...this.#peers.values()].map(({ pool }) => pool.destroy()));
  }

  #requirePool(dc: string): Pool {
    const pool = this.poolOf(dc);
    if (!pool) throw new Error(`there is no DC ${dc}`);
    return pool;
  }

  async #probe(peer: Peer): Promise<void> {
    const at = performance.now();
    const { revision } = this.view;
    const { body } = await peer.pool.request({
      method: 'GET',
      path: PEER_ROUTES.health,
      signal: AbortSignal.timeout(PROBE_TIMEOUT_MS),
    });
    const health = healthSchema.parse(await body.json());
    const lag = health.revision > 0 ? Math.max(0, revision - health.revision) : 0;
    if (at > (peer.last?.at ?? 0)) peer.last = { ...health, at, lag };
  }
}
