import type { IKeyValue, IWatchResponse } from 'etcd3';
import { z } from 'zod';
import { messageOf, WeftError } from '../resources/errors.js';
import { STORE_FORMAT } from '../resources/stored.js';
import type { Log } from '../runtime/log.js';
import { pause } from '../runtime/waiting.js';
import type { Etcd } from './etcd.js';
import { ALL_ROWS, CLUSTER_KEY, EPOCH_KEY, parseKey } from './keys.js';
import { readStamp, STAMP_KEY, type Stamp } from './stamp.js';
import { Rows } from './state.js';
import { type RowUpdate, View } from './view.js';

const PAGE_ROWS = 1000;
const CALL_TIMEOUT_MS = 2000;
const CONFIRM_EVERY_MS = 400;
/** How far back a starting view begins, so that watches can resume across a restart. */
const REPLAY_REVISIONS = 1000;
/** etcd sends a new watch up to 1,000 revisions in one message, which takes long if they are large. */
const BACKLOG_MS = 30_000;

const clusterSchema = z.object({ format: z.int(), revisionBase: z.int().optional() });

function damaged(key: Buffer): WeftError {
  return new WeftError('environment', `etcd holds a damaged record at ${key.toString()}: mend or delete that key`);
}

/** The format is read first, since a newer one may have changed the rest. */
function revisionBaseIn(value: Buffer): number {
  let cluster: z.output<typeof clusterSchema>;
  try {
    cluster = clusterSchema.parse(JSON.parse(value.toString()));
  } catch {
    throw damaged(CLUSTER_KEY);
  }
  const { format, revisionBase } = cluster;
  if (format > STORE_FORMAT)
    throw new WeftError('environment', `the cluster's data has format ${format}, from a newer release: upgrade Weft`);
  if (revisionBase === undefined) throw damaged(CLUSTER_KEY);
  return revisionBase;
}

/** Keeps a view in step with one etcd member: a paged list at one revision, then a watch. */
export class Replica {
  /** Settles when `signal` has aborted. It rejects only for data that this release must not touch. */
  readonly done: Promise<void>;
  #raftTerm = '';
  #watch = new AbortController();
  /** Until then, a watch that has brought nothing yet is left to it. */
  #patientUntil = 0;

