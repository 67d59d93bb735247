import { Metadata } from '@grpc/grpc-js';
import { describe, test, vi } from 'vitest';
import { logsMethod } from '../src/rpc/contract.js';
import { serveRpc } from '../src/rpc/transport.js';
import { Notifier, pause } from '../src/runtime/waiting.js';
import { startAppliance } from './support/appliance.js';
import { loseCluster, restoreFrom, takeBackup } from './support/lost-cluster.js';
import { layer, writeLayout } from './support/oci.js';
import { startRegistry } from './support/registry.js';
import { freshAddress, suiteScope, tempDir } from './support/scope.js';
import { addHost, connectHost } from './support/scripted-host.js';
import { startWeightsServer } from './support/weights-server.js';

// The tests say how many calls wait. All else is a real appliance.
const demands = new Map();
const backlog = { changed: new Notifier(), read: () => [...demands.values()] };
vi.mock('../src/control/control.js', async (original) => {
  const { startControl } = await original();
  return {
    startControl: (options) => {
      stored = (table, id) => options.view.get(table, id)?.row;
      return startControl({ ...options, backlog });
    },
  };
});
let stored;

const scope = suiteScope();
vi.setConfig({ maxConcurrency: 10 });
const appliance = await startAppliance(scope, {
  hostTimeout: '30s',
  moveLease: '3s',
  etcd: { heartbeat: '50ms', election: '500ms' },
});
const { client, call, issuer } = appliance;
const CARDS = { big: 'nvidia-h200', small: 'nvidia-l40s' };
for (const [name, gpuType] of Object.entries(CARDS))
  await client.flavors.put(name, { spec: { vcpu: 1, ram: '128Mi', gpu: 1, gpuType } });

/** Long enough for the controller to look again, to show that it does nothing. */
const settle = () => pause(1200);
const IDLE = { idleMs: 60_000 };

/** What a replica does is its last argument. */
const behaviours = {
  crash: { phase: 'exited', exitCode: 3, console: ['out of memory'] },
  hang: { phase: 'running', ready: false },
  fetch: { phase: 'booting', reason: 'fetching weights: 40%' },
};

/** A project with a host of its own, which has `cards`. */
async function site(expect, project, cards = [], { quota = undefined, inventory: more = {} } = {}) {
  await client.projects.put(project, { spec: { quota } });
  const gpus = cards.map((card, index) => ({ type: CARDS[card], address: `0000:1${index}:00.0`, numaNode: 0 }));
  const inventory = { gpus, ...more };
  const [loads, states] = [new Map(), new Map()];
  const nameOf = ({ instance }) => instance.launch.hostname;
  const script = (host) =>
    Object.assign(host, {
      stateOf(each) {
        self.seen.add(nameOf(each));
        const behaviour = behaviours[each.instance.launch.command.at(-1)];
        return states.get(nameOf(each)) ?? behaviour ?? { phase: 'running', ready: true };
      },
      loadOf: (each) => loads.get(nameOf(each)) ?? {},
      holds: (each) => loads.get(nameOf(each))?.inFlight > 0,
    });
  const pathOf = (name) => `/projects/${project}/models/${name}`;
  const self = {
    pathOf,
    seen: new Set(),
    host: undefined,
    profile: (flavor = 'tiny', behaviour = 'serve', more = {}) => ({
      engine: 'openai',
      image: 'busybox',
      flavor,
      args: [behaviour],
      hostSelector: { project },
      ...more,
    }),
    put: (name, spec, options?) => call('PUT', pathOf(name), { body: { spec }, ...options }),
    async deploy(name, spec) {
      const { status, body } = await self.put(name, spec);
      expect(status, body.detail).toBeLessThan(300);
      return body;
    },
    apply: (specs) =>
      client.apply(Object.entries(specs).map(([name, spec]) => ({ kind: 'Model', project, name, spec }))),
    status: async (name) => (await call('GET', pathOf(name))).body.status,
    shows: (name, status) => expect.poll(() => self.status(name)).toMatchObject(status),
    ready: (name, count) => self.shows(name, { ready: count, replicas: count }),
    poolOf: (name) => stored('models', `${project}/${name}`).internal.pool,
    running: (name = '') =>
      self.host.assignments.filter((each) => each.instance?.stop === false && nameOf(each).startsWith(name)),
    names: (name?) => self.running(name).map(nameOf).sort(),
    labels: (name?) =>
      self.names(name).map((each) => stored('microvms', `${project}/${each}`)?.internal.replica.profile),
    profiles: (name?) =>
      self
        .labels(name)
        .map((each) => each?.name)
        .sort(),
    queue(name, calls, pool = self.poolOf(name)) {
      demands.set(pool, { pool, dc: 'a', calls });
      backlog.changed.notify();
    },
    setLoad(name, load) {
      loads.set(name, load);
      self.host.obey();
    },
    setState(name, state) {
      states.set(name, state);
      self.host.obey();
    },
    reconnect() {
      const { credential, revision, assignments } = self.host;
      self.host.stop();
      const first = { held: { revision, assignments } };
      self.host = Object.assign(script(connectHost(scope, appliance, credential, inventory, first)), { credential });
    },
  };
  self.host = script(await addHost(scope, appliance, project, inventory, { labels: { project } }));
  return self;
}

