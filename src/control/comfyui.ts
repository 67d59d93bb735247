// The one replica that the ComfyUI models of an environment share, and how it is started.

import { readFileSync } from 'node:fs';
import { isDeepStrictEqual } from 'node:util';
import type { State } from '../raft-view/state.js';
import { checkpointOf, fetchedCheckpoints, listingsOf, volumeFiles } from '../resources/comfyui-files.js';
import { invalidField, listSome, quote } from '../resources/errors.js';
import type { Flavor } from '../resources/flavor.js';
import { parseDuration, parseSize } from '../resources/quantity.js';
import type { StoredModel } from '../resources/stored-model.js';
import { DEFAULT_STOP_GRACE } from '../resources/template.js';
import { type PinnedWeights, weightFolders } from '../resources/weights.js';
import { packageFile } from '../runtime/files.js';
import type { EngineLaunch, HostedProfile, Hosting } from './hosting.js';

const LAUNCHER = readFileSync(packageFile('images/comfyui/launch.py'), 'utf8');
const DEFAULT_PORT = 8188;
const MOST_VOLUMES = 8;
const OWN_ARGUMENT = /^--(listen|port|output-directory|temp-directory|tls-keyfile|tls-certfile)(=|$)/;
const ALIKE = [
  'pullSecret',
  'entrypoint',
  'args',
  'env',
  'secrets',
  'user',
  'workdir',
  'port',
  'hostSelector',
] as const;
const APART = 'change them together in one apply, or use another comfyui.environment';

interface Member {
  model: StoredModel;
  hosting: Hosting;
}

/** One member's profile. */
interface Share extends HostedProfile {
  name: string;
}

function checkCheckpoint(model: StoredModel, weights: readonly PinnedWeights[]): void {
  const field = 'spec.comfyui.checkpoint';
  const checkpoint = checkpointOf(model);
  if (!checkpoint) {
    if (model.spec.comfyui?.workflow) return;
    throw invalidField(field, 'is required, unless there is a workflow or weights has exactly one checkpoint');
  }
  const isFetched = weights.some(({ files }) =>
    files.some(({ path }) => listingsOf(path).some(({ name }) => name === checkpoint)),
  );
  if (isFetched || weights.some(({ source: { volume } }) => volume && checkpoint.startsWith(`${volume}/`))) return;
  // A model that brings none may mean one that is in its image.
  const meant = [
    ...fetchedCheckpoints(weights),
    ...volumeFiles(weights).filter((name) => name.endsWith(`/${checkpoint}`)),
  ];
  if (meant.length > 0)
    throw invalidField(
      field,
      `${quote(checkpoint)} is not among the weights of ${model.name}: ${listSome(meant.map(quote))}`,
    );
}

function checkMember({ model, hosting }: Member): void {
  if (hosting.scale.min > 1) throw invalidField('spec.scale.min', 'must be 0 or 1: ComfyUI runs as one replica');
  hosting.profiles.forEach(({ profile: { healthPath, args }, weights }, index) => {
    const field = `spec.profiles[${index}]`;
    if (healthPath) throw invalidField(`${field}.healthPath`, "cannot be set: all of ComfyUI's own paths need the key");
    const own = args?.find((argument) => OWN_ARGUMENT.test(argument));
    if (own) throw invalidField(`${field}.args`, `cannot have ${quote(own)}: Weft decides that`);
    checkCheckpoint(model, weights);
  });
}

function checkAlike(one: Share, other: Share, field: string): void {
  const both = `${one.name} and ${other.name} share a replica`;
  const [image, otherImage] = [one, other].map(({ profile, source }) => source?.digest ?? profile.image);
  if (image !== otherImage)
    throw invalidField(`${field}.image`, `${both}, but run ${image} and ${otherImage}: ${APART}`);
  const differing = ALIKE.find((name) => !isDeepStrictEqual(one.profile[name], other.profile[name]));
  if (differing) throw invalidField(`${field}.${differing}`, `${both}, but differ in ${differing}: ${APART}`);
}

export function hasAllOf(one: Flavor['spec'], other: Flavor['spec']): boolean {
  const hasCards = !other.gpu || (one.gpuType === other.gpuType && (one.gpu ?? 0) >= other.gpu);
  return hasCards && one.vcpu >= other.vcpu && parseSize(one.ram) >= parseSize(other.ram);
}

function largestOf(state: State, shares: readonly Share[], field: string): Share {
  const sized = shares.map((share) => {
    const flavor = state.get('flavors', share.profile.flavor)?.row.spec;
    if (!flavor)
      throw invalidField(field, `${share.name} has the flavor ${share.profile.flavor}, which does not exist`);
    return { share, flavor };
  });
  const [largest] = sized
    .filter(({ flavor }) => sized.every((other) => hasAllOf(flavor, other.flavor)))
    .sort(
      (one, other) =>
        parseSize(other.flavor.scratch) - parseSize(one.flavor.scratch) ||
        one.share.profile.flavor.localeCompare(other.share.profile.flavor, 'en'),
    );
  if (largest) return largest.share;
  const flavors = listSome(shares.map(({ name, profile }) => `${name} (${profile.flavor})`));
  throw invalidField(
    field,
    `${flavors} share a replica, but no flavor of theirs has the GPUs, RAM and vCPUs of all the others: give one of them a flavor that has`,
  );
}

