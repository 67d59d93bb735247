import { Metadata } from '@grpc/grpc-js';
import { describe, test, vi } from 'vitest';
import { logsMethod } from '../src/rpc/contract.js';
import { serveRpc } from '../src/rpc/transport.js';
import { Notifier, pause, pollUntil } from '../src/runtime/waiting.js';
import { startAppliance } from './support/appliance.js';
import { loseCluster, restoreFrom, takeBackup } from './support/lost-cluster.js';
import { freshAddress, suiteScope } from './support/scope.js';
import { addHost, connectHost } from './support/scripted-host.js';

// The tests say how many calls wait. All else is a real appliance.
const demands = new Map();
const backlog = { changed: new Notifier(), read: () => [...demands.values()] };
vi.mock('../src/control/control.js', async (original) => {
  const { startControl } = await original();
  return { startControl: (options) => startControl({ ...options, backlog }) };
});

const scope = suiteScope();
// Its tests mostly wait.
vi.setConfig({ maxConcurrency: 10 });
const appliance = await startAppliance(scope, {
  hostTimeout: '5s',
  moveLease: '3s',
  etcd: { heartbeat: '50ms', election: '500ms' },
});
const { client, call } = appliance;
await client.flavors.put('gpu', { spec: { vcpu: 1, ram: '128Mi', gpu: 1, gpuType: 'nvidia-h200' } });
const oneGpu = { gpus: [{ type: 'nvidia-h200', address: '0000:1b:00.0', numaNode: 0 }] };

/** Long enough for the controller to look again, to show that it does nothing. */
const settle = () => pause(1500);

/** What a replica does is its command. */
const behaviours = {
  serve: { phase: 'running', ready: true },
  crash: { phase: 'exited', exitCode: 3, console: ['starting', 'no such file: model.bin', ''] },
  hang: { phase: 'running', ready: false },
  boot: { phase: 'booting' },
};

/** A project with hosts of its own, one for each of `azs`, and the function `fn`. */
async function site(expect, project, { azs = ['a'], inventory = {}, quota = undefined } = {}) {
  await client.projects.put(project, { spec: { quota } });
  const path = `/projects/${project}/functions/fn`;
  const loads = new Map();
  const states = new Map();
  const seen = new Set();
  const nameOf = ({ instance }) => instance.launch.hostname;
  const script = (host) =>
    Object.assign(host, {
      stateOf(each) {
        seen.add(nameOf(each));
        return states.get(nameOf(each)) ?? behaviours[each.instance.launch.command[0]];
      },
      loadOf: (each) => (self.reportsLoad ? { ...self.load, ...loads.get(nameOf(each)) } : undefined),
      holds: (each) => loads.get(nameOf(each))?.inFlight > 0,
    });
  const self = {
    path,
    seen,
    script,
    hosts: [],
    reportsLoad: true,
    /** Of every replica that was given no load of its own. */
    load: {},
    pool: '',
    put: (spec) =>
      call('PUT', path, {
        body: {
          spec: { image: 'busybox', flavor: 'tiny', port: 80, command: ['serve'], hostSelector: { project }, ...spec },
        },
      }),
    async deploy(spec?) {
      const { status, body } = await self.put(spec);
      expect(status, body.detail).toBeLessThan(300);
      self.pool = body.status.id;
      return body;
    },
    get: async () => (await call('GET', path)).body,
    status: async () => (await self.get()).status,
    versions: async () => (await self.status()).versions.map(({ number, state }) => `${number} ${state}`),
    vms: async () => (await call('GET', `/projects/${project}/microvms`)).body.items,
    assignments: () => self.hosts.flatMap((host) => host.assignments).filter(({ instance }) => instance),
    running: () => self.assignments().filter(({ instance }) => !instance.stop),
    names: () => self.running().map(nameOf).sort(),
    commands: () => self.running().map(({ instance }) => instance.launch.command.join(' ')),
    ready: (count) => expect.poll(self.status).toMatchObject({ ready: count, replicas: count }),
    queue(calls, dc = azs[0]) {
      demands.set(`${self.pool} ${dc}`, { pool: self.pool, dc, calls });
      backlog.changed.notify();
    },
    setLoad(name, load) {
      loads.set(name, load);
      for (const host of self.hosts) if (host.beating) host.obey();
    },
    setState(name, state) {
      states.set(name, state);
      for (const host of self.hosts) if (host.beating) host.obey();
    },
    reconnect(index, first?) {
      const { credential } = self.hosts[index];
      self.hosts[index].stop();
      self.hosts[index] = Object.assign(script(connectHost(scope, appliance, credential, inventory, first)), {
        credential,
      });
    },
  };
  for (const [index, az] of azs.entries())
    self.hosts.push(
      script(await addHost(scope, appliance, `${project}-${index}`, inventory, { spec: { az }, labels: { project } })),
    );
  return self;
}

