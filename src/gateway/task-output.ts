// A task's log and results, from its host or from the blob store, whichever has them.

import { buffer } from 'node:stream/consumers';
import { openLogs, openOutput } from '../control/host-calls.js';
import { microVmOf } from '../control/task-attempts.js';
import { isLaunched } from '../control/task-life.js';
import { WeftError } from '../resources/errors.js';
import { recordId } from '../resources/stored.js';
import type { StoredTask } from '../resources/stored-task.js';
import { isFinished } from '../resources/task.js';
import { lastLines } from '../runtime/last-lines.js';
import type { Services } from './operation.js';

type Chunks = AsyncIterable<Uint8Array> | Uint8Array[];

interface LogQuery {
  follow: boolean;
  tail: number | undefined;
}

const HOUR_MS = 3_600_000;

function latest({ view }: Services, task: StoredTask): StoredTask | undefined {
  const row = view.get('tasks', recordId(task))?.row;
  return row?.internal.uid === task.internal.uid ? row : undefined;
}

/** A host that has not heard of the guest yet would end the stream at once. */
function hasConsole({ view }: Services, task: StoredTask): boolean {
  return (
    task.status.attempt > 0 && (task.status.phase !== 'Launched' || microVmOf(view, task)?.status.phase === 'Unknown')
  );
}

async function openAttemptLog(
  services: Services,
  task: StoredTask,
  query: LogQuery,
  signal: AbortSignal,
): Promise<Chunks> {
  const { log } = task.internal;
  if (log) {
    const whole = await buffer(services.blobs.read(log));
    return [query.tail === undefined ? whole : lastLines(whole, query.tail)];
  }
  const vm = microVmOf(services.view, task);
  return vm && isLaunched(task, vm) ? openLogs(services, vm, query, signal) : [];
}

/** Of its latest attempt. With `follow`, of each later one too, until it has finished or is deleted. */
export async function openTaskLogs(
  services: Services,
  first: StoredTask,
  query: LogQuery,
  signal: AbortSignal,
): Promise<Chunks> {
  if (!query.follow) return openAttemptLog(services, first, query, signal);
  let shown = hasConsole(services, first) ? first.status.attempt : first.status.attempt - 1;
  const opened = shown === first.status.attempt ? await openAttemptLog(services, first, query, signal) : [];
  const isNew = (task: StoredTask): boolean => task.status.attempt > shown && hasConsole(services, task);
  const hasNews = (): boolean => {
    const task = latest(services, first);
    return !task || isFinished(task) || isNew(task);
  };
  return (async function* () {
    yield* opened;
    while (!signal.aborted) {
      if (!(await services.view.changed.until(hasNews, HOUR_MS, signal))) continue;
      const task = latest(services, first);
      if (!task || !isNew(task)) return;
      shown = task.status.attempt;
      yield* await openAttemptLog(services, task, { follow: true, tail: undefined }, signal);
    }
  })();
}

async function* startingWith(
  first: IteratorResult<Uint8Array>,
  rest: AsyncGenerator<Uint8Array>,
): AsyncGenerator<Uint8Array> {
  if (!first.done) yield first.value;
  yield* rest;
}

export interface Results {
  tar: Chunks;
  /** Whether files are missing. */
  partial: boolean;
}

export async function openResults(services: Services, task: StoredTask, signal: AbortSignal): Promise<Results> {
  const { name, status, internal } = task;
  const none = (why: string | undefined): WeftError => new WeftError('conflict', `task ${name} has no results: ${why}`);
  if (internal.results) {
    const parts = services.blobs.read(internal.results);
    // So that a store that is down gives an error, and not an answer that breaks off.
    return { tar: startingWith(await parts.next(), parts), partial: status.results?.phase === 'Partial' };
  }
  if (!status.results) throw none(isFinished(task) ? 'it never ran' : `it is ${status.phase}`);
  const claim = microVmOf(services.view, task)?.internal.claim;
  if (status.results.phase !== 'Pending' || !claim) throw none(status.results.reason ?? 'its disk is gone');
  if (claim.instance) throw none('its guest is still stopping');
  const { bytes, problem, tar } = await openOutput(services, claim, internal.resultsBytes, signal);
  if (bytes === 0) throw none(problem);
  return { tar, partial: problem !== undefined };
}
