// The folder, the cores and the processes of one benchmark.
import { execFileSync, spawn } from 'node:child_process';
import { once } from 'node:events';
import { closeSync, mkdirSync, mkdtempSync, openSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { availableParallelism, tmpdir } from 'node:os';
import { dirname, join } from 'node:path';
import { userFolder } from '../../dist/runtime/files.js';
import { Teardown } from '../../dist/runtime/teardown.js';
import { pause } from '../../dist/runtime/waiting.js';

/** A server has one core for all its processes. The load, and whatever a proxy calls, have the other. */
export const CORES = { server: '0', load: '1' };
const STOP_MS = 15_000;

/** Waits until `check` gives something truthy, and gives that. It may throw meanwhile. */
export async function until(what, check, timeoutMs = 180_000) {
  const deadline = performance.now() + timeoutMs;
  for (let cause; ; await pause(250)) {
    try {
      const result = await check();
      if (result) return result;
      cause = undefined;
    } catch (error) {
      cause = error;
    }
    if (performance.now() > deadline) throw new Error(`gave up waiting for ${what}`, { cause });
  }
}

export function moveToLoadCore() {
  if (availableParallelism() < 2) throw new Error('this needs two cores');
  execFileSync('taskset', ['--all-tasks', '--pid', '--cpu-list', CORES.load, String(process.pid)]);
}

/** The CPU time of a process, or of one of its threads, in microseconds. */
export function cpuMicrosOf(pid, thread) {
  const fields = readFileSync(`/proc/${pid}${thread ? `/task/${thread}` : ''}/stat`, 'utf8')
    .split(') ')[1]
    .split(' ');
  return (Number(fields[11]) + Number(fields[12])) * 10_000;
}

class Stage extends Teardown {
  dir = mkdtempSync(join(tmpdir(), 'weft-bench-'));
  #logs = new Map();
  #addresses = 0;

  constructor() {
    super();
    this.defer(() => rmSync(this.dir, { recursive: true, force: true }));
  }

  /** A loopback address that no other benchmark has, so that every server can keep its usual ports. */
  address() {
    return `127.${10 + (process.pid % 5)}.${(process.pid >> 3) % 256}.${++this.#addresses}`;
  }

  write(name, content) {
    const path = join(this.dir, name);
    mkdirSync(dirname(path), { recursive: true });
    writeFileSync(path, content);
    return path;
  }

  /** Runs a program until the stage stops, or its own `stop`. `core` may be a list, as taskset takes it. */
  start(name, command, { core = CORES.server, env } = {}) {
    const log = join(this.dir, `${name}.log`);
    const output = openSync(log, 'a');
    const child = spawn('taskset', ['--cpu-list', core, ...command], {
      cwd: this.dir,
      // A peer takes settings, and the addresses of other servers, from its environment.
      env: { PATH: process.env.PATH, HOME: this.dir, XDG_CACHE_HOME: dirname(userFolder('CACHE')), ...env },
      stdio: ['ignore', output, output],
    });
    closeSync(output);
    this.#logs.set(name, log);
    const exited = once(child, 'exit');
    const stop = async () => {
      const timer = setTimeout(() => child.kill('SIGKILL'), STOP_MS);
      child.kill();
      await exited.finally(() => clearTimeout(timer));
    };
    this.defer(stop);
    return { pid: child.pid, stop };
  }

  lastWords() {
    const tail = (log) => readFileSync(log, 'utf8').trimEnd().split('\n').slice(-5).join('\n');
    return [...this.#logs].map(([name, log]) => `${name}:\n${tail(log)}`).join('\n');
  }
}

/** Gives `work` a stage, and clears it afterwards, also on Ctrl-C. */
export async function onStage(work) {
  const stage = new Stage();
  const interrupt = () => stage.stop().finally(() => process.exit(130));
  process.once('SIGINT', interrupt).once('SIGTERM', interrupt);
  try {
    return await work(stage);
  } catch (error) {
    if (!stage.signal.aborted) console.error(stage.lastWords());
    throw error;
  } finally {
    await stage.stop();
    process.off('SIGINT', interrupt).off('SIGTERM', interrupt);
  }
}
