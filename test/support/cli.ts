import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { existsSync, readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { WeftClient } from '../../src/client/index.js';
import { packageFile, userFolder } from '../../src/runtime/files.js';
import { isAlive } from '../../src/runtime/processes.js';
import { pollUntil } from '../../src/runtime/waiting.js';
import { stopAllGuests } from '../../src/vmm/stop-all.js';
import { freshAddress, tempDir } from './scope.js';

export const WEFT = [process.execPath, packageFile('bin/weft.js')];

export const TINY = ['--image', 'busybox', '--flavor', 'tiny'];

export const HELLO = ['sh', '-c', 'mkdir /www; echo hello > /www/index.html; httpd -f -p 80 -h /www'];

/** Starts a program, and gathers what it prints. */
export function launch(scope, [program, ...args], options = {}) {
  const child = spawn(program, args, { stdio: ['ignore', 'pipe', 'pipe'], ...options });
  const run = { child, stdout: '', stderr: '', code: undefined, done: undefined };
  child.stdout.on('data', (text) => Object.assign(run, { stdout: run.stdout + text }));
  child.stderr.on('data', (text) => Object.assign(run, { stderr: run.stderr + text }));
  run.done = once(child, 'close').then(([code, signal]) => Object.assign(run, { code: code ?? signal }));
  scope.defer(async () => {
    child.kill('SIGTERM');
    child.kill('SIGCONT');
    await run.done;
  });
  return run;
}

/** A user with a home folder of their own. Only the cache of programs is shared. */
export function newUser(scope, { command = WEFT, env: extra = {} } = {}) {
  const home = tempDir(scope);
  const env = { PATH: process.env.PATH, HOME: home, XDG_CACHE_HOME: join(userFolder('CACHE'), '..'), ...extra };
  for (const name of ['WEFT_KERNEL', 'WEFT_KERNEL_MODULES', 'WEFT_BUSYBOX']) env[name] ??= process.env[name];
  const start = (args, more = {}) => launch(scope, [...command, ...args], { cwd: home, env: { ...env, ...more } });
  const weft = (...args) => start(args).done;
  const json = async (...args) => {
    const { code, stdout, stderr } = await weft('-o', 'json', ...args);
    if (code !== 0) throw new Error(stderr);
    return JSON.parse(stdout);
  };
  return { home, env, start, weft, json };
}

/** `weft dev` in the user's default folder, on an address of its own. */
export async function startDev(scope, user, { address = freshAddress(), args = [] } = {}) {
  const dir = join(user.home, '.local/state/weft/dev');
  scope.defer(() => Promise.all(['a', 'b', 'c'].map((dc) => stopAllGuests(join(dir, dc, 'node'), () => {}))));
  const run = user.start(['dev', '--address', address, ...args]);
  const stop = (signal = 'SIGINT') => {
    run.child.kill(signal);
    return run.done;
  };
  scope.defer(() => stop());
  await pollUntil(() => run.stdout.includes('is ready') || run.code !== undefined, 170_000);
  if (!existsSync(join(dir, 'dev.json'))) throw new Error(`weft dev did not start: ${run.stderr}`);
  const ready = JSON.parse(readFileSync(join(dir, 'dev.json'), 'utf8'));
  const ca = readFileSync(ready.ca, 'utf8');
  const token = readFileSync(join(dir, 'admin.token'), 'utf8').trim();
  const client = new WeftClient({
    dnsServers: ready.dcs.map((dc) => `${dc.address === '::1' ? '[::1]' : dc.address}:7053`),
    ca,
    token,
  });
  scope.defer(() => client.close());
  const pid = (name, dc = 'a') => Number(readFileSync(join(dir, dc, `${name}.pid`), 'utf8'));
  /** The live QEMU process of each guest, by microVM name. */
  const qemus = (dc = 'a') => {
    const guests = join(dir, dc, 'node/guests');
    const files = (existsSync(guests) ? readdirSync(guests) : [])
      .map((uid) => join(guests, uid, 'guest.json'))
      .filter(existsSync);
    const records = files
      .map((file) => JSON.parse(readFileSync(file, 'utf8')))
      .filter(({ process }) => process && isAlive(process));
    return Object.fromEntries(records.map(({ launch, process }) => [launch.hostname, process.pid]));
  };
  return { run, stop, dir, address, ready, ca, token, client, pid, qemus };
}

export async function fetchText(endpoint, path = '/') {
  const response = await fetch(`http://${endpoint}${path}`, {
    signal: AbortSignal.timeout(10_000),
    headers: { connection: 'close' },
  });
  return response.text();
}
