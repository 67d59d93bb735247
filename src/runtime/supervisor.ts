import { once } from 'node:events';
import { copyFile, rm, stat, truncate } from 'node:fs/promises';
import { join } from 'node:path';
import { messageOf } from '../resources/errors.js';
import { MiB } from '../resources/quantity.js';
import { readState, writeAtomic, writeState } from './files.js';
import { endProcess, type ProcessId, processIdSchema, signalProcess, spawnRecorded } from './processes.js';
import type { Running } from './teardown.js';
import { pause, startLoop } from './waiting.js';

const MAX_LOG_BYTES = 16 * MiB;
const HEALTHY_AFTER_MS = 10_000;

export interface Supervision {
  /** Names the files in `dir`: NAME.pid, NAME.process.json and NAME.log. */
  name: string;
  dir: string;
  command: readonly string[];
  env?: NodeJS.ProcessEnv;
  /** How long it gets between SIGTERM and SIGKILL. */
  graceMs: number;
  /** While this is true, it is not started again. */
  isHeld?(): boolean;
  onExit(how: string): void;
}

interface Supervised extends Running {
  /** Signals the program, if it is running. */
  signal(name: NodeJS.Signals): void;
}

export function supervisedProcess(dir: string, name: string): Promise<ProcessId | undefined> {
  return readState(join(dir, `${name}.process.json`), processIdSchema);
}

/** Ends the process that a supervisor recorded under `name`, if it still lives, and clears the record. */
export async function endSupervised(dir: string, name: string, graceMs: number): Promise<void> {
  const id = await supervisedProcess(dir, name);
  if (id) await endProcess(id, graceMs);
  await rm(join(dir, `${name}.pid`), { force: true });
  await rm(join(dir, `${name}.process.json`), { force: true });
}

/** Keeps a program running, with backoff, until stopped. The program does not outlive this process. */
export async function supervise(options: Supervision): Promise<Supervised> {
  const { name, dir, command, env, graceMs } = options;
  const logFile = join(dir, `${name}.log`);
  const stopping = new AbortController();
  const { signal } = stopping;
  let current: ProcessId | undefined;
  const record = async (id: ProcessId): Promise<void> => {
    await writeState(join(dir, `${name}.process.json`), id);
    await writeAtomic(join(dir, `${name}.pid`), `${id.pid}\n`, 0o644);
    current = id;
  };
  const runOnce = async (): Promise<string> => {
    const child = await spawnRecorded({ command, env, logFile, record, diesWithParent: true });
    if (child.exitCode === null && child.signalCode === null) await once(child, 'exit', { signal });
    return child.signalCode ? `was killed by ${child.signalCode}` : `exited with code ${child.exitCode}`;
  };
  const keepRunning = async (): Promise<void> => {
    let backoffMs = 250;
    while (!signal.aborted) {
      const startedAt = performance.now();
      const how = await runOnce().catch((error) => `did not start: ${messageOf(error)}`);
      if (signal.aborted) return;
      options.onExit(how);
      backoffMs = performance.now() - startedAt > HEALTHY_AFTER_MS ? 250 : Math.min(backoffMs * 2, 5000);
      if (!options.isHeld?.()) await pause(backoffMs, signal);
      while (options.isHeld?.() && !signal.aborted) await pause(50, signal);
    }
  };
  const trimLog = async (): Promise<void> => {
    if ((await stat(logFile)).size < MAX_LOG_BYTES) return;
    await copyFile(logFile, `${logFile}.1`);
    await truncate(logFile);
  };

  await endSupervised(dir, name, graceMs);
  const running = keepRunning();
  startLoop(trimLog, { everyMs: 10_000, signal, onError: () => {} });
  return {
    signal: (which) => current && signalProcess(current, which),
    stop: async () => {
      stopping.abort();
      await running;
      await endSupervised(dir, name, graceMs);
    },
  };
}
