// Holds, power budgets and engine builds in a real appliance. What needs real hosts is in lab/fleet.test.ts.

import { expect, it } from 'vitest';
import { layer, writeLayout } from './support/oci.js';
import { startRegistry } from './support/registry.js';
import { tempDir } from './support/scope.js';
import { addHost, withOneHost } from './support/scripted-host.js';

it('places nothing new under a hold, lets what is there restart, and places what waits when it ends', async () => {
  const { client, call, put, microvms, reaches, statusOf } = await withOneHost();
  await put('old');
  await reaches('old', 'Running');
  const spec = { az: 'a', reason: 'a secret' };
  await client.holds.put('work', { spec });
  expect((await put('new')).status).toMatchObject({ phase: 'Pending', reason: '0 of 1 hosts fit: 1 under hold work' });
  expect((await call('GET', '/occupancy')).body.items).toMatchObject([{ hold: 'work' }]);
  await microvms.stop('old');
  await reaches('old', 'Stopped');
  await microvms.start('old');
  await reaches('old', 'Running');
  expect((await statusOf('new')).phase).toBe('Pending');

  await client.holds.put('work', { spec: { ...spec, until: new Date(Date.now() + 700).toISOString() } });
  await reaches('new', 'Running');
  expect((await client.holds.get('work')).status.phase).toBe('Ended');

  for (const [area, field] of [
    [{ host: 'hots-a' }, 'spec.host'],
    [{ az: 'z' }, 'spec.az'],
    [{ az: 'a', rack: 'r9' }, 'spec.rack'],
    [{}, 'spec'],
  ])
    await expect(client.holds.put('typo', { spec: { ...area, reason: 'x' } })).rejects.toMatchObject({
      status: 422,
      errors: [{ field }],
    });
});

it('shares a power budget between hosts and racing writes, and frees it when a guest is gone', async () => {
  const { scope, appliance, client, put, microvms } = await withOneHost({ vcpu: 2 });
  await addHost(scope, appliance, 'host-b', { vcpu: 2 });
  await client.flavors.put('hot', { spec: { vcpu: 1, ram: '128Mi', watts: 300 } });
  await client.powerBudgets.put('hall', { spec: { az: 'a', watts: 1000 } });
  expect((await client.capacity('acme')).flavors).toMatchObject([
    { name: 'hot', fits: 3 },
    { name: 'tiny', fits: 4 },
  ]);
  const written = await Promise.all(['a', 'b', 'c', 'd', 'e'].map((name) => put(name, { flavor: 'hot' })));
  const [placed, waiting] = [true, false].map((has) => written.filter(({ status }) => Boolean(status.host) === has));
  expect(placed).toHaveLength(3);
  expect(waiting[0].status.reason).toContain('with less than 300 W left in power budget hall');
  const used = async () => (await client.powerBudgets.get('hall')).status.usedWatts;
  expect(await used()).toBe(900);

  const phases = async () => (await microvms.list()).items.map(({ status }) => status.phase).sort();
  await microvms.stop(placed[0].name);
  await expect.poll(phases).toEqual(['Pending', 'Running', 'Running', 'Running', 'Stopped']);
  await client.powerBudgets.put('hall', { spec: { az: 'a', watts: 1200 } });
  await expect.poll(phases).toEqual(['Running', 'Running', 'Running', 'Running', 'Stopped']);
  expect(await used()).toBe(1200);
});

it("gives a model its host's build of the engine, and keeps it off hosts that have none", async () => {
  const { scope, appliance, client, host } = await withOneHost({ vcpu: 1 });
  const others = [
    await addHost(scope, appliance, 'host-b', { vcpu: 1 }),
    await addHost(scope, appliance, 'host-c', { vcpu: 1 }),
  ];
  const spec = { profiles: [{ engine: 'openai', image: 'host-build', flavor: 'tiny' }], scale: { min: 3 } };
  const deploy = () => client.models('acme').put('chat', { spec });
  await expect(deploy()).rejects.toThrow('3 with no build of openai');
  await expect(client.microvms('acme').put('vm', { spec: { image: 'host-build', flavor: 'tiny' } })).rejects.toThrow(
    'no image',
  );

  const registry = await startRegistry(scope);
  await client.registries.put('own', { spec: { host: registry.host, plainHttp: true } });
  const digests = [];
  for (const [name, tag] of [
    ['host-b', 'cuda12'],
    ['host-c', 'cuda13'],
  ]) {
    digests.push(
      await registry.push(writeLayout(tempDir(scope), { layers: [layer([{ name: tag }])] }), `engine:${tag}`),
    );
    await client.hosts.put(name, { spec: { az: 'a', engineBuilds: { openai: `${registry.host}/engine:${tag}` } } });
  }
  const absent = client.hosts.put('host-a', {
    spec: { az: 'a', engineBuilds: { vllm: `${registry.host}/engine:none` } },
  });
  await expect(absent).rejects.toMatchObject({ errors: [{ field: 'spec.engineBuilds.vllm' }] });
  await deploy();
  const running = () => others.map(({ assignments }) => assignments[0]?.instance.launch.source.digest);
  await expect.poll(running).toEqual(digests);
  expect(host.assignments).toEqual([]);
});
