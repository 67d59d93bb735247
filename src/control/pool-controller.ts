import { isDeepStrictEqual } from 'node:util';
import type { Draft } from '../raft-view/draft.js';
import type { GroupCommit } from '../raft-view/group-commit.js';
import { type Commit, changesTo } from '../raft-view/history.js';
import { messageOf } from '../resources/errors.js';
import type { ReplicaLoad } from '../resources/guest.js';
import type { Demand } from '../resources/invocation.js';
import { parseDuration } from '../resources/quantity.js';
import type { StoredMicroVm } from '../resources/stored.js';
import type { StoredPool } from '../resources/stored-pool.js';
import { type Loop, startLoop } from '../runtime/waiting.js';
import type { LeaderOptions } from './leader-options.js';
import { CONSTRAINTS } from './placement-inputs.js';
import { PoolClocks } from './pool-clocks.js';
import { lastLinesOf } from './pool-logs.js';
import { excessOf, needOf } from './pool-plan.js';
import { PoolRests } from './pool-rests.js';
import { type Failure, factsOf, type Observed, type PoolStatus, removeReplicas, stepPool } from './pool-step.js';
import { replicasOf } from './replicas.js';
import { isRestoring } from './restore.js';
import { whyUnsettled } from './settling.js';

/** For what only time brings about. All that makes a pool grow wakes it. */
const TICK_MS = 1000;
/** The steps of one batch run without a break, and all other writes wait for them. */
const MOST_STEPPING = 64;
/** The buffer, the gateways and the hosts each tell of a call's end in their own time. */
const DOUBT_MS = 500;
/** Long enough for the step that uses them to be committed. */
const KEEP_WORDS_MS = 10_000;

/** Writes a pool's state into the status of the record that owns it. */
export type ShowPool = (draft: Draft, pool: StoredPool, status: PoolStatus, id: string) => void;

function mayFreeRoom(commit: Commit): boolean {
  return (
    commit.changes.some(
      ({ table }) => table === 'hosts' || table === 'remnants' || CONSTRAINTS.some((each) => each === table),
    ) ||
    changesTo('microvms', commit).some(
      ({ before, after }) =>
        before && (!after || (before.row.internal.claim?.instance && !after.row.internal.claim?.instance)),
    )
  );
}

/** Keeps every pool at the size that its calls ask for, for one term of office. */
export class PoolController {
  readonly #loop: Loop;
  /** By host and then by instance, so that a host speaks only for its own. */
  readonly #loads = new Map<string, Map<string, ReplicaLoad>>();
  /** Only of the pools that have replicas or want some. The others are not looked at until something happens. */
  readonly #clocks = new Map<string, PoolClocks>();
  readonly #due = new Set<string>();
  /** Those that are due only because time has passed, and so go last. */
  readonly #ticked = new Set<string>();
  /** Those that are due at the next pass. */
  readonly #doubting = new Set<string>();
  readonly #rests = new PoolRests();
  /** The project of each pool whose calls wait for another pool's room. The one that has waited longest is first. */
  readonly #starved = new Map<string, string>();
  /** Those that wait for room, and can use more kinds of it than they have queued for. */
  readonly #flexible = new Set<string>();
  readonly #stepping = new Set<string>();
  readonly #lastWords = new Map<string, { lines?: string[] }>();
  #backlog = new Map<string, Demand[]>();
  #tickedAt = 0;
  #hasPools = false;

