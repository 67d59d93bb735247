// What any agent gives a host for a boot: secrets, the engine key, the way to images and weights, and imported archives.

import type { ServerUnaryCall, ServerWritableStream } from '@grpc/grpc-js';
import type { BlobStore } from '../jetstream/blob-store.js';
import type { State } from '../raft-view/state.js';
import { WeftError } from '../resources/errors.js';
import { type Launch, type Supplies, sourcesOf } from '../resources/guest.js';
import type { RegistryAccess } from '../resources/image-source.js';
import type { StoredMicroVm } from '../resources/stored.js';
import { weightSetsOf } from '../resources/stored-pool.js';
import type { PodImage } from '../resources/stored-release.js';
import type { WeightSupply } from '../resources/weights.js';
import type { ArchiveRequest, Chunk, SuppliesRequest } from '../rpc/contract.js';
import { answering, answerWith, asChunks } from '../rpc/streams.js';
import { callerOf } from '../rpc/transport.js';
import { engineKeyOf } from '../runtime/engine-keys.js';
import type { Keyring } from '../runtime/secrets.js';
import { allowanceOf } from './images.js';
import { readPodSpecs } from './pod-specs.js';
import { credentialsOf, valuesOf } from './secrets.js';
import { registryHostsOf } from './weights.js';

type Needs = Pick<Launch, 'secrets' | 'source' | 'driver' | 'serve' | 'weights' | 'pod'> & {
  pullSecret?: string | undefined;
};

/** Of an adopted launch, only what the record itself names. */
function needsOf({ spec, internal }: StoredMicroVm, launch: Launch): Needs {
  // A host's own build is from a registry that the tenant did not choose.
  if (!internal.claim?.adopted) return { ...launch, pullSecret: internal.source && spec.pullSecret };
  // Its host chose the instance's id, and so could ask for the key of another replica.
  if (launch.serve?.keyVariable || launch.weights || launch.pod)
    throw new WeftError('invalid', 'it had not booted when the cluster was restored: a new replica takes its place');
  const isNamed = ({ name, key }: Launch['secrets'][number]): boolean =>
    (spec.secrets ?? []).some((use) => use.name === name && use.key === key);
  if (!launch.secrets.every(isNamed))
    throw new WeftError('invalid', 'it was started with a secret that its restored record does not name: restart it');
  const { source, size } = internal;
  const sameRegistry = launch.source?.registry?.host === source?.registry?.host;
  return {
    secrets: launch.secrets,
    source: sameRegistry ? source : undefined,
    driver: launch.driver?.registry?.host === size.driver?.registry?.host ? size.driver : undefined,
    pullSecret: sameRegistry ? spec.pullSecret : undefined,
  };
}

/** A host gets only what its own instances need. */
function assignedTo(
  state: State,
  call: Pick<ServerUnaryCall<{ instance: string }, unknown>, 'getAuthContext' | 'request'>,
): { vm: StoredMicroVm; needs: Needs } {
  const caller = callerOf(call);
  const known = caller && state.get('hosts', caller.name)?.row.internal.keyHash === caller.keyHash;
  for (const { row: vm } of known ? state.find('microvms', 'host', caller.name) : []) {
    const instance = vm.internal.claim?.instance;
    if (instance?.id === call.request.instance && !instance.stop) return { vm, needs: needsOf(vm, instance.launch) };
  }
  throw new WeftError('unavailable', 'this appliance knows of no such instance on this host');
}

function secretValue(state: State, keyring: Keyring, project: string | undefined, name: string, key: string): string {
  const values = valuesOf(state, keyring, project, name) ?? {};
  if (!Object.hasOwn(values, key)) throw new WeftError('invalid', `secret ${name} no longer has the key ${key}`);
  return values[key] ?? '';
}

function weightsFor(
  state: State,
  keyring: Keyring,
  { project, internal }: StoredMicroVm,
  needs: Needs,
): WeightSupply[] {
  const pool = state.get('pools', needs.serve?.pool ?? '')?.row;
  const set = pool && weightSetsOf(pool, internal.replica).find(({ id }) => id === needs.weights?.id);
  if (!set) throw new WeftError('invalid', 'its model no longer has these weights');
  const servers = new Map<string, WeightSupply>();
  for (const { token, ...file } of set.files) {
    const key = JSON.stringify([new URL(file.url).origin, token]);
    const [registry] = registryHostsOf(file.url).flatMap((host) => state.find('registries', 'host', host));
    const server = servers.get(key) ?? {
      files: [],
      token: token && secretValue(state, keyring, project, token.name, token.key),
      allowed: allowanceOf(registry?.row.spec),
    };
    server.files.push(file);
    servers.set(key, server);
  }
  return [...servers.values()];
}

export function supplyHandlers(state: State, keyring: Keyring, blobs: BlobStore) {
  const supplies = answering(async (call: ServerUnaryCall<SuppliesRequest, Supplies>): Promise<Supplies> => {
    const { vm, needs } = assignedTo(state, call);
    const { project } = vm;
    const pod = needs.pod && vm.internal.pod;
    const accessTo = ({ source, pullSecret }: Pick<PodImage, 'source' | 'pullSecret'>): RegistryAccess => ({
      credentials: pullSecret ? credentialsOf(valuesOf(state, keyring, project, pullSecret)) : undefined,
      allowed: allowanceOf(state.find('registries', 'host', source?.registry?.host ?? '')[0]?.row.spec),
    });
    return {
      secrets: needs.secrets.map(({ name, key }) => secretValue(state, keyring, project, name, key)),
      image: accessTo(needs),
      driver: accessTo({ source: needs.driver }),
      engineKey: needs.serve?.keyVariable && engineKeyOf(keyring, call.request.instance),
      weights: call.request.weights ? weightsFor(state, keyring, vm, needs) : [],
      pod: pod && {
        images: pod.images.map(accessTo),
        spec: JSON.stringify((await readPodSpecs(blobs, keyring, pod.specs))[pod.index]),
      },
    };
  });
  const archive = (call: ServerWritableStream<ArchiveRequest, Chunk>): Promise<void> =>
    answerWith(call, async () => {
      const blob = sourcesOf(assignedTo(state, call).needs).find((each) => each.blob?.id === call.request.blob)?.blob;
      if (!blob) throw new WeftError('forbidden', 'the instance has no such image');
      return asChunks(blobs.read(blob));
    });
  return { supplies, archive };
}