/** A site with one card, whose ComfyUI members each have a checkpoint. A replica that has `bad.safetensors` fails. */
async function studio(expect, project) {
  const self = await site(expect, project, ['big']);
  const server = await startWeightsServer(scope, { plainHttp: true });
  await client.registries.put(project, { spec: server.registry });
  const { stateOf } = self.host;
  self.host.stateOf = (each) =>
    each.instance.launch.weights.bytes >= 100 ? { phase: 'failed', reason: 'wrong checksum' } : stateOf(each);
  const member = (file, more = {}) => ({
    profiles: [self.profile('big', 'serve', { engine: 'comfyui' })],
    weights: [{ ...server.add(file, file === 'bad' ? 'x'.repeat(100) : file), to: `checkpoints/${file}.safetensors` }],
    comfyui: { environment: 'art' },
    scale: { min: 1 },
    ...more,
  });
  return { ...self, member };
}

describe.concurrent('the catalogue', () => {
  test('refuses a model that is wrong, and names the field', async ({ expect }) => {
    const { put, deploy, profile, seen } = await site(expect, 'admit');
    await deploy('taken', { aliases: ['known'], profiles: [profile()] });
    const one = (more) => ({ profiles: [profile('tiny', 'serve', more)] });
    const refusals = [
      [{ profiles: [profile(), profile('huge')] }, 'spec.profiles[1].flavor'],
      [{ profiles: [profile(), profile()] }, 'spec.profiles[1].name'],
      [{ profiles: [profile('big'), profile('small')] }, 'spec.profiles[0]'],
      [one({ image: 'nothing' }), 'spec.profiles[0].image'],
      [one({ secrets: [{ name: 'none', key: 'k', env: 'K' }] }), 'spec.profiles[0].secrets[0]'],
      [one({ env: { WEFT_ENGINE_KEY: 'mine' } }), 'spec.profiles[0].env'],
      [one({ args: ['x'.repeat(70_000)] }), 'spec.profiles[0]'],
      [one({ engine: 'vllm' }), 'spec.weights'],
      [one({ engine: 'comfyui' }), 'spec.comfyui'],
      [{ ...one(), comfyui: {} }, 'spec.profiles[0].engine'],
      [{ ...one(), weights: [{ volume: 'none' }] }, 'spec.weights[0].volume'],
      [{ ...one(), azs: ['nowhere'] }, 'spec.azs'],
      [{ ...one(), aliases: ['fine', 'taken'] }, 'spec.aliases[1]'],
      [{ ...one(), aliases: ['known'] }, 'spec.aliases[0]'],
      [{ ...one(), aliases: ['new'] }, 'spec.aliases[0]'],
      [{ ...one(), fallbacks: ['taken', 'new'] }, 'spec.fallbacks[1]'],
    ];
    for (const [spec, field] of refusals) {
      const { status, body } = await put('new', spec);
      expect([status, body.errors?.[0].field], body.detail).toEqual([422, field]);
    }
    expect(await put('known', one())).toMatchObject({ status: 422, body: { errors: [{ field: 'name' }] } });
    const { status } = await deploy('new', { profiles: [profile('big'), profile()], fallbacks: ['later'] });
    expect(status).toMatchObject({ phase: 'Idle', reason: 'no replica runs, and a call starts one' });
    await deploy('new', one({ args: ['other'] }));
    await settle();
    expect(seen.size).toBe(0);
  });

  test('lets one apply hand an alias over, in any order', async ({ expect }) => {
    const { apply, profile } = await site(expect, 'alias');
    const profiles = [profile()];
    await apply({ one: { profiles, aliases: ['best'], fallbacks: ['two'] }, two: { profiles } });
    await apply({ two: { profiles, aliases: ['best'] }, one: { profiles } });
    await expect(apply({ one: { profiles, aliases: ['best'] } })).rejects.toThrow('is an alias of model two');
  });

  test('leaves every write to an external model to admins, also a repeated one', async ({ expect }) => {
    const { put, pathOf, profile } = await site(expect, 'grants');
    const token = await issuer.sign({ sub: 'ann', groups: ['weft:project:grants:admin'] });
    const asAdmin = await issuer.sign({ sub: 'ann', groups: ['weft:admin'] });
    const [hosted, external] = [{ profiles: [profile()] }, { external: { url: `https://${freshAddress()}/v1` } }];
    const headers = { 'idempotency-key': 'once' };
    expect((await put('own', hosted, { token })).status).toBe(201);
    expect((await put('far', external, { token: asAdmin, headers })).status).toBe(201);
    const apply = (name, spec) =>
      call('POST', '/apply', { token, body: { records: [{ kind: 'Model', project: 'grants', name, spec }] } });
    const refused = await Promise.all([
      put('new', external, { token }),
      put('new', { peer: { name: 'other', model: 'a/b' } }, { token }),
      put('own', external, { token }),
      put('far', hosted, { token }),
      put('far', external, { token, headers }),
      call('PUT', pathOf('far'), { token, body: { spec: external, labels: { a: 'b' } } }),
      call('DELETE', pathOf('far'), { token }),
      apply('new', external),
      apply('far', hosted),
    ]);
    expect(refused.map(({ status }) => status)).toEqual(refused.map(() => 403));
    expect((await call('GET', `${pathOf('far')}/logs`, { token })).status).toBe(409);
    expect((await call('DELETE', pathOf('own'), { token })).status).toBe(204);
  });

  test('pins each image once, and keeps what a model names from being deleted', async ({ expect }) => {
    const { deploy, profile, running, pathOf } = await site(expect, 'pins');
    const registry = await startRegistry(scope);
    await client.registries.put('local', { spec: { host: registry.host, plainHttp: true } });
    const push = (tag, content) =>
      registry.push(writeLayout(tempDir(scope), { layers: [layer([{ name: 'a', content }])] }), `engine:${tag}`);
    const digests = await Promise.all([push(1, 'one'), push(2, 'two')]);
    await client.flavors.put('pinned', { spec: { vcpu: 1, ram: '128Mi' } });
    await client.secrets('pins').put('key', { spec: { data: { k: 'v' } } });
    await client.volumes('pins').put('tuned', { spec: { size: '1Gi' } });
    const [one, two] = [1, 2].map((tag) => ({ image: `${registry.host}/engine:${tag}` }));
    const profiles = [
      profile('big', 'serve', { ...one, weights: [{ volume: 'tuned' }] }),
      profile('pinned', 'serve', { ...two, secrets: [{ name: 'key', key: 'k', env: 'K' }] }),
    ];
    await deploy('chat', { profiles });
    await push(2, 'three');
    await deploy('chat', { profiles: profiles.toReversed() });
    const paths = ['/flavors/pinned', '/projects/pins/secrets/key', '/projects/pins/volumes/tuned'];
    for (const path of paths) expect((await call('DELETE', path)).body.detail).toMatch(/in use by model pins\/chat$/);
    await deploy('chat', { profiles, scale: { min: 1 } });
    await expect.poll(() => running()[0]?.instance.launch.source.digest).toBe(digests[1]);
    await call('DELETE', pathOf('chat'));
    for (const path of paths) await expect.poll(async () => (await call('DELETE', path)).status).toBe(204);
  });

  test('gives a model that joins an environment the pins of its members, and shows its weights', async ({ expect }) => {
    const { deploy, profile } = await site(expect, 'moved');
    const [registry, server] = await Promise.all([
      startRegistry(scope),
      startWeightsServer(scope, { plainHttp: true }),
    ]);
    await client.registries.put('moved', { spec: { host: registry.host, plainHttp: true } });
    await client.registries.put('hub', { spec: server.registry });
    const publish = async (name, content) => {
      await registry.push(writeLayout(tempDir(scope), { layers: [layer([{ name: 'a', content }])] }), 'comfy:1');
      const weights = [server.addRepository('acme/art', { 'base.safetensors': content })];
      const profiles = [profile('tiny', 'serve', { engine: 'comfyui', image: `${registry.host}/comfy:1` })];
      return (await deploy(name, { profiles, weights, comfyui: { environment: 'art' } })).status.weights;
    };
    const shown = await publish('one', 'old');
    expect(shown).toEqual([
      { huggingFace: 'acme/art', commit: expect.stringMatching(/^[0-9a-f]{40}$/), files: 1, bytes: 3 },
    ]);
    expect(await publish('two', 'newer')).toEqual(shown);
  });
});

