import { describe, expect, it } from 'vitest';
import { planRecords } from '../src/placement/plan.js';
import { manifestSchema } from '../src/resources/manifest.js';
import { addHost, withOneHost } from './support/scripted-host.js';

const WRITE = { volumes: [{ name: 'data', path: '/data' }] };
const READ = { volumes: [{ name: 'data', path: '/data', readOnly: true }] };

async function withVolume(inventory?) {
  const cluster = await withOneHost(inventory);
  const volumes = cluster.client.volumes('acme');
  await volumes.put('data', { spec: { size: '4Gi' } });
  return { ...cluster, volumes };
}

describe('a volume', () => {
  it('is placed with its first microVM, and pins those after it', async () => {
    const { scope, appliance, client, volumes, put, microvms } = await withVolume();
    expect((await volumes.get('data')).status.phase).toBe('Unplaced');
    await expect(put('early', READ)).rejects.toThrow('no microVM has written to it yet');
    await put('first', WRITE);
    expect((await volumes.get('data')).status).toMatchObject({ phase: 'Placed', host: 'host-a' });
    await microvms.delete('first');
    await addHost(scope, appliance, 'host-b');
    await client.hosts.cordon('host-a');
    await put('second', WRITE);
    await expect.poll(async () => (await microvms.get('second')).status.reason).toMatch(/1 without its volume/);
    await client.hosts.uncordon('host-a');
    await expect.poll(async () => (await microvms.get('second')).status.host).toBe('host-a');
  });

  it('has one writer or many readers, and passes on only once the process is gone', async () => {
    const { client, host, put, microvms, reaches } = await withVolume();
    const twins = ['one', 'two'].map((name) => ({
      kind: 'MicroVM',
      project: 'acme',
      name,
      spec: { image: 'busybox', flavor: 'tiny', ...WRITE },
    }));
    await expect(client.apply(twins, { together: true })).rejects.toThrow('in use by microvm one');
    const results = await Promise.allSettled(['a', 'b', 'c'].map((name) => put(name, WRITE)));
    const [winner, ...others] = results.flatMap(({ value }) => value?.name ?? []);
    expect(others).toEqual([]);
    await expect(put('reader', READ)).rejects.toMatchObject({ code: 'in_use' });

    await reaches(winner, 'Running');
    host.obedient = false;
    await microvms.stop(winner);
    expect((await put('reader', READ)).status).toMatchObject({
      phase: 'Pending',
      reason: `it waits for microvm ${winner} to let go of a volume`,
    });
    await expect.poll(() => host.assignments[0].instance.stop).toBe(true);
    host.obey();
    await reaches('reader', 'Running');
    expect((await put('reader-2', READ)).status.phase).toBe('Starting');
    await expect(microvms.start(winner)).rejects.toThrow('in use by microvm reader');
  });

  it("counts against the quota and its host's disk, until the host has removed it", async () => {
    const { client, host, volumes, put, microvms, reaches } = await withVolume({ scratch: '8Gi' });
    await client.projects.put('acme', { spec: { quota: { storage: '10Gi', volumes: 2 } } });
    await expect(volumes.put('big', { spec: { size: '7Gi' } })).rejects.toThrow(
      'for storage is 10Gi: it uses 4Gi, and would use 11Gi',
    );
    await put('first', WRITE);
    await expect(volumes.put('data', { spec: { size: '3Gi' } })).rejects.toThrow('cannot shrink');
    await expect(volumes.put('data', { spec: { size: '8Gi' } })).rejects.toThrow('its host host-a has 3Gi free');
    await volumes.put('data', { spec: { size: '7Gi' } });
    expect((await client.projects.get('acme')).status.used).toMatchObject({ volumes: 1, storage: '7Gi' });
    await expect(volumes.delete('data')).rejects.toThrow('in use by microvm acme/first');
    await microvms.delete('first');
    await expect.poll(async () => (await microvms.list()).items).toEqual([]);

    await client.flavors.put('roomy', { spec: { vcpu: 1, ram: '128Mi', scratch: '2Gi' } });
    host.obedient = false;
    await volumes.delete('data');
    expect((await put('next', { flavor: 'roomy' })).status.phase).toBe('Pending');
    await expect.poll(() => host.assignments).toMatchObject([{ remove: true }]);
    host.obey();
    await reaches('next', 'Running');
  });

  it('is refused with move, and is lost, not made anew, when its host is removed', async () => {
    const { scope, appliance, client, volumes, put, microvms } = await withVolume();
    await expect(put('mover', { ...WRITE, onHostLoss: 'move' })).rejects.toThrow('cannot have onHostLoss "move"');
    await put('first', WRITE);
    await microvms.delete('first');
    await expect.poll(async () => (await microvms.list()).items).toEqual([]);
    await expect(client.hosts.delete('host-a')).rejects.toThrow('in use by volume acme/data');
    await client.hosts.delete('host-a', { force: true });
    await expect.poll(async () => (await volumes.get('data')).status.phase).toBe('Lost');
    await addHost(scope, appliance, 'host-b');
    await expect(put('second', WRITE)).rejects.toThrow('was lost with host host-a');
    await volumes.delete('data');
  });

  it('pins a plan from files too', () => {
    const host = (name) => ({ kind: 'Host', name, spec: { az: 'a' }, status: { vcpu: 4, ram: '4Gi' } });
    const records = [
      host('one'),
      host('two'),
      { kind: 'Flavor', name: 'tiny', spec: { vcpu: 1, ram: '1Gi' } },
      { kind: 'Volume', project: 'acme', name: 'data', spec: { size: '1Gi' }, status: { host: 'two' } },
      { kind: 'MicroVM', project: 'acme', name: 'db', spec: { image: 'busybox', flavor: 'tiny', ...WRITE } },
    ];
    expect(planRecords(records.map((record) => manifestSchema.parse(record))).placed).toMatchObject([{ host: 'two' }]);
  });
});
