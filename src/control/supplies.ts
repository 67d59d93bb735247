// What any agent gives a host for a boot: secrets, the way into a registry, and imported archives.
import type { handleUnaryCall, ServerUnaryCall, ServerWritableStream } from '@grpc/grpc-js';
import type { BlobStore } from '../jetstream/blob-store.js';
import type { State } from '../raft-view/state.js';
import { WeftError } from '../resources/errors.js';
import type { Launch, Supplies } from '../resources/guest.js';
import type { ImageSource, RegistryAccess } from '../resources/image-source.js';
import type { StoredMicroVm } from '../resources/stored.js';
import type { ArchiveRequest, Chunk, SuppliesRequest } from '../rpc/contract.js';
import { answerWith, asChunks, statusOf } from '../rpc/streams.js';
import { callerOf } from '../rpc/transport.js';
import type { Keyring } from '../runtime/secrets.js';
import { allowanceOf } from './images.js';
import { credentialsOf, valuesOf } from './secrets.js';

type Needs = Pick<Launch, 'secrets' | 'source' | 'driver'> & { pullSecret?: string | undefined };

/** Of an adopted launch, only what the record itself names. */
function needsOf({ spec, internal }: StoredMicroVm, launch: Launch): Needs {
  if (!internal.claim?.adopted) return { ...launch, pullSecret: spec.pullSecret };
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
  call: Pick<ServerUnaryCall<SuppliesRequest, unknown>, 'getAuthContext' | 'request'>,
): { vm: StoredMicroVm; needs: Needs } {
  const caller = callerOf(call);
  const known = caller && state.get('hosts', caller.name)?.row.internal.keyHash === caller.keyHash;
  for (const { row: vm } of known ? state.find('microvms', 'host', caller.name) : []) {
    const instance = vm.internal.claim?.instance;
    if (instance?.id === call.request.instance && !instance.stop) return { vm, needs: needsOf(vm, instance.launch) };
  }
  throw new WeftError('unavailable', 'this appliance knows of no such instance on this host');
}

function suppliesFor(state: State, keyring: Keyring, { project }: StoredMicroVm, needs: Needs): Supplies {
  const allowed = (source: ImageSource | undefined): RegistryAccess['allowed'] =>
    allowanceOf(state.find('registries', 'host', source?.registry?.host ?? '')[0]?.row.spec);
  const secrets = needs.secrets.map(({ name, key }) => {
    const values = valuesOf(state, keyring, project, name) ?? {};
    if (!Object.hasOwn(values, key)) throw new WeftError('invalid', `secret ${name} no longer has the key ${key}`);
    return values[key] ?? '';
  });
  const credentials = needs.pullSecret ? credentialsOf(valuesOf(state, keyring, project, needs.pullSecret)) : undefined;
  return {
    secrets,
    image: { credentials, allowed: allowed(needs.source) },
    driver: { allowed: allowed(needs.driver) },
  };
}

export function supplyHandlers(state: State, keyring: Keyring, blobs: BlobStore) {
  const supplies: handleUnaryCall<SuppliesRequest, Supplies> = (call, answer) => {
    try {
      const { vm, needs } = assignedTo(state, call);
      answer(null, suppliesFor(state, keyring, vm, needs));
    } catch (error) {
      answer(statusOf(error));
    }
  };
  const archive = (call: ServerWritableStream<ArchiveRequest, Chunk>): Promise<void> =>
    answerWith(call, async () => {
      const { source, driver } = assignedTo(state, call).needs;
      const blob = [source?.blob, driver?.blob].find((each) => each?.id === call.request.blob);
      if (!blob) throw new WeftError('forbidden', 'the instance has no such image');
      return asChunks(blobs.read(blob));
    });
  return { supplies, archive };
}
