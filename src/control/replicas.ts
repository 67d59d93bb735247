// A pool's microVMs: what their rows say, and how one is started, given room or given up.

import { Draft } from '../raft-view/draft.js';
import type { State } from '../raft-view/state.js';
import { WeftError } from '../resources/errors.js';
import type { Serving } from '../resources/guest.js';
import { recordId, type StoredMicroVm } from '../resources/stored.js';
import type { PoolVersion, StoredPool } from '../resources/stored-pool.js';
import { randomId } from '../runtime/secrets.js';
import { retire } from './lifecycle.js';
import { startOwned } from './owned.js';
import type { ReplicaFacts } from './pool-plan.js';
import { covers, snapshotKey } from './pool-versions.js';

type Vm = StoredMicroVm;

export function replicasOf(state: State, pool: string): Vm[] {
  return state.find('microvms', 'pool', pool).map(({ row }) => row);
}

export function isOnSilentHost(state: State, { internal: { claim } }: Vm): boolean {
  return claim !== undefined && state.get('hosts', claim.host)?.row.status.phase !== 'Ready';
}

export function isOnDrainingHost(state: State, { internal: { claim } }: Vm): boolean {
  return state.get('hosts', claim?.host ?? '')?.row.status.draining === true;
}

/** One that has ended, or that a restore found at rest, counts as stopping: a new one is as good as a restart. */
export function stateOf(state: State, vm: Vm): ReplicaFacts['state'] {
  const { goal, claim } = vm.internal;
  if (goal !== 'run' || (claim && claim.instance?.stop !== false)) return 'stopping';
  if (!claim) return 'pending';
  if (isOnSilentHost(state, vm)) return 'lost';
  if (vm.status.phase === 'Starting') return 'booting';
  return vm.status.phase === 'Running' && vm.status.ready ? 'healthy' : 'unhealthy';
}

function isPlacedFor({ status: { az }, internal: { replica } }: Vm, { azs }: PoolVersion): boolean {
  return covers(azs, az === undefined ? replica?.azs : [az]);
}

export function runs(vm: Vm, version: PoolVersion | undefined): boolean {
  return version !== undefined && vm.internal.replica?.guest === version.guest && isPlacedFor(vm, version);
}

export function versionOf(vm: Vm, { current, next }: StoredPool): ReplicaFacts['version'] {
  if (runs(vm, current)) return 'current';
  if (runs(vm, next)) return 'next';
  return isPlacedFor(vm, current) && vm.internal.owner?.launch.serve?.protocol === current.protocol ? 'old' : 'barred';
}

export function servingOf({ version, serving }: PoolVersion): Serving {
  return { version, ...serving };
}

export interface Start {
  id: string;
  pool: StoredPool;
  version: PoolVersion;
  prefer: string[];
  /** Whether it may join the queue for room. */
  mayWait: boolean;
  reserveAfterMs: number;
}

export type Started = { placed: Vm } | { placed?: undefined; reason: string; overQuota: boolean };

export function startReplica(draft: Draft, { id, pool, version, prefer, mayWait, reserveAfterMs }: Start): Started {
  const { project, owner } = pool;
  const { template, source, guest, azs, protocol } = version;
  const name = `${owner.name.slice(0, 52)}-${randomId().slice(0, 10)}`;
  const serve = { ...version.serve, pool: id, protocol, snapshot: snapshotKey(draft, id, project, version) };
  const replica = { pool: id, serving: servingOf(version), guest, azs, prefer };
  const trial = new Draft(draft);
  try {
    startOwned(
      trial,
      { project, name, spec: template, source, owner: { ...owner, launch: { serve } }, replica },
      reserveAfterMs,
    );
  } catch (error) {
    if (!(error instanceof WeftError)) throw error;
    // The error names the replica, which differs at each try, and so would change the status each time.
    const reason = error.code === 'unplaceable' ? `no host can run it: ${error.errors[0]?.message}` : error.message;
    return { reason, overQuota: error.code === 'quota_exceeded' };
  }
  const vm = trial.get('microvms', recordId({ project, name }))?.row;
  if (vm?.internal.claim || mayWait) draft.absorb(trial);
  return vm?.internal.claim ? { placed: vm } : { reason: whyWaiting(vm), overQuota: false };
}

export function whyWaiting(vm: Vm | undefined): string {
  return `a replica waits for room: ${vm?.status.reason}`;
}

/** So that a pool that cannot grow does not try every replica of a large one, again and again. */
const MOST_YIELDING = 8;

/** The fewest of `candidates`, taken in order, whose going would let `start` be placed. None if that would not help. */
export function whoMakesRoom(state: State, start: Start, waiting: readonly Vm[], candidates: readonly Vm[]): Vm[] {
  const helps = (going: readonly Vm[]): boolean => {
    const trial = new Draft(state);
    for (const vm of [...waiting, ...going]) trial.delete('microvms', recordId(vm));
    return startReplica(trial, start).placed !== undefined;
  };
  let going = candidates.slice(0, MOST_YIELDING);
  if (going.length === 0 || !helps(going) || helps([])) return [];
  for (const vm of going.toReversed()) {
    const fewer = going.filter((each) => each !== vm);
    if (helps(fewer)) going = fewer;
  }
  return going;
}

/** Its project is no longer charged for it. Its host is, until it has come back and removed it. */
export function abandon(draft: Draft, vm: Vm): void {
  const { claim } = retire(vm).internal;
  if (claim && draft.get('hosts', claim.host)) draft.put('remnants', claim.uid, claim);
  draft.delete('microvms', recordId(vm));
}
