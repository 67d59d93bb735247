// Dev mode as root. Its folder is 0700, as is the cache that holds QEMU.
import { existsSync, readdirSync, readFileSync, readlinkSync } from 'node:fs';
import { join } from 'node:path';
import { beforeAll, describe, expect, it } from 'vitest';
import { identify } from '../../src/runtime/processes.js';
import { findHierarchies } from '../../src/vmm/cgroup-plan.js';
import { fetchText, HELLO, newUser, startDev, WEFT } from '../support/cli.js';
import { eventually } from '../support/eventually.js';
import { suiteScope, testScope } from '../support/scope.js';

const read = (path) => readFileSync(path, 'utf8').trim();
const statusOf = (pid) =>
  Object.fromEntries(
    read(`/proc/${pid}/status`)
      .split('\n')
      .map((line) => line.split(/:\s*/)),
  );
const uidOf = (pid) => Number.parseInt(statusOf(pid).Uid, 10);

/** The process's cgroup in each tree that has a controller of Weft's. */
function cgroupsOf(pid) {
  const [name] = /weft-\w{20}/.exec(read(`/proc/${pid}/cgroup`));
  return findHierarchies(read('/proc/self/mountinfo'), read('/proc/self/cgroup'), undefined).map(({ parent }) =>
    join(parent, name),
  );
}

async function serve(dev, name, more = {}) {
  const microvms = dev.client.microvms('default');
  await microvms.put(name, { spec: { image: 'busybox', flavor: 'tiny', ports: [80], command: HELLO, ...more } });
  const page = async () => {
    const { status } = await microvms.get(name);
    return status.reason ?? (await fetchText(status.endpoints?.['80']).catch(() => ''));
  };
  await eventually(page, 'hello\n');
  return dev.qemus()[name];
}

async function diesWithItsWatchdog(dev) {
  const qemu = await serve(dev, 'mover', { onHostLoss: 'move' });
  expect(uidOf(qemu)).toBe(1_900_000_000 + qemu);
  // Frozen, so that nothing but the kernel can end the guest.
  process.kill(dev.pid('node'), 'SIGSTOP');
  try {
    process.kill(Number(statusOf(qemu).PPid), 'SIGKILL');
    await expect.poll(() => identify(qemu)).toBeUndefined();
  } finally {
    process.kill(dev.pid('node'), 'SIGCONT');
  }
}

describe('QEMU under a root daemon', () => {
  const scope = suiteScope();
  let dev;
  let one;
  let other;

  beforeAll(async () => {
    dev = await startDev(scope, newUser(scope));
    [one, other] = await Promise.all([serve(dev, 'one'), serve(dev, 'other')]);
  });

  it('has a user of its own, no privileges, and its sandbox', () => {
    for (const pid of [one, other]) {
      const ids = Array(4)
        .fill(1_900_000_000 + pid)
        .join('\t');
      const none = '0000000000000000';
      expect(statusOf(pid)).toMatchObject({
        Uid: ids,
        Gid: ids,
        Groups: '',
        CapPrm: none,
        NoNewPrivs: '1',
        Seccomp: '2',
      });
    }
  });

  it("sees none of the node's files, and holds no folder that leads to them", () => {
    const dir = readlinkSync(`/proc/${one}/cwd`);
    expect(readdirSync(dir)).toContain('guest.json');
    expect(readdirSync(`/proc/${one}/root${dir}`)).toEqual([]);
    expect(readdirSync(`/proc/${one}/root${dev.dir}/a/node`)).toEqual(['guests']);
    expect(existsSync(`/proc/${one}/root/etc/passwd`)).toBe(false);
    expect(readdirSync(`/proc/${one}/root/dev`).filter((name) => name !== 'kvm')).toEqual(['null', 'urandom']);
    expect(readdirSync(`/proc/${one}/fd`).filter((fd) => existsSync(`/proc/${one}/fd/${fd}/..`))).toEqual([]);
  });

  it('is in cgroups with limits, which go with it', async () => {
    const folders = cgroupsOf(one);
    const setting = (...files) =>
      read(folders.flatMap((folder) => files.map((file) => join(folder, file))).find(existsSync));
    for (const folder of folders) expect(read(join(folder, 'cgroup.procs'))).toBe(String(one));
    expect(setting('memory.max', 'memory.limit_in_bytes')).toBe(String(389 * 2 ** 20));
    expect(setting('cpu.max', 'cpu.cfs_quota_us')).toMatch(/^150000\b/);
    expect(setting('pids.max')).toBe('257');
    await dev.client.microvms('default').delete('one');
    await expect.poll(() => folders.filter(existsSync)).toEqual([]);
  });

  it('stays within its memory limit while its guest fills its RAM and writes more than that to disk', async () => {
    await serve(dev, 'writer', {
      command: ['sh', '-c', `dd if=/dev/zero of=/big bs=1M count=450 conv=fsync && { ${HELLO[2]}; }`],
    });
  });

  it("gives a tenant's odd text to the guest, and none of it to QEMU or the kernel", async () => {
    const odd = `zz,file=../../x "y" 'z' init=/bin/false`;
    await dev.client.volumes('default').put('data', { spec: { size: '16Mi' } });
    const check = `[ "$1" = "$ODD" ] && touch "/$VOLUME/file" && ! grep -q zz /proc/cmdline && { ${HELLO[2]}; }`;
    const volume = 'zz,readonly=on "x"';
    const qemu = await serve(dev, 'odd', {
      command: ['sh', '-c', check, 'sh', `${odd}\n-S`],
      env: { ODD: `${odd}\n-S`, VOLUME: volume },
      volumes: [{ name: 'data', path: `/${volume}` }],
    });
    expect(read(`/proc/${qemu}/cmdline`) + read(`/proc/${qemu}/environ`)).not.toContain('zz,');
  });

  it('dies with its watchdog, though it changed user', () => diesWithItsWatchdog(dev));

  it('leaves no cgroup when dev mode stops', async () => {
    const folders = cgroupsOf(other);
    expect(folders.filter(existsSync)).not.toEqual([]);
    await dev.stop();
    expect(folders.filter(existsSync)).toEqual([]);
  });
});

describe('dev mode as root in a container', () => {
  const contained = (scope, without) => {
    const script = `mount -t tmpfs -o ro none /sys/fs/cgroup && exec setpriv --bounding-set ${without} "$@"`;
    return startDev(scope, newUser(scope, { command: ['unshare', '--mount', 'sh', '-c', script, 'sh', ...WEFT] }));
  };

  it('warns, and still gives QEMU a user, without cgroups or namespaces', async () => {
    const dev = await contained(testScope(), '-sys_admin');
    await diesWithItsWatchdog(dev);
    const log = read(join(dev.dir, 'a/node.log'));
    for (const warning of ['cannot make a cgroup', 'QEMU gets no namespaces']) expect(log).toContain(warning);
  });

  it('warns, and still boots guests, where it cannot change user either', async () => {
    const dev = await contained(testScope(), '-sys_admin,-setuid');
    expect(statusOf(await serve(dev, 'web')).Seccomp).toBe('2');
    expect(read(join(dev.dir, 'a/node.log'))).toContain('QEMU gets no user of its own');
  });
});