  constructor(
    private readonly term: GroupCommit,
    private readonly options: LeaderOptions,
    private readonly show: ShowPool,
  ) {
    const { view, backlog } = options;
    const { signal } = term;
    this.#loop = startLoop(() => this.#pass(), { everyMs: TICK_MS / 2, signal, onError: (error) => this.#warn(error) });
    const listeners = [view.changed.listen((commit) => this.#react(commit)), backlog.changed.listen(this.#loop.wake)];
    signal.addEventListener('abort', () => {
      for (const stop of listeners) stop();
    });
    this.#react(undefined);
  }

  /** Takes all the loads of one host. */
  hear(host: string, loads: readonly ReplicaLoad[]): void {
    const before = this.#loads.get(host);
    if (loads.length === 0) {
      this.#loads.delete(host);
      return;
    }
    const told = new Map(loads.map((load) => [load.instance, load]));
    const own = new Map<string, ReplicaLoad>();
    for (const { row } of this.options.view.find('microvms', 'host', host)) {
      const { replica, claim } = row.internal;
      const load = told.get(claim?.instance?.id ?? '');
      if (!replica || !load) continue;
      own.set(load.instance, { ...load, stored: Math.min(load.stored, load.inFlight) });
      if (load.inFlight > (before?.get(load.instance)?.inFlight ?? 0) || this.#doubting.has(replica.pool))
        this.#wake(replica.pool);
    }
    this.#loads.set(host, own);
  }

  #warn(error: unknown): void {
    if (!this.term.signal.aborted) this.options.log.warn({ cause: messageOf(error) }, 'cannot scale a pool');
  }

  #wake(pool: string): void {
    this.#due.add(pool);
    this.#loop.wake();
  }

  #react(commit: Commit | undefined): void {
    const { view } = this.options;
    const whole = !commit || changesTo('restores', commit).length > 0;
    const pools = whole ? view.all('pools') : changesTo('pools', commit);
    const vms = whole
      ? view.all('microvms')
      : changesTo('microvms', commit).map(({ before, after }) => after ?? before);
    if (whole || pools.length > 0) this.#hasPools = view.all('pools').length > 0;
    if (commit) this.#rests.follow(commit);
    for (const { id } of pools) this.#wake(id);

    if (this.#flexible.size > 0 && (!commit || mayFreeRoom(commit))) for (const id of this.#flexible) this.#wake(id);
    const projects = new Set(vms.map((vm) => vm?.row.project));
    for (const [id, project] of this.#starved) if (projects.has(project)) this.#wake(id);
    for (const vm of vms) if (vm?.row.internal.replica) this.#wake(vm.row.internal.replica.pool);
    for (const { id, after } of commit ? changesTo('hosts', commit) : []) if (!after) this.#loads.delete(id);
  }

  #readBacklog(): void {
    const before = this.#backlog;
    this.#backlog = new Map();
    for (const demand of this.#hasPools ? this.options.backlog.read() : []) {
      if (demand.calls > 0) this.#backlog.set(demand.pool, [...(this.#backlog.get(demand.pool) ?? []), demand]);
    }
    for (const [pool, demands] of this.#backlog) if (!isDeepStrictEqual(demands, before.get(pool))) this.#due.add(pool);
  }

  /** No pool waits for another's commit. */
  #pass(): void {
    const { view } = this.options;
    if (isRestoring(view) || whyUnsettled(view)) return;
    this.#readBacklog();
    if (performance.now() - this.#tickedAt >= TICK_MS) {
      this.#tickedAt = performance.now();
      for (const id of this.#clocks.keys()) if (!this.#rests.isResting(id, this.#tickedAt)) this.#ticked.add(id);
    }
    for (const id of this.#doubting) this.#due.add(id);
    this.#doubting.clear();
    const begun = new Set<string>();
    for (const due of [...this.#due, ...this.#ticked]) {
      if (this.#stepping.size >= MOST_STEPPING) break;
      if (begun.has(due)) continue;
      const turns = [...this.#aheadOf(due), due].filter((id) => !begun.has(id));
      if (turns.some((id) => this.#stepping.has(id))) continue;
      for (const id of turns) {
        begun.add(id);
        this.#begin(id);
      }
    }
  }

  /** Those that take their steps just before this pool. Otherwise one that has given way could take its quota back. */
  #aheadOf(id: string): string[] {
    const project = this.#backlog.has(id) && this.options.view.get('pools', id)?.row.project;
    const line = project ? [...this.#starved].flatMap(([pool, of]) => (of === project ? pool : [])) : [];
    return line.includes(id) ? line.slice(0, line.indexOf(id)) : line;
  }

  #begin(id: string): void {
    this.#due.delete(id);
    this.#ticked.delete(id);
    this.#stepping.add(id);
    this.#step(id)
      .catch((error) => this.#warn(error))
      .finally(() => {
        this.#stepping.delete(id);
        if (this.#due.size + this.#ticked.size > 0) this.#loop.wake();
      });
  }

  async #step(id: string): Promise<void> {
    const { view, config } = this.options;
    const observed: Observed = {
      now: Date.now(),
      backlog: this.#backlog.get(id) ?? [],
      loadOf: ({ internal: { claim } }) => this.#loads.get(claim?.host ?? '')?.get(claim?.instance?.id ?? ''),
      hasBacklog: (pool) => this.#backlog.has(pool),
      unneededMs: (pool) => this.#clocks.get(pool)?.unneededMs(performance.now()) ?? 0,
      siblingWaits: false,
      overdue: new Map(),
      peak: undefined,
      doubtful: true,
      reserveAfterMs: parseDuration(config.reserveAfter),
    };
    const timed = { ...observed, ...this.#readClocks(id, view.get('pools', id)?.row, observed) };
    await this.term.reconcile((draft) => {
      if (isRestoring(draft)) return;
      const before = draft.get('pools', id)?.row;
      this.#flexible.delete(id);
      if (!before) this.#starved.delete(id);
      if (!before) return removeReplicas(draft, replicasOf(draft, id));
      // A burst may have grown while this waited for its batch.
      const { pool, status, obstacle, starved } = stepPool(draft, id, before, {
        ...timed,
        backlog: this.#backlog.get(id) ?? [],
        siblingWaits: !!before.next && [...this.#starved].some(([other, of]) => other !== id && of === before.project),
      });
      this.show(draft, pool, status, id);
      if (obstacle && (pool.next ?? pool.current).alternatives) this.#flexible.add(id);
      const hasGuests = replicasOf(draft, id).some(({ internal }) => internal.claim);
      if (starved) this.#starved.set(id, pool.project);
      else this.#starved.delete(id);
      // No commit tells of a replica that has become idle.
      this.#rests.note(
        id,
        obstacle && !starved ? { project: pool.project, obstacle, hasGuests } : undefined,
        performance.now(),
      );
    });
  }

  #readClocks(id: string, pool: StoredPool | undefined, observed: Observed): Partial<Observed> {
    const { view } = this.options;
    const facts = pool && factsOf(view, id, pool, observed);
    if (!pool || !facts || (facts.replicas.length === 0 && !facts.proving && needOf(facts) === 0)) {
      this.#clocks.delete(id);
      this.#rests.note(id, undefined, performance.now());
      return {};
    }
    const clocks = this.#clocks.get(id) ?? new PoolClocks();
    this.#clocks.set(id, clocks);
    clocks.noteNeed(facts, performance.now());
    const startMs = { current: pool.current.startMs, next: pool.next?.startMs ?? 0 };
    const overdue = new Map<string, Failure>();
    for (const [name, reason] of clocks.overdue(facts, startMs, performance.now())) {
      const vm = view.get('microvms', `${pool.project}/${name}`)?.row;
      const console = vm && this.#lastWordsOf(id, vm);
      if (console) overdue.set(name, { reason, console });
    }
    const doubtful = clocks.shortForMs(facts, performance.now()) < DOUBT_MS * view.slowness;
    if (doubtful && excessOf(facts) === 1) this.#doubting.add(id);
    return { overdue, doubtful, peak: clocks.peak(facts, performance.now()) };
  }

  /** A report has the console only of a guest that has ended. Undefined while its host is being asked. */
  #lastWordsOf(pool: string, vm: StoredMicroVm): string[] | undefined {
    const { uid } = vm.internal;
    const asked = this.#lastWords.get(uid);
    if (asked) return asked.lines;
    const words: { lines?: string[] } = {};
    this.#lastWords.set(uid, words);
    void lastLinesOf(this.options, vm, this.term.signal).then((lines) => {
      words.lines = lines;
      this.#wake(pool);
      setTimeout(() => this.#lastWords.delete(uid), KEEP_WORDS_MS).unref();
    });
    return undefined;
  }
}
