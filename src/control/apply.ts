import { isDeepStrictEqual } from 'node:util';
import { Draft } from '../raft-view/draft.js';
import type { State } from '../raft-view/state.js';
import { environmentOf } from '../resources/comfyui.js';
import { WeftError } from '../resources/errors.js';
import type { Kind } from '../resources/kind.js';
import { kinds, type Plural, pluralOf } from '../resources/kinds.js';
import { type Applied, type Manifest, MOST_IN_GROUP, placementGroups } from '../resources/manifest.js';
import { jsonBytes } from '../resources/names.js';
import { MiB } from '../resources/quantity.js';
import { recordId, type StoredMicroVm, type Tables } from '../resources/stored.js';
import type { Policy } from './commands.js';
import { authorize, type Identity, requireProject } from './grants.js';
import { kindRules } from './kind-rules.js';
import { needsPlacing } from './microvm-admission.js';
import { authorizeModel, writeModel } from './models.js';
import { checkQuota } from './quotas.js';
import { openScheduler } from './scheduling.js';
import { placeWritten, unplaceable, whyNever } from './starting.js';

/** A placed microVM holds its command twice, and the answer may be stored too. */
const BATCH_BYTES = 1.5 * MiB;

type Diff = NonNullable<Applied['results'][number]['diff']>;
type Refuse = (vms: readonly StoredMicroVm[], reasons: string[]) => void;

function groupsOf<T>(items: readonly T[], keyOf: (item: T) => unknown): T[][] {
  const groups = new Map<unknown, T[]>();
  for (const item of items) {
    const key = keyOf(item);
    const group = groups.get(key) ?? [];
    groups.set(key, group);
    group.push(item);
  }
  return [...groups.values()];
}

/** A project's models may hand aliases to one another. If they are too many for that, each environment is still whole. */
function modelUnits(records: readonly Manifest[]): Manifest[][] {
  const models = records.filter((record) => record.kind === 'Model');
  return groupsOf(models, ({ project }) => project).flatMap((all) =>
    all.length <= MOST_IN_GROUP && jsonBytes(all) <= BATCH_BYTES
      ? [all]
      : groupsOf(all, (model) => environmentOf(model) ?? model),
  );
}

/** Cuts an apply into transactions: what others depend on first, and no placement group in two. */
export function batchesOf(records: readonly Manifest[], together: boolean): Manifest[][] {
  const vms = records.filter((record) => record.kind === 'MicroVM');
  if (together && new Set(vms.map(({ project, spec }) => `${project}/${spec.rule}`)).size > 1) {
    throw new WeftError('invalid', 'together: the microVMs must share their project and rule');
  }
  const catalogue = Object.values(kinds).flatMap(({ name }) => {
    if (name === 'Model') return modelUnits(records);
    return name === 'MicroVM' ? [] : records.filter(({ kind }) => kind === name).map((record) => [record]);
  });
  const batches: Manifest[][] = [];
  let bytes = Number.POSITIVE_INFINITY;
  for (const unit of [...catalogue, ...(together ? [vms] : placementGroups(vms))]) {
    const size = Buffer.byteLength(JSON.stringify(unit));
    if (unit.length > MOST_IN_GROUP || size > BATCH_BYTES) {
      throw new WeftError(
        'too_large',
        `the group of ${unit[0]?.name} is too large: the limit is ${MOST_IN_GROUP} ${unit[0]?.kind === 'Model' ? 'models' : 'microVMs'} and 1536Ki`,
      );
    }
    if (bytes + size > BATCH_BYTES || (batches.at(-1)?.length ?? 0) + unit.length > MOST_IN_GROUP) {
      batches.push([]);
      bytes = 0;
    }
    batches.at(-1)?.push(...unit);
    bytes += size;
  }
  return batches;
}

function diff(field: string, from: unknown, to: unknown): Diff {
  if (isDeepStrictEqual(from, to)) return [];
  const isMap = (value: unknown): value is Record<string, unknown> =>
    typeof value === 'object' && value !== null && !Array.isArray(value);
  if (!isMap(from) || !isMap(to)) return [{ field, from, to }];
  return [...new Set([...Object.keys(from), ...Object.keys(to)])].flatMap((key) =>
    diff(`${field}.${key}`, from[key], to[key]),
  );
}

