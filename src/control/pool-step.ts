// One step of one pool, as changes to a draft. It may run more than once, so all that it knows of time and load is given.

import { isDeepStrictEqual } from 'node:util';
import type { Draft } from '../raft-view/draft.js';
import type { State } from '../raft-view/state.js';
import type { Demand } from '../resources/invocation.js';
import { recordId, type StoredMicroVm } from '../resources/stored.js';
import { guestsOf, type PoolVersion, type StoredPool } from '../resources/stored-pool.js';
import { withInternal } from './lifecycle.js';
import { removeOwned } from './owned.js';
import { guestsToTry, mayEvict, withFailure, withSuccess } from './pool-guests.js';
import { mayStartAfter, type PoolFacts, type PoolPlan, planPool, type ReplicaFacts, rankAzs } from './pool-plan.js';
import { siblingsOf, type Usage, whoGivesWay } from './pool-sharing.js';
import { covers, withoutNext } from './pool-versions.js';
import {
  abandon,
  isOnDrainingHost,
  isOnSilentHost,
  replicasOf,
  runs,
  type Start,
  type Started,
  servingOf,
  startReplica,
  stateOf,
  switchGuest,
  versionOf,
  whoMakesRoom,
  whyWaiting,
} from './replicas.js';

type Vm = StoredMicroVm;

export interface Failure {
  reason: string;
  console: string[];
}

/** What only the leader's memory holds. */
export interface Observed extends Usage {
  now: number;
  backlog: readonly Demand[];

  /** The replicas that have gone without health for too long, by name. */
  overdue: ReadonlyMap<string, Failure>;
  peak: number | undefined;
  doubtful: boolean;
  /** Whether calls to another pool of the project have no replica, and wait for room. */
  siblingWaits: boolean;
  reserveAfterMs: number;
}

export interface PoolStatus {
  phase: 'Idle' | 'Starting' | 'Ready' | 'Failing';
  ready: number;
  replicas: number;
  /** Why a replica does not come up. */
  reason: string | undefined;
}

/** After this many exits in a row, a next version is given up. */
const MOST_EXITS = 3;
const MOST_FORMER_HOSTS = 32;

/** So that one step fits in one transaction, and does not hold up other work for long. Its commit brings on the next. */
function isFull(draft: Draft): boolean {
  return draft.writes.size >= 64 || draft.bytes >= 2 ** 20;
}

export function removeReplicas(draft: Draft, vms: readonly Vm[]): void {
  for (const vm of vms) if (vm.internal.goal !== 'delete' && !isFull(draft)) removeOwned(draft, vm);
}

function exitOf({ internal, status }: Vm): Failure | undefined {
  const failure = internal.goal === 'delete' ? undefined : internal.pod?.failure;
  if (failure) return { reason: failure.reason, console: failure.console };
  if (internal.goal !== 'ended') return undefined;
  return { reason: status.reason ?? `the command exited with code ${status.exitCode}`, console: status.console ?? [] };
}

function afterFailureOf(pool: StoredPool, vm: Vm, failure: Failure, now: number): StoredPool {
  const line = failure.console.findLast((each) => each.trim() !== '');
  const reason = line ? `${failure.reason}; its last output: ${JSON.stringify(line.trim())}` : failure.reason;
  const blamed = (version: PoolVersion): PoolVersion =>
    withFailure(version, vm.internal.replica?.guest ?? '', reason, Date.parse(vm.status.createdAt), now);
  const noted = { ...pool, lastFailure: { replica: vm.name, ...failure } };
  if (versionOf(vm, pool) === 'current') return { ...noted, current: blamed(pool.current) };
  if (!pool.next || !runs(vm, pool.next)) return noted;
  const next = blamed(pool.next);
  const tries =
    (vm.internal.goal === 'ended' || vm.internal.pod?.failure ? MOST_EXITS : 1) + (next.alternatives?.length ?? 0);
  const mayRetry = (next.failures?.count ?? 0) < tries;
  return mayRetry ? { ...noted, next } : withoutNext({ ...noted, next }, reason);
}

