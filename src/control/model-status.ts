// What a model's status says of its pool.

import type { Draft } from '../raft-view/draft.js';
import type { State } from '../raft-view/state.js';
import type { Model } from '../resources/model.js';
import type { StoredMicroVm } from '../resources/stored.js';
import { guestsOf, type StoredPool } from '../resources/stored-pool.js';
import type { PoolStatus } from './pool-step.js';
import { replicasOf, stateOf } from './replicas.js';

const AT_ZERO = 'no replica runs, and a call starts one';

function activityOf(state: State, vm: StoredMicroVm): string | undefined {
  const { reason, host } = vm.status;
  const detail = reason ? `: ${reason}` : '';
  switch (stateOf(state, vm)) {
    case 'booting':
      return `replica ${vm.name} is starting on ${host}${detail}`;
    case 'unhealthy':
      return `the engine of replica ${vm.name} is loading, or not healthy${detail}`;
    case 'lost':
      return `the host of replica ${vm.name}, ${host}, does not answer`;
    default:
      return undefined;
  }
}

function reasonOf(
  state: State,
  id: string,
  { current, next, rejected }: StoredPool,
  status: PoolStatus,
): string | undefined {
  // In an order that every leader shares, or the status would change for nothing.
  const replicas = replicasOf(state, id).sort((a, b) => (a.name < b.name ? -1 : 1));
  const [activity] = replicas.flatMap((vm) => activityOf(state, vm) ?? []);
  const passedOver = (current.alternatives ? guestsOf(current) : []).flatMap(({ guest, profile }) => {
    const { proven, failures } = current.records?.[guest] ?? {};
    if (!failures || (proven && failures.count < 2) || status.reason?.includes(failures.reason)) return [];
    return `profile ${profile?.name} failed: ${failures.reason}`;
  });
  const reasons = [
    rejected && `the latest change failed, so replicas run as before it: ${rejected.reason}`,
    next && 'a change is rolling out',
    status.reason,
    activity,
    ...passedOver,
  ];
  return reasons.filter(Boolean).join('; ') || (status.phase === 'Idle' ? AT_ZERO : undefined);
}

function rolloutOf({ next, rejected }: StoredPool): Model['status']['rollout'] {
  return next ? 'RollingOut' : rejected && 'Failed';
}

/** A member of an environment that brings new files has no replica until one has them. */
function ownStatus({ current, next }: StoredPool, status: PoolStatus, name: string): PoolStatus {
  if (current.profile?.members?.includes(name) ?? true) return status;
  return { ...status, phase: next ? 'Starting' : 'Failing', ready: 0 };
}

/** What a write answers with, before the pool has taken a step. */
export function firstStatus(state: State, id: string, name: string): PoolStatus & Pick<Model['status'], 'rollout'> {
  const pool = state.get('pools', id)?.row;
  const live = replicasOf(state, id)
    .map((vm) => stateOf(state, vm))
    .filter((each) => each !== 'lost' && each !== 'stopping');
  const ready = live.filter((each) => each === 'healthy').length;
  const coming = live.length > 0 || (pool?.current.scale.min ?? 0) > 0 || pool?.next !== undefined;
  const phase = ready > 0 ? 'Ready' : coming ? 'Starting' : 'Idle';
  const status: PoolStatus = { phase, ready, replicas: live.length, reason: undefined };
  if (!pool) return status;
  return {
    ...ownStatus(pool, { ...status, reason: reasonOf(state, id, pool, status) }, name),
    rollout: rolloutOf(pool),
  };
}

export function showOnModels(draft: Draft, id: string, pool: StoredPool, status: PoolStatus): void {
  const reason = reasonOf(draft, id, pool, status);
  const rollout = rolloutOf(pool);
  for (const { id: model, row } of draft.find('models', 'pool', id)) {
    const { phase, ready, replicas } = ownStatus(pool, status, row.name);
    const was = row.status;
    // Most steps change nothing, and a put would copy the list of every file to find that out.
    if (
      was.phase !== phase ||
      was.ready !== ready ||
      was.replicas !== replicas ||
      was.reason !== reason ||
      was.rollout !== rollout
    )
      draft.put('models', model, { ...row, status: { ...was, phase, ready, replicas, reason, rollout } });
  }
}
