// Real guests under hand-made desired state: as root on a bridge in a namespace made here, and without privileges.

import {
  existsSync,
  mkdirSync,
  readdirSync,
  readFileSync,
  readlinkSync,
  rmSync,
  statSync,
  writeFileSync,
} from 'node:fs';
import { join } from 'node:path';
import { describe, expect, it } from 'vitest';
import { MiB } from '../../src/resources/quantity.js';
import { packageFile } from '../../src/runtime/files.js';
import { endProcess, isAlive } from '../../src/runtime/processes.js';
import { randomId, sha256 } from '../../src/runtime/secrets.js';
import { removeCgroups } from '../../src/vmm/cgroups.js';
import { listGuestUids } from '../../src/vmm/guest-record.js';
import { queryRunState } from '../../src/vmm/monitor.js';
import { filesOf, SnapshotStore } from '../../src/vmm/snapshot-store.js';
import { launch } from '../support/cli.js';
import { eventually } from '../support/eventually.js';
import { suiteScope, tempDir } from '../support/scope.js';

const KEY = 'a'.repeat(20);
const UUID = '7b0c2f0e-52a5-4c0b-9d53-0f6f6f3f8a11';
/** /tmp/born differs from boot to boot, and so shows whose clone a guest is. */
const SERVE = 'cat /proc/sys/kernel/random/uuid > /tmp/born; exec httpd -f -p 80 -h /tmp';

const scope = suiteScope();

async function startHost(mode) {
  const dir = tempDir(scope);
  const folderOf = (id) => join(dir, 'guests', id);
  const recordOf = (id) => JSON.parse(readFileSync(join(folderOf(id), 'guest.json'), 'utf8'));
  writeFileSync(join(dir, 'secret'), 'first');
  // While DIR/stall is there, a snapshot hangs at the point where its guest is paused.
  mkdirSync(join(dir, 'bin'));
  const cp = `#!/bin/sh\nif rm ${dir}/stall 2>/dev/null; then exec setpriv --pdeathsig KILL sleep 600; fi\nexec /bin/cp "$@"\n`;
  writeFileSync(join(dir, 'bin/cp'), cp, { mode: 0o755 });
  let enter = ['unshare', '--user', '--map-user=1000', '--map-group=1000'];
  if (mode === 'bridge') {
    const hold = 'ip link set lo up && ip address add 10.99.0.2 dev lo && echo ready && exec sleep infinity';
    const holder = launch(scope, ['setpriv', '--pdeathsig', 'KILL', 'unshare', '--net', 'sh', '-c', hold]);
    await eventually(() => holder.stdout + holder.stderr, 'ready\n');
    enter = ['nsenter', '--target', String(holder.child.pid), '--net'];
  }
  scope.defer(async () => {
    for (const id of await listGuestUids(dir)) {
      if (existsSync(join(folderOf(id), 'guest.json'))) await endProcess(recordOf(id).process, 0);
      await removeCgroups(folderOf(id));
    }
  });

  let daemon;
  let next = 1;
  const answer = (id) =>
    new Promise((resolve, reject) => {
      const { child, done } = daemon;
      const hear = (message) => {
        if (message.id !== id) return;
        child.off('message', hear);
        message.error ? reject(new Error(message.error)) : resolve(message.result);
      };
      child.on('message', hear);
      done.then(({ stderr }) => reject(new Error(`the daemon ended: ${stderr}`)));
    });
  const call = (name, ...args) => {
    daemon.child.send({ id: next, name, args });
    return answer(next++);
  };
  const desired = { revision: 0, assignments: [], snapshots: [KEY] };
  const want = (change) => call('want', Object.assign(desired, change, { revision: desired.revision + 1 }));
  const stateOf = async (id) => (await call('report')).find(({ uid }) => uid === id)?.state;
  const add = async (hostname, more) => {
    const id = randomId();
    const size = { vcpu: 1, ramBytes: 128 * MiB, scratchBytes: 32 * MiB };
    const empty = { env: {}, secrets: [], volumes: [], ports: [], gpus: [] };
    const instance = {
      id,
      stop: false,
      launch: { project: 'acme', hostname, image: 'busybox', ...size, ...empty, ...more },
    };
    const serving = { version: UUID, concurrency: 1, path: '/', timeoutMs: 1000, drainMs: 0 };
    await want({ assignments: [...desired.assignments, { uid: id, remove: false, instance, serving }] });
    return id;
  };
  const snapshots = () =>
    (existsSync(join(dir, 'snapshots')) ? readdirSync(join(dir, 'snapshots')) : []).map((name) =>
      join(dir, 'snapshots', name),
    );
  const host = {
    dir,
    folderOf,
    recordOf,
    call,
    want,
    add,
    stateOf,
    snapshots,
    log: () => daemon.stdout,
    sh: (id, script) => call('sh', id, script),
    async start() {
      const command = [...enter, process.execPath, packageFile('test/support/guests-host.js'), dir, mode];
      const env = { ...process.env, PATH: `${dir}/bin:${process.env.PATH}` };
      daemon = launch(scope, command, { stdio: ['ignore', 'pipe', 'pipe', 'ipc'], env });
      await answer(0);
    },
    async kill() {
      daemon.child.kill('SIGKILL');
      await daemon.done;
    },
    async replica(hostname) {
      const id = await add(hostname, {
        command: ['sh', '-c', SERVE],
        secrets: [{ name: 'db', key: 'password', env: 'PASSWORD' }],
        serve: { pool: UUID, port: 80, protocol: 'http', healthTimeoutMs: 5000, snapshot: KEY },
      });
      await eventually(() => call('listens', id), true);
      return id;
    },
    /** Gives the snapshot's folder, once it is complete. */
    async snapshot(id) {
      const taken = () => host.log().split('took a snapshot').length;
      const before = taken();
      await call('beforeFirstCall', id);
      await eventually(() => (taken() > before ? snapshots().length : host.log()), 1);
      return snapshots()[0];
    },
    async remove(...ids) {
      await want({ assignments: desired.assignments.filter(({ uid }) => !ids.includes(uid)) });
    },
  };
  await host.start();
  return host;
}

