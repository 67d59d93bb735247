import { mkdir, rename, stat, truncate, writeFile } from 'node:fs/promises';
import { dirname } from 'node:path';
import { codeOf } from '../resources/errors.js';
import { syncPath } from '../runtime/files.js';
import { runProgram } from '../runtime/processes.js';
import type { VmmTools } from './tools.js';

const BLOCK_BYTES = 4096;
const COPY_TIMEOUT_MS = 600_000;

/** Makes the sparse ext4 disk at `path`, or grows the one that is there. It never shrinks.
 * The guest grows the file system: the host never reads one that a tenant has written.
 */
export async function prepareDisk(path: string, bytes: number, tools: VmmTools): Promise<void> {
  const size = bytes - (bytes % BLOCK_BYTES);
  const existing = await stat(path).catch((error) => (codeOf(error) === 'ENOENT' ? undefined : Promise.reject(error)));
  if (existing) {
    if (existing.size < size) await truncate(path, size);
    return;
  }
  const fresh = `${path}.new`;
  await mkdir(dirname(path), { recursive: true, mode: 0o700 });
  await writeFile(fresh, '', { mode: 0o600 });
  await truncate(fresh, size);
  // A new sparse file reads as zeros, so nothing needs clearing.
  const extended = 'lazy_itable_init=1,lazy_journal_init=1,nodiscard,root_owner=0:0';
  await runProgram([
    tools.mke2fs,
    '-q',
    '-F',
    '-t',
    'ext4',
    '-b',
    String(BLOCK_BYTES),
    '-m',
    '0',
    '-E',
    extended,
    fresh,
  ]);
  await syncPath(fresh);
  await rename(fresh, path);
  await syncPath(dirname(path));
}

/** Leaves holes for zeros, and shares blocks where the file system can. Only its owner may read the copy. */
export async function copySparse(from: string, to: string, signal?: AbortSignal): Promise<void> {
  await writeFile(to, '', { mode: 0o600 });
  await runProgram(['cp', '--sparse=always', '--reflink=auto', from, to], { signal, timeoutMs: COPY_TIMEOUT_MS });
}
