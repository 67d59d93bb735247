// A function's record: its versions, and the pool that runs them.

import { randomUUID } from 'node:crypto';
import { isDeepStrictEqual } from 'node:util';
import type { Draft } from '../raft-view/draft.js';
import type { State } from '../raft-view/state.js';
import { describeChart } from '../resources/chart.js';
import { invalidField, quote, WeftError } from '../resources/errors.js';
import { functionKind } from '../resources/function.js';
import { jsonBytes } from '../resources/names.js';
import { parseDuration } from '../resources/quantity.js';
import { recordId } from '../resources/stored.js';
import type { FunctionVersion, PoolVersion, StoredFunction, StoredPool } from '../resources/stored-pool.js';
import { randomId } from '../runtime/secrets.js';
import type { Policy } from './commands.js';
import { currentSize } from './flavors.js';
import { sourceOf } from './images.js';
import type { PoolStatus } from './pool-step.js';
import { poolVersion, sharesReplicas, withVersion } from './pool-versions.js';
import { admitRelease, chartStatusOf, rendersAlike } from './releases.js';
import { type Incoming, type KindRules, relabelled, revise } from './revise.js';
import { checkAzs, checkRelease, whyNoHost } from './runnable.js';
import { checkSecrets } from './secrets.js';
import { templateOf } from './templates.js';

type Revised = ReturnType<typeof revise<typeof functionKind>>;

/** The whole row is written at each change of its status, so large specs get a shorter history. */
const HISTORY = { versions: 10, bytes: 256 * 1024 };

function poolVersionOf({ id, spec, source, release }: FunctionVersion): PoolVersion {
  const { azs, protocol, port, path, health, scale, timeout, drainTime, snapshot = false } = spec;
  const { min, max = Math.max(1, min), concurrency, idle } = scale;
  return poolVersion({
    version: id,
    protocol,
    azs,
    template: templateOf(spec, release),
    source,
    release,
    serve: {
      port: release?.serve?.port ?? port,
      healthPath: health.path ?? (protocol === 'http' ? release?.serve?.healthPath : undefined),
      healthMayRedirect: release && health.path === undefined,
      healthTimeoutMs: parseDuration(health.timeout),
    },
    snapshot,
    serving: { concurrency, path, timeoutMs: parseDuration(timeout), drainMs: parseDuration(drainTime) },
    scale: { min, max, idleMs: parseDuration(idle) },
    startMs: parseDuration(health.startTime),
  });
}

/** Throws unless some host could run a replica. */
function checkRunnable(
  state: State,
  { project = '', name, internal }: Revised,
  { template: spec, azs, snapshot, release }: PoolVersion,
): void {
  checkAzs(state, azs);
  if (release) {
    const owner = { kind: 'Function' as const, name, uid: internal.uid, launch: {}, azs };
    checkRelease(state, { project, name, spec, source: undefined, owner }, release);
    return;
  }
  const size = currentSize(state, spec.flavor);
  if (snapshot && size.gpu > 0)
    throw invalidField('spec.snapshot', `a guest with a GPU has no snapshot, and flavor ${spec.flavor} has one`);
  checkSecrets(state, { project, spec });
  const never = whyNoHost(state, name, spec, azs);
  if (never)
    throw new WeftError('unplaceable', `cannot place ${quote(name)} (flavor ${spec.flavor}): ${never}`, [
      { field: 'spec', message: never },
    ]);
}

/** The row with its pool's state in its status. */
function showing(row: StoredFunction, pool: StoredPool, status: PoolStatus): StoredFunction {
  const { current, next, rejected } = pool;
  const versions = row.status.versions.map((version): typeof version => {
    if (version.id === current.version) return { ...version, state: 'Serving' };
    if (version.id === next?.version) return { ...version, state: 'RollingOut' };
    const failed = version.id === rejected?.version || version.state === 'Failed';
    return { ...version, state: failed ? 'Failed' : 'Retired' };
  });
  const failure = rejected && `version ${versions[0]?.number} failed: ${rejected.reason}`;
  const reason = [failure, status.reason].filter(Boolean).join('; ') || undefined;
  return {
    ...row,
    status: { ...row.status, ...status, reason, version: current.version, versions },
    internal: {
      ...row.internal,
      versions: row.internal.versions.map((each) => (each.id === current.version ? { ...each, served: true } : each)),
    },
  };
}

export function showOnFunction(draft: Draft, pool: StoredPool, status: PoolStatus): void {
  const id = recordId({ project: pool.project, name: pool.owner.name });
  const row = draft.get('functions', id)?.row;
  if (row?.internal.uid !== pool.owner.uid) return;
  const shown = showing(row, pool, status);
  // Most steps change nothing, and a put would copy every version's spec to find that out.
  if (!isDeepStrictEqual(shown.status, { reason: undefined, ...row.status })) draft.put('functions', id, shown);
}

