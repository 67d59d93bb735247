// Part of what is in etcd: see stored.ts.

import type { Engine } from './engine.js';
import type { FunctionRecord, functionKind } from './function.js';
import type { Launch, Serve, Serving } from './guest.js';
import type { ImageSource } from './image-source.js';
import type { Stored } from './kind.js';
import type { MicroVM } from './microvm.js';
import type { Release } from './stored-release.js';
import type { Template } from './template.js';
import type { WeightSet } from './weights.js';

export interface FunctionVersion {
  id: string;
  spec: FunctionRecord['spec'];
  /** What `spec.image` was pinned to. A built-in image has none. */
  source?: ImageSource | undefined;
  release?: Release | undefined;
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

/** One way to run a replica. A function has one, and a model one for each profile. */
export interface PoolGuest {
  /** A hash of all that a running replica cannot change. Versions that have the same can share those replicas. */
  guest: string;
  /** Of a model's: the same hash without its files, volumes, flavor and stop grace. */
  setup?: string | undefined;
  template: Template & Pick<MicroVM['spec'], 'volumes' | 'config'>;
  source?: ImageSource | undefined;
  serve: Pick<Serve, 'port' | 'healthPath' | 'healthMayRedirect' | 'healthTimeoutMs' | 'keyVariable'>;
  /** With one, `template` is that of its lead. */
  release?: Release | undefined;
  weights?: Launch['weights'];
  /** The option that tells its command the number of GPUs. That is known only at a start, since a flavor can change. */
  gpusOption?: string | undefined;
  profile?: ReplicaProfile | undefined;
}

/** It is its own first guest. */
export interface PoolVersion extends PoolGuest {
  version: string;
  protocol: Serve['protocol'];
  azs?: string[] | undefined;
  /** The guests to try next, in order. */
  alternatives?: PoolGuest[] | undefined;
  /** The files behind the `weights` of its guests. */
  weightSets?: WeightSet[] | undefined;
  snapshot: boolean;
  serving: Omit<Serving, 'version'>;
  scale: { min: number; max: number; idleMs: number };
  /** How long a replica may run before it is healthy. */
  startMs: number;
  /** Whether a replica of it has ever been healthy. */
  proven?: true | undefined;
  failures?: Failures | undefined;
  /** Of a model: the same for each guest by itself, by its hash. */
  records?: Record<string, GuestRecord> | undefined;
}

export interface GuestRecord {
  proven?: true | undefined;
  failures?: Failures | undefined;
}

export function guestsOf(version: PoolVersion): PoolGuest[] {
  return [version, ...(version.alternatives ?? [])];
}

/** The replicas of a function, whose `status.id` is its id, or of the models whose `internal.pool` is. It goes with them. */
export interface StoredPool {
  project: string;
  /** For ComfyUI models it names their environment, which has no record. */
  owner: { kind: 'Function' | 'Model'; name: string; uid: string };
  /** What takes the calls. While another version rolls out, its healthy replicas take calls too. */
  current: PoolVersion;
  /** It becomes `current` once a replica of it is healthy. */
  next?: PoolVersion | undefined;
  /** The latest version, if it was given up. A model's has `attempt`, a hash of all that could make another try end better. */
  rejected?: { version: string; reason: string; attempt?: string | undefined } | undefined;
  /** It outlasts the replica, so that a crash can still be looked into. */
  lastFailure?: { replica: string; reason: string; console: string[] } | undefined;
  /** Those that have had a replica lately, and so have its image and its snapshot. Latest first. */
  hosts: string[];
}

/** The weights that a replica of `pool` may need to boot. Of two sets with one id, it gets the URLs and tokens of its own version. */
export function weightSetsOf(
  { current, next }: StoredPool,
  replica?: Pick<Membership, 'guest' | 'proves'>,
): WeightSet[] {
  const isOnTrial = replica && (replica.proves || !guestsOf(current).some(({ guest }) => guest === replica.guest));
  return (isOnTrial ? [next, current] : [current, next])
    .flatMap((version) => version?.weightSets ?? [])
    .filter(({ id }, index, all) => all.findIndex((each) => each.id === id) === index);
}

/** What a gateway needs to know of the profile that a model's replica runs. */
export interface ReplicaProfile {
  name: string;
  engine: Engine;
  priority: number;
  weight: number;
  /** The name that the engine knows the model by. */
  model: string;
  /** In a ComfyUI environment: the names of the models whose files it has. */
  members?: string[] | undefined;
}

/** What a microVM of a pool knows of it. */
export interface Membership {
  pool: string;
  serving: Serving;
  /** As in its `PoolGuest`. */
  guest: string;
  azs?: string[] | undefined;
  /** The AZs to try first, in order. */
  prefer?: string[] | undefined;
  /** Set if it was started to prove the next version, with a guest that the current one has too. */
  proves?: true | undefined;
  profile?: ReplicaProfile | undefined;
}