/** ComfyUI would load whichever it finds first. */
function checkNames(shares: readonly Share[]): void {
  const volumes = new Map(
    shares.flatMap(({ name, weights }) =>
      weights.flatMap(({ source: { volume } }) => (volume ? [[volume, name]] : [])),
    ),
  );
  if (volumes.size > MOST_VOLUMES)
    throw invalidField('spec.weights', `an environment may have at most ${MOST_VOLUMES} volumes`);
  const seen = new Map<string, { owner: string; checksum: string }>();
  for (const { name: owner, weights } of shares)
    for (const { path, checksum } of weights.flatMap(({ files }) => files))
      for (const { folder, name } of listingsOf(path)) {
        const isNode = folder === 'custom_nodes';
        const first = seen.get(`${folder}/${name}`) ?? { owner, checksum };
        seen.set(`${folder}/${name}`, first);
        const who = first.owner === owner ? `${owner} has` : `${first.owner} and ${owner} share a replica, but have`;
        if (first.checksum !== checksum)
          throw isNode
            ? invalidField('spec.comfyui.customNodes', `${who} two different custom nodes named ${quote(name)}`)
            : invalidField(
                'spec.weights',
                `${who} two different files named ${quote(name)} in ${folder}: rename one with "to"`,
              );
        const volume = name.slice(0, Math.max(0, name.indexOf('/')));
        if (volumes.has(volume))
          throw invalidField(
            'spec.weights',
            `the file ${quote(name)} of ${owner} could be taken for one in the volume ${volume} of ${volumes.get(volume)}: rename it with "to"`,
          );
      }
}

function allWeights(shares: readonly Share[]): PinnedWeights[] {
  const keyOf = ({ source, files }: PinnedWeights): string =>
    JSON.stringify([source.volume, source.path, files.map(({ path, checksum }) => [path, checksum])]);
  const distinct = new Map(shares.flatMap(({ weights }) => weights.map((each) => [keyOf(each), each])));
  return [...distinct].sort(([one], [other]) => (one < other ? -1 : 1)).map(([, each]) => each);
}

function sharedProfile(state: State, shares: readonly Share[], field: string): HostedProfile {
  const largest = largestOf(state, shares, `${field}.flavor`);
  for (const share of shares) checkAlike(largest, share, field);
  checkNames(shares);
  const graceMs = (grace = DEFAULT_STOP_GRACE): number => parseDuration(grace);
  const [stopGrace] = shares
    .map(({ profile }) => profile.stopGrace ?? DEFAULT_STOP_GRACE)
    .sort((one, other) => graceMs(other) - graceMs(one));
  const weights = allWeights(shares);
  const profile = { ...largest.profile, stopGrace, weights: weights.map(({ source }) => source) };
  return { profile, source: largest.source, weights };
}

function sharedAzs(members: readonly Member[]): string[] | undefined {
  const bound = members.filter(({ hosting }) => hosting.azs);
  const azs = bound[0]?.hosting.azs?.filter((az) => bound.every(({ hosting }) => hosting.azs?.includes(az)));
  if (azs?.length !== 0) return azs?.sort();
  const names = listSome(bound.map(({ model }) => model.name));
  throw invalidField('spec.azs', `${names} share a replica, but have no AZ in common`);
}

/** One replica for all `members`, of which there is at least one. Throws if they cannot share it. */
export function environmentHosting(state: State, members: readonly Member[]): Hosting {
  const sorted = [...members].sort((one, other) => (one.model.name < other.model.name ? -1 : 1));
  const most = (read: (hosting: Hosting) => number): number => Math.max(...sorted.map(({ hosting }) => read(hosting)));
  sorted.forEach(checkMember);
  const profiles = Array.from({ length: most(({ profiles }) => profiles.length) }, (_, index) => {
    const shares = sorted.map(({ model: { name }, hosting }) => {
      const hosted = hosting.profiles[index];
      if (hosted) return { ...hosted, name };
      const counts = listSome(sorted.map((each) => `${each.model.name} (${each.hosting.profiles.length})`));
      throw invalidField(
        'spec.profiles',
        `${counts} share a replica, but differ in their number of profiles: ${APART}`,
      );
    });
    return sharedProfile(state, shares, `spec.profiles[${index}]`);
  });
  return {
    profiles,
    azs: sharedAzs(sorted),
    scale: { min: most(({ scale }) => scale.min), max: 1, idleMs: most(({ scale }) => scale.idleMs) },
    concurrency: most(({ concurrency }) => concurrency),
    timeoutMs: most(({ timeoutMs }) => timeoutMs),
    drainMs: most(({ drainMs }) => drainMs),
    startMs: most(({ startMs }) => startMs),
  };
}

export function comfyUiLaunch({
  profile: { entrypoint, port = DEFAULT_PORT, args = [] },
}: HostedProfile): EngineLaunch {
  // Without the last, each image would carry the workflow to its caller.
  const own = ['--listen', '0.0.0.0', '--port', String(port), '--disable-metadata'];
  return {
    entrypoint: entrypoint?.length ? entrypoint : ['python3'],
    command: ['/run/weft/config/launch.py', weightFolders.fetched, weightFolders.volumes, ...own, ...args],
    env: { PYTHONUNBUFFERED: '1' },
    config: { 'launch.py': LAUNCHER },
    port,
    healthPath: '/weft/health',
    keyVariable: 'WEFT_ENGINE_KEY',
  };
}
