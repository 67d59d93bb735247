import { beforeAll, describe, expect, test } from 'vitest';
import { Transport } from '../src/client/transport.js';
import { guestPathOf, weightSetOf } from '../src/control/weights.js';
import { shareDisk } from '../src/node-daemon/inventory.js';
import { Preparations } from '../src/node-daemon/preparations.js';
import { Supplier } from '../src/node-daemon/supplier.js';
import { weightsKeyOf } from '../src/resources/guest.js';
import { GiB } from '../src/resources/quantity.js';
import { isSafePath } from '../src/resources/weights.js';
import { engineKeyOf } from '../src/runtime/engine-keys.js';
import { Outbound } from '../src/runtime/outbound.js';
import { setupSteps } from '../src/vmm/guest-setup.js';
import { matches } from '../src/weights/hub.js';
import { WeightCache } from '../src/weights/weight-cache.js';
import { startAppliance } from './support/appliance.js';
import { eventually } from './support/eventually.js';
import { programs } from './support/programs.js';
import { suiteScope, tempDir } from './support/scope.js';
import { addHost } from './support/scripted-host.js';
import { startWeightsServer } from './support/weights-server.js';

const scope = suiteScope();

describe('rules of weights', () => {
  const pinned = (path, checksum = 'sha256:1', source = { url: 'x' }) => ({
    source,
    files: [{ path, url: `https://example.com/${Math.random()}`, bytes: 1, checksum }],
  });

  test('a set follows from its files alone, and has no two of one path', () => {
    const { id, files } = weightSetOf([pinned('b'), pinned('a'), pinned('b')]);
    expect(files.map(({ path }) => path)).toEqual(['a', 'b']);
    expect(weightSetOf([pinned('a'), pinned('b')]).id).toBe(id);
    expect(weightSetOf([pinned('a'), pinned('b', 'sha256:2')]).id).not.toBe(id);
    expect(weightSetOf([{ source: { volume: 'v' }, files: [] }])).toBeUndefined();
    expect(() => weightSetOf([pinned('a'), pinned('a', 'sha256:2')])).toThrow('two different files have the path "a"');
    expect(() => weightSetOf([pinned('a'), pinned('a/b')])).toThrow('both a file and a folder');
  });

  test('each source has its place in a replica', () => {
    const sources = [{ url: 'x' }, { huggingFace: 'a/b' }, { huggingFace: 'a/b', to: 'c' }, { volume: 'v', path: 'p' }];
    const paths = sources.map((source) => guestPathOf(pinned('f', '', source)));
    expect(paths).toEqual(['/weights/f', '/weights', '/weights/c', '/volumes/v/p']);
  });

  test("a server's file names cannot leave /weights, or a line of a script", () => {
    expect(['.gitattributes', 'a b/é (1).bin'].filter(isSafePath)).toHaveLength(2);
    const unsafe = [
      '',
      '/a',
      'a/',
      'a//b',
      '../a',
      'a/./b',
      'a\nb',
      'a\u2028b',
      'a"b',
      'a\\b',
      '<2>',
      'é'.repeat(128),
      `${'a/'.repeat(16)}a`,
    ];
    expect(unsafe.filter(isSafePath)).toEqual([]);
  });

  test.each([
    ['*.json', 'a/b.json', true],
    ['*Q4*.gguf', 'm-Q4_K.gguf', true],
    ['Q4/', 'Q4/m.gguf', true],
    ['a.bin', 'a-bin', false],
    ['ab*ba', 'aba', false],
    [`${'*a'.repeat(100)}b`, 'a'.repeat(1000), false],
  ])('pattern %#', (pattern, path, expected) => expect(matches(pattern, path)).toBe(expected));

  test('a cache that is asked for is taken off the scratch space, and must fit', async () => {
    const share = (more) => shareDisk({ capacity: {}, images: { cache: '1Mi' }, ...more }, tempDir(scope));
    const usual = await share({});
    const asked = await share({ weights: { cache: `${usual.weightBytes + GiB}B` } });
    expect(asked.weightBytes).toBe(usual.weightBytes + GiB);
    expect((usual.scratchBytes - asked.scratchBytes) / GiB).toBeCloseTo(1);
    await expect(share({ weights: { cache: `${10 * usual.weightBytes}B` } })).rejects.toThrow(
      /^weights.cache: .* is more than/,
    );
  });
});

