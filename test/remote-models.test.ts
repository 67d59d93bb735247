import { execFileSync } from 'node:child_process';
import { once } from 'node:events';
import { mkdirSync, readdirSync, renameSync, rmSync, symlinkSync, truncateSync, writeFileSync } from 'node:fs';
import { createServer } from 'node:http';
import { connect } from 'node:net';
import { join } from 'node:path';
import { gzipSync } from 'node:zlib';
import { beforeAll, describe, expect, test } from 'vitest';
import { writeClusterFolder } from '../src/cluster/cluster-folder.js';
import { readClusterInput } from '../src/cluster/cluster-input.js';
import { placeOf } from '../src/resources/bundle.js';
import { agentConfigSchema } from '../src/resources/config.js';
import { readBundle } from '../src/runtime/bundle.js';
import { readConfig } from '../src/runtime/config-file.js';
import { startAppliance } from './support/appliance.js';
import { corporateCa } from './support/corporate.js';
import { eventually } from './support/eventually.js';
import { openAiClient } from './support/openai.js';
import { answerChat, chatEvent, sendJson, startProvider } from './support/provider.js';
import { freshAddress, suiteScope, tempDir } from './support/scope.js';

const scope = suiteScope();
const keyDir = tempDir(scope);
const KEY = 'sk-the-key-of-the-cluster';
const messages = [{ role: 'user', content: 'Who are you?' }];
let site;
let openai;
let member;
let outside;
const tunnels = [];

/** Whatever it is asked for, it leads to `outside`. */
async function startProxy() {
  const [address, { hostname, port }] = [freshAddress(), new URL(outside.origin)];
  const proxy = createServer().on('connect', ({ url }, socket) => {
    tunnels.push(url);
    socket.on('error', () => {}).write('HTTP/1.1 200 OK\r\n\r\n');
    socket.pipe(connect(Number(port), hostname).on('error', () => {})).pipe(socket);
  });
  await once(proxy.listen(0, address), 'listening');
  scope.defer(() => proxy.close());
  return `http://${address}:${proxy.address().port}`;
}

beforeAll(async () => {
  writeFileSync(join(keyDir, 'shared.key'), `${KEY}\n`);
  const company = await corporateCa(scope);
  outside = await startProvider(scope, { tls: await company.issue(['llm.invalid']) });
  const proxy = { url: await startProxy() };
  site = await startAppliance(scope, { keyDir, proxy, trustedCaFile: company.trustedCaFile });
  member = await site.issuer.sign({ sub: 'ana', groups: ['weft:project:acme:member', 'weft:project:acme:admin'] });
  openai = openAiClient(scope, site, member);
  await site.client.projects.put('vault', { spec: {} });
});

async function put(path, spec) {
  const { status, text, body } = await site.call('PUT', path, { body: { spec } });
  if (status >= 300) throw new Error(text);
  return body;
}

const modelPath = (name) => `/projects/acme/models/${name}`;
const read = async (path) => (await site.call('GET', path)).body;
const post = (model, fields = {}, headers = {}) =>
  site.call('POST', '/v1/chat/completions', { token: member, headers, body: { model, messages, ...fields } });
const say = async (model) => (await openai.chat.completions.create({ model, messages })).choices[0].message.content;

async function listing(headers = {}) {
  return (await site.call('GET', '/v1/models', { token: member, headers })).body.data;
}

async function isListed(name, headers = {}) {
  return (await listing(headers)).some(({ id }) => id === `acme/${name}`);
}

function shows(path, phase, reason?) {
  const state = async () => {
    const { status } = await read(path);
    return [status.phase, status.reason];
  };
  return eventually(state, [phase, reason && expect.stringContaining(reason)]);
}

async function external(name, fields = {}, spec = {}) {
  const provider = await startProvider(scope);
  const key = fields.keySecret ? {} : { keyFile: 'shared.key' };
  await put(modelPath(name), { external: { url: `${provider.origin}/v1`, ...key, ...fields }, ...spec });
  return provider;
}

