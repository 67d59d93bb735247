// Debian has no helm, so it is the one program that comes from conda-forge. Only charts need it.

import { existsSync } from 'node:fs';
import { copyFile, mkdir, mkdtemp, rename, rm } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import { WeftError } from '../resources/errors.js';
import { runProgram } from '../runtime/processes.js';
import { cacheFolder, findOnPath } from './cache.js';

/** From PATH or the cache, or else fetched with micromamba. */
export async function provideHelm(signal?: AbortSignal): Promise<string> {
  const cached = join(cacheFolder(), 'helm', 'helm');
  const found = findOnPath('helm') ?? (existsSync(cached) ? cached : undefined);
  if (found) return found;
  const micromamba = findOnPath('micromamba');
  if (!micromamba)
    throw new WeftError('environment', 'charts need helm 3.16 or later on PATH, or micromamba to fetch it');
  await mkdir(dirname(cached), { recursive: true });
  const work = await mkdtemp(`${cached}-`);
  try {
    const source = ['--override-channels', '--channel', 'conda-forge', 'kubernetes-helm'];
    await runProgram([micromamba, 'create', '--yes', '--quiet', '--prefix', join(work, 'env'), ...source], {
      signal,
      timeoutMs: 600_000,
    });
    await copyFile(join(work, 'env/bin/helm'), join(work, 'helm'));
    await rename(join(work, 'helm'), cached);
    return cached;
  } finally {
    await rm(work, { recursive: true, force: true });
  }
}
