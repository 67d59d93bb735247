// Runs the daemon of whichever release an admin has chosen. The installed release stays on as its parent, so the way
// back depends on no code of the release that is being tried.

import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { join } from 'node:path';
import { messageOf, WeftError } from '../resources/errors.js';
import { ownRelease } from '../runtime/host-package.js';
import { endProcess, identify } from '../runtime/processes.js';
import { pause } from '../runtime/waiting.js';
import { Upgrades } from './upgrades.js';

const STOP_MS = 8000;
const MAKE_WAY_MS = 30_000;
/** For the answer to whoever began the trial. */
const ANSWER_MS = 300;

/** What a daemon knows of its own release. */
export interface Tenure {
  release: string;
  upgrades: Upgrades;
  /** Ends this daemon, so that the release on trial can start. */
  makeWay(): void;
}

type Run = (tenure: Tenure, signal: AbortSignal) => Promise<void>;

async function runHere(run: Run, upgrades: Upgrades, release: string, stop: AbortSignal): Promise<void> {
  const outdated = new AbortController();
  let stuck: NodeJS.Timeout | undefined;
  const makeWay = (): void => {
    setTimeout(() => outdated.abort(), ANSWER_MS);
    // Whoever started this process then starts the release on trial.
    stuck = setTimeout(() => process.exit(1), MAKE_WAY_MS).unref();
  };
  await run({ release, upgrades, makeWay }, AbortSignal.any([stop, outdated.signal]));
  if (!process.env.WEFT_RELEASE) clearTimeout(stuck);
}

async function runAsChild(upgrades: Upgrades, release: string, signal: AbortSignal): Promise<void> {
  // The package's Node may have libraries of its own on LD_LIBRARY_PATH.
  const env = { ...process.env, LD_LIBRARY_PATH: undefined, WEFT_RELEASE: release, WEFT_INSTALLED: upgrades.installed };
  const command = ['--pdeathsig', 'KILL', join(upgrades.homeOf(release), 'bin/weft'), ...process.argv.slice(2)];
  const child = spawn('setpriv', command, { env, stdio: ['ignore', 'inherit', 'pipe'] });
  const id = identify(child.pid ?? 0);
  let lastWords = '';
  child.stderr.setEncoding('utf8').on('data', (text: string) => {
    process.stderr.write(text);
    lastWords = (lastWords + text).slice(-500);
  });
  const end = (): void => void (id && endProcess(id, STOP_MS).catch(() => {}));
  signal.addEventListener('abort', end);
  if (signal.aborted) end();
  const closed = once(child, 'close').catch(() => {});
  const [code, killedBy] = await once(child, 'exit').finally(() => signal.removeEventListener('abort', end));
  // Its last words may come after its end, and a process that it has left may hold the pipe for good.
  await Promise.race([closed, pause(200)]);
  child.stderr.destroy();
  if (code !== 0 && !signal.aborted)
    throw new WeftError(
      'environment',
      `its daemon ended with ${killedBy ?? `code ${code}`}: ${lastWords.trim().split('\n').at(-1)}`,
    );
}

/** Aborts `late` unless the trial of `release` is over within its time. */
async function timeTrial(
  upgrades: Upgrades,
  release: string,
  timeoutMs: number,
  over: AbortSignal,
  late: AbortController,
): Promise<void> {
  await pause(timeoutMs, over);
  const state = await upgrades.read().catch(() => undefined);
  if (!over.aborted && (state?.trial ?? release) === release && state?.current !== release) late.abort();
}

/** Returns once `stop` has aborted. It throws if a daemon fails that is not on trial. */
export async function launchDaemon(dir: string, stop: AbortSignal, run: Run): Promise<void> {
  const { WEFT_RELEASE: chosen, WEFT_INSTALLED: installed = await ownRelease() } = process.env;
  const upgrades = new Upgrades(dir, installed);
  if (chosen) return runHere(run, upgrades, chosen, stop);
  await upgrades.forgetOverruled();
  /** A trial whose failure could not be written down, as on a full disk. */
  let failed: string | undefined;
  const read = async (): ReturnType<Upgrades['read']> => {
    const state = await upgrades.read();
    return state.trial === failed ? { ...state, trial: undefined } : state;
  };
  while (!stop.aborted) {
    const { current, trial, timeoutMs = 0 } = await read();
    const release = trial ?? current;
    const [over, late] = [new AbortController(), new AbortController()];
    const signal = AbortSignal.any([stop, late.signal]);
    if (trial) void timeTrial(upgrades, trial, timeoutMs, over.signal, late);
    const running =
      release === installed ? runHere(run, upgrades, release, signal) : runAsChild(upgrades, release, signal);
    const failure = await running.then(
      () => undefined,
      (error: unknown) => ({ error }),
    );
    over.abort();
    if (stop.aborted) return;
    const after = await read();
    if (after.trial === release) {
      const why = late.signal.aborted
        ? `did not reach the leader within ${timeoutMs / 1000} s`
        : `failed: ${messageOf(failure?.error ?? 'it stopped')}`;
      failed = await upgrades.endTrial(why.slice(0, 1000)).then(
        () => undefined,
        () => release,
      );
    } else if (failure && !after.trial) throw failure.error;
    else if (!after.trial && !late.signal.aborted) return;
  }
}

/** Runs this same command as the release that an admin has chosen, whose files it may not know. False if that is this one. */
export async function handOver(dir: string, signal: AbortSignal): Promise<boolean> {
  if (process.env.WEFT_RELEASE) return false;
  const upgrades = new Upgrades(dir, await ownRelease());
  const { current } = await upgrades.read();
  if (current !== upgrades.installed) await runAsChild(upgrades, current, signal);
  return current !== upgrades.installed;
}
