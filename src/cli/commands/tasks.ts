import { mkdir, realpath } from 'node:fs/promises';
import { pipeline } from 'node:stream/promises';
import type { Tasks } from '../../client/tasks.js';
import { codeOf, WeftError } from '../../resources/errors.js';
import { parseDuration } from '../../resources/quantity.js';
import { isFinished, type Task, taskKind } from '../../resources/task.js';
import { type Globals, openContext } from '../context.js';
import { print, printRecord } from '../output.js';
import { unpackTo } from '../tar-files.js';
import { progressLines, tell } from '../terminal.js';
import { type ChartOptions, chartOf, tellNotices } from './charts.js';
import type { WaitOptions } from './records.js';
import { specOf, type TemplateOptions, templateOf } from './template.js';
import { lastWords, printBytes } from './tenant-output.js';

async function openTasks(options: Globals): Promise<Tasks> {
  const { client, project } = await openContext(options);
  return client.tasks(project);
}

function describe({ name, status: { phase, host, attempt, reason } }: Task): string {
  const where = phase === 'Launched' ? ` on ${host}${attempt > 1 ? `, attempt ${attempt}` : ''}` : '';
  return `${name}: ${phase}${where}${reason ? `: ${reason}` : ''}`;
}

/** Its guest is gone, and its results are stored or are known to be late. */
function isAtRest(task: Task): boolean {
  const { results } = task.status;
  return isFinished(task) && (results?.phase !== 'Pending' || results.reason !== undefined);
}

async function waitFor(tasks: Tasks, name: string, timeout: string | undefined): Promise<Task> {
  const signal = timeout ? AbortSignal.timeout(parseDuration(timeout)) : undefined;
  const progress = progressLines();
  for await (const task of tasks.follow(name, { signal })) {
    if (isAtRest(task)) return task;
    const percent = task.status.progress;
    if (isFinished(task)) progress(`${name}: collecting its results`);
    else progress(describe(task), percent === undefined ? undefined : `${percent}%`);
  }
  throw signal?.aborted
    ? new WeftError('unavailable', `gave up after ${timeout}; the task is kept: see "weft task get ${name}"`)
    : new WeftError('not_found', `task ${name} was deleted`);
}

interface RunOptions
  extends Globals,
    Partial<TemplateOptions>,
    ChartOptions,
    Pick<Task['spec'], 'retries' | 'maxRunTime' | 'maxQueueTime' | 'maxResultsSize'> {
  volume?: Task['spec']['volumes'];
  az?: string[];
  label?: Record<string, string>;
  wait?: boolean;
  timeout?: string;
}

export async function run(options: RunOptions, name: string, command: string[]): Promise<void> {
  const { volume: volumes, az: azs, retries, maxRunTime, maxQueueTime, maxResultsSize, label: labels = {} } = options;
  const own = { volumes, azs, retries, maxRunTime, maxQueueTime, maxResultsSize };
  const spec = specOf(taskKind.spec, { ...templateOf(options, command), ...(await chartOf(options)), ...own });
  const tasks = await openTasks(options);
  const written = await tasks.put(name, { spec, labels }, { createOnly: true }).catch(async (error) => {
    if (codeOf(error) !== 'precondition_failed') throw error;
    const same = await tasks.update(name, (old) => ({ spec, labels: { ...old.labels, ...labels } }));
    tell(`Task ${name} exists already, and is not run again`);
    return same;
  });
  tellNotices(written.status.chart);
  const task = options.wait ? await waitFor(tasks, name, options.timeout) : written;
  printRecord(options.output, taskKind, task);
  if (!options.wait) return;
  const { phase, results, console: lines } = task.status;
  if (phase !== 'Completed') throw new WeftError('conflict', `task ${describe(task)}${lastWords(lines)}`);
  if (results?.reason) tell(`warning: its results are ${results.phase}: ${results.reason}`);
}

export async function cancel(options: WaitOptions, name: string): Promise<void> {
  const tasks = await openTasks(options);
  const task = await tasks.cancel(name);
  printRecord(options.output, taskKind, options.wait ? await waitFor(tasks, name, options.timeout) : task);
}

export async function logs(options: Globals & { follow?: boolean; tail?: number }, name: string): Promise<void> {
  const { follow, tail } = options;
  const tasks = await openTasks(options);
  const task = await tasks.get(name);
  if (task.status.phase === 'Queued') tell(describe(task));
  await printBytes(tasks.logs(name, { follow, tail }));
}

export async function results(
  options: Globals & { tar?: boolean },
  name: string,
  folder = `${name}-results`,
): Promise<void> {
  const tasks = await openTasks(options);
  const task = await tasks.get(name);
  // Just after a cancel, the guest still has them.
  if (isFinished(task) && task.status.phase !== 'Completed' && !isAtRest(task)) await waitFor(tasks, name, '5m');
  const { tar, partial } = await tasks.results(name);
  if (options.tar) await pipeline(tar, process.stdout, { end: false });
  else {
    await mkdir(folder, { recursive: true });
    await unpackTo(tar, '.', await realpath(folder));
    print(options.output, { folder, partial }, () => tell(`The results of ${name} are in ${folder}`));
  }
  if (!partial) return;
  const { reason = 'see its status' } = (await tasks.get(name)).status.results ?? {};
  throw new WeftError('conflict', `files are missing from the results of task ${name}: ${reason}`);
}