/** Removes the replicas that have failed, and decides the fate of the next version. */
function judge(draft: Draft, id: string, before: StoredPool, { overdue, now }: Observed): StoredPool {
  let pool = before;
  for (const vm of replicasOf(draft, id)) {
    if (isFull(draft)) break;
    const state = stateOf(draft, vm);
    const failure = exitOf(vm) ?? (state === 'unhealthy' ? overdue.get(vm.name) : undefined);
    if (failure) pool = afterFailureOf(pool, vm, failure, now);
    // Nothing else would ever take it off that host, and so the drain would not end.
    if (isOnSilentHost(draft, vm) && isOnDrainingHost(draft, vm)) abandon(draft, vm);
    else if (failure || state === 'stopping') removeReplicas(draft, [vm]);
  }
  const healthy = replicasOf(draft, id).filter((vm) => stateOf(draft, vm) === 'healthy');
  const { next } = pool;
  const isProved = next && healthy.some((vm) => versionOf(vm, pool) === 'next');
  let current = isProved ? { ...next, failures: undefined } : pool.current;
  for (const vm of healthy) {
    if (!runs(vm, current)) continue;
    if (!current.proven) current = { ...current, proven: true };
    current = withSuccess(current, vm.internal.replica?.guest ?? '', Date.parse(vm.status.createdAt));
  }
  return current === pool.current ? pool : { ...pool, current, next: isProved ? undefined : next };
}

/** Hands replicas over to the version that has their guest. */
function relabel(draft: Draft, id: string, pool: StoredPool): void {
  for (const vm of replicasOf(draft, id)) {
    const { replica, goal } = vm.internal;
    const version = [pool.current, pool.next].find((each) => runs(vm, each));
    if (!replica || !version || goal !== 'run' || isFull(draft)) continue;
    const wanted = {
      serving: servingOf(version),
      azs: version.azs,
      profile: guestsOf(version).find(({ guest }) => guest === replica.guest)?.profile,
      proves: runs(vm, pool.next) ? replica.proves : undefined,
    };
    const { serving, azs, profile, proves } = replica;
    if (!isDeepStrictEqual(wanted, { serving, azs, profile, proves }))
      draft.put('microvms', recordId(vm), withInternal(vm, { replica: { ...replica, ...wanted } }));
  }
}

export function factsOf(draft: State, id: string, pool: StoredPool, observed: Observed): PoolFacts {
  const { scale, serving, failures } = pool.current;
  return {
    scale,
    concurrency: serving.concurrency,
    proving: pool.next !== undefined,
    replicas: replicasOf(draft, id).map((vm) => ({
      name: vm.name,
      az: vm.status.az,
      state: stateOf(draft, vm),
      version: versionOf(vm, pool),
      leaving: isOnDrainingHost(draft, vm),
      load: isOnSilentHost(draft, vm) ? undefined : observed.loadOf(vm),
    })),
    backlog: observed.backlog.reduce((sum, { calls }) => sum + calls, 0),
    peak: observed.peak,
    doubtful: observed.doubtful,
    mayStart: mayStartAfter(failures, observed.now),
    ...(pool.current.profile && { unneededMs: observed.unneededMs(id), siblingWaits: observed.siblingWaits }),
  };
}

function startOf(draft: Draft, id: string, pool: StoredPool, version: PoolVersion, observed: Observed): Start {
  const hosts = draft.all('hosts').map(({ row }) => row);
  const live = replicasOf(draft, id).filter((vm) => !['lost', 'stopping'].includes(stateOf(draft, vm)));
  const azs = [...new Set(hosts.map(({ spec }) => spec.az))]
    .filter((az) => covers(version.azs, [az]))
    .sort()
    .map((az) => {
      const here = live.filter(({ status }) => status.az === az);
      const warmCalls = here.map(observed.loadOf).map((load) => (load ? load.inFlight - load.stored : 0));
      const waiting = observed.backlog.filter(({ dc }) => dc === az).map(({ calls }) => calls);
      return {
        az,
        replicas: here.filter((vm) => runs(vm, version) && !isOnDrainingHost(draft, vm)).length,
        calls: [...warmCalls, ...waiting].reduce((sum, calls) => sum + calls, 0),
        warm: pool.hosts.some((name) => draft.get('hosts', name)?.row.spec.az === az),
      };
    });
  const prefer = rankAzs(azs, version.scale.min, version.serving.concurrency);
  const mayWait = version === (pool.next ?? pool.current);
  const guests = guestsToTry(version, version === pool.next, observed.now);
  return { id, pool, version, prefer, guests, mayWait, reserveAfterMs: observed.reserveAfterMs };
}

