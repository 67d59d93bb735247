import type { IRequestOp } from 'etcd3';
import { messageOf, WeftError } from '../resources/errors.js';
import { MiB } from '../resources/quantity.js';
import { Notifier } from '../runtime/waiting.js';
import { Draft } from './draft.js';
import { EPOCH_KEY, keyOf } from './keys.js';
import type { Replica } from './replica.js';
import { type Cause, putStamp, type Stamp } from './stamp.js';

const BATCH_WRITES = 1024;

/** What etcd is started with: room for a batch and its stamp. */
export const etcdLimits = { operations: BATCH_WRITES + 1, requestBytes: 8 * MiB };

const BATCH_BYTES = MiB;
const BATCH_JOBS = 512;
/** What an owner has written when the rest of the batch is left to others. */
const OWNER_WRITES = BATCH_WRITES / 2;
const MOST_WAITING = 20_000;
const COMMIT_TIMEOUT_MS = 4000;
const GATHER_MS = 5;
const BUSY_JOBS = 8;

/** Decides a write from the state. It may run more than once, so it must change nothing but `draft`. */
export type Work<Value> = (draft: Draft) => Value;

export interface Committed<Value> {
  value: Value;
  /** The revision of the batch, or the one that the decision was made at, if the batch wrote nothing. */
  revision: number;
}

/** A write that was certainly not applied, and so can be tried again anywhere. */
export class NotApplied extends WeftError {
  constructor(why: string) {
    super('no_quorum', `${why}; nothing was changed`);
  }
}

/** A write that may have been applied, or may still be. Only its idempotency key makes a repeat safe. */
export class MaybeApplied extends WeftError {
  constructor(why: string) {
    super(
      'maybe_applied',
      `${why}, so the write may or may not have been applied; repeat it with the same Idempotency-Key`,
    );
  }
}

interface Job {
  /** Runs the work, and returns how to answer once the guard has passed. */
  decide(draft: Draft): (revision: number) => void;
  fail(error: unknown): void;
  signal: AbortSignal | undefined;
  owner: string | undefined;
  cause: Cause | undefined;
}

function bytesOf({ writes }: Draft): number {
  let bytes = 0;
  for (const { id, entry } of writes.values()) bytes += id.length + (entry?.bytes ?? 0) + 64;
  return bytes;
}

/**
 * The one writer, for one term of office. It admits writes in order, against the view plus the batch so far, and sends
 * each batch as one transaction that compares on the epoch key. The first doubt ends the term.
 *
 * A write that must wait for the next batch holds up only its owner's later ones. Otherwise a hundred writes to one
 * record would put a hundred commits ahead of everyone else, and of the hosts' leases.
 */
export class GroupCommit {
  readonly #ended = new AbortController();
  /** Aborts when the term ends. */
  readonly signal: AbortSignal = this.#ended.signal;
  #waiting: Job[] = [];
  #inFlight: Job[] = [];
  #busy = false;
  readonly #submitted = new Notifier();
  #expected = { jobs: 0, until: 0 };

  constructor(
    private readonly replica: Replica,
    /** etcd's revision of this term's write to the epoch key. */
    private readonly epoch: string,
    private readonly onBatch: (jobs: number, seconds: number) => void,
  ) {}

