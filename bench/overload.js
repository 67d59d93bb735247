// The gateway at twice its capacity, with callers who stall, in a soak, and when all hosts call at once:
// `npm run bench:overload -- [calls|writes|stall|reconnect|soak...] [--minutes 10]`. See docs/performance.md.
import { readdirSync, readFileSync } from 'node:fs';
import { parseArgs } from 'node:util';
import { pause, pollUntil } from '../dist/runtime/waiting.js';
import { dnsP99While, srvQuery } from './dns-probe.js';
import { addModel, CHAT_PATH, chatLoad, checkAnswer, QUESTION, startProvider } from './peers/chat.js';
import { median } from './peers/contest.js';
import { dial, OpenLoad, requestOf } from './peers/open-load.js';
import { allRunning } from './peers/placement.js';
import { weftStore, writeRate, writesTo } from './peers/record-load.js';
import { CORES, moveToLoadCore, onStage, until } from './peers/stage.js';
import { startWeft } from './peers/weft.js';
import { wrk } from './peers/wrk.js';
import { connectAll, growHosts } from './simulated-hosts.js';

const REQUEST_TIME_S = 5;
const FLOOD = { seconds: 8, connections: 4000, leastServed: 0.5 };
const WARM_UP_S = 10;
const HOSTS = 1000;
const QUIET = { rate: 20, connections: 64, p99Ms: 500 };
const STALLERS = 50;
const SOAK = { roundSeconds: 5, growth: 1.1, moreFiles: 8 };
/** A long chat, so that the gateway is full well before the one core that makes the load. */
const LONG_QUESTION = JSON.stringify({
  model: 'small',
  messages: Array.from({ length: 400 }, (_, at) => ({ role: 'user', content: `Line ${at}.` })),
});

function judge(what, holds) {
  console.log(`${what}${holds ? '' : ': MISSED'}`);
  if (!holds) process.exitCode = 1;
}

function p99Of(times = []) {
  return Math.round(times.toSorted((a, b) => a - b)[Math.floor(times.length * 0.99)]);
}

function servedIn({ byStatus }) {
  return [...byStatus].flatMap(([status, times]) => (status < 300 ? times : []));
}

/** Offers `loud` at twice `capacity`, and `quiet` beside it. Both are functions from a number to a request. */
async function shed(stage, { ca, dcs: [{ origin }] }, what, capacity, requests) {
  const [loud, quiet] = [requests.loud, requests.quiet].map((each) => stage.add(new OpenLoad(each)));
  await loud.open(origin, ca, FLOOD.connections);
  await quiet.open(origin, ca, QUIET.connections);
  const idle = await quiet.run(QUIET.rate, 2);
  const [flood, beside] = await Promise.all([
    loud.run(2 * capacity, FLOOD.seconds),
    quiet.run(QUIET.rate, FLOOD.seconds),
  ]);
  await Promise.all([loud.stop(), quiet.stop()]);

  const perSecond = (count = 0) => Math.round(count / flood.seconds);
  console.log(`One project sends ${Math.round(2 * capacity)} ${what} a second, twice the gateway's capacity.`);
  for (const [status, times] of flood.byStatus)
    console.log(`  ${status}: ${perSecond(times.length)} a second, p99 ${p99Of(times)} ms`);
  console.log(`  not sent, since all ${FLOOD.connections} connections waited: ${perSecond(flood.unsent)} a second`);
  const refusals = [...flood.byStatus.keys()].filter((status) => status >= 300);
  judge('  It is shed with 429 or 503', refusals.length > 0 && refusals.every((each) => each === 429 || each === 503));
  const share = perSecond(servedIn(flood).length) / capacity;
  judge(`  It is still served at ${Math.round(100 * share)}% of the capacity`, share >= FLOOD.leastServed);
  const served = servedIn(beside);
  const asked = QUIET.rate * FLOOD.seconds;
  judge(
    `  Another project got ${served.length} of ${asked} answers, p99 ${p99Of(served)} ms (${p99Of(servedIn(idle))} ms when idle)`,
    served.length === asked && p99Of(served) <= QUIET.p99Ms,
  );
}

