import { Counter, type Registry } from 'prom-client';
import type { CallRecord, Entry, Found } from '../jetstream/call-store.js';
import { chargeOf, PayloadWriter } from '../jetstream/payloads.js';
import { codeOf, WeftError } from '../resources/errors.js';
import type { Invocation } from '../resources/invocation.js';
import { parseSize } from '../resources/quantity.js';
import { pause } from '../runtime/waiting.js';
import type { BufferLimits } from './buffer-limits.js';
import { isCollectable, judge, queueDc, released, type Verdict, VOID_AFTER_MS } from './call-rules.js';
import type { StoredMeans } from './stored-means.js';

/** `delivered` and `abandoned` leave nothing to collect. */
export type Ending = { result: number[] } | WeftError | 'delivered' | 'abandoned';

/** Each step in a stored call's life is one compare-and-set of its record, so any agent may try any step. */
export class CallLedger {
  readonly #stored: Counter;
  readonly #retried: Counter;
  readonly #ended: Counter;

  constructor(
    private readonly means: StoredMeans,
    private readonly limits: BufferLimits,
    metrics: Registry,
  ) {
    const counter = (name: string, help: string, labelNames: string[] = []): Counter =>
      new Counter({ name, help, labelNames, registers: [metrics] });
    this.#stored = counter('weft_stored_calls_total', 'Calls that this agent stored');
    this.#retried = counter('weft_stored_attempts_failed_total', 'Attempts at stored calls that broke off');
    this.#ended = counter('weft_stored_calls_ended_total', 'Stored calls that this agent ended', ['outcome']);
  }

  judge(entry: Entry, record: CallRecord | undefined): Verdict {
    const { view, config } = this.means;
    return judge(entry, record, { now: Date.now(), attempts: config.serving.attempts, view });
  }

