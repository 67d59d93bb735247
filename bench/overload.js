// The gateway at twice its capacity, with callers who stall, and in a soak: `node bench/overload.js [shed|stall|soak...] [--minutes 10]`.
import { execFileSync } from 'node:child_process';
import { readdirSync, readFileSync } from 'node:fs';
import { parseArgs } from 'node:util';
import { pause, pollUntil } from '../dist/runtime/waiting.js';
import { addModel, CHAT_PATH, chatLoad, checkAnswer, QUESTION, startProvider } from './peers/chat.js';
import { median } from './peers/contest.js';
import { dial, OpenLoad, requestOf } from './peers/open-load.js';
import { CORES, onStage, until } from './peers/stage.js';
import { startWeft } from './peers/weft.js';
import { wrk } from './peers/wrk.js';

const REQUEST_TIME_S = 5;
const FLOOD = { seconds: 8, connections: 3000 };
const QUIET = { rate: 20, connections: 64, p99Ms: 250 };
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

async function shed(stage, weft, provider) {
  const { ca, client, dcs } = weft;
  const { origin } = dcs[0];
  await client.projects.put('quiet', { spec: {} });
  await addModel(weft, 'quiet', provider);
  const keyOf = async (project) =>
    (await client.apiKeys(project).create('bench', { spec: { role: 'invoker' } })).status.key;
  const [loudKey, quietKey] = [await keyOf('acme'), await keyOf('quiet')];
  const script = `wrk.method = "POST"\nwrk.body = [==[${LONG_QUESTION}]==]\n`;
  const fill = () => chatLoad(stage, origin + CHAT_PATH, loudKey, { seconds: 4, script });
  await fill();
  const { rate: capacity } = await fill();
  const loud = stage.add(new OpenLoad(requestOf(CHAT_PATH, loudKey, LONG_QUESTION)));
  const quiet = stage.add(new OpenLoad(requestOf(CHAT_PATH, quietKey, QUESTION)));
  await loud.open(origin, ca, FLOOD.connections);
  await quiet.open(origin, ca, QUIET.connections);
  const idle = await quiet.run(QUIET.rate, 2);
  const [flood, beside] = await Promise.all([
    loud.run(2 * capacity, FLOOD.seconds),
    quiet.run(QUIET.rate, FLOOD.seconds),
  ]);
  await Promise.all([loud.stop(), quiet.stop()]);

  const perSecond = (count = 0) => Math.round(count / flood.seconds);
  console.log(`One project sends ${Math.round(2 * capacity)} long chats a second, twice the gateway's capacity.`);
  for (const [status, times] of flood.byStatus)
    console.log(`  ${status}: ${perSecond(times.length)} a second, p99 ${p99Of(times)} ms`);
  console.log(`  not sent, since all ${FLOOD.connections} connections waited: ${perSecond(flood.unsent)} a second`);
  const refusals = [...flood.byStatus.keys()].filter((status) => status !== 200);
  judge('It is shed with 429 or 503', refusals.length > 0 && refusals.every((each) => each === 429 || each === 503));
  const served = beside.byStatus.get(200) ?? [];
  const asked = QUIET.rate * FLOOD.seconds;
  judge(
    `Another project got ${served.length} of ${asked} answers, p99 ${p99Of(served)} ms (${p99Of(idle.byStatus.get(200))} ms when idle)`,
    served.length === asked && p99Of(served) <= QUIET.p99Ms,
  );
}

async function stall(stage, { ca, client, token, dcs: [dc] }) {
  const withinMs = 3 * REQUEST_TIME_S * 1000;
  const call = requestOf(CHAT_PATH, token, QUESTION);
  const write = Buffer.from(
    String(requestOf('/api/v1/projects/acme/microvms/x', token, QUESTION)).replace('POST', 'PUT'),
  );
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
  watcher.pause().write(requestOf('/api/v1/projects/acme/models?watch=true', token));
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

async function soak(stage, { token, dcs: [dc] }, _, minutes) {
  const { pid } = dc.agent;
  const headers = { Authorization: `Bearer ${token}` };
  const samples = [];
  for (let round = 0; round < (minutes * 60) / SOAK.roundSeconds; round++) {
    const seconds = SOAK.roundSeconds;
    // Each run of wrk ends by dropping its connections in the middle of their calls.
    await Promise.all([
      chatLoad(stage, dc.origin + CHAT_PATH, token, { seconds, connections: 128 }),
      chatLoad(stage, dc.origin + CHAT_PATH, 'wrong', { seconds, connections: 1, mayRefuse: true }),
      wrk(stage, `${dc.origin}/api/v1/projects/acme`, { seconds, connections: 8, headers }),
      wrk(stage, `${dc.origin}/api/v1/projects/acme`, {
        seconds,
        connections: 1,
        headers: { ...headers, Connection: 'close' },
      }),
    ]);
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

const PARTS = { shed, stall, soak };
const { values, positionals } = parseArgs({
  allowPositionals: true,
  options: { minutes: { type: 'string', default: '10' } },
});
const minutes = Number(values.minutes);
if (!(minutes >= 0.25)) throw new Error('--minutes takes a number, at least 0.25');
const unknown = positionals.find((part) => !Object.hasOwn(PARTS, part));
if (unknown) throw new Error(`there is no part ${unknown}; the parts are: ${Object.keys(PARTS).join(', ')}`);

execFileSync('taskset', ['--all-tasks', '--pid', '--cpu-list', CORES.load, String(process.pid)]);
for (const part of positionals.length > 0 ? positionals : Object.keys(PARTS))
  await onStage(async (stage) => {
    const settings = part === 'stall' ? { limits: { requestTime: `${REQUEST_TIME_S}s` } } : {};
    const [provider, weft] = await Promise.all([startProvider(stage), startWeft(stage, { settings })]);
    await addModel(weft, 'acme', provider);
    await until('the model', () => checkAnswer(weft.dcs[0].origin + CHAT_PATH, weft));
    await PARTS[part](stage, weft, provider, minutes);
  });
