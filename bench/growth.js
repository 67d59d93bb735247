// What a cluster costs as it grows: `npm run bench:growth -- [HOSTS...] [--guests 100] [--seconds 2]`. One agent, with its
// etcd and NATS, has one core. The hosts and the load have the other. See docs/performance.md.
import { execFileSync } from 'node:child_process';
import { randomInt } from 'node:crypto';
import { readFileSync } from 'node:fs';
import { parseArgs } from 'node:util';
import { Pool } from 'undici';
import { packageFile } from '../dist/runtime/files.js';
import { pause } from '../dist/runtime/waiting.js';
import { dnsP99While, srvQuery } from './dns-probe.js';
import { median } from './peers/contest.js';
import { dnsperf, writeQueries } from './peers/dnsperf.js';
import { allRunning } from './peers/placement.js';
import { readsOf, weftStore, writeRate } from './peers/record-load.js';
import { cpuMicrosOf, moveToLoadCore, onStage, until } from './peers/stage.js';
import { startWeft } from './peers/weft.js';
import { wrk } from './peers/wrk.js';
import { connectAll, growHosts } from './simulated-hosts.js';

const { values, positionals } = parseArgs({
  allowPositionals: true,
  options: { guests: { type: 'string', default: '100' }, seconds: { type: 'string', default: '2' } },
});
const counts = positionals.length > 0 ? positionals.map(Number) : [100, 1000];
const [guests, seconds] = [values.guests, values.seconds].map(Number);
if (![...counts, guests, seconds].every((each) => Number.isInteger(each) && each > 0))
  throw new Error('the numbers of hosts, --guests and --seconds are whole numbers');

/** Longer than the leader's round of all hosts, and than its look at what has expired. */
const IDLE_MS = 12_000;
const LEASE_MS = 10_000;
/** Long enough for a lease to lapse. */
const STRAIN_SECONDS = 12;
const SAMPLES = 3;
const MOST_NAMES = 50_000;
const APPLIED_AT_ONCE = 100;
/** Leaves room for the microVMs that the measuring itself adds. */
const HEADROOM = 1.25;
const CLIENTS = 32;
/** One process plays all hosts. With more at once, and this many guests, it misses its own heartbeats on a slow machine. */
const CONNECTING_AT_ONCE = 50;
const MiB = 2 ** 20;

/** `growth` bounds the last size's figure over the first's, and `most` every figure. */
const ROWS = {
  microvms: { label: 'MicroVMs' },
  read: { label: 'A read, µs of CPU', growth: 1.5 },
  write: { label: 'A write, µs of CPU', growth: 1.5 },
  dns: { label: 'A DNS answer, µs of CPU', growth: 1.5 },
  place: { label: 'A new microVM, µs of CPU', growth: 1.5 },
  idleCpu: { label: 'Idle, % of a core' },
  idleWrites: { label: 'Idle, commits', most: 0 },
  store: { label: 'Records, MiB' },
  agentMemory: { label: "The agent's peak memory, MiB", growth: 12, most: 1536 },
  otherMemory: { label: "etcd's and NATS's, MiB", growth: 12 },
  idleP99: { label: 'DNS p99 when idle, ms' },
  listingP99: { label: 'DNS p99 beside listings, times that', most: 10 },
  loadedP99: { label: 'DNS p99 beside a gateway at full load, times that', most: 10 },
  unrenewed: { label: 'Longest without renewal of a lease meanwhile, ms', most: LEASE_MS },
  start: { label: 'From a start to leading, s', growth: 12 },
  reconnect: { label: 'Then until all hosts are back, s' },
  dropped: { label: 'Calls that hosts gave up meanwhile' },
  disturbed: { label: 'Commits meanwhile', most: 0 },
  unseated: { label: 'Terms of office ended meanwhile', most: 0 },
};

const sum = (numbers) => numbers.reduce((total, each) => total + each, 0);
const proc = (pid, file) => readFileSync(`/proc/${pid}/${file}`, 'utf8');
const peakOf = (pid) => /VmHWM:\s*(\d+)/.exec(proc(pid, 'status'))[1] / 1024;

/** What the agent, etcd and NATS take while `work` runs, in microseconds, and how long it runs. */
async function cpuOf(dc, work) {
  const micros = () => sum(dc.pids().map((pid) => cpuMicrosOf(pid)));
  const [before, startedAt] = [micros(), performance.now()];
  const result = await work();
  return { result, micros: micros() - before, ms: performance.now() - startedAt };
}

const queryFor = (number) => srvQuery(`_80._tcp.vm-${number}.acme.vm.weft.internal`);

