import type { Draft } from '../raft-view/draft.js';
import type { GroupCommit } from '../raft-view/group-commit.js';
import { messageOf } from '../resources/errors.js';
import { MiB, parseDuration } from '../resources/quantity.js';
import type { Table } from '../resources/stored.js';
import { pause, startLoop } from '../runtime/waiting.js';
import type { LeaderOptions } from './leader-options.js';
import { isRestoring } from './restore.js';
import { microVmOf, momentOf, tendMicroVm } from './task-attempts.js';
import { TaskCollector } from './task-collector.js';
import { nextDeadline, observe } from './task-life.js';
import { TaskQueue } from './task-queue.js';

/** So that one pass fits in one transaction, and holds up no other write for long. The next follows at once. */
const MOST_CHANGES = 256;
const MOST_STARTS = 16;
/** Deadlines are on the wall clock, which may be set. */
const LONGEST_SLEEP_MS = 60_000;
const HOUR_MS = 3_600_000;

const INPUTS: readonly Table[] = [
  'tasks',
  'microvms',
  'hosts',
  'projects',
  'flavors',
  'volumes',
  'remnants',
  'restores',
];

/** Takes every task one step on. Returns when the next pass is due, if nothing else changes. */
export function advanceTasks(draft: Draft, reserveAfterMs: number, now = Date.now()): number {
  let dueAt = Number.POSITIVE_INFINITY;
  if (isRestoring(draft)) return dueAt;
  const moment = momentOf(draft, now);
  const queues = new Map<string, TaskQueue>();
  let starts = 0;
  const live = draft.find('tasks', 'live', 'yes').sort((a, b) => a.row.internal.order - b.row.internal.order);
  for (const { id, row } of live) {
    const held = microVmOf(draft, row);
    let task = tendMicroVm(draft, observe(row, held, moment), held, now);
    if (task.status.phase === 'Queued') {
      const { project = '' } = task;
      const queue = queues.get(project) ?? new TaskQueue(draft, project, moment, reserveAfterMs);
      queues.set(project, queue);
      const vm = microVmOf(draft, task);
      task = queue.turn(task, vm);
      if (!vm && task.internal.holding) starts++;
    }
    if (task !== row) draft.put('tasks', id, task);
    if (draft.writes.size >= MOST_CHANGES || draft.bytes >= MiB || starts >= MOST_STARTS) return now;
    dueAt = Math.min(dueAt, nextDeadline(task, microVmOf(draft, task), now));
  }
  return dueAt;
}

/** Runs the tasks until the term ends. */
export function controlTasks(term: GroupCommit, options: LeaderOptions): void {
  const { config, view, log } = options;
  const { signal } = term;
  const collector = new TaskCollector(term, options);
  let timer: NodeJS.Timeout | undefined;
  const wakeAt = (at: number): void => {
    clearTimeout(timer);
    if (Number.isFinite(at) && !signal.aborted)
      timer = setTimeout(loop.wake, Math.min(Math.max(0, at - Date.now()), LONGEST_SLEEP_MS));
  };
  const pass = async (): Promise<void> => {
    let dueAt = 0;
    let busyMs = 0;
    await term.reconcile((draft) => {
      const began = performance.now();
      dueAt = advanceTasks(draft, parseDuration(config.reserveAfter));
      busyMs += performance.now() - began;
    });
    wakeAt(Math.min(dueAt, collector.pass(loop.wake)));
    // However long the queue, and however often it changes, most of the leader's time is left for other work.
    await pause(Math.min(3 * busyMs, 1000), signal);
  };
  const onError = (error: unknown): void => {
    log.warn({ cause: messageOf(error) }, 'cannot advance the tasks');
    wakeAt(Date.now() + 1000);
  };
  const loop = startLoop(pass, { everyMs: HOUR_MS, signal, onError });
  const stopListening = view.changed.listen((commit) => {
    const matters = commit?.changes.some(({ table }) => INPUTS.some((input) => input === table)) ?? true;
    if (matters && view.bytesOf('tasks', 'live', 'yes') > 0) loop.wake();
  });
  signal.addEventListener('abort', () => {
    stopListening();
    clearTimeout(timer);
  });
}
