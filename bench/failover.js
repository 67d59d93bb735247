// The longest gap between acknowledged writes when the leader's DC is killed: Weft, beside a bare etcd with the same flags.
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { existsSync, mkdtempSync, readFileSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { etcdArgs } from '../dist/agent/etcd-member.js';
import { WeftClient } from '../dist/client/index.js';
import { kill, revive } from '../dist/dev/drills.js';
import { Etcd } from '../dist/raft-view/etcd.js';
import { agentConfigSchema } from '../dist/resources/config.js';
import { packageFile } from '../dist/runtime/files.js';
import { loadOrCreateClusterKeys, readAgentPki, writeAgentPki } from '../dist/runtime/pki.js';
import { Teardown } from '../dist/runtime/teardown.js';
import { pause, pollUntil } from '../dist/runtime/waiting.js';
import { agentTools, provide } from '../dist/toolchain/tools.js';

const RUNS = 5;
const TARGET = 1.5;
const scope = new Teardown();
const dir = mkdtempSync(join(tmpdir(), 'weft-bench-'));
scope.defer(() => rmSync(dir, { recursive: true, force: true }));

async function until(what, check) {
  if (!(await pollUntil(() => check().catch(() => false), 120_000))) throw new Error(`${what} did not come up`);
}

function start(program, args, signal) {
  const child = spawn(program, args, { stdio: 'ignore' });
  const exited = once(child, 'exit');
  const stop = () => child.kill(signal) && exited;
  scope.defer(stop);
  return stop;
}

async function bareEtcd() {
  const { etcd: program } = await provide(agentTools);
  const keys = await loadOrCreateClusterKeys(join(dir, 'keys.json'));
  const dcs = ['a', 'b', 'c'].map((name, n) => ({ name, address: `127.0.11.${n + 1}` }));
  const members = [];
  for (const dc of dcs) {
    const home = join(dir, dc.name);
    const pkiDir = join(home, 'tls');
    const config = agentConfigSchema.parse({
      dc: dc.name,
      dcs,
      dataDir: home,
      pkiDir,
      oidc: { issuer: 'https://unused.invalid' },
    });
    await writeAgentPki(pkiDir, keys, dc, config.zone);
    const client = new Etcd(
      { address: dc.address, port: config.ports.etcdClient },
      `weft-${dc.name}.${config.zone}`,
      (await readAgentPki(pkiDir)).tls,
    );
    scope.defer(() => client.close());
    const run = () => start(program, etcdArgs(config, dc.address), 'SIGKILL');
    members.push({ client, run, kill: run() });
  }
  let leader;
  const put = { success: [{ request_put: { key: Buffer.from('key'), value: Buffer.from('value') } }] };
  return {
    settle: () =>
      until('etcd', async () => {
        const statuses = await Promise.all(members.map(({ client }) => client.status(1000)));
        leader = members[statuses.findIndex((status) => status.id === status.leader)];
        return leader !== undefined && statuses.every((status) => status.leader === statuses[0].leader);
      }),
    // The best that a client can do: it already talks to a survivor, and tries again every 50 ms.
    async write() {
      const { client } = members.find((member) => member !== leader);
      while (!(await client.txn(put, 50).catch(() => false)));
    },
    kill: () => leader.kill(),
    revive: () => Object.assign(leader, { kill: leader.run() }),
  };
}

async function weft() {
  const home = join(dir, 'dev');
  start(
    process.execPath,
    [packageFile('bin/weft.js'), 'dev', '--dcs', '3', '--dir', home, '--address', '127.0.12.1'],
    'SIGTERM',
  );
  await until('weft dev', async () => existsSync(join(home, 'dev.json')));
  const read = (file) => readFileSync(join(home, file), 'utf8').trim();
  const client = new WeftClient({
    dnsServers: [1, 2, 3].map((n) => `127.0.12.${n}:7053`),
    ca: read('ca.pem'),
    token: read('admin.token'),
  });
  scope.defer(() => client.close());
  let leader;
  let count = 0;
  return {
    settle: () =>
      until('Weft', async () => {
        const cluster = await client.cluster();
        leader = cluster.leader;
        return leader !== null && cluster.members.every(({ healthy }) => healthy);
      }),
    write: () => client.projects.put('bench', { spec: {}, labels: { count: String(count++) } }),
    kill: () => kill(home, leader, 'agent'),
    revive: () => revive(home, leader, 'agent'),
  };
}

async function longestGap(system) {
  await system.settle();
  await pause(2000);
  await system.settle();
  let killed = false;
  const killing = pause(500)
    .then(system.kill)
    .then(() => {
      killed = true;
    });
  let longest = 0;
  for (let last = performance.now(), after = 0; after < 20; after += killed ? 1 : 0) {
    await system.write();
    longest = Math.max(longest, performance.now() - last);
    last = performance.now();
  }
  await killing;
  await system.revive();
  await system.settle();
  return Math.round(longest);
}

try {
  const systems = { etcd: await bareEtcd(), Weft: await weft() };
  const gaps = { etcd: [], Weft: [] };
  for (let run = 0; run < RUNS; run++)
    for (const [name, system] of Object.entries(systems)) gaps[name].push(await longestGap(system));
  const median = (name) => gaps[name].toSorted((a, b) => a - b)[RUNS >> 1];
  for (const name of Object.keys(gaps)) console.log(`${name}: median ${median(name)} ms (${gaps[name].join(', ')})`);
  const ratio = median('Weft') / median('etcd');
  console.log(`Weft / etcd: ${ratio.toFixed(2)} (target: at most ${TARGET})`);
  process.exitCode = ratio <= TARGET ? 0 : 1;
} finally {
  await scope.stop();
}
