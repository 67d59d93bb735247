import { type Entry, type Found, type Queue, queueName, requestHeadSchema } from '../jetstream/call-store.js';
import { messageOf } from '../resources/errors.js';

import type { RunInput } from '../rpc/worker-contract.js';
import { startLoop } from '../runtime/waiting.js';
import type { Attempt, Attempts, Reply } from './attempts.js';
import type { CallLedger } from './call-ledger.js';
import { hasReadyReplica, turnOf } from './call-rules.js';
import type { QueueDepths } from './queue-depths.js';
import type { StoredMeans } from './stored-means.js';
import type { Opening, WorkerService } from './worker-service.js';

/** Time alone makes a call another DC's to take, and a replica that failed worth another try. */
const LOOK_MS = 250;
const MOST_CLAIMS = 64;

/** This agent's place in one queue. It only goes back when told that a call before it can be taken. */
interface Lane {
  queue: Queue;
  from: number;
  /** Undefined until it is read. */
  head: Entry | 'none' | undefined;
  /** Whether its own DC can run its calls. It is worked out once in a pass. */
  attended?: boolean | undefined;
  /** Set while the head is being read: the lowest entry that was announced meanwhile. */
  reading?: { announced: number } | undefined;
}

/** Matches stored calls with the slots that hosts offer to this agent. */
export class Dispatcher {
  readonly done: Promise<void>;
  readonly #lanes = new Map<string, Lane>();
  /** The entries that are being claimed. */
  readonly #claiming = new Set<number>();
  /** The instances that run a call on its last attempt. */
  readonly #lastChances = new Set<string>();
  readonly #wake: () => void;