const LONG_IDLE = { idleMs: 3_600_000 };

describe.concurrent('a pool', () => {
  test('refuses what could never run, and starts nothing for a first version at zero', async ({ expect }) => {
    const fn = await site(expect, 'admit');
    const refusals = [
      [{ flavor: 'huge' }, 'spec.flavor'],
      [{ image: 'nothing' }, 'spec.image'],
      [{ secrets: [{ name: 'none', key: 'k', env: 'K' }] }, 'spec.secrets[0]'],
      [{ azs: ['a', 'nowhere'] }, 'spec.azs'],
      [{ flavor: 'gpu', snapshot: true }, 'spec.snapshot'],
      [{ flavor: 'gpu' }, 'spec'],
      [{ hostSelector: { no: 'host' } }, 'spec'],
    ];
    for (const [spec, field] of refusals)
      expect(await fn.put(spec)).toMatchObject({ status: 422, body: { errors: [{ field }] } });
    const { status } = await fn.deploy();
    expect(status).toMatchObject({ phase: 'Idle', ready: 0, versions: [{ id: status.version, state: 'Serving' }] });
    expect((await fn.deploy()).status).toEqual(status);
    await settle();
    expect(fn.seen.size).toBe(0);
  });

  test('starts a replica for a call, keeps it through an answer longer than the idle time, and idles out', async ({
    expect,
  }) => {
    const fn = await site(expect, 'idle');
    await fn.deploy({ scale: { idle: '1s', max: 3 } });
    fn.queue(1);
    await fn.ready(1);
    const [name] = fn.names();
    fn.setLoad(name, { inFlight: 1, stored: 1 });
    const { revision } = await fn.get();
    await settle();
    expect(fn.names()).toEqual([name]);
    fn.queue(0);
    fn.setLoad(name, { idleMs: 900 });
    await settle();
    expect(await fn.get()).toMatchObject({ revision, status: { phase: 'Ready' } });
    fn.setLoad(name, { idleMs: 1000 });
    await expect.poll(fn.vms).toEqual([]);
    expect(await fn.status()).toMatchObject({ phase: 'Idle', ready: 0, replicas: 0 });
  });

  test('serves a call that arrives as the last replica stops', async ({ expect }) => {
    const fn = await site(expect, 'race');
    await fn.deploy();
    fn.queue(1);
    await fn.ready(1);
    const [first] = fn.names();
    fn.hosts[0].holds = () => true;
    fn.queue(0);
    fn.setLoad(first, LONG_IDLE);
    await expect.poll(fn.names).toEqual([]);
    fn.queue(1);
    await fn.ready(1);
    expect((await fn.vms()).map(({ status }) => status.phase).sort()).toEqual(['Running', 'Stopping']);
  });

  test('meets a burst in one commit, within max and the quota, and says what holds it back', async ({ expect }) => {
    const fn = await site(expect, 'burst', { quota: { vcpu: 6 } });
    await fn.deploy({ command: ['boot'], scale: { max: 5, concurrency: 4 } });
    const watch = await call.watch('/projects/burst/microvms?watch=true');
    fn.queue(200);
    await expect.poll(() => watch.events.length).toBeGreaterThanOrEqual(5);
    watch.close();
    expect(new Set(watch.events.slice(0, 5).map(({ id }) => Number.parseInt(id, 10))).size).toBe(1);
    expect(await fn.status()).toMatchObject({ phase: 'Starting', replicas: 5 });
    await fn.deploy({ command: ['boot'], scale: { max: 50, concurrency: 4 } });
    await expect
      .poll(fn.status)
      .toMatchObject({ replicas: 6, reason: expect.stringContaining('quota of project burst') });
  });

  test('grows with the load that hosts report, and shrinks idle replicas first while busy ones drain', async ({
    expect,
  }) => {
    const fn = await site(expect, 'shrink');
    await fn.deploy({ scale: { min: 1, max: 3, concurrency: 2 } });
    await fn.ready(1);
    fn.setLoad(fn.names()[0], { inFlight: 2 });
    fn.queue(3);
    await fn.ready(3);
    fn.queue(0);
    const [busiest, busy, idle] = fn.names();
    for (const [name, inFlight] of [
      [busiest, 2],
      [busy, 1],
      [idle, 0],
    ])
      fn.setLoad(name, { inFlight });
    await settle();
    await fn.deploy({ scale: { max: 2, concurrency: 2 } });
    await expect.poll(fn.names).toEqual([busiest, busy]);
    await fn.deploy({ scale: { max: 1, concurrency: 2 } });
    await expect.poll(fn.names).toEqual([busiest]);
    await expect.poll(async () => (await fn.vms()).map(({ status }) => status.phase)).toEqual(['Running', 'Stopping']);
    fn.setLoad(busy, {});
    await expect.poll(fn.vms).toHaveLength(1);
  });

  test('switches at once, and restarts nothing, for a change that leaves the guest alone', async ({ expect }) => {
    const fn = await site(expect, 'switch');
    await fn.deploy({ env: { A: '1', B: '2' }, scale: { min: 1 } });
    await fn.ready(1);
    const { status } = await fn.deploy({ env: { B: '2', A: '1' }, path: '/run', scale: { min: 1, concurrency: 7 } });
    expect(status.versions).toMatchObject([{ id: status.version, number: 2, state: 'Serving' }, { state: 'Retired' }]);
    await expect
      .poll(fn.running)
      .toMatchObject([{ serving: { version: status.version, concurrency: 7, path: '/run' } }]);
    expect(fn.seen.size).toBe(1);
    for (let count = 8; count < 20; count++)
      await fn.deploy({ env: { A: '1', B: '2' }, scale: { concurrency: count } });
    expect(await fn.versions()).toHaveLength(10);
  });

  test('rolls a version out with no gap and at most one replica over max, and rolls it back', async ({ expect }) => {
    const fn = await site(expect, 'roll');
    const scale = { min: 3, max: 3 };
    await fn.deploy({ scale });
    expect((await call('POST', `${fn.path}/rollback`, { body: {} })).status).toBe(409);
    await fn.ready(3);
    const sizes = [];
    const [host] = fn.hosts;
    const { obey } = host;
    host.obey = () => {
      sizes.push(fn.running().length);
      obey();
    };
    await fn.deploy({ scale, command: ['serve', 'two'] });
    await expect.poll(fn.commands).toEqual(Array(3).fill('serve two'));
    expect(await fn.versions()).toEqual(['2 Serving', '1 Retired']);
    expect((await call('POST', `${fn.path}/rollback`, { body: { to: 9 } })).status).toBe(422);
    const { body } = await call('POST', `${fn.path}/rollback`, { body: {} });
    expect(body).toMatchObject({ generation: 3, spec: { command: ['serve'] } });
    await expect.poll(fn.commands).toEqual(Array(3).fill('serve'));
    expect([Math.min(...sizes), Math.max(...sizes)]).toEqual([3, 4]);
  });

  test('gives up a version that keeps exiting, keeps its last lines, and serves the old one from zero', async ({
    expect,
  }) => {
    const fn = await site(expect, 'crash');
    const { status } = await fn.deploy();
    await fn.deploy({ command: ['crash'] });
    await expect.poll(fn.versions).toEqual(['2 Failed', '1 Serving']);
    expect(await fn.status()).toMatchObject({
      version: status.version,
      reason: 'version 2 failed: the command exited with code 3; its last output: "no such file: model.bin"',
    });
    await expect.poll(fn.vms).toEqual([]);
    expect(fn.seen.size).toBe(3);
    expect((await call('GET', `${fn.path}/logs`)).text).toMatch(/^fn-\w+ starting\nfn-\w+ no such file: model.bin\n/);
    fn.queue(1);
    await expect.poll(fn.commands).toEqual(['serve']);
    const { body } = await call('POST', `${fn.path}/rollback`, { body: {} });
    expect(body.status).toMatchObject({ versions: [{ state: 'Serving' }, { state: 'Failed' }, { state: 'Retired' }] });
    expect(body.status.reason).toBeUndefined();
  });

  test('merges the consoles of its replicas, follows new ones, and quotes one that never got healthy', async ({
    expect,
  }) => {
    const address = freshAddress();
    const fn = await site(expect, 'logs', { inventory: { address } });
    const [host] = fn.hosts;
    const logs = async (stream) => {
      const { uid, follow, tail } = stream.request;
      const [command] = host.assignments.find((each) => each.uid === uid).instance.launch.command;
      stream.sendMetadata(new Metadata());
      for (const text of [...(tail === 1 ? [] : ['first\r\n']), 'now I ', `${command}\n`])
        stream.write({ data: Buffer.from(text) });
      await pollUntil(() => !follow || !fn.running().some((each) => each.uid === uid), 60_000, scope.signal);
      stream.end();
    };
    const tls = { ca: appliance.ca, ...host.credential };
    scope.add(
      await serveRpc('logs', { address, port: 7446 }, tls, (server) =>
        server.addService({ logs: logsMethod }, { logs }),
      ),
    );
    const linesOf = (text) => text.split('\n').filter(Boolean).sort();
    const read = async (query) => linesOf((await call('GET', `${fn.path}/logs${query}`)).text);
    await fn.deploy();
    expect(await read('')).toEqual([]);
    const following = call('GET', `${fn.path}/logs?follow=true`);
    await fn.deploy({ scale: { min: 2 } });
    await fn.ready(2);
    const names = fn.names();
    const all = names.flatMap((name) => [`${name} first`, `${name} now I serve`]);
    expect(await read('')).toEqual(all);
    expect(await read(`?tail=1&replica=${names[1]}`)).toEqual([all[3]]);
    expect((await call('GET', `${fn.path}/logs?replica=other`)).status).toBe(404);
    await fn.deploy({ command: ['hang'], health: { startTime: '1s' } });
    await expect.poll(fn.status).toMatchObject({
      reason: 'version 3 failed: it did not get healthy within 1 s; its last output: "now I hang"',
    });
    await call('DELETE', fn.path);
    const followed = linesOf((await following).text);
    expect(followed).toEqual(expect.arrayContaining(all));
    expect(followed.filter((line) => /hang|failed/.test(line))).toHaveLength(2);
  });

  test('counts the start time only while the replica runs', async ({ expect }) => {
    const fn = await site(expect, 'slow');
    await fn.deploy();
    await fn.deploy({ command: ['boot'], health: { startTime: '1s' } });
    await expect.poll(fn.names).toHaveLength(1);
    await pause(2000);
    expect(await fn.versions()).toEqual(['2 RollingOut', '1 Serving']);
    fn.setState(fn.names()[0], behaviours.hang);
    await expect.poll(fn.status).toMatchObject({
      replicas: 0,
      reason: 'version 2 failed: it did not get healthy within 1 s',
    });
  });

  for (const [limit, options, flavor] of [
    ['card', { inventory: oneGpu }, 'gpu'],
    ['quota', { quota: { microvms: 1 } }, 'tiny'],
  ])
    test(`lends its only ${limit} to a new version, and takes it back if that fails`, async ({ expect }) => {
      const fn = await site(expect, `only-${limit}`, options);
      const spec = { flavor, scale: { min: 1 } };
      await fn.deploy(spec);
      await fn.ready(1);
      await fn.deploy({ ...spec, command: ['crash'] });
      await expect.poll(fn.versions).toEqual(['2 Failed', '1 Serving']);
      await expect.poll(fn.commands).toEqual(['serve']);
      expect(fn.seen.size).toBe(5);
      await fn.deploy({ ...spec, command: ['serve', 'three'] });
      await expect.poll(fn.versions).toEqual(['3 Serving', '2 Failed', '1 Retired']);
    });

  test('keeps an old replica whose going would not make room for the new version', async ({ expect }) => {
    const fn = await site(expect, 'no-help', { inventory: oneGpu });
    await client.microvms('no-help').put('hog', {
      spec: { image: 'busybox', flavor: 'gpu', command: ['serve'], hostSelector: { project: 'no-help' } },
    });
    await fn.deploy({ scale: { min: 1 } });
    await fn.ready(1);
    await fn.deploy({ flavor: 'gpu', scale: { min: 1 } });
    await expect.poll(fn.status).toMatchObject({ reason: expect.stringContaining('no free nvidia-h200') });
    await settle();
    expect(await fn.status()).toMatchObject({ ready: 1 });
    await call('DELETE', '/projects/no-help/microvms/hog');
    await expect.poll(fn.versions).toEqual(['2 Serving', '1 Retired']);
  });

  test.for([
    ['card', { inventory: oneGpu }, 'gpu'],
    ['quota', { quota: { vcpu: 1 } }, 'tiny'],
  ])(
    'shares one %s with another pool: only an idle replica with no queue gives way, and neither starves',
    async ([project, room, flavor], { expect }) => {
      const fn = await site(expect, `share-${project}`, room);
      const spec = {
        image: 'busybox',
        flavor,
        port: 80,
        command: ['serve', 'other'],
        hostSelector: { project: `share-${project}` },
      };
      const other = (await client.functions(`share-${project}`).put('other', { spec })).status.id;
      const queueOther = (calls) => {
        demands.set(other, { pool: other, dc: 'a', calls });
        backlog.changed.notify();
      };
      const staysWith = async (command) => {
        await settle();
        expect(fn.commands()).toEqual([command]);
      };
      fn.load = { idleMs: 10_000 };
      await fn.deploy({ flavor });
      fn.queue(1);
      await fn.ready(1);
      const [first] = fn.names();
      queueOther(1);
      await staysWith('serve');
      fn.setLoad(first, { inFlight: 1, idleMs: 0 });
      await staysWith('serve');
      fn.queue(0);
      await staysWith('serve');

      // Its calls come back while it is still stopping, and must wait their turn.
      fn.hosts[0].holds = () => true;
      fn.setLoad(first, { inFlight: 0, idleMs: 10_000 });
      await expect.poll(fn.commands).toEqual([]);
      fn.queue(1);
      await expect.poll(async () => (await fn.status()).reason).toBeDefined();
      fn.script(fn.hosts[0]).obey();
      await expect.poll(fn.commands).toEqual(['serve other']);
      queueOther(0);
      await expect.poll(fn.commands).toEqual(['serve']);

      await fn.deploy({ flavor, scale: { min: 1 } });
      await fn.ready(1);
      fn.queue(0);
      queueOther(1);
      await staysWith('serve');
      queueOther(0);
    },
  );

  test('backs off from a first version that never works, and lets the next take over at once', async ({ expect }) => {
    const fn = await site(expect, 'never');
    await fn.deploy({ command: ['crash'], scale: { min: 1 } });
    await expect.poll(() => fn.seen.size).toBeGreaterThanOrEqual(3);
    expect(await fn.status()).toMatchObject({ phase: 'Failing', reason: expect.stringContaining('model.bin') });
    await settle();
    expect(fn.seen.size).toBeLessThan(8);
    expect((await fn.deploy({ scale: { min: 1 } })).status.versions[0].state).toBe('Serving');
    await fn.ready(1);
    expect((await fn.status()).reason).toBeUndefined();
  });

  test('replaces a replica that crashes or stays unhealthy, but not while it has a call', async ({ expect }) => {
    const fn = await site(expect, 'heal');
    await fn.deploy({ scale: { min: 1 }, health: { startTime: '2s' } });
    await fn.ready(1);
    fn.setState(fn.names()[0], behaviours.crash);
    await expect.poll(() => fn.seen.size).toBe(2);
    await fn.ready(1);
    const [second] = fn.names();
    fn.setLoad(second, { inFlight: 1 });
    fn.setState(second, behaviours.hang);
    await pause(3300);
    expect(fn.names()).toEqual([second]);
    fn.setLoad(second, {});
    await expect.poll(() => fn.seen.size).toBe(3);
  });

  test('spreads min over its AZs, follows the calls, and takes another AZ when one is full', async ({ expect }) => {
    const fn = await site(expect, 'zones', { azs: ['x', 'y', 'z'], inventory: { vcpu: 2 } });
    const counts = () => fn.hosts.map(({ assignments }) => assignments.filter(({ remove }) => !remove).length);
    await fn.deploy({ azs: ['x', 'y'], scale: { min: 2, max: 9 } });
    await expect.poll(counts).toEqual([1, 1, 0]);
    fn.queue(3, 'y');
    await expect.poll(counts).toEqual([1, 2, 0]);
    fn.queue(9, 'y');
    await expect
      .poll(fn.status)
      .toMatchObject({ ready: 4, replicas: 5, reason: expect.stringContaining('waits for room') });
    expect(counts()).toEqual([2, 2, 0]);
    fn.queue(0, 'y');
    await fn.deploy({ azs: ['z'], scale: { min: 1, max: 9 } });
    await expect.poll(counts).toEqual([0, 0, 1]);
  });

  test('leaves an AZ that its spec forbids, although the version that does so fails', async ({ expect }) => {
    const fn = await site(expect, 'narrow', { azs: ['x', 'y'] });
    await fn.deploy({ azs: ['x'], scale: { min: 1 } });
    await fn.ready(1);
    await fn.deploy({ azs: ['y'], scale: { min: 1 }, command: ['crash'] });
    await expect.poll(fn.versions).toEqual(['2 Failed', '1 Serving']);
    await expect.poll(fn.vms).toMatchObject([{ spec: { command: ['serve'] }, status: { az: 'y' } }]);
  });

  for (const [name, quota] of [
    ['free', undefined],
    ['tight', { vcpu: 1 }],
  ])
    test(`replaces a replica on a silent host, and drains the surplus on its return (${name} quota)`, async ({
      expect,
    }) => {
      const fn = await site(expect, `silent-${name}`, { azs: ['a', 'a'], quota });
      await fn.deploy({ scale: { min: 1 } });
      await fn.ready(1);
      const lost = fn.hosts.findIndex(({ assignments }) => assignments.length > 0);
      fn.hosts[lost].stop();
      await expect.poll(() => fn.hosts[1 - lost].assignments).toHaveLength(1);
      await fn.ready(1);
      fn.reconnect(lost);
      await expect.poll(() => fn.hosts[lost].revision).toBeGreaterThan(0);
      await expect.poll(() => fn.hosts[lost].assignments).toEqual([]);
      await expect.poll(fn.vms).toMatchObject([{ status: { host: `silent-${name}-${1 - lost}` } }]);
    });

  test('leaves a draining host, also with nowhere to go, and a host that is removed', async ({ expect }) => {
    const fn = await site(expect, 'drain', { azs: ['a', 'a', 'a'] });
    const hostOf = async () => (await fn.vms()).map(({ status }) => status.host);
    await fn.deploy({ scale: { min: 1 } });
    await fn.ready(1);
    const [first] = await hostOf();
    expect((await call('POST', `/hosts/${first}/drain`, { body: {} })).status).toBe(200);
    await expect.poll(hostOf).not.toContain(first);
    const [second] = await hostOf();
    expect((await call('DELETE', `/hosts/${second}?force=true`)).status).toBe(204);
    await expect.poll(hostOf).toEqual([expect.not.stringMatching(second)]);
    await fn.ready(1);
    const [third] = await hostOf();
    await call('POST', `/hosts/${third}/drain`, { body: {} });
    await expect
      .poll(async () => (await call('GET', `/hosts/${third}/drain`)).body)
      .toMatchObject({
        moving: [],
        blocking: [],
      });
    expect((await fn.status()).reason).toContain('cordoned');
  });

  test('drains its replicas when deleted, and is not the pool of a later function of that name', async ({ expect }) => {
    const fn = await site(expect, 'gone');
    const { status } = await fn.deploy({ scale: { min: 1 } });
    await fn.ready(1);
    const [name] = fn.names();
    fn.setLoad(name, { inFlight: 1 });
    expect((await call('DELETE', fn.path)).status).toBe(204);
    expect((await fn.deploy()).status.id).not.toBe(status.id);
    await expect.poll(fn.assignments).toMatchObject([{ remove: true, serving: { drainMs: 900_000 } }]);
    expect(await fn.status()).toMatchObject({ replicas: 0 });
    fn.setLoad(name, {});
    await expect.poll(fn.vms).toEqual([]);
  });

  test('has hosts keep its snapshot until a secret or the spec changes, and returns to those hosts', async ({
    expect,
  }) => {
    const fn = await site(expect, 'snap', { azs: ['a', 'a'] });
    const putSecret = (value) => call('PUT', '/projects/snap/secrets/s', { body: { spec: { data: { k: value } } } });
    const spec = { snapshot: true, secrets: [{ name: 's', key: 'k', env: 'K' }] };
    const [, host] = fn.hosts;
    await putSecret('one');
    await call('POST', '/hosts/snap-0/cordon', { body: {} });
    await fn.deploy(spec);
    fn.queue(1);
    await fn.ready(1);
    const key = host.assignments[0].instance.launch.serve.snapshot;
    fn.queue(0);
    fn.setLoad(fn.names()[0], LONG_IDLE);
    await expect.poll(fn.vms).toEqual([]);
    await call('POST', '/hosts/snap-0/uncordon', { body: {} });
    await fn.deploy({ ...spec, scale: { max: 2 } });
    fn.queue(1);
    await expect.poll(() => host.assignments).toMatchObject([{ instance: { launch: { serve: { snapshot: key } } } }]);
    expect(fn.hosts.map(({ snapshots }) => snapshots)).toEqual([[], [key]]);
    await putSecret('two');
    await expect.poll(() => host.snapshots).not.toContain(key);
    const [second] = host.snapshots;
    await fn.deploy({ ...spec, env: { A: 'b' } });
    await expect.poll(() => host.snapshots).not.toContain(second);
    expect(host.snapshots).toHaveLength(1);
    await call('DELETE', fn.path);
    await expect.poll(() => host.snapshots).toEqual([]);
  });
});

