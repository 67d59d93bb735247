// The shape of what is in etcd. Every later release must read it: add optional fields, and change none.

import type { Assignment, GuestState, Instance, Launch } from './guest.js';
import { SYSTEM_PROJECT } from './image.js';
import type { ImageSource } from './image-source.js';
import type { Kind, RecordOf, Stored } from './kind.js';
import type { Kinds, Plural } from './kinds.js';
import { apiKeyIndexes, type StoredApiKey } from './stored-api-key.js';
import { modelIndexes, type StoredModel } from './stored-model.js';
import { functionIndexes, type Membership, type StoredFunction, type StoredPool } from './stored-pool.js';
import type { PodRole } from './stored-release.js';
import { type StoredTask, taskIndexes } from './stored-task.js';
import { type StoredUsage, usageIndexes } from './stored-usage.js';

export const STORE_FORMAT = 1;

/** A microVM's hold on a host. Scratch and ports are held from the first placement until the host has removed it. */
export interface Claim {
  /** Names the disk on the host. A microVM that moves gets a new claim, and a new disk. */
  uid: string;
  host: string;
  scratchBytes: number;
  ports: Launch['ports'];
  /** Holds vCPU and RAM, until the host confirms that the process is gone. */
  instance?: Instance;
  /** What the instance draws, if its flavor said so. */
  watts?: number | undefined;
  /** The instance's launch is its host's word, and so entitles the host to nothing. */
  adopted?: true | undefined;
}

/** What is kept of a guest that a host holds and no microVM names. It stays as it is until an operator discards it. */
interface Stray extends Pick<Assignment, 'config' | 'stopGraceMs'> {
  /** Absent if its host has nothing but a disk. */
  project?: string | undefined;
  name?: string | undefined;
  /** The uids of those that it mounts, or last did. */
  volumes?: string[] | undefined;
  /** As its host last reported it. */
  phase?: GuestState['phase'] | undefined;
}

/** The restore that filled this cluster. Until `settling`, nothing else is written. */
export interface StoredRestore {
  /** The backup's id. */
  backup: string;
  stage: 'clearing' | 'loading' | 'settling' | 'done';
  /** From `settling` on: every desired state with a lower revision is from before the restore. */
  origin?: number;
}

/** A flavor as it was when a microVM was last started. Editing the flavor must not take a project past its quota. */
export interface Size {
  vcpu: number;
  ramBytes: number;
  scratchBytes: number;
  gpu: number;
  gpuType?: string | undefined;
  watts?: number | undefined;
}

/** The rest of what a microVM takes from its flavor at a start. */
export interface Fittings {
  driver?: ImageSource | undefined;
  shmBytes?: number | undefined;
}

/** A place in the queue for room. Times are milliseconds since 1970. */
interface Waiting {
  since: number;
  /** From then on, room is kept for it. */
  reserveAt: number;
  /** Shared by those that are placed all or none. */
  group?: string | undefined;
}

/** The record that a microVM runs for, in the same project, and what that adds to each launch. */
interface Owner {
  kind: 'Function' | 'Task' | 'Model';
  name: string;
  uid: string;
  launch: Pick<Launch, 'serve' | 'task' | 'weights'>;
  /** Only hosts of these AZs. */
  azs?: string[] | undefined;
}

export type StoredMicroVm = Stored<
  Kinds['microvms'],
  {
    goal: 'run' | 'stop' | 'ended' | 'delete';
    size: Size & Fittings;
    /** What `spec.image` was pinned to. A built-in image has none. */
    source?: ImageSource;
    /** Counts changes to `spec.config`. */
    configRevision?: number;
    /** The instance that gets no grace time. */
    killed?: string | undefined;
    waiting?: Waiting;
    claim?: Claim;
    /** The lease of its next instance, if it may move. */
    leaseMs?: number;
    /** From a restore until its host reports: what the backup wanted of it. That shows whether a user has asked for more. */
    restoredIntent?: string | undefined;
    /** It stands for an appliance, which its host runs from a bundle. */
    appliance?: true;
    /** Set if a controller runs it, and so no user may change it. */
    owner?: Owner;
    replica?: Membership;
    pod?: PodRole;
  }
>;

export type StoredHost = Stored<
  Kinds['hosts'],
  {
    /** The SHA-256 of the one public key that may speak for this host. */
    keyHash?: string;
    joinToken?: { hash: string; expiresAt: string; used: boolean };
    /** The founding or the restore for which the leader has taken over what this host holds. */
    origin?: number | undefined;
    /** The whole sets of weights in its cache, as `weightsKeyOf` names them. */
    weights?: string[] | undefined;
    /** What `spec.engineBuilds` were pinned to. */
    builds?: Record<string, ImageSource> | undefined;
  }
>;

export interface Sealed {
  keyId: string;
  data: string;
}

/** The first answer to a request that had an idempotency key. */
interface StoredReply {
  user: string;
  requestHash: string;
  expiresAt: number;
  outcome: Sealed;
}

export interface StoredLock {
  project: string | undefined;
  name: string;
  holder: string;
  ttl: string;
  leaseHash: string;
  acquiredAt: string;
}