/** What runs on a silent host may be gone for good, so it does not keep its project from replacing it. */
function startWithinQuota(draft: Draft, start: Start): Started {
  const isInTheWay = (vm: Vm): boolean =>
    vm.internal.replica !== undefined &&
    isOnSilentHost(draft, vm) &&
    (vm.internal.replica.pool === start.id || vm.internal.goal === 'delete');
  for (;;) {
    const started = startReplica(draft, start);
    if (started.placed || !started.overQuota || isFull(draft)) return started;
    const lost = draft.find('microvms', 'project', start.pool.project).find(({ row }) => isInTheWay(row));
    if (!lost) return started;
    abandon(draft, lost.row);
  }
}

/** Stops what keeps `start` from being placed. Returns whether room is now on its way to being free. */
function giveWay(draft: Draft, start: Start, plan: PoolPlan): boolean {
  const vms = replicasOf(draft, start.id);
  const inState = (...states: ReplicaFacts['state'][]): Vm[] => vms.filter((vm) => states.includes(stateOf(draft, vm)));
  // What is starting frees the room of the replica that it replaces, with no gap.
  if (inState('booting', 'unhealthy').some((vm) => runs(vm, start.version))) return false;
  const yielding = plan.yielding
    .flatMap((name) => draft.get('microvms', `${start.pool.project}/${name}`)?.row ?? [])
    // The change does not touch these.
    .filter((vm) => !runs(vm, start.pool.next) || isOnDrainingHost(draft, vm));
  const stopping = inState('stopping').filter((vm) => !isOnSilentHost(draft, vm));
  const going = whoMakesRoom(draft, start, inState('pending'), [...stopping, ...yielding]);
  removeReplicas(draft, [...going, ...yielding.filter((vm) => isOnDrainingHost(draft, vm))]);
  return going.length > 0;
}

/** Starts what the plan asks for, the next version first. Returns why it could not, if so. */
function grow(draft: Draft, id: string, pool: StoredPool, plan: PoolPlan, observed: Observed): string | undefined {
  const { current, next } = pool;
  const startSome = (version: PoolVersion, count: number): string | undefined => {
    for (let done = 0; done < count && !isFull(draft); done++) {
      const started = startWithinQuota(draft, startOf(draft, id, pool, version, observed));
      if (!started.placed) return started.reason;
    }
    return undefined;
  };
  const first = next ?? current;
  const findWaiting = (): Vm | undefined => replicasOf(draft, id).find((vm) => stateOf(draft, vm) === 'pending');
  const queued = first.alternatives && findWaiting();
  if (queued) switchGuest(draft, startOf(draft, id, pool, first, observed), queued);
  const waiting = findWaiting();
  const obstacle = startSome(first, next ? Number(plan.prove) : plan.start) ?? (waiting && whyWaiting(waiting));
  const backingOff = !next && mayStartAfter(current.failures, observed.now) === 0;
  const stuck = (obstacle !== undefined || backingOff) && (next !== undefined || plan.yielding.length > 0);
  const freeing = stuck && giveWay(draft, startOf(draft, id, pool, first, observed), plan);
  // The current version would take the room that is being freed for the next.
  const other = next && !freeing ? startSome(current, plan.start) : undefined;
  return (
    obstacle ?? other ?? (plan.held ? 'to stay within max, it waits for replicas to finish their calls' : undefined)
  );
}

