import { createPrivateKey, generateKeyPairSync, X509Certificate } from 'node:crypto';
import { once } from 'node:events';
import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { connect } from 'node:tls';
import { decodeJwt, decodeProtectedHeader, SignJWT } from 'jose';
import { Registry } from 'prom-client';
import { beforeAll, describe, expect, it } from 'vitest';
import { watchOwnCertificate } from '../src/gateway/operator-certificate.js';
import { listenTls } from '../src/gateway/tls-listeners.js';
import { startNodeDaemon } from '../src/node-daemon/daemon.js';
import { Upgrades } from '../src/node-daemon/upgrades.js';
import { nodeConfigSchema } from '../src/resources/config.js';
import { createKey, expiryOf } from '../src/runtime/certificates.js';
import { signHostProof } from '../src/runtime/host-proof.js';
import { checkOwnCertificate } from '../src/runtime/own-certificate.js';
import { prepareAppliance, startAppliance } from './support/appliance.js';
import { corporateCa, DAY_MS, encrypted, keptLog, metricOf } from './support/corporate.js';
import { programs } from './support/programs.js';
import { freshAddress, suiteScope, tempDir, testScope } from './support/scope.js';
import { joinHost } from './support/scripted-host.js';

const NAMES = ['api.weft.internal', 'weft-a.weft.internal'];

const scope = suiteScope();
let corporate;

beforeAll(async () => {
  corporate = await corporateCa(scope);
});

/** The certificate that a server shows, whatever it is worth. */
async function shownBy(host, port, options?) {
  const socket = connect({ host, port, rejectUnauthorized: false, ...options });
  await once(socket, 'secureConnect');
  const certificate = socket.getPeerCertificate(true);
  socket.on('error', () => {}).destroy();
  return certificate;
}

describe('an own certificate', () => {
  it('passes with warnings for names that it lacks and for a near end', async () => {
    const check = ({ cert, key }) => checkOwnCertificate(cert, key, [...NAMES, '192.0.2.1']);
    expect(check(await corporate.issue(['*.weft.internal']))).toEqual([]);
    expect(check(await corporate.issue([NAMES[0]], { lifetimeMs: 29 * DAY_MS }))).toEqual([
      expect.stringContaining('does not cover weft-a.weft.internal'),
      expect.stringContaining('ends within 30 days'),
    ]);
  });

  it('is refused if it is damaged or has expired, or its key is wrong or encrypted', async () => {
    const { cert, key } = await corporate.issue(NAMES);
    const old = await corporate.issue(NAMES, { lifetimeMs: -1000 });
    const cases = [
      [key, key, 'holds no certificate'],
      [cert.slice(0, -100), key, 'number 2 cannot be read'],
      [cert, cert, 'holds no private key'],
      [cert, createKey(), 'does not match'],
      [corporate.ca + cert, key, 'must come first'],
      [cert, encrypted(key, 'pkcs8'), 'is encrypted'],
      [cert, encrypted(key, 'sec1'), 'is encrypted'],
      [old.cert, old.key, 'expired at'],
    ];
    for (const [badCert, badKey, text] of cases)
      expect(() => checkOwnCertificate(badCert, badKey, NAMES)).toThrow(text);
  });

  it.each([
    ['rsa', { modulusLength: 2048 }],
    ['ec', { namedCurve: 'P-384' }],
  ])('with an %s key is shown, with its chain, for the names that it covers', async (type, options) => {
    const own = testScope();
    const key = generateKeyPairSync(type, options).privateKey.export({ type: 'pkcs8', format: 'pem' });
    const { address, config, pki } = await prepareAppliance(own, (await corporate.issue([NAMES[0]], { key })).files);
    const { log, text } = keptLog();
    const certificates = { cluster: pki.tls, own: await watchOwnCertificate(config, log, new Registry(), own.signal) };
    const settings = { addresses: [address], port: 7443, handshakeMs: 10_000, ...certificates };
    own.add(await listenTls(settings, (socket) => socket.on('error', () => {})));
    for (const maxVersion of ['TLSv1.2', 'TLSv1.3']) {
      const shown = (servername) => shownBy(address, 7443, { servername, maxVersion });
      expect(await shown('API.weft.internal')).toMatchObject({
        subject: { CN: 'corporate' },
        issuerCertificate: { subject: { CN: 'Corporate CA' } },
      });
      for (const other of [NAMES[1], undefined]) expect((await shown(other)).subject.CN).toBe('weft-a');
    }
    expect(text()).toContain('does not cover weft-a.weft.internal');
  });
});

