// The stored path as a gateway's callers see it.

import { Readable } from 'node:stream';
import { z } from 'zod';
import { type CallRecord, callName, type Entry, resultHeadSchema } from '../jetstream/call-store.js';
import { codeOf, WeftError } from '../resources/errors.js';
import type { Invocation } from '../resources/invocation.js';

import { Notifier } from '../runtime/waiting.js';
import type { AnswerRelay } from './answer-relay.js';
import type { Attempts, Runner } from './attempts.js';
import type { CallLedger } from './call-ledger.js';
import { doomOf, isCollectable } from './call-rules.js';
import type { Answer, StoredPath, Ticket } from './paths.js';
import type { StoredMeans } from './stored-means.js';

/** In case the notice of a call's end is lost. */
const REREAD_MS = 2000;
/** However many of a project's callers wait, they read no more often than this between them. */
const REREAD_GAP_MS = 20;
/** How long a ticket may go unused before its answer is stored instead. */
const UNUSED_MS = 10_000;
/** For a caller who may read more projects than this, one search is cheaper than a read in each. */
const MOST_READS = 8;
/** What the warm path throws before any replica has seen a call. */
const NEVER_SENT: unknown[] = ['no_replica', 'queue_full'];

/** One caller's wait for one call. */
class Wait {
  readonly changed = new Notifier();
  answer: Answer | undefined;
  /** Whether the record is worth reading again. */
  news = false;
}

/** How many callers each project has here. */
class Headcount {
  readonly #counts = new Map<string, number>();
  total = 0;

  of(scope: string): number {
    return this.#counts.get(scope) ?? 0;
  }

  async during<Result>(scope: string, work: () => Promise<Result>): Promise<Result> {
    this.#add(scope, 1);
    try {
      return await work();
    } finally {
      this.#add(scope, -1);
    }
  }

  #add(scope: string, change: number): void {
    this.total += change;
    this.#counts.set(scope, this.of(scope) + change);
    if (this.of(scope) === 0) this.#counts.delete(scope);
  }
}

function adopted(running: Promise<Answer | undefined>): Runner {
  return (_, signal) =>
    new Promise((resolve, reject) => {
      const abort = (): void => {
        reject(new Error('the call is over'));
        running.then((answer) => answer?.body.destroy()).catch(() => {});
      };
      running.then(resolve, (error) => (NEVER_SENT.includes(codeOf(error)) ? resolve(undefined) : reject(error)));
      if (signal.aborted) abort();
      signal.addEventListener('abort', abort);
    });
}

export class StoredCallers implements StoredPath {
  /** By call. */
  readonly #waits = new Map<string, Set<Wait>>();
  readonly #collecting = new Headcount();
  /** Those who collect, and those who are held after `submit`. */
  readonly #waiting = new Headcount();