  /** Gives the call's record, which is an earlier call's if `isNew` is false. */
  async store(
    scope: string,
    call: Invocation,
    body: Buffer,
    { keep, holder }: Pick<CallRecord, 'keep' | 'holder'>,
  ): Promise<Found & { isNew: boolean }> {
    const { store, config, notices } = this.means;
    if (body.length > parseSize(config.limits.invocation))
      throw new WeftError('too_large', `a stored call's body may have ${config.limits.invocation} (limits.invocation)`);
    store.streams.requireUp();
    // A repeat must get through although the queue is full.
    const earlier = keep && !holder ? await store.read({ scope, id: call.id }) : undefined;
    if (earlier && isCollectable(earlier.record, Date.now())) return { ...earlier, isNew: false };

    const head = { ...call, bodyBytes: body.length };
    const writer = new PayloadWriter(store.bodies, scope, head);
    const room = await this.limits.admitCall(scope, call.pool, chargeOf(head, body.length));
    try {
      const storedAt = Date.now();
      let parts: number[] = [];
      try {
        await writer.write(body);
        parts = await writer.finish();
      } finally {
        room.filled(parts.at(-1));
        if (parts.length === 0) void writer.discard();
      }
      const entry = await this.#enqueue(scope, call, parts, storedAt, holder && true).catch((error) => {
        void writer.discard();
        throw error;
      });
      room.queued(entry.seq);
      const record = { entry, gateway: config.dc, keep, holder, attempts: holder ? 1 : 0 };
      const found = await this.#commit(record, earlier ?? 'none');
      if (found.record.entry.seq !== entry.seq) {
        await store.dequeue(entry).catch(() => {});
        return { ...found, isNew: false };
      }
      this.#stored.inc();
      notices.tell({ kind: 'stored', queue: entry.queue, seq: entry.seq });
      return { ...found, isNew: true };
    } finally {
      room.release();
    }
  }

  /** Undefined if the call is no longer to be had. */
  async claim(found: Found, token: string): Promise<Found | undefined> {
    const { entry } = found.record;
    const holder = { dc: this.means.config.dc, token };
    const take = (record: CallRecord | undefined): CallRecord | undefined =>
      record && this.judge(entry, record).is === 'due'
        ? { ...record, holder, attempts: record.attempts + 1 }
        : undefined;
    const after = await this.means.store.update(entry, take, found);
    return after?.record.holder?.token === token ? after : undefined;
  }

  /** Takes the call from the attempt `token`. With no `cause`, that attempt does not count. */
  async release(entry: Entry, token: string, cause: string | undefined, guess?: Found): Promise<void> {
    const { store, notices } = this.means;
    let changed = false;
    const letGo = (record: CallRecord | undefined): CallRecord | undefined => {
      if (record?.holder?.token !== token) return undefined;
      changed = true;
      return released(record, cause, Date.now());
    };
    const found = await store.update(entry, letGo, guess);
    if (changed && cause !== undefined) this.#retried.inc();
    const verdict = this.judge(entry, found?.record);
    if (verdict.is === 'doomed') await this.doom(entry, found);
    if (verdict.is === 'due' || (verdict.is === 'resting' && entry.queue.adopted))
      notices.tell({ kind: 'waiting', queue: entry.queue, seq: entry.seq });
  }

  /** Ends a call that cannot run, with the reason as its result. */
  async doom(entry: Entry, guess: Found | undefined): Promise<void> {
    const errorOf = (record: CallRecord): WeftError | undefined => {
      const verdict = this.judge(entry, record);
      return verdict.is === 'doomed' ? verdict.error : undefined;
    };
    await this.end(entry, errorOf, guess);
  }

  /** Ends the call as `decide` says, unless it has ended. Gives its record. */
  async end(
    entry: Entry,
    decide: (record: CallRecord) => Ending | undefined,
    guess?: Found,
  ): Promise<CallRecord | undefined> {
    const { store, notices } = this.means;
    let ending: Ending | undefined;
    const close = (record: CallRecord | undefined): CallRecord | undefined => {
      const wanted = record?.entry.seq === entry.seq && !record.ended ? decide(record) : undefined;
      if (!record || !wanted) return undefined;
      ending = wanted;
      const kept = wanted instanceof WeftError ? { problem: wanted.toProblem() } : wanted;
      const until = Date.now() + store.streams.settings.keepMs;
      return { ...record, holder: undefined, ended: typeof kept === 'string' ? { until: 0 } : { ...kept, until } };
    };
    const found = await store.update(entry, close, guess);
    if (found?.record.entry.seq !== entry.seq || !found.record.ended) return found?.record;
    if (ending) this.#ended.inc({ outcome: outcomeOf(ending) });
    notices.tell({ kind: 'ended', scope: entry.scope, id: entry.id, queue: entry.queue, seq: entry.seq });
    // What is left after a failure here is swept up.
    await this.clear(entry, found).catch(() => {});
    return found.record;
  }

  /** Removes what an ended call no longer needs. */
  async clear(entry: Entry, found: Found | undefined): Promise<void> {
    const { store, notices } = this.means;
    await store.dequeue(entry);
    notices.tell({ kind: 'removed', seq: entry.seq });
    if (found?.record.entry.seq === entry.seq && !isCollectable(found.record, Date.now())) await store.forget(found);
  }

  /** Repeats `step` while NATS is away, for as long as it matters to the call. */
  async insist<Result>({ startBy }: Entry, step: () => Promise<Result>): Promise<Result> {
    const { signal } = this.means;
    const deadline = Math.max(startBy, Date.now() + VOID_AFTER_MS);
    for (;;) {
      try {
        return await step();
      } catch (error) {
        if (codeOf(error) !== 'unavailable' || signal.aborted || Date.now() > deadline) throw error;
        await pause(1000, signal);
      }
    }
  }

  #enqueue(
    scope: string,
    { id, pool, version }: Invocation,
    body: number[],
    since: number,
    adopted: true | undefined,
  ): Promise<Entry> {
    const { store, view, config, peers } = this.means;
    const dc = queueDc(view, pool, config.dc, (each) => peers.isHealthy(each));
    // The body's age counts from its first part.
    const startBy = since + store.streams.settings.queueMs;
    const { revision } = view;
    return store.enqueue({ pool, dc, version, adopted }, { scope, id, storedAt: Date.now(), startBy, revision, body });
  }

  async #commit(record: CallRecord, guess: Found | 'none'): Promise<Found> {
    const { entry, keep, holder } = record;
    const isFree = (old: CallRecord | undefined): boolean =>
      !old || (old.entry.seq !== entry.seq && !isCollectable(old, Date.now()));
    try {
      const found = await this.means.store.update(entry, (old) => (isFree(old) ? record : undefined), guess);
      if (found && Date.now() - entry.storedAt < VOID_AFTER_MS / 2) return found;
      // Its entry may have been swept away.
      await this.end(entry, () => 'abandoned', found);
      throw new WeftError('unavailable', 'the request buffer (NATS) took too long');
    } catch (error) {
      // The write may have landed. Only a caller that chose the id will come back for it.
      if (!keep || holder) this.insist(entry, () => this.end(entry, () => 'abandoned')).catch(() => {});
      throw error;
    }
  }
}

function outcomeOf(ending: Ending): string {
  if (ending instanceof WeftError) return ending.code;
  return ending === 'abandoned' ? 'cancelled' : 'answered';
}
