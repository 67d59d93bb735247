// The pools of one project share its quota and its cards: a replica that has nothing to do gives way to calls that have no replica.

import type { State } from '../raft-view/state.js';
import type { StoredMicroVm } from '../resources/stored.js';
import type { ReplicaFacts } from './pool-plan.js';
import { isOnSilentHost, replicasOf, type Start, stateOf, whoMakesRoom } from './replicas.js';

type Vm = StoredMicroVm;

/** Longer than the time between two reports of load, and than a caller's pause between two calls in a row. */
const LEAST_IDLE_MS = 2000;

export interface Usage {
  loadOf(vm: Vm): ReplicaFacts['load'];
  /** Whether any call to the pool is stored, or waits at a gateway. */
  hasBacklog(pool: string): boolean;
}

function spareIn(state: State, id: string, usage: Usage): Vm[] {
  const pool = state.get('pools', id)?.row;
  // A replica that was started for a queue looks idle until it has pulled from it.
  if (!pool || pool.next || usage.hasBacklog(id)) return [];
  const healthy = replicasOf(state, id).filter((vm) => stateOf(state, vm) === 'healthy');
  const idle = healthy.filter(
    (vm) => usage.loadOf(vm)?.inFlight === 0 && (usage.loadOf(vm)?.idleMs ?? 0) >= LEAST_IDLE_MS,
  );
  return idle.slice(0, Math.max(0, healthy.length - pool.current.scale.min));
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
  const spare = [...pools].flatMap((id) => spareIn(state, id, usage)).sort((a, b) => idleMsOf(b) - idleMsOf(a));
  if (spare.length === 0) return [];
  const stopping = siblings.filter((vm) => stateOf(state, vm) === 'stopping' && !isOnSilentHost(state, vm));
  const gpuType = state.get('flavors', start.version.template.flavor)?.row.spec.gpuType;
  const isOther = ({ internal }: Vm): number => Number(internal.size.gpuType !== gpuType);
  const candidates = [...stopping, ...spare].sort((a, b) => isOther(a) - isOther(b));
  const waiting = replicasOf(state, start.id).filter((vm) => stateOf(state, vm) === 'pending');
  return whoMakesRoom(state, start, waiting, candidates);
}