export interface Tables {
  projects: Stored<Kinds['projects']>;
  users: Stored<Kinds['users']>;
  flavors: Stored<Kinds['flavors'], { driver?: ImageSource }>;
  registries: Stored<Kinds['registries']>;
  images: Stored<Kinds['images'], { source: ImageSource }>;
  /** Its `spec` is empty. */
  secrets: Stored<Kinds['secrets'], { data: Sealed }>;
  /** Its uid names its file on its host. */
  volumes: Stored<Kinds['volumes'], { used?: true }>;
  hosts: StoredHost;
  holds: Stored<Kinds['holds']>;
  'power-budgets': Stored<Kinds['power-budgets']>;
  rules: Stored<Kinds['rules']>;
  microvms: StoredMicroVm;
  functions: StoredFunction;
  pools: StoredPool;
  tasks: StoredTask;
  models: StoredModel;
  peers: Stored<Kinds['peers']>;
  usage: StoredUsage;
  'api-keys': StoredApiKey;
  replies: StoredReply;
  locks: StoredLock;
  /** Claims that their microVMs have moved away from, strays, and deleted volumes. They still count, until the host has cleared them. */
  remnants: Claim & { volume?: true; stray?: Stray | undefined };
  /** At most one row, `latest`. */
  restores: StoredRestore;
  /** Hosts that were removed by force, until nothing names them. */
  removedHosts: Record<string, never>;
  /** One row, `current`: the agent that holds office. */
  epoch: { dc: string };
}

export type Table = keyof Tables;

/** What a new cluster comes by when hosts join it and admins sign in. */
const INCIDENTAL: readonly Table[] = ['hosts', 'removedHosts', 'users', 'remnants', 'replies', 'epoch'];

/** A cluster without such a row counts as empty. */
export function isOwnRecord(table: Table, id: string, row: Tables[Table]): boolean {
  if (table === 'projects') return id !== SYSTEM_PROJECT;
  return !INCIDENTAL.includes(table) && !('internal' in row && 'appliance' in row.internal);
}

/** A `stay` guest that is Unknown most likely still serves, and has no other address, so it keeps its name. */
export function hasDnsName({ status, spec, internal }: StoredMicroVm): boolean {
  if (internal.appliance || internal.owner) return false;
  return status.phase === 'Running' || (status.phase === 'Unknown' && spec.onHostLoss === 'stay');
}

/** Whether it is a replica, or a pod of one. */
export function isPooled({ internal: { replica, owner } }: StoredMicroVm): boolean {
  return replica !== undefined || owner?.kind === 'Function';
}

/** Whether a gateway may send it calls. */
export function isRoutable({ status, internal: { replica, goal, claim } }: StoredMicroVm): boolean {
  return (
    replica !== undefined &&
    goal === 'run' &&
    claim?.instance?.stop === false &&
    status.phase === 'Running' &&
    status.ready === true
  );
}

/** The indexes that the view keeps up. Each gives the value that a row is filed under, if any. */
export const indexes = {
  microvms: {
    project: (vm) => vm.project,
    host: (vm) => vm.internal.claim?.host,
    rule: (vm) => vm.spec.rule && `${vm.project}/${vm.spec.rule}`,
    phase: (vm) => vm.status.phase,
    mounting: (vm) =>
      vm.spec.volumes?.length || vm.internal.claim?.instance?.launch.volumes.length ? vm.project : undefined,
    owner: (vm) => vm.internal.owner?.uid,
    pool: (vm) => vm.internal.replica?.pool,
    release: (vm) => vm.internal.pod?.release,
    pod: (vm) => vm.internal.pod && 'yes',
    leasedOn: ({ internal: { claim } }) => (claim?.instance?.leaseMs ? claim.host : undefined),
    leased: (vm) => (vm.internal.claim?.instance?.leaseMs ? 'yes' : undefined),
  },
  functions: functionIndexes,
  tasks: taskIndexes,
  models: modelIndexes,
  usage: usageIndexes,
  'api-keys': apiKeyIndexes,
  registries: { host: (registry) => registry.spec.host },
  images: { project: (image) => image.project },
  secrets: { project: (secret) => secret.project },
  volumes: {
    project: (volume) => volume.project,
    host: (volume) => (volume.status.phase === 'Placed' ? volume.status.host : undefined),
  },
  hosts: {
    draining: (host) => (host.status.draining ? 'yes' : undefined),
    appliance: (host) => host.status.appliance && 'yes',
  },
  holds: { phase: (hold) => hold.status.phase },
  replies: { user: (reply) => reply.user },
  remnants: {
    host: (claim) => claim.host,
    // One with a lease is granted none, and so is dead.
    namesake: ({ stray, instance }) =>
      stray && instance && !instance.leaseMs ? `${stray.project}/${stray.name}` : undefined,
  },
  rules: { project: (rule) => rule.project },
  locks: { project: (lock) => lock.project },
} satisfies { [T in Table]?: Record<string, (row: Tables[T]) => string | undefined> };

export type IndexOf<T extends Table> = T extends keyof typeof indexes ? keyof (typeof indexes)[T] & string : never;

export function recordId({ project, name }: { project?: string | undefined; name: string }): string {
  return project === undefined ? name : `${project}/${name}`;
}

export function publicRecord(stored: Tables[Plural], revision: string): RecordOf<Kind> {
  const { kind, name, project, labels, spec, status, generation } = stored;
  return { kind, name, project, labels, spec, status, revision, generation };
}

export function etagOf(stored: Tables[Plural]): string {
  return `"${stored.internal.tag}"`;
}