describe.concurrent("a model's pool", () => {
  test('takes profiles in order, and restarts nothing for a change that touches no replica', async ({ expect }) => {
    const { deploy, profile, profiles, labels, names, ready, running, seen } = await site(expect, 'order', [
      'small',
      'big',
    ]);
    const [big, small] = [profile('big'), profile('small')];
    await deploy('chat', { profiles: [big, small], scale: { min: 1 } });
    await ready('chat', 1);
    expect(profiles()).toEqual(['big']);
    expect(running()[0].instance.launch).toMatchObject({
      env: { PORT: '8000', WEFT_MODEL: 'order/chat' },
      serve: { port: 8000, keyVariable: 'WEFT_ENGINE_KEY' },
    });
    await deploy('chat', { profiles: [big, profile('small', 'other')], scale: { min: 1 } });
    await deploy('chat', { profiles: [big, small], scale: { min: 2 } });
    await ready('chat', 2);
    const before = names();
    await deploy('chat', {
      aliases: ['talk'],
      profiles: [{ ...small, priority: 1 }, profile(), { ...big, name: 'fast', weight: 5 }],
      scale: { min: 2, max: 3, concurrency: 2, idle: '1h' },
      timeout: '1m',
    });
    await expect.poll(profiles).toEqual(['fast', 'small']);
    expect(labels()).toContainEqual({ name: 'fast', engine: 'openai', priority: 0, weight: 5, model: 'order/chat' });
    await settle();
    expect([...seen].sort()).toEqual(before);
    expect(running().map(({ serving }) => serving.concurrency)).toEqual([2, 2]);
    await deploy('chat', { profiles: [small, profile()], scale: { min: 2 } });
    await expect.poll(profiles).toEqual(['small', 'tiny']);
    expect(seen.size).toBe(3);
  });

  test('waits for a card, and takes whichever gets free first', async ({ expect }) => {
    const { deploy, profile, profiles, shows, ready } = await site(expect, 'waits', ['big', 'small']);
    await client.projects.put('rival', { spec: {} });
    for (const flavor of ['big', 'small'])
      await client
        .microvms('rival')
        .put(flavor, { spec: { image: 'busybox', flavor, hostSelector: { project: 'waits' } } });
    await deploy('chat', { profiles: [profile('big'), profile('small')], scale: { min: 1 } });
    await shows('chat', { phase: 'Starting', reason: expect.stringContaining('waits for room') });
    await call('DELETE', '/projects/rival/microvms/small');
    await ready('chat', 1);
    expect(profiles('chat')).toEqual(['small']);
  });

  test('passes over a profile that is over quota, and one that fails', async ({ expect }) => {
    const quota = { gpus: { [CARDS.big]: 0, [CARDS.small]: 1 } };
    const { deploy, profile, profiles, shows, seen } = await site(expect, 'passes', ['big', 'small'], { quota });
    await deploy('chat', { profiles: [profile('big'), profile('small', 'crash'), profile()], scale: { min: 1 } });
    await shows('chat', { phase: 'Ready', reason: expect.stringMatching(/^profile small failed: .*out of memory/) });
    expect(profiles()).toEqual(['tiny']);
    expect(seen.size).toBe(2);
  });

  test('rolls only the replicas that a change touches, and gives up a bad change', async ({ expect }) => {
    const { deploy, profile, names, labels, ready, shows, running } = await site(expect, 'rolls', ['big', 'small']);
    const change = (behaviour) =>
      deploy('chat', { profiles: [profile('big', behaviour), profile('small')], scale: { min: 2 } });
    const commands = () =>
      running()
        .map(({ instance }) => instance.launch.command[0])
        .sort();
    await change('serve');
    await ready('chat', 2);
    const untouched = names()[labels().findIndex(({ name }) => name === 'small')];
    await change('crash');
    await shows('chat', { ready: 2, reason: expect.stringMatching(/^the latest change failed.*out of memory/) });
    expect(commands()).toEqual(['serve', 'serve']);
    await change('better');
    await expect.poll(commands).toEqual(['better', 'serve']);
    await ready('chat', 2);
    await expect.poll(async () => (await client.models('rolls').get('chat')).status.reason).toBeUndefined();
    expect(names()).toContain(untouched);
  });

  test('keeps its replica when the only profile that works is removed', async ({ expect }) => {
    const { deploy, profile, names, ready, shows } = await site(expect, 'keeps');
    const broken = profile('tiny', 'crash', { name: 'broken' });
    await deploy('chat', { profiles: [profile(), broken], scale: { min: 1 } });
    await ready('chat', 1);
    const before = names();
    await deploy('chat', { profiles: [broken], scale: { min: 1 } });
    await shows('chat', { ready: 1, replicas: 1, reason: expect.stringMatching(/^the latest change failed/) });
    await expect.poll(names).toEqual(before);
  });

  test('says what a starting replica does, and counts no download as start time', async ({ expect }) => {
    const address = freshAddress();
    const { deploy, profile, names, shows, setState, host, pathOf } = await site(expect, 'starts', [], {
      inventory: { address },
    });
    const logs = (stream) => {
      stream.sendMetadata(new Metadata());
      stream.write({ data: Buffer.from('loading\n') });
      stream.end();
    };
    const tls = { ca: appliance.ca, ...host.credential };
    scope.add(
      await serveRpc('logs', { address, port: 7446 }, tls, (server) =>
        server.addService({ logs: logsMethod }, { logs }),
      ),
    );
    const spec = { profiles: [profile('tiny', 'fetch')], scale: { min: 1 } };
    await deploy('chat', { ...spec, startTime: '1s' });
    await shows('chat', {
      phase: 'Starting',
      reason: expect.stringMatching(/starting on starts: fetching weights: 40%$/),
    });
    const [name] = names();
    await pause(2500);
    await deploy('chat', spec);
    setState(name, behaviours.hang);
    await shows('chat', { phase: 'Starting', reason: `the engine of replica ${name} is loading, or not healthy` });
    expect((await call('GET', `${pathOf('chat')}/logs`)).text).toBe(`${name} loading\n`);
    setState(name, { phase: 'failed', reason: 'model.gguf has the wrong checksum' });
    await shows('chat', { phase: 'Failing', reason: expect.stringContaining('model.gguf has the wrong checksum') });
  });

  test('gets the card of an idle replica for any profile, but not of one that is busy or at min', async ({
    expect,
  }) => {
    const models = await site(expect, 'shares', ['big', 'small', 'small']);
    const { deploy, profile, profiles, names, ready, queue, setLoad, shows } = models;
    await deploy('held', { profiles: [profile('big')], scale: { min: 1 } });
    await deploy('busy', { profiles: [profile('small')] });
    const { hostSelector } = profile();
    const fn = await client
      .functions('shares')
      .put('fn', { spec: { image: 'busybox', flavor: 'small', port: 80, hostSelector } });
    queue('busy', 1);
    queue('fn', 1, fn.status.id);
    await expect.poll(names).toHaveLength(3);
    const [busy, called, held] = names();
    setLoad(held, IDLE);
    setLoad(busy, { inFlight: 1 });
    setLoad(called, IDLE);
    queue('busy', 0);
    await deploy('new', { profiles: [profile('big'), profile('small')] });
    queue('new', 1);
    await shows('new', { reason: expect.stringContaining('waits for room') });
    await settle();
    expect(names()).toEqual([busy, called, held]);
    queue('fn', 0, fn.status.id);
    await ready('new', 1);
    expect(profiles('new')).toEqual(['small']);
    const [newcomer] = names('new');
    expect(names()).toEqual([busy, held, newcomer]);
    queue('new', 0);
    setLoad(newcomer, IDLE);
    queue('fn', 1, fn.status.id);
    await expect.poll(names).toEqual([busy, expect.stringMatching(/^fn-/), held]);
  });

  test('gives a replica its weights, its volume and all its GPUs, and keeps it when a token changes', async ({
    expect,
  }) => {
    const { deploy, put, profile, running, ready, shows, seen } = await site(expect, 'loads', ['big', 'big'], {
      inventory: { weightCache: '1Mi' },
    });
    const server = await startWeightsServer(scope, { plainHttp: true });
    await client.registries.put('weights', { spec: server.registry });
    await client.flavors.put('two', { spec: { vcpu: 1, ram: '128Mi', gpu: 2, gpuType: CARDS.big } });
    await client.volumes('loads').put('tuned', { spec: { size: '1Gi' } });
    for (const name of ['old', 'new']) await client.secrets('loads').put(name, { spec: { data: { token: name } } });
    const profiles = [profile('two', '--enforce-eager', { engine: 'vllm' })];
    expect(
      (await put('chat', { profiles, weights: [server.add('huge', Buffer.alloc(2 ** 21))] })).body.detail,
    ).toContain('weights.cache');
    const repository = server.addRepository('acme/tiny', { 'config.json': '{}' });
    const withToken = (name) =>
      deploy('chat', {
        profiles,
        weights: [{ ...repository, token: { name, key: 'token' } }, { volume: 'tuned' }],
        scale: { min: 1 },
      });
    await withToken('old');
    await shows('chat', { phase: 'Failing', reason: 'volume tuned is empty: no microVM has written to it yet' });
    const tuner = {
      image: 'busybox',
      flavor: 'tiny',
      hostSelector: { project: 'loads' },
      volumes: [{ name: 'tuned', path: '/out' }],
    };
    await client.microvms('loads').put('tuner', { spec: tuner });
    await expect.poll(() => seen.size).toBe(1);
    await call('DELETE', '/projects/loads/microvms/tuner');
    await ready('chat', 1);
    const { entrypoint, command, ...launch } = running('chat')[0].instance.launch;
    expect([...entrypoint.args, ...command].join(' ')).toBe(
      'vllm serve /weights --host 0.0.0.0 --port 8000 --served-model-name=loads/chat --enforce-eager --tensor-parallel-size 2',
    );
    expect(launch).toMatchObject({ weights: { bytes: 2 }, volumes: [{ path: '/volumes/tuned', readOnly: true }] });
    await client.tasks('loads').put('again', { spec: tuner });
    await expect
      .poll(async () => (await client.tasks('loads').get('again')).status.reason)
      .toBe('it waits for volume tuned, which is in use by model chat');
    expect((await call('DELETE', '/projects/loads/secrets/old')).status).toBe(409);
    await withToken('new');
    expect((await call('DELETE', '/projects/loads/secrets/old')).status).toBe(204);
    await settle();
    expect(seen.size).toBe(2);
  });

  test('is ready for a new member of an environment only once a replica has its files', async ({ expect }) => {
    const { deploy, profile, ready, shows, labels, running, host, pathOf } = await site(expect, 'joins');
    const server = await startWeightsServer(scope, { plainHttp: true });
    await client.registries.put('checkpoints', { spec: server.registry });
    const member = (name) => ({
      profiles: [profile('tiny', 'serve', { engine: 'comfyui' })],
      weights: [{ ...server.add(name, name), to: `checkpoints/${name}.safetensors` }],
      comfyui: { environment: 'art' },
      scale: { min: 1 },
    });
    await deploy('one', member('one'));
    await ready('one', 1);
    const { stateOf } = host;
    const { id } = running()[0].instance;
    host.stateOf = (each) => (each.instance.id === id ? stateOf(each) : { phase: 'failed', reason: 'wrong checksum' });
    expect((await deploy('two', member('two'))).status).toMatchObject({ phase: 'Starting', ready: 0 });
    await shows('two', { phase: 'Failing', reason: expect.stringContaining('wrong checksum') });
    await ready('one', 1);
    await call('DELETE', pathOf('two'));
    host.stateOf = stateOf;
    await deploy('two', member('two'));
    await expect.poll(labels).toMatchObject([{ members: ['one', 'two'] }]);
    await ready('two', 1);
    expect(running()[0].instance.launch.weights.bytes).toBe(6);
  });

  test('goes at once with its model, while its replica finishes its calls', async ({ expect }) => {
    const { deploy, profile, names, ready, setLoad, poolOf, pathOf } = await site(expect, 'drains');
    await deploy('chat', { profiles: [profile()], scale: { min: 1 } });
    await ready('chat', 1);
    const [[name], pool] = [names(), poolOf('chat')];
    const phases = async () =>
      (await call('GET', '/projects/drains/microvms')).body.items.map(({ status }) => status.phase);
    setLoad(name, { inFlight: 1 });
    await call('DELETE', pathOf('chat'));
    expect(stored('pools', pool)).toBeUndefined();
    await expect.poll(phases).toEqual(['Stopping']);
    setLoad(name, IDLE);
    await expect.poll(phases).toEqual([]);
  });

  test('is shared by the models of a ComfyUI environment, as they come and go', async ({ expect }) => {
    const { deploy, apply, profile, names, labels, ready, shows, queue, poolOf, pathOf, running, seen } = await site(
      expect,
      'comfy',
    );
    const member = (environment, behaviour = 'serve') => ({
      profiles: [profile('tiny', behaviour, { engine: 'comfyui' })],
      comfyui: { environment, checkpoint: 'base.safetensors' },
    });
    await deploy('one', member('art'));
    queue('one', 1);
    await ready('one', 1);
    expect(running()[0].config.values).toHaveProperty(['launch.py']);
    expect((await deploy('two', member('art'))).status).toMatchObject({ phase: 'Ready', ready: 1 });
    await expect.poll(labels).toMatchObject([{ members: ['one', 'two'] }]);
    const pool = poolOf('one');
    await deploy('two', member('other'));
    expect(poolOf('two')).not.toBe(pool);
    await shows('two', { phase: 'Idle', ready: 0 });
    const other = poolOf('two');
    await deploy('two', member('art'));
    expect([poolOf('two'), stored('pools', other)]).toEqual([pool, undefined]);
    expect(seen.size).toBe(1);

    await apply({ one: member('art', 'better'), two: member('art', 'better') });
    await expect.poll(() => running().map(({ instance }) => instance.launch.command.at(-1))).toEqual(['better']);
    await call('DELETE', pathOf('one'));
    await expect.poll(labels).toMatchObject([{ members: ['two'] }]);
    await ready('two', 1);
    expect(seen.size).toBe(2);
    await call('DELETE', pathOf('two'));
    await expect.poll(names).toEqual([]);
  });
});

