import { createServer } from 'node:http';
import { createServer as createTlsServer } from 'node:https';
import { gzipSync } from 'node:zlib';
import { beforeAll, describe, expect, it, vi } from 'vitest';
import { pullChart } from '../src/oci/chart-pull.js';
import { resolveDigest } from '../src/oci/registry.js';
import { parseReference } from '../src/resources/image-reference.js';
import { createAuthority, createKey, issueCertificate, publicKeyOf } from '../src/runtime/certificates.js';
import { listen } from '../src/runtime/listen.js';
import { Outbound } from '../src/runtime/outbound.js';
import { imageRequest, inspectDisk, layer, openCache, sha256, writeLayout } from './support/oci.js';
import { programs } from './support/programs.js';
import { startRegistry } from './support/registry.js';
import { freshAddress, suiteScope, tempDir, testScope } from './support/scope.js';

const allowed = { plainHttp: true, otherHosts: [] };
const credentials = { username: 'ann', password: 'open: sesame' };
const basic = `Basic ${btoa('ann:open: sesame')}`;
const hello = layer([{ name: 'a', content: 'hello' }]);
const failure = (code, text) => ({ code, message: expect.stringContaining(text) });

async function resolve(text, access = { allowed }) {
  return resolveDigest(parseReference(text), access, await programs(), new AbortController().signal);
}

function pullRequest(host, digest, access = { allowed }, more = {}) {
  return imageRequest({ digest, registry: { host, repository: 'team/app' } }, { access, ...more });
}

async function pull(host, digest, access = { allowed }) {
  const { disk } = await (await openCache(testScope())).acquire(pullRequest(host, digest, access));
  return (await inspectDisk(disk)).read('a');
}

describe('with docker-registry', () => {
  const scope = suiteScope();
  const access = { allowed, credentials };
  let host;
  let digest;

  beforeAll(async () => {
    const registry = await startRegistry(scope, { users: { ann: credentials.password } });
    const config = { Entrypoint: ['/e'], Cmd: ['c'], Env: ['A=1'], User: 'www', WorkingDir: '/w' };
    const layers = [hello, layer([{ name: 'b' }]), hello];
    host = registry.host;
    digest = await registry.push(writeLayout(tempDir(scope), { layers, config }), 'team/app:1');
  });

  it('a tag is pinned, and the image is pulled with progress', async () => {
    expect(await resolve(`${host}/team/app:1`, access)).toBe(digest);
    const onProgress = vi.fn();
    const root = await (await openCache(testScope())).acquire(pullRequest(host, digest, access, { onProgress }));
    expect(root.config).toEqual({ entrypoint: ['/e'], cmd: ['c'], env: ['A=1'], user: 'www', workdir: '/w' });
    expect((await inspectDisk(root.disk)).paths).toEqual(['/a', '/b']);
    expect(onProgress).toHaveBeenCalledWith(expect.stringMatching(/^pulling \d+Ki of \d+Ki$/));
  });

  it('a digest needs access too, and a missing tag is named as such', async () => {
    await expect(resolve(`${host}/team/app@${digest}`)).rejects.toMatchObject(
      failure('invalid', `access to ${host}/team/app is denied`),
    );
    await expect(resolve(`${host}/team/app:2`, access)).rejects.toMatchObject(failure('invalid', 'not found'));
  });

  it("one waiter's wrong password does not fail another", async () => {
    const cache = await openCache(testScope());
    const wrong = { allowed, credentials: { ...credentials, password: 'wrong' } };
    const [bad, good] = await Promise.allSettled(
      [wrong, access].map((one) => cache.acquire(pullRequest(host, digest, one))),
    );
    expect(bad.reason).toMatchObject(failure('invalid', 'denied'));
    expect(good.status).toBe('fulfilled');
  });
});

/** A server that notes its requests. `answer` gives [status, headers, body]. */
async function serve(answer, { address = freshAddress(), tls } = {}) {
  const requests = [];
  const server = (tls ? createTlsServer : createServer)(tls ?? {}, (request, response) => {
    requests.push({ url: request.url, authorization: request.headers.authorization });
    const [status, headers, body] = answer(request);
    response.writeHead(status, headers).end(body);
  });
  const connected = vi.fn();
  server.on('connection', connected);
  testScope().add(await listen(server, 'a mock', { address, port: 0 }));
  const { port } = server.address();
  return { host: `${address}:${port}`, port, requests, connected };
}

