import { existsSync } from 'node:fs';
import { join } from 'node:path';
import { UnsecuredJWT } from 'jose';
import { Agent } from 'undici';
import { describe, expect, it, onTestFinished, vi } from 'vitest';
import { JwksCache } from '../src/gateway/jwks-cache.js';
import { TokenVerifier } from '../src/gateway/tokens.js';
import { DNS_LABEL } from '../src/resources/names.js';
import { signAdminToken } from '../src/runtime/pki.js';
import { prepareAppliance } from './support/appliance.js';
import { newKey, startIssuer } from './support/issuer.js';
import { quietLog, testScope } from './support/scope.js';

const HOUR = 3_600_000;
const refused = { code: 'unauthenticated' };

async function setUp(oidc?) {
  const scope = testScope();
  const { dir, address, config, pki, keys } = await prepareAppliance(scope, { oidc });
  const issuer = await startIssuer(scope, address);
  const clock = { ms: Date.now() };
  const file = join(dir, 'jwks.json');
  const dispatcher = new Agent();
  const caches = [];
  scope.defer(async () => {
    await dispatcher.destroy();
    for (const cache of caches) await cache.settled();
  });
  const open = async (refreshMs = HOUR) => {
    const options = {
      issuer: issuer.url,
      file,
      refreshMs,
      maxAgeMs: 168 * HOUR,
      dispatcher,
      log: quietLog,
      signal: scope.signal,
    };
    const cache = await JwksCache.open({ ...options, now: () => clock.ms });
    caches.push(cache);
    return new TokenVerifier(config.oidc, cache, pki.adminPublicKey);
  };
  return { issuer, clock, file, open, keys, caches };
}

describe('a token', () => {
  it('passes as dex issues it, and gets a user name that is a DNS label', async () => {
    const { issuer, open } = await setUp();
    const claims = {
      sub: 'CgNhbmESBGxkYXA',
      aud: ['other', 'weft'],
      groups: ['ml'],
      email: 'ana@example.com',
      email_verified: true,
    };
    const identity = await (await open()).verify(await issuer.sign(claims));
    expect(identity).toMatchObject({ subject: claims.sub, groups: ['ml'], email: 'ana@example.com', admin: false });
    expect(identity.user).toMatch(DNS_LABEL);
  });

  it('is refused for each thing that can be wrong with it', async () => {
    const { issuer, open } = await setUp();
    const verifier = await open();
    const now = Math.floor(Date.now() / 1000);
    const [{ kid, jwk }] = issuer.keys;
    const bad = {
      'another issuer': issuer.sign({ iss: 'https://other.example' }),
      'no issuer': issuer.sign({ iss: undefined }),
      'another audience': issuer.sign({ aud: 'other' }),
      'no audience': issuer.sign({ aud: undefined }),
      expired: issuer.sign({ exp: now - 1 }),
      'no expiry': issuer.sign({ exp: undefined }),
      'not yet valid': issuer.sign({ nbf: now + 600 }),
      'no subject': issuer.sign({ sub: undefined }),
      'forged under a known kid': issuer.sign({}, { ...newKey(), kid }),
      symmetric: issuer.sign({}, { kid, privateKey: Buffer.from(JSON.stringify(jwk)) }, { alg: 'HS256' }),
      unsigned: new UnsecuredJWT({ iss: issuer.url, aud: 'weft', sub: 'ana', exp: now + 60 }).encode(),
      "the issuer posing as the cluster's key": issuer.sign({ iss: 'weft:cluster', aud: 'weft:cluster' }),
      noise: 'a.b.c',
    };
    for (const [what, token] of Object.entries(bad))
      await expect(verifier.verify(await token), what).rejects.toMatchObject(refused);
  });

  it('is remembered only until it expires', async () => {
    const { issuer, open } = await setUp();
    const verifier = await open();
    const exp = Math.floor(Date.now() / 1000) + 600;
    const token = await issuer.sign({ exp });
    expect(verifier.known(token)).toBeUndefined();
    expect(await verifier.verify(token)).toBe(verifier.known(token));
    const now = vi.spyOn(Date, 'now').mockReturnValue(exp * 1000);
    onTestFinished(() => now.mockRestore());
    expect(verifier.known(token)).toBeUndefined();
    await expect(verifier.verify(token)).rejects.toMatchObject(refused);
  });

  it('takes groups from the claim that is set, and an email address only if verified', async () => {
    const { issuer, open } = await setUp({ groupsClaim: 'roles', adminGroups: ['CN=Ops'] });
    const verifier = await open();
    expect(await verifier.verify(await issuer.sign({ roles: 'CN=Ops', email: 'a@example.com' }))).toMatchObject({
      admin: true,
      email: undefined,
    });
    expect(await verifier.verify(await issuer.sign({ groups: ['weft:admin'] }))).toMatchObject({ admin: false });
  });

  it('passes without a kid, whichever key signed it', async () => {
    const { issuer, open } = await setUp();
    issuer.keys.push(newKey());
    expect((await (await open()).verify(await issuer.sign({}, issuer.keys[1], { kid: undefined }))).user).toBe('ana');
  });
});

