// Upgrades and changes to three real appliances under QEMU. Each test starts where the one before ended.
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { packChart } from '../../src/cli/chart-folder.js';
import { packageFile } from '../../src/runtime/files.js';
import { deployedCluster, SLOWLY } from '../deployed/cluster.js';
import { nextImage } from '../deployed/site.js';
import { suiteScope } from '../support/scope.js';

const scope = suiteScope();
const cluster = deployedCluster(scope);
const { whole, qemus, keepWriting, expectEveryWrite } = cluster;
let image, site, user, client;

test('three bare hosts become a cluster', async () => {
  await cluster.found();
  ({ image, site, client } = cluster);
  ({ user } = site);
});

test("an appliance renders a chart with its image's own helm, confined", async () => {
  await client.projects.put('shops', { spec: {} });
  const archive = await packChart(packageFile('examples/charts/shop'));
  const deploy = async () => {
    const chart = await client.uploadChart('shops', archive);
    return (await client.functions('shops').put('shop', { spec: { chart, service: 'front', port: 80 } })).status.chart;
  };
  // An emulated helm may pass its time limit, above all before its pages are in memory.
  await expect
    .poll(() => deploy().catch(String), { ...SLOWLY, timeout: 240_000 })
    .toMatchObject({ name: 'shop', notices: [] });
  await client.functions('shops').delete('shop');
});

test('an image that does not boot is rolled back, and a good one is rolled out despite an interruption, with no failed call', async () => {
  const stop = keepWriting();
  const upgrade = (dir) => user.start(['cluster', 'upgrade', '--dir', 'prod', '--appliance', dir]);
  const before = qemus();
  const failed = await upgrade(await nextImage(image, join(user.home, 'broken'), '9.0.0', { broken: true })).done;
  expect(failed).toMatchObject({
    code: 1,
    stderr: expect.stringMatching(/rolled back and is ready again.*cannot mount the image/s),
  });
  expect(qemus().filter((pid) => before.includes(pid))).toHaveLength(2);

  const good = await nextImage(image, join(user.home, 'good'), '9.0.1');
  // The command gives a cluster one minute to look whole, and an emulated NATS member can take longer to catch up.
  await whole();
  await expect.poll(async () => (await client.cluster()).blobCopies, SLOWLY).toBe(3);
  const interrupted = upgrade(good);
  await expect.poll(() => interrupted.stderr, SLOWLY).toMatch(/restarting|error: /);
  expect(interrupted.stderr).not.toContain('error: ');
  interrupted.child.kill('SIGKILL');
  await interrupted.done;
  expect(await upgrade(good).done).toMatchObject({ code: 0 });
  expect(await stop()).toEqual([]);
  await whole();
  const { items } = await client.hosts.list();
  expect(items.map(({ status }) => status.appliance.release.split('+')[0])).toEqual(['9.0.1', '9.0.1', '9.0.1']);
  await expectEveryWrite();

  const upgraded = qemus();
  expect((await upgrade(good).done).stdout.match(/unchanged/g)).toHaveLength(3);
  expect(qemus()).toEqual(upgraded);
});

test('a changed cluster file restarts only the DCs that it concerns, and their hosts take it too', async () => {
  const before = qemus();
  site.file.dcs[1].host = { capacity: { vcpu: 9, ram: '3Gi', scratch: '10Gi' } };
  site.writeFile();
  const outcomes = await user.json('cluster', 'apply', '-f', 'cluster.yaml', '--dir', 'prod');
  expect(outcomes.items.map(({ outcome }) => outcome)).toEqual(['unchanged', 'changed', 'unchanged']);
  expect(qemus().map((pid, index) => pid === before[index])).toEqual([true, false, true]);
  await expect.poll(async () => (await client.hosts.get('host-b')).status.vcpu).toBe(8);
});
