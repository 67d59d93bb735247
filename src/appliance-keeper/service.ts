import { readdir } from 'node:fs/promises';
import type { Readable } from 'node:stream';
import type { ServerUnaryCall, UntypedServiceImplementation } from '@grpc/grpc-js';
import { releaseName } from '../resources/appliance-image.js';
import { messageOf, WeftError } from '../resources/errors.js';
import type { ApplianceState, FilePart, TryRequest } from '../rpc/appliance-contract.js';
import { answering } from '../rpc/streams.js';
import { callerOf } from '../rpc/transport.js';
import type { Log } from '../runtime/log.js';
import type { ApplianceKeeper } from './keeper.js';
import type { Releases } from './releases.js';

/** The host's end of proto/appliance.proto. */
export function applianceHandlers(releases: Releases, keeper: ApplianceKeeper, log: Log): UntypedServiceImplementation {
  const getAppliance = async (): Promise<ApplianceState> => {
    const files = await readdir(releases.paths.files);
    const { current, trial, failure } = releases;
    return { current, trial, failure, files, ready: keeper.ready };
  };
  const storeFile = async (call: Readable): Promise<object> => {
    const parts: AsyncIterableIterator<FilePart> = call.iterator({ destroyOnReturn: false });
    const { sha256 }: Partial<FilePart> = (await parts.next()).value ?? {};
    if (!sha256) throw new WeftError('invalid', 'the first message must name the file');
    async function* data(): AsyncGenerator<Uint8Array> {
      for await (const part of parts) yield part.data;
    }
    await releases.storeFile(sha256, data()).catch((error) => {
      throw new WeftError('conflict', `cannot store the image: ${messageOf(error)}`);
    });
    return {};
  };
  const tryRelease = async (call: ServerUnaryCall<TryRequest, ApplianceState>): Promise<ApplianceState> => {
    const { image, timeoutMs, force } = call.request;
    const bundle = Object.keys(call.request.bundle).length > 0 ? call.request.bundle : undefined;
    const asked = {
      by: callerOf(call)?.name,
      from: call.getPeer(),
      release: image && releaseName(image),
      newBundle: bundle !== undefined,
    };
    log.info(asked, 'an operator changes the appliance');
    await releases.beginTrial({ image, bundle, timeoutMs, needsQuorum: !force || keeper.ready });
    return getAppliance();
  };
  return {
    getAppliance: answering<unknown, ApplianceState>(getAppliance),
    storeFile: answering(storeFile),
    tryRelease: answering(tryRelease),
  };
}
