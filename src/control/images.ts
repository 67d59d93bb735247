// Which image a name stands for, and what keeps an imported one.

import { isDeepStrictEqual } from 'node:util';
import type { BlobStore } from '../jetstream/blob-store.js';
import type { GroupCommit } from '../raft-view/group-commit.js';
import type { State } from '../raft-view/state.js';
import { invalidField, listSome, quote, WeftError } from '../resources/errors.js';
import { flavorKind } from '../resources/flavor.js';
import { builtInImages, HOST_BUILD, imageKind, SYSTEM_PROJECT } from '../resources/image.js';
import { parseReference } from '../resources/image-reference.js';
import type { Blob, ImageSource, RegistryAccess } from '../resources/image-source.js';
import { type Registry, registryKind } from '../resources/registry.js';
import { recordId, type Tables } from '../resources/stored.js';
import type { Release } from '../resources/stored-release.js';
import { randomId } from '../runtime/secrets.js';
import type { Policy, Target } from './commands.js';
import { refuseWhileRestoring } from './restore.js';
import { type Incoming, revise } from './revise.js';
import { templateUses, usersOf } from './templates.js';

/** A blob is written before the record that names it. */
const UNCLAIMED_BLOB_MS = 10 * 60_000;

/** Only a model and a host have several images. */
export function pinKey(record: Target & { kind: string }, image?: string): string {
  const key = `${record.kind} ${recordId(record)}`;
  return ['Model', 'Host'].includes(record.kind) && image ? `${key} image ${image}` : key;
}

export function allowanceOf(spec: Registry['spec'] | undefined): RegistryAccess['allowed'] {
  return spec && { plainHttp: spec.plainHttp ?? false, ca: spec.ca, otherHosts: spec.otherHosts ?? [] };
}

/** What `image` stands for now, in `project`. Undefined for a built-in one. */
export function sourceOf(
  state: State,
  record: Target & { kind: string },
  field: string,
  image: string,
  project: string,
  { pins }: Policy,
): ImageSource | undefined {
  if (parseReference(image)) {
    const pin = pins[pinKey(record, image)];
    if (!pin || 'files' in pin || 'release' in pin)
      throw new WeftError('unavailable', 'the record changed while its image was looked up: try again');
    if ('source' in pin) return pin.source;
    throw pin.problem.code === 'invalid' ? invalidField(field, pin.problem.detail) : new WeftError(pin.problem);
  }
  const own = state.get('images', `${project}/${image}`)?.row.internal.source;
  if (own || builtInImages.includes(image) || (record.kind === 'Model' && image === HOST_BUILD)) return own;
  const names = [
    ...state
      .find('images', 'project', project)
      .map(({ row }) => row.name)
      .sort(),
    ...builtInImages,
  ];
  throw invalidField(
    field,
    `there is no image ${quote(image)} in project ${project}; the images are: ${listSome(names)}. For a registry's, add a tag, as in ${quote(`${image}:latest`)}`,
  );
}

export function admitImage(
  state: State,
  incoming: Incoming,
  old: Tables['images'] | undefined,
  { pins }: Policy,
): Tables['images'] {
  const image = revise(imageKind, incoming, old);
  const pin = pins[pinKey(image)];
  const source = pin && 'source' in pin ? pin.source : old?.internal.source;
  if (!source?.blob) throw new WeftError('invalid', `image ${recordId(image)} has no archive: use "weft image import"`);
  // Once no image names a blob it may be collected at any moment, so it cannot be taken up again.
  const named = state
    .find('images', 'project', image.project ?? '')
    .some(({ row }) => row.internal.source.blob?.id === source.blob?.id);
  if (pin && 'source' in pin && pin.shared && !named)
    throw new WeftError('unavailable', 'an image was removed meanwhile: try again');
  const changed = old && old.status.digest !== source.digest;
  const generation = image.generation + (changed ? 1 : 0);
  return {
    ...image,
    generation,
    status: { ...image.status, observedGeneration: generation, digest: source.digest, bytes: source.blob.bytes },
    internal: { ...image.internal, tag: changed ? randomId() : image.internal.tag, source },
  };
}

export function usersOfImage(state: State, { project = '', name }: Tables['images']): string[] {
  const workloads = usersOf(state, project, ({ image }, source) => image === name && source !== undefined);
  const flavors =
    project === SYSTEM_PROJECT ? state.all('flavors').filter(({ row }) => row.spec.driverImage === name) : [];
  const hosts =
    project === SYSTEM_PROJECT
      ? state.all('hosts').filter(({ row }) => Object.values(row.spec.engineBuilds ?? {}).includes(name))
      : [];
  return [...workloads, ...flavors.map(({ id }) => `flavor ${id}`), ...hosts.map(({ id }) => `host ${id}`)];
}