/** Call it for a pool that cannot grow. Returns whether its calls have no replica, and wait for one of another pool to go. */
function askSiblings(draft: Draft, id: string, pool: StoredPool, observed: Observed): boolean {
  const hasRoom = replicasOf(draft, id).some((vm) => ['booting', 'unhealthy', 'healthy'].includes(stateOf(draft, vm)));
  const siblings = hasRoom || !observed.hasBacklog(id) ? [] : siblingsOf(draft, { id, pool });
  if (siblings.length === 0) return false;
  const start = startOf(draft, id, pool, pool.next ?? pool.current, observed);
  // A version on trial has only a few tries.
  const guests = start.guests.filter((guest) => pool.next || mayEvict(pool.current, guest, observed.now));
  if (guests.length === 0) return false;
  removeReplicas(draft, whoGivesWay(draft, { ...start, guests }, siblings, observed));
  return true;
}

function withHosts(pool: StoredPool, vms: readonly Vm[]): StoredPool {
  const present = new Set(vms.flatMap(({ internal }) => internal.claim?.host ?? []));
  if ([...present].every((host) => pool.hosts.includes(host))) return pool;
  const former = pool.hosts.filter((host) => !present.has(host)).slice(0, MOST_FORMER_HOSTS);
  return { ...pool, hosts: [...present, ...former] };
}

function statusOf(
  { current, next }: StoredPool,
  { replicas: all }: PoolFacts,
  obstacle: string | undefined,
  isTryingAnother: boolean,
): PoolStatus {
  const replicas = all.filter(({ state }) => state !== 'lost' && state !== 'stopping').length;
  const ready = all.filter(({ state }) => state === 'healthy').length;
  const failing = current.failures?.recovered ? undefined : current.failures;
  const failure = next?.failures ?? failing;
  const reason = obstacle ?? (failure && `a replica failed: ${failure.reason}`);
  const blocked =
    (failing && !isTryingAnother && (failing.count > 1 || !current.proven)) || (obstacle && replicas === 0);
  return {
    phase: ready > 0 ? 'Ready' : blocked ? 'Failing' : replicas > 0 ? 'Starting' : 'Idle',
    ready,
    replicas,
    reason,
  };
}

export function stepPool(
  draft: Draft,
  id: string,
  before: StoredPool,
  observed: Observed,
): { pool: StoredPool; status: PoolStatus; obstacle: string | undefined; starved: boolean } {
  let pool = judge(draft, id, before, observed);
  relabel(draft, id, pool);
  const plan = planPool(factsOf(draft, id, pool, observed));
  const stopped = new Set(plan.stop);
  removeReplicas(
    draft,
    replicasOf(draft, id).filter(({ name }) => stopped.has(name)),
  );
  const obstacle = grow(draft, id, pool, plan, observed);
  const starved = obstacle !== undefined && askSiblings(draft, id, pool, observed);
  const facts = factsOf(draft, id, pool, observed);
  const healthy = facts.replicas.filter(({ state, version }) => state === 'healthy' && version === 'current');
  const { current } = pool;
  // One that was healthy before the failure says nothing of those that come after it.
  const cameUp = (at: number): boolean =>
    replicasOf(draft, id).some(
      (vm) => runs(vm, current) && stateOf(draft, vm) === 'healthy' && Date.parse(vm.status.createdAt) >= at,
    );
  if (
    current.failures &&
    !current.failures.recovered &&
    (healthy.length >= Math.max(1, plan.want) || cameUp(current.failures.at))
  )
    pool = { ...pool, current: { ...current, failures: { ...current.failures, recovered: true } } };
  pool = withHosts(pool, replicasOf(draft, id));
  if (pool !== before) draft.put('pools', id, pool);
  const isTryingAnother =
    current.alternatives !== undefined &&
    replicasOf(draft, id).some(
      (vm) =>
        ['booting', 'unhealthy'].includes(stateOf(draft, vm)) &&
        !current.records?.[vm.internal.replica?.guest ?? '']?.failures,
    );
  return { pool, status: statusOf(pool, facts, obstacle, isTryingAnother), obstacle, starved };
}