describe.concurrent('snapshot start', () => {
  it('gives each jailed clone an identity of its own, and a snapshot that nothing changes', async () => {
    const host = await startHost('bridge');
    const first = await host.replica('first');
    await host.sh(first, 'echo before > /tmp/mark; sync; date -s 2001-01-01; arp -s 10.213.9.9 02:00:00:00:00:09');
    const snapshot = await host.snapshot(first);
    const files = Object.values(filesOf(snapshot));
    const hashes = files.map((file) => sha256(readFileSync(file)));
    await host.sh(first, 'echo caller > /tmp/mark; sync');
    for (const path of [snapshot, ...files]) expect(statSync(path).mode & 0o077).toBe(0);
    expect(statSync(filesOf(snapshot).scratch).blocks * 512).toBeLessThan(8 * MiB);

    const began = Math.floor(Date.now() / 1000);
    const clones = await Promise.all([host.replica('second'), host.replica('third')]);
    const ask = (script) => Promise.all([first, ...clones].map((id) => host.sh(id, script)));
    expect(await Promise.all([first, ...clones].map(async (id) => (await host.stateOf(id)).resumed))).toEqual([
      undefined,
      true,
      true,
    ]);
    expect(new Set(await ask('head -c 16 /dev/urandom | md5sum')).size).toBe(3);
    expect(new Set(await ask('cat /tmp/born')).size).toBe(1);
    expect(await ask('echo 3 > /proc/sys/vm/drop_caches; cat /tmp/mark')).toEqual(['caller', 'before', 'before']);
    expect(await ask('echo $(hostname) $HOSTNAME $(cat /etc/hostname) $PASSWORD')).toEqual(
      ['first', 'second', 'third'].map((name) => `${name} ${name} ${name} first`),
    );
    expect(await ask('grep -c 10.213.9.9 /proc/net/arp')).toEqual(['1', '0', '0']);
    expect(new Set(await ask('cat /sys/class/net/eth0/address')).size).toBe(3);
    const addresses = await ask('hostname -i');
    expect(new Set(addresses).size).toBe(3);
    for (const seconds of (await ask('date +%s')).slice(1)) {
      expect(Number(seconds)).toBeGreaterThanOrEqual(began - 1);
      expect(Number(seconds)).toBeLessThanOrEqual(Date.now() / 1000 + 1);
    }
    await host.sh(clones[0], 'echo second > /tmp/mark; sync');
    expect(await host.sh(clones[1], `wget -qO- ${addresses[1]}/mark; ip route | grep -c default`)).toBe('second\n1');

    const { process: qemu } = host.recordOf(clones[0]);
    const proc = (name) => readFileSync(`/proc/${qemu.pid}/${name}`, 'utf8');
    expect(proc('status')).toContain(`Uid:\t${1_900_000_000 + qemu.pid}`);
    expect(proc('cgroup')).toContain(`weft-${clones[0]}`);
    expect(proc('maps')).not.toContain(snapshot);
    const held = readdirSync(`/proc/${qemu.pid}/fd`).filter((fd) => existsSync(`/proc/${qemu.pid}/fd/${fd}`));
    expect(held.filter((fd) => readlinkSync(`/proc/${qemu.pid}/fd/${fd}`).startsWith(snapshot))).toEqual([]);
    await host.call('beforeFirstCall', clones[0]);
    expect(files.map((file) => sha256(readFileSync(file)))).toEqual(hashes);

    await host.kill();
    await host.start();
    await eventually(() => host.stateOf(clones[0]), expect.objectContaining({ phase: 'running', resumed: true }));
    expect(host.recordOf(clones[0]).process).toEqual(qemu);
    expect(await host.stateOf(await host.replica('fourth'))).toMatchObject({ resumed: true });
    await host.want({ snapshots: [] });
    await eventually(host.snapshots, []);
    expect(await host.sh(clones[1], 'echo 3 > /proc/sys/vm/drop_caches; cat /tmp/mark')).toBe('before');

    // A task whose guest went while no daemon watched is not run again.
    const task = await host.add('task', { command: ['sleep', '600'], task: { resultsBytes: MiB }, restart: 'always' });
    await eventually(() => existsSync(join(host.folderOf(task), 'guest.json')), true);
    await host.kill();
    const { process: once } = host.recordOf(task);
    await endProcess(once, 0);
    await host.start();
    await eventually(() => host.stateOf(task), { phase: 'failed', reason: 'its host went down while it ran' });
    expect(host.recordOf(task).process).toEqual(once);
    await expect(host.sh(task, 'true')).rejects.toThrow('the microVM is not running');
  });

  it('works without privileges, and boots the same instance when a snapshot is stale or damaged', async () => {
    const host = await startHost('user');
    let last = await host.replica('first');
    let snapshot = await host.snapshot(last);
    const clone = await host.replica('second');
    expect(await host.stateOf(clone)).toMatchObject({ resumed: true });
    expect(await host.call('get', clone, '/born')).toBe(await host.call('get', last, '/born'));
    await host.remove(clone);

    const boots = async (why) => {
      await host.remove(last);
      last = await host.replica('next');
      expect((await host.stateOf(last)).resumed).toBeUndefined();
      expect(host.log()).toMatch(why);
      await eventually(host.snapshots, []);
    };
    const wipe = (file) => writeFileSync(file, Buffer.alloc(statSync(file).size));
    writeFileSync(join(host.dir, 'secret'), 'second');
    await boots(/the secrets.* have changed/);
    expect(await host.sh(last, 'echo $PASSWORD')).toBe('second');
    snapshot = await host.snapshot(last);
    wipe(filesOf(snapshot).state);
    await boots(/a restore failed: .*qemu/);
    snapshot = await host.snapshot(last);
    wipe(filesOf(snapshot).ram);
    await boots(/a restore failed: .*(crashed|init does not answer|query-status)/);
    expect((await host.call('phases')).sort()).toEqual(['booting', 'running']);

    writeFileSync(join(host.dir, 'stall'), '');
    host.call('beforeFirstCall', last).catch(() => {});
    await eventually(() => existsSync(join(host.dir, 'stall')), false);
    await host.kill();
    expect(await queryRunState(host.folderOf(last), scope.signal)).toBe('postmigrate');
    await host.start();
    await eventually(() => host.sh(last, 'echo on > /tmp/mark; sync; cat /tmp/mark'), 'on');
    await host.call('beforeFirstCall', last);
    expect(host.snapshots()).toEqual([]);
    expect(isAlive(host.recordOf(last).process)).toBe(true);
  });

  it('keeps within its room, and drops what is incomplete or of a later format', async () => {
    const dir = tempDir(scope);
    const store = await SnapshotStore.open(dir, 3.5 * MiB);
    const [a, b, c, d] = [...'abcd'].map((letter) => letter.repeat(20));
    for (const key of [a, b, c, d]) {
      const folder = await store.begin(MiB);
      for (const [name, file] of Object.entries(filesOf(folder)))
        writeFileSync(file, Buffer.alloc(name === 'ram' ? MiB : 0, 1));
      await store.commit(folder, { key, bridged: false, binding: '' });
      store.use(a);
    }
    expect(store.list().map(({ key }) => key)).toEqual([c, d, a]);
    await expect(store.begin(4 * MiB)).rejects.toThrow('no room for a snapshot of 4Mi');
    const manifest = (key) => join(store.use(key).dir, 'snapshot.json');
    rmSync(manifest(c));
    writeFileSync(manifest(d), readFileSync(manifest(d), 'utf8').replace('"format":1', '"format":99'));
    expect((await SnapshotStore.open(dir)).list().map(({ key }) => key)).toEqual([a]);
    expect(readdirSync(join(dir, 'snapshots'))).toHaveLength(1);
  });
});
