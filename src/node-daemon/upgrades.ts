// The releases that admins have sent to this host, and which of them is to run. Only one process writes at a time:
// the daemon while there is one, and otherwise its launcher.

import { existsSync } from 'node:fs';
import { mkdir, readdir, readFile, realpath, rename, rm, statfs } from 'node:fs/promises';
import { join } from 'node:path';
import { z } from 'zod';
import { messageOf, WeftError } from '../resources/errors.js';
import { hostReleaseSchema, upgradeStateSchema } from '../resources/fleet.js';
import { GiB } from '../resources/quantity.js';
import { readState, syncPath, writeHashed, writeState } from '../runtime/files.js';
import { hostPackage, releaseOf } from '../runtime/host-package.js';
import { runningPrograms, runProgram } from '../runtime/processes.js';

const MOST_BYTES = 2 * GiB;
const STEP_MS = 120_000;

/** The launcher may be of any earlier release, so this shape and its format number never change. */
const stateSchema = upgradeStateSchema.extend({ installed: hostReleaseSchema, timeoutMs: z.int().optional() });
type State = z.output<typeof stateSchema>;

/** Guests, and perhaps an appliance, share the disk. */
async function requireRoom(folder: string): Promise<void> {
  const { bavail, bsize } = await statfs(folder);
  if (bavail * bsize < MOST_BYTES) throw new Error(`less than 2Gi is free in ${folder}`);
}

/** Gives the name of the release, once that has shown that it runs on this machine. */
async function unpack(archive: string, into: string): Promise<string> {
  const home = join(into, hostPackage.folder);
  const options = { env: { PATH: process.env.PATH }, timeoutMs: STEP_MS };
  await runProgram(['tar', '--no-same-owner', '-xzf', archive, '-C', into], options);
  if (!existsSync(join(home, hostPackage.checksums)))
    throw new Error(`it has no ${hostPackage.folder}/${hostPackage.checksums}`);
  await runProgram(['sha256sum', '--check', '--quiet', hostPackage.checksums], { ...options, cwd: home });
  const version = await runProgram([join(home, 'bin/weft'), '--version'], { ...options, timeoutMs: 30_000 });
  const release = hostReleaseSchema.safeParse(
    releaseOf(version.trim(), await readFile(join(home, hostPackage.checksums), 'utf8')),
  );
  if (!release.success) throw new Error('its "weft --version" prints no version');
  // Each QEMU runs as a user of its own, who must be able to read it.
  await runProgram(['chmod', '-R', 'u=rwX,go=rX', home], options);
  await runProgram(['sync', '--file-system', home], options);
  return release.data;
}

export class Upgrades {
  readonly folder: string;
  #isChanging = false;

  /** `installed` is the release that the service manager starts. */
  constructor(
    dir: string,
    readonly installed: string,
  ) {
    this.folder = join(dir, 'upgrades');
  }

  homeOf(release: string): string {
    return join(this.folder, 'releases', release);
  }

  /** An install on the host itself overrules all that was sent before. */
  async read(): Promise<State> {
    const { installed } = this;
    const state = await readState(this.#stateFile, stateSchema);
    return state?.installed === installed ? state : { installed, current: installed };
  }

  store(sha256: string, data: AsyncIterable<Uint8Array>): Promise<string> {
    return this.#alone(async ({ trial }) => {
      if (trial) throw new WeftError('conflict', `the host is trying ${trial}`);
      const work = join(this.folder, 'work');
      const archive = join(work, hostPackage.archive);
      try {
        await rm(work, { recursive: true, force: true });
        await mkdir(work, { recursive: true, mode: 0o700 });
        await requireRoom(work);
        if ((await writeHashed(archive, data, MOST_BYTES)) !== sha256) throw new Error(`its SHA-256 is not ${sha256}`);
        const release = await unpack(archive, work);
        await requireRoom(work);
        await mkdir(this.homeOf(''), { recursive: true });
        if (!this.#has(release)) await rename(join(work, hostPackage.folder), this.homeOf(release));
        await syncPath(this.homeOf(''));
        await this.#prune(release, work);
        return release;
      } catch (error) {
        throw new WeftError('invalid', `the package is refused, and nothing was changed: ${messageOf(error)}`);
      } finally {
        await rm(work, { recursive: true, force: true });
      }
    });
  }

  /** False if there is nothing to do, as for a repeated request. */
  beginTrial(release: string, timeoutMs: number): Promise<boolean> {
    return this.#alone(async (state) => {
      const { trial, current } = state;
      if (trial && trial !== release) throw new WeftError('conflict', `the host is trying ${trial}`);
      if (!this.#has(release))
        throw new WeftError('not_found', `the host has no release ${release}: send its package first`);
      if (release === (trial ?? current)) return false;
      await this.#write({ ...state, trial: release, timeoutMs, failure: undefined });
      return true;
    });
  }

  /** Without `failure`, the release on trial becomes the current one. */
  async endTrial(failure?: string): Promise<void> {
    const { trial, timeoutMs: _, ...state } = await this.read();
    if (!trial) return;
    // So that a rollback that is repeated does not go forward again.
    const previous = trial === state.previous ? undefined : state.current;
    await this.#write(failure ? { ...state, failure: `${trial} ${failure}` } : { ...state, current: trial, previous });
  }

  /** Or it would count again, if the release that it was written under were installed once more. */
  async forgetOverruled(): Promise<void> {
    const state = await readState(this.#stateFile, stateSchema);
    if (state && state.installed !== this.installed) await rm(this.#stateFile);
  }

  get #stateFile(): string {
    return join(this.folder, 'state.json');
  }

  #has(release: string): boolean {
    return release === this.installed || existsSync(this.homeOf(release));
  }

  async #write(state: State): Promise<void> {
    await mkdir(this.folder, { recursive: true, mode: 0o700 });
    await writeState(this.#stateFile, { ...state, format: 1 });
  }

  async #alone<Result>(work: (state: State) => Promise<Result>): Promise<Result> {
    if (this.#isChanging) throw new WeftError('conflict', 'the host is taking another package');
    this.#isChanging = true;
    try {
      return await work(await this.read());
    } finally {
      this.#isChanging = false;
    }
  }

  /** A guest runs the QEMU of the release that started it. */
  async #prune(newest: string, trash: string): Promise<void> {
    const { current, previous } = await this.read();
    const [store, programs] = [await realpath(this.homeOf('')), await runningPrograms()];
    for (const name of await readdir(store)) {
      const isKept =
        [newest, current, previous].includes(name) || programs.some((path) => path.startsWith(`${store}/${name}/`));
      if (!isKept) await rename(join(store, name), join(trash, name));
    }
  }
}
