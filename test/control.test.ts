import { Resolver } from 'node:dns/promises';
import { status } from '@grpc/grpc-js';
import { describe, expect, it } from 'vitest';
import { Etcd } from '../src/raft-view/etcd.js';
import { createKey, publicKeyOf } from '../src/runtime/certificates.js';

import { addHost, connectHost, joinHost, withOneHost as setUp } from './support/scripted-host.js';

describe('placement', () => {
  it.each([
    [{ vcpu: 3 }, '1 vCPU'],
    [{ ram: '400Mi' }, '128Mi of RAM'],
    [{ scratch: '3Gi' }, '1Gi of scratch'],
    [{ publishedPorts: { from: 20000, to: 20002 } }, '1 port'],
  ])('never overfills a host with %j, and places the oldest when room appears', async (inventory, lacking) => {
    const { put, microvms, reaches } = await setUp(inventory);
    const created = await Promise.all(Array.from({ length: 8 }, (_, n) => put(`vm-${n}`, { ports: [80] })));
    const placed = created.filter(({ status }) => status.host);
    expect(new Set(placed.map(({ status }) => status.endpoints[80])).size).toBe(3);
    const waiting = created.filter(({ status }) => status.phase === 'Pending');
    expect(waiting.map(({ status }) => status.reason)).toEqual(
      Array(5).fill(`0 of 1 hosts fit: 1 with less than ${lacking} free`),
    );
    await put('a-later', { ports: [80] });
    for (const { name } of waiting.slice(1)) await microvms.delete(name);
    await microvms.delete(placed[0].name);
    await reaches(waiting[0].name, 'Running');
    await reaches('a-later', 'Pending');
  });

  it('refuses at once what no host could run even when empty', async () => {
    const { put, client, microvms } = await setUp();
    await client.flavors.put('huge', { spec: { vcpu: 1, ram: '1Ti' } });
    await client.flavors.put('gpu', { spec: { vcpu: 1, ram: '1Gi', gpu: 1, gpuType: 'nvidia-h200' } });
    await expect(put('a', { flavor: 'huge' })).rejects.toMatchObject({
      status: 422,
      message: expect.stringContaining('1 with less than 1Ti of RAM in all'),
    });
    await expect(put('b', { flavor: 'gpu' })).rejects.toMatchObject({
      code: 'unplaceable',
      message: expect.stringContaining('nvidia-h200'),
    });
    expect((await microvms.list()).items).toEqual([]);
    await put('c');
    await client.flavors.put('tiny', { spec: { vcpu: 1, ram: '1Ti' } });
    await expect(microvms.restart('c')).rejects.toMatchObject({ code: 'unplaceable' });
    expect((await microvms.get('c')).status.phase).not.toBe('Stopping');
  });

  it('keeps a claim until the host confirms that the process is gone', async () => {
    const { put, host, microvms, reaches, statusOf } = await setUp({ vcpu: 1 });
    await put('first');
    await reaches('first', 'Running');
    host.obedient = false;
    await microvms.delete('first');
    expect((await statusOf('first')).phase).toBe('Stopping');
    expect((await put('second')).status.phase).toBe('Pending');
    await expect(put('first')).rejects.toMatchObject({ status: 409 });
    await expect.poll(() => host.assignments[0].remove).toBe(true);
    host.obey();
    await reaches('second', 'Running');
    await expect(statusOf('first')).rejects.toMatchObject({ status: 404 });
  });
});

