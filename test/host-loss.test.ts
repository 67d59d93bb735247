import { describe, expect, it } from 'vitest';
import { marginFor } from '../src/control/moves.js';
import { createKey, publicKeyOf } from '../src/runtime/certificates.js';
import { addHost, connectHost, withOneHost } from './support/scripted-host.js';

const LEASE_MS = 3000;
const MOVE = { onHostLoss: 'move' };

/** `mover` and `stayer` run on host-a, and host-b is empty. */
async function setUp(spare = {}) {
  const cluster = await withOneHost({ vcpu: 2 }, { moveLease: '3s', hostTimeout: '2s' });
  await cluster.put('mover', MOVE);
  await cluster.put('stayer');
  const { instance } = await cluster.reaches('mover', 'Running');
  await expect.poll(() => cluster.host.granted[instance]).toBeGreaterThan(0);
  const other = await addHost(cluster.scope, cluster.appliance, 'host-b', spare);
  /** Waits until host-b is told to run it, and gives the time since the last heartbeat that host-a had a grant for. */
  const timeToReplacement = async () => {
    await expect.poll(() => other.assignments.length, { interval: 5 }).toBe(1);
    return performance.now() - cluster.host.granted[instance];
  };
  return { ...cluster, other, instance, timeToReplacement };
}

describe('when a host goes silent', () => {
  it('a move microVM is replaced only after its lease and the margin, and the host is charged until it has cleared up', async () => {
    const { scope, appliance, client, host, reaches, put, instance, timeToReplacement } = await setUp();
    host.stop();
    expect(await timeToReplacement()).toBeGreaterThan(LEASE_MS + marginFor(LEASE_MS));
    expect(await reaches('mover', 'Running')).toMatchObject({ host: 'host-b' });
    expect(await reaches('stayer', 'Unknown')).toMatchObject({ host: 'host-a' });

    await client.hosts.cordon('host-b');
    const back = Object.assign(connectHost(scope, appliance, host.credential, { vcpu: 2 }), { obedient: false });
    await expect.poll(async () => (await client.hosts.get('host-a')).status.phase).toBe('Ready');
    expect(back.assignments.filter(({ remove }) => remove)).toHaveLength(1);
    expect((await put('newcomer')).status.phase).toBe('Pending');
    back.obey();
    expect(await reaches('newcomer', 'Running')).toMatchObject({ host: 'host-a' });
    expect(back.granted[instance]).toBeUndefined();
  });

  it('a new leader starts the lease afresh', async () => {
    const { scope, appliance, host, other, statusOf, stop, start } = await setUp();
    host.stop();
    await stop();
    const restartedAt = performance.now();
    await start();
    connectHost(scope, appliance, other.credential);
    await expect.poll(async () => (await statusOf('mover')).host).toBe('host-b');
    expect(performance.now() - restartedAt).toBeGreaterThan(LEASE_MS + marginFor(LEASE_MS));
  });

  it('one with nowhere to go keeps its disk, says why, and starts there again when the host is back', async () => {
    const { scope, appliance, host, statusOf, reaches, instance } = await setUp({ ram: '1Mi' });
    const { uid } = host.assignments.find((each) => each.instance.id === instance);
    host.stop();
    await expect.poll(async () => (await statusOf('mover')).reason).toMatch(/cannot move.*less than 128Mi of RAM/);
    const back = Object.assign(connectHost(scope, appliance, host.credential), { obedient: false });
    back.report([{ uid, instance, state: { phase: 'stopped' } }]);
    expect(await reaches('mover', 'Starting')).toMatchObject({ host: 'host-a' });
    await expect.poll(() => back.assignments.find((each) => each.uid === uid)?.instance.id).not.toBe(instance);
  });

  it('a move microVM can be deleted without it', async () => {
    const { host, microvms } = await setUp();
    host.stop();
    await microvms.delete('mover');
    await expect.poll(async () => (await microvms.list()).items.map(({ name }) => name)).toEqual(['stayer']);
  });

  it('another machine cannot take its name and its microVMs', async () => {
    const { host, client, call, reaches } = await setUp();
    host.stop();
    await reaches('stayer', 'Unknown');
    const { token } = await client.hosts.createJoinToken('host-a');
    expect(
      (await call('POST', '/hosts/host-a/join', { token, body: { publicKey: publicKeyOf(createKey()) } })).status,
    ).toBe(409);
  });
});

describe('a drain', () => {
  it('moves what may move after a confirmed exit, lists what blocks it, and ends with uncordon', async () => {
    const { client, reaches, put, microvms } = await setUp();
    expect(await client.hosts.drain('host-a')).toMatchObject({ spec: { cordoned: true }, status: { draining: true } });
    await expect
      .poll(() => client.hosts.drainStatus('host-a'))
      .toEqual({
        draining: true,
        moving: [],
        blocking: [{ microvm: 'acme/stayer', reason: expect.stringContaining('"stay"'), stopping: false }],
      });
    expect(await reaches('mover', 'Running')).toMatchObject({ host: 'host-b' });
    expect((await put('newcomer')).status.host).toBe('host-b');
    await microvms.stop('stayer');
    await expect.poll(async () => (await client.hosts.drainStatus('host-a')).blocking).toEqual([]);
    expect((await client.hosts.uncordon('host-a')).status.draining).toBeUndefined();
  });

  it('stops granting at once, and waits out the lease of a host that keeps talking but does not confirm', async () => {
    const { client, host, timeToReplacement } = await setUp();
    host.obedient = false;
    await client.hosts.drain('host-a');
    expect(await timeToReplacement()).toBeGreaterThan(LEASE_MS + marginFor(LEASE_MS));
  });

  it('does not stop a microVM that has nowhere to go', async () => {
    const { client, statusOf, instance } = await setUp({ ram: '1Mi' });
    await client.hosts.drain('host-a');
    expect((await client.hosts.drainStatus('host-a')).blocking[0]).toMatchObject({
      microvm: 'acme/mover',
      reason: expect.stringContaining('nowhere to go'),
    });
    expect(await statusOf('mover')).toMatchObject({ phase: 'Running', instance });
  });
});

describe('removing a host by force', () => {
  it('waits out the leases, fails what must stay, and only then frees the name', async () => {
    const { client, reaches, timeToReplacement, other } = await setUp();
    await expect(client.hosts.delete('host-a')).rejects.toMatchObject({ code: 'in_use' });
    await client.hosts.delete('host-a', { force: true });
    const recreate = () => client.hosts.put('host-a', { spec: { az: 'a' } }).catch((error) => error);
    expect(await recreate()).toMatchObject({ code: 'conflict' });
    expect(await timeToReplacement()).toBeGreaterThan(LEASE_MS + marginFor(LEASE_MS));
    expect(await reaches('stayer', 'Failed')).toMatchObject({ reason: expect.stringContaining('was removed') });
    await expect.poll(recreate).toMatchObject({ kind: 'Host' });
    expect(other.assignments).toHaveLength(1);
  });
});
