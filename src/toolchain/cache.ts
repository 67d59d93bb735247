import { accessSync, constants, existsSync, statSync } from 'node:fs';
import { mkdir, rename, rm, writeFile } from 'node:fs/promises';
import { delimiter, join, resolve } from 'node:path';
import { messageOf, WeftError } from '../resources/errors.js';
import { tryLock } from '../runtime/file-lock.js';
import { packageFile, userFolder } from '../runtime/files.js';
import { runProgram } from '../runtime/processes.js';
import { PrivateApt } from './apt.js';
import type { Bundle } from './bundles.js';

export interface FetchOptions {
  /** Told each step. `detail` changes often within one step. */
  progress?(step: string, detail?: string): void;
  signal?: AbortSignal;
}

export function cacheFolder(): string {
  return join(userFolder('CACHE'), 'programs-v1');
}

export function bundleFolder(bundle: Bundle): string {
  return join(cacheFolder(), bundle.name);
}

/** Where the host package keeps all its bundles, in one tree. Weft from anywhere else has no such folder. */
export const PACKAGED_PROGRAMS = 'programs';

export function findOnPath(program: string): string | undefined {
  // A user's PATH lacks the sbin folders, where tools such as mke2fs live that need no root.
  const folders = [...(process.env.PATH ?? '').split(delimiter).filter(Boolean), '/usr/sbin', '/sbin'];
  return folders
    .map((folder) => resolve(folder, program))
    .find((path) => {
      try {
        accessSync(path, constants.X_OK);
        return statSync(path).isFile();
      } catch {
        return false;
      }
    });
}

/** Where a bundle's program is: in the host package, on PATH, or else in the cache. */
export function findProgram(bundle: Bundle, program: string): string | undefined {
  const under = (root: string): string | undefined => [launcherPath(root, program)].find((path) => existsSync(path));
  return under(packageFile(PACKAGED_PROGRAMS)) ?? findOnPath(program) ?? under(bundleFolder(bundle));
}

export function launcherPath(root: string, program: string): string {
  return join(root, 'weft-bin', program);
}

/** Writes the scripts that run a bundle's programs from the tree at `root`, wherever that is moved. */
export async function writeLaunchers(bundle: Bundle, root: string): Promise<void> {
  await mkdir(launcherPath(root, ''), { recursive: true });
  for (const [program, commandLine] of Object.entries(bundle.programs)) {
    const script = [
      '#!/bin/sh',
      'root=$(dirname "$0")/..',
      'export LD_LIBRARY_PATH="$root/usr/lib/x86_64-linux-gnu:$root/lib/x86_64-linux-gnu"',
      commandLine.includes('"$@"') ? `exec ${commandLine}` : `exec ${commandLine} "$@"`,
    ];
    await writeFile(launcherPath(root, program), `${script.join('\n')}\n`, { mode: 0o755 });
  }
}

export function canFetch(): boolean {
  return process.platform === 'linux' && process.arch === 'x64' && ['apt-get', 'dpkg-deb'].every(findOnPath);
}

/** Puts `bundles` in the cache. Each appears whole or not at all, and processes that ask at once take turns. */
export async function fetchBundles(bundles: readonly Bundle[], { progress, signal }: FetchOptions): Promise<void> {
  if (bundles.length === 0) return;
  const byHand = bundles.map(({ name, elsewhere }) => `\n  ${name}: ${elsewhere}`).join('');
  if (!canFetch()) {
    throw new WeftError('environment', `Weft fetches what it needs only through apt, on x86-64 Linux. Here:${byHand}`);
  }
  const lockFile = join(cacheFolder(), 'lock');
  let lock = await tryLock(lockFile);
  if (!lock) progress?.('Waiting for another Weft process that is fetching programs');
  lock ??= await tryLock(lockFile, 1800, signal);
  if (!lock) throw new WeftError('environment', `another process has held ${lockFile} for 30 minutes`);
  const work = join(cacheFolder(), 'work');
  try {
    const missing = bundles.filter((bundle) => !existsSync(bundleFolder(bundle)));
    if (missing.length === 0) return;
    await rm(work, { recursive: true, force: true });
    progress?.(`Fetching programs through apt into ${cacheFolder()} (no root; the system is not changed)`);
    const apt = await PrivateApt.open(join(work, 'apt'), signal);
    for (const [index, bundle] of missing.entries()) {
      const step = `[${index + 1}/${missing.length}] ${bundle.name}`;
      progress?.(step);
      await unpackBundle(apt, bundle, join(work, bundle.name), (detail) => progress?.(step, detail));
    }
  } catch (error) {
    const advice = `Check the network and apt's sources, and run this again. Or else:${byHand}`;
    throw new WeftError('environment', `cannot fetch programs: ${messageOf(error)}\n${advice}`);
  } finally {
    await rm(work, { recursive: true, force: true });
    await lock.stop();
  }
}

async function unpackBundle(
  apt: PrivateApt,
  bundle: Bundle,
  root: string,
  progress: (text: string) => void,
): Promise<void> {
  const named = bundle.metapackages
    ? await Promise.all(bundle.packages.map((name) => apt.resolveMetapackage(name)))
    : bundle.packages;
  const libraries = bundle.libraries ? await apt.librariesOf(named) : [];
  await apt.unpack([...new Set([...named, ...libraries])], root, progress);
  await writeLaunchers(bundle, root);
  await runProgram(['sync', '--file-system', root], { timeoutMs: 600_000 });
  await rename(root, bundleFolder(bundle));
}