describe("the issuer's keys", () => {
  it('are fetched once for a brand-new key, and at most once in 5 s for unknown ones', async () => {
    const { issuer, open, clock } = await setUp();
    const verifier = await open();
    await verifier.verify(await issuer.sign());
    clock.ms += 5000;
    issuer.keyFetches = 0;
    issuer.keys.push(newKey());
    const tokens = await Promise.all(Array.from({ length: 20 }, (_, n) => issuer.sign({ sub: `user-${n}` })));
    await Promise.all(tokens.map((token) => verifier.verify(token)));
    const stranger = async () =>
      expect(verifier.verify(await issuer.sign({}, newKey()))).rejects.toMatchObject(refused);
    for (let n = 0; n < 5; n++) await stranger();
    expect(issuer.keyFetches).toBe(1);
    clock.ms += 5000;
    await stranger();
    expect(issuer.keyFetches).toBe(2);
  });

  it('are on disk once a fetch under way has settled', async () => {
    const { issuer, open, file, caches } = await setUp();
    let answer;
    issuer.delay = new Promise((resolve) => {
      answer = resolve;
    });
    await open();
    await expect.poll(() => issuer.keyFetches).toBe(1);
    answer();
    await caches[0].settled();
    expect(existsSync(file)).toBe(true);
  });

  it('are fetched again for a key that a fetch under way has just missed', async () => {
    const { issuer, open, clock } = await setUp();
    const verifier = await open(50);
    await verifier.verify(await issuer.sign());
    let release;
    issuer.delay = new Promise((resolve) => (release = resolve));
    issuer.keyFetches = 0;
    clock.ms += 5000;
    await expect.poll(() => issuer.keyFetches).toBe(1);
    issuer.keys.push(newKey());
    const verified = verifier.verify(await issuer.sign());
    setImmediate(release);
    expect((await verified).user).toBe('ana');
  });

  it('come from disk while the issuer is down, up to their age limit', async () => {
    const { issuer, open, clock, file, keys } = await setUp();
    await open();
    await expect.poll(() => existsSync(file)).toBe(true);
    issuer.down = true;
    clock.ms += 100 * HOUR;
    const restarted = await open();
    const token = await issuer.sign();
    expect((await restarted.verify(token)).user).toBe('ana');
    clock.ms += 100 * HOUR;
    await expect(restarted.verify(token)).rejects.toMatchObject({
      code: 'unavailable',
      message: expect.stringContaining('too old'),
    });
    expect((await restarted.verify(await signAdminToken(keys, 'operator', 60))).admin).toBe(true);
  });

  it('stop working once withdrawn, even for a token that passed before', async () => {
    const { issuer, open, clock } = await setUp();
    const verifier = await open(50);
    const token = await issuer.sign();
    await verifier.verify(token);
    issuer.keys = [newKey()];
    clock.ms += 100;
    await expect.poll(() => verifier.verify(token).catch((error) => error)).toMatchObject(refused);
  });

  it('are still refreshed after the clock has been set back', async () => {
    const { issuer, open, clock } = await setUp();
    const verifier = await open(50);
    const token = await issuer.sign();
    await verifier.verify(token);
    issuer.keys = [newKey()];
    clock.ms -= HOUR;
    await expect.poll(() => verifier.verify(token).catch((error) => error)).toMatchObject(refused);
  });

  it('are not taken from a discovery document of another issuer', async () => {
    const { issuer, open } = await setUp();
    issuer.discovery.issuer = 'https://other.example';
    await expect((await open()).verify(await issuer.sign())).rejects.toThrow(
      /never been fetched.*is "https:\/\/other.example", and oidc.issuer/,
    );
  });
});