describe('weights in a cluster', () => {
  let appliance, client, server;
  const hosts = {};

  beforeAll(async () => {
    [appliance, server] = await Promise.all([startAppliance(scope), startWeightsServer(scope)]);
    ({ client } = appliance);
    await client.registries.put('weights', { spec: server.registry });
    const add = async (name, az, inventory?) => {
      hosts[name] = await addHost(scope, appliance, name, inventory, { spec: { az } });
      hosts[name].guestState = { phase: 'running', ready: true };
    };
    await Promise.all([
      add('a1', 'a'),
      add('b1', 'b'),
      add('b2', 'b'),
      add('old', 'old', { weightCache: undefined }),
      add('small', 'small', { weightCache: '1Ki' }),
    ]);
  });

  const specOf = (weights, more?) => ({
    profiles: [{ engine: 'vllm', image: 'busybox', flavor: 'tiny' }],
    weights,
    ...more,
  });
  const put = (name, weights, more?) => client.models('acme').put(name, { spec: specOf(weights, more) });
  const replicasOf = (model) =>
    Object.entries(hosts).flatMap(([host, { assignments }]) =>
      assignments.flatMap(({ instance, remove }) =>
        instance?.launch.hostname.startsWith(`${model}-`) && !remove ? [{ host, ...instance }] : [],
      ),
    );
  const replicaOf = async (model) => {
    await eventually(() => replicasOf(model).length, 1);
    return replicasOf(model)[0];
  };
  const supplierOf = (host) => {
    const transport = new Transport({ servers: [appliance.origin], ca: appliance.ca }, { withoutSni: true });
    scope.defer(() => transport.close());
    return new Supplier(transport, () => ({ ca: appliance.ca, ...hosts[host].credential }));
  };
  const suppliesOf = ({ host, id }) => supplierOf(host).supplies(id, AbortSignal.timeout(30_000), true);

  test.concurrent('a gated repository is pinned to one commit, and its host gets its files, token and key', async () => {
    const contents = { 'config.json': '{}', 'a b/model.safetensors': 'tensors', 'README.md': 'no', 'z.json': '' };
    const repository = server.addRepository('acme/gated', contents, {
      token: 'hf_x',
      branch: 'refs/pr/1',
      pageSize: 2,
    });
    const open = { ...repository, revision: 'refs/pr/1', files: ['*.json', '*.safetensors'], to: 'base' };
    await expect(put('gated', [open])).rejects.toThrow(/spec.weights\[0\]: .* is gated/);
    const source = { ...open, token: { name: 'hub', key: 'token' } };
    await expect(put('gated', [source])).rejects.toThrow('spec.weights[0].token: there is no secret "hub"');
    const records = [
      { kind: 'Model', project: 'acme', name: 'gated', spec: specOf([source]) },
      { kind: 'Secret', project: 'acme', name: 'hub', spec: { data: { token: 'hf_x\n' } } },
    ];
    expect((await appliance.call('POST', '/apply', { body: { records } })).status).toBe(200);
    server.addRepository('acme/gated', { 'later.json': '{}' }, { token: 'hf_x', branch: 'refs/pr/1' });
    await put('gated', [source], { scale: { min: 1 }, azs: ['a'] });

    const replica = await replicaOf('gated');
    const [{ files }] = (await suppliesOf(replica)).weights;
    expect(files.map(({ path, bytes, checksum }) => [path, bytes, checksum.split(':')[0]])).toEqual([
      ['base/a b/model.safetensors', 7, 'sha256'],
      ['base/config.json', 2, 'git'],
      ['base/z.json', 0, 'git'],
    ]);
    await expect(suppliesOf({ ...replica, host: 'b1' })).rejects.toThrow('no such instance on this host');
    const key = engineKeyOf(appliance.pki.keyring, replica.id);
    expect(JSON.stringify(hosts.a1.assignments)).not.toMatch(new RegExp(`hf_x|${key}`));

    const options = { tools: await programs(), outbound: new Outbound(), maxBytes: GiB, inUse: () => [] };
    const weights = scope.add(await WeightCache.open(tempDir(scope), options));
    const config = { entrypoint: [], cmd: [], env: ['VLLM_API_KEY=known'], user: '', workdir: '' };
    const builtIn = new Map([['busybox', { disk: 'root', config }]]);
    const preparations = new Preparations({ builtIn, weights, supplier: supplierOf('a1') }, () => {});
    scope.defer(() => preparations.keep([]));
    preparations.keep([replica]);
    await eventually(() => preparations.resultOf(replica.id), expect.objectContaining({ engineKey: key }));
    expect(weights.held()).toEqual([weightsKeyOf(replica.launch)]);
    const steps = setupSteps(replica.launch, preparations.resultOf(replica.id), { nameservers: [] });
    expect(steps.filter((step) => String(step).startsWith('VLLM_API_KEY='))).toEqual([`VLLM_API_KEY=${key}`]);
    expect(steps.join(' ')).toContain('volume /dev/vdc /weights ro');
    const atCdn = server.requests.filter(({ host }) => server.cdn.endsWith(host));
    expect(new Set(atCdn.map(({ authorization }) => authorization))).toEqual(new Set([undefined]));
  });

  test.concurrent('a model keeps its commit until its revision changes', async () => {
    const repository = server.addRepository('acme/moving', { a: '1', b: '1' });
    await put('kept', [{ ...repository, files: ['a'] }]);
    server.addRepository('acme/moving', { a: '22', b: '22', c: '22' });
    const more = { scale: { min: 1 }, azs: ['a'] };
    const records = ['kept', 'fresh'].map((name) => ({
      kind: 'Model',
      project: 'acme',
      name,
      spec: specOf([repository], more),
    }));
    expect((await appliance.call('POST', '/apply', { body: { records } })).status).toBe(200);
    const replicas = await Promise.all(['kept', 'fresh'].map(replicaOf));
    expect(replicas.map(({ launch }) => launch.weights.bytes)).toEqual([2, 6]);
    server.addRepository('acme/moving', { c: '3' }, { branch: 'v2' });
    await expect(put('kept', [{ ...repository, files: ['c'] }])).rejects.toThrow('no file matches');
    await put('kept', [{ ...repository, files: ['c'], revision: 'v2' }]);
  });

  test.concurrent("each set that a project's replicas hold counts once against its quota", async () => {
    await client.projects.put('lean', { spec: { quota: { weights: '3Ki' } } });
    const models = client.models('lean');
    const start = (name, min) =>
      models.put(name, { spec: specOf([server.add(name, Buffer.alloc(2048))], { scale: { min }, azs: ['a'] }) });
    await start('within', 2);
    await eventually(() => replicasOf('within').length, 2);
    expect((await client.projects.get('lean')).status.used.weights).toBe('2Ki');
    await start('beyond', 1);
    const why = 'for weights is 3Ki: it uses 2Ki, and would use 4Ki';
    await eventually(async () => (await models.get('beyond')).status.reason, expect.stringContaining(why));
    await models.delete('within');
    await replicaOf('beyond');
  });

  test.concurrent('a source that cannot be used is refused at once, by its field', async () => {
    const file = server.add('fine', 'content');
    const repository = server.addRepository('acme/plain', { 'a.bin': 'a', '../up': 'b' });
    const crowd = Object.fromEntries(Array.from({ length: 513 }, (_, index) => [`${index}`, '']));
    const stranger = await startWeightsServer(scope);
    const elsewhere = stranger.add('x', 'x');
    const moved = server.add('moved', '', (_, response) => response.writeHead(302, { location: elsewhere.url }).end());
    const cases = [
      [{ ...file, url: `${server.origin}/files/absent?signature=hush` }, /\[1\]: [^?]*absent was not found \(404\)/],
      [{ ...file, url: `${server.origin}/files/` }, /\[1\].to: is required/],
      [{ ...file, url: file.url.replace('//', '//me:pw@') }, /\[1\].url: must not hold a user/],
      [{ ...file, url: file.url.replace('https', 'http') }, /\[1\]: .* without HTTPS/],
      [elsewhere, /\[1\]: .* is on an internal address/],
      [moved, /\[1\]: .* points to .* internal address/],
      [{ ...repository, endpoint: stranger.origin }, /\[1\]: .* is on an internal address/],
      [{ ...repository, huggingFace: 'acme/absent' }, /\[1\]: access to .* is denied/],
      [{ ...repository, revision: 'v9' }, /\[1\].revision: the repository has no such/],
      [{ ...repository, files: ['*.gguf'] }, /\[1\].files: no file matches.*"a.bin"/],
      [{ ...repository, files: ['a.bin', 'a.bi?'] }, /\[1\].files: no file matches "a.bi\?" \(only \* is/],
      [repository, /\[1\].files: .* cannot be used, "..\/up"/],
      [server.addRepository('acme/crowd', crowd), /\[1\].files: more than 512 files/],
      [{ ...server.add('other', 'x'), to: 'fine' }, /two different files have the path "fine"/],
    ];
    for (const [source, why] of cases) await expect(put('bad', [file, source]), String(why)).rejects.toThrow(why);
    expect(stranger.requests).toEqual([]);
    const busy = server.add('busy', '', (_, response) => response.writeHead(503).end());
    const { status, body } = await appliance.call('PUT', '/projects/acme/models/bad', {
      body: { spec: specOf([busy]) },
    });
    expect([status, body.detail]).toEqual([502, expect.stringContaining('spec.weights[0]: ')]);
  });

  test.concurrent('a file whose server states no size is measured, and only when it is first named', async () => {
    const source = server.add('stream', 'twelve bytes', (_, response, data) =>
      response.write(data, () => response.end()),
    );
    await put('stream', [source]);
    await put('stream', [source], { scale: { min: 1 }, azs: ['a'] });
    expect((await replicaOf('stream')).launch.weights.bytes).toBe(12);
    expect(server.requests.filter(({ path }) => path === '/files/stream')).toHaveLength(1);
  });

  test.concurrent('a host whose release is too old, or whose cache is too small, gets no replica', async () => {
    const reasonIn = async (az, bytes, name = az) => {
      await put(name, [server.add(name, Buffer.alloc(bytes))], { azs: [az], scale: { min: 1 } });
      return async () => (await client.models('acme').get(name)).status.reason;
    };
    await eventually(await reasonIn('old', 1), expect.stringContaining('with a release that cannot run models'));
    await expect(reasonIn('small', 2000, 'vast')).rejects.toThrow('of weights.cache in all');
    await reasonIn('small', 600, 'one');
    await replicaOf('one');
    await eventually(await reasonIn('small', 601, 'two'), expect.stringContaining('of weights.cache free'));
  });

  test.concurrent("a replica with a volume goes to the volume's host", async () => {
    await client.volumes('acme').put('tuned', { spec: { size: '16Mi' } });
    const volumes = [{ name: 'tuned', path: '/out' }];
    await client.microvms('acme').put('tuner', { spec: { image: 'busybox', flavor: 'tiny', az: 'b', volumes } });
    await eventually(async () => (await client.volumes('acme').get('tuned')).status.host, expect.any(String));
    const { host } = (await client.volumes('acme').get('tuned')).status;
    await client.microvms('acme').delete('tuner');
    await put('tuned', [{ volume: 'tuned' }], { scale: { min: 1 } });
    expect(await replicaOf('tuned')).toMatchObject({ host, launch: { volumes: [{ readOnly: true }] } });
  });

  test('the first replica goes where the weights are, and later ones do within their AZ', async () => {
    const weights = [server.add('placed', 'placed')];
    await put('scout', weights, { scale: { min: 1 }, azs: ['a'] });
    const key = weightsKeyOf((await replicaOf('scout')).launch);
    await client.models('acme').delete('scout');
    await eventually(
      async () => (await client.microvms('acme').list()).items.some(({ name }) => /^scout/.test(name)),
      false,
    );
    // The emptier host of its AZ, which would otherwise come last.
    const holder = hosts.b1.assignments.length > 0 ? 'b2' : hosts.b2.assignments.length > 0 ? 'b1' : 'b2';
    const revision = async () => (await client.hosts.get(holder)).revision;
    const before = await revision();
    hosts[holder].weights = [key];
    hosts[holder].obey();
    await eventually(async () => (await revision()) !== before, true);
    await put('placed', weights, { scale: { min: 1, max: 3 }, azs: ['a', 'b'] });
    expect((await replicaOf('placed')).host).toBe(holder);
    await put('placed', weights, { scale: { min: 4 }, azs: ['a', 'b'] });
    const placedOn = () => replicasOf('placed').map(({ host }) => host);
    await eventually(() => placedOn().sort(), ['a1', 'a1', holder, holder]);
  });
});