/** Every tenth has a lease. It goes through no client, which would have the answers kept for its idempotency keys. */
async function addMicroVms(call, from, to) {
  for (let first = from; first < to; first += APPLIED_AT_ONCE) {
    const records = Array.from({ length: Math.min(APPLIED_AT_ONCE, to - first) }, (_, n) => ({
      kind: 'MicroVM',
      project: 'acme',
      name: `vm-${first + n}`,
      spec: { image: 'busybox', flavor: 'tiny', ports: [80], onHostLoss: n % 10 === 0 ? 'move' : 'stay' },
    }));
    await call('POST', '/api/v1/apply', JSON.stringify({ records }));
  }
}

async function createOneByOne(call, requests) {
  const body = JSON.stringify({ spec: { image: 'busybox', flavor: 'tiny', ports: [80] } });
  let left = requests;
  const createInTurn = async () => {
    while (left-- > 0) await call('PUT', `/api/v1/projects/acme/microvms/one-${crypto.randomUUID()}`, body);
  };
  await Promise.all(Array.from({ length: CLIENTS }, createInTurn));
  return { requests };
}

/** Pages through all microVMs, in the largest pages, again and again. */
async function listFor(call, ms) {
  for (let after = '', end = performance.now() + ms; performance.now() < end; ) {
    const page = await call('GET', `/api/v1/projects/acme/microvms?limit=10000&after=${after}`);
    after = /"next":"([^"]+)"/.exec(page.subarray(-200).toString())?.[1] ?? '';
  }
}

async function measureLoads(stage, weft, call, hosts, named) {
  const [dc] = weft.dcs;
  const dns = { address: dc.address, port: 7053 };
  const revision = await dc.metric('weft_view_revision');
  const idleP99 = await dnsP99While(dns, queryFor(0), () => pause(IDLE_MS));
  const idle = await cpuOf(dc, () => pause(IDLE_MS));
  const idleWrites = (await dc.metric('weft_view_revision')) - revision;

  for (const host of hosts) host.takeLongestUnrenewedMs();
  const listingP99 = await dnsP99While(dns, queryFor(0), () => listFor(call, STRAIN_SECONDS * 1000));
  const headers = { authorization: `Bearer ${weft.token}` };
  // That is more than one caller may keep waiting, so a stall of half a second sheds some (docs/overload.md).
  const fullLoad = { seconds: STRAIN_SECONDS, connections: 256, headers, mayRefuse: true };
  const loadedP99 = await dnsP99While(dns, queryFor(0), async () => {
    const { requests, refused } = await wrk(stage, `${dc.origin}/api/v1/projects/acme/microvms/vm-0`, fullLoad);
    if (refused > requests / 20) throw new Error(`${refused} of ${requests} reads were refused`);
  });
  const unrenewed = Math.max(...hosts.map((host) => host.takeLongestUnrenewedMs()));

  /** With the hosts' heartbeats taken off. The first run warms up. */
  const costOf = async (load) => {
    await load(seconds);
    const costs = [];
    while (costs.length < SAMPLES) {
      const { result, micros, ms } = await cpuOf(dc, () => load(seconds));
      costs.push((micros - (idle.micros * ms) / idle.ms) / (result.requests ?? result.rate * seconds));
    }
    return median(costs);
  };
  const length = Math.min(named, MOST_NAMES);
  const some = Array.from({ length }, () => queryFor(randomInt(named)));
  const file = writeQueries(stage, 'names', some);
  return {
    idleWrites,
    idleCpu: idle.micros / idle.ms / 10,
    idleP99,
    listingP99: listingP99 / idleP99,
    loadedP99: loadedP99 / idleP99,
    unrenewed,
    read: await costOf((time) => readsOf(stage, weftStore(weft), time)),
    write: await costOf((time) => writeRate(stage, weft, time)),
    dns: await costOf((time) => dnsperf(stage, dns, { file, seconds: time, rcode: 'NOERROR' })),
    place: await costOf(() => createOneByOne(call, Math.floor((counts[0] * guests * (HEADROOM - 1)) / (SAMPLES + 2)))),
  };
}

/** As after a change of leader: the new one has heard from no host. */
async function measureRestart({ dcs: [dc] }, hosts) {
  for (const host of hosts) host.disconnect();
  await dc.restart();
  const startedAt = performance.now();
  await until('the agent to lead', async () => (await dc.metric('weft_leader')) === 1);
  const ledAt = performance.now();
  const revision = await dc.metric('weft_view_revision');
  await connectAll(hosts, { atOnce: CONNECTING_AT_ONCE });
  await until('the hosts to be served', () => hosts.every(({ served }) => served));
  const servedAt = performance.now();
  await pause(2000);
  const log = dc.log();
  return {
    start: (ledAt - startedAt) / 1000,
    reconnect: (servedAt - ledAt) / 1000,
    dropped: sum(hosts.map(({ dropped }) => dropped)),
    disturbed: (await dc.metric('weft_view_revision')) - revision,
    unseated: log.slice(log.lastIndexOf('"listening"')).split('left office').length - 1,
  };
}