/** A peer and a model, both called `name`, which is far/big there. */
async function peer(name, fields = {}, spec = {}) {
  const far = await startProvider(scope);
  far.models = ['far/big'];
  await put(`/peers/${name}`, { servers: [far.origin], keyFile: 'shared.key', ...fields });
  await put(modelPath(name), { peer: { name, model: 'far/big' }, ...spec });
  return far;
}

async function sentKey(provider, name) {
  const { status } = await post(name);
  return status === 200 ? provider.calls.at(-1).headers.authorization.slice('Bearer '.length) : status;
}

describe.concurrent('an external model', () => {
  test("works at once, over one connection, and neither side learns the other's headers", async () => {
    const provider = await startProvider(scope);
    provider.answer = (call, response) =>
      answerChat(call, response, { 'set-cookie': 'a=b', 'openai-organization': 'org-1' });
    const url = `${provider.origin}/openai/v1/?api-version=1`;
    await put(modelPath('plain'), { external: { url, model: 'big-2', keyFile: 'shared.key' } });
    const own = { 'weft-tags': 'team=x', 'weft-via': 'before', cookie: 'c=d', 'openai-project': 'p' };
    const { status, headers } = await post('plain', { unheard_of: [1] }, own);
    expect(status).toBe(200);
    expect(Object.keys(headers).filter((name) => /cookie|openai/.test(name))).toEqual([]);
    expect(provider.calls[0]).toMatchObject({
      url: '/openai/v1/chat/completions?api-version=1',
      fields: { model: 'big-2', unheard_of: [1] },
    });
    const { host, connection, 'content-length': _, ...sent } = provider.calls[0].headers;
    expect(sent).toEqual({
      authorization: `Bearer ${KEY}`,
      'accept-encoding': 'identity',
      'content-type': 'application/json',
      'user-agent': 'weft',
      'weft-via': expect.stringMatching(/^before, [0-9a-f]{16}$/),
    });
    let text = '';
    for await (const { choices } of await openai.chat.completions.create({ model: 'plain', messages, stream: true }))
      text += choices[0]?.delta.content ?? '';
    expect(text).toBe('I am big-2');
    expect(provider.calls[1].socket).toBe(provider.calls[0].socket);
    await shows(modelPath('plain'), 'Ready');
  });

  test("passes the provider's errors on, but never its key, a redirect or a compressed answer", async () => {
    const provider = await external('errors');
    const answering = (status, headers = {}, body = `{"error":{"message":"no good: ${KEY}"}}`) => {
      provider.answer = (_, response) =>
        response.writeHead(status, { 'content-length': body.length, ...headers }).end(body);
      return post('errors');
    };
    for (const args of [
      [401],
      [403],
      [307, { location: `${provider.origin}/elsewhere` }],
      [200, { 'content-encoding': 'gzip' }, gzipSync('{}')],
      [500, {}, 'x'.repeat(2 << 20)],
    ]) {
      const { status, body, text } = await answering(...args);
      expect([status, body.error.code]).toEqual([502, 'model_failed']);
      expect(text).not.toMatch(/no good|127\./);
    }
    expect(provider.calls).toHaveLength(5);
    expect(await answering(429, { 'retry-after': '7' })).toMatchObject({
      status: 429,
      headers: { 'retry-after': '7' },
      body: { error: { message: 'no good: [key]' } },
    });
    const escaped = await answering(400, {}, `{"error":{"message":"\\u0073${KEY.slice(1)}"}}`);
    expect(escaped.body.error.message).toBe('[key]');
    provider.stop();
    const { status, text } = await post('errors');
    expect([status, text]).toEqual([502, expect.not.stringContaining('127.')]);
  });

  const failing = (status) => (_, response) => sendJson(response, status, { error: { message: `${status}` } });

  test('falls back, by alias too, after 402 and 404, and goes on after any error of a fallback', async () => {
    const own = await external('broke', {}, { fallbacks: ['narrow', 'roomy-alias'] });
    (await external('narrow')).answer = failing(400);
    const last = await external('roomy', {}, { aliases: ['roomy-alias'] });
    for (const status of [402, 404]) {
      own.answer = failing(status);
      expect(await say('broke')).toBe('I am roomy');
    }
    own.answer = failing(503);
    last.answer = failing(402);
    expect((await post('broke')).status).toBe(503);
  });

  test('is not called as a fallback once it is deleted', async () => {
    const [own, former] = [await external('patient', {}, { fallbacks: ['former'] }), await external('former')];
    own.answer = async (call, response) => {
      await site.call('DELETE', modelPath('former'));
      failing(500)(call, response);
    };
    expect([(await post('patient')).status, former.calls]).toEqual([500, []]);
  });

  test('is asked for the usage of a stream as its own spec says, whichever model was named', async () => {
    const strict = await external('strict', {}, { streamUsage: false, fallbacks: ['lenient'] });
    const lenient = await external('lenient');
    strict.answer = failing(500);
    for await (const _ of await openai.chat.completions.create({ model: 'strict', messages, stream: true }));
    expect([strict, lenient].map(({ calls }) => calls[0].fields.stream_options)).toEqual([
      undefined,
      { include_usage: true },
    ]);
  });

  test("has its images counted, as a peer's are", async () => {
    const images = { data: [{ b64_json: 'AA' }, { b64_json: 'AA' }], usage: { input_tokens: 5, output_tokens: 9 } };
    for (const [model, server] of [
      ['painter', await external('painter')],
      ['far-painter', await peer('far-painter')],
    ]) {
      server.answer = (_, response) => sendJson(response, 200, images);
      await openai.images.generate({ model, prompt: 'a fox' }, { headers: { 'weft-tags': 'art' } });
    }
    const counted = { requests: 1, failed: 0, images: 2, promptTokens: 5, completionTokens: 9 };
    const rows = async () => (await site.client.usage({ project: 'acme', tag: 'art' })).items;
    await eventually(rows, [expect.objectContaining(counted), expect.objectContaining(counted)]);
  });

  test('breaks off an answer that was cut, aborts when the caller leaves, and times out', async () => {
    const provider = await external('cut');
    provider.answer = (_, response) =>
      response.writeHead(200, { 'content-type': 'text/event-stream' }).write(chatEvent('a'));
    const begin = async () => {
      const stream = await openai.chat.completions.create({ model: 'cut', messages, stream: true });
      const events = stream[Symbol.asyncIterator]();
      await events.next();
      return events;
    };
    const cut = await begin();
    provider.calls[0].socket.end();
    await expect(cut.next()).rejects.toThrow();
    await (await begin()).return();
    await eventually(() => provider.calls[1].closed, true);

    provider.answer = () => {};
    const leaving = new AbortController();
    const left = openai.chat.completions.create({ model: 'cut', messages }, { signal: leaving.signal });
    await eventually(() => provider.calls.length, 3);
    leaving.abort();
    await expect(left).rejects.toThrow();
    await eventually(() => provider.calls[2].closed, true);

    await put(modelPath('cut'), { external: { url: provider.origin }, timeout: '1s' });
    expect(await post('cut')).toMatchObject({ status: 504, body: { error: { code: 'model_timeout' } } });
    await eventually(() => provider.calls.every(({ closed }) => closed), true);
  });

  test.for(['end', 'resetAndDestroy'])('outlives kept connections that the server has given up (%s)', async (how) => {
    const name = `stale-${how.toLowerCase()}`;
    const provider = await external(name);
    await Promise.all([say(name), say(name), say(name)]);
    const old = new Set(provider.calls.map(({ socket }) => socket));
    provider.answer = (call, response) => (old.has(call.socket) ? call.socket[how]() : answerChat(call, response));
    expect(await say(name)).toBe(`I am ${name}`);
    expect(provider.calls).toHaveLength(5);
  });

  test('trusts a private CA only if told to, and does not repeat a call that a new connection took', async () => {
    const [address, { ca, issue }] = [freshAddress(), await corporateCa(scope)];
    const provider = await startProvider(scope, { address, tls: await issue([address]) });
    await put(modelPath('private'), { external: { url: provider.origin } });
    expect((await post('private')).status).toBe(502);
    await put(modelPath('private'), { external: { url: provider.origin, ca } });
    provider.answer = ({ socket }) => socket.destroy();
    expect((await post('private')).status).toBe(502);
    expect(provider.calls).toHaveLength(1);
    provider.answer = (call, response) =>
      provider.calls.length === 3 ? call.socket.destroy() : answerChat(call, response);
    expect([await say('private'), await say('private')]).toEqual(['I am private', 'I am private']);
    expect(provider.calls[1].headers).not.toHaveProperty('authorization');
  });

  test("goes through the company's proxy, trusts its CA, and passes a large answer whole", async () => {
    await put(modelPath('proxied'), { external: { url: 'https://llm.invalid/v1', keyFile: 'shared.key' } });
    expect(await say('proxied')).toBe('I am proxied');
    const padding = 'x'.repeat(4 << 20);
    outside.answer = (_, response) => sendJson(response, 200, { padding }, { connection: 'close' });
    expect((await post('proxied')).body.padding).toHaveLength(padding.length);
    expect(tunnels).toEqual(['llm.invalid:443']);
  });

  test('follows its key file, and is withdrawn alone while that is of no use', async () => {
    const [file, next] = [join(keyDir, 'turning.key'), join(keyDir, '.next')];
    const provider = await external('turning', { keyFile: 'turning.key' });
    await external('spare');
    await put(modelPath('covered'), {
      external: { url: provider.origin, keyFile: 'absent.key' },
      fallbacks: ['spare'],
    });
    await shows(modelPath('turning'), 'Unavailable', 'turning.key does not exist');
    expect(await post('turning')).toMatchObject({ status: 503, body: { error: { code: 'model_unavailable' } } });
    expect([await isListed('turning'), await isListed('spare')]).toEqual([false, true]);
    expect(await say('covered')).toBe('I am spare');

    const swapIn = (make) => {
      make();
      renameSync(next, file);
    };
    const link = (text) => {
      writeFileSync(join(keyDir, `.${text}`), text);
      symlinkSync(`.${text}`, next);
    };
    for (const [change, key] of [
      [() => writeFileSync(file, 'one\n'), 'one'],
      [() => writeFileSync(file, 'two\n'), 'two'],
      [() => swapIn(() => writeFileSync(next, '\uFEFFthree\r\n')), 'three'],
      [() => swapIn(() => link('four')), 'four'],
      [() => swapIn(() => link('five')), 'five'],
    ]) {
      change();
      await eventually(() => sentKey(provider, 'turning'), key);
    }
    await shows(modelPath('turning'), 'Ready');
    const huge = () => {
      writeFileSync(file, 'hidden');
      truncateSync(file, 2 ** 32);
    };
    for (const [make, reason] of [
      [() => execFileSync('mkfifo', [file]), 'is not a regular file'],
      [huge, 'is larger than 32Ki'],
      [() => writeFileSync(file, 'hidden\r\nx-injected: 1'), 'must hold one key'],
      [() => writeFileSync(file, '\n'), 'is empty'],
      [() => writeFileSync(file, Buffer.from([0xff, 0, 1])), 'must hold one key'],
      [() => symlinkSync(file, file), 'cannot be read (ELOOP)'],
    ]) {
      rmSync(file);
      make();
      await eventually(async () => (await post('turning')).body.error?.message, expect.stringContaining(reason));
      expect((await post('turning')).text).not.toMatch(/hidden|weft-test/);
    }
    await shows(modelPath('turning'), 'Unavailable', 'ELOOP');
    swapIn(() => writeFileSync(next, 'back'));
    await shows(modelPath('turning'), 'Ready');
    expect([await isListed('turning'), await sentKey(provider, 'turning')]).toEqual([true, 'back']);
  });

  test('follows a secret of another project, which stays while it is named', async () => {
    const secret = '/projects/vault/secrets/llm';
    await put(secret, { data: { key: 'first\n' } });
    const provider = await external('sealed', { keySecret: { project: 'vault', name: 'llm', key: 'key' } });
    expect(await sentKey(provider, 'sealed')).toBe('first');
    await put(secret, { data: { other: 'x' } });
    expect(await sentKey(provider, 'sealed')).toBe(503);
    await shows(modelPath('sealed'), 'Unavailable', 'has no key key');
    await put(secret, { data: { key: 'second' } });
    expect(await sentKey(provider, 'sealed')).toBe('second');
    expect(await site.call('DELETE', secret)).toMatchObject({ status: 409, text: expect.not.stringContaining('acme') });
    await site.call('DELETE', modelPath('sealed'));
    expect((await site.call('DELETE', secret)).status).toBe(204);
  });
});

