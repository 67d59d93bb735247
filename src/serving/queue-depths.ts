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

/** How many calls each queue has, running ones too: NATS's latest count, and the calls heard of since. */
export class QueueDepths {
  readonly changed = new Notifier();

  #queues = new Map<string, { queue: Queue; calls: number }>();
  readonly #uncounted = new Map<number, Queue>();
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
      if (notice.kind === 'ended') loop.wake();
      if (notice.kind !== 'stored') return;
      if (notice.seq > this.#lastSeq && this.#uncounted.size < MOST_UNCOUNTED) {
        this.#uncounted.set(notice.seq, notice.queue);
        this.#add(notice.queue);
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

  demand(): Demand[] {
    const sums = new Map<string, Demand>();
    for (const { queue, calls } of this.#queues.values()) {
      const { pool, dc } = queue;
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
    this.#askedAt ??= performance.now();
    await notices.subscribe();
    const { queues, lastSeq } = await store.depths();
    const before = JSON.stringify(this.queues());
    this.#queues = new Map(queues.map((each) => [queueName(each.queue), each]));
    this.#lastSeq = lastSeq;
    this.#everCounted = true;
    this.#askedAt = undefined;
    for (const [seq, queue] of this.#uncounted) {
      if (seq > lastSeq) this.#add(queue);
      else this.#uncounted.delete(seq);
    }
    if (JSON.stringify(this.queues()) !== before) this.changed.notify();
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