async function calls(stage, weft, provider) {
  const { client, dcs } = weft;
  await client.projects.put('quiet', { spec: {} });
  await addModel(weft, 'quiet', provider);
  const keyOf = async (project) =>
    (await client.apiKeys(project).create('bench', { spec: { role: 'invoker' } })).status.key;
  const loudKey = await keyOf('acme');
  const loud = requestOf('POST', CHAT_PATH, loudKey, LONG_QUESTION);
  const quiet = requestOf('POST', CHAT_PATH, await keyOf('quiet'), QUESTION);
  const script = `wrk.method = "POST"\nwrk.body = [==[${LONG_QUESTION}]==]\n`;
  const fill = (seconds) => chatLoad(stage, dcs[0].origin + CHAT_PATH, loudKey, { seconds, script });
  await fill(WARM_UP_S);
  await shed(stage, weft, 'long chats', (await fill(4)).rate, { loud: () => loud, quiet: () => quiet });
}

async function writes(stage, weft) {
  await weft.client.projects.put('quiet', { spec: {} });
  const { path, body } = weftStore(weft);
  const writer = (project, token) => (n) =>
    requestOf('PUT', path.replace('acme', project) + (n % 500), token, body.replace('%s', n));
  const quiet = writer('quiet', await weft.issuer.sign('bo', 'weft:project:quiet:member'));
  await writeRate(stage, weft, WARM_UP_S);
  // With many callers the batches are larger, and the capacity with them.
  const { rate } = await writesTo(stage, weftStore(weft), 4, 256);
  await shed(stage, weft, 'writes', rate, { loud: writer('acme', weft.token), quiet });
}

/** Three DCs, so that there are rivals for the office. They have both cores. */
async function reconnect(stage) {
  const weft = await startWeft(stage, { dcs: 3, core: `${CORES.server},${CORES.load}` });
  const { leader } = await weft.client.cluster();
  const dc = weft.dcs.find(({ name }) => name === leader);
  const hosts = [];
  await growHosts(stage, { ...weft, name: dc.name, address: dc.address }, hosts, HOSTS, () => ({ vcpu: 8 }));
  const spec = { image: 'busybox', flavor: 'tiny', onHostLoss: 'move' };
  for (let first = 0; first < 8 * HOSTS; first += 100)
    await weft.client.apply(
      Array.from({ length: 100 }, (_, n) => ({ kind: 'MicroVM', project: 'acme', name: `vm-${first + n}`, spec })),
    );
  await allRunning({ dcs: [dc] });
  const terms = () => weft.dcs.reduce((sum, each) => sum + each.log().split('took office').length - 1, 0);
  const [termsBefore, revision] = [terms(), await dc.metric('weft_view_revision')];
  const began = performance.now();
  for (const host of hosts) {
    host.disconnect();
    host.takeLongestUnrenewedMs();
  }
  await connectAll(hosts, { dc });
  await until('the hosts to be served', () => hosts.every(({ served }) => served));
  console.log(`${HOSTS} hosts reconnect at once, in ${((performance.now() - began) / 1000).toFixed(1)} s.`);
  await pause(3000);
  judge('  The leader of three stays in office', terms() === termsBefore);
  const unrenewed = Math.max(...hosts.map((host) => host.takeLongestUnrenewedMs()));
  judge(`  No lease goes unrenewed for over ${unrenewed} ms`, unrenewed < 10_000);
  judge('  Nothing is written', (await dc.metric('weft_view_revision')) === revision);
}

async function stall(stage, { ca, client, token, dcs: [dc] }) {
  const withinMs = 3 * REQUEST_TIME_S * 1000;
  const call = requestOf('POST', CHAT_PATH, token, QUESTION);
  const write = requestOf('PUT', '/api/v1/projects/acme/microvms/x', token, QUESTION);
  const halves = {
    'a head': call.subarray(0, 40),
    "a call's body": call.subarray(0, -9),
    "a write's body": write.subarray(0, -9),
  };
  const halfSent = Object.entries(halves).map(async ([what, bytes]) => {
    const sockets = await Promise.all(Array.from({ length: STALLERS }, () => dial(dc.origin, ca)));
    const began = performance.now();
    for (const socket of sockets) socket.resume().write(bytes);
    const closed = await pollUntil(() => sockets.every(({ destroyed }) => destroyed), withinMs);
    judge(`Half of ${what} is cut off (${((performance.now() - began) / 1000).toFixed(1)} s)`, closed);
    for (const socket of sockets) socket.destroy();
  });
  await Promise.all(halfSent);

  const watcher = await dial(dc.origin, ca);
  stage.defer(() => watcher.destroy());
  watcher.pause().write(requestOf('GET', '/api/v1/projects/acme/models?watch=true', token));
  await until('the watch', async () => (await dc.metric('weft_http_streams')) === 1, 10_000);
  // More than the kernel's buffers hold.
  const labels = Object.fromEntries(Array.from({ length: 32 }, (_, at) => [`label-${at}`, 'x'.repeat(60)]));
  const { spec } = await client.models('acme').get('small');
  const fillers = Array.from({ length: 16 }, async (_, filler) => {
    for (let turn = 0; turn < 200; turn++)
      await client.models('acme').put(`filler-${filler}`, { spec, labels: { ...labels, 'label-0': `${turn}` } });
  });
  await Promise.all(fillers);
  const cut = await pollUntil(async () => (await dc.metric('weft_http_streams')) === 0, withinMs);
  judge('A watcher who reads nothing is cut off', cut);
  watcher.destroy();
}