/** As when a DC is lost: the microVMs of a third of the hosts are marked, or moved. */
async function measureLoss({ dcs: [dc] }, hosts) {
  const lost = hosts.filter((_, index) => index % 3 === 0);
  const staying = sum(lost.map(({ desired }) => desired.assignments.filter((each) => !each.instance.leaseMs).length));
  const endedTerms = () => dc.log().split('left office').length;
  const [before, startedAt] = [endedTerms(), performance.now()];
  for (const host of lost) host.disconnect();
  await until('the loss to show', async () => (await dc.metric('weft_microvms{phase="Unknown"}')) >= staying);
  const took = ((performance.now() - startedAt) / 1000).toFixed(0);
  console.log(
    `${lost.length} hosts fall silent, and ${staying} microVMs are Unknown after ${took} s; ${verdict('the leader stays', endedTerms() === before)}\n`,
  );
}

async function measureSizes(stage) {
  const weft = await startWeft(stage);
  const [dc] = weft.dcs;
  const pool = new Pool(dc.origin, { connect: { ca: weft.ca } });
  stage.defer(() => pool.destroy());
  const call = async (method, path, body) => {
    const answer = await pool.request({ method, path, body, headers: { authorization: `Bearer ${weft.token}` } });
    const bytes = Buffer.from(await answer.body.arrayBuffer());
    if (answer.statusCode >= 300) throw new Error(`${path} answered ${answer.statusCode}: ${bytes}`);
    return bytes;
  };
  const hosts = [];
  const columns = [];
  let named = 0;
  for (const count of counts) {
    await growHosts(stage, { ...weft, address: dc.address }, hosts, count, () => ({
      vcpu: Math.ceil(guests * HEADROOM),
    }));
    await until('the hosts', async () => (await dc.metric('weft_hosts{phase="Ready"}')) === hosts.length);
    const missing = Math.max(0, count * guests - (await allRunning(weft)));
    await addMicroVms(call, named, named + missing);
    named += missing;
    const microvms = await allRunning(weft);
    const store = (await dc.metric('weft_store_bytes')) / MiB;
    const peaks = dc.pids().map(peakOf);
    console.error(`${count} hosts run ${microvms} microVMs, in ${store.toFixed(0)} MiB of records`);
    const restart = await measureRestart(weft, hosts);
    const loads = await measureLoads(stage, weft, call, hosts, named);
    const [agentMemory, ...others] = dc.pids().map((pid, index) => Math.max(peakOf(pid), peaks[index]));
    columns.push({ microvms, store, agentMemory, otherMemory: sum(others), ...restart, ...loads });
  }
  printTable(columns);
  await measureLoss(weft, hosts);
}

/** The variable makes Node read certificates at its start, which would flatter the ratio. */
function helpRatio() {
  const env = { ...process.env, NODE_EXTRA_CA_CERTS: undefined };
  const timeOf = (...args) => {
    const startedAt = performance.now();
    execFileSync(process.execPath, args, { env });
    return performance.now() - startedAt;
  };
  return median(Array.from({ length: 11 }, () => timeOf(packageFile('bin/weft.js'), '--help') / timeOf('-e', '0')));
}

function verdict(target, met) {
  if (!met) process.exitCode = 1;
  return `${target}: ${met ? 'met' : '**missed**'}`;
}

function rowOf({ label, growth, most }, figures) {
  const ratio = figures.at(-1) / figures[0];
  const targets = [
    ...(growth ? [verdict(`${growth} times`, ratio <= growth)] : []),
    ...(most === undefined ? [] : [verdict(`at most ${most}`, Math.max(...figures) <= most)]),
  ];
  const shown = figures.map((figure) => figure.toLocaleString('en', { maximumSignificantDigits: 3 }));
  return `| ${[label, ...shown, growth ? ratio.toFixed(2) : '', targets.join('; ')].join(' | ')} |`;
}

function printTable(columns) {
  console.log(`| | ${counts.map((count) => `${count} hosts`).join(' | ')} | Last ÷ first | Target |`);
  console.log(`|${'---|'.repeat(counts.length + 3)}`);
  for (const [key, row] of Object.entries(ROWS))
    console.log(
      rowOf(
        row,
        columns.map((column) => column[key]),
      ),
    );
  console.log();
}

moveToLoadCore();
const help = helpRatio();
console.log(
  `"weft --help" takes ${help.toFixed(2)} times as long as "node -e 0"; ${verdict('at most 3', help <= 3)}\n`,
);
await onStage(measureSizes);
