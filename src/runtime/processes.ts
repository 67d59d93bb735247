import { type ChildProcess, type SpawnOptions, spawn } from 'node:child_process';
import { once } from 'node:events';
import { closeSync, openSync, readFileSync } from 'node:fs';
import { readdir, readlink } from 'node:fs/promises';
import { basename } from 'node:path';
import { Readable } from 'node:stream';
import { text } from 'node:stream/consumers';
import { z } from 'zod';
import { codeOf, messageOf, WeftError } from '../resources/errors.js';
import { pollUntil } from './waiting.js';

const LAST_OUTPUT_MS = 200;

/** Names one process for good: a process id alone is used again. */
export const processIdSchema = z.object({ pid: z.int().min(1), startTicks: z.string(), bootId: z.string() });
export type ProcessId = z.output<typeof processIdSchema>;

export function bootId(): string {
  return readFileSync('/proc/sys/kernel/random/boot_id', 'latin1').trim();
}

export function identify(pid: number): ProcessId | undefined {
  let stat: string;
  try {
    stat = readFileSync(`/proc/${pid}/stat`, 'latin1');
  } catch (error) {
    // Any other error, such as running out of descriptors, says nothing about the process.
    if (codeOf(error) === 'ENOENT' || codeOf(error) === 'ESRCH') return undefined;
    throw error;
  }
  const fields = stat.slice(stat.lastIndexOf(')') + 2).split(' ');
  // A zombie holds nothing, once its other threads are gone too.
  if (/[ZX]/.test(fields[0] ?? '') && Number(fields[17]) <= 1) return undefined;
  return {
    pid,
    startTicks: fields[19] ?? '',
    bootId: bootId(),
  };
}

export function isAlive(id: ProcessId): boolean {
  const now = identify(id.pid);
  return now?.startTicks === id.startTicks && now.bootId === id.bootId;
}

/** The path of each process's program. */
export async function runningPrograms(): Promise<string[]> {
  const pids = (await readdir('/proc')).filter((name) => /^\d+$/.test(name));
  return Promise.all(pids.map((pid) => readlink(`/proc/${pid}/exe`).catch(() => '')));
}

export function signalProcess(id: ProcessId, signal: NodeJS.Signals): void {
  try {
    if (isAlive(id)) process.kill(id.pid, signal);
  } catch (error) {
    if (codeOf(error) !== 'ESRCH') throw error;
  }
}

/** SIGTERM, then SIGKILL after `graceMs`. Returns once the process is gone. */
export async function endProcess(id: ProcessId, graceMs: number): Promise<void> {
  if (graceMs > 0) {
    signalProcess(id, 'SIGTERM');
    signalProcess(id, 'SIGCONT');
    if (await pollUntil(() => !isAlive(id), graceMs)) return;
  }
  signalProcess(id, 'SIGKILL');
  if (!(await pollUntil(() => !isAlive(id), 30_000))) {
    throw new WeftError('environment', `process ${id.pid} is still there 30 s after SIGKILL`);
  }
}

interface RecordedSpawn {
  command: readonly string[];
  /** Takes stdout and stderr. */
  logFile: string;
  cwd?: string;
  env?: NodeJS.ProcessEnv;
  /** Whether the kernel kills it when this process dies. */
  diesWithParent: boolean;
  /** A command to put in front, which runs the rest as a child that dies with it. */
  keeper?: readonly string[] | undefined;
  /** Stores the ids. The program runs only after this, so a crash cannot leave a process that nobody knows of. */
  record(id: ProcessId, keeper: ProcessId | undefined): Promise<void>;
}

export async function spawnRecorded(options: RecordedSpawn): Promise<ChildProcess> {
  const { cwd, env, keeper, logFile } = options;
  const gate = [
    '/bin/sh',
    '-c',
    'echo $$ >&3 && exec 3>&- && read -r go && exec "$@" </dev/null',
    'sh',
    ...options.command,
  ];
  const [program = '', ...args] = [
    ...(options.diesWithParent ? ['setpriv', '--pdeathsig', 'KILL'] : []),
    ...(keeper ?? []),
    ...gate,
  ];
  const output = openSync(logFile, 'a', 0o600);
  // Detached, so that Ctrl-C reaches only the parent, which then stops things in order.
  const child = spawn(program, args, { cwd, env, detached: true, stdio: ['pipe', output, output, 'pipe'] });
  closeSync(output);
  await once(child, 'spawn').catch((error) => {
    throw new WeftError('environment', `cannot run ${program}: ${messageOf(error)}`);
  });
  child.stdin?.on('error', () => {});
  try {
    const [, , , report] = child.stdio;
    const id = report instanceof Readable ? identify(Number(await text(report))) : undefined;
    // Asked after the gate has spoken: a keeper that is alive now takes the program with it when it dies.
    const outer = identify(child.pid ?? 0);
    if (!id || !outer) throw new WeftError('environment', `${program} ended at once: see ${logFile}`);
    await options.record(id, keeper && outer);
    child.stdin?.write('go\n');
    return child;
  } finally {
    child.stdin?.end();
  }
}

interface RunOptions extends Pick<SpawnOptions, 'cwd' | 'env' | 'signal'> {
  input?: string;
  timeoutMs?: number;
  /** Exit codes that mean success. Default: 0. */
  okCodes?: readonly number[];
  onOutput?(text: string): void;
}

/** Runs a program to its end and gives its stdout. A failure carries the end of its stderr. */
export async function runProgram(command: readonly string[], options: RunOptions = {}): Promise<string> {
  const [program = '', ...args] = command;
  const { input, timeoutMs = 60_000, okCodes = [0], onOutput, ...rest } = options;
  const child = spawn(program, args, rest);
  let timer = setTimeout(() => {
    child.kill('SIGKILL');
    // A process that it has left behind may hold the pipes for good.
    timer = setTimeout(() => {
      child.stdout.destroy();
      child.stderr.destroy();
    }, LAST_OUTPUT_MS);
  }, timeoutMs);
  let stdout = '';
  let stderr = '';
  // Without a process id there may be no pipes either, as when descriptors have run out. Its error follows.
  if (child.pid !== undefined) {
    child.stdout.setEncoding('utf8').on('data', (text: string) => {
      stdout += text;
      onOutput?.(text);
    });
    child.stderr.setEncoding('utf8').on('data', (text: string) => {
      stderr = (stderr + text).slice(-2000);
    });
    child.stdin.on('error', () => {}).end(input);
  }
  const [code, killedBy] = await once(child, 'close')
    .catch((error) => {
      throw new WeftError('environment', `cannot run ${program}: ${messageOf(error)}`);
    })
    .finally(() => clearTimeout(timer));
  if (okCodes.includes(code)) return stdout;
  const how = child.killed ? `did not finish in ${timeoutMs / 1000} s` : 'failed';
  const end = killedBy ? `killed by ${killedBy}` : `exit code ${code}`;
  throw new WeftError('environment', `${basename(program)} ${how}: ${stderr.trim() || end}`);
}