export function authorizeRecords(state: State, identity: Identity, records: readonly Manifest[]): void {
  for (const { kind, name, project, spec } of records) {
    authorize(state, identity, {
      access: kinds[pluralOf(kind)].access.write,
      project: kind === 'Project' ? name : project,
    });
    if (kind === 'Model') authorizeModel(state, identity, { project, name, spec });
  }
}

/** Runs `work`, and puts the record's name before its refusal. */
function about<T>(record: Manifest, work: () => T): T {
  const { noun }: Kind = kinds[pluralOf(record.kind)];
  try {
    return work();
  } catch (error) {
    if (!(error instanceof WeftError)) throw error;
    throw new WeftError({ ...error.toProblem(), detail: `${noun} ${recordId(record)}: ${error.message}` });
  }
}

function admitOne<P extends Plural>(draft: Draft, plural: P, record: Manifest, policy: Policy): Tables[P] {
  return about(record, () => {
    requireProject(draft, record.project);
    const row = kindRules[plural].admit(draft, record, draft.get(plural, recordId(record))?.row, policy);
    draft.put(plural, recordId(record), row);
    return row;
  });
}

function resultOf(before: State, after: State, record: Manifest): Applied['results'][number] {
  const { kind, project, name } = record;
  const [old, now] = [before, after].map((state) => state.get(pluralOf(kind), recordId(record))?.row);
  const changes = old ? [...diff('spec', old.spec, now?.spec), ...diff('labels', old.labels, now?.labels)] : [];
  if (old?.kind === 'Secret' && old.generation !== now?.generation)
    changes.push({ field: 'spec.data', from: 'hidden', to: 'hidden' });
  const { phase, host, reason } = now?.kind === 'MicroVM' ? now.status : {};
  const action = !old ? 'created' : changes.length > 0 ? 'changed' : 'unchanged';
  return { kind, project, name, action, diff: changes.length > 0 ? changes : undefined, phase, host, reason };
}

/** Applies one batch, all or nothing. With `refuse`, microVMs that cannot run are handed to it, and left out. */
export function applyBatch(
  draft: Draft,
  records: readonly Manifest[],
  together: boolean,
  policy: Policy,
  refuse?: Refuse,
): Applied {
  const next = new Draft(draft);
  for (const record of records) if (record.kind !== 'MicroVM') admitOne(next, pluralOf(record.kind), record, policy);
  for (const record of records.filter(({ kind }) => kind === 'Model')) {
    const [row, old] = [next, draft].map((state) => state.get('models', recordId(record))?.row);
    if (row) about(record, () => writeModel(next, row, old));
  }
  const vms = records.filter((record) => record.kind === 'MicroVM');
  const groups: StoredMicroVm[][] = [];
  const scheduler = refuse && openScheduler(next);
  for (const group of together ? [vms] : placementGroups(vms)) {
    const trial = new Draft(next);
    const rows = group.map((record) => admitOne(trial, 'microvms', record, policy));
    const due = rows.filter((row) => needsPlacing(row, next.get('microvms', recordId(row))?.row));
    // What can never run must not use up the quota of those after it.
    const never = scheduler && due.length > 0 && whyNever(scheduler, trial, due);
    if (never) {
      refuse(due, never);
      continue;
    }
    try {
      if (due[0]?.project) checkQuota(next, trial, due[0].project);
    } catch (error) {
      if (!refuse || !(error instanceof WeftError)) throw error;
      refuse(due, [error.message]);
      continue;
    }
    const isNew = (row: StoredMicroVm): boolean => !next.get('microvms', recordId(row));
    groups.push(...due.filter((row) => !isNew(row)).map((row) => [row]), due.filter(isNew));
    next.absorb(trial);
  }
  placeWritten(
    next,
    groups.filter((group) => group.length > 0),
    policy.reserveAfterMs,
    (rows, reasons) => {
      if (!refuse) throw unplaceable(rows, reasons);
      refuse(rows, reasons);
    },
  );
  const results = records.map((record) => resultOf(draft, next, record));
  draft.absorb(next);
  return { results };
}
