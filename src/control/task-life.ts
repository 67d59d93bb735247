// A task's life, as steps from one stored row to the next.

import { parseDuration } from '../resources/quantity.js';
import type { StoredMicroVm } from '../resources/stored.js';
import type { StoredTask } from '../resources/stored-task.js';
import { DEFAULT_MAX_QUEUE_TIME, type FinalPhase, isFinished } from '../resources/task.js';

type Vm = StoredMicroVm;

const LONGEST_PAUSE_MS = 5 * 60_000;
/** How long a retry waits for the results of the attempt before, and how long once a copy has failed. */
const COLLECTION_MS = 5 * 60_000;
const FAILING_COLLECTION_MS = 30_000;

export interface Moment {
  now: number;
  /** The backup that the cluster was restored from. */
  backup: string | undefined;
}

export function changed(
  task: StoredTask,
  status: Partial<StoredTask['status']>,
  internal: Partial<StoredTask['internal']> = {},
): StoredTask {
  return { ...task, status: { ...task.status, ...status }, internal: { ...task.internal, ...internal } };
}

/** Whether it is the microVM of the attempt that the status describes, and not of the next. */
export function isLaunched(task: StoredTask, vm: Vm): boolean {
  return vm.name === task.status.microvm;
}

export function finish(task: StoredTask, phase: FinalPhase, reason: string | undefined, now: number): StoredTask {
  const results = task.status.phase === 'Queued' ? task.status.results : { phase: 'Pending' as const };
  return changed(task, { phase, reason, results, finishedAt: new Date(now).toISOString() });
}

function queueDeadline({ spec, internal }: StoredTask): number {
  return internal.dueAt + parseDuration(spec.maxQueueTime ?? DEFAULT_MAX_QUEUE_TIME);
}

/** Fetching the image and booting do not count. On a host that is silent, though, it may have run from its launch. */
function runDeadline({ spec, status }: StoredTask, vm: Vm | undefined): number {
  const since = status.startedAt ?? (vm?.status.phase === 'Unknown' ? status.launchedAt : undefined);
  return since && spec.maxRunTime ? Date.parse(since) + parseDuration(spec.maxRunTime) : Number.POSITIVE_INFINITY;
}

/** On a host that is silent it may have started long ago. */
function startDeadline(task: StoredTask, vm: Vm | undefined): number {
  return !task.status.startedAt && vm?.status.phase === 'Starting' ? queueDeadline(task) : Number.POSITIVE_INFINITY;
}

/** When a failed attempt's microVM must make way. The retry is left at least half of its queue time. */
function retryDeadline(task: StoredTask): number {
  const { dueAt } = task.internal;
  const { results } = task.status;
  if (results?.phase !== 'Pending') return dueAt;
  return dueAt + Math.min(results.reason ? FAILING_COLLECTION_MS : COLLECTION_MS, (queueDeadline(task) - dueAt) / 2);
}

function launched(task: StoredTask, vm: Vm, now: number): StoredTask {
  const { id, createdAt, observedGeneration, attempt, chart } = task.status;
  return {
    ...changed(task, {}, { results: undefined, log: undefined, releaseAt: undefined, overdue: undefined }),
    status: {
      ...{ id, createdAt, observedGeneration, chart },
      phase: 'Launched',
      attempt: attempt + 1,
      microvm: vm.name,
      host: vm.status.host,
      launchedAt: new Date(now).toISOString(),
    },
  };
}

/** Its microVM has lost its host before the command ran, and waits for another. */
function unlaunched(task: StoredTask): StoredTask {
  const attempt = task.status.attempt - 1;
  return changed(task, { phase: 'Queued', attempt, microvm: undefined, host: undefined, launchedAt: undefined });
}

function whileQueued(task: StoredTask, vm: Vm | undefined, { now, backup }: Moment): StoredTask {
  if (task.internal.madeAfter !== backup)
    return finish(task, 'Errored', 'it was restored from a backup, and may have run since that was made', now);
  const reason = vm && !isLaunched(task, vm) ? vm.status.reason : task.status.reason;
  if (now < queueDeadline(task)) return reason === task.status.reason ? task : changed(task, { reason });
  const limit = task.spec.maxQueueTime ?? DEFAULT_MAX_QUEUE_TIME;
  return finish(task, 'QueueTimeExceeded', `it was queued for ${limit}: ${reason}`, now);
}

function limitPassed(task: StoredTask, vm: Vm, now: number): StoredTask['internal']['overdue'] {
  const { maxRunTime, maxQueueTime = DEFAULT_MAX_QUEUE_TIME } = task.spec;
  if (now >= runDeadline(task, vm)) return { phase: 'RunTimeExceeded', reason: `it ran for ${maxRunTime}` };
  if (now < startDeadline(task, vm)) return undefined;
  const reason = `it did not start within ${maxQueueTime}: ${vm.status.reason ?? 'it was still booting'}`;
  return { phase: 'QueueTimeExceeded', reason };
}

