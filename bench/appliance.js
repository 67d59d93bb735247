// The image's size, an appliance's time to ready and idle memory, and what an agent needs as hosts are added.
// It needs root for port 53. `npm run bench:appliance -- 100 500` chooses the numbers of hosts.

import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { mkdtempSync, readFileSync, rmSync, statSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { parse } from 'yaml';
import { readClusterFolder } from '../dist/cluster/cluster-folder.js';
import { operatorClient } from '../dist/cluster/operator.js';
import { packageFile } from '../dist/runtime/files.js';
import { runProgram } from '../dist/runtime/processes.js';
import { assemble } from '../dist/runtime/teardown.js';
import { pause } from '../dist/runtime/waiting.js';
import { growHosts } from './simulated-hosts.js';

const ADDRESS = '127.0.9.2';
const GUESTS_PER_HOST = 20;
const IDLE_MS = 20_000;
const WEFT = [process.execPath, packageFile('bin/weft.js')];
const counts = process.argv.length > 2 ? process.argv.slice(2).map(Number) : [100, 500];

const cwd = mkdtempSync(join(tmpdir(), 'weft-bench-'));
const weft = (...args) => runProgram([...WEFT, ...args], { cwd, timeoutMs: 600_000 });
const mebibytes = (bytes) => Math.round(bytes / 2 ** 20);

function start(teardown, ...args) {
  const child = spawn(WEFT[0], [WEFT[1], ...args], { cwd, stdio: 'ignore' });
  const exited = once(child, 'exit');
  teardown.defer(() => child.kill() && exited);
  return child;
}

async function until(check) {
  const deadline = performance.now() + 600_000;
  while (!(await check().catch(() => false))) {
    if (performance.now() > deadline) throw new Error(`gave up on ${check}`);
    await pause(500);
  }
}

async function metric(name) {
  const text = await (await fetch(`http://${ADDRESS}:7490/metrics`)).text();
  return Number(
    text
      .split('\n')
      .find((line) => line.startsWith(`${name} `))
      ?.split(' ')[1],
  );
}

async function measureImage(teardown) {
  await weft('appliance', 'build', '--out', 'image');
  const size = (...files) => mebibytes(files.reduce((sum, file) => sum + statSync(join(cwd, 'image', file)).size, 0));
  console.log(
    `image ${size('vmlinuz', 'initrd.cpio', 'root.squashfs')} MiB, host package ${size('weft-host.tar.gz')} MiB`,
  );
  const startedAt = performance.now();
  teardown.defer(() => weft('appliance', 'stop', '--dir', 'state'));
  start(teardown, 'node', 'run', '--bundle', 'prod/a', '--appliance', 'image', '--dir', 'state');
  await until(async () => (await metric('weft_leader')) === 1);
  console.log(`ready ${((performance.now() - startedAt) / 1000).toFixed(0)} s after "weft node run"`);
  await pause(IDLE_MS);
  console.log(`idle: ${1024 - mebibytes(await metric('weft_memory_available_bytes'))} MiB of 1,024 are taken`);
}

/** As processes, because emulation would distort the CPU time. */
async function measureFleet(teardown) {
  const config = { ...parse(readFileSync(join(cwd, 'prod/a/agent.yaml'), 'utf8')), dataDir: 'data', pkiDir: 'prod/a' };
  writeFileSync(join(cwd, 'agent.yaml'), JSON.stringify(config));
  const agent = start(teardown, 'agent', '--config', 'agent.yaml');
  await until(async () => (await metric('weft_leader')) === 1);
  const folder = await readClusterFolder(join(cwd, 'prod'));
  const client = operatorClient(folder, 120_000);
  teardown.defer(() => client.close());
  await client.projects.put('acme', { spec: {} });
  await client.flavors.put('tiny', { spec: { vcpu: 1, ram: '128Mi' } });
  const pids = [
    agent.pid,
    ...['etcd', 'nats'].map((name) => readFileSync(join(cwd, `data/${name}.pid`), 'utf8').trim()),
  ];
  const sum = (file, read) =>
    pids.reduce((total, pid) => total + read(readFileSync(`/proc/${pid}/${file}`, 'utf8')), 0);
  const ticks = () => sum('stat', (text) => Number(text.split(' ')[13]) + Number(text.split(' ')[14]));
  const hosts = [];
  for (const count of counts) {
    const before = hosts.length;
    const cluster = { address: ADDRESS, ca: folder.keys.agentsCa.cert, client };
    await growHosts(teardown, cluster, hosts, count, () => ({ vcpu: GUESTS_PER_HOST }));
    for (let first = before * GUESTS_PER_HOST; first < count * GUESTS_PER_HOST; first += 200) {
      const spec = { image: 'busybox', flavor: 'tiny', ports: [80] };
      const length = Math.min(200, count * GUESTS_PER_HOST - first);
      await client.apply(
        Array.from({ length }, (_, n) => ({ kind: 'MicroVM', project: 'acme', name: `vm-${first + n}`, spec })),
      );
    }
    await until(async () => (await metric('weft_microvms{phase="Running"}')) === count * GUESTS_PER_HOST);
    const idleFrom = ticks();
    await pause(IDLE_MS);
    const cpu = Math.round(((ticks() - idleFrom) * 1000) / IDLE_MS);
    const peak = mebibytes(sum('status', (text) => /VmHWM:\s*(\d+)/.exec(text)[1] * 1024));
    console.log(
      `${count} hosts: peak ${peak} MiB, records ${mebibytes(await metric('weft_store_bytes'))} MiB, idle ${cpu}% of a core`,
    );
  }
}

try {
  const file = {
    name: 'bench',
    oidc: { issuer: `http://${ADDRESS}:1` },
    dcs: [{ name: 'a', address: ADDRESS }],
    hosts: { confinement: { required: false } },
  };
  writeFileSync(join(cwd, 'cluster.yaml'), JSON.stringify(file));
  await weft('cluster', 'init', '-f', 'cluster.yaml', '--out', 'prod');
  for (const measure of [measureImage, measureFleet]) await (await assemble(measure)).stop();
} finally {
  rmSync(cwd, { recursive: true, force: true });
}
