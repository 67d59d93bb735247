// A real tinyproxy, with a hosts file of its own, in front of an issuer and a registry on loopback.

import dns from 'node:dns';
import { writeFileSync } from 'node:fs';
import { syncBuiltinESMExports } from 'node:module';
import { connect, isIP } from 'node:net';
import { join } from 'node:path';
import { createServer as createTlsServer } from 'node:tls';
import { inspect } from 'node:util';
import { beforeAll, expect, it, vi } from 'vitest';
import { startAgent } from '../../src/agent/agent.js';
import { WeftClient } from '../../src/client/index.js';
import { resolveDigest } from '../../src/oci/registry.js';
import { parseReference } from '../../src/resources/image-reference.js';
import { listen } from '../../src/runtime/listen.js';
import { Outbound } from '../../src/runtime/outbound.js';
import { HttpProxy } from '../../src/runtime/proxy.js';
import { provide } from '../../src/toolchain/tools.js';
import { prepareAppliance } from '../support/appliance.js';
import { launch } from '../support/cli.js';
import { corporateCa, keptLog } from '../support/corporate.js';
import { eventually } from '../support/eventually.js';
import { httpClient } from '../support/http.js';
import { startIssuer } from '../support/issuer.js';
import { imageRequest, inspectDisk, layer, openCache, writeLayout } from '../support/oci.js';
import { debian, programs } from '../support/programs.js';
import { startRegistry } from '../support/registry.js';
import { freshAddress, suiteScope, tempDir, testScope } from '../support/scope.js';
import { addHost } from '../support/scripted-host.js';

const PASSWORD = 'open-sesame';
const REGISTRY = 'registry.outside.test:8443';
const NAMES = ['registry.outside.test', 'dex.outside.test', 'known.inside.test', 'registry', 'registry.corp.internal'];

const scope = suiteScope();
const address = freshAddress();
const url = `http://weft:${PASSWORD.replace('-', '%2D')}@${address}:3128`;
let corporate;
let credential;
let tinyproxy;
let digest;

/** TLS in front of a plain server. */
function serveTls(port, hostAndPort) {
  const [host, to] = hostAndPort.split(':');
  const server = createTlsServer(credential, (socket) => {
    const inner = connect({ host, port: Number(to) }).on('error', () => socket.destroy());
    socket.on('error', () => {}).on('close', () => inner.destroy());
    socket.pipe(inner).pipe(socket);
  });
  return listen(server, 'TLS', { address, port });
}

beforeAll(async () => {
  // As behind many proxies, outside names do not resolve here. No query leaves the process.
  const real = dns.lookup;
  const spy = vi.spyOn(dns, 'lookup').mockImplementation((name, ...rest) => {
    if (isIP(name) || name === 'known.inside.test') return real(isIP(name) ? name : address, ...rest);
    process.nextTick(rest.at(-1), Object.assign(new Error(`${name} is not known`), { code: 'ENOTFOUND' }));
  });
  syncBuiltinESMExports();
  scope.defer(() => {
    spy.mockRestore();
    syncBuiltinESMExports();
  });

  const dir = tempDir(scope);
  corporate = await corporateCa(scope);
  credential = await corporate.issue([...NAMES, address]);
  const registry = await startRegistry(scope);
  digest = await registry.push(
    writeLayout(tempDir(scope), { layers: [layer([{ name: 'a', content: 'hello' }])] }),
    'team/app:1',
  );
  scope.add(await serveTls(8443, registry.host));
  scope.add(await serveTls(3129, `${address}:3128`));

  writeFileSync(join(dir, 'hosts'), `${address} ${NAMES.join(' ')}\n`);
  writeFileSync(join(dir, 'nsswitch.conf'), 'hosts: files\n');
  writeFileSync(join(dir, 'proxy.conf'), `Listen ${address}\nPort 3128\nBasicAuth weft ${PASSWORD}\nLogLevel Info\n`);
  const { program } = await provide({ program: debian('tinyproxy', 'tinyproxy-bin', 'usr/bin/tinyproxy') });
  const script = `for file in hosts nsswitch.conf; do mount --bind $file /etc/$file; done; exec ${program} -d -c proxy.conf`;
  tinyproxy = launch(scope, ['unshare', '--mount', 'sh', '-ec', script], { cwd: dir });
  await eventually(() => tinyproxy.stdout + tinyproxy.stderr, expect.stringContaining('Accepting connections'));
});

