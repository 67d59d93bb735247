import { Resolver } from 'node:dns/promises';
import { readFileSync } from 'node:fs';
import { Readable } from 'node:stream';
import { beforeAll, describe, expect, it } from 'vitest';
import { WeftClient } from '../src/client/index.js';
import { packageFile } from '../src/runtime/files.js';
import { identify } from '../src/runtime/processes.js';
import { fetchText, HELLO, launch, newUser, startDev, TINY } from './support/cli.js';
import { httpClient } from './support/http.js';
import { archiveOf, layer } from './support/oci.js';
import { condaPython, programs } from './support/programs.js';
import { suiteScope, testScope } from './support/scope.js';
import { connectHost, joinHost } from './support/scripted-host.js';

const DCS = ['a', 'b', 'c'];
const flavor = (vcpu = 1) => ({ spec: { vcpu, ram: '1Gi' } });

describe('weft dev --dcs 3', () => {
  const scope = suiteScope();
  const gateway = {};
  let user;
  let dev;

  beforeAll(async () => {
    user = newUser(scope);
    dev = await startDev(scope, user, { args: ['--dcs', '3'] });
    for (const dc of dev.ready.dcs) gateway[dc.name] = httpClient(scope, dc.gateway, dev.ca, dev.token);
  });

  const addressOf = (dc) => dev.ready.dcs.find(({ name }) => name === dc).address;
  async function listedBy(dc) {
    const resolver = new Resolver({ timeout: 1000, tries: 1 });
    resolver.setServers([`${addressOf(dc)}:7053`]);
    const bySrv = (await resolver.resolveSrv('_weft._tcp.weft.internal')).map(({ name }) => name[5]).sort();
    const api = await resolver.resolve4('api.weft.internal');
    return [bySrv, DCS.filter((each) => api.includes(addressOf(each)))];
  }
  const lists = (dc, expected) => expect.poll(() => listedBy(dc)).toEqual([expected, expected]);

  /** Waits until all three agree and are healthy. Gives the leader first. */
  async function settled() {
    let leader;
    const agree = async () => {
      const views = await Promise.all(DCS.map(async (dc) => (await gateway[dc]('GET', '/cluster')).body));
      leader = views[0].leader;
      return (
        leader !== null && views.every((view) => view.leader === leader && view.members.every(({ healthy }) => healthy))
      );
    };
    await expect.poll(agree).toBe(true);
    return [leader, ...DCS.filter((dc) => dc !== leader)];
  }

  function freeze(name, dc) {
    const pid = dev.pid(name, dc);
    const thaw = () => process.kill(pid, 'SIGCONT');
    process.kill(pid, 'SIGSTOP');
    testScope().defer(thaw);
    return thaw;
  }

  it('takes a write in any DC, and reads it back in every other', async () => {
    await settled();
    for (const [n, dc] of DCS.entries()) {
      const headers = { 'idempotency-key': dc };
      const written = await gateway[dc]('PUT', '/flavors/shared', { body: flavor(n + 1), headers });
      expect((await gateway[dc]('GET', '/flavors/shared')).body).toEqual(written.body);
      for (const other of DCS) {
        const after = { headers: { 'weft-min-revision': written.headers['weft-revision'] } };
        expect((await gateway[other]('GET', '/flavors/shared', after)).body).toEqual(written.body);
        expect((await gateway[other]('GET', '/flavors/shared?consistency=linearizable')).body).toEqual(written.body);
        expect(await gateway[other]('PUT', '/flavors/shared', { body: flavor(n + 1), headers })).toMatchObject({
          status: written.status,
          body: written.body,
        });
      }
    }
  });

  it('forwards only for agents', async () => {
    const outsider = httpClient(testScope(), `https://${addressOf('a')}:7445`, dev.ca);
    await expect(outsider('GET', '/healthz')).rejects.toThrow();
  });

  it("loses the leader's DC with no failed call and no gap in a watch, and takes it back", async () => {
    const [leader, ...rest] = await settled();
    const { revision } = await dev.client.projects.list();
    const watched = [];
    const watching = new AbortController();
    const watch = (async () => {
      for await (const { record } of dev.client.projects.watch({ after: revision, signal: watching.signal }))
        watched.push(record.name);
    })();
    const written = [];
    const write = async () =>
      written.push((await dev.client.projects.put(`p${written.length}`, { spec: {} }, { createOnly: true })).name);
    const kill = user.start(['dev', 'kill', leader]);
    while (kill.code === undefined) await write();
    await write();
    for (const dc of rest) await lists(dc, rest);
    expect((await user.weft('status')).stdout).toMatch(new RegExp(`^${leader} +\\S+ +unreachable`, 'm'));
    expect(rest).toContain((await user.json('status')).leader);

    expect((await user.weft('dev', 'revive', leader)).code).toBe(0);
    for (const dc of DCS) await lists(dc, DCS);
    await write();
    const { items } = (await gateway[leader]('GET', '/projects?consistency=linearizable&limit=10000')).body;
    expect(items.map(({ name }) => name)).toEqual(['default', ...written].sort());
    await expect.poll(() => watched).toEqual(written);
    watching.abort();
    await watch;
  });

  it("loses and doubles no increment of the Python example as each DC is killed, the leader's first", async () => {
    const python = await condaPython();
    const dcs = await settled();
    // It cannot reach this count, so it is still writing at the kill, and until it is interrupted.
    const args = [packageFile('examples/python/counter.py'), '1000000000', '--dir', dev.dir];
    const demo = launch(testScope(), [python, '-B', ...args]);
    const printed = () => demo.stdout.match(/^\d+$/gm)?.length ?? 0;
    const passes = async (count) => {
      await expect.poll(() => printed() > count || demo.code !== undefined).toBe(true);
      expect(demo.code, demo.stderr).toBeUndefined();
    };
    const stored = async () => {
      const { items } = await dev.client.secrets('default').list({ linearizable: true });
      return Number(items.find(({ name }) => name === 'counter').labels.count);
    };

    await passes(10);
    // All three, so that the watch loses its gateway whichever it chose.
    for (const dc of dcs) {
      expect((await user.weft('dev', 'kill', dc)).code).toBe(0);
      await passes((await stored()) + 10).finally(() => user.weft('dev', 'revive', dc));
      await settled();
    }
    demo.child.kill('SIGINT');
    expect(await demo.done).toMatchObject({ code: 0, stderr: '' });
    const values = Array.from({ length: await stored() }, (_, n) => n + 1);
    expect(demo.stdout).toBe(`${values.join('\n')}\n${values.length} increments, each seen once and in order\n`);
  });

  it('runs an image whose importing DC is lost, imports more meanwhile, and execs through any gateway', async () => {
    const [leader, second, third] = await settled();
    const program = { name: 'sleep', content: readFileSync((await programs()).busybox), mode: 0o755 };
    const raw = archiveOf(testScope(), { layers: [layer([program])], config: { Cmd: ['/sleep', '999'] } });
    expect((await gateway[leader]('PUT', '/projects/default/images/app/archive', { raw })).status).toBe(201);
    const nats = dev.pid('nats', leader);
    await user.weft('dev', 'kill', leader);
    expect(identify(nats)).toBeUndefined();
    await dev.client.images('default').import('later', () => Readable.from([raw]));
    await user.json('microvm', 'run', 'imported', '--image', 'app', '--flavor', 'tiny', '--az', second, '--wait');
    await user.weft('dev', 'revive', leader);
    await settled();
    for (const dc of [leader, second, third]) {
      const client = new WeftClient({ servers: [`https://${addressOf(dc)}:7443`], ca: dev.ca, token: dev.token });
      testScope().defer(() => client.close());
      const outputs = await Readable.from(
        client.microvms('default').exec('imported', { command: ['hostname'], builtin: true }),
      ).toArray();
      expect(outputs).toEqual([{ stdout: Buffer.from('imported\n') }, { exitCode: 0 }]);
    }
    await user.weft('microvm', 'rm', 'imported', '--wait');
  });

  it('passes no quota, overfills no host and gives no GPU twice, through all gateways and a leader kill', async () => {
    const own = testScope();
    const [leader] = await settled();
    const { client, ca } = dev;
    const gpus = Array.from({ length: 8 }, (_, n) => ({ type: 'card', address: `0000:1${n}:00.0` }));
    const at = { address: addressOf(leader), ca, dc: leader, config: { ports: { node: 7444 }, zone: 'weft.internal' } };
    // One runs out of cards and the other of vCPU. They report once, and stay Ready for hostTimeout.
    for (const [name, vcpu] of [
      ['cards', 64],
      ['cores', 5],
    ])
      connectHost(own, at, await joinHost({ client, call: gateway[leader] }, name), { gpus, vcpu });
    await client.apply([
      { kind: 'Flavor', name: 'card', spec: { vcpu: 1, ram: '1Gi', gpu: 1, gpuType: 'card' } },
      { kind: 'Project', name: 'race', spec: { quota: { gpus: { card: 20 } } } },
    ]);
    await expect.poll(async () => (await client.capacity('race')).flavors[0].onHosts).toBe(13);

    const accepted = [];
    let killed;
    const writer = async (dc, id) => {
      const order = [dc, ...DCS.filter((other) => other !== dc)];
      const through = new WeftClient({
        servers: order.map((each) => `https://${addressOf(each)}:7443`),
        ca,
        token: dev.token,
      });
      own.defer(() => through.close());
      for (let n = 0; n < 5; n++) {
        const refusal = (error) => void expect(error.code).toBe('quota_exceeded');
        const vm = await through
          .microvms('race')
          .put(`${dc}${id}-${n}`, { spec: { image: 'busybox', flavor: 'card' } }, { createOnly: true })
          .catch(refusal);
        if (vm && accepted.push(vm) === 4)
          killed = ['agent', 'etcd'].map((name) => process.kill(dev.pid(name, leader), 'SIGKILL'));
      }
    };
    await Promise.all(DCS.flatMap((dc) => [0, 1, 2].map((id) => writer(dc, id))));
    const { items } = await client.microvms('race').list({ linearizable: true });
    expect(killed).toBeDefined();
    expect(items.map(({ name }) => name)).toEqual(accepted.map(({ name }) => name).sort());
    expect(items).toHaveLength(20);
    const held = items.flatMap(({ status }) => status.gpus?.map((address) => `${status.host} ${address}`) ?? []);
    expect(new Set(held).size).toBe(held.length);
    expect(held.length).toBeGreaterThanOrEqual(4);
    expect(held.filter((card) => card.startsWith('cores')).length).toBeLessThanOrEqual(5);
    for (const { name } of items) await client.microvms('race').delete(name);
    for (const name of ['cards', 'cores']) await client.hosts.delete(name, { force: true });
  });

  it.each(['agent', 'etcd'])("goes on when the leader's %s freezes while the other lives", async (name) => {
    const [leader, follower] = await settled();
    const thaw = freeze(name, leader);
    await dev.client.flavors.put(`frozen-${name}`, flavor(), { createOnly: true });
    await lists(
      follower,
      DCS.filter((dc) => dc !== leader),
    );
    thaw();
    await settled();
    expect((await gateway[leader]('PUT', `/flavors/frozen-${name}`, { body: flavor(2) })).body.generation).toBe(2);
  });

  it('without a quorum serves reads marked stale, checks tokens, refuses writes, and lists every appliance', async () => {
    const [leader, ...rest] = await settled();
    const thaws = rest.flatMap((dc) => [freeze('agent', dc), freeze('etcd', dc)]);
    const call = gateway[leader];
    expect(await call('PUT', '/flavors/doubtful', { body: flavor() })).toMatchObject({
      status: 503,
      headers: { 'retry-after': '1' },
    });
    await expect.poll(async () => (await call('GET', '/flavors/tiny')).headers['weft-stale']).toMatch(/^\d+$/);
    const token = (await user.weft('dev', 'token', '--sub', 'newcomer')).stdout.trim();
    const statusOf = async (...request) => (await call(...request)).status;
    expect(await statusOf('GET', '/flavors', { token })).toBe(200);
    expect(await statusOf('GET', '/flavors', { token: `${token}x` })).toBe(401);
    expect(await statusOf('GET', '/flavors?consistency=linearizable')).toBe(503);
    expect(await statusOf('GET', '/readyz')).toBe(503);
    expect((await call('PUT', '/flavors/refused', { body: flavor() })).body.detail).toContain('nothing was changed');
    await lists(leader, DCS);
    for (const thaw of thaws) thaw();
    await settled();
    expect(await statusOf('GET', '/flavors/refused?consistency=linearizable')).toBe(404);
  });

  it('moves a move microVM off a dead host after its watchdog has killed it, leaves a stay one, and drains', async () => {
    await settled();
    const microvms = dev.client.microvms('default');
    await expect
      .poll(async () => (await dev.client.hosts.list()).items.map(({ status }) => status.phase))
      .toEqual(Array(3).fill('Ready'));
    const run = (name, ...flags) =>
      user.json('microvm', 'run', name, ...TINY, '--port', '80', '--wait', ...flags, '--', ...HELLO);
    const [{ status: before }, stayer] = await Promise.all([run('mover', '--on-host-loss', 'move'), run('stayer')]);
    const dc = before.az;
    expect(stayer.status.az).toBe(dc);
    const qemus = dev.qemus(dc);

    // A daemon that is back within the lease disturbs nothing.
    const daemon = dev.pid('node', dc);
    const { startedAt } = (await dev.client.hosts.get(before.host)).status;
    process.kill(daemon, 'SIGKILL');
    await expect.poll(async () => (await dev.client.hosts.get(before.host)).status.startedAt).not.toBe(startedAt);
    expect(dev.qemus(dc)).toEqual(qemus);

    await user.weft('dev', 'kill', dc, '--node');
    await expect.poll(async () => (await microvms.get('mover')).status.host).not.toBe(before.host);
    expect(identify(qemus.mover)).toBeUndefined();
    await expect.poll(async () => fetchText((await microvms.get('mover')).status.endpoints[80])).toBe('hello\n');
    expect((await microvms.get('stayer')).status.phase).toBe('Unknown');
    expect(await fetchText(stayer.status.endpoints[80])).toBe('hello\n');
    await user.weft('dev', 'revive', dc, '--node');
    await expect.poll(async () => (await microvms.get('stayer')).status.phase).toBe('Running');
    expect(dev.qemus(dc)).toEqual({ stayer: qemus.stayer });

    const blocked = await user.weft('host', 'drain', before.host, '--timeout', '1s');
    expect(blocked).toMatchObject({ code: 1, stderr: expect.stringContaining('default/stayer blocks') });
    expect((await user.weft('host', 'drain', before.host, '--timeout', '0s', '--force')).code).toBe(0);
    const second = (await microvms.get('mover')).status;
    expect((await user.weft('host', 'drain', second.host)).code).toBe(0);
    expect([dev.qemus(dc), dev.qemus(second.az)]).toEqual([{}, {}]);
    await expect.poll(async () => fetchText((await microvms.get('mover')).status.endpoints[80])).toBe('hello\n');
  });
});