  constructor(
    private readonly means: StoredMeans,
    private readonly ledger: CallLedger,
    private readonly attempts: Attempts,
    private readonly relay: AnswerRelay,
  ) {
    means.notices.heard.listen((notice) => {
      for (const wait of (notice.kind === 'ended' && this.#waits.get(callName(notice))) || []) {
        wait.news = true;
        wait.changed.notify();
      }
    });
    means.signal.addEventListener('abort', () => {
      for (const waits of this.#waits.values()) for (const wait of waits) wait.changed.notify();
    });
  }

  async submit(call: Invocation, body: Buffer, { keep }: { keep: boolean }): Promise<Ticket> {
    const scope = this.#scopeOf(call);
    const name = callName({ scope, id: call.id });
    // The answer can come before the write's own.
    const wait = new Wait();
    const stopWatching = this.#watch(name, wait);
    const stopExpecting = this.relay.expect({ scope, id: call.id }, keep, (answer) => {
      stopExpecting();
      wait.answer = answer;
      wait.changed.notify();
      return true;
    });
    const leave = (): void => {
      stopWatching();
      stopExpecting();
      wait.answer?.body.destroy();
      wait.answer = undefined;
    };
    let record: CallRecord;
    try {
      const stored = await this.ledger.store(scope, call, body, { keep });
      record = stored.record;
      if (!stored.isNew && !(keep && record.entry.queue.pool === call.pool)) throw taken(call);
    } catch (error) {
      leave();
      throw error;
    }
    const { entry } = record;
    const unused = setTimeout(leave, UNUSED_MS).unref();
    let asked = false;
    return {
      answer: async (waitMs, signal) => {
        clearTimeout(unused);
        const current = asked ? new Wait() : wait;
        current.news ||= asked;
        const stop = asked ? this.#watch(name, current) : leave;
        asked = true;
        try {
          const outcome = await this.#waiting.during(scope, () => this.#await(record, current, waitMs, signal));
          if (outcome === 'gone')
            throw new WeftError('cancelled', 'the call was called off, or its result has expired');
          // If it is the relay that broke, the agent at its other end cannot call the next attempt off.
          if (!keep) outcome?.body.once('error', () => this.#cancel(entry, false));
          return outcome;
        } finally {
          stop();
        }
      },
      cancel: () => {
        clearTimeout(unused);
        leave();
        this.#cancel(entry, keep);
      },
    };
  }

  async adopt(call: Invocation, body: Buffer, running: Promise<Answer | undefined>): Promise<void> {
    const scope = this.#scopeOf(call);
    const attempt = this.attempts.open();
    try {
      const holder = { dc: this.means.config.dc, token: attempt.token };
      const stored = await this.ledger.store(scope, call, body, { keep: true, holder });
      if (!stored.isNew) throw taken(call);
      void this.attempts.run(attempt, stored, adopted(running));
    } catch (error) {
      this.attempts.close(attempt);
      throw error;
    }
  }

  async collect(
    id: string,
    mayRead: (project: string, pool?: string) => boolean,
    waitMs: number,
    signal: AbortSignal,
  ): Promise<{ answer?: Answer } | undefined> {
    const { view, store, config } = this.means;
    view.requireSynced();
    const projects = new Map(
      view.all('projects').flatMap(({ row }) => (mayRead(row.name) ? [[row.internal.uid, row.name]] : [])),
    );
    const scopes = [...projects.keys()];
    if (scopes.length === 0 || !z.uuid().safeParse(id).success) return undefined;
    store.streams.requireUp();
    const record = (await this.#find(id, scopes)) ?? (await store.catchUp().then(() => this.#find(id, scopes)));
    if (!record || !mayRead(projects.get(record.entry.scope) ?? '', record.entry.queue.pool)) return undefined;
    const { scope } = record.entry;
    // A project leaves as many places free as it has, so that there are always some for the next.
    if (
      !record.ended &&
      waitMs > 0 &&
      this.#collecting.of(scope) >= config.limits.waitingCalls - this.#collecting.total
    )
      throw new WeftError(
        'queue_full',
        "too many of the project's callers wait for results at this gateway (limits.waitingCalls)",
      );
    const wait = new Wait();
    // It may have ended since it was read.
    wait.news = waitMs > 0;
    const stopWatching = this.#watch(callName(record.entry), wait);
    try {
      const answer = await this.#collecting.during(scope, () =>
        this.#waiting.during(scope, () => this.#await(record, wait, waitMs, signal)),
      );
      return answer === 'gone' ? undefined : { ...(answer && { answer }) };
    } finally {
      stopWatching();
    }
  }

  #scopeOf(call: Invocation): string {
    const { view } = this.means;
    view.requireSynced();
    const project = view.get('projects', call.project)?.row;
    if (!project || view.get('pools', call.pool)?.row.project !== call.project)
      throw new WeftError('not_found', 'the function does not exist');
    const doom = doomOf(view, call);
    if (doom) throw doom;
    return project.internal.uid;
  }

  #watch(name: string, wait: Wait): () => void {
    const waits = this.#waits.get(name) ?? new Set();
    this.#waits.set(name, waits.add(wait));
    return () => waits.delete(wait) && waits.size === 0 && this.#waits.delete(name);
  }

  /** The oldest, so that a project which has learnt another's id cannot answer for it to a reader of both. */
  async #find(id: string, scopes: string[]): Promise<CallRecord | undefined> {
    const { store } = this.means;
    const all =
      scopes.length > MOST_READS
        ? await store.search(id)
        : await Promise.all(scopes.map((scope) => store.read({ scope, id })));
    return all
      .flatMap((found) => found?.record ?? [])
      .filter((record) => scopes.includes(record.entry.scope) && isCollectable(record, Date.now()))
      .sort((a, b) => a.entry.storedAt - b.entry.storedAt)[0];
  }

