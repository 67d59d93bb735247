import { beforeAll, describe, expect, it } from 'vitest';
import { marginFor } from '../src/control/moves.js';
import { archiveMethod, suppliesMethod } from '../src/rpc/contract.js';
import { dialRpc } from '../src/rpc/transport.js';
import { publicKeyOf } from '../src/runtime/certificates.js';
import { startAppliance } from './support/appliance.js';
import { eventually } from './support/eventually.js';
import { loseCluster, restoreFrom, takeBackup } from './support/lost-cluster.js';
import { suiteScope, testScope } from './support/scope.js';
import { addHost, connectHost, joinHost } from './support/scripted-host.js';

const LEASE_MS = 3000;
const CARDS = ['0000:10:00.0', '0000:11:00.0'];
const INVENTORY = { a: { gpus: CARDS.map((address) => ({ type: 'nvidia-h200', address })) } };
const FOREIGN = { digest: `sha256:${'0'.repeat(64)}`, blob: { project: 'other', id: 'e'.repeat(20), bytes: 1 } };
const DATA = { volumes: [{ name: 'data', path: '/data' }] };

const named = ({ assignments }, name) => assignments.find(({ instance }) => instance?.launch.hostname === name);
const byUid = ({ assignments }) => Object.fromEntries(assignments.map((each) => [each.uid, each]));

