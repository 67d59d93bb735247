// A model's record: who may write it, and what it must name.

import { isDeepStrictEqual } from 'node:util';
import type { Draft } from '../raft-view/draft.js';
import type { State } from '../raft-view/state.js';
import { environmentOf } from '../resources/comfyui.js';
import { invalidField, quote, WeftError } from '../resources/errors.js';
import { modelKind } from '../resources/model.js';
import { jsonBytes } from '../resources/names.js';
import { formatSize, MiB } from '../resources/quantity.js';
import { recordId } from '../resources/stored.js';
import { imageOf, type StoredModel } from '../resources/stored-model.js';
import type { PinnedWeights } from '../resources/weights.js';
import type { Policy, Target } from './commands.js';
import { requireFlavor } from './flavors.js';
import type { Identity } from './grants.js';
import { sourceOf } from './images.js';
import { fellowsOf, joinPool, leavePool, poolFor } from './model-pools.js';
import { firstStatus } from './model-status.js';
import { admitRemote } from './remote-models.js';
import { type Incoming, type KindRules, relabelled, revise } from './revise.js';
import { checkAzs } from './runnable.js';
import { checkSecrets } from './secrets.js';
import { pinnedIn, pinWeights, weightSourcesOf } from './weights.js';

/** The whole row is written at each change of its status. */
const MOST_ROW_BYTES = MiB / 2;
/** An apply is cut into transactions by the size of its specs, which says nothing of the files that they stand for. */
const MOST_WRITTEN_BYTES = 5 * MiB;

/** Throws unless `identity` may write this model, given that it may write the project's. A delete has no `spec`. */
export function authorizeModel(state: State, { admin }: Identity, target: Target & { spec?: unknown }): void {
  const isRemote = (spec: unknown): boolean =>
    typeof spec === 'object' &&
    spec !== null &&
    (('external' in spec && !!spec.external) || ('peer' in spec && !!spec.peer));
  if (!admin && (isRemote(target.spec) || isRemote(state.get('models', recordId(target))?.row.spec)))
    throw new WeftError(
      'forbidden',
      `only a cluster admin (the group weft:admin) may write ${recordId(target)}, a model that is external or a peer's`,
    );
}

function checkNames(state: State, { project = '', name, spec: { aliases = [] } }: StoredModel): void {
  if (aliases.includes(name)) throw invalidField(`spec.aliases[${aliases.indexOf(name)}]`, "is the model's own name");
  for (const { row: other } of state.find('models', 'project', project)) {
    if (other.name === name) continue;
    if (other.spec.aliases?.includes(name))
      throw invalidField('name', `${quote(name)} is an alias of model ${other.name}`);
    for (const [index, alias] of aliases.entries()) {
      const role = alias === other.name ? 'the name' : other.spec.aliases?.includes(alias) && 'an alias';
      if (role) throw invalidField(`spec.aliases[${index}]`, `${quote(alias)} is ${role} of model ${other.name}`);
    }
  }
}

/** A fallback need not exist: calls pass over it until it does. */
function checkFallbacks({ name, spec: { aliases = [], fallbacks = [] } }: StoredModel): void {
  const index = fallbacks.findIndex((each) => each === name || aliases.includes(each));
  if (index >= 0) throw invalidField(`spec.fallbacks[${index}]`, 'is the model itself');
}

/** Only what is new is checked, so that a model whose hosts or keys have gone can still be scaled down. */
function checkNamed(state: State, { project, spec }: StoredModel, old: StoredModel | undefined): void {
  if (!isDeepStrictEqual(spec.azs, old?.spec.azs)) checkAzs(state, spec.azs);
  for (const [index, profile] of (spec.profiles ?? []).entries()) {
    if (old?.spec.profiles?.some((each) => isDeepStrictEqual(each, profile))) continue;
    const at = `spec.profiles[${index}]`;
    requireFlavor(state, profile.flavor, `${at}.flavor`);
    checkSecrets(state, { project, spec: profile }, at);
  }
  // An empty one will do: a task may be about to fill it.
  for (const { field, source } of weightSourcesOf(spec))
    if (source.volume && !state.get('volumes', `${project}/${source.volume}`))
      throw invalidField(`${field}.volume`, `there is no volume ${quote(source.volume)} in project ${project}`);
}

