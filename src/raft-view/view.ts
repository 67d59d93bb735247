import { WeftError } from '../resources/errors.js';
import type { IndexOf, Table, Tables } from '../resources/stored.js';
import { Notifier } from '../runtime/waiting.js';
import { type Commit, History } from './history.js';
import type { Stamp } from './stamp.js';
import { type Entry, Rows, type State } from './state.js';

/** A view that has not been confirmed by a quorum for this long says that it is stale. */
const STALE_AFTER_MS = 3000;

export interface RowUpdate {
  table: string;
  id: string;
  /** Undefined for a delete. */
  row: unknown;
  bytes: number;
}

/** This appliance's copy of the cluster's state. Reading it never calls etcd. All its revisions are public ones. */
export class View implements State {
  readonly history = new History();
  /** Fires with each commit, and with undefined when all rows were loaded anew. */
  readonly changed = new Notifier<Commit | undefined>();
  /** Fires when a quorum has confirmed the view. */
  readonly confirmed = new Notifier();
  /** Every revision of this cluster is above it. Those of the clusters before it are below, if the clocks were right. */
  foundedAt = 0;
  #rows = new Rows();
  #revision = 0;
  #confirmedAt: number | undefined;

  /** `slowness` stretches the times after which a member or an agent is given up on. It is 1 with the default timing. */
  constructor(readonly slowness = 1) {}

  get revision(): number {
    return this.#revision;
  }

  get bytes(): number {
    return this.#rows.bytes;
  }

  /** Whether it has ever been up to date. Until then its emptiness means nothing. */
  get synced(): boolean {
    return this.#confirmedAt !== undefined;
  }

  /** Milliseconds since the last moment at which it is known to have held every commit. */
  get ageMs(): number {
    return performance.now() - (this.#confirmedAt ?? Number.NEGATIVE_INFINITY);
  }

  get fresh(): boolean {
    return this.ageMs <= STALE_AFTER_MS * this.slowness;
  }

  get<T extends Table>(table: T, id: string): Entry<Tables[T]> | undefined {
    return this.#rows.get(table, id);
  }

  all<T extends Table>(table: T): Entry<Tables[T]>[] {
    return this.#rows.all(table);
  }

  find<T extends Table>(table: T, index: IndexOf<T>, value: string): Entry<Tables[T]>[] {
    return this.#rows.find(table, index, value);
  }

  bytesOf<T extends Table>(table: T, index: IndexOf<T>, value: string): number {
    return this.#rows.bytesOf(table, index, value);
  }

  counts<T extends Table>(table: T, index: IndexOf<T>): [value: string, count: number][] {
    return this.#rows.counts(table, index);
  }

  ordered<T extends Table>(table: T, prefix = '', after = ''): Iterable<Entry<Tables[T]>> {
    return this.#rows.ordered(table, prefix, after);
  }

  reach(revision: number, timeoutMs: number, signal?: AbortSignal): Promise<boolean> {
    return this.changed.until(() => this.#revision >= revision, timeoutMs, signal);
  }

  requireSynced(): void {
    if (!this.synced) throw new WeftError('unavailable', 'this appliance has not read the cluster state yet');
  }

  load(rows: Rows, revision: number): void {
    if (revision < this.#revision) return;
    this.#rows = rows;
    this.#revision = revision;
    this.history.reset(revision);
    this.changed.notify(undefined);
  }

  /** A commit may arrive twice, from the leader's own write and from the watch. The second time is ignored. */
  apply(revision: number, updates: readonly RowUpdate[], stamp?: Stamp): void {
    if (revision <= this.#revision) return;
    const changes = updates.map(({ table, id, row, bytes }) => {
      const after = row === undefined ? undefined : { id, row, revision, bytes };
      return { table, id, after, before: this.#rows.set(table, id, after) };
    });
    this.#revision = revision;
    const commit = { revision, changes, stamp };
    this.history.add(
      commit,
      changes.reduce((sum, { before, after }) => sum + (before?.bytes ?? 0) + (after?.bytes ?? 0), 0),
    );
    this.changed.notify(commit);
  }

  /** Notes that the view holds all that was committed before `atMs`, on `performance.now()`'s clock. */
  confirm(atMs: number): void {
    this.#confirmedAt = Math.max(atMs, this.#confirmedAt ?? atMs);
    this.confirmed.notify();
  }
}
