// The microVMs that a task runs as. It has one at a time, apart from those that are being removed.

import type { Draft } from '../raft-view/draft.js';
import type { State } from '../raft-view/state.js';
import { taskFolders } from '../resources/guest.js';
import { recordId, type StoredMicroVm } from '../resources/stored.js';
import { isCompanion } from '../resources/stored-release.js';
import type { StoredTask } from '../resources/stored-task.js';
import { PROGRESS_FILE } from '../resources/task.js';
import { halt } from './lifecycle.js';
import { type Owned, removeOwned } from './owned.js';
import { latestRestore } from './settling.js';
import { type Moment, settle } from './task-life.js';
import { templateOf } from './templates.js';

type Vm = StoredMicroVm;

export function momentOf(state: State, now = Date.now()): Moment {
  return { now, backup: latestRestore(state)?.backup };
}

export function microVmOf(state: State, { internal }: StoredTask): Vm | undefined {
  if (!internal.holding) return undefined;
  return state
    .find('microvms', 'owner', internal.uid)
    .find(({ row }) => row.internal.goal !== 'delete' && !isCompanion(row))?.row;
}

/** Its name follows from the task's row, so a guest that a restored cluster has no record of holds it back. */
export function attemptOf(task: StoredTask, attempt: number): Owned {
  const { project = '', name, spec, status, internal } = task;
  const env = {
    ...spec.env,
    NVCT_TASK_ID: status.id,
    NVCT_TASK_NAME: name,
    NVCT_RESULTS_DIR: taskFolders.results,
    NVCT_PROGRESS_FILE_PATH: PROGRESS_FILE,
    WEFT_TASK_ATTEMPT: String(attempt),
  };
  return {
    project,
    name: `${name.slice(0, 50)}-${internal.uid.slice(0, 8)}-${attempt}`,
    spec: { ...templateOf(spec, internal.release), env, volumes: spec.volumes },
    source: internal.source,
    owner: {
      kind: 'Task',
      name,
      uid: internal.uid,
      azs: spec.azs,
      launch: { task: { resultsBytes: internal.resultsBytes } },
    },
  };
}

/** Stops or removes its microVM if that is due. Returns the row to store. */
export function tendMicroVm(draft: Draft, observed: StoredTask, vm: Vm | undefined, now: number): StoredTask {
  const { task, act } = settle(observed, vm, now);
  if (vm && act === 'remove') removeOwned(draft, vm);
  if (vm && act === 'stop') draft.put('microvms', recordId(vm), halt(draft, vm));
  return task;
}
