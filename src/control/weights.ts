// Which files a model's sources stand for, and how they lie in a replica.

import { isDeepStrictEqual } from 'node:util';
import type { State } from '../raft-view/state.js';
import { customNodeSources } from '../resources/comfyui.js';
import { invalidField, quote, WeftError } from '../resources/errors.js';
import type { Model } from '../resources/model.js';
import {
  type FoundWeights,
  fitsWeightLimits,
  type PinnedWeights,
  type WeightFile,
  type WeightSet,
  type WeightSource,
  weightFolders,
  weightLimits,
} from '../resources/weights.js';
import { sha256 } from '../runtime/secrets.js';
import type { Policy } from './commands.js';
import { checkSecretKey } from './secrets.js';

const TOO_MANY = `more than ${weightLimits.files} files, or a list of them above ${weightLimits.listBytes / 1024}Ki: choose fewer with "files", or use a volume`;

/** Every source of the model, of its profiles and of its custom nodes, with the field that holds it. */
export function weightSourcesOf({
  weights,
  profiles = [],
  comfyui,
}: Model['spec']): { field: string; source: WeightSource }[] {
  const under = (list: string, sources: readonly WeightSource[] = []) =>
    sources.map((source, index) => ({ field: `spec.${list}[${index}]`, source }));
  return [
    ...under('weights', weights),
    ...profiles.flatMap((profile, index) => under(`profiles[${index}].weights`, profile.weights)),
    ...under('comfyui.customNodes', customNodeSources(comfyui)),
  ];
}

/** Where `Pins` has what the gateway found for `source`. */
export function weightPinKey(project: string | undefined, source: WeightSource, keptCommit?: string): string {
  const fields = Object.entries(source).sort(([a], [b]) => (a < b ? -1 : 1));
  return `Weights ${project}/${sha256(JSON.stringify([fields, keptCommit]))}`;
}

export function pinnedIn(known: readonly PinnedWeights[], source: WeightSource): PinnedWeights | undefined {
  return known.find((each) => isDeepStrictEqual(each.source, source));
}

/** Other files, another folder or another token must not move a model to a newer commit unasked. */
export function keptCommitOf(known: readonly PinnedWeights[], source: WeightSource): string | undefined {
  const originOf = ({ huggingFace, revision = 'main', endpoint }: WeightSource) => [huggingFace, revision, endpoint];
  return known.find((each) => isDeepStrictEqual(originOf(each.source), originOf(source)))?.commit;
}

/** The names under which a Registry record may allow the host of `url`. */
export function registryHostsOf(url: string): string[] {
  const { host, port, protocol } = new URL(url);
  return port ? [host] : [host, `${host}:${protocol === 'https:' ? 443 : 80}`];
}

function foundAt(key: string, field: string, { pins }: Policy): FoundWeights {
  const pin = pins[key];
  if (!pin || 'source' in pin || 'release' in pin)
    throw new WeftError('unavailable', 'the record changed while its weights were looked up: try again');
  if ('files' in pin) return pin;
  const { code, detail, errors: [cause] = [] } = pin.problem;
  if (code !== 'invalid') throw new WeftError({ ...pin.problem, detail: `${field}: ${detail}` });
  throw cause ? invalidField(`${field}.${cause.field}`, cause.message) : invalidField(field, detail);
}

/** Every source of the model, of its profiles and of its custom nodes, once. One that `old` has keeps its files. Throws to refuse. */
export function pinWeights(
  state: State,
  { project, spec }: Pick<Model, 'project' | 'name' | 'spec'>,
  old: readonly PinnedWeights[],
  policy: Policy,
): PinnedWeights[] {
  const pinned: PinnedWeights[] = [];
  for (const { field, source } of weightSourcesOf(spec)) {
    if (pinnedIn(pinned, source)) continue;
    if (source.token) checkSecretKey(state, project, `${field}.token`, source.token.name, source.token.key);
    const key = weightPinKey(project, source, keptCommitOf(old, source));
    pinned.push(pinnedIn(old, source) ?? { source, ...(source.volume ? { files: [] } : foundAt(key, field, policy)) });
    if (!fitsWeightLimits(pinned.flatMap(({ files }) => files)))
      throw invalidField(field, `the model would have ${TOO_MANY}`);
  }
  return pinned;
}

/** Undefined if there is nothing to fetch. Throws if two different files have one path. */
export function weightSetOf(weights: readonly PinnedWeights[]): WeightSet | undefined {
  const refuse = (why: string): WeftError => invalidField('spec.weights', why);
  const byPath = new Map<string, WeightFile>();
  for (const file of weights.flatMap(({ files }) => files)) {
    const twin = byPath.get(file.path);
    if (!twin) byPath.set(file.path, file);
    else if (twin.checksum !== file.checksum || twin.bytes !== file.bytes)
      throw refuse(`two different files have the path ${quote(file.path)}: give one of them another with "to"`);
  }
  const files = [...byPath.values()].sort((a, b) => (a.path < b.path ? -1 : 1));
  if (files.length === 0) return undefined;
  if (!fitsWeightLimits(files)) throw refuse(`one replica would have ${TOO_MANY}`);
  for (const { path } of files) {
    if (files.some((other) => other.path.startsWith(`${path}/`)))
      throw refuse(`${quote(path)} is both a file and a folder: give one of them another path with "to"`);
  }
  const id = sha256(JSON.stringify(files.map(({ path, bytes, checksum }) => [path, bytes, checksum]))).slice(0, 20);
  return { id, files };
}

/** The file or folder in a replica that stands for one source. */
export function guestPathOf({ source, files }: PinnedWeights): string {
  const parts = source.volume
    ? [weightFolders.volumes, source.volume, source.path]
    : [weightFolders.fetched, source.url ? files[0]?.path : source.to];
  return parts.filter(Boolean).join('/');
}