/** The documents of a one-layer image, served as a registry would. `edit` changes the manifest's text. */
function mockImage(edit = (text) => text) {
  const documents = new Map();
  const add = (type, content) => {
    const mediaType = `application/vnd.oci.image.${type}`;
    documents.set(sha256(content), [200, { 'content-type': mediaType }, content]);
    return { mediaType, digest: sha256(content), size: content.length };
  };
  const config = add('config.v1+json', '{"os":"linux","architecture":"amd64"}');
  const blob = add('layer.v1.tar+gzip', gzipSync(hello));
  const manifest = add('manifest.v1+json', edit(JSON.stringify({ schemaVersion: 2, config, layers: [blob] })));
  const answer = ({ url }) => {
    const name = url.split('/').pop();
    return name ? (documents.get(name === 'latest' ? manifest.digest : name) ?? [404]) : [200];
  };
  return { add, answer, blob, manifest, digest: manifest.digest };
}

const bait = (options) => serve(() => [200], options);
const challenge = (realm) => [401, { 'www-authenticate': `Bearer realm="${realm}",service="mock"` }];

describe('with a mock registry', () => {
  it.each(['application/vnd.cncf.helm.chart.content.v1.tar+gzip', 'application/tar+gzip'])(
    'a chart is pulled from a layer of the type %s',
    async (type) => {
      const { host } = await serve(mockImage((text) => text.replace(/[\w./]+layer\.v1\.tar\+gzip/, type)).answer);
      const { skopeo } = await programs();
      const { signal } = new AbortController();
      const reference = parseReference(`${host}/team/app:latest`);
      const archive = await pullChart({ reference, access: { allowed }, outbound: new Outbound(), skopeo, signal });
      expect(archive).toEqual(gzipSync(hello));
    },
  );

  const image = mockImage();

  it('a token is fetched, and is not sent on to the store', async () => {
    const store = await serve(image.answer);
    const tokens = await serve(({ headers }) =>
      headers.authorization === basic ? [200, {}, '{"token":"t0k"}'] : [401],
    );
    const { host } = await serve((request) => {
      if (request.headers.authorization !== 'Bearer t0k') return challenge(`http://${tokens.host}/auth`);
      const location = `http://${store.host}${request.url}`;
      return request.url.includes('/blobs/') ? [307, { location }] : image.answer(request);
    });
    const access = { allowed: { ...allowed, otherHosts: [store.host, tokens.host] } };
    expect(await pull(host, image.digest, { ...access, credentials })).toBe('hello');
    expect(decodeURIComponent(tokens.requests[0].url)).toMatch(/service=mock.*scope=repository:team\/app:pull/);
    expect(new Set(store.requests.map(({ authorization }) => authorization))).toEqual(new Set([undefined]));
    await expect(resolve(`${host}/team/app`, access)).rejects.toMatchObject(failure('invalid', 'denied'));
  });

  it('an index is pinned, and its linux/amd64 image is pulled', async () => {
    const index = (...entries) => image.add('index.v1+json', JSON.stringify({ schemaVersion: 2, manifests: entries }));
    const arm = { ...image.manifest, digest: sha256('none'), platform: { os: 'linux', architecture: 'arm64' } };
    const both = index(arm, { ...image.manifest, platform: { os: 'linux', architecture: 'amd64' } }).digest;
    const { host } = await serve(image.answer);
    expect(await resolve(`${host}/team/app@${both}`)).toBe(both);
    expect(await pull(host, both)).toBe('hello');
    await expect(resolve(`${host}/team/app@${index(arm).digest}`)).rejects.toMatchObject(failure('invalid', 'arm64'));
  });

  it('many pull once, and a copied manifest gets nothing out of the cache', async () => {
    const cache = await openCache(testScope());
    const { host, requests } = await serve(image.answer);
    await Promise.all([1, 2, 3].map(() => cache.acquire(pullRequest(host, image.digest))));
    expect(requests.filter(({ url }) => url.endsWith(image.blob.digest))).toHaveLength(1);
    const copy = await serve((request) => (request.url.endsWith(image.blob.digest) ? [404] : image.answer(request)));
    await expect(cache.acquire(pullRequest(copy.host, image.digest))).rejects.toMatchObject({ code: 'invalid' });
  });

  it.each([
    ['another manifest', image.digest, [200, {}, '{"schemaVersion":2}'], 'invalid', 'does not match'],
    ['another layer', image.blob.digest, [200, {}, Buffer.alloc(image.blob.size)], 'invalid', 'does not match'],
    ['an endless layer', image.blob.digest, [200, {}, Buffer.alloc(2 ** 24)], 'invalid', 'more than'],
    ['a loop of redirects', image.digest, [302, { location: `./${image.digest}` }], 'invalid', 'redirects'],
    ['429', image.digest, [429], 'registry_unreachable', '429'],
    ['503', image.blob.digest, [503], 'registry_unreachable', '503'],
  ])('%s in an answer fails the pull', async (_, digest, answer, code, why) => {
    const { host } = await serve((request) => (request.url.endsWith(digest) ? answer : image.answer(request)));
    await expect(pull(host, image.digest)).rejects.toMatchObject(failure(code, why));
  });

  it('a pull that hangs ends when the cache stops', async () => {
    const cache = await openCache(testScope());
    const { host } = await serve((request) => {
      if (!request.url.endsWith(image.blob.digest)) return image.answer(request);
      void cache.stop();
      return [200, { 'content-length': image.blob.size }, 'x'];
    });
    await expect(cache.acquire(pullRequest(host, image.digest))).rejects.toMatchObject({ code: 'unavailable' });
  });

  it('a connection that breaks may be tried again', async () => {
    const { host } = await serve(({ socket }) => [socket.destroy() && 200]);
    await expect(resolve(`${host}/team/app`)).rejects.toMatchObject(failure('registry_unreachable', host));
  });

  it("the registry's words are shortened, and hold neither control characters nor credentials", async () => {
    const message = `\u001b[2J${basic}\n${credentials.password} ${'x'.repeat(5000)}`;
    const body = JSON.stringify({ errors: [{ message }] });
    const { host } = await serve(() => [401, { 'www-authenticate': 'Basic realm="x"' }, body]);
    const error = await resolve(`${host}/team/app`, { allowed, credentials }).catch((error) => error);
    expect(error.message).toMatch(/\(401: \[2JBasic \*\*\* \*\*\* x{1,160}…\)/);
  });

  it('HTTPS needs a trusted CA, and does not step down to HTTP', async () => {
    const address = freshAddress();
    const authority = await createAuthority('test');
    const key = createKey();
    const cert = await issueCertificate(authority, { name: 'mock', altNames: [address], publicKey: publicKeyOf(key) });
    const store = await serve(image.answer);
    const { host } = await serve(
      (request) =>
        request.url.endsWith('/down') ? [307, { location: `http://${store.host}/` }] : image.answer(request),
      { address, tls: { key, cert } },
    );
    const strict = { plainHttp: false, otherHosts: [store.host] };
    const access = { allowed: { ...strict, ca: authority.cert } };
    expect(await resolve(`${host}/team/app`, access)).toBe(image.digest);
    await expect(resolve(`${host}/team/app`, { allowed: strict })).rejects.toThrow('not trusted');
    await expect(resolve(`${host}/team/app:down`, access)).rejects.toThrow('without HTTPS');
    expect(store.connected).not.toHaveBeenCalled();
  });
});

describe('an internal address gets no connection', () => {
  it.each(['127.0.0.1', 'localhost', '127.1', '[::ffff:7f00:1]'])(
    'as the registry %s, unless allowed',
    async (name) => {
      const { port, connected } = await bait({ address: '127.0.0.1' });
      const refused = failure('invalid', `weft registry set NAME --host ${name}:${port}`);
      await expect(resolve(`${name}:${port}/team/app`, {})).rejects.toMatchObject(refused);
      await expect(pull(`${name}:${port}`, sha256(''), {})).rejects.toMatchObject(refused);
      expect(connected).not.toHaveBeenCalled();
    },
  );

  it.each([
    ['a redirect', (url) => [307, { location: url }]],
    ['a redirect by name', (url) => [307, { location: url.replace('127.0.0.1', 'localhost') }]],
    ['a realm', challenge],
  ])('through %s of an allowed registry', async (_, answer) => {
    const target = await bait({ address: '127.0.0.1' });
    const { host } = await serve(() => answer(`http://${target.host}/`), { address: '127.0.0.1' });
    await expect(resolve(`${host}/team/app`)).rejects.toMatchObject(failure('invalid', 'internal address'));
    expect(target.connected).not.toHaveBeenCalled();
  });

  it('through a foreign layer, however its key is spelled', async () => {
    const target = await bait();
    const foreign = (key) => mockImage((text) => text.replace(/}]}$/, `,"${key}":["http://${target.host}/"]}]}`));
    const [plain, disguised] = [foreign('urls'), foreign('URLs')];
    await expect(pull((await serve(plain.answer)).host, plain.digest)).rejects.toThrow('foreign layers');
    expect(await pull((await serve(disguised.answer)).host, disguised.digest)).toBe('hello');
    expect(target.connected).not.toHaveBeenCalled();
  });
});