/** A driver from a registry is pinned when the flavor first names it, and an imported one at each write. */
export function admitFlavor(
  state: State,
  incoming: Incoming,
  old: Tables['flavors'] | undefined,
  policy: Policy,
): Tables['flavors'] {
  const flavor = revise(flavorKind, incoming, old);
  const { driverImage } = flavor.spec;
  if (driverImage && driverImage === old?.spec.driverImage && parseReference(driverImage)) return flavor;
  const driver = driverImage
    ? sourceOf(state, flavor, 'spec.driverImage', driverImage, SYSTEM_PROJECT, policy)
    : undefined;
  if (driverImage && !driver) throw invalidField('spec.driverImage', `${driverImage} is no driver image`);
  return isDeepStrictEqual(driver, old?.internal.driver)
    ? flavor
    : { ...flavor, internal: { ...flavor.internal, driver } };
}

/** They are pinned as a flavor's driver is. */
export function buildsOf(
  state: State,
  host: Pick<Tables['hosts'], 'kind' | 'name' | 'spec'>,
  old: Tables['hosts'] | undefined,
  policy: Policy,
): Tables['hosts']['internal']['builds'] {
  const before = new Map(Object.entries(old?.spec.engineBuilds ?? {}));
  const builds = Object.entries(host.spec.engineBuilds ?? {}).map(([engine, image]) => {
    const field = `spec.engineBuilds.${engine}`;
    const kept = image === before.get(engine) && parseReference(image) ? old?.internal.builds?.[engine] : undefined;
    const source = kept ?? sourceOf(state, host, field, image, SYSTEM_PROJECT, policy);
    if (!source) throw invalidField(field, `${image} is no engine`);
    return [engine, source] as const;
  });
  return builds.length > 0 ? Object.fromEntries(builds) : undefined;
}

export function admitRegistry(
  state: State,
  incoming: Incoming,
  old: Tables['registries'] | undefined,
): Tables['registries'] {
  const registry = revise(registryKind, incoming, old);
  const twin = state.find('registries', 'host', registry.spec.host).find(({ id }) => id !== registry.name);
  if (twin) throw new WeftError('conflict', `registry ${twin.id} has the host ${registry.spec.host} already`);
  return registry;
}

export interface BlobUse {
  blob: Blob;
  usedBy: string[];
  /** False if only an instance names it. One that was adopted may have booted from a blob that this cluster never had. */
  needed: boolean;
}

/** By the blob's id. */
export function blobsInUse(state: State, microVms = state.all('microvms')): Map<string, BlobUse> {
  const uses = new Map<string, BlobUse>();
  const note = (user: string, needed: boolean, ...sources: (Pick<ImageSource, 'blob'> | undefined)[]): void => {
    for (const blob of sources.flatMap((source) => source?.blob ?? [])) {
      const use = uses.get(blob.id) ?? { blob, usedBy: [], needed };
      if (use.usedBy.at(-1) !== user) use.usedBy.push(user);
      use.needed ||= needed;
      uses.set(blob.id, use);
    }
  };
  for (const { id, row } of state.all('images')) note(`image ${id}`, true, row.internal.source);
  for (const { id, row } of state.all('flavors')) note(`flavor ${id}`, true, row.internal.driver);
  for (const { id, row } of state.all('hosts')) note(`host ${id}`, true, ...Object.values(row.internal.builds ?? {}));
  for (const { id, row } of microVms) {
    const { source, size, claim, pod } = row.internal;
    note(`microvm ${id}`, true, source, size.driver);
    if (pod) note(`microvm ${id}`, true, { blob: pod.specs }, ...pod.images.map((image) => image.source));
    note(`microvm ${id}`, false, claim?.instance?.launch.source, claim?.instance?.launch.driver);
  }
  const noteRelease = (user: string, release: Release | undefined): void =>
    note(user, true, release?.chart, { blob: release?.specs });
  for (const { id, row } of state.all('functions'))
    for (const { release } of row.internal.versions) noteRelease(`function ${id}`, release);
  for (const { id, row } of state.find('tasks', 'live', 'yes')) noteRelease(`task ${id}`, row.internal.release);
  for (const { user, source } of templateUses(state)) note(user, true, source);
  for (const { id, row } of state.all('tasks'))
    note(`task ${id}`, true, { blob: row.internal.results }, { blob: row.internal.log });
  return uses;
}

/** Removes the blobs that nothing names any more. */
export async function collectBlobs(blobs: BlobStore, term: GroupCommit, now = Date.now()): Promise<void> {
  const old = (await blobs.list()).filter(({ writtenAt }) => now - writtenAt > UNCLAIMED_BLOB_MS);
  if (old.length === 0) return;
  // Among the writes, so that a leader that is cut off, and has missed some, removes nothing.
  const { value: used } = await term.submit((state) => {
    refuseWhileRestoring(state);
    // All writes wait for this, and the microVMs are by far the most records.
    const byOthers = blobsInUse(state, []);
    return old.every(({ id }) => byOthers.has(id)) ? byOthers : blobsInUse(state);
  });
  for (const blob of old) if (!used.has(blob.id)) await blobs.remove(blob);
}
