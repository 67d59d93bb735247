// Folders that are never changed, and a link that names the one in use.
import { existsSync } from 'node:fs';
import { mkdir, readdir, readlink, realpath, rename, rm, symlink } from 'node:fs/promises';
import { basename, dirname, join, relative } from 'node:path';
import { syncPath } from '../runtime/files.js';
import { runningPrograms, runProgram } from '../runtime/processes.js';

export async function replaceLink(link: string, target: string): Promise<void> {
  await mkdir(dirname(link), { recursive: true });
  await rm(`${link}.new`, { force: true });
  await symlink(target, `${link}.new`);
  await rename(`${link}.new`, link);
  await syncPath(dirname(link));
}

export class VersionedFolder {
  constructor(
    private readonly store: string,
    private readonly link: string,
    /** A link to keep the version before. */
    private readonly previous?: string,
  ) {}

  /** Has `fill` make the version `name`, unless it is there. It appears whole or not at all. */
  async add(name: string, fill: (dir: string) => Promise<void>): Promise<void> {
    if (existsSync(join(this.store, name))) return;
    const staged = join(this.store, '.new');
    await rm(staged, { recursive: true, force: true });
    await mkdir(staged, { recursive: true });
    try {
      await fill(staged);
      await runProgram(['sync', '--file-system', staged], { timeoutMs: 600_000 });
      await rename(staged, join(this.store, name));
      await syncPath(this.store);
    } finally {
      await rm(staged, { recursive: true, force: true });
    }
  }

  async use(name: string): Promise<void> {
    const before = await readlink(this.link).catch(() => undefined);
    const target = relative(dirname(this.link), join(this.store, name));
    if (before === target) return;
    if (before && this.previous) await replaceLink(this.previous, before);
    await replaceLink(this.link, target);
  }

  /** Removes the versions that no link names and no process runs from. */
  async prune(): Promise<void> {
    if (!existsSync(this.store)) return;
    const links = [this.link, this.previous ?? this.link];
    const kept = await Promise.all(links.map((link) => readlink(link).then(basename, () => '')));
    const programs = await runningPrograms();
    const store = await realpath(this.store);
    const doomed = join(store, '.old');
    await rm(doomed, { recursive: true, force: true });
    for (const name of await readdir(store)) {
      if (kept.includes(name) || programs.some((path) => path.startsWith(`${join(store, name)}/`))) continue;
      // Renamed first, or a part that an interruption left would pass for that version.
      await rename(join(store, name), doomed);
      await rm(doomed, { recursive: true });
    }
  }
}
