// docs/deploy.md from top to bottom, with the real image under QEMU. Each test starts where the one before ended.
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { packageFile } from '../../src/runtime/files.js';
import { endProcess, runProgram } from '../../src/runtime/processes.js';
import { sha256 } from '../../src/runtime/secrets.js';
import { fetchText, HELLO } from '../support/cli.js';
import { httpClient } from '../support/http.js';
import { programs } from '../support/programs.js';
import { suiteScope } from '../support/scope.js';
import { deployedCluster, SLOWLY } from './cluster.js';
import { adminClient, DCS } from './site.js';

const scope = suiteScope();
const cluster = deployedCluster(scope);
const { whole, qemus, keepWriting, moreWrites, expectEveryWrite } = cluster;
let site, user, hosts, client;

const asAdmin = (...args) => user.start(args, { WEFT_TOKEN: cluster.token }).done;

test('three bare hosts become a cluster, which answers SRV on port 53', async () => {
  await cluster.found();
  ({ site, client } = cluster);
  ({ user, hosts } = site);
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