async function resolve(host, settings = {}, access = {}) {
  const outbound = await Outbound.read({
    trustedCaFile: corporate.trustedCaFile,
    proxy: { url, except: [] },
    ...settings,
  });
  return resolveDigest(parseReference(`${host}/team/app:1`), access, await programs(), scope.signal, outbound);
}

it("an agent fetches the issuer's keys and pins a tag through it", async () => {
  const own = testScope();
  const issuer = 'https://dex.outside.test:8444';
  const signer = await startIssuer(own, address);
  signer.discovery = { issuer, jwks_uri: `${issuer}/keys` };
  own.add(await serveTls(8444, new URL(signer.url).host));
  const {
    config,
    ca,
    address: gateway,
  } = await prepareAppliance(own, { oidc: { issuer }, proxy: { url }, trustedCaFile: corporate.trustedCaFile });
  const { log, text } = keptLog();
  own.add(await startAgent(config, await programs(), log));
  const token = await signer.sign({ iss: issuer, groups: ['weft:admin'] });
  const origin = `https://${gateway}:7443`;
  const client = new WeftClient({ servers: [origin], ca, token });
  own.defer(() => client.close());
  await client.projects.put('acme', { spec: {} });
  await client.flavors.put('tiny', { spec: { vcpu: 1, ram: '128Mi' } });
  await addHost(own, { client, call: httpClient(own, origin, ca, token), address: gateway, config, ca }, 'host-a');
  const { status } = await client
    .microvms('acme')
    .put('app', { spec: { image: `${REGISTRY}/team/app:1`, flavor: 'tiny' } });
  expect(status.imageDigest).toBe(digest);
  expect(text()).not.toContain('sesame');
});

it("a host's cache pulls through it, also when it is reached by HTTPS", async () => {
  const proxy = { url: url.replace('http:', 'https:').replace(':3128', ':3129'), except: [] };
  const outbound = await Outbound.read({ trustedCaFile: corporate.trustedCaFile, proxy });
  const cache = await openCache(testScope(), { outbound });
  const { disk } = await cache.acquire(imageRequest({ digest, registry: { host: REGISTRY, repository: 'team/app' } }));
  expect((await inspectDisk(disk)).read('a')).toBe('hello');
});

it('does not make an untrusted certificate good', async () => {
  await expect(resolve(REGISTRY, { trustedCaFile: undefined })).rejects.toThrow('is not trusted');
});

it.each([address, 'known.inside.test', 'registry', 'registry.corp.internal'])(
  'refuses %s until an admin allows it',
  async (host) => {
    await expect(resolve(`${host}:8443`)).rejects.toThrow('is on an internal address');
    expect(await resolve(`${host}:8443`, {}, { allowed: { plainHttp: false, otherHosts: [] } })).toBe(digest);
  },
);

it('says why the proxy failed, without its password', async () => {
  const failureWith = (bad) => resolve(REGISTRY, { proxy: { url: bad, except: [] } }).catch((error) => inspect(error));
  const refused = await failureWith(url.replace('sesame', 'sesame2'));
  const away = await failureWith(url.replace(':3128', ':3130'));
  expect(refused).toMatch(/the proxy http:\S+:3128 answered 40[17] .* check the user and password/);
  expect(away).toMatch(/the proxy http:\S+:3130 failed: .*ECONNREFUSED/);
  expect(refused + away).not.toContain('sesame');
});

it("passes it by for exceptions, the cluster's zone and loopback", async () => {
  const dead = url.replace(':3128', ':3130');
  const allowed = { allowed: { plainHttp: false, otherHosts: [] } };
  expect(await resolve('known.inside.test:8443', { proxy: { url: dead, except: ['inside.test'] } }, allowed)).toBe(
    digest,
  );
  expect(
    await resolve('known.inside.test:8443', { proxy: { url: dead, except: [] }, zone: 'inside.test' }, allowed),
  ).toBe(digest);

  const proxy = new HttpProxy({
    url,
    except: ['.Corp.example', '10.0.0.0/8', '192.0.2.7', '2001:db8::1', 'a.test:5000', '10.0.0.0/99'],
  });
  const direct = [
    'corp.example',
    'a.b.corp.example.',
    '10.9.8.7',
    '192.0.2.7',
    '2001:db8::1',
    'localhost',
    '127.0.0.9',
    '::1',
  ];
  const proxied = ['notcorp.example', 'corp.example.com', '11.0.0.1', '192.0.2.70', '2001:db8::2', 'a.test'];
  expect([...direct, ...proxied].filter((host) => proxy.carries(host, 443))).toEqual(proxied);
  expect(proxy.carries('a.test', 5000)).toBe(false);
});
