import { expect, it } from 'vitest';
import { createKey, publicKeyOf } from '../src/runtime/certificates.js';
import { sha256 } from '../src/runtime/secrets.js';
import { startAppliance } from './support/appliance.js';
import { testScope } from './support/scope.js';
import { connectHost } from './support/scripted-host.js';

const appliance = { dc: 'a', release: '1.0.0+0badcafe', vcpu: 2, ram: '1Gi', disk: '64Gi', running: true, ready: true };

it("lets an appliance's host join from its bundle, and lists the appliance beyond anyone's reach", async () => {
  const scope = testScope();
  const cluster = await startAppliance(scope, {
    host: { name: 'gpu-a1', rack: 'r7', tokenHash: sha256('bundled') },
    hostTimeout: '2s',
  });
  const { client, call } = cluster;
  const join = (name, token, key) =>
    call('POST', `/hosts/${name}/join`, { token, body: { publicKey: publicKeyOf(key) } });
  const key = createKey();
  expect((await join('gpu-a1', 'guessed', key)).status).toBe(401);
  expect((await join('another', 'bundled', key)).status).toBe(401);
  const cert = (await join('gpu-a1', 'bundled', key)).body.certificate;
  const host = connectHost(scope, cluster, { key, cert }, { appliance });

  const system = client.microvms('weft-system');
  const listed = () =>
    system.list().then(({ items }) => items.map(({ name, status }) => [name, status.phase, status.host]), String);
  await expect.poll(listed).toEqual([['appliance-a', 'Running', 'gpu-a1']]);
  expect((await client.hosts.get('gpu-a1')).spec).toMatchObject({ az: 'a', rack: 'r7' });
  const attempts = [
    () => system.delete('appliance-a'),
    () => system.stop('appliance-a'),
    () => system.restart('appliance-a'),
    () => system.put('appliance-a', { spec: { image: 'busybox', flavor: 'tiny' } }),
    () => client.projects.delete('weft-system'),
    () => client.hosts.delete('gpu-a1'),
  ];
  for (const attempt of attempts) await expect(attempt()).rejects.toMatchObject({ status: 409 });
  await client.hosts.drain('gpu-a1');
  expect(await client.hosts.drainStatus('gpu-a1')).toMatchObject({ moving: [], blocking: [] });
  expect((await join('gpu-a1', 'bundled', createKey())).body.detail).toContain('another machine');
  expect(host.assignments).toEqual([]);

  host.stop();
  await expect.poll(listed).toEqual([['appliance-a', 'Unknown', 'gpu-a1']]);
  expect((await join('gpu-a1', 'bundled', createKey())).status).toBe(200);
  await client.hosts.delete('gpu-a1', { force: true });
  await expect.poll(listed).toEqual([]);
});
