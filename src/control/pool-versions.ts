// How a pool goes from one version to the next.

import { createHash } from 'node:crypto';
import { type Commit, changesTo } from '../raft-view/history.js';
import type { State } from '../raft-view/state.js';
import type { PoolVersion, StoredPool } from '../resources/stored-pool.js';
import { currentSize } from './starting.js';

function withSortedKeys(_key: string, value: unknown): unknown {
  if (typeof value !== 'object' || value === null || Array.isArray(value)) return value;
  return Object.fromEntries(Object.entries(value).sort(([a], [b]) => (a < b ? -1 : 1)));
}

function hashOf(value: unknown): string {
  return createHash('sha256').update(JSON.stringify(value, withSortedKeys)).digest('hex').slice(0, 20);
}

export function poolVersion(fields: Omit<PoolVersion, 'guest' | 'proven' | 'failures'>): PoolVersion {
  const { template, source, protocol, serve, snapshot } = fields;
  return { ...fields, guest: hashOf([template, source?.digest, protocol, serve, snapshot]) };
}

/** Whether `allowed` has all of `azs`. Undefined stands for every AZ. */
export function covers(allowed: readonly string[] | undefined, azs: readonly string[] | undefined): boolean {
  return !allowed || (azs?.every((az) => allowed.includes(az)) ?? false);
}

/** Whether the replicas of `from` will do for `to`, in the AZs that it allows. */
export function sharesReplicas(from: PoolVersion, to: PoolVersion): boolean {
  return from.guest === to.guest;
}

/** There is nothing to protect in a version that has been tried and has never worked. */
function isHopeless({ proven, failures }: PoolVersion): boolean {
  return !proven && failures !== undefined;
}

export function withVersion(pool: StoredPool, version: PoolVersion): StoredPool {
  const { next } = pool;
  // Where a function may run does not wait for a rollout, which may fail.
  const current = { ...pool.current, azs: version.azs };
  const settled = { ...pool, current, next: undefined, rejected: undefined };
  if (sharesReplicas(current, version))
    return { ...settled, current: { ...version, proven: current.proven, failures: current.failures } };
  if (isHopeless(current)) return { ...settled, current: version };
  return { ...settled, next: { ...version, failures: next?.guest === version.guest ? next.failures : undefined } };
}

export function withoutNext(pool: StoredPool, reason: string): StoredPool {
  const { current, next } = pool;
  if (!next) return pool;
  if (isHopeless(current)) return { ...pool, current: next, next: undefined };
  return { ...pool, next: undefined, rejected: { version: next.version, reason } };
}

/** It changes with all that ends up in a guest's memory, so that no replica resumes with what is out of date. */
export function snapshotKey(state: State, id: string, project: string, version: PoolVersion): string | undefined {
  const { snapshot, guest, template } = version;
  if (!snapshot || !state.get('flavors', template.flavor)) return undefined;
  const size = currentSize(state, template.flavor);
  const secrets = (template.secrets ?? []).map(({ name }) => {
    const secret = state.get('secrets', `${project}/${name}`)?.row;
    return [secret?.internal.uid, secret?.generation];
  });
  // The flavor may have been given a GPU since.
  return size.gpu > 0 ? undefined : hashOf([id, guest, size, secrets]);
}

/** The snapshots that `host` should keep. */
export function snapshotsOn(state: State, host: string): string[] {
  const keys = state
    .all('pools')
    .filter(({ row }) => row.hosts.includes(host))
    .flatMap(({ id, row: { project, current, next } }) =>
      [current, next].flatMap((version) => (version && snapshotKey(state, id, project, version)) ?? []),
    );
  return [...new Set(keys)].sort();
}

/** The hosts for which `commit` may have changed that. */
export function snapshotKeepers(state: State, commit: Commit): string[] {
  const changed = changesTo('pools', commit).flatMap(({ before, after }) => [before, after]);
  const inputs = changesTo('secrets', commit).length + changesTo('flavors', commit).length;
  return [...changed, ...(inputs > 0 ? state.all('pools') : [])].flatMap((pool) =>
    pool?.row.current.snapshot || pool?.row.next?.snapshot ? pool.row.hosts : [],
  );
}
