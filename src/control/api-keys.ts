import { randomBytes } from 'node:crypto';
import { API_KEY_PREFIX, apiKeyKind, hasExpired } from '../resources/api-key.js';
import { invalidField, WeftError } from '../resources/errors.js';
import type { StoredApiKey } from '../resources/stored-api-key.js';
import { sha256 } from '../runtime/secrets.js';
import { type Incoming, type KindRules, revise } from './revise.js';

function reviseKey(incoming: Incoming, old: StoredApiKey | undefined, createdBy: string, hash: string): StoredApiKey {
  const row = revise(apiKeyKind, incoming, old);
  if (row.spec.expiresAt !== old?.spec.expiresAt && hasExpired(row.spec))
    throw invalidField('spec.expiresAt', 'is in the past; to revoke a key, delete it');
  return { ...row, status: { ...row.status, createdBy }, internal: { ...row.internal, hash } };
}

export const apiKeyRules: KindRules<StoredApiKey> = {
  create: (incoming, { identity }) => {
    const key = API_KEY_PREFIX + randomBytes(32).toString('hex');
    const row = reviseKey(incoming, undefined, identity.user, sha256(key));
    return { row, shown: { ...row, status: { ...row.status, key } } };
  },
  admit: (_draft, incoming, old) => {
    if (old) return reviseKey(incoming, old, old.status.createdBy, old.internal.hash);
    throw new WeftError(
      'invalid',
      `apply cannot create an API key, since it could not show it: run "weft api-key create ${incoming.name}" first`,
    );
  },
  usedBy: () => [],
};
