import { beforeAll, describe, expect, it } from 'vitest';
import { marginFor } from '../src/control/moves.js';
import { publicKeyOf } from '../src/runtime/certificates.js';
import { startAppliance } from './support/appliance.js';
import { eventually } from './support/eventually.js';
import { loseCluster, restoreFrom, takeBackup } from './support/lost-cluster.js';
import { suiteScope } from './support/scope.js';
import { addHost, connectHost } from './support/scripted-host.js';

const LEASE_MS = 3000;
const CARDS = ['0000:10:00.0', '0000:11:00.0'];
const INVENTORY = { a: { gpus: CARDS.map((address) => ({ type: 'nvidia-h200', address })) } };
const DATA = { volumes: [{ name: 'data', path: '/data' }] };

const named = ({ assignments }, name) => assignments.find(({ instance }) => instance?.launch.hostname === name);
const byUid = ({ assignments }) => Object.fromEntries(assignments.map((each) => [each.uid, each]));

// The tests follow one cluster, in order. Host b and host old do not report until after the restore.
describe('guests from before a cluster was lost', () => {
  const scope = suiteScope();
  const before = {};
  const now = {};
  let appliance;
  let client;
  let microvms;
  let backup;
  let restoredAt;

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
    for (const name of ['a', 'b', 'old']) {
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
    await client.hosts.cordon('b');
    await run('waited', 'b', {}, 'Pending');
    backup = await takeBackup(appliance);

    await client.hosts.uncordon('b');
    await microvms.restart('restarted');
    await microvms.restart('unwanted');
    await microvms.start('started');
    await Promise.all([remove('deleted'), remove('writer')]);
    await run('newcomer', 'a', { flavor: 'gpu', ports: [80], config: { key: 'value' }, ...DATA });
    for (const name of ['restarted', 'unwanted', 'started', 'waited']) await reaches(name, 'Running');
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
    const b = reconnect('b');
    await reaches('unwanted', 'Stopped');
    await expect.poll(async () => (await statusOf('waited')).reason).toMatch('host b has a stray guest of this name');
    expect(named(b, 'waited')).toEqual(named(before.b, 'waited'));
  });

  it('are left alone on a host that cannot hand them over, or that has obeyed a later cluster', async () => {
    const { uid, instance } = named(before.old, 'legacy');
    const reporting = (id) => ({
      held: undefined,
      report: { guests: [{ uid, instance: id, state: { phase: 'running' } }] },
    });
    for (const first of [reporting('f'.repeat(20)), { held: { revision: 2 ** 52, assignments: [] } }]) {
      const old = reconnect('old', first);
      await expect.poll(() => old.answers).toBeGreaterThan(1);
      expect([old.revision, await phaseOf('old')]).toEqual([0, 'Unknown']);
    }
    const old = reconnect('old', reporting(instance.id));
    await reaches('legacy', 'Running');
    await expect.poll(() => byUid(old)).toEqual(byUid(before.old));
  });
});
