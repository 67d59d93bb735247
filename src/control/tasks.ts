// What users may do to a task.

import { randomUUID } from 'node:crypto';
import type { Draft } from '../raft-view/draft.js';
import type { State } from '../raft-view/state.js';
import { invalidField, WeftError } from '../resources/errors.js';
import { parseSize } from '../resources/quantity.js';
import { recordId } from '../resources/stored.js';
import type { StoredTask } from '../resources/stored-task.js';
import { isFinished, taskKind } from '../resources/task.js';
import type { Policy } from './commands.js';
import { sourceOf } from './images.js';
import { removeOwned, rowOf } from './owned.js';
import { admitRelease, chartStatusOf } from './releases.js';
import { type Incoming, type KindRules, relabelled, revise } from './revise.js';
import { checkRelease } from './runnable.js';
import { openScheduler } from './scheduling.js';
import { checkSecrets } from './secrets.js';
import { unplaceable, whyNever } from './starting.js';
import { attemptOf, microVmOf, momentOf, tendMicroVm } from './task-attempts.js';
import { finish, observe } from './task-life.js';
import { checkVolumesFit } from './volumes.js';

/** For each project. */
export const MOST_UNFINISHED = 10_000;

/** Throws unless it could run some day. It may read a volume that one of those `ahead` has yet to fill. */
function checkRunnable(state: State, task: StoredTask, ahead: readonly StoredTask[]): void {
  const attempt = attemptOf(task, 1 + (task.spec.retries ?? 0));
  if (task.internal.release) {
    checkRelease(state, attempt, task.internal.release);
    return;
  }
  const probe = { ...rowOf(state, attempt), name: task.name };
  checkSecrets(state, probe);
  checkVolumesFit(state, probe, (volume) =>
    ahead.some(({ spec }) => spec.volumes?.some(({ name, readOnly }) => name === volume && !readOnly)),
  );
  const never = whyNever(openScheduler(state), state, [probe]);
  if (never) throw unplaceable([probe], never);
}

function admitTask(draft: Draft, incoming: Incoming, old: StoredTask | undefined, policy: Policy): StoredTask {
  const common = revise(taskKind, incoming, old);
  if (old && common.generation !== old.generation)
    throw new WeftError(
      'conflict',
      `task ${recordId(old)} already exists with another spec, and a task never changes: use another name, or delete it first`,
    );
  if (old) return relabelled(old, common);

  const { project = '', spec } = common;
  const { taskResults } = policy.limits;
  const resultsBytes = parseSize(spec.maxResultsSize ?? taskResults);
  if (resultsBytes > parseSize(taskResults))
    throw invalidField('spec.maxResultsSize', `the limit is ${taskResults}: write larger results to a volume`);
  const ahead = draft.find('tasks', 'unfinished', project).map(({ row }) => row);
  if (ahead.length >= MOST_UNFINISHED)
    throw new WeftError(
      'queue_full',
      `project ${project} has ${MOST_UNFINISHED} unfinished tasks: wait, or cancel some`,
    );
  const { now, backup } = momentOf(draft);
  const release = spec.image === undefined ? admitRelease(draft, common, policy) : undefined;
  const chart = release && chartStatusOf(draft, release);
  const task: StoredTask = {
    ...common,
    status: { ...common.status, id: randomUUID(), phase: 'Queued', reason: 'it waits for its turn', attempt: 0, chart },
    internal: {
      ...common.internal,
      source: spec.image === undefined ? undefined : sourceOf(draft, common, 'spec.image', spec.image, project, policy),
      release,
      // Many come in the same millisecond, and a new leader's clock may be behind.
      order: ahead.reduce((last, { internal }) => Math.max(last, internal.order + 1 / 1024), now),
      dueAt: now,
      resultsBytes,
      madeAfter: backup,
    },
  };
  checkRunnable(draft, task, ahead);
  return task;
}

export const taskRules: KindRules<StoredTask> = {
  admit: admitTask,
  usedBy: () => [],
  beginDelete: (draft, task) => {
    const vm = microVmOf(draft, task);
    if (vm) removeOwned(draft, vm);
    return undefined;
  },
};

/** One that has finished, even if the controller has not noticed yet, keeps its outcome. */
export function cancelTask(draft: Draft, stored: StoredTask): StoredTask {
  const moment = momentOf(draft);
  const vm = microVmOf(draft, stored);
  const task = observe(stored, vm, moment);
  return tendMicroVm(draft, isFinished(task) ? task : finish(task, 'Cancelled', undefined, moment.now), vm, moment.now);
}
