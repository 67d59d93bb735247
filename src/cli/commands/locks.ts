import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { constants } from 'node:os';
import type { HeldLock, Locks } from '../../client/locks.js';
import { codeOf, messageOf, WeftError } from '../../resources/errors.js';
import { pause } from '../../runtime/waiting.js';
import { type Globals, openContext } from '../context.js';
import { print, printTable } from '../output.js';
import { progressLines, tell } from '../terminal.js';

async function openLocks(options: Globals): Promise<Locks> {
  const { client, project } = await openContext(options);
  return client.locks(project);
}

export async function list(options: Globals): Promise<void> {
  const answer = await (await openLocks(options)).list();
  const rows = answer.items.map((lock) => ({
    NAME: lock.name,
    HOLDER: lock.holder,
    TTL: lock.ttl,
    TOKEN: lock.fencingToken,
    SINCE: lock.acquiredAt,
  }));
  print(options.output, answer, () => (rows.length > 0 ? printTable(rows) : tell('No lock is held.')));
}

async function take(locks: Locks, name: string, { ttl, wait }: { ttl: string; wait: boolean }): Promise<HeldLock> {
  const progress = progressLines();
  for (;;) {
    try {
      return await locks.hold(name, { ttl });
    } catch (error) {
      if (!wait || !['lock_held', 'lease_lost'].includes(String(codeOf(error)))) throw error;
      progress(`Waiting: ${messageOf(error)}`);
    }
    // Reading is free, and each try at acquiring is a write.
    do await pause(200 + Math.random() * 200);
    while ((await locks.list()).items.some((lock) => lock.name === name));
  }
}

/** Runs the command as a process group of its own, and gives its exit code. */
async function runWhileHeld(lock: HeldLock, [program = '', ...args]: string[]): Promise<number> {
  lock.lost.throwIfAborted();
  // Kills the group once its input closes: when the command is over, or when this process is killed.
  const guard = spawn('sh', ['-c', 'read -r group && { read -r _; kill -KILL "-$group"; }'], {
    detached: true,
    stdio: ['pipe', 'ignore', 'ignore'],
  });
  const guardDone = once(guard, 'exit');
  const child = spawn(program, args, {
    detached: true,
    stdio: 'inherit',
    env: { ...process.env, WEFT_FENCING_TOKEN: lock.fencingToken },
  });
  if (child.pid) guard.stdin.write(`${child.pid}\n`);
  const signalGroup = (signal: NodeJS.Signals): void => {
    if (child.pid && child.exitCode === null && child.signalCode === null) process.kill(-child.pid, signal);
  };
  for (const signal of ['SIGINT', 'SIGTERM', 'SIGHUP', 'SIGQUIT'] as const)
    process.on(signal, () => signalGroup(signal));
  // Ctrl-Z would stop the renewals and leave the command running.
  process.on('SIGTSTP', () => {});
  lock.lost.addEventListener('abort', () => {
    signalGroup('SIGTERM');
    setTimeout(() => signalGroup('SIGKILL'), lock.remainingMs() * 0.75).unref();
  });
  try {
    await once(child, 'exit');
    return child.exitCode ?? 128 + constants.signals[child.signalCode ?? 'SIGKILL'];
  } catch (error) {
    throw new WeftError('environment', `cannot run ${program}: ${messageOf(error)}`);
  } finally {
    guard.stdin.end();
    await guardDone;
  }
}

export async function run(
  options: Globals & { ttl: string; wait: boolean },
  name: string,
  command: string[],
): Promise<void> {
  const lock = await take(await openLocks(options), name, options);
  process.exitCode = await runWhileHeld(lock, command).finally(() => lock.release());
  if (lock.lost.aborted) throw new WeftError('lease_lost', `${messageOf(lock.lost.reason)}; the command was stopped`);
}
