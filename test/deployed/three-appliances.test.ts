// docs/deploy.md from top to bottom, with the real image under QEMU. Each test starts where the one before ended.
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { afterEach, beforeAll, expect, test } from 'vitest';
import { packChart } from '../../src/cli/chart-folder.js';
import { packageFile } from '../../src/runtime/files.js';
import { endProcess, runProgram } from '../../src/runtime/processes.js';
import { sha256 } from '../../src/runtime/secrets.js';
import { pause } from '../../src/runtime/waiting.js';
import { fetchText, HELLO } from '../support/cli.js';
import { httpClient } from '../support/http.js';
import { builtImage } from '../support/image.js';
import { programs } from '../support/programs.js';
import { suiteScope } from '../support/scope.js';
import { adminClient, DCS, nextImage, prepareSite } from './site.js';

const scope = suiteScope();
const SLOWLY = { timeout: 600_000, interval: 1000 };
const acknowledged = [];
let image, site, user, hosts, client, token;

beforeAll(async () => {
  image = await builtImage();
  site = await prepareSite(scope, image);
  ({ user, hosts } = site);
}, 600_000);

afterEach(async ({ task }) => {
  if (task.result?.state !== 'fail') return;
  for (const [dc, { dir, daemon }] of Object.entries(hosts)) {
    const { stdout } = await user.weft('appliance', 'logs', '--dir', dir, '--tail', '25');
    console.error(`host ${dc}:\n${daemon?.stderr.slice(-3000)}\nappliance ${dc}:\n${stdout}`);
  }
});

const asAdmin = (...args) => user.start(args, { WEFT_TOKEN: token }).done;
const qemus = () => DCS.map((dc) => hosts[dc].qemu()?.pid);

/** Every appliance is healthy, and its host has said so. */
async function whole() {
  const state = async () => {
    const { members, leader } = await client.cluster();
    const { items } = await client.microvms('weft-system').list();
    return [
      leader !== null,
      ...members.map(({ healthy }) => healthy),
      ...items.map(({ status }) => status.ready && status.phase === 'Running'),
    ];
  };
  await expect.poll(() => state().catch(String), SLOWLY).toEqual(Array(7).fill(true));
}

/** Writes one after another until stopped, and gives the errors that it met. */
function keepWriting() {
  const failures = [];
  let going = true;
  const done = (async () => {
    while (going) {
      const name = `f${acknowledged.length}-${failures.length}`;
      await client.flavors.put(name, { spec: { vcpu: 1, ram: '128Mi' } }).then(
        () => acknowledged.push(name),
        (error) => failures.push(String(error)),
      );
      await pause(500);
    }
  })();
  const stop = async () => {
    going = false;
    await done;
    return failures;
  };
  scope.defer(stop);
  return stop;
}

async function moreWrites(count) {
  const wanted = acknowledged.length + count;
  await expect.poll(() => acknowledged.length, SLOWLY).toBeGreaterThanOrEqual(wanted);
}

async function expectEveryWrite() {
  const { items } = await client.flavors.list({ linearizable: true });
  expect(items.map(({ name }) => name)).toEqual(expect.arrayContaining(acknowledged));
}

test('three bare hosts become a cluster, which answers SRV on port 53', async () => {
  expect(await user.weft('cluster', 'init', '-f', 'cluster.yaml', '--out', 'prod')).toMatchObject({ code: 0 });
  for (const host of Object.values(hosts)) host.start();
  ({ client, token } = await adminClient(scope, user, { dnsServers: site.addresses, timeoutMs: 60_000 }));
  await whole();
  const { dig } = await programs();
  for (const address of site.addresses)
    for (const transport of ['+notcp', '+tcp']) {
      const ask = async () =>
        (await runProgram([dig, '+short', transport, `@${address}`, 'SRV', '_weft._tcp.weft.internal']))
          .trim()
          .split('\n')
          .sort();
      await expect.poll(ask).toEqual(DCS.map((dc) => `0 33 7443 weft-${dc}.weft.internal.`));
    }
});

