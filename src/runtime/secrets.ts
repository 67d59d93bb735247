import { createCipheriv, createDecipheriv, createHash, randomBytes, randomUUID } from 'node:crypto';
import { WeftError } from '../resources/errors.js';
import type { Sealed } from '../resources/stored.js';

/** 80 random bits in hex. `randomUUID` draws on a pool, so it is far cheaper than `randomBytes`. */
export function randomId(): string {
  const uuid = randomUUID();
  return uuid.slice(0, 8) + uuid.slice(24);
}

export function sha256(data: string | Uint8Array): string {
  return createHash('sha256').update(data).digest('hex');
}

/** AES-256 keys by id. New data is sealed with `current`; the others still open what they sealed. */
export interface Keyring {
  current: string;
  keys: Record<string, string>;
}

export function createKeyring(): Keyring {
  const current = randomId();
  return { current, keys: { [current]: randomBytes(32).toString('base64') } };
}

function keyOf(keyring: Keyring, keyId: string): Buffer {
  const key = keyring.keys[keyId];
  if (!key) throw new WeftError('internal', `the data is sealed with key ${keyId}, which this appliance lacks`);
  return Buffer.from(key, 'base64');
}

/** `context` binds the data to its place, so that it cannot be opened from another. */
export function seal(keyring: Keyring, text: string, context: string): Sealed {
  const nonce = randomBytes(12);
  const cipher = createCipheriv('aes-256-gcm', keyOf(keyring, keyring.current), nonce).setAAD(Buffer.from(context));
  const body = Buffer.concat([cipher.update(text), cipher.final()]);
  return { keyId: keyring.current, data: Buffer.concat([nonce, cipher.getAuthTag(), body]).toString('base64') };
}

export function unseal(keyring: Keyring, { keyId, data }: Sealed, context: string): string {
  const bytes = Buffer.from(data, 'base64');
  const cipher = createDecipheriv('aes-256-gcm', keyOf(keyring, keyId), bytes.subarray(0, 12));
  cipher.setAAD(Buffer.from(context)).setAuthTag(bytes.subarray(12, 28));
  return Buffer.concat([cipher.update(bytes.subarray(28)), cipher.final()]).toString();
}
