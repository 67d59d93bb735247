import { existsSync, readdirSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, it } from 'vitest';
import { isAlive } from '../../src/runtime/processes.js';
import { stopAllGuests } from '../../src/vmm/stop-all.js';
import { startAppliance } from '../support/appliance.js';
import { fetchText, HELLO, newUser } from '../support/cli.js';
import { eventually } from '../support/eventually.js';
import { loseCluster } from '../support/lost-cluster.js';
import { freshAddress, tempDir, testScope } from '../support/scope.js';

it('keeps every guest and disk through the loss of the cluster and its restore', async () => {
  const scope = testScope();
  const appliance = await startAppliance(scope, { hostTimeout: '5m' });
  const { client, origin, adminToken } = appliance;
  const dir = tempDir(scope);
  const [nodeDir, backup, joinTokenFile] = ['node', 'prod.backup', 'join.token'].map((name) => join(dir, name));
  const connection = { servers: [origin], caFile: join(appliance.dir, 'pki/ca.pem') };
  writeFileSync(join(dir, 'client.yaml'), JSON.stringify(connection));
  const user = newUser(scope, { env: { WEFT_CONFIG: join(dir, 'client.yaml'), WEFT_TOKEN: adminToken } });
  const node = {
    ...connection,
    name: 'host-a',
    address: freshAddress(),
    joinTokenFile,
    capacity: { vcpu: 20, ram: '8Gi', scratch: '8Gi' },
    network: { mode: 'user' },
    confinement: { required: false },
    bootTimeout: '5m',
  };
  writeFileSync(join(dir, 'node.yaml'), JSON.stringify(node));
  const invite = async () => {
    await client.hosts.put('host-a', { spec: { az: 'a' } });
    writeFileSync(joinTokenFile, (await client.hosts.createJoinToken('host-a')).token);
  };
  const hostIsReady = () => eventually(async () => (await client.hosts.get('host-a')).status.phase, 'Ready');
  await invite();
  scope.defer(() => stopAllGuests(nodeDir, () => {}));
  user.start(['node', 'run', '--config', join(dir, 'node.yaml'), '--dir', nodeDir]);
  await hostIsReady();

  const microvms = client.microvms('acme');
  const statusOf = async (name) => (await microvms.get(name)).status;
  const run = (name, spec) => microvms.put(name, { spec: { image: 'busybox', flavor: 'tiny', ...spec } });
  const serves = (name) => eventually(async () => (await statusOf(name)).ready, true);
  /** The QEMU of each guest that has a folder, or false if it has none that lives. */
  const qemus = () =>
    Object.fromEntries(
      readdirSync(join(nodeDir, 'guests'))
        .map((uid) => join(nodeDir, 'guests', uid, 'guest.json'))
        .filter(existsSync)
        .map((file) => JSON.parse(readFileSync(file, 'utf8')))
        .map(({ launch, process }) => [launch.hostname, Boolean(process) && isAlive(process) && process.pid]),
    );
  await run('known', { command: HELLO, ports: [80] });
  await run('job', { command: ['sh', '-c', 'until [ -e /run/weft/config/go ]; do sleep 0.2; done'] });
  await serves('known');
  await serves('job');
  await user.json('cluster', 'backup', '--out', backup);

  await client.volumes('acme').put('data', { spec: { size: '16Mi' } });
  await run('later', { command: HELLO, ports: [80], volumes: [{ name: 'data', path: '/data' }] });
  await run('job', { ...(await microvms.get('job')).spec, config: { go: 'now' } });
  await serves('later');
  await eventually(async () => (await statusOf('job')).phase, 'Succeeded');
  const before = { qemus: qemus(), known: await statusOf('known'), later: await statusOf('later') };
  expect(before.qemus).toEqual({ known: expect.any(Number), later: expect.any(Number), job: false });

  await loseCluster(appliance);
  await invite();
  await hostIsReady();
  expect((await client.hosts.strays('host-a')).map(({ name }) => name).sort()).toEqual(['job', 'known', 'later']);

  await user.json('cluster', 'restore', backup);
  await hostIsReady();
  await eventually(() => statusOf('known'), before.known);
  await eventually(async () => (await statusOf('job')).phase, 'Succeeded');
  const { items } = await user.json('host', 'strays');
  expect(items).toMatchObject([{ host: 'host-a', project: 'acme', name: 'later', running: true }]);
  for (const { endpoints } of [before.known, before.later]) expect(await fetchText(endpoints[80])).toBe('hello\n');
  expect(qemus()).toEqual(before.qemus);

  expect(await user.weft('host', 'discard', 'host-a', items[0].id)).toMatchObject({ code: 0 });
  await eventually(qemus, { known: before.qemus.known, job: false });
  expect(readdirSync(join(nodeDir, 'volumes'))).toEqual([`${items[0].volumes[0]}.img`]);
});