test('an appliance serves the console as it was built', async () => {
  const ca = readFileSync(join(user.home, 'prod/ca.pem'), 'utf8');
  const { text } = await httpClient(scope, `https://${site.addresses[0]}:7443`, ca)('GET', '/console/main.js');
  expect(sha256(text)).toBe(sha256(readFileSync(packageFile('dist/console/main.js'), 'utf8')));
});

test("a member of an admin group signs in at an issuer behind the company's CA", async () => {
  site.issuer.signsIn = { sub: 'ana', groups: ['platform'] };
  expect(await user.json('login')).toMatchObject({ user: 'ana', admin: true });
});

test('a tenant guest runs beside an appliance, which counts against its host and cannot be removed', async () => {
  await client.projects.put('acme', { spec: {} });
  await client.flavors.put('tiny', { spec: { vcpu: 1, ram: '128Mi', scratch: '32Mi' } });
  await client
    .microvms('acme')
    .put('web', { spec: { image: 'busybox', flavor: 'tiny', az: 'a', ports: [80], command: HELLO } });
  await expect
    .poll(async () => (await client.microvms('acme').get('web')).status, SLOWLY)
    .toMatchObject({ ready: true, host: 'host-a' });
  expect(await fetchText((await client.microvms('acme').get('web')).status.endpoints[80])).toBe('hello\n');
  const probe =
    'for port in 7443 7479 7490; do nc -w 2 10.99.0.11 $port </dev/null >/dev/null 2>&1 && echo $port; done; true';
  expect(await asAdmin('--project', 'acme', 'microvm', 'exec', 'web', '--', 'sh', '-c', probe)).toMatchObject({
    stdout: '7443\n',
  });

  expect((await client.hosts.get('host-b')).status).toMatchObject({ vcpu: 3, ram: '2Gi', scratch: '6Gi' });
  const before = qemus();
  await expect(client.microvms('weft-system').delete('appliance-b')).rejects.toMatchObject({ status: 409 });
  await expect(client.hosts.delete('host-b')).rejects.toThrow('weft-system/appliance-b');
  expect(await asAdmin('host', 'drain', 'host-b', '--force')).toMatchObject({
    code: 0,
    stderr: expect.stringContaining('stays on host-b'),
  });
  expect(qemus()).toEqual(before);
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

test('a restarted daemon adopts its appliance', async () => {
  const before = qemus();
  await hosts.a.stop();
  const onlyA = await adminClient(scope, user, { servers: ['https://10.99.0.11:7443'] });
  expect((await onlyA.client.cluster()).answeredBy).toBe('a');
  hosts.a.start();
  await expect.poll(() => hosts.a.daemon.stderr, SLOWLY).toMatch(/adopted the appliance.*"connected"/s);
  expect(qemus()).toEqual(before);
});

test("writes go on when the leader's QEMU is killed, and none is lost when all three are", async () => {
  const stop = keepWriting();
  await moreWrites(3);
  const { leader } = await client.cluster();
  await hosts[leader].stop();
  await endProcess(hosts[leader].qemu(), 0);
  await moreWrites(8);
  hosts[leader].start();
  await expect.poll(() => hosts[leader].qemu(), SLOWLY).toBeDefined();
  await moreWrites(2);
  const last = stop();
  const before = qemus();
  expect(await last).toEqual([]);
  await Promise.all(DCS.map((dc) => endProcess(hosts[dc].qemu(), 0)));

  const logs = await user.weft('appliance', 'logs', '--dir', hosts[leader].dir);
  expect(logs.stdout).toContain('took office');
  await whole();
  expect(qemus().filter((pid) => before.includes(pid))).toEqual([]);
  await expectEveryWrite();
  expect(await fetchText((await client.microvms('acme').get('web')).status.endpoints[80])).toBe('hello\n');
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
