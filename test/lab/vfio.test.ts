// The real node daemon, inside a guest with an emulated IOMMU, passes a real PCI device to guests of its own.
// That guest is also where cgroup v2 and Debian's own kernel meet the jailer and the bridge.
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { cpSync, existsSync, mkdirSync, readdirSync, readFileSync, realpathSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { describe, expect, it } from 'vitest';
import { packageFile } from '../../src/runtime/files.js';
import { runProgram } from '../../src/runtime/processes.js';
import { findOnPath } from '../../src/toolchain/cache.js';
import { chooseAccelerator } from '../../src/vmm/accelerator.js';
import { prepareBootFiles } from '../../src/vmm/boot-files.js';
import { connectChannel } from '../../src/vmm/channel.js';
import { setupSteps } from '../../src/vmm/guest-setup.js';
import { qemuCommand } from '../../src/vmm/qemu-args.js';
import { userNetwork } from '../../src/vmm/user-network.js';
import { prepareDisk } from '../../src/vmm/writable-disk.js';
import { startAppliance } from '../support/appliance.js';
import { programs } from '../support/programs.js';
import { tempDir, testScope } from '../support/scope.js';

const FUNCTIONS = ['0000:01:00.0', '0000:01:00.1'];
const SLOW = { timeout: 400_000, interval: 500 };
const MODULES = [
  'irqbypass',
  'vfio_virqfd',
  'vfio',
  'vfio_iommu_type1',
  'vfio-pci-core',
  'vfio-pci',
  'uio',
  'uio_pci_generic',
  ...['llc', 'stp', 'bridge', 'tun', 'nfnetlink', 'libcrc32c', 'nf_tables', 'nf_defrag_ipv4', 'nf_defrag_ipv6'],
  ...[
    'nf_conntrack',
    'nf_nat',
    'nft_ct',
    'nft_limit',
    'nft_nat',
    'nft_masq',
    'nft_chain_nat',
    'nft_reject',
    'nf_reject_ipv4',
    'nf_reject_ipv6',
    'nft_reject_inet',
    'nft_meta_bridge',
  ],
];

const READ_REGISTER = `for device in /sys/bus/pci/devices/*; do
  [ "$(cat $device/vendor)$(cat $device/device)" = 0x12340x11e8 ] || continue
  echo 1 > $device/enable
  echo "register $(devmem $(head -n 1 $device/resource | cut -d ' ' -f 1))"
done
for port in 7443 7444; do nc -w 30 10.0.2.100 $port -e true 2>/dev/null && echo "reaches $port"; done
exit 42`;

/** A root disk with this machine's Node, the built package, and the programs that a host needs, at the same paths. */
async function buildHostDisk(dir, tools, files) {
  const root = join(dir, 'root');
  const copy = (from, to = from, filter?) =>
    cpSync(from, join(root, to), { recursive: true, dereference: !filter, verbatimSymlinks: Boolean(filter), filter });
  const modules = readdirSync(tools.modules, { recursive: true }).filter(
    (path) =>
      /\/(virtio|squashfs|overlay|\w*failover)[^/]*\.ko$/.test(path) ||
      MODULES.some((name) => path.endsWith(`/${name}.ko`)),
  );
  for (const path of modules) copy(join(tools.modules, path), join('/modules', path.split('/').at(-1)));
  copy(tools.kernel, '/vmlinuz');
  for (const name of ['busybox', 'sh']) copy(tools.busybox, `/bin/${name}`);
  const found = [
    ...['flock', 'prlimit', 'fallocate'].map(findOnPath),
    tools.qemu,
    tools.mksquashfs,
    tools.mke2fs,
    tools.debugfs,
    tools.cc,
    tools.skopeo,
    tools.zstd,
    tools.nft,
    tools.ip,
  ];
  for (const path of [process.execPath, ...found]) {
    if (path.includes('/weft-bin/')) {
      copy(dirname(dirname(path)), undefined, (each) => !/\/share\/(doc|man|locale)|qemu-system-i386/.test(each));
      continue;
    }
    copy(path);
    for (const [library] of (await runProgram(['ldd', path])).matchAll(/\/\S+/g)) copy(library);
    if (path === tools.qemu)
      for (const data of ['/usr/share/qemu', '/usr/share/seabios', '/usr/lib/x86_64-linux-gnu/qemu'].filter(existsSync))
        copy(data);
  }
  for (const library of ['libm.so.6', 'libresolv.so.2']) copy(join('/lib/x86_64-linux-gnu', library));
  for (const part of ['bin', 'dist', 'images', 'proto', 'package.json', 'node_modules']) {
    copy(
      realpathSync(packageFile(part)),
      `/weft/${part}`,
      (each) => !/node_modules\/(@?typescript|@biomejs|@?rolldown|@?vite|lightningcss|\.)/.test(each),
    );
  }
  for (const folder of ['etc', 'tmp']) mkdirSync(join(root, folder), { recursive: true });
  for (const [path, text] of Object.entries(files)) writeFileSync(join(root, path), text);
  await runProgram(
    [tools.mksquashfs, root, join(dir, 'host.squashfs'), '-all-root', '-noI', '-noD', '-noF', '-quiet', '-no-progress'],
    { timeoutMs: 300_000 },
  );
  return { disk: join(dir, 'host.squashfs'), path: [...new Set([process.execPath, ...found].map(dirname))].join(':') };
}

async function startEmulatedHost(scope, appliance, joinToken) {
  const dir = tempDir(scope);
  const tools = await programs();
  const config = {
    name: 'gpu-host',
    address: '10.0.2.15',
    servers: ['https://weft-a.weft.internal:7443'],
    caFile: 'ca.pem',
    joinTokenFile: 'join.token',
    capacity: { vcpu: 4, ram: '1Gi', scratch: '1Gi' },
    gpus: { cards: [FUNCTIONS[0]], types: { '1234:11e8': 'edu' } },
  };
  const files = {
    'node.yaml': JSON.stringify(config),
    'ca.pem': appliance.ca,
    'join.token': joinToken,
  };
  const { disk, path } = await buildHostDisk(dir, tools, files);
  // The second function starts out on a driver of the host's, as a card's audio function does.
  const script = `/bin/busybox --install -s /bin
    echo 10.0.2.100 weft-a.weft.internal >> /etc/hosts
    for module in ${MODULES.join(' ')}; do insmod /modules/$module.ko; done
    grep -q cgroup2 /proc/mounts || mount -t cgroup2 none /sys/fs/cgroup
    confined() {
      for group in /sys/fs/cgroup/weft/weft-*; do
        read pid < $group/cgroup.procs || continue
        echo confined $(($(stat -c %u /proc/$pid) - pid)) $(cd $group; cat memory.max cpu.max pids.max) $(ls /proc/$pid/root/dev/vfio)
      done 2>/dev/null
      echo cgroups $(ls /sys/fs/cgroup/weft 2>/dev/null | grep -c weft-)
    }
    while sleep 5; do state=$(confined); [ "$state" = "$before" ] || echo "$state"; before=$state; done &
    cd /sys/bus/pci
    echo uio_pci_generic > devices/${FUNCTIONS[1]}/driver_override; echo ${FUNCTIONS[1]} > drivers_probe
    driver() { basename "$(readlink devices/$1/driver || echo none)"; }
    while sleep 5; do now="drivers $(driver ${FUNCTIONS[0]}) $(driver ${FUNCTIONS[1]})"; [ "$now" = "$last" ] || echo "$now"; last=$now; done &
    exec node /weft/bin/weft.js node run --config /node.yaml --dir /var/weft`;
  const env = {
    PATH: `${path}:/bin`,
    WEFT_KERNEL: '/vmlinuz',
    WEFT_KERNEL_MODULES: '/modules',
    WEFT_BUSYBOX: '/bin/busybox',
  };
  const launch = {
    hostname: 'gpu-host',
    command: ['/bin/sh', '-c', script],
    env,
    vcpu: 2,
    ramBytes: 1536 * 2 ** 20,
    ports: [],
    secrets: [],
    volumes: [],
  };
  const link = await userNetwork('').attach(dir, launch);
  const plan = {
    instance: 'host',
    launch,
    link,
    volumeDisks: [],
    rootDisk: disk,
    devices: { cards: [[]], barBytes: 0, uuid: crypto.randomUUID() },
  };
  const command = qemuCommand(
    tools.qemu,
    plan,
    await prepareBootFiles(join(dir, 'boot'), tools),
    await chooseAccelerator('tcg', tools),
  );
  // Its network stays closed, but for two ports of the appliance. QEMU starts a process for each connection to those.
  const forwards = [7443, 7444]
    .map((port) => `,guestfwd=tcp:10.0.2.100:${port}-cmd:${tools.busybox} nc ${appliance.address} ${port}`)
    .join('');
  const args = command.slice(command.indexOf(tools.qemu) + 1).map((arg) =>
    arg
      .replace(/^on,obsolete.*/, 'off')
      .replace('restrict=on', `restrict=on${forwards}`)
      .replace('quiet', 'quiet intel_iommu=on')
      .replace(/tb-size=\d+/, 'tb-size=512'),
  );
  const edu = ['-device', 'edu,bus=port0,addr=0.0,multifunction=on', '-device', 'edu,bus=port0,addr=0.1'];
  await prepareDisk(join(dir, 'scratch.img'), 2 ** 31, tools);
  const qemu = spawn(tools.qemu, ['-device', 'intel-iommu,intremap=on,caching-mode=on', ...args, ...edu], {
    cwd: dir,
    stdio: ['ignore', 'ignore', 'inherit'],
  });
  const exited = once(qemu, 'exit');
  scope.defer(() => qemu.kill('SIGKILL') && exited);
  await expect.poll(() => existsSync(join(dir, 'channel.sock'))).toBe(true);
  const imageConfig = { entrypoint: [], cmd: [], env: ['HOME=/root'], user: '', workdir: '' };
  const steps = setupSteps(launch, { rootDisk: disk, imageConfig, secrets: [] }, link);
  const channel = await connectChannel(dir, ({ verb }) => verb === 'waiting' && channel.send('run', 0, steps));
  return () => readFileSync(join(dir, 'console.log'), 'utf8');
}

describe('VFIO', () => {
  it('gives a two-function device to one microVM, then to the one that waited, and then back to the host', async ({
    onTestFailed,
  }) => {
    const scope = testScope();
    const appliance = await startAppliance(scope, { hostTimeout: '5m' });
    const { client } = appliance;
    await client.hosts.put('gpu-host', { spec: { az: 'a' } });
    const hostConsole = await startEmulatedHost(
      scope,
      appliance,
      (await client.hosts.createJoinToken('gpu-host')).token,
    );
    let lastWords = '';
    scope.defer(() => {
      lastWords = hostConsole();
    });
    onTestFailed(() => console.error(lastWords));
    await expect
      .poll(async () => (await client.hosts.get('gpu-host')).status.phase, { ...SLOW, timeout: 200_000 })
      .toBe('Ready');
    expect((await client.hosts.get('gpu-host')).status.gpus).toEqual([
      { type: 'edu', address: FUNCTIONS[0], iommuGroup: expect.any(Number), bars: ['1Mi'] },
    ]);

    await client.flavors.put('edu', { spec: { vcpu: 1, ram: '160Mi', scratch: '32Mi', gpu: 1, gpuType: 'edu' } });
    const microvms = client.microvms('acme');
    const run = (name) =>
      microvms.put(name, { spec: { image: 'busybox', flavor: 'edu', command: ['sh', '-c', READ_REGISTER] } });
    const statusOf = async (name) => (await microvms.get(name)).status;
    expect((await run('first')).status).toMatchObject({ phase: 'Starting', gpus: [FUNCTIONS[0]] });
    expect((await run('second')).status).toMatchObject({
      phase: 'Pending',
      reason: '0 of 1 hosts fit: 1 with no free edu',
    });
    // A boot under two layers of emulation takes minutes, so the first is ended once its QEMU has the device.
    await expect.poll(hostConsole, SLOW).toMatch(/^confined .* vfio/m);
    await microvms.delete('first', { force: true });
    await expect.poll(async () => (await statusOf('second')).gpus, SLOW).toEqual([FUNCTIONS[0]]);
    await expect.poll(async () => (await statusOf('second')).phase, SLOW).toBe('Failed');
    expect(await statusOf('second')).toMatchObject({
      exitCode: 42,
      console: [...Array(2).fill('register 0x010000ED'), 'reaches 7443'],
    });

    const drivers = () => hostConsole().match(/^drivers .*/gm);
    await expect.poll(() => drivers().at(-1)).toBe('drivers none uio_pci_generic');
    expect(drivers()).toContain('drivers vfio-pci vfio-pci');
    expect(hostConsole()).toMatch(new RegExp(`^confined 1900000000 ${422 * 2 ** 20} 150000 100000 257 \\d+ vfio`, 'm'));
    await expect
      .poll(() =>
        hostConsole()
          .match(/^cgroups \d+/gm)
          .at(-1),
      )
      .toBe('cgroups 0');
    expect((await client.capacity('acme')).flavors).toContainEqual({ name: 'edu', fits: 1, onHosts: 1 });
  }, 900_000);
});