  constructor(
    private readonly means: StoredMeans,
    private readonly depths: QueueDepths,
    private readonly workers: WorkerService,
    private readonly ledger: CallLedger,
    private readonly attempts: Attempts,
  ) {
    const { signal, log, notices, view } = means;
    const onError = (error: unknown): void => log.error({ cause: messageOf(error) }, 'cannot dispatch stored calls');
    const loop = startLoop(() => this.#pass(), { everyMs: LOOK_MS * view.slowness, signal, onError });
    this.done = loop.done;
    this.#wake = loop.wake;
    depths.changed.listen(loop.wake);
    workers.changed.listen(loop.wake);
    view.changed.listen(() => this.#lanes.size > 0 && loop.wake());
    notices.heard.listen(
      (notice) => (notice.kind === 'stored' || notice.kind === 'waiting') && this.#rewind(notice.queue, notice.seq),
    );
  }

  #rewind(queue: Queue, seq: number): void {
    const lane = this.#lanes.get(queueName(queue));
    if (!lane) return;
    if (lane.reading) lane.reading.announced = Math.min(lane.reading.announced, seq);
    else if (typeof lane.head !== 'object' || seq < lane.head.seq) {
      lane.from = Math.min(lane.from, seq);
      lane.head = undefined;
    }
    this.#wake();
  }

  async #pass(): Promise<void> {
    const queues = new Map(this.depths.queues().map(({ queue }) => [queueName(queue), queue]));
    for (const name of this.#lanes.keys()) if (!queues.has(name)) this.#lanes.delete(name);
    if (queues.size === 0 && (await this.depths.any())) this.#wake();
    if (queues.size === 0) return;
    const byPool = new Map<string, Lane[]>();
    for (const [name, queue] of queues) {
      const lane = this.#lanes.get(name) ?? { queue, from: 0, head: undefined };
      lane.attended = undefined;
      this.#lanes.set(name, lane);
      byPool.set(queue.pool, [...(byPool.get(queue.pool) ?? []), lane]);
    }
    // The emptiest first, so that calls spread over the replicas.
    const openings = this.workers.openings().map((opening) => ({ opening, free: opening.free() }));
    for (const { opening, free } of openings.sort((a, b) => b.free - a.free))
      if (free > 0 && this.#claiming.size < MOST_CLAIMS) this.#serve(opening, byPool.get(opening.pool) ?? []);
  }

  #serve(opening: Opening, all: Lane[]): void {
    const { view, peers, config } = this.means;
    const lanes = all.filter(({ queue }) => queue.version === undefined || queue.version === opening.version);
    const unread = lanes.filter(({ head }) => head === undefined);
    for (const lane of unread) void this.#readHead(lane);
    if (unread.length > 0) return;
    const isLost = (dc: string): boolean => config.dcs.some(({ name }) => name === dc) && !peers.isHealthy(dc);
    let best: { lane: Lane; entry: Entry; turn: number } | undefined;
    for (const lane of lanes) {
      const { queue, head: entry } = lane;
      if (typeof entry !== 'object') continue;
      if (queue.dc !== opening.az) lane.attended ??= !isLost(queue.dc) && hasReadyReplica(view, queue);
      const turn = turnOf(entry, opening.az, lane.attended ?? false, Date.now());
      if (turn !== undefined && turn < (best?.turn ?? Number.POSITIVE_INFINITY)) best = { lane, entry, turn };
    }
    if (!best) return;
    const { lane, entry } = best;
    lane.from = entry.seq + 1;
    lane.head = undefined;
    this.#wake();
    if (!this.#claiming.has(entry.seq) && !this.attempts.isRunning(entry.seq)) void this.#start(entry, opening);
  }

  async #readHead(lane: Lane): Promise<void> {
    if (lane.reading) return;
    const reading = { announced: Number.POSITIVE_INFINITY };
    lane.reading = reading;
    // After a failure, the sweeper says when there is something to read.
    lane.head = (await this.means.store.peek(lane.queue, lane.from).catch(() => undefined)) ?? 'none';
    lane.reading = undefined;
    if (Number.isFinite(reading.announced)) this.#rewind(lane.queue, reading.announced);
    this.#wake();
  }

  async #start(entry: Entry, opening: Opening): Promise<void> {
    const { ledger, attempts } = this;
    const { store, config, log } = this.means;
    const { session, instance } = opening;
    const unreserve = session.reserve(instance);
    const attempt = attempts.open();
    let isLastChance = false;
    this.#claiming.add(entry.seq);
    try {
      const found = await store.read(entry);
      if (!found || ledger.judge(entry, found.record).is !== 'due') return;
      // A call that kills its replica must not take the calls beside it through all their attempts too.
      if (found.record.attempts > 0 && found.record.attempts === config.serving.attempts - 1) {
        if (this.#lastChances.has(instance)) return;
        this.#lastChances.add(instance);
        isLastChance = true;
      }
      const claimed = await this.#claim(found, attempt);
      this.#claiming.delete(entry.seq);
      if (claimed)
        await attempts.run(attempt, claimed, (token, signal) => this.#send(entry, opening, token, signal, unreserve));
    } catch (error) {
      log.debug({ id: entry.id, cause: messageOf(error) }, 'cannot claim a stored call');
    } finally {
      attempts.close(attempt);
      this.#claiming.delete(entry.seq);
      unreserve();
      if (isLastChance) {
        this.#lastChances.delete(instance);
        this.#rewind(entry.queue, entry.seq + 1);
      }
    }
  }

  async #claim(found: Found, { token }: Attempt): Promise<Found | undefined> {
    const { ledger } = this;
    const { entry } = found.record;
    try {
      return await ledger.claim(found, token);
    } catch (error) {
      // It may have landed, and must not count as an attempt.
      await ledger.insist(entry, () => ledger.release(entry, token, undefined));
      throw error;
    }
  }

  async #send(
    entry: Entry,
    { session, instance }: Opening,
    token: string,
    signal: AbortSignal,
    unreserve: () => void,
  ): Promise<Reply | undefined> {
    const opened = await this.means.store.bodies
      .open(entry.scope, entry.body, requestHeadSchema)
      .catch(() => undefined);
    // The invitation holds the slot from here on.
    unreserve();
    if (!opened) return undefined;
    const { head: request, body } = opened;
    async function* inputs(): AsyncGenerator<RunInput> {
      yield { request };
      for await (const data of body) yield { data };
    }
    return session.run({ token, instance, version: entry.queue.version }, request.method, inputs(), signal);
  }
}