describe('a microVM', () => {
  it('frees its vCPU when stopped, and starts again on its own host and ports', async () => {
    const { scope, appliance, put, microvms, reaches } = await setUp({ vcpu: 1 });
    await put('web', { ports: [80] });
    const before = await reaches('web', 'Running');
    await microvms.stop('web');
    await reaches('web', 'Stopped');
    await put('squatter');
    await addHost(scope, appliance, 'host-b');
    expect((await microvms.start('web')).status).toMatchObject({
      phase: 'Pending',
      reason: expect.stringContaining('scratch disk is on host-a'),
    });
    await microvms.stop('squatter');
    const after = await reaches('web', 'Running');
    expect(after).toMatchObject({ host: 'host-a', endpoints: before.endpoints });
    expect(after.instance).not.toBe(before.instance);
  });

  it('restarts for a change to what it runs, and for nothing else', async () => {
    const { put, client, reaches } = await setUp();
    await client.flavors.put('other', { spec: { vcpu: 1, ram: '256Mi' } });
    const spec = { ports: [80, 443] };
    let { instance } = (await put('web', spec)).status;
    await client.flavors.put('tiny', { spec: { vcpu: 2, ram: '128Mi' } });
    await put('web', { ports: [443, 80], env: {} }, { team: 'ml' });
    expect((await reaches('web', 'Running')).instance).toBe(instance);
    for (const change of [{ command: ['true'] }, { env: { A: 'b' } }, { ports: [80] }, { flavor: 'other' }]) {
      expect((await put('web', Object.assign(spec, change))).status.phase).toBe('Stopping');
      const now = await reaches('web', 'Running');
      expect(now.instance).not.toBe(instance);
      instance = now.instance;
    }
  });

  it('is not touched by a report on an older instance, or from another host', async () => {
    const { scope, appliance, put, host, microvms, reaches } = await setUp();
    await put('web');
    const old = await reaches('web', 'Running');
    const [{ uid }] = host.assignments;
    await microvms.restart('web');
    const { instance } = await reaches('web', 'Running');
    const stranger = await addHost(scope, appliance, 'host-b');
    stranger.report([{ uid, instance, state: { phase: 'exited', exitCode: 7 } }]);
    host.report([{ uid, instance: old.instance, state: { phase: 'exited', exitCode: 8 } }]);
    await put('marker');
    await reaches('marker', 'Running');
    expect(await reaches('web', 'Running')).toMatchObject({ instance });
    expect(stranger.assignments).toEqual([]);
  });

  it('is Unknown while its host is silent, is not moved, and comes back as it was', async () => {
    const { scope, appliance, put, host, reaches, client, call } = await setUp({}, { hostTimeout: '2s' });
    await put('web');
    const before = await reaches('web', 'Running');
    await addHost(scope, appliance, 'host-b');
    host.stop();
    expect(await reaches('web', 'Unknown')).toMatchObject({ host: 'host-a', reason: 'host host-a does not answer' });
    expect((await client.hosts.get('host-a')).status.phase).toBe('Unknown');
    const resolver = new Resolver();
    resolver.setServers([`${appliance.address}:7053`]);
    expect(await resolver.resolve4('web.acme.vm.weft.internal')).toEqual([appliance.address]);
    expect((await call('GET', '/projects/acme/microvms/web/logs')).body.code).toBe('host_unreachable');
    connectHost(scope, appliance, host.credential);
    expect(await reaches('web', 'Running')).toEqual(before);
  });
});

describe('a host', () => {
  it('joins once with a token, for the name that it was made for', async () => {
    const { client, call } = await setUp();
    await client.hosts.put('new', { spec: { az: 'a' } });
    const { token } = await client.hosts.createJoinToken('new');
    const publicKey = publicKeyOf(createKey());
    const join = async (name, key) =>
      (await call('POST', `/hosts/${name}/join`, { token, body: { publicKey: key } })).status;
    expect(await join('host-a', publicKey)).toBe(401);
    expect(await join('new', 'not a key')).toBe(422);
    expect([await join('new', publicKey), await join('new', publicKey)]).toEqual([200, 200]);
    expect(await join('new', publicKeyOf(createKey()))).toBe(401);
    expect((await call('GET', '/flavors', { token })).status).toBe(401);
  });

  it('cannot join with an expired token', async () => {
    const { client, call } = await setUp();
    const { token, expiresAt } = await client.hosts.createJoinToken('host-a', { ttl: '1s' });
    await expect.poll(() => Date.now()).toBeGreaterThan(Date.parse(expiresAt));
    expect(
      (await call('POST', '/hosts/host-a/join', { token, body: { publicKey: publicKeyOf(createKey()) } })).status,
    ).toBe(401);
  });

  it('loses its session and its certificate when it is removed, even if the name is used again', async () => {
    const { scope, appliance, client, host } = await setUp();
    await client.hosts.delete('host-a');
    await expect.poll(() => host.error?.code).toBe(status.PERMISSION_DENIED);
    await joinHost(appliance, 'host-a');
    const again = connectHost(scope, appliance, host.credential);
    await expect.poll(() => again.error?.code).toBe(status.PERMISSION_DENIED);
  });

  it("cannot reach etcd with its certificate, and an agent's certificate is no host's", async () => {
    const { scope, appliance, host, address, ca, pki } = await setUp();
    const etcd = new Etcd({ address, port: 7479 }, 'weft-a.weft.internal', { ca, ...host.credential });
    scope.defer(() => etcd.close());
    await expect(etcd.status(2000)).rejects.toThrow();
    const impostor = connectHost(scope, appliance, pki.tls);
    await expect.poll(() => impostor.error?.code).toBe(status.UNAVAILABLE);
  });
});
