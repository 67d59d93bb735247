// Part of what is in etcd: see stored.ts.

import type { apiKeyKind } from './api-key.js';
import type { Stored } from './kind.js';

export type StoredApiKey = Stored<typeof apiKeyKind, { hash: string }>;

export const apiKeyIndexes = {
  project: (key: StoredApiKey) => key.project,
  hash: (key: StoredApiKey) => key.internal.hash,
};