function whileRunning(task: StoredTask, vm: Vm, now: number): StoredTask {
  const { phase, reason, host, progress = task.status.progress } = vm.status;
  const startedAt = task.status.startedAt ?? (phase === 'Running' ? new Date(now).toISOString() : undefined);
  const next = changed(task, { phase: startedAt ? 'Running' : 'Launched', reason, host, progress, startedAt });
  const overdue = task.internal.overdue ?? limitPassed(next, vm, now);
  if (!overdue) return next;
  const limit = overdue.phase === 'RunTimeExceeded' ? 'run' : 'queue';
  const stopping = `its ${limit} time is over, and it is being stopped`;
  return changed(next, { reason: reason ? `${stopping}: ${reason}` : stopping }, { overdue });
}

function afterAttempt(task: StoredTask, vm: Vm | undefined, { now, backup }: Moment): StoredTask {
  const { phase, reason, exitCode, console } = vm?.status ?? {};
  const over = changed(task, { exitCode, console, results: { phase: 'Pending' } });
  if (phase === 'Succeeded') return finish(changed(over, { progress: 100 }), 'Completed', undefined, now);
  const { overdue } = task.internal;
  if (overdue && phase !== 'Failed') return finish(over, overdue.phase, overdue.reason, now);
  const why = phase === 'Failed' ? reason : `its microVM was ${vm ? 'stopped' : 'removed'}`;
  const { attempt } = task.status;
  if (attempt > (task.spec.retries ?? 0) || task.internal.madeAfter !== backup)
    return finish(over, 'Errored', why, now);
  const dueAt = now + Math.min(LONGEST_PAUSE_MS, 1000 * 2 ** (attempt - 1));
  return changed(over, { phase: 'Queued', reason: `attempt ${attempt} failed: ${why}` }, { dueAt });
}

/** The task as its microVM and the clock show it to be. */
export function observe(stored: StoredTask, vm: Vm | undefined, moment: Moment): StoredTask {
  if (isFinished(stored)) {
    const exitCode = vm && isLaunched(stored, vm) ? vm.status.exitCode : undefined;
    return exitCode === undefined ? stored : changed(stored, { exitCode });
  }
  const placed = vm && !isLaunched(stored, vm) && (vm.internal.claim || vm.internal.goal !== 'run');
  const displaced = vm && isLaunched(stored, vm) && !vm.internal.claim && vm.internal.goal === 'run';
  const task = placed ? launched(stored, vm, moment.now) : displaced ? unlaunched(stored) : stored;
  if (task.status.phase === 'Queued') return whileQueued(task, vm, moment);
  return vm?.internal.claim?.instance ? whileRunning(task, vm, moment.now) : afterAttempt(task, vm, moment);
}

/** What must become of its microVM, and the task after that. */
export function settle(
  task: StoredTask,
  vm: Vm | undefined,
  now: number,
): { task: StoredTask; act?: 'stop' | 'remove' } {
  const { results, phase } = task.status;
  const release = (why: string): StoredTask =>
    changed(task, results?.phase === 'Pending' ? { results: { phase: 'Lost', reason: why } } : {}, {
      holding: undefined,
      releaseAt: undefined,
    });
  const diskGone = "the attempt's disk is gone";
  if (!vm) return { task: task.internal.holding ? release(diskGone) : task };
  if (!isLaunched(task, vm)) return isFinished(task) ? { task: release(diskGone), act: 'remove' } : { task };
  if (!results) return task.internal.overdue && vm.internal.goal === 'run' ? { task, act: 'stop' } : { task };
  if (!vm.internal.claim) return { task: release(diskGone), act: 'remove' };
  if (vm.internal.goal === 'run') return { task, act: 'stop' };
  const retryDue = phase === 'Queued' && now >= retryDeadline(task);
  const collected = now >= (task.internal.releaseAt ?? Number.POSITIVE_INFINITY);
  return retryDue || collected
    ? { task: release('the next attempt was due before they were stored'), act: 'remove' }
    : { task };
}

/** When the clock alone will next change something. */
export function nextDeadline(task: StoredTask, vm: Vm | undefined, now: number): number {
  const { dueAt, overdue, releaseAt = Number.POSITIVE_INFINITY } = task.internal;
  if (isFinished(task)) return releaseAt;
  if (task.status.phase !== 'Queued')
    return overdue ? Number.POSITIVE_INFINITY : Math.min(runDeadline(task, vm), startDeadline(task, vm));
  return Math.min(releaseAt, ...[dueAt, retryDeadline(task)].filter((at) => at > now), queueDeadline(task));
}
