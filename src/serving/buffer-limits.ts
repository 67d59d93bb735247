import { bufferFull } from '../jetstream/buffer-streams.js';
import type { Payloads } from '../jetstream/payloads.js';
import { WeftError } from '../resources/errors.js';
import { parseSize } from '../resources/quantity.js';
import type { QueueDepths } from './queue-depths.js';
import type { StoredMeans } from './stored-means.js';

const COUNT_LASTS_MS = 1000;
/** More than a call's entry and record take. */
const RECORD_BYTES = 2048;

/** Room that is taken. It is to be called once, with the number of the last message that went into it, if any did. */
type Filled = (seq: number | undefined) => void;

interface Account {
  /** NATS's count, and what this agent has written since. */
  counted: { bytes: number; lastSeq: number; at: number };
  counting?: Promise<void> | undefined;
  charges: Set<{ bytes: number; seq?: number }>;
  charged: number;
}

/** The bytes that each project has in one stream. */
class Ledger {
  readonly #accounts = new Map<string, Account>();

  constructor(private readonly payloads: Payloads) {}

  bytesOf(scope: string): number {
    const { counted, charged } = this.#account(scope);
    return counted.bytes + charged;
  }

  async refresh(scope: string, olderThanMs: number): Promise<void> {
    const account = this.#account(scope);
    if (performance.now() - account.counted.at < olderThanMs) return;
    const count = async (): Promise<void> => {
      account.counted = { ...(await this.payloads.usage(scope)), at: performance.now() };
      for (const charge of account.charges) {
        if (charge.seq === undefined || charge.seq > account.counted.lastSeq) continue;
        account.charges.delete(charge);
        account.charged -= charge.bytes;
      }
    };
    account.counting ??= count().finally(() => {
      account.counting = undefined;
    });
    await account.counting;
  }

  charge(scope: string, bytes: number): Filled {
    const account = this.#account(scope);
    const charge: { bytes: number; seq?: number } = { bytes };
    account.charges.add(charge);
    account.charged += bytes;
    return (seq) => {
      if (seq !== undefined && seq > account.counted.lastSeq) charge.seq = seq;
      else if (account.charges.delete(charge)) account.charged -= bytes;
    };
  }

  keepOnly(scopes: ReadonlySet<string>): void {
    for (const scope of this.#accounts.keys()) if (!scopes.has(scope)) this.#accounts.delete(scope);
  }

  #account(scope: string): Account {
    const never = { bytes: 0, lastSeq: 0, at: Number.NEGATIVE_INFINITY };
    const account = this.#accounts.get(scope) ?? { counted: never, charges: new Set(), charged: 0 };
    this.#accounts.set(scope, account);
    return account;
  }
}

/** A pool's calls and a project's bytes. Before it refuses, it counts anew. */
export class BufferLimits {
  readonly #bodies: Ledger;
  readonly #results: Ledger;
  /** The calls that this agent is storing. */
  readonly #storing = new Set<{ pool: string; seq?: number }>();
  readonly #mostBytes: number;

  constructor(
    private readonly means: StoredMeans,
    private readonly depths: QueueDepths,
  ) {
    const { store, config, view } = means;
    this.#bodies = new Ledger(store.bodies);
    this.#results = new Ledger(store.results);
    this.#mostBytes = parseSize(config.limits.projectQueue);
    view.changed.listen((commit) => {
      if (commit && !commit.changes.some(({ table, after }) => table === 'projects' && !after)) return;
      const scopes = new Set(view.all('projects').map(({ row }) => row.internal.uid));
      for (const ledger of [this.#bodies, this.#results]) ledger.keepOnly(scopes);
    });
  }

  /** Throws `queue_full`, or `unavailable` if the store is full. `release` is due once the agents have been told of the call, or it is given up. */
  async admitCall(
    scope: string,
    pool: string,
    bytes: number,
  ): Promise<{ filled: Filled; queued(seq: number): void; release(): void }> {
    const refresh = (olderThanMs: number): Promise<unknown> =>
      Promise.all([this.#bodies.refresh(scope, olderThanMs), this.#results.refresh(scope, olderThanMs)]);
    await refresh(COUNT_LASTS_MS);
    if (this.#refusal(scope, pool, bytes)) await Promise.all([refresh(0), this.depths.refresh()]);
    const written = await this.means.store.streams.nats.room.take('call', bytes + RECORD_BYTES);
    const refusal = this.#refusal(scope, pool, bytes);
    if (refusal) {
      written?.();
      throw new WeftError('queue_full', refusal);
    }
    if (!written) throw bufferFull();
    const place: { pool: string; seq?: number } = { pool };
    this.#storing.add(place);
    return {
      filled: this.#bodies.charge(scope, bytes),
      queued: (seq) => {
        place.seq = seq;
      },
      release: () => {
        this.#storing.delete(place);
        written();
      },
    };
  }

  /** Queued bodies do not count here, or a full queue could never be worked off. */
  async admitResult(scope: string, bytes: number): Promise<Filled> {
    const fits = (): boolean => this.#results.bytesOf(scope) + bytes <= this.#mostBytes;
    await this.#results.refresh(scope, COUNT_LASTS_MS);
    if (!fits()) await this.#results.refresh(scope, 0);
    const written = await this.means.store.streams.nats.room.take('result', bytes);
    if (written && fits()) {
      const filled = this.#results.charge(scope, bytes);
      return (seq) => {
        filled(seq);
        written();
      };
    }
    written?.();
    const why = written
      ? `the project's results fill limits.projectQueue (${this.means.config.limits.projectQueue})`
      : 'the request buffer is full (nats.storage)';
    throw new WeftError('queue_full', `the call ran, but its result was not kept: ${why}`);
  }

  #refusal(scope: string, pool: string, bytes: number): string | undefined {
    const { queuedRequests, projectQueue } = this.means.config.limits;
    let calls = 0;
    for (const each of this.depths.queues()) if (each.queue.pool === pool) calls += each.calls;
    for (const { pool: other, seq } of this.#storing)
      if (other === pool && (seq === undefined || !this.depths.includes(seq))) calls++;
    if (calls >= queuedRequests) return `the function has ${queuedRequests} stored calls (limits.queuedRequests)`;
    if (this.#bodies.bytesOf(scope) + this.#results.bytesOf(scope) + bytes <= this.#mostBytes) return undefined;
    return `the project's stored calls and results would pass ${projectQueue} (limits.projectQueue)`;
  }
}
