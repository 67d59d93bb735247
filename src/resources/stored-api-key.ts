// Part of what is in etcd: see stored.ts.

import type { apiKeyKind } from './api-key.js';
import type { Stored } from './kind.js';

/** `hash` is the key's SHA-256. With 256 random bits there is nothing to guess, so it needs no salt or stretching. */
export type StoredApiKey = Stored<typeof apiKeyKind, { hash: string }>;

export const apiKeyIndexes = {
  project: (key: StoredApiKey) => key.project,
  hash: (key: StoredApiKey) => key.internal.hash,
};
