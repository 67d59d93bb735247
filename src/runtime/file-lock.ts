import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { mkdir, open } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import { messageOf, WeftError } from '../resources/errors.js';
import { readIfPresent } from './files.js';
import type { Running } from './teardown.js';

/** Takes the kernel's lock on `path`, which ends with this process however that ends. Undefined if another has it. */
export async function tryLock(path: string, waitSeconds = 0, signal?: AbortSignal): Promise<Running | undefined> {
  await mkdir(dirname(path), { recursive: true, mode: 0o700 });
  const file = await open(path, 'a', 0o600);
  // Node has no flock(). The lock belongs to the open file, so it stays with us when the helper exits.
  const helper = spawn('flock', ['--wait', String(waitSeconds), '3'], {
    signal,
    stdio: ['ignore', 'ignore', 'ignore', file.fd],
  });
  const [code] = await once(helper, 'exit').catch(async (error) => {
    await file.close();
    throw new WeftError('environment', `cannot lock ${path} with flock (from util-linux): ${messageOf(error)}`);
  });
  if (code !== 0) {
    await file.close();
    return undefined;
  }
  await file.truncate();
  await file.write(`${process.pid}\n`);
  return { stop: () => file.close() };
}

function lockFile(dir: string, owner: string): string {
  return join(dir, `${owner.replaceAll(' ', '-')}.lock`);
}

export async function isLocked(dir: string, owner: string): Promise<boolean> {
  const lock = await tryLock(lockFile(dir, owner));
  await lock?.stop();
  return !lock;
}

/** Makes `dir` this process's own. `owner` names the command, for the message that a second one gets. */
export async function lockFolder(
  dir: string,
  owner: string,
  advice = 'stop it, or use another folder',
): Promise<Running> {
  const path = lockFile(dir, owner);
  const lock = await tryLock(path);
  if (lock) return lock;
  const pid = (await readIfPresent(path))?.trim();
  throw new WeftError('environment', `"${owner}" is already running in ${dir} (process ${pid}): ${advice}`);
}