describe.concurrent('a peer', () => {
  test('serves the very next call, gets tags only if allowed, and cannot be deleted while named', async () => {
    const far = await startProvider(scope);
    far.list = (_, response) => setTimeout(() => sendJson(response, 200, { data: [{ id: 'far/big' }, 7] }), 200);
    const spec = { servers: [far.origin], keyFile: 'shared.key' };
    await put('/peers/tags', spec);
    await put(modelPath('tags'), { peer: { name: 'tags', model: 'far/big' } });
    expect((await post('tags', {}, { 'weft-tags': 'b,a' })).status).toBe(200);
    await put('/peers/tags', { ...spec, forwardTags: true });
    expect((await post('tags', {}, { 'weft-tags': 'b,a' })).status).toBe(200);
    expect(far.calls.map(({ fields, headers }) => [fields.model, headers.authorization, headers['weft-tags']])).toEqual(
      [
        ['far/big', `Bearer ${KEY}`, undefined],
        ['far/big', `Bearer ${KEY}`, 'a,b'],
      ],
    );
    far.answer = (_, response) => sendJson(response, 503, { error: { message: 'starting' } }, { 'retry-after': '42' });
    expect(await post('tags')).toMatchObject({ status: 503, headers: { 'retry-after': '42' } });
    await shows('/peers/tags', 'Ready');
    expect((await read('/peers/tags')).status.models).toEqual(['far/big']);
    expect(await site.call('DELETE', '/peers/tags')).toMatchObject({
      status: 409,
      text: expect.stringContaining('acme/tags'),
    });
  });

  test('has its model offered only while it lists it, and a fallback takes over at once', async () => {
    await external('stand-in');
    const far = await peer('fickle', {}, { fallbacks: ['stand-in'] });
    await shows(modelPath('fickle'), 'Ready');
    far.models = [];
    far.answer = (_, response) => sendJson(response, 404, { error: { message: 'no such model' } });
    expect(await say('fickle')).toBe('I am stand-in');
    expect(await isListed('fickle')).toBe(false);
    await shows(modelPath('fickle'), 'Unavailable', 'does not list it');
    Object.assign(far, { models: ['far/big'], answer: answerChat });
    await shows(modelPath('fickle'), 'Ready');
    expect(await say('fickle')).toBe('I am far/big');
  });

  test('is reached through its next server, and an outage is written once', async () => {
    const [first, second] = [await startProvider(scope), await startProvider(scope)];
    first.models = second.models = ['far/big'];
    await peer('two', { servers: [first.origin, second.origin] });
    await say('two');
    first.stop();
    await say('two');
    expect([first.calls.length, second.calls.length]).toEqual([1, 1]);
    second.list = ({ socket }) => socket.destroy();
    second.answer = (_, response) => sendJson(response, 500, {});
    await post('two');
    await shows('/peers/two', 'Unavailable', `${second.origin} does not answer`);
    await shows(modelPath('two'), 'Unavailable', 'peer two is unavailable');
    expect((await post('two')).status).toBe(503);
    const records = () => Promise.all([read('/peers/two'), read(modelPath('two'))]);
    const before = await records();
    expect(JSON.stringify(before[1])).not.toContain('127.');
    second.list = (_, response) => response.socket.end('no HTTP');
    const asked = second.listings.length;
    await eventually(() => second.listings.length > asked && second.listings.at(-1).closed, true);
    expect(await records()).toEqual(before);
  });

  test.for([
    ['refusing', "refused this cluster's key (401)", (response) => sendJson(response, 401, { error: KEY })],
    ['babbling', 'no list of models', (response) => response.end('<html>')],
    ['endless', 'lists more than 2Mi', (response) => response.write(' '.repeat(3 << 20))],
    ['hanging', 'does not answer', (response) => response.write('{')],
  ])('that is %s is unavailable, and says why', async ([name, reason, list]) => {
    const far = await startProvider(scope);
    far.list = (_, response) => list(response);
    await put(`/peers/${name}`, { servers: [far.origin], keyFile: 'shared.key' });
    await shows(`/peers/${name}`, 'Unavailable', reason);
    await site.call('DELETE', `/peers/${name}`);
    await eventually(() => far.listings.every(({ closed }) => closed), true);
  });

  test('cannot be this cluster, and a call to it through an external model does not go round', async () => {
    writeFileSync(join(keyDir, 'own.key'), member);
    const access = { keyFile: 'own.key', ca: site.ca };
    await put('/peers/self', { servers: [site.origin], ...access });
    await shows('/peers/self', 'Unavailable', 'is this cluster itself');
    await put(modelPath('mirror'), { external: { url: `${site.origin}/v1`, ...access } });
    expect(await post('mirror')).toMatchObject({ status: 508, body: { error: { code: 'loop_detected' } } });
  });

  test('has no model offered to a cluster that its calls would come back to', async () => {
    const far = await peer('ring');
    await say('ring');
    const self = far.listings[0].headers['weft-via'];
    const relist = async (path) => {
      far.models = [{ id: 'far/big', weft_via: path }];
      await put(modelPath('ring'), { peer: { name: 'ring', model: 'far/big' }, aliases: [`by-${path.at(-1)}`] });
    };
    expect(await isListed('ring', { 'weft-via': 'other' })).toBe(false);
    await relist(['second', 'third']);
    await eventually(() => isListed('ring', { 'weft-via': 'other' }), true);
    const offered = (await listing({ 'weft-via': 'other' })).find(({ id }) => id === 'acme/ring');
    expect(offered.weft_via).toEqual([self, 'second', 'third']);
    expect(await isListed('ring', { 'weft-via': 'third' })).toBe(false);
    await relist(['second', self]);
    await shows(modelPath('ring'), 'Unavailable', 'would pass its calls back');
  });
});