  /** It outlasts an outage of NATS: the answer may come without it. */
  async #await(
    known: CallRecord,
    wait: Wait,
    waitMs: number,
    signal: AbortSignal,
  ): Promise<Answer | 'gone' | undefined> {
    const stopping = this.means.signal;
    const deadline = performance.now() + waitMs;
    let outcome: { answer: Answer | 'gone' } | { error: unknown } | undefined;
    let reading = false;
    const look = (result: Promise<Answer | 'gone' | undefined>): void => {
      reading = true;
      wait.news = false;
      const settle = (settled: typeof outcome): void => {
        reading = false;
        outcome = settled;
        wait.changed.notify();
      };
      result.then(
        (answer) => settle(answer && { answer }),
        (error) => settle(codeOf(error) === 'unavailable' ? undefined : { error }),
      );
    };
    if (known.ended) return this.#resultOf(known);
    for (;;) {
      const { answer } = wait;
      wait.answer = undefined;
      if (answer) return answer;
      if (outcome && 'error' in outcome) throw outcome.error;
      if (outcome) return outcome.answer;
      const leftMs = deadline - performance.now();
      if (leftMs <= 0 || signal.aborted || stopping.aborted) return undefined;
      if (wait.news && !reading) look(this.#reread(known.entry));
      const isWorthIt = (): boolean => Boolean(wait.answer ?? outcome) || (wait.news && !reading) || stopping.aborted;
      const rereadMs = Math.max(REREAD_MS, this.#waiting.of(known.entry.scope) * REREAD_GAP_MS);
      if (!(await wait.changed.until(isWorthIt, Math.min(leftMs, rereadMs), signal))) wait.news = true;
    }
  }

  async #reread(entry: Entry): Promise<Answer | 'gone' | undefined> {
    const { store } = this.means;
    const read = async (): Promise<CallRecord | undefined> => {
      const record = (await store.read(entry))?.record;
      return record?.entry.seq === entry.seq ? record : undefined;
    };
    const record = (await read()) ?? (await store.catchUp().then(read));
    return record ? this.#resultOf(record) : 'gone';
  }

  async #resultOf(record: CallRecord): Promise<Answer | 'gone' | undefined> {
    const { ended, entry } = record;
    if (!ended) return undefined;
    if (!isCollectable(record, Date.now())) return 'gone';
    if (ended.problem) throw new WeftError(ended.problem);
    const { head, body } = await this.means.store.results.open(entry.scope, ended.result ?? [], resultHeadSchema);
    return { ...head, body: Readable.from(body, { objectMode: false }).on('error', () => {}) };
  }

  #cancel(entry: Entry, keep: boolean): void {
    const { ledger } = this;
    const ending = keep ? new WeftError('cancelled', 'the call was called off') : 'abandoned';
    ledger.insist(entry, () => ledger.end(entry, () => ending)).catch(() => {});
  }
}

function taken({ id }: Invocation): WeftError {
  return new WeftError('conflict', `the project has another call with the id ${id}: use a new id`);
}
