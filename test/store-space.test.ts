import { describe, expect, it } from 'vitest';
import { fileLimitFor } from '../src/raft-view/upkeep.js';
import { startAppliance } from './support/appliance.js';
import { testScope } from './support/scope.js';

const MiB = 2 ** 20;
/** About 50 KB. */
const bulky = (mark) => ({
  spec: {
    members: Array.from({ length: 200 }, (_, n) => ({ group: `${mark}-${n}`.padEnd(220, 'x'), role: 'viewer' })),
  },
});

describe("etcd's space", () => {
  it('is reclaimed without an operator, even after history has filled the file', async () => {
    const { connectEtcd, client } = await startAppliance(testScope(), { etcd: { quota: '1Mi' } });
    const etcd = connectEtcd();
    const churn = () =>
      etcd.txn({ success: [{ request_put: { key: Buffer.from('/churn'), value: Buffer.alloc(3 * MiB) } }] }, 10_000);
    await expect
      .poll(() => Promise.all(Array.from({ length: 8 }, churn)).catch(String), { interval: 1 })
      .toContain('database space exceeded');
    await client.flavors.put('after', { spec: { vcpu: 1, ram: '1Gi' } });
    await expect.poll(async () => (await etcd.status(2000)).outOfSpace).toBe(false);
    await expect.poll(async () => (await etcd.status(2000)).fileBytes).toBeLessThan(fileLimitFor(MiB) * 0.9);
  });

  it('when full of records, gives a clear error, still reads and deletes, and then takes writes again', async () => {
    const { client } = await startAppliance(testScope(), { etcd: { quota: '1Mi' } });
    let count = 0;
    const addOne = () => client.projects.put(`p${count++}`, bulky('a')).catch((error) => error);
    await expect
      .poll(addOne, { interval: 1 })
      .toMatchObject({ status: 507, code: 'store_full', message: expect.stringContaining('delete records') });
    for (const { name } of (await client.projects.list()).items) await client.projects.delete(name);
    expect(await addOne()).toMatchObject({ kind: 'Project' });
  });

  it("cannot be filled by one caller's idempotency keys, which expire", async () => {
    const { call, client, issuer } = await startAppliance(testScope(), { etcd: { quota: '1Mi' } });
    const token = await issuer.sign({ groups: ['weft:project:acme:admin'] });
    let key = 0;
    const headers = () => ({ 'idempotency-key': `k${key++}`, 'weft-idempotency-seconds': '3' });
    const repeat = async () =>
      (await call('PUT', '/projects/acme', { token, body: bulky('a'), headers: headers() })).status;
    await expect.poll(repeat, { interval: 1 }).toBe(429);
    await client.flavors.put('others-go-on', { spec: { vcpu: 1, ram: '1Gi' } });
    await expect.poll(repeat).toBe(200);
  });
});