/** The newest, the one that serves and the one that a rollback would take are always kept. */
function historyOf(versions: readonly FunctionVersion[], serving: string): FunctionVersion[] {
  const vital = new Set([versions[0]?.id, serving, versions.slice(1).find(({ served }) => served)?.id]);
  const kept = [...versions];
  for (const version of versions.toReversed()) {
    const fits = kept.length <= HISTORY.versions && jsonBytes(kept) <= HISTORY.bytes;
    if (!fits && !vital.has(version.id)) kept.splice(kept.indexOf(version), 1);
  }
  return kept;
}

/** Makes the spec of `row` its newest version, and hands that to the pool. */
function addVersion(
  draft: Draft,
  row: Revised,
  old: StoredFunction | undefined,
  { source, release }: Pick<FunctionVersion, 'source' | 'release'>,
): StoredFunction {
  const { project = '', name, spec, generation: number, internal } = row;
  const id = old?.status.id ?? randomUUID();
  const version = { id: randomUUID(), spec, source, release };
  const wanted = poolVersionOf(version);
  const before = draft.get('pools', id)?.row;
  // A function whose hosts or secrets have gone can still be scaled down.
  if (!before || !sharesReplicas(before.current, wanted) || spec.azs?.join() !== old?.spec.azs?.join())
    checkRunnable(draft, row, wanted);
  const pool: StoredPool = before
    ? withVersion(before, wanted)
    : { project, owner: { kind: 'Function', name, uid: internal.uid }, current: wanted, hosts: [] };
  draft.put('pools', id, pool);
  const kept = historyOf([version, ...(old?.internal.versions ?? [])], pool.current.version);
  const chart = release && chartStatusOf(draft, release);
  const image = chart ? describeChart(chart) : wanted.template.image;
  const versions: StoredFunction['status']['versions'] = [
    { id: version.id, number, image, state: 'RollingOut', createdAt: new Date().toISOString() },
    ...(old?.status.versions ?? []).filter((each) => kept.some((other) => other.id === each.id)),
  ];
  const { ready = 0, replicas = 0 } = old?.status ?? {};
  const coming = replicas > 0 || spec.scale.min > 0 || pool.next !== undefined;
  const status: PoolStatus = {
    phase: ready > 0 ? 'Ready' : coming ? 'Starting' : 'Idle',
    ready,
    replicas,
    reason: undefined,
  };
  return showing(
    {
      ...row,
      status: { ...row.status, ...status, id, version: pool.current.version, versions, chart },
      internal: { ...internal, versions: kept },
    },
    pool,
    status,
  );
}

function admitFunction(
  draft: Draft,
  incoming: Incoming,
  old: StoredFunction | undefined,
  policy: Policy,
): StoredFunction {
  const row = revise(functionKind, incoming, old);
  if (old?.generation === row.generation) return relabelled(old, row);
  const { image } = row.spec;
  if (image === undefined) {
    const kept = rendersAlike(row.spec, old?.spec) ? old?.internal.versions[0]?.release : undefined;
    return addVersion(draft, row, old, { release: admitRelease(draft, row, policy, kept) });
  }
  // The pin holds for as long as the spec names the same image.
  const source =
    image === old?.spec.image
      ? old.internal.versions[0]?.source
      : sourceOf(draft, row, 'spec.image', image, row.project ?? '', policy);
  return addVersion(draft, row, old, { source });
}

export const functionRules: KindRules<StoredFunction> = {
  admit: admitFunction,
  usedBy: () => [],
  beginDelete: (draft, { status }) => {
    draft.delete('pools', status.id);
    return undefined;
  },
};

/** Makes a new version with the spec and the pinned image of an earlier one. That also gives a failed one another try. */
export function rollBack(draft: Draft, old: StoredFunction, to: number | undefined): StoredFunction {
  const { versions } = old.status;
  const index =
    to === undefined
      ? old.internal.versions.findIndex(({ served }, at) => at > 0 && served)
      : versions.findIndex(({ number }) => number === to);
  const target = old.internal.versions[index];
  if (!target && to === undefined)
    throw new WeftError('conflict', `function ${recordId(old)} has no earlier version that has served`);
  if (!target)
    throw invalidField(
      'to',
      `there is no version ${to}; the versions are: ${versions.map(({ number }) => number).join(', ')}`,
    );
  if (index === 0 && versions[0]?.state !== 'Failed') return old;
  const generation = old.generation + 1;
  const row = {
    ...old,
    spec: target.spec,
    generation,
    status: { ...old.status, observedGeneration: generation },
    internal: { ...old.internal, tag: randomId() },
  };
  return addVersion(draft, row, old, target);
}