describe.concurrent('admission', () => {
  const url = 'https://llm.invalid/v1';

  test('lets only a cluster admin define, change or remove them', async () => {
    await peer('guarded');
    await external('guarded-too');
    const hosted = { profiles: [{ engine: 'vllm', image: 'busybox', flavor: 'tiny' }] };
    const record = { kind: 'Model', name: 'mine', project: 'acme', spec: { external: { url, keyFile: 'shared.key' } } };
    for (const [method, path, body] of [
      ['PUT', modelPath('mine'), { spec: record.spec }],
      ['PUT', modelPath('mine'), { spec: { peer: { name: 'guarded', model: 'far/big' } } }],
      ['POST', '/apply', { records: [record] }],
      ['PUT', modelPath('guarded'), { spec: hosted }],
      ['DELETE', modelPath('guarded')],
      ['DELETE', modelPath('guarded-too')],
      ['GET', '/peers/guarded'],
      ['PUT', '/peers/mine', { spec: { servers: ['https://far.invalid'], keyFile: 'shared.key' } }],
    ])
      expect([method, path, (await site.call(method, path, { token: member, body })).status]).toEqual([
        method,
        path,
        403,
      ]);
  });

  test.for([
    [{ external: { url: 'http://llm.invalid/v1' } }, 'spec.external.url'],
    [{ external: { url: 'https://me:pass@llm.invalid/v1' } }, 'spec.external.url'],
    [{ external: { url: `${url}\n` } }, 'spec.external.url'],
    [{ external: { url, keyFile: '../pki/ca-key.pem' } }, 'spec.external.keyFile'],
    [{ external: { url, keySecret: { name: 'none', key: 'key' } } }, 'spec.external.keySecret'],
    [{ external: { url, ca: '-----BEGIN CERTIFICATE-----\nAA' } }, 'spec.external.ca'],
    [{ peer: { name: 'none', model: 'far/big' } }, 'spec.peer.name'],
    [{ peer: { name: 'none', model: 'big' } }, 'spec.peer.model'],
    [{ servers: [url], keyFile: 'shared.key' }, 'spec.servers[0]'],
  ])('refuses %j', async ([spec, field]) => {
    const { status, body } = await site.call('PUT', spec.servers ? '/peers/bad' : modelPath('bad'), { body: { spec } });
    expect([status, body.errors[0].field]).toEqual([422, field]);
  });
});

