// What it takes to time `weft dev` beside a bare QEMU with the same kernel and disk. Stop `scope` at the end.
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import {
  chmodSync,
  copyFileSync,
  existsSync,
  mkdirSync,
  mkdtempSync,
  readdirSync,
  readFileSync,
  rmSync,
  writeFileSync,
} from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { WeftClient } from '../dist/client/index.js';
import { packageFile } from '../dist/runtime/files.js';
import { runProgram } from '../dist/runtime/processes.js';
import { Teardown } from '../dist/runtime/teardown.js';
import { pollUntil } from '../dist/runtime/waiting.js';
import { hostTools, provide } from '../dist/toolchain/tools.js';
import { chooseAccelerator } from '../dist/vmm/accelerator.js';
import { prepareBootFiles } from '../dist/vmm/boot-files.js';
import { BOOT_WORDS, machineArgs } from '../dist/vmm/qemu-args.js';

const ADDRESS = '127.0.12.1';
export const SERVE = ['httpd', '-f', '-p', '80', '-h', '/etc'];
const MODULES = [
  'virtio_ring',
  'virtio',
  'virtio_mmio',
  'virtio_blk',
  'failover',
  'net_failover',
  'virtio_net',
  'squashfs',
];
export const WEFT = packageFile('bin/weft.js');

export const scope = new Teardown();
const dir = mkdtempSync(join(tmpdir(), 'weft-bench-'));
scope.defer(() => rmSync(dir, { recursive: true, force: true }));

export function start(program, args, signal, env) {
  const child = spawn(program, args, { stdio: 'ignore', env: { ...process.env, ...env } });
  const exited = once(child, 'exit');
  const stop = () => child.kill(signal) && exited;
  scope.defer(stop);
  return stop;
}

/** QEMU accepts a connection before the guest can, and then retries only after seconds. So each try is short, and they overlap. */
export function firstAnswer(endpointOf) {
  return new Promise((resolve, reject) => {
    const finish = (settle, value) => {
      clearInterval(tries);
      clearTimeout(deadline);
      settle(value);
    };
    const ask = async () => {
      const options = { signal: AbortSignal.timeout(300), headers: { connection: 'close' } };
      const text = endpointOf() && (await (await fetch(`http://${endpointOf()}/passwd`, options)).text());
      if (text?.startsWith('root:')) finish(resolve);
    };
    const tries = setInterval(() => ask().catch(() => {}), 40);
    const deadline = setTimeout(() => finish(reject, new Error('a boot hung')), 60_000);
  });
}

/** The least that serves HTTP from the disk: no scratch disk, no channel, and only the modules that it needs. */
async function bareQemu() {
  const tools = await provide(hostTools);
  const boot = await prepareBootFiles(join(dir, 'boot'), tools);
  const root = join(dir, 'initrd');
  for (const folder of ['dev', 'proc', 'root']) mkdirSync(join(root, folder), { recursive: true });
  copyFileSync(tools.busybox, join(root, 'busybox'));
  for (const path of readdirSync(tools.modules, { recursive: true }))
    if (MODULES.some((name) => path.endsWith(`/${name}.ko`)))
      copyFileSync(join(tools.modules, path), join(root, path.split('/').at(-1)));
  const script = [
    '#!/busybox sh',
    '/busybox mount -t proc proc /proc; mount -t devtmpfs dev /dev',
    ...MODULES.map((name) => `insmod /${name}.ko`),
    'ip link set eth0 up; ip address add 10.0.2.15/24 dev eth0; mount -t squashfs -o ro /dev/vda /root',
    `exec chroot /root /usr/sbin/${SERVE.join(' ')}`,
  ];
  writeFileSync(join(root, 'init'), script.join('\n'));
  chmodSync(join(root, 'init'), 0o755);
  await runProgram([tools.busybox, 'cpio', '-o', '-H', 'newc', '-F', '../initrd.cpio'], {
    cwd: root,
    input: readdirSync(root).join('\n'),
  });
  const accelerator = await chooseAccelerator('auto', tools);
  const args = (bootWords) => [
    ...machineArgs(accelerator, boot.kernel, bootWords),
    ...['-initrd', join(dir, 'initrd.cpio'), '-m', '128M', '-serial', 'null'],
    ...[
      '-drive',
      `id=root,if=none,format=raw,readonly=on,file=${boot.images.get('busybox').disk}`,
      '-device',
      'virtio-blk-device,drive=root',
    ],
    ...[
      '-netdev',
      `user,id=net,restrict=on,hostfwd=tcp:${ADDRESS}:8080-:80`,
      '-device',
      'virtio-net-device,netdev=net',
    ],
  ];
  return (bootWords) => async () => {
    const began = performance.now();
    const stop = start(tools.qemu, args(bootWords), 'SIGKILL');
    await firstAnswer(() => `${ADDRESS}:8080`);
    const ms = performance.now() - began;
    await stop();
    return ms;
  };
}

/** The two boots that Weft's are compared with. Each gives its time. */
export async function bareBoots() {
  const qemuWith = await bareQemu();
  return {
    'Bare QEMU': qemuWith('quiet loglevel=2'),
    "Bare QEMU, with Weft's kernel arguments": qemuWith(BOOT_WORDS),
  };
}

export async function startDev() {
  const home = join(dir, 'dev');
  start(process.execPath, [WEFT, 'dev', '--dir', home, '--address', ADDRESS], 'SIGINT');
  if (!(await pollUntil(() => existsSync(join(home, 'dev.json')), 120_000)))
    throw new Error('weft dev did not come up');
  const [ca, token] = ['ca.pem', 'admin.token'].map((file) => readFileSync(join(home, file), 'utf8').trim());
  const url = `https://${ADDRESS}:7443`;
  const client = new WeftClient({ servers: [url], ca, token });
  scope.defer(() => client.close());
  return { home, url, ca, token, client };
}

/** Takes turns, so that a change in the machine's load hits all alike. Prints the medians, and gives them in order. */
export async function medians(runs, turns) {
  const times = Object.fromEntries(Object.keys(runs).map((name) => [name, []]));
  for (let turn = 0; turn < turns; turn++)
    for (const name of Object.keys(runs)) times[name].push(Math.round(await runs[name]()));
  return Object.entries(times).map(([name, each]) => {
    const median = each.sort((a, b) => a - b)[each.length >> 1];
    console.log(`${name.padEnd(40)} median ${median} ms, from ${each[0]} to ${each.at(-1)} ms`);
    return median;
  });
}
