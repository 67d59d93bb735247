import { spawn } from 'node:child_process';
import type { Readable, Writable } from 'node:stream';
import { messageOf, WeftError } from '../resources/errors.js';

export interface Child {
  pid: number | undefined;
  stdin: Writable;
  stdout: Readable;
  /** Settles once it is gone: undefined for success, or else the end of its stderr. Rejects if it never ran. */
  ended: Promise<string | undefined>;
  kill(): void;
}

/** Runs a program whose input or output is a stream of bytes. `signal` kills it. */
export function startChild(
  [program = '', ...args]: readonly string[],
  { env = { PATH: process.env.PATH }, signal }: { env?: NodeJS.ProcessEnv; signal: AbortSignal },
): Child {
  signal.throwIfAborted();
  const child = spawn(program, args, { env });
  const kill = (): void => {
    child.kill('SIGKILL');
    // Unread output would hold back the `close` event.
    child.stdout.destroy();
  };
  signal.addEventListener('abort', kill);
  let stderr = '';
  child.stderr.setEncoding('utf8').on('data', (text: string) => {
    stderr = (stderr + text).slice(-2000);
  });
  child.stdin.on('error', () => {});
  const ended = new Promise<string | undefined>((resolve, reject) => {
    child.on('error', (error) => reject(new WeftError('environment', `cannot run ${program}: ${messageOf(error)}`)));
    child.once('close', (code, by) => resolve(code === 0 ? undefined : stderr.trim() || `ended with ${code ?? by}`));
  }).finally(() => signal.removeEventListener('abort', kill));
  ended.catch(() => {});
  return { pid: child.pid, stdin: child.stdin, stdout: child.stdout, ended, kill };
}
