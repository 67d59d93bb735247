// Each fleet operation against `weft dev --dcs 3`, from the CLI, through DC a's gateway to the hosts of b and c.

import { appendFileSync, mkdirSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { beforeAll, expect, it } from 'vitest';
import { sha256OfFile } from '../../src/runtime/appliance-image.js';
import { runProgram } from '../../src/runtime/processes.js';
import { fetchText, HELLO, newUser, startDev, TINY, WEFT } from '../support/cli.js';
import { httpClient } from '../support/http.js';
import { archiveOf, layer } from '../support/oci.js';
import { programs } from '../support/programs.js';
import { suiteScope, tempDir } from '../support/scope.js';
import { startWeightsServer } from '../support/weights-server.js';

const scope = suiteScope();
let user;
let dev;
let call;

async function weft(...args) {
  const { code, stdout, stderr } = await user.weft(...args);
  if (code !== 0) throw new Error(stderr);
  return stdout;
}

const fails = async (text, ...args) =>
  expect(await user.weft(...args)).toMatchObject({ code: 1, stderr: expect.stringMatching(text) });
const statusOf = async (name) => (await dev.client.microvms('default').get(name)).status;
const releases = async () => (await dev.client.hosts.list()).items.map(({ status }) => status.release.split('+')[0]);

/** The folder of a host package whose program is this checkout's, unless `first` does something else. */
async function packageOf(version, first = '') {
  const dir = tempDir(scope);
  mkdirSync(join(dir, 'weft-host/bin'), { recursive: true });
  const script = `#!/bin/sh\n[ "$1" = --version ] && exec echo ${version}\n${first}\nexec ${WEFT.join(' ')} "$@"\n`;
  writeFileSync(join(dir, 'weft-host/bin/weft'), script, { mode: 0o755 });
  const pack =
    '(cd weft-host; sha256sum bin/weft > SHA256SUMS); tar -czf weft-host.tar.gz weft-host; sha256sum *.gz > SHA256SUMS';
  await runProgram(['sh', '-ec', pack], { cwd: dir });
  return dir;
}

beforeAll(async () => {
  user = newUser(scope);
  dev = await startDev(scope, user, { args: ['--dcs', '3'] });
  const [{ gateway }] = dev.ready.dcs;
  call = httpClient(scope, gateway, dev.ca, dev.token);
  user.env.WEFT_CONFIG = join(user.home, 'client.yaml');
  const config = { servers: [gateway], caFile: dev.ready.ca, tokenFile: join(dev.dir, 'admin.token') };
  writeFileSync(user.env.WEFT_CONFIG, JSON.stringify(config));
}, 400_000);

it('keeps a microVM out of a held AZ and an AZ without power, until its host has the label', async () => {
  await weft('hold', 'set', 'work', '--az', 'a', '--reason', 'new PDU', '--for', '1h');
  await weft('power-budget', 'set', 'hall', '--az', 'c', '--watts', '1');
  await fails(/there is no host "host-z"/, 'hold', 'set', 'typo', '--host', 'host-z', '--reason', 'none');
  expect(await weft('hold', 'ls')).toMatch(/^NAME.*\nwork +Active +AZ a +\S+Z .*new PDU.*\n$/);
  for (const host of ['host-a', 'host-b', 'host-c'])
    await dev.client.hosts.update(host, ({ spec }) => ({ spec, labels: { disk: 'fast' } }));
  expect(await weft('host', 'label', 'host-b', 'disk-', 'fabric=ib')).toMatch(/^KEY +VALUE\nfabric +ib\n$/);
  await weft('microvm', 'run', 'web', ...TINY, '--port', '80', '--host-selector', 'disk=fast', '--', ...HELLO);
  expect((await statusOf('web')).reason).toMatch(
    /(?=.*1 under hold work)(?=.*1 without the label)(?=.*power budget hall)/,
  );
  await weft('host', 'label', 'host-b', 'disk=fast');
  await expect.poll(() => statusOf('web')).toMatchObject({ phase: 'Running', host: 'host-b' });
  await weft('power-budget', 'rm', 'hall');
});

it('keeps a microVM off a held host, a held rack and a rack without power, until each is lifted', async () => {
  const reason = async () => (await statusOf('racked')).reason;
  await weft('host', 'set', 'host-b', '--rack', 'r7');
  await weft('hold', 'set', 'fan', '--host', 'host-b', '--reason', 'new fan');
  await weft('microvm', 'run', 'racked', ...TINY, '--az', 'b', '--', 'true');
  expect(await reason()).toMatch('hold fan');
  await weft('hold', 'set', 'cable', '--az', 'b', '--rack', 'r7', '--reason', 'new cable');
  await weft('hold', 'rm', 'fan');
  await expect.poll(reason).toMatch('hold cable');
  await weft('power-budget', 'set', 'strip', '--az', 'b', '--rack', 'r7', '--watts', '1');
  await weft('hold', 'rm', 'cable');
  await expect.poll(reason).toMatch('power budget strip');
  await weft('power-budget', 'rm', 'strip');
  await expect.poll(() => statusOf('racked')).toMatchObject({ phase: 'Succeeded', host: 'host-b' });
  await weft('microvm', 'rm', 'racked', '--wait');
});

it("runs a host's build of an engine, and removes its image and weights only once they are not in use", async () => {
  const files = await startWeightsServer(scope);
  const busybox = { name: 'bin/httpd', content: readFileSync((await programs()).busybox), mode: 0o755 };
  const config = { Entrypoint: ['/bin/httpd', '-f', '-p', '8000'] };
  const archive = archiveOf(scope, { layers: [layer([busybox])], config });
  await dev.client.registries.put('files', { spec: files.registry });
  await dev.client.projects.put('weft-system', { spec: {} });
  await dev.client.images('weft-system').import('engine', async function* () {
    yield archive;
  });
  await weft('host', 'engine', 'host-c', 'openai=engine');
  await fails(/host host-c/, 'image', 'rm', 'engine', '--project', 'weft-system');
  const profiles = [{ engine: 'openai', image: 'host-build', flavor: 'tiny' }];
  const models = dev.client.models('default');
  await models.put('chat', {
    spec: { profiles, weights: [files.add('tiny.bin', Buffer.alloc(5000))], scale: { min: 1 } },
  });
  await expect.poll(async () => (await models.get('chat')).status.ready, { timeout: 180_000 }).toBe(1);

  const { items } = await user.json('host', 'cache', 'ls', 'host-c');
  expect(items).toMatchObject([
    { kind: 'image', name: expect.stringContaining('weft-system@sha256:'), inUse: true },
    { kind: 'weights', name: 'tiny.bin', project: 'default', bytes: 5000, inUse: true },
  ]);
  await fails(/is in use; nothing was removed/, 'host', 'cache', 'rm', 'host-c', items[1].id);
  expect(await dev.client.hosts.evict('host-c', 'unused')).toEqual([]);
  await models.delete('chat');
  const inUse = async () => (await dev.client.hosts.cache('host-c')).map((item) => item.inUse);
  await expect.poll(inUse).toEqual([false, false]);
  await fails(/has no 0+; nothing was removed/, 'host', 'cache', 'rm', 'host-c', items[1].id, '0'.repeat(12));
  expect(await weft('host', 'cache', 'rm', 'host-c', items[1].id)).toContain('tiny.bin');
  expect(await inUse()).toEqual([false]);
  await weft('host', 'cache', 'rm', 'host-c', '--unused');
  expect(await inUse()).toEqual([]);
});

it('measures the link between two hosts, within its bounds, one test at a time', async () => {
  const result = await user.json('host', 'nettest', 'host-b', 'host-c', '--seconds', '1', '--max-mbps', '8');
  expect(result.bytes).toBeGreaterThan(0);
  expect(result.bytes).toBeLessThanOrEqual(1_000_000);
  expect([0, result.minMs, result.medianMs, result.maxMs].every((each, at, all) => each >= (all[at - 1] ?? 0))).toBe(
    true,
  );
  const test = (from) => call('POST', `/hosts/${from}/nettest`, { body: { to: 'host-b', seconds: 3, maxMbps: 1 } });
  expect((await Promise.all([test('host-a'), test('host-c')])).map(({ status }) => status).sort()).toEqual([200, 409]);
  await fails(/must be another host/, 'host', 'nettest', 'host-b', 'host-b');
  await fails(/no host "?host-z/, 'host', 'nettest', 'host-b', 'host-z');
});

it('refuses a damaged package, and an unknown host, and changes nothing', async () => {
  const before = [await releases(), dev.pid('node', 'b')];
  const dir = await packageOf('2.0.0');
  const file = join(dir, 'weft-host.tar.gz');
  await fails(/no host "?host-z/, 'host', 'upgrade', 'host-b', 'host-z', '--package', dir);
  const onTheWay = await call('PUT', `/hosts/host-b/package?sha256=${await sha256OfFile(file)}`, {
    raw: readFileSync(file).subarray(1),
  });
  expect(onTheWay.body.detail).toContain('its SHA-256 is not');
  appendFileSync(file, 'more');
  await fails(/is damaged/, 'host', 'upgrade', 'host-b', '--package', dir);
  appendFileSync(join(dir, 'weft-host/bin/weft'), '# changed\n');
  await runProgram(['tar', '-czf', file, 'weft-host'], { cwd: dir });
  await fails(
    /refused, and nothing was changed: sha256sum/,
    'host',
    'upgrade',
    'host-b',
    '--package',
    file,
    '--sha256',
    await sha256OfFile(file),
  );
  expect((await call('POST', '/hosts/host-b/upgrade', { body: { release: '1/../..' } })).status).toBe(422);
  await fails(/has no previous release/, 'host', 'rollback', 'host-b');
  expect([await releases(), dev.pid('node', 'b')]).toEqual(before);
});

it('upgrades host by host, goes back from a release that crashes or hangs, and disturbs no guest', async () => {
  const [old] = await releases();
  const spec = { image: 'busybox', flavor: 'tiny', az: 'b', onHostLoss: 'move', command: ['sleep', '9999'] };
  await dev.client.microvms('default').put('leased', { spec });
  await expect.poll(async () => (await statusOf('leased')).phase).toBe('Running');
  const qemus = dev.qemus('b');
  expect(await weft('host', 'upgrade', 'host-b', 'host-c', '--package', await packageOf('2.0.0'))).toMatch(
    /host-b +\S+ +2\.0\.0\+.*\nhost-c /,
  );
  expect(await releases()).toEqual([old, '2.0.0', '2.0.0']);
  expect(dev.qemus('b')).toEqual(qemus);

  const crashes = await packageOf('3.0.0', 'echo no luck >&2; exit 7');
  await fails(
    /host host-b: it went back to 2\.0\.0.*code 7: no luck\nNo further host/,
    'host',
    'upgrade',
    'host-b',
    'host-c',
    '--package',
    crashes,
  );
  expect(dev.qemus('b')).toEqual(qemus);
  await dev.client.microvms('default').delete('leased');
  const hangs = await packageOf('4.0.0', 'exec sleep 999');
  await fails(
    /did not reach the leader within 5 s/,
    'host',
    'upgrade',
    'host-b',
    '--package',
    hangs,
    '--timeout',
    '5s',
  );
  expect(await releases()).toEqual([old, '2.0.0', '2.0.0']);

  const { startedAt } = (await dev.client.hosts.get('host-b')).status;
  const following = user.start(['host', 'logs', 'host-b', '-f']);
  await expect.poll(() => following.stdout).toMatch(/the upgrade is done.*no luck.*4\.0\.0\S* did not reach/s);
  for (const drill of ['kill', 'revive']) await weft('dev', drill, 'b', '--node');
  await expect.poll(async () => (await dev.client.hosts.get('host-b')).status.startedAt).not.toBe(startedAt);
  expect(await releases()).toEqual([old, '2.0.0', '2.0.0']);

  await weft('host', 'rollback', 'host-b');
  expect(await releases()).toEqual([old, old, '2.0.0']);
  await weft('host', 'rollback', '--all');
  expect(await releases()).toEqual([old, old, old]);
  expect(dev.qemus('b').web).toBe(qemus.web);
  expect(await fetchText((await statusOf('web')).endpoints[80])).toBe('hello\n');
  expect(
    (await weft('host', 'logs', 'host-b', '--tail', '1'))
      .trim()
      .split('\n')
      .map((line) => JSON.parse(line)),
  ).toMatchObject([{ host: 'host-b' }]);
});
