// The pools of one project share its quota and its cards: a replica that has nothing to do gives way to calls that have no replica.

import type { State } from '../raft-view/state.js';
import type { StoredMicroVm } from '../resources/stored.js';
import type { StoredPool } from '../resources/stored-pool.js';
import type { ReplicaFacts } from './pool-plan.js';
import { covers } from './pool-versions.js';
import { isOnSilentHost, replicasOf, type Start, stateOf, versionOf, whoMakesRoom } from './replicas.js';

type Vm = StoredMicroVm;

/** Longer than the time between two reports of load, and than a caller's pause between two calls in a row. */
const LEAST_IDLE_MS = 2000;

export interface Usage {
  loadOf(vm: Vm): ReplicaFacts['load'];
  /** Whether any call to the pool is stored, or waits at a gateway. */
  hasBacklog(pool: string): boolean;
  /** For how long the pool has needed no more replicas than are healthy. */
  unneededMs(pool: string): number;
}

/** Whether it holds the kind of room that one of the guests of `start` needs. */
function isOfUse(state: State, { guests, version }: Start, { status, internal }: Vm): boolean {
  const labels = state.get('hosts', status.host ?? '')?.row.labels ?? {};
  return (
    covers(version.azs, [status.az ?? '']) &&
    guests.some(
      ({ template: { flavor, hostSelector = {} } }) =>
        state.get('flavors', flavor)?.row.spec.gpuType === internal.size.gpuType &&
        Object.entries(hostSelector).every(([label, value]) => labels[label] === value),
    )
  );
}

/** The replicas of a model that are on their way to health, though nobody waits for them. */
function unawaited(state: State, id: string, pool: StoredPool, usage: Usage): Vm[] {
  const { min, idleMs } = pool.current.scale;
  const vms = replicasOf(state, id);
  const hasCalls = (vm: Vm): boolean => (usage.loadOf(vm)?.inFlight ?? 0) > 0;
  const isSpare = (vm: Vm): boolean =>
    versionOf(vm, pool) === 'next' ? min === 0 && !vms.some(hasCalls) : usage.unneededMs(id) >= idleMs && !hasCalls(vm);
  return vms.filter((vm) => ['booting', 'unhealthy'].includes(stateOf(state, vm)) && isSpare(vm));
}

function spareIn(state: State, id: string, usage: Usage, order: (a: Vm, b: Vm) => number): Vm[] {
  const pool = state.get('pools', id)?.row;
  // A replica that was started for a queue looks idle until it has pulled from it.
  if (!pool || usage.hasBacklog(id)) return [];
  const isModel = pool.owner.kind === 'Model';
  if (pool.next && !isModel) return [];
  const healthy = replicasOf(state, id).filter((vm) => stateOf(state, vm) === 'healthy');
  const idle = healthy.filter(
    (vm) => usage.loadOf(vm)?.inFlight === 0 && (usage.loadOf(vm)?.idleMs ?? 0) >= LEAST_IDLE_MS,
  );
  const aboveMin = idle.sort(order).slice(0, Math.max(0, healthy.length - pool.current.scale.min));
  return isModel ? [...aboveMin, ...unawaited(state, id, pool, usage)] : aboveMin;
}

/** The replicas of the project's other pools, if it has any. */
export function siblingsOf(state: State, { id, pool }: Pick<Start, 'id' | 'pool'>): Vm[] {
  return state
    .find('microvms', 'project', pool.project)
    .flatMap(({ row }) =>
      row.internal.replica && row.internal.replica.pool !== id && row.internal.claim ? [row] : [],
    );
}

/** Those of `siblings` that should go so that `start` can be placed. Those that are going anyway count first. */
export function whoGivesWay(state: State, start: Start, siblings: readonly Vm[], usage: Usage): Vm[] {
  const pools = new Set(siblings.flatMap(({ internal }) => internal.replica?.pool ?? []));
  const idleMsOf = (vm: Vm): number => usage.loadOf(vm)?.idleMs ?? 0;
  const byUse = (a: Vm, b: Vm): number => Number(isOfUse(state, start, b)) - Number(isOfUse(state, start, a));
  const order = (a: Vm, b: Vm): number => byUse(a, b) || idleMsOf(b) - idleMsOf(a);
  const spare = [...pools].flatMap((id) => spareIn(state, id, usage, order)).sort(order);
  if (spare.length === 0) return [];
  const stopping = siblings.filter((vm) => stateOf(state, vm) === 'stopping' && !isOnSilentHost(state, vm));
  const candidates = [...stopping, ...spare].sort(byUse);
  const waiting = replicasOf(state, start.id).filter((vm) => stateOf(state, vm) === 'pending');
  return whoMakesRoom(state, start, waiting, candidates);
}
