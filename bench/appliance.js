// The image's size, an appliance's time to ready and idle memory, and what an agent needs as hosts are added.
// It needs root for port 53. `npm run bench:appliance -- 100 500` chooses the numbers of hosts.
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { mkdtempSync, readFileSync, rmSync, statSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { parse } from 'yaml';
import { Transport } from '../dist/client/transport.js';
import { readClusterFolder } from '../dist/cluster/cluster-folder.js';
import { operatorClient } from '../dist/cluster/operator.js';
import { sessionMethod } from '../dist/rpc/contract.js';
import { dialRpc } from '../dist/rpc/transport.js';
import { createKey, publicKeyOf } from '../dist/runtime/certificates.js';
import { packageFile } from '../dist/runtime/files.js';
import { runProgram } from '../dist/runtime/processes.js';
import { assemble } from '../dist/runtime/teardown.js';
import { pause } from '../dist/runtime/waiting.js';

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

/** Speaks the real gRPC, and reports every guest as running. */
async function addHost(teardown, name, client, ca) {
  await client.hosts.put(name, { spec: { az: 'a' } });
  const key = createKey();
  const door = new Transport({
    servers: [`https://${ADDRESS}:7443`],
    ca,
    ...(await client.hosts.createJoinToken(name)),
  });
  const { certificate: cert } = await door.json({
    method: 'POST',
    path: `/api/v1/hosts/${name}/join`,
    body: { publicKey: publicKeyOf(key) },
  });
  await door.close();
  const rpc = dialRpc({ address: ADDRESS, port: 7444 }, { ca, key, cert }, { name: 'weft-a.weft.internal' });
  const call = rpc.makeBidiStreamRequest(
    sessionMethod.path,
    sessionMethod.requestSerialize,
    sessionMethod.responseDeserialize,
  );
  call
    .on('error', () => {})
    .on('data', ({ desired }) => {
      const guests = desired?.assignments.map(({ uid, instance }) => ({
        uid,
        instance: instance?.id,
        state: { phase: 'running' },
      }));
      if (guests) call.write({ report: { guests } });
    });
  const sizes = { vcpu: GUESTS_PER_HOST, ram: '1Ti', scratch: '1Ti', publishedPorts: { from: 20000, to: 29999 } };
  const about = {
    address: ADDRESS,
    servicePort: 7446,
    hypervisor: 'qemu-kvm',
    version: 'bench',
    startedAt: new Date().toISOString(),
  };
  call.write({ report: { guests: [] }, inventory: { ...about, ...sizes } });
  const heartbeat = setInterval(() => call.write({ sentAtMs: 1 }), 1000);
  teardown.defer(() => {
    clearInterval(heartbeat);
    call.cancel();
    rpc.close();
  });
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
  let hosts = 0;
  for (const count of counts) {
    const before = hosts;
    while (hosts < count) await addHost(teardown, `host-${hosts++}`, client, folder.keys.agentsCa.cert);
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
