import { describe, expect, it } from 'vitest';
import { addHost, withOneHost } from './support/scripted-host.js';

const H200 = 'nvidia-h200';
const gpus = (count) => Array.from({ length: count }, (_, n) => ({ type: H200, address: `0000:1${n}:00.0` }));
const flavor = (name, spec) => ({ kind: 'Flavor', name, spec: { vcpu: 1, ram: '1Gi', ...spec } });
const gpuFlavor = (gpu) => flavor(`gpu-${gpu}`, { gpu, gpuType: H200 });
const vm = (name, spec?) => ({
  kind: 'MicroVM',
  project: 'acme',
  name,
  spec: { image: 'busybox', flavor: 'tiny', ...spec },
});
const rule = (spec) => ({ kind: 'Rule', project: 'acme', name: 'r', spec });

describe('a GPU', () => {
  it('stays claimed through a change of spec until the process is gone, and is not offered while out of service', async () => {
    const { client, put, host, reaches } = await withOneHost({ gpus: gpus(1) });
    await client.apply([gpuFlavor(1), flavor('odd', { gpu: 1, gpuType: 'nvidia-h300' })]);
    await expect(put('odd', { flavor: 'odd' })).rejects.toMatchObject({
      status: 422,
      message: expect.stringContaining('1 with no nvidia-h300'),
    });
    await put('first', { flavor: 'gpu-1' });
    await reaches('first', 'Running');
    host.obedient = false;
    expect((await put('first')).status).toMatchObject({ phase: 'Stopping', gpus: ['0000:10:00.0'] });
    expect((await put('second', { flavor: 'gpu-1' })).status.phase).toBe('Pending');
    await client.hosts.put('host-a', { spec: { az: 'a', disabledGpus: ['0000:10:00.0'] } });
    host.obey();
    expect((await reaches('first', 'Running')).gpus).toBeUndefined();
    expect((await reaches('second', 'Pending')).reason).toContain('out of service');
    await client.hosts.put('host-a', { spec: { az: 'a' } });
    expect((await reaches('second', 'Running')).gpus).toEqual(['0000:10:00.0']);
  });

  it('is refused up front where only apple-vz could take it', async () => {
    const { client, put } = await withOneHost({ gpus: gpus(1), hypervisor: 'apple-vz' });
    await client.apply([gpuFlavor(1)]);
    await expect(put('x', { flavor: 'gpu-1' })).rejects.toMatchObject({
      code: 'unplaceable',
      message: expect.stringContaining('apple-vz'),
    });
  });
});

