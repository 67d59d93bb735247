// Part of what is in etcd: see stored.ts.

import type { FunctionRecord, functionKind } from './function.js';
import type { Serve, Serving } from './guest.js';
import type { ImageSource } from './image-source.js';
import type { Stored } from './kind.js';
import type { Engine } from './model.js';
import type { Template } from './template.js';
import type { WeightSet } from './weights.js';

export interface FunctionVersion {
  id: string;
  spec: FunctionRecord['spec'];
  /** What `spec.image` was pinned to. A built-in image has none. */
  source?: ImageSource | undefined;
  /** Whether it ever took the calls. */
  served?: true | undefined;
}

/** `versions` are those of the status, in the same order. */
export type StoredFunction = Stored<typeof functionKind, { versions: FunctionVersion[] }>;

export const functionIndexes = { project: (row: StoredFunction) => row.project };

/** The replicas of one version that have failed in a row. */
export interface Failures {
  count: number;
  /** Of the latest that counted, in milliseconds since 1970. */
  at: number;
  reason: string;
  /** Whether the pool has had all the healthy replicas that it wants since. */
  recovered?: true | undefined;
}

export interface PoolVersion {
  version: string;
  protocol: Serve['protocol'];
  azs?: string[] | undefined;
  /** A hash of all that a running replica cannot change. Versions that have the same can share their replicas. */
  guest: string;
  template: Template;
  source?: ImageSource | undefined;
  serve: Pick<Serve, 'port' | 'healthPath' | 'healthTimeoutMs'>;
  snapshot: boolean;
  serving: Omit<Serving, 'version'>;
  scale: { min: number; max: number; idleMs: number };
  /** How long a replica may run before it is healthy. */
  startMs: number;
  /** Whether a replica of its guest has ever been healthy. */
  proven?: true | undefined;
  failures?: Failures | undefined;
}

/** Replicas of one template. Its id is its owner's `status.id`, and it lives as long as its owner. */
export interface StoredPool {
  project: string;
  owner: { kind: 'Function' | 'Model'; name: string; uid: string };
  /** What takes the calls. While another version rolls out, its healthy replicas take calls too. */
  current: PoolVersion;
  /** It becomes `current` once a replica of it is healthy. */
  next?: PoolVersion | undefined;
  /** The latest version, if it was given up. */
  rejected?: { version: string; reason: string } | undefined;
  /** It outlasts the replica, so that a crash can still be looked into. */
  lastFailure?: { replica: string; reason: string; console: string[] } | undefined;
  /** Those that have had a replica lately, and so have its image and its snapshot. Latest first. */
  hosts: string[];
}

/** The weights that a replica of `pool` may need to boot. */
export function weightSetsOf(_pool: StoredPool): WeightSet[] {
  return []; // PLACEHOLDER
}

/** What a gateway needs to know of the profile that a model's replica runs. */
export interface ReplicaProfile {
  name: string;
  engine: Engine;
  priority: number;
  weight: number;
  /** The name that the engine knows the model by. */
  model: string;
}

/** What a microVM of a pool knows of it. */
export interface Membership {
  pool: string;
  serving: Serving;
  /** As in its `PoolVersion`. */
  guest: string;
  azs?: string[] | undefined;
  /** The AZs to try first, in order. */
  prefer?: string[] | undefined;
  profile?: ReplicaProfile | undefined;
}
