import { type Queue, queueName } from '../jetstream/call-store.js';
import type { Demand } from '../resources/invocation.js';
import { Notifier, pause, startLoop } from '../runtime/waiting.js';
import type { StoredMeans } from './stored-means.js';

const POLL_MS = 1000;
const LEAST_GAP_MS = 100;
const IDLE_MS = 60_000;
/** Longer than an election, through which replicas should stay. */
const BLIND_MS = 12_000;
const MOST_UNCOUNTED = 10_000;
/** In case the notice of an entry's removal is lost. */
const REMOVED_WITHIN_MS = 2000;

function tally(names: Iterable<string>): Map<string, number> {
  const counts = new Map<string, number>();
  for (const name of names) counts.set(name, (counts.get(name) ?? 0) + 1);
  return counts;
}

/** How many calls each queue has, running ones too: NATS's latest count, and the calls heard of since. */
export class QueueDepths {
  readonly changed = new Notifier();

  #queues = new Map<string, { queue: Queue; calls: number }>();
  readonly #uncounted = new Map<number, Queue>();
  /** The calls that have ended, and that the count may still have. Any count that begins after `goneAt` does not. */
  readonly #ended = new Map<number, { name: string; goneAt: number }>();
  /** The adopted calls that have left the warm path, with their queues' names. The others are counted there. */
  readonly #handedBack = new Map<number, string>();
  #lastSeq = 0;
  #everCounted = false;
  /** Since when counting has got no answer. */
  #askedAt: number | undefined;
  #counting: Promise<void> | undefined;

  constructor(private readonly means: StoredMeans) {
    const { view, notices, signal } = means;
    let hasPools = false;
    const pass = async (): Promise<void> => {
      hasPools = view.all('pools').length > 0;
      // One count after a start finds the calls of a pool that was deleted meanwhile.
      if (hasPools || this.#queues.size > 0 || (!this.#everCounted && view.synced)) await this.refresh();
      await pause(LEAST_GAP_MS, signal);
    };
    const loop = startLoop(pass, { everyMs: POLL_MS, signal, onError: () => this.#forgetIfOld() });

    view.changed.listen((commit) => {
      if (!hasPools && (commit?.changes.some(({ table }) => table === 'pools') ?? true)) loop.wake();
    });
    notices.heard.listen((notice) => {
      const { seq } = notice;
      if (notice.kind === 'removed') {
        const ended = this.#ended.get(seq);
        if (ended) ended.goneAt = performance.now();
        return loop.wake();
      }
      const { kind, queue } = notice;
      const name = queueName(queue);
      if (kind === 'waiting') {
        if (!queue.adopted || this.#handedBack.has(seq) || this.#handedBack.size >= MOST_UNCOUNTED) return;
        this.#handedBack.set(seq, name);
      } else if (kind === 'ended') {
        this.#handedBack.delete(seq);
        if (!this.#ended.has(seq) && this.#ended.size < MOST_UNCOUNTED)
          this.#ended.set(seq, { name, goneAt: performance.now() + REMOVED_WITHIN_MS * view.slowness });
      } else if (seq > this.#lastSeq && this.#uncounted.size < MOST_UNCOUNTED) {
        this.#uncounted.set(seq, queue);
        this.#add(queue);
      }
      this.changed.notify();
    });
  }

  /** Whether NATS has not answered this agent for longer than an election takes. */
  get isBlind(): boolean {
    return this.#askedAt !== undefined && performance.now() - this.#askedAt > BLIND_MS * this.means.view.slowness;
  }

  /** Waits, for a while, for a queue that has calls. */
  any(): Promise<boolean> {
    return this.changed.until(() => this.#queues.size > 0, IDLE_MS, this.means.signal);
  }

  /** Whether the count has the entry `seq`, if that is still there. */
  includes(seq: number): boolean {
    return seq <= this.#lastSeq || this.#uncounted.has(seq);
  }

  queues(): { queue: Queue; calls: number }[] {
    return [...this.#queues.values()];
  }

  /** The calls that want a replica, and that the warm path does not count. */
  demand(): Demand[] {
    const ended = tally([...this.#ended].flatMap(([seq, { name }]) => (this.includes(seq) ? name : [])));
    const handedBack = tally(this.#handedBack.values());
    const sums = new Map<string, Demand>();
    for (const [name, { queue, calls: all }] of this.#queues) {
      const { pool, dc, adopted } = queue;
      const calls = adopted ? Math.min(all, handedBack.get(name) ?? 0) : Math.max(0, all - (ended.get(name) ?? 0));
      sums.set(`${pool} ${dc}`, { pool, dc, calls: calls + (sums.get(`${pool} ${dc}`)?.calls ?? 0) });
    }
    return [...sums.values()];
  }

  refresh(): Promise<void> {
    this.#counting ??= this.#count().finally(() => {
      this.#counting = undefined;
    });
    return this.#counting;
  }

  async #count(): Promise<void> {
    const { notices, store } = this.means;
    const begunAt = performance.now();
    this.#askedAt ??= begunAt;
    await notices.subscribe();
    const { queues, lastSeq } = await store.depths();
    const summary = (): string => JSON.stringify([this.queues(), this.demand()]);
    const before = summary();
    this.#queues = new Map(queues.map((each) => [queueName(each.queue), each]));
    this.#lastSeq = lastSeq;
    this.#everCounted = true;
    this.#askedAt = undefined;
    for (const [seq, queue] of this.#uncounted) {
      if (seq > lastSeq) this.#add(queue);
      else this.#uncounted.delete(seq);
    }
    for (const [seq, { goneAt }] of this.#ended) if (goneAt < begunAt) this.#ended.delete(seq);
    for (const [seq, name] of this.#handedBack) if (!this.#queues.has(name)) this.#handedBack.delete(seq);
    if (summary() !== before) this.changed.notify();
  }

  #add(queue: Queue): void {
    const name = queueName(queue);
    this.#queues.set(name, { queue, calls: (this.#queues.get(name)?.calls ?? 0) + 1 });
  }

  #forgetIfOld(): void {
    if (this.#queues.size === 0 || !this.isBlind) return;
    this.#queues.clear();
    this.#uncounted.clear();
    this.#everCounted = false;
    this.changed.notify();
  }
}