test('a new leader adopts replicas, stops none that it has not heard of, and idles them out', async ({ expect }) => {
  const fn = await site(expect, 'adopt');
  await fn.deploy({ scale: { idle: '1s' } });
  fn.queue(1);
  await fn.ready(1);
  fn.reportsLoad = false;
  await expect.poll(() => fn.hosts[0].answers).toBeGreaterThan(fn.hosts[0].answers);
  demands.clear();
  const { revision, assignments } = fn.hosts[0];
  const names = fn.names();
  await appliance.stop();
  await appliance.start();
  fn.reconnect(0, { held: { revision, assignments } });
  await expect.poll(fn.names).toEqual(names);
  await pause(1600);
  expect(fn.names()).toEqual(names);
  Object.assign(fn, { reportsLoad: true, load: LONG_IDLE });
  await expect.poll(fn.vms).toEqual([]);
  expect(fn.seen.size).toBe(1);
});

test('a restore keeps the replicas that it knows, and has hosts remove the others, which are no strays', async ({
  expect,
}) => {
  const fn = await site(expect, 'restore');
  await fn.deploy({ scale: { min: 2 } });
  await fn.ready(2);
  const backup = await takeBackup(appliance);
  const [kept, crashed] = fn.names();
  fn.setState(crashed, behaviours.crash);
  await expect.poll(() => fn.seen.size === 3 && fn.assignments().length).toBe(2);
  const { revision, assignments } = fn.hosts[0];
  const known = [...fn.seen];
  await loseCluster(appliance);
  await restoreFrom(appliance, backup);
  fn.reconnect(0, { held: { revision, assignments } });
  await expect.poll(() => fn.seen.size).toBe(4);
  await fn.ready(2);
  expect(fn.names().filter((name) => known.includes(name))).toEqual([kept]);
  expect(await client.hosts.strays('restore-0')).toEqual([]);
});