describe.concurrent('a replica that works', () => {
  test('serves no member whose files it lacks, and stays through edits after a failed change', async ({ expect }) => {
    const { apply, deploy, member, ready, shows, labels } = await studio(expect, 'failed');
    await apply({ one: member('one'), two: member('two') });
    await ready('one', 1);
    expect((await deploy('two', member('bad'))).status).toMatchObject({ phase: 'Starting', ready: 0 });
    await shows('two', { phase: 'Failing', rollout: 'Failed' });
    await ready('one', 1);
    await expect.poll(labels).toMatchObject([{ members: ['one'] }]);
    const kept = { phase: 'Ready', rollout: 'Failed' };
    expect((await deploy('one', member('one', { aliases: ['first'] }))).status).toMatchObject(kept);
    expect((await deploy('three', member('one'))).status).toMatchObject(kept);
    expect((await deploy('two', member('bad', { startTime: '1h' }))).status.rollout).toBe('RollingOut');
  });

  test('stays when a member leaves its environment', async ({ expect }) => {
    const { apply, deploy, member, ready, labels, pathOf, seen, running, names, setState } = await studio(
      expect,
      'leaves',
    );
    await apply({ one: member('one'), two: member('two') });
    await ready('one', 1);
    await call('DELETE', pathOf('two'));
    const { status } = await deploy('one', member('one', { aliases: ['first'] }));
    expect([status.phase, status.rollout]).toEqual(['Ready', undefined]);
    await settle();
    expect([seen.size, labels()]).toMatchObject([1, [{ members: ['one'] }]]);
    setState(names()[0], behaviours.crash);
    await expect.poll(() => running().map(({ instance }) => instance.launch.weights.bytes)).toEqual([3]);
  });

  test('does not give way to a model that keeps failing', async ({ expect }) => {
    const { deploy, profile, queue, shows, ready, names, setLoad } = await site(expect, 'humble', ['big']);
    await deploy('bad', { profiles: [profile('big', 'crash')] });
    await deploy('good', { profiles: [profile('big')] });
    queue('bad', 1);
    await shows('bad', { phase: 'Failing' });
    queue('good', 1);
    await ready('good', 1);
    const before = names('good');
    queue('good', 0);
    setLoad(before[0], IDLE);
    await shows('bad', { reason: expect.stringContaining('waits for room') });
    await settle();
    expect(names()).toEqual(before);
    queue('bad', 0);
  });

  test('gives way while a change to its model waits for another card', async ({ expect }) => {
    const { deploy, profile, queue, ready, names, setLoad } = await site(expect, 'moves', ['big', 'small']);
    await deploy('held', { profiles: [profile('small')], scale: { min: 1 } });
    for (const name of ['old', 'new']) await deploy(name, { profiles: [profile('big')] });
    queue('old', 1);
    await ready('old', 1);
    queue('old', 0);
    setLoad(names('old')[0], IDLE);
    await deploy('old', { profiles: [profile('small')] });
    queue('new', 1);
    await ready('new', 1);
  });
});

