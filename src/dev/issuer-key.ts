import { generateKeyPairSync } from 'node:crypto';
import { join } from 'node:path';
import { SignJWT } from 'jose';
import { z } from 'zod';
import { WeftError } from '../resources/errors.js';
import { readState, writeState } from '../runtime/files.js';
import { randomId } from '../runtime/secrets.js';
import { devPaths, issuerOf, requireSettings } from './layout.js';

const keyFileSchema = z.object({ key: z.looseObject({ kty: z.string(), kid: z.string() }) });

/** The embedded issuer's signing key, as a JWK. RSA, as dex's is. */
export async function issuerKey(dir: string): Promise<z.output<typeof keyFileSchema>['key']> {
  const file = join(devPaths(dir).issuer, 'key.json');
  const saved = await readState(file, keyFileSchema);
  if (saved) return saved.key;
  const jwk = generateKeyPairSync('rsa', { modulusLength: 2048 }).privateKey.export({ format: 'jwk' });
  const key = { ...jwk, kty: 'RSA', kid: randomId(), alg: 'RS256', use: 'sig' };
  await writeState(file, { key });
  return key;
}

/** An access token like those of the embedded issuer, without the browser. */
export async function signDevToken(
  dir: string,
  subject: string,
  groups: readonly string[],
  ttlMs: number,
): Promise<string> {
  const settings = await requireSettings(dir);
  if (settings.oidcIssuer)
    throw new WeftError(
      'environment',
      `this folder trusts ${settings.oidcIssuer}: get a token there, or with "weft login"`,
    );
  const key = await issuerKey(dir);
  return new SignJWT({ groups })
    .setProtectedHeader({ alg: 'RS256', kid: key.kid })
    .setIssuer(issuerOf(settings))
    .setAudience('weft')
    .setSubject(subject)
    .setIssuedAt()
    .setExpirationTime(Math.ceil((Date.now() + ttlMs) / 1000))
    .sign(key);
}
