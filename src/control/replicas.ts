// A pool's microVMs: what their rows say, and how one is started, given room or given up.

import { Draft } from '../raft-view/draft.js';
import type { State } from '../raft-view/state.js';
import { WeftError } from '../resources/errors.js';
import type { Serving } from '../resources/guest.js';
import { recordId, type StoredMicroVm } from '../resources/stored.js';
import type { PoolGuest, PoolVersion, StoredPool } from '../resources/stored-pool.js';
import { isCompanion } from '../resources/stored-release.js';
import { randomId } from '../runtime/secrets.js';
import { leave } from './lifecycle.js';
import { startOwned, withCompanions } from './owned.js';
import type { ReplicaFacts } from './pool-plan.js';
import { covers, hasGuest, snapshotKey } from './pool-versions.js';
import { membersOf } from './releases.js';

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
  return version !== undefined && hasGuest(version, vm.internal.replica?.guest) && isPlacedFor(vm, version);
}

export function versionOf(vm: Vm, { current, next }: StoredPool): ReplicaFacts['version'] {
  if (vm.internal.replica?.proves && runs(vm, next)) return 'next';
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
  /** Those of the version that it may get, best first. */
  guests: PoolGuest[];
  /** Whether it may join the queue for room. */
  mayWait: boolean;
  reserveAfterMs: number;
}

export type Started = { placed: Vm } | { placed?: undefined; reason: string; overQuota: boolean };

function specOf(state: State, { template, gpusOption }: PoolGuest): PoolGuest['template'] {
  const gpus = gpusOption ? (state.get('flavors', template.flavor)?.row.spec.gpu ?? 0) : 0;
  return gpusOption && gpus > 1
    ? { ...template, command: [...(template.command ?? []), gpusOption, String(gpus)] }
    : template;
}

/** Writes the replica into `trial`, placed or waiting, unless it is refused. */
function tryGuest(trial: Draft, { id, pool, version, prefer, reserveAfterMs }: Start, chosen: PoolGuest): Started {
  const { project, owner } = pool;
  const { azs, protocol } = version;
  const { source, guest, weights, profile, release } = chosen;
  const name = `${owner.name.slice(0, 52)}-${randomId().slice(0, 10)}`;
  const serve = { ...chosen.serve, pool: id, protocol, snapshot: snapshotKey(trial, id, project, version) };
  const proves = (version === pool.next && hasGuest(pool.current, guest)) || undefined;
  const replica = { pool: id, serving: servingOf(version), guest, azs, prefer, profile, proves };
  try {
    const lead = {
      project,
      name,
      spec: specOf(trial, chosen),
      source,
      owner: { ...owner, launch: { serve, weights } },
      replica,
    };
    startOwned(trial, membersOf(trial, lead, release), reserveAfterMs);
  } catch (error) {
    if (!(error instanceof WeftError)) throw error;
    // The error names the replica, which differs at each try, and so would change the status each time.
    const cause = error.errors[0]?.message;
    const reason = error.code === 'unplaceable' ? `no host can run it: ${cause}` : (profile && cause) || error.message;
    return { reason, overQuota: error.code === 'quota_exceeded' };
  }
  const vm = trial.get('microvms', recordId({ project, name }))?.row;
  return vm?.internal.claim ? { placed: vm } : { reason: whyWaiting(vm), overQuota: false };
}

/** It gets the first guest that has room. If none has, it queues with the first that could have. */
export function startReplica(draft: Draft, start: Start): Started {
  const reasons: string[] = [];
  let overQuota = false;
  let queued: { trial: Draft; reason: string } | undefined;
  for (const guest of start.guests) {
    const trial = new Draft(draft);
    const started = tryGuest(trial, start, guest);
    if (started.placed) {
      draft.absorb(trial);
      return started;
    }
    if (trial.writes.size > 0) queued ??= { trial, reason: started.reason };
    reasons.push(start.version.alternatives ? `profile ${guest.profile?.name}: ${started.reason}` : started.reason);
    overQuota ||= started.overQuota;
  }
  if (queued && start.mayWait) draft.absorb(queued.trial);
  return { reason: queued?.reason ?? reasons.join('; '), overQuota };
}

/** The queue serves a replica only with the guest that it waits with. This gives it any other that has room by now. */
export function switchGuest(draft: Draft, start: Start, waiting: Vm): void {
  const trial = new Draft(draft);
  trial.delete('microvms', recordId(waiting));
  if (startReplica(trial, start).placed) draft.absorb(trial);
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
    for (const vm of [...waiting, ...going].flatMap((each) => withCompanions(state, each)))
      trial.delete('microvms', recordId(vm));
    return startReplica(trial, start).placed !== undefined;
  };
  let going = candidates.slice(0, MOST_YIELDING);
  if (going.length === 0) return [];
  // A release frees its room only some time after its lead has gone.
  const remains = state
    .find('microvms', 'pod', 'yes')
    .flatMap(({ row }) =>
      row.project === start.pool.project && withCompanions(state, row).every(isCompanion) ? row : [],
    );
  if (remains.length > 0 && helps(remains) && !helps([])) return remains.slice(0, 1);
  if (!helps(going) || helps([])) return [];
  for (const vm of going.toReversed()) {
    const fewer = going.filter((each) => each !== vm);
    if (helps(fewer)) going = fewer;
  }
  return going;
}

/** Its project is no longer charged for it. Its host is, until it has come back and removed it. */
export function abandon(draft: Draft, vm: Vm): void {
  leave(draft, vm);
  draft.delete('microvms', recordId(vm));
}