describe('the queue', () => {
  it.each([
    ['1h', 'Starting'],
    ['0s', 'Pending'],
  ])('with reserveAfter %s, a small microVM behind a big one is %s', async (reserveAfter, phase) => {
    const { client, put, microvms, reaches } = await withOneHost({ gpus: gpus(2) }, { reserveAfter });
    await client.apply([gpuFlavor(1), gpuFlavor(2), vm('early', { flavor: 'gpu-1' }), vm('big', { flavor: 'gpu-2' })]);
    const small = await put('small', { flavor: 'gpu-1' });
    expect(small.status.phase).toBe(phase);
    expect((await put('no-gpu')).status.phase).toBe('Starting');
    if (phase === 'Starting') return;
    expect(small.status.reason).toContain('waited longer');
    await microvms.restart('early');
    await reaches('early', 'Running');
    await microvms.delete('early');
    await reaches('big', 'Running');
    await microvms.delete('big');
    await reaches('small', 'Running');
  });

  it('keeps room where waiting can help, whatever is stuck ahead, and against a microVM that grows', async () => {
    const { scope, appliance, client, put, microvms, reaches } = await withOneHost(
      { gpus: gpus(2), scratch: '10Gi' },
      { reserveAfter: '0s' },
    );
    await client.apply([
      gpuFlavor(1),
      flavor('disk', { scratch: '6Gi' }),
      flavor('big', { gpu: 2, gpuType: H200, scratch: '6Gi' }),
      vm('parked', { flavor: 'disk' }),
    ]);
    await microvms.stop('parked');
    await reaches('parked', 'Stopped');
    await client.hosts.cordon('host-a');
    await addHost(scope, appliance, 'host-b', { gpus: gpus(2) });
    await client.apply([rule({ az: 'different' }), vm('early', { flavor: 'gpu-1' }), vm('grower')]);
    await client.hosts.uncordon('host-a');
    for (let n = 0; n < 40; n++) await put(`stuck-${n}`, { rule: 'r' });
    expect((await put('big', { flavor: 'big' })).status.phase).toBe('Pending');
    expect((await put('small', { flavor: 'gpu-1' })).status.host).toBe('host-a');
    await put('grower', { flavor: 'gpu-1' });
    await expect.poll(async () => (await microvms.get('grower')).status.reason).toContain('waited longer');
  });

  it('refuses an edit that would leave a waiting group impossible', async () => {
    const { client, put } = await withOneHost({ gpus: gpus(2) });
    await client.apply([
      gpuFlavor(1),
      gpuFlavor(2),
      rule({ host: 'same' }),
      vm('early', { flavor: 'gpu-1' }),
      ...['m0', 'm1'].map((name) => vm(name, { flavor: 'gpu-1', rule: 'r' })),
    ]);
    await expect(put('m0', { flavor: 'gpu-2', rule: 'r' })).rejects.toMatchObject({ code: 'unplaceable' });
    await expect(client.apply([rule({ host: 'different' })])).rejects.toMatchObject({ code: 'unplaceable' });
  });

  it('does not let a move microVM leave those that it must be with', async () => {
    const { scope, appliance, client, put, microvms } = await withOneHost({ vcpu: 2 });
    const spec = { rule: 'r', onHostLoss: 'move' };
    await client.apply([flavor('double', { vcpu: 2 }), rule({ host: 'same' }), vm('x', spec), vm('y', spec)]);
    await addHost(scope, appliance, 'host-b');
    await put('x', { ...spec, flavor: 'double' });
    await expect
      .poll(async () => (await microvms.get('x')).status)
      .toMatchObject({ phase: 'Pending', host: 'host-a', reason: expect.stringContaining('0 of 2') });
  });

  it('keeps a group waiting whole, places it when room appears, and binds later members to it', async () => {
    const { scope, appliance, client, put, microvms, reaches } = await withOneHost({ vcpu: 2 });
    await addHost(scope, appliance, 'host-b', { vcpu: 1 });
    await client.apply([rule({ host: 'different' }), vm('squatter')]);
    await client.hosts.cordon('host-b');
    const members = (count) => Array.from({ length: count }, (_, n) => vm(`m${n}`, { rule: 'r' }));
    await expect(client.apply(members(3))).rejects.toMatchObject({ code: 'unplaceable' });
    expect((await client.apply(members(2))).results).toMatchObject(
      Array(2).fill({ phase: 'Pending', reason: expect.stringContaining('all 2 microVMs') }),
    );
    await microvms.delete('squatter');
    await client.hosts.uncordon('host-b');
    expect([(await reaches('m0', 'Running')).host, (await reaches('m1', 'Running')).host].sort()).toEqual([
      'host-a',
      'host-b',
    ]);
    expect((await put('late', { rule: 'r' })).status.reason).toContain('already has a microVM of rule r');
    await expect(client.apply([rule({ host: 'same' })])).rejects.toMatchObject({ code: 'conflict' });
    await expect(client.rules('acme').delete('r')).rejects.toMatchObject({ code: 'in_use' });
    await expect(put('m0', { rule: 'r', az: 'b' })).rejects.toMatchObject({ code: 'unplaceable' });
  });
});