test("a cluster's key folder reaches its appliances, apart from the cluster's own keys", async () => {
  const home = tempDir(scope);
  const [out, file] = [join(home, 'prod'), join(home, 'cluster.yaml')];
  writeFileSync(
    file,
    '{ name: prod, oidc: { issuer: "https://dex.invalid" }, dcs: [{ name: a, address: 192.0.2.1 }] }',
  );
  const init = async () => (await writeClusterFolder(out, await readClusterInput(file))).changed;
  await init();
  const plain = await readBundle(join(out, 'a'));
  mkdirSync(join(out, 'key_files'));
  writeFileSync(join(out, 'key_files/.big.key.swp'), '\0');
  expect(await init()).toEqual([]);

  writeFileSync(join(out, 'key_files/big.key'), `${KEY}\n`);
  expect(await init()).toEqual(['a']);
  const config = await readConfig(join(out, 'a/agent.yaml'), agentConfigSchema);
  const placed = Object.entries(await readBundle(join(out, 'a'))).map(([name, text]) => [
    join(out, 'a', placeOf(name)),
    text,
  ]);
  expect(placed.filter(([path]) => path.startsWith(`${config.keyDir}/`))).toEqual([
    [join(config.keyDir, 'big.key'), KEY],
  ]);

  for (const [name, text] of [
    ['two.key', 'two words'],
    ['odd name', 'key'],
    ['x'.repeat(61), 'key'],
  ]) {
    writeFileSync(join(out, 'key_files', name), text);
    await expect(init()).rejects.toThrow(name);
    rmSync(join(out, 'key_files', name));
  }
  rmSync(join(out, 'key_files/big.key'));
  await init();
  expect(await readBundle(join(out, 'a'))).toEqual(plain);
  expect(readdirSync(join(out, 'a'))).not.toContain('key.big.key');
});