// The tests follow one cluster, in order. Host b and host old do not report until after the restore, and host c never does.
describe('guests from before a cluster was lost', () => {
  const scope = suiteScope();
  const before = {};
  const now = {};
  let appliance;
  let client;
  let microvms;
  let backup;
  let restoredAt;
  let job;
  let parked;

  const statusOf = async (name) => (await microvms.get(name)).status;
  const reaches = (name, phase) => eventually(async () => (await statusOf(name)).phase, phase);
  const phaseOf = async (name) => (await client.hosts.get(name)).status.phase;
  const strays = async (host) => (await client.hosts.strays(host)).sort((a, b) => a.name.localeCompare(b.name));

  async function run(name, host, spec = {}, phase = 'Running') {
    await microvms.put(name, { spec: { image: 'busybox', flavor: 'tiny', hostSelector: { host }, ...spec } });
    await reaches(name, phase);
  }

  async function remove(name) {
    await microvms.delete(name);
    await eventually(() => microvms.get(name).catch(({ code }) => code), 'not_found');
  }

  function reconnect(name, first?) {
    const { revision, assignments } = now[name] ?? before[name];
    now[name]?.stop();
    const held = { revision, assignments };
    now[name] = connectHost(scope, appliance, before[name].credential, INVENTORY[name], first ?? { held });
    return now[name];
  }

  beforeAll(async () => {
    appliance = await startAppliance(scope, { moveLease: '3s', hostTimeout: '5m' });
    ({ client } = appliance);
    microvms = client.microvms('acme');
    for (const name of ['a', 'b', 'c', 'old']) {
      before[name] = await addHost(scope, appliance, name, INVENTORY[name]);
      await client.hosts.put(name, { labels: { host: name }, spec: { az: 'a' } });
    }
    await client.flavors.put('gpu', { spec: { vcpu: 1, ram: '1Gi', gpu: 1, gpuType: 'nvidia-h200' } });
    await client.volumes('acme').put('data', { spec: { size: '1Gi' } });
    await run('restarted', 'a', { flavor: 'gpu', ports: [80] });
    await run('deleted', 'a', { flavor: 'gpu' });
    await run('writer', 'a', DATA);
    await run('mover', 'a', { onHostLoss: 'move' });
    await run('started', 'a');
    await microvms.stop('started');
    await reaches('started', 'Stopped');
    await run('unwanted', 'b');
    await run('legacy', 'old');
    await client.secrets('acme').put('db', { spec: { data: { own: 'OWN', other: 'OTHER' } } });
    for (const name of ['known', 'honest', 'greedy'])
      await run(name, 'b', { secrets: [{ name: 'db', key: 'own', env: 'X' }] });
    await run('job', 'b', { restart: 'on-failure' });
    await run('twin', 'c', { onHostLoss: 'move' });
    await client.hosts.cordon('b');
    await run('waited', 'b', {}, 'Pending');
    backup = await takeBackup(appliance);

    await client.hosts.uncordon('b');
    await microvms.restart('restarted');
    await microvms.restart('unwanted');
    await microvms.start('started');
    for (const name of ['honest', 'greedy']) await microvms.restart(name);
    await remove('twin');
    await run('twin', 'b');
    await client.volumes('acme').put('late', { spec: { size: '1Gi' } });
    await run('parked', 'b', { volumes: [{ name: 'late', path: '/data' }] });
    await Promise.all([remove('deleted'), remove('writer')]);
    await run('newcomer', 'a', { flavor: 'gpu', ports: [80], config: { key: 'value' }, ...DATA });
    for (const name of ['restarted', 'unwanted', 'started', 'waited', 'honest', 'greedy'])
      await reaches(name, 'Running');
    [job, parked] = ['job', 'parked'].map((name) => ({ ...named(before.b, name) }));
    for (const host of Object.values(before)) host.stop();
    await loseCluster(appliance);
  });

  it('run on in the empty cluster, with no lease', async () => {
    const { call } = appliance;
    await client.hosts.put('a', { spec: { az: 'a' } });
    const { token } = await client.hosts.createJoinToken('a');
    await call('POST', '/hosts/a/join', { token, body: { publicKey: publicKeyOf(before.a.credential.key) } });
    const a = reconnect('a');
    await expect.poll(() => phaseOf('a')).toBe('Ready');
    await expect.poll(() => byUid(a)).toEqual(byUid(before.a));
    expect((await strays('a')).map(({ name }) => name)).toEqual(['mover', 'newcomer', 'restarted', 'started']);
    expect(a.granted).toEqual({});
  });

  it('are adopted as they run now, once their host has reported', async () => {
    restoredAt = performance.now();
    await restoreFrom(appliance, backup);
    const { status } = await microvms.put('early', {
      spec: { image: 'busybox', flavor: 'tiny', hostSelector: { host: 'b' } },
    });
    // On a slow machine, the wait for hosts may be over already.
    if (performance.now() - restoredAt < LEASE_MS) expect(status.reason).toMatch('not every host has reported');
    await expect.poll(() => now.a.error?.details).toContain('a restore is under way');
    expect([await phaseOf('a'), (await statusOf('restarted')).phase]).toEqual(['Unknown', 'Unknown']);
    const a = reconnect('a');
    await expect.poll(() => byUid(a)).toEqual(byUid(before.a));
    for (const name of ['restarted', 'started']) {
      await reaches(name, 'Running');
      expect((await statusOf(name)).instance).toBe(named(before.a, name).instance.id);
    }
  });

  it('get a lease only when any from the old cluster has run out', async () => {
    const { id } = named(before.a, 'mover').instance;
    await expect.poll(() => now.a.granted[id], { interval: 5 }).toBeDefined();
    expect(performance.now() - restoredAt).toBeGreaterThan(LEASE_MS + marginFor(LEASE_MS));
  });

  it('keep their GPUs and volumes, and their host, if the backup does not know them', async () => {
    const { uid, instance } = named(before.a, 'newcomer');
    expect(await strays('a')).toMatchObject([
      { id: uid, project: 'acme', name: 'newcomer', running: true, ram: '1Gi', gpus: instance.launch.gpus },
    ]);
    await expect.poll(async () => (await statusOf('deleted')).reason).toMatch(/nvidia-h200/);
    await expect.poll(async () => (await statusOf('writer')).reason).toMatch('a stray guest has volume data');
    await expect(client.volumes('acme').delete('data')).rejects.toThrow(`stray ${uid}`);
    await expect(client.hosts.delete('a')).rejects.toThrow(`stray ${uid}`);
    expect((await client.hosts.drainStatus('a')).blocking).toContainEqual(expect.objectContaining({ stray: uid }));
  });

  it('give up what they hold once they are discarded and gone', async () => {
    const { uid, instance } = named(before.a, 'newcomer');
    now.a.obedient = false;
    await expect(client.hosts.discardStray('b', uid)).rejects.toThrow('host b has no stray');
    await client.hosts.discardStray('a', uid);
    await expect.poll(() => byUid(now.a)[uid].remove).toBe(true);
    expect((await statusOf('deleted')).phase).toBe('Pending');
    now.a.obey();
    await reaches('deleted', 'Running');
    await reaches('writer', 'Running');
    expect((await statusOf('deleted')).gpus).toEqual(instance.launch.gpus);
  });

  it('obey a stop that came before their host reported, and are not started twice', async () => {
    await microvms.stop('unwanted');
    await client.hosts.uncordon('b');
    for (const name of ['known', 'greedy']) named(before.b, name).instance.launch.secrets[0].key = 'other';
    for (const name of ['known', 'honest']) named(before.b, name).instance.launch.source = FOREIGN;
    for (const each of [job, parked])
      Object.assign(byUid(before.b)[each.uid], { instance: undefined, lastInstance: each.instance });
    const b = reconnect('b');
    await reaches('unwanted', 'Stopped');
    await expect.poll(async () => (await statusOf('waited')).reason).toMatch('host b has a stray guest of this name');
    expect(named(b, 'waited')).toEqual(named(before.b, 'waited'));
  });

  it('do not move while a stray has their name', async () => {
    await expect
      .poll(async () => (await client.hosts.drainStatus('c')).blocking[0]?.reason)
      .toMatch('host b has a stray guest of this name');
  });

  it('do not run again if they have succeeded, and show their volumes if they are stopped strays', async () => {
    await expect.poll(() => byUid(now.b)[job.uid].instance?.id).toBe(job.instance.id);
    now.b.obedient = false;
    now.b.report([{ uid: job.uid, instance: job.instance.id, state: { phase: 'exited', exitCode: 0 } }]);
    await reaches('job', 'Succeeded');
    const volumes = [parked.instance.launch.volumes[0].uid];
    expect(await strays('b')).toContainEqual(expect.objectContaining({ name: 'parked', running: false, volumes }));
  });

  it('entitle their host only to what their records name', async () => {
    const { address, config, ca } = appliance;
    const rpc = dialRpc(
      { address, port: config.ports.node },
      { ca, ...before.b.credential },
      { name: `weft-a.${config.zone}` },
    );
    scope.defer(() => rpc.close());
    const ask = ({ path, requestSerialize, responseDeserialize }, name, more?) =>
      rpc
        .makeServerStreamRequest(path, requestSerialize, responseDeserialize, {
          instance: named(before.b, name).instance.id,
          ...more,
        })
        .toArray();
    for (const name of ['known', 'honest']) {
      expect(await ask(suppliesMethod, name)).toMatchObject([{ secrets: ['OWN'] }]);
      await expect(ask(archiveMethod, name, { blob: FOREIGN.blob.id })).rejects.toThrow('no such image');
    }
    await expect(ask(suppliesMethod, 'greedy')).rejects.toThrow('its restored record does not name');
  });

  it('are left alone on a host that does not say what it has, or that has obeyed a later cluster', async () => {
    for (const held of [undefined, { revision: 2 ** 52, assignments: [] }]) {
      const old = reconnect('old', { held });
      await expect.poll(() => old.answers).toBeGreaterThan(1);
      expect([old.revision, await phaseOf('old')]).toEqual([0, 'Unknown']);
    }
    const old = reconnect('old', { held: { revision: before.old.revision, assignments: before.old.assignments } });
    await reaches('legacy', 'Running');
    await expect.poll(() => byUid(old)).toEqual(byUid(before.old));
  });
});

it('a host that the cluster has given work is not believed about it without a restore', async () => {
  const scope = testScope();
  const appliance = await startAppliance(scope, { hostTimeout: '5m' });
  const { client } = appliance;
  const credential = await joinHost(appliance, 'a');
  const first = Object.assign(connectHost(scope, appliance, credential), { obedient: false });
  await expect.poll(async () => (await client.hosts.get('a')).status.phase).toBe('Ready');
  await client.microvms('acme').put('web', { spec: { image: 'busybox', flavor: 'tiny' } });
  await expect.poll(() => first.assignments).toHaveLength(1);
  first.stop();
  const assignments = first.assignments.map((each) => ({
    ...each,
    instance: { ...each.instance, id: 'f'.repeat(20) },
  }));
  const second = connectHost(scope, appliance, credential, {}, { held: { revision: 0, assignments } });
  await expect.poll(() => second.assignments).toEqual(first.assignments);
});
