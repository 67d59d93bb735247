// A call to a function that has no replica, by boot and by snapshot, beside a bare QEMU boot. Then a large answer to a
// slow reader. `node bench/functions.js 3 128` does 3 turns, and streams 128 MiB.
import { readFileSync } from 'node:fs';
import { get } from 'node:https';
import { join } from 'node:path';
import { text } from 'node:stream/consumers';
import { pause, pollUntil } from '../dist/runtime/waiting.js';
import { bareBoots, medians, SERVE, scope, startDev } from './side-by-side.js';

const MiB = 2 ** 20;
const TURNS = Number(process.argv[2] ?? 15);
const STREAM_MIB = Number(process.argv[3] ?? 1024);
const TARGETS = { boot: 1.25, snapshot: 0.25, growthMiB: 64 };
/** The reader takes no more than this, and stops altogether after each quarter. */
const READ_MIB_PER_S = 16;
const STALL_MS = 10_000;
const SPEC = { image: 'busybox', flavor: 'tiny', port: 80, command: SERVE, scale: { idle: '1s' } };

/** On a new connection, as the bare guest is asked. */
function call({ url, ca, token }, name, path) {
  const options = { ca, agent: false, headers: { authorization: `Bearer ${token}` }, timeout: 60_000 };
  return new Promise((resolve, reject) => {
    const request = get(`${url}/fn/default/${name}${path}`, options, async (answer) =>
      answer.statusCode === 200
        ? resolve(answer)
        : reject(new Error(`${name} answered ${answer.statusCode}: ${await text(answer)}`)),
    );
    request.on('error', reject).on('timeout', () => request.destroy(new Error(`${name} is silent`)));
  });
}

async function replicasOf(dev) {
  return (await dev.client.microvms('default').list()).items;
}

async function untilAtZero(dev) {
  if (!(await pollUntil(async () => (await replicasOf(dev)).length === 0, 120_000)))
    throw new Error('a replica did not go');
}

async function fromZero(dev, name, snapshot) {
  await dev.client.functions('default').put(name, { spec: { ...SPEC, health: { path: '/passwd' }, snapshot } });
  const timed = async (resumed) => {
    const began = performance.now();
    const body = await text(await call(dev, name, '/passwd'));
    const ms = performance.now() - began;
    if (!body.startsWith('root:')) throw new Error(`${name} gave a wrong answer`);
    const asExpected = async () =>
      (await replicasOf(dev)).some(
        ({ status }) => status.ready && (resumed === undefined || resumed === !!status.resumed),
      );
    if (!(await pollUntil(asExpected, 5000)))
      throw new Error(`${name} did not start ${resumed ? 'by snapshot' : 'by boot'}`);
    await untilAtZero(dev);
    return ms;
  };
  // It leaves the snapshot.
  await timed(undefined);
  return () => timed(snapshot);
}

/** How much the agent grows at its peak, in MiB. */
async function streamSlowly(dev) {
  const command = ['sh', '-c', `truncate -s ${STREAM_MIB}M /etc/large && exec ${SERVE.join(' ')}`];
  const functions = dev.client.functions('default');
  await functions.put('large', { spec: { ...SPEC, command, scale: { min: 1 } } });
  if (!(await pollUntil(async () => (await functions.get('large')).status.ready === 1, 120_000)))
    throw new Error('the function did not get ready');
  await text(await call(dev, 'large', '/passwd'));
  const pid = Number.parseInt(readFileSync(join(dev.home, 'a/agent.pid'), 'utf8'), 10);
  const rss = () => Number(/^VmRSS:\s*(\d+)/m.exec(readFileSync(`/proc/${pid}/status`, 'utf8'))[1]) / 1024;
  const before = rss();
  let peak = before;
  const sampling = setInterval(() => {
    peak = Math.max(peak, rss());
  }, 50);
  scope.defer(() => clearInterval(sampling));
  const began = performance.now();
  let [bytes, stalls, owedMs] = [0, 0, 0];
  for await (const piece of await call(dev, 'large', '/large')) {
    owedMs += (piece.length / MiB / READ_MIB_PER_S) * 1000;
    if (bytes >= (stalls * STREAM_MIB * MiB) / 4 && ++stalls) owedMs += STALL_MS;
    bytes += piece.length;
    if (owedMs < 20) continue;
    await pause(owedMs);
    owedMs = 0;
  }
  clearInterval(sampling);
  if (bytes !== STREAM_MIB * MiB) throw new Error(`only ${bytes} bytes came`);
  const seconds = Math.round((performance.now() - began) / 1000);
  console.log(
    `${STREAM_MIB} MiB went to a slow reader in ${seconds} s. The agent had ${Math.round(before)} MiB before.`,
  );
  return peak - before;
}

function judge(what, figure, target) {
  console.log(`${what}: ${figure.toFixed(2)} (the target is ${target}${figure > target ? ': MISSED' : ''})`);
  if (figure > target) process.exitCode = 1;
}

try {
  const dev = await startDev();
  const runs = {
    ...(await bareBoots()),
    'A call from zero, by boot': await fromZero(dev, 'boots', false),
    'A call from zero, by snapshot': await fromZero(dev, 'resumes', true),
  };
  const [bare, tuned, boot, snapshot] = await medians(runs, TURNS);
  judge('By boot, to bare QEMU', boot / bare, TARGETS.boot);
  console.log(`By boot, to bare QEMU with Weft's kernel arguments: ${(boot / tuned).toFixed(2)}`);
  judge('By snapshot, to by boot', snapshot / boot, TARGETS.snapshot);
  judge("The agent's growth in MiB", await streamSlowly(dev), TARGETS.growthMiB);
} finally {
  await scope.stop();
}