test('an answer is passed on and metered alike, whether it comes whole or in pieces', async () => {
  const provider = await external('pieces');
  const usage = { prompt_tokens: 3, completion_tokens: 2 };
  const answerOf = (length) => JSON.stringify({ choices: [{ message: { content: 'é'.repeat(length) } }], usage });
  const type = { 'content-type': 'application/json', 'set-cookie': 'a=b' };
  const ways = [
    (response, text) => response.writeHead(200, { ...type, 'content-length': Buffer.byteLength(text) }).end(text),
    (response, text) => response.writeHead(200, type).end(text),
    (response, text) =>
      response.writeHead(200, type).write(text.slice(0, 9), () => setTimeout(() => response.end(text.slice(9)), 20)),
  ];
  for (const sent of [answerOf(1), answerOf(40_000)])
    for (const way of ways) {
      provider.answer = (_, response) => way(response, sent);
      const { status, headers, text } = await post('pieces');
      expect([status, text === sent, headers['set-cookie']]).toEqual([200, true, undefined]);
      expect(headers).toMatchObject({ 'weft-model': 'acme/pieces', 'cache-control': 'no-store' });
    }
  const metrics = await (await fetch(`http://${new URL(site.origin).hostname}:7490/metrics`)).text();
  expect(metrics).toContain('weft_model_calls_total{model="acme/pieces",outcome="ok"} 6\n');
  expect(metrics).toContain('weft_model_tokens_total{model="acme/pieces",type="prompt"} 18\n');
  expect(metrics).toContain('weft_model_tokens_total{model="acme/pieces",type="completion"} 12\n');
  provider.answer = (_, response) => response.writeHead(200, type).end();
  expect((await post('pieces')).status).toBe(502);
});
