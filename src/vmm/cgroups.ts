import { randomBytes } from 'node:crypto';
import { constants } from 'node:fs';
import { mkdir, readFile, rm, rmdir, writeFile } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import { z } from 'zod';
import { codeOf, messageOf, WeftError } from '../resources/errors.js';
import { GiB } from '../resources/quantity.js';
import { readState, writeState } from '../runtime/files.js';
import { pollUntil } from '../runtime/waiting.js';
import { CONTROLLERS, findHierarchies, type Hierarchy, type Limits, settingsFor } from './cgroup-plan.js';

const JOURNAL = 'cgroups.json';
const REMOVE_TIMEOUT_MS = 10_000;

const journalSchema = z.object({ folders: z.array(z.string().regex(/\/weft-\w+$/)) });

function set(folder: string, file: string, value: string): Promise<void> {
  return writeFile(join(folder, file), value, { flag: constants.O_WRONLY });
}

/** v2 gives a cgroup only the controllers that every cgroup above it passes down. */
async function passDown(hierarchy: Hierarchy, folder: string): Promise<void> {
  if (folder !== hierarchy.mount) await passDown(hierarchy, dirname(folder));
  const passed = (await readFile(join(folder, 'cgroup.subtree_control'), 'latin1')).split(/\s/);
  const missing = hierarchy.controllers.filter((controller) => !passed.includes(controller));
  if (missing.length > 0) await set(folder, 'cgroup.subtree_control', missing.map((each) => `+${each}`).join(' '));
}

async function create(hierarchy: Hierarchy, name: string, limits: Limits): Promise<void> {
  const folder = join(hierarchy.parent, name);
  await mkdir(folder, { recursive: true });
  if (hierarchy.version === 2) await passDown(hierarchy, hierarchy.parent);
  for (const { file, value, harmless } of settingsFor(hierarchy, limits)) {
    await set(folder, file, value).catch((error) => {
      if (codeOf(error) !== harmless)
        throw new WeftError('environment', `cannot set ${join(folder, file)}: ${messageOf(error)}`);
    });
  }
}

async function remove(folder: string): Promise<void> {
  // A process that has ended keeps its cgroup busy for a moment.
  const gone = (): Promise<boolean> =>
    rmdir(folder).then(
      () => true,
      (error) => codeOf(error) === 'ENOENT' || (codeOf(error) === 'EBUSY' ? false : Promise.reject(error)),
    );
  if (!(await pollUntil(gone, REMOVE_TIMEOUT_MS)))
    throw new WeftError('environment', `${folder} still holds a process`);
}

/** Bounds each QEMU's memory, CPU time and threads. */
export class Cgroups {
  private constructor(private readonly hierarchies: readonly Hierarchy[]) {}

  /** Tries each tree, and keeps those that work. `problems` says what is lost with the others. */
  static async open(parent: string | undefined): Promise<{ cgroups: Cgroups; problems: string[] }> {
    const read = (name: string): Promise<string> => readFile(`/proc/self/${name}`, 'utf8').catch(() => '');
    const found = findHierarchies(await read('mountinfo'), await read('cgroup'), parent);
    const problems = CONTROLLERS.filter((each) => !found.some(({ controllers }) => controllers.includes(each))).map(
      (controller) => `the ${controller} cgroup controller is not mounted`,
    );
    const working: Hierarchy[] = [];
    const name = `weft-trial${randomBytes(6).toString('hex')}`;
    for (const hierarchy of found) {
      await create(hierarchy, name, { memoryBytes: GiB, cpus: 1, tasks: 1 }).then(
        () => working.push(hierarchy),
        (error) => problems.push(`cannot make a cgroup in ${hierarchy.parent} (${messageOf(error)})`),
      );
      await rmdir(join(hierarchy.parent, name)).catch(() => {});
    }
    return { cgroups: new Cgroups(working), problems };
  }

  /** Puts a process that has not yet become QEMU under `limits`. The cgroups are noted in `dir` before they are made. */
  async enclose(dir: string, instance: string, limits: Limits, pid: number, watchdogPid?: number): Promise<void> {
    const name = `weft-${instance}`;
    await writeState(join(dir, JOURNAL), { folders: this.hierarchies.map(({ parent }) => join(parent, name)) });
    for (const hierarchy of this.hierarchies) {
      await create(hierarchy, name, limits);
      await set(join(hierarchy.parent, name), 'cgroup.procs', String(pid));
      if (watchdogPid === undefined || !hierarchy.tracksServices) continue;
      // Out of the daemon's service, and out of the guest's limits, which must not hold it up.
      const watchdogs = join(hierarchy.parent, 'watchdogs');
      await mkdir(watchdogs, { recursive: true });
      await set(watchdogs, 'cgroup.procs', String(watchdogPid));
    }
  }
}

/** Call once the guest's process is gone. Safe to repeat, and for a guest that had none. */
export async function removeCgroups(dir: string): Promise<void> {
  const journal = await readState(join(dir, JOURNAL), journalSchema);
  if (!journal) return;
  for (const folder of journal.folders) await remove(folder);
  await rm(join(dir, JOURNAL), { force: true });
}