describe.concurrent('a replica that nobody waits for', () => {
  test('gives way if it only proves a change, and does not take the quota back', async ({ expect }) => {
    const quota = { gpus: { [CARDS.big]: 1 } };
    const { deploy, profile, queue, ready, shows, names, setLoad } = await site(expect, 'proof', ['big'], { quota });
    for (const name of ['old', 'new']) await deploy(name, { profiles: [profile('big')] });
    queue('old', 1);
    await ready('old', 1);
    queue('old', 0);
    await deploy('old', { profiles: [profile('big', 'fetch')] });
    await shows('old', { ready: 0, reason: expect.stringContaining('fetching') });
    queue('new', 1);
    await ready('new', 1);
    queue('new', 0);
    setLoad(names('new')[0], { idleMs: 3_600_000 });
    await shows('old', { rollout: 'RollingOut', reason: expect.stringContaining('fetching') });
  });

  test('goes on fetching past its idle time, until another model needs the card', async ({ expect }) => {
    const { deploy, profile, queue, ready, names } = await site(expect, 'fetches', ['big']);
    await deploy('slow', { profiles: [profile('big', 'fetch')], scale: { idle: '1s' } });
    await deploy('new', { profiles: [profile('big')] });
    queue('slow', 1);
    await expect.poll(names).toHaveLength(1);
    const before = names();
    queue('slow', 0);
    await pause(2200);
    expect(names()).toEqual(before);
    queue('new', 1);
    await ready('new', 1);
  });
});