  /** An error from `work` is an answer too, and waits for the guard like any other. The leader's own has no `owner` and no `cause`. */
  submit<Value>(work: Work<Value>, signal?: AbortSignal, owner?: string, cause?: Cause): Promise<Committed<Value>> {
    if (this.signal.aborted) return Promise.reject(new NotApplied('this appliance no longer leads'));
    if (this.#waiting.length >= MOST_WAITING) return Promise.reject(new NotApplied('too many writes are waiting'));
    return new Promise((resolve, fail) => {
      const decide: Job['decide'] = (draft) => {
        try {
          const value = work(draft);
          return (revision) => resolve({ value, revision });
        } catch (error) {
          draft.writes.clear();
          return () => fail(error);
        }
      };
      this.#waiting.push({ decide, fail, signal, owner, cause });
      this.#submitted.notify();
      if (!this.#busy) void this.#drain();
    });
  }

  /** For controllers: skips the round trip if `work` would change nothing now. */
  async reconcile(work: Work<void>): Promise<void> {
    const trial = new Draft(this.replica.view);
    work(trial);
    if (trial.writes.size > 0) await this.submit(work);
  }

  end(why: string): void {
    this.#ended.abort(why);
    for (const job of this.#inFlight.splice(0)) job.fail(new MaybeApplied(why));
    for (const job of this.#waiting.splice(0)) job.fail(new NotApplied(why));
  }

  async #drain(): Promise<void> {
    this.#busy = true;
    while (this.#waiting.length > 0) {
      await this.#gather();
      // A commit that timed out may still land, and no read can settle that. Only a new epoch fences it off.
      await this.#commitBatch().catch((error) => this.end(`etcd did not confirm a commit (${messageOf(error)})`));
    }
    this.#busy = false;
  }

  /**
   * The callers that were just answered are often back with their next write, and a transaction costs as much as a dozen
   * writes. So after a busy batch it waits, briefly, for as many as were there then. A lone write is not held.
   */
  async #gather(): Promise<void> {
    const { jobs, until } = this.#expected;
    const leftMs = until - performance.now();
    if (leftMs > 0) await this.#submitted.until(() => this.#waiting.length >= jobs, leftMs);
    await new Promise(setImmediate);
  }

  #buildBatch(): { batch: Draft; answers: ((revision: number) => void)[]; stamp: Stamp } {
    const batch = new Draft(this.replica.view);
    const answers = [];
    const stamp: Stamp = { at: Date.now(), causes: [] };
    const writesBy = new Map<Job['owner'], number>();
    const heldUp = new Set<Job['owner']>();
    const left: Job[] = [];
    let batchBytes = 0;
    for (const job of this.#waiting) {
      const { owner, cause } = job;
      if (answers.length + heldUp.size >= BATCH_JOBS || heldUp.has(owner)) {
        left.push(job);
        continue;
      }
      if (job.signal?.aborted) {
        job.fail(new NotApplied('the write waited too long'));
        continue;
      }
      const draft = new Draft(batch);
      const answer = job.decide(draft);
      const bytes = bytesOf(draft);
      if (draft.writes.size > BATCH_WRITES || bytes > etcdLimits.requestBytes - BATCH_BYTES) {
        job.fail(new WeftError('too_large', 'the change is too large for one transaction'));
        continue;
      }
      const overflows = batch.writes.size + draft.writes.size > BATCH_WRITES || batchBytes + bytes > BATCH_BYTES;
      // etcd refuses a transaction that names one key twice, and each change must have a revision of its own.
      const rows = [...draft.writes.keys()];
      const collides = rows.some((key) => batch.writes.has(key));
      if (batch.writes.size > 0 && draft.writes.size > 0 && (overflows || collides)) {
        heldUp.add(owner);
        left.push(job);
        continue;
      }
      batch.absorb(draft);
      batchBytes += bytes;
      answers.push(answer);
      if (cause && rows.length > 0) stamp.causes.push({ ...cause, rows });
      this.#inFlight.push(job);
      const written = (writesBy.get(owner) ?? 0) + draft.writes.size;
      writesBy.set(owner, written);
      if (owner !== undefined && written >= OWNER_WRITES) heldUp.add(owner);
    }
    this.#waiting = left;
    return { batch, answers, stamp };
  }

  async #commitBatch(): Promise<void> {
    const { etcd, view } = this.replica;
    const { batch, answers, stamp } = this.#buildBatch();
    if (answers.length === 0) return;
    const writes = [...batch.writes.values()];
    const operations = writes.map(({ table, id, json }): IRequestOp => {
      const key = keyOf(table, id);
      return json === undefined
        ? { request_delete_range: { key } }
        : { request_put: { key, value: Buffer.from(json) } };
    });
    const startedAt = performance.now();
    const decidedAt = view.revision;
    const { succeeded, header } = await etcd.txn(
      {
        compare: [{ key: EPOCH_KEY, target: 'Mod', result: 'Equal', mod_revision: this.epoch }],
        // With no operation at all, etcd would check the guard without asking a quorum.
        success:
          writes.length > 0
            ? [...operations, putStamp(stamp)]
            : [{ request_range: { key: EPOCH_KEY, count_only: true } }],
      },
      COMMIT_TIMEOUT_MS,
    );
    if (!succeeded) {
      this.#waiting.unshift(...this.#inFlight.splice(0));
      return this.end('another appliance has taken over as leader');
    }
    const revision = writes.length > 0 ? this.replica.publicRevision(header.revision) : decidedAt;
    if (revision === view.revision + 1) {
      view.apply(
        revision,
        writes.map(({ table, id, entry }) => ({ table, id, row: entry?.row, bytes: entry?.bytes ?? 0 })),
        stamp,
      );
    }
    const caughtUp = await view.reach(revision, COMMIT_TIMEOUT_MS, this.signal);
    this.#inFlight = [];
    const jobs = Math.min(BATCH_JOBS, answers.length + this.#waiting.length);
    this.#expected = { jobs, until: answers.length < BUSY_JOBS ? 0 : performance.now() + GATHER_MS };
    for (const answer of answers) answer(revision);
    this.onBatch(answers.length, (performance.now() - startedAt) / 1000);
    if (!caughtUp) this.end("the leader's view fell behind");
  }
}