  constructor(
    readonly etcd: Etcd,
    private readonly log: Log,
    private readonly signal: AbortSignal,
    readonly view = new View(),
  ) {
    this.done = this.#follow();
    const timer = setInterval(() => void this.#probe(), CONFIRM_EVERY_MS * view.slowness);
    signal.addEventListener('abort', () => {
      clearInterval(timer);
      this.#watch.abort();
    });
  }

  /** etcd's revision plus a base from the clock at the cluster's making, so that it grows even across a restore. */
  publicRevision(etcdRevision: string | number): number {
    return this.view.foundedAt + Number(etcdRevision);
  }

  /** Raft's term, if a quorum answered the latest probe. While it stays the same, so does Raft's leader. */
  get steadyTerm(): string | undefined {
    return this.view.ageMs < 1.5 * CONFIRM_EVERY_MS * this.view.slowness ? this.#raftTerm : undefined;
  }

  /** Returns once the view holds everything that was committed before this call, as a quorum has confirmed. */
  async catchUp(timeoutMs = CALL_TIMEOUT_MS): Promise<void> {
    const askedAt = performance.now();
    const { header } = await this.etcd.range({ key: EPOCH_KEY, count_only: true }, timeoutMs).catch((error) => {
      throw new WeftError('no_quorum', `this appliance cannot reach a quorum (${messageOf(error)})`);
    });
    const before = this.view.revision;
    if (before === 0 || !(await this.view.reach(this.publicRevision(header.revision), timeoutMs, this.signal))) {
      // The member answers but the watch is silent: open it again.
      if (before > 0 && this.view.revision === before && performance.now() > this.#patientUntil) this.#watch.abort();
      throw new WeftError('unavailable', "this appliance's view is behind the cluster");
    }
    this.#patientUntil = 0;
    this.#raftTerm = header.raft_term;
    this.view.confirm(askedAt);
  }

  // Probes overlap on purpose: one sent during an election hangs, and the next must not wait for it.
  async #probe(): Promise<void> {
    if (this.view.revision > 0) await this.catchUp(CALL_TIMEOUT_MS * this.view.slowness).catch(() => {});
  }

  async #follow(): Promise<void> {
    let mustLoad = true;
    let lastFailure = '';
    while (!this.signal.aborted) {
      try {
        if (mustLoad) await this.#load();
        mustLoad = false;
        if (this.signal.aborted) return;
        this.#watch = new AbortController();
        this.#patientUntil = performance.now() + BACKLOG_MS;
        void this.#probe();
        // Not from the next one: if history is compacted at just that revision, etcd 3.4.23 sends it without its deletes.
        const from = this.view.revision - this.view.foundedAt;
        mustLoad = (await this.etcd.watch(from, (events) => this.#apply(events), this.#watch.signal)) === 'compacted';
      } catch (error) {
        if (error instanceof WeftError) throw error;
        const failure = messageOf(error).slice(0, 60);
        if (failure !== lastFailure && this.view.synced)
          this.log.warn({ cause: messageOf(error) }, 'lost the watch on etcd');
        lastFailure = failure;
        await pause(100, this.signal);
      }
    }
  }

  async #load(): Promise<void> {
    const latest = await this.#openCluster();
    if (this.view.revision > 0) return this.#list(latest);
    // That far back may be compacted already.
    await this.#list(Math.max(1, latest - REPLAY_REVISIONS)).catch(() => this.#list(latest));
  }

  /** Reads the cluster key, which the first agent to get here writes. Returns etcd's revision. */
  async #openCluster(): Promise<number> {
    for (;;) {
      const { header, kvs } = await this.etcd.range({ key: CLUSTER_KEY }, CALL_TIMEOUT_MS);
      if (kvs[0]) {
        this.view.foundedAt = revisionBaseIn(kvs[0].value);
        return Number(header.revision);
      }
      const value = Buffer.from(JSON.stringify({ format: STORE_FORMAT, revisionBase: Date.now() * 1000 }));
      await this.etcd.txn(
        {
          compare: [{ key: CLUSTER_KEY, target: 'Create', result: 'Equal', create_revision: 0 }],
          success: [{ request_put: { key: CLUSTER_KEY, value } }],
        },
        CALL_TIMEOUT_MS,
      );
    }
  }

  async #list(revision: number): Promise<void> {
    const rows = new Rows();
    for (let key: Buffer | undefined = ALL_ROWS.key; key && !this.signal.aborted; ) {
      const page = await this.etcd.range({ ...ALL_ROWS, key, revision, limit: PAGE_ROWS, serializable: true }, 30_000);
      for (const kv of page.kvs) {
        for (const { table, id, row, bytes } of this.#decode(kv, true)) {
          rows.set(table, id, { id, row, bytes, revision: this.publicRevision(kv.mod_revision) });
        }
      }
      const last: Buffer | undefined = page.more ? page.kvs.at(-1)?.key : undefined;
      key = last && Buffer.concat([last, Buffer.from([0])]);
    }
    if (!this.signal.aborted) this.view.load(rows, this.publicRevision(revision));
  }

  // etcd never splits one revision's events over two messages.
  #apply(events: IWatchResponse['events']): void {
    if (events.length > 0) this.#patientUntil = 0;
    const commits = new Map<number, { updates: RowUpdate[]; stamp?: Stamp | undefined }>();
    for (const { type, kv } of events) {
      const revision = this.publicRevision(kv.mod_revision);
      if (revision <= this.view.revision) continue;
      const commit = commits.get(revision) ?? { updates: [] };
      if (kv.key.equals(STAMP_KEY)) commit.stamp = readStamp(kv.value);
      else commit.updates.push(...this.#decode(kv, type === 'Put'));
      commits.set(revision, commit);
    }
    for (const [revision, { updates, stamp }] of commits) this.view.apply(revision, updates, stamp);
  }

  #decode({ key, value }: IKeyValue, present: boolean): RowUpdate[] {
    const place = parseKey(key);
    if (!place) return [];
    try {
      return [{ ...place, row: present ? JSON.parse(value.toString()) : undefined, bytes: value.length }];
    } catch {
      // Going on without the row could hand out what it holds.
      throw damaged(key);
    }
  }
}