async function soak(stage, weft, _, minutes) {
  const {
    ca,
    token,
    dcs: [dc],
  } = weft;
  const { pid } = dc.agent;
  const headers = { Authorization: `Bearer ${token}` };
  const samples = [];
  for (const end = performance.now() + minutes * 60_000; performance.now() < end; ) {
    const seconds = SOAK.roundSeconds;
    // Each run of wrk ends by dropping its connections in the middle of their calls.
    const watcher = await dial(dc.origin, ca);
    watcher.resume().write(requestOf('GET', '/api/v1/projects/acme/rules?watch=true', token));
    await Promise.all([
      writeRate(stage, weft, seconds),
      dnsP99While({ address: dc.address, port: 7053 }, srvQuery('_weft._tcp.weft.internal'), () =>
        pause(seconds * 1000),
      ),
      chatLoad(stage, dc.origin + CHAT_PATH, token, { seconds, connections: 128 }),
      chatLoad(stage, dc.origin + CHAT_PATH, 'wrong', { seconds, connections: 1, mayRefuse: true }),
      wrk(stage, `${dc.origin}/api/v1/projects/acme`, { seconds, connections: 8, headers }),
      wrk(stage, `${dc.origin}/api/v1/projects/acme`, {
        seconds,
        connections: 1,
        headers: { ...headers, Connection: 'close' },
      }),
    ]);
    watcher.destroy();
    await pause(200);
    const rss = Number(/^VmRSS:\s*(\d+)/m.exec(readFileSync(`/proc/${pid}/status`, 'utf8'))[1]) / 1024;
    samples.push({ rss, files: readdirSync(`/proc/${pid}/fd`).length });
  }
  // In the first third the heap grows to its working size.
  const third = Math.ceil(samples.length / 3);
  const thirds = (name) =>
    [samples.slice(-2 * third, -third), samples.slice(-third)].map((part) => median(part.map((each) => each[name])));
  const [[rssBefore, rss], [filesBefore, files]] = [thirds('rss'), thirds('files')];
  console.log(`A soak of ${minutes} min, from its second third to its last:`);
  judge(`  ${Math.round(rssBefore)} MiB, then ${Math.round(rss)} MiB`, rss <= rssBefore * SOAK.growth);
  judge(`  ${filesBefore} file descriptors, then ${files}`, files <= filesBefore + SOAK.moreFiles);
}

const PARTS = { calls, writes, stall, reconnect, soak };
const { values, positionals } = parseArgs({
  allowPositionals: true,
  options: { minutes: { type: 'string', default: '10' } },
});
const minutes = Number(values.minutes);
if (!(minutes >= 0.25)) throw new Error('--minutes takes a number, at least 0.25');
const unknown = positionals.find((part) => !Object.hasOwn(PARTS, part));
if (unknown) throw new Error(`there is no part ${unknown}; the parts are: ${Object.keys(PARTS).join(', ')}`);

moveToLoadCore();
for (const part of positionals.length > 0 ? positionals : Object.keys(PARTS))
  await onStage(async (stage) => {
    if (part === 'reconnect') return reconnect(stage);
    // A flood's first connection must not time out while its last are being opened.
    const settings = { limits: { requestTime: part === 'stall' ? `${REQUEST_TIME_S}s` : '5m' } };
    // With both cores the gateway has its TLS thread, whose bounds and leaks are to show too.
    const core = part === 'stall' || part === 'soak' ? `${CORES.server},${CORES.load}` : CORES.server;
    const [provider, weft] = await Promise.all([startProvider(stage), startWeft(stage, { settings, core })]);
    await addModel(weft, 'acme', provider);
    await until('the model', () => checkAnswer(weft.dcs[0].origin + CHAT_PATH, weft));
    await PARTS[part](stage, weft, provider, minutes);
  });
