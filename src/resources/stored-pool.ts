// Part of what is in etcd: see stored.ts.

import type { FunctionRecord, functionKind } from './function.js';
import type { Serving } from './guest.js';
import type { ImageSource } from './image-source.js';
import type { Stored } from './kind.js';

export interface FunctionVersion {
  id: string;
  spec: FunctionRecord['spec'];
  /** What `spec.image` was pinned to. A built-in image has none. */
  source?: ImageSource | undefined;
}

/** `versions` are those of the status, in the same order. */
export type StoredFunction = Stored<typeof functionKind, { versions: FunctionVersion[] }>;

export const functionIndexes = { project: (row: StoredFunction) => row.project };

/** Replicas of one template. Its id is its owner's `status.id`, and it lives as long as its owner. */
export interface StoredPool {
  project: string;
  owner: { kind: 'Function'; name: string };
  /** What takes the calls. While another version rolls out, its healthy replicas take calls too. */
  current: { version: string; protocol: 'http' | 'grpc'; azs?: string[] | undefined };
}

/** What a microVM of a pool knows of it. */
export interface Membership {
  pool: string;
  serving: Serving;
}