describe("hosts' certificates, behind a gateway whose own has expired", () => {
  let appliance;
  let expired;

  beforeAll(async () => {
    expired = await corporate.issue(NAMES, { lifetimeMs: -1000 });
    appliance = await startAppliance(scope, expired.files);
  });

  const renew = (name, token) => appliance.call('POST', `/hosts/${name}/certificate`, { token });

  it('the gateway shows it by name, and exports its end', async () => {
    const { address } = appliance;
    expect((await shownBy(address, 7443, { servername: NAMES[1] })).subject.CN).toBe('corporate');
    expect(await metricOf(address, 7490, 'weft_own_certificate_expiry_timestamp_seconds')).toBe(
      expiryOf(expired.cert) / 1000,
    );
  });

  it('are renewed for the pinned key alone, and not for a removed host', async () => {
    const { key, cert } = await joinHost(appliance, 'one');
    const other = await joinHost(appliance, 'two');
    expect((expiryOf(cert) - Date.now()) / DAY_MS).toBeCloseTo(90, 1);
    const proof = await signHostProof('one', key);
    const { status, body } = await renew('one', proof);
    expect(status).toBe(200);
    expect(new X509Certificate(body.certificate).checkPrivateKey(createPrivateKey(key))).toBe(true);

    const hourAgo = Math.floor(Date.now() / 1000) - 3600;
    const stale = await new SignJWT({ ...decodeJwt(proof), iat: hourAgo, exp: hourAgo + 60 })
      .setProtectedHeader(decodeProtectedHeader(proof))
      .sign(createPrivateKey(key));
    for (const token of [stale, await signHostProof('one', other.key), await signHostProof('two', key), 'nonsense'])
      expect((await renew('one', token)).status).toBe(401);
    expect((await appliance.call('GET', '/whoami', { token: proof })).status).toBe(401);
    await appliance.client.hosts.delete('one');
    expect((await renew('one', proof)).status).toBe(401);
  });

  it('a node daemon renews its own as it runs, after it has expired, and with a new token once it was removed', async () => {
    const own = testScope();
    const { client, ca, pki } = appliance;
    // Below what a config may say, to keep the test short.
    appliance.config.certificateLifetime = '3s';
    const dir = tempDir(own);
    const address = freshAddress();
    const config = nodeConfigSchema.parse({
      name: 'real',
      address,
      dnsServers: [`${appliance.address}:7053`],
      caFile: join(dir, 'ca.pem'),
      joinTokenFile: join(dir, 'join.token'),
      accelerator: 'tcg',
      network: { mode: 'user' },
      confinement: { required: false },
    });
    const invite = async () => {
      await client.hosts.put('real', { spec: { az: 'a' } });
      writeFileSync(config.joinTokenFile, (await client.hosts.createJoinToken('real')).token);
    };
    const { log, text } = keptLog();
    const start = async () =>
      own.add(
        await startNodeDaemon(config, join(dir, 'node'), await programs(), log, own.signal, {
          release: '1',
          upgrades: new Upgrades(dir, '1'),
        }),
      );
    const savedEnd = () => expiryOf(JSON.parse(readFileSync(join(dir, 'node/identity.json'), 'utf8')).cert);
    const servedEnd = async () => Date.parse((await shownBy(address, 7446, pki.tls)).valid_to);
    const connected = () => expect.poll(() => metricOf(address, 7491, 'weft_node_connected')).toBe(1);
    writeFileSync(config.caFile, ca);
    await invite();
    let daemon = await start();
    writeFileSync(config.joinTokenFile, 'spent');
    await connected();

    const first = savedEnd();
    await expect.poll(savedEnd).toBeGreaterThan(first);
    await expect.poll(servedEnd).toBeGreaterThan(first);
    expect(await metricOf(address, 7491, 'weft_node_certificate_expiry_timestamp_seconds')).toBeGreaterThan(
      first / 1000,
    );
    expect(readFileSync(join(appliance.dir, 'audit.log'), 'utf8')).toMatch(
      /"user":"host\/real","issuer":"weft:host-key".*"operation":"renewHostCertificate".*"status":200/,
    );

    const stayOff = async () => {
      await daemon.stop();
      await expect.poll(() => Date.now()).toBeGreaterThan(savedEnd() + 1000);
    };
    await stayOff();
    daemon = await start();
    await connected();

    await stayOff();
    await client.hosts.delete('real');
    await start();
    await expect.poll(text).toContain('the cluster does not know this key');
    expect(savedEnd()).toBeLessThan(Date.now());
    await invite();
    await connected();
  });
});
