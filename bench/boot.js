// From the start of `weft microvm run` to the first HTTP answer, beside a bare QEMU with the same kernel and disk.
// `node bench/boot.js 5` does fewer boots.
import { join } from 'node:path';
import { pollUntil } from '../dist/runtime/waiting.js';
import { bareBoots, firstAnswer, medians, SERVE, scope, start, startDev, WEFT } from './side-by-side.js';

const BOOTS = Number(process.argv[2] ?? 50);
const TARGET = 1.2;

async function weft() {
  const { home, client } = await startDev();
  const microvms = client.microvms('default');
  let latest;
  (async () => {
    for await (const { type, record } of microvms.watch({ signal: scope.signal }))
      latest = type === 'put' ? record : undefined;
  })();
  return async () => {
    const began = performance.now();
    const run = ['microvm', 'run', 'web', '--image', 'busybox', '--flavor', 'tiny', '--port', '80', '--', ...SERVE];
    start(process.execPath, [WEFT, ...run], 'SIGKILL', { WEFT_CONFIG: join(home, 'client.yaml') });
    await firstAnswer(() => latest?.status.endpoints?.[80]);
    const ms = performance.now() - began;
    await microvms.delete('web');
    if (!(await pollUntil(() => !latest, 60_000))) throw new Error('the microVM did not go');
    return ms;
  };
}

try {
  const [bare, tuned, own] = await medians({ ...(await bareBoots()), Weft: await weft() }, BOOTS);
  console.log(`${BOOTS} boots in a row, and none hung.`);
  console.log(
    `Weft takes ${(own / bare).toFixed(2)} times the first (the target is ${TARGET}), and ${(own / tuned).toFixed(2)} times the second.`,
  );
  if (own / bare > TARGET) process.exitCode = 1;
} finally {
  await scope.stop();
}
