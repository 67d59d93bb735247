// How a pool goes from one version to the next.

import { createHash } from 'node:crypto';
import { type Commit, changesTo } from '../raft-view/history.js';
import type { State } from '../raft-view/state.js';
import { guestsOf, type PoolGuest, type PoolVersion, type StoredPool } from '../resources/stored-pool.js';
import { currentSize } from './flavors.js';

function withSortedKeys(_key: string, value: unknown): unknown {
  if (typeof value !== 'object' || value === null || Array.isArray(value)) return value;
  return Object.fromEntries(Object.entries(value).sort(([a], [b]) => (a < b ? -1 : 1)));
}

export function hashOf(value: unknown): string {
  return createHash('sha256').update(JSON.stringify(value, withSortedKeys)).digest('hex').slice(0, 20);
}

export function poolVersion(fields: Omit<PoolVersion, 'guest' | 'proven' | 'failures'>): PoolVersion {
  const { template, source, protocol, serve, snapshot, release } = fields;
  const pods = release ? [release.hash, release.pods] : [];
  return { ...fields, guest: hashOf([template, source?.digest, protocol, serve, snapshot, ...pods]) };
}

/** Whether `allowed` has all of `azs`. Undefined stands for every AZ. */
export function covers(allowed: readonly string[] | undefined, azs: readonly string[] | undefined): boolean {
  return !allowed || (azs?.every((az) => allowed.includes(az)) ?? false);
}

/** Whether the replicas of `from` will do for `to`, in the AZs that it allows. */
export function sharesReplicas(from: PoolVersion, to: PoolVersion): boolean {
  return guestsOf(from).every(({ guest }) => hasGuest(to, guest));
}

export function hasGuest(version: PoolVersion, guest: string | undefined): boolean {
  return version.guest === guest || (version.alternatives?.some((each) => each.guest === guest) ?? false);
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

/** `version`, with what `earlier` ones know of its guests. */
function informed(version: PoolVersion, ...earlier: (PoolVersion | undefined)[]): PoolVersion {
  const known = earlier.flatMap((each) => Object.entries(each?.records ?? {}));
  const records = Object.fromEntries(known.filter(([guest]) => hasGuest(version, guest)));
  const twin = earlier.find((each) => each && sharesReplicas(version, each));
  const proven = Object.values(records).some((record) => record.proven) || undefined;
  return { ...version, records, proven, failures: twin?.failures };
}

/** Whether `version` takes away something that works, with nothing that is known to work in its place. */
function needsProof(current: PoolVersion, version: PoolVersion, running: ReadonlySet<string>): boolean {
  const working = guestsOf(current).flatMap(({ guest }) => (current.records?.[guest]?.proven ? guest : []));
  const dropped = working.filter((guest) => !hasGuest(version, guest));
  if (dropped.length === 0) return false;
  if (dropped.length === working.length) return true;
  return dropped.some((guest) => running.has(guest)) && !sharesReplicas(version, current);
}

function attemptOf(version: PoolVersion): string {
  const guests = guestsOf(version).map(({ guest }) => guest);
  return hashOf([guests.sort(), version.weightSets?.map(hashOf).sort(), version.startMs]);
}

export function withLabels(version: PoolVersion, labelOf: (guest: PoolGuest) => PoolGuest['profile']): PoolVersion {
  const alternatives = version.alternatives?.map((each) => ({ ...each, profile: labelOf(each) }));
  return { ...version, profile: labelOf(version), alternatives };
}

/** As `withVersion`, for a model. `running` has the guests that have a replica. */
export function withProfiles(pool: StoredPool, version: PoolVersion, running: ReadonlySet<string>): StoredPool {
  const { azs, scale, serving } = version;
  const current = withLabels(
    { ...pool.current, azs, scale, serving },
    (old) => (guestsOf(version).find(({ guest }) => guest === old.guest) ?? old).profile,
  );
  const settled = { ...pool, next: undefined, rejected: undefined };
  if (!needsProof(current, version, running)) return { ...settled, current: informed(version, current, pool.next) };
  // Another try may cost the working replica its card, which an edit to an alias must not do.
  if (pool.rejected?.attempt === attemptOf(version)) return { ...pool, current };
  const next = informed(version, current, pool.next);
  return { ...settled, current, next: { ...next, failures: informed(version, pool.next).failures } };
}

export function withoutNext(pool: StoredPool, reason: string): StoredPool {
  const { current, next } = pool;
  if (!next) return pool;
  if (isHopeless(current)) return { ...pool, current: next, next: undefined };
  const attempt = next.profile && attemptOf(next);
  return { ...pool, next: undefined, rejected: { version: next.version, reason, attempt } };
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