test('a new leader adopts the replicas of a model', async ({ expect }) => {
  const { deploy, profile, names, ready, shows, reconnect, setLoad, queue, seen } = await site(expect, 'restarts');
  await deploy('chat', { profiles: [profile()] });
  queue('chat', 1);
  await ready('chat', 1);
  demands.clear();
  const before = names();
  await appliance.stop();
  await appliance.start();
  reconnect();
  await deploy('chat', { profiles: [profile()], scale: { min: 2 } });
  await ready('chat', 2);
  await expect.poll(names).toEqual(expect.arrayContaining(before));
  await deploy('chat', { profiles: [profile()] });
  for (const name of names()) setLoad(name, { idleMs: 3_600_000 });
  await shows('chat', { phase: 'Idle' });
  expect(seen.size).toBe(2);
});

test('a restore keeps models, and its leader adopts their replicas', async ({ expect }) => {
  const { deploy, profile, names, ready, shows, reconnect, setLoad, queue, seen } = await site(expect, 'adopts');
  await deploy('chat', { profiles: [profile('big'), profile()] });
  queue('chat', 1);
  await ready('chat', 1);
  demands.clear();
  const before = names();
  const backup = await takeBackup(appliance);
  await loseCluster(appliance);
  await restoreFrom(appliance, backup);
  reconnect();
  await expect.poll(names).toEqual(before);
  await ready('chat', 1);
  setLoad(before[0], { idleMs: 3_600_000 });
  await shows('chat', { phase: 'Idle' });
  expect([...seen]).toEqual(before);
});