/** A pin holds for as long as some profile names the same image. The first of `known` that does gives it. */
function pinImages(
  state: State,
  model: StoredModel,
  known: readonly StoredModel[],
  policy: Policy,
): StoredModel['internal']['images'] {
  const pins = (model.spec.profiles ?? []).flatMap(({ image }, index) => {
    const holder = known.find(({ spec }) => spec.profiles?.some((each) => each.image === image));
    const source = holder
      ? imageOf(holder.internal, image)
      : sourceOf(state, model, `spec.profiles[${index}].image`, image, model.project ?? '', policy);
    return source ? [[image, source] as const] : [];
  });
  return Object.fromEntries(pins);
}

function shownWeights(weights: readonly PinnedWeights[]): StoredModel['status']['weights'] {
  const fetched = weights.filter(({ source }) => !source.volume);
  if (fetched.length === 0) return undefined;
  return fetched.map(({ source: { url, huggingFace }, commit, files }) => ({
    url,
    huggingFace,
    commit,
    files: files.length,
    bytes: files.reduce((sum, { bytes }) => sum + bytes, 0),
  }));
}

function admitHosted(draft: Draft, row: StoredModel, old: StoredModel | undefined, policy: Policy): StoredModel {
  checkNamed(draft, row, old);
  // A tag or a branch may have moved since the others pinned it, and they all share one replica.
  const fellows = fellowsOf(draft, row);
  const known = !old ? fellows : environmentOf(old) === environmentOf(row) ? [old, ...fellows] : [...fellows, old];
  const images = pinImages(draft, row, known, policy);
  const earlier = known.flatMap(({ internal }) => internal.weights ?? []);
  const found = pinWeights(draft, row, old?.internal.weights ?? [], policy);
  const weights = found.map((each) => pinnedIn(earlier, each.source) ?? each);
  const model = {
    ...row,
    status: { ...row.status, weights: shownWeights(weights) },
    internal: { ...row.internal, images, weights },
  };
  if (jsonBytes(model) > MOST_ROW_BYTES)
    throw invalidField('spec', `with the list of its files it is larger than ${formatSize(MOST_ROW_BYTES)}`);
  return { ...model, internal: { ...model.internal, pool: poolFor(draft, model, old) } };
}

function admitModel(draft: Draft, incoming: Incoming, old: StoredModel | undefined, policy: Policy): StoredModel {
  authorizeModel(draft, policy.identity, incoming);
  const revised = revise(modelKind, incoming, old);
  if (old?.generation === revised.generation) return relabelled(old, revised);
  const { status, internal, ...common } = revised;
  const { uid, tag } = internal;
  const { observedGeneration, createdAt } = status;
  const condition = old && !old.spec.profiles ? old.status : ({ phase: 'Ready', ready: 0, replicas: 0 } as const);
  const row = { ...common, status: { ...condition, observedGeneration, createdAt }, internal: { uid, tag } };
  checkFallbacks(row);
  return row.spec.profiles ? admitHosted(draft, row, old, policy) : admitRemote(draft, row, old);
}

/**
 * Stores an admitted row, with all that depends on other models. An apply does this once it has admitted them all, so
 * that it can hand an alias from one model to another, or change what the members of an environment must have alike.
 */
export function writeModel(draft: Draft, row: StoredModel, old: StoredModel | undefined): void {
  const { pool } = row.internal;
  if (row.generation === old?.generation) return void draft.put('models', recordId(row), row);
  checkNames(draft, row);
  if (old && old.internal.pool !== pool) leavePool(draft, old);
  if (pool) joinPool(draft, pool, row);
  draft.put(
    'models',
    recordId(row),
    pool ? { ...row, status: { ...row.status, ...firstStatus(draft, pool, row.name) } } : row,
  );
  if (draft.bytes > MOST_WRITTEN_BYTES)
    throw new WeftError('too_large', 'these models have too many files for one request: apply fewer at a time');
}

export const modelRules: KindRules<StoredModel> = {
  admit: admitModel,
  write: (draft, row) => writeModel(draft, row, draft.get('models', recordId(row))?.row),
  usedBy: () => [],
  beginDelete: (draft, row) => {
    leavePool(draft, row);
    return undefined;
  },
};