describe('a quota', () => {
  it.each([
    [{ vcpu: 2 }, 'vcpu is 2'],
    [{ ram: '2Gi' }, 'ram is 2Gi'],
    [{ gpus: { [H200]: 2 } }, 'gpus.nvidia-h200 is 2'],
    [{ microvms: 2 }, 'microvms is 2'],
  ])('of %j holds under concurrent writes, and is shown beside use', async (quota, limit) => {
    const { client, put } = await withOneHost({ gpus: gpus(8) });
    await client.apply([gpuFlavor(1), { kind: 'Project', name: 'acme', spec: { quota } }]);
    expect((await client.capacity('acme')).flavors[0]).toEqual({ name: 'gpu-1', fits: 2, onHosts: 8, inQuota: 2 });
    const answers = await Promise.all(
      Array.from({ length: 6 }, (_, n) => put(`vm-${n}`, { flavor: 'gpu-1' }).catch((error) => error)),
    );
    expect(answers.filter(({ code }) => code)).toMatchObject(
      Array(4).fill({ code: 'quota_exceeded', message: expect.stringContaining(limit) }),
    );
    expect((await client.projects.get('acme')).status.used).toEqual({
      microvms: 2,
      vcpu: 2,
      ram: '2Gi',
      gpus: { [H200]: 2 },
      volumes: 0,
      storage: '0B',
    });
  });

  it("is not passed by a start, a grown flavor or the project's own admin", async () => {
    const { client, put, microvms, reaches, call, issuer } = await withOneHost();
    await client.projects.put('acme', { spec: { quota: { vcpu: 1 } } });
    await put('first');
    await microvms.stop('first');
    await reaches('first', 'Stopped');
    await put('second');
    await expect(microvms.start('first')).rejects.toMatchObject({ code: 'quota_exceeded' });
    await client.apply([flavor('tiny', { vcpu: 2 })]);
    await expect(microvms.restart('second')).rejects.toMatchObject({ code: 'quota_exceeded' });
    const token = await issuer.sign({ groups: ['weft:project:acme:admin'] });
    expect((await call('PUT', '/projects/acme', { token, body: { spec: { quota: { vcpu: 9 } } } })).status).toBe(403);
    expect((await call('PUT', '/projects/acme', { token, body: { spec: { members: [] } } })).body.spec.quota).toEqual({
      vcpu: 1,
    });
  });
});

describe('apply', () => {
  it('takes records in any order, shows a diff, and changes nothing in a dry run', async () => {
    const { client } = await withOneHost();
    const records = [
      { ...vm('web', { flavor: 'new', rule: 'r' }), project: 'fresh' },
      { ...rule({ az: 'same' }), project: 'fresh' },
      flavor('new'),
      { kind: 'Project', name: 'fresh', spec: {} },
    ];
    const rehearsed = await client.apply(records, { dryRun: true });
    await expect(client.projects.get('fresh')).rejects.toMatchObject({ status: 404 });
    expect(await client.apply(records)).toEqual(rehearsed);
    const { results } = await client.apply([flavor('new', { vcpu: 2 }), await client.microvms('fresh').get('web')]);
    expect(results).toMatchObject([
      { action: 'changed', diff: [{ field: 'spec.vcpu', from: 1, to: 2 }] },
      { action: 'unchanged' },
    ]);
  });

  it('checks all of a manifest that takes many transactions before it writes any, and can be repeated', async () => {
    const { client, microvms, call } = await withOneHost({ vcpu: 600, ram: '1Ti' });
    const many = Array.from({ length: 620 }, (_, n) => vm(`vm-${n}`));
    await expect(client.apply([...many, vm('last', { flavor: 'absent' })])).rejects.toThrow(
      'microvm acme/last: spec.flavor',
    );
    expect((await microvms.list()).items).toEqual([]);
    const post = () => call('POST', '/apply', { body: { records: many }, headers: { 'idempotency-key': 'many' } });
    const first = await post();
    expect(first.body.results.filter(({ phase }) => phase === 'Pending')).toHaveLength(20);
    expect((await post()).body).toEqual(first.body);
  });

  it('plans against the live cluster, with what can never run among the unplaced', async () => {
    const { client, put, microvms } = await withOneHost({ gpus: gpus(2) });
    await client.apply([gpuFlavor(1), gpuFlavor(4)]);
    await put('holder', { flavor: 'gpu-1' });
    expect(
      await client.plan([
        vm('one', { flavor: 'gpu-1' }),
        vm('two', { flavor: 'gpu-1' }),
        vm('huge', { flavor: 'gpu-4' }),
      ]),
    ).toEqual({
      placed: [{ project: 'acme', name: 'one', host: 'host-a', gpus: ['0000:11:00.0'] }],
      unplaced: [
        { project: 'acme', name: 'two', reasons: ['0 of 1 hosts fit: 1 with no free nvidia-h200'] },
        { project: 'acme', name: 'huge', reasons: ['0 of 1 hosts fit: 1 with fewer than 4 nvidia-h200 in all'] },
      ],
    });
    expect((await microvms.list()).items).toHaveLength(1);
  });
});
