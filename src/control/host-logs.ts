import { once } from 'node:events';
import type { State } from '../raft-view/state.js';
import { messageOf, WeftError } from '../resources/errors.js';
import { hostCertificateName } from '../resources/names.js';
import type { StoredMicroVm } from '../resources/stored.js';
import { type LogChunk, type LogsRequest, logsMethod } from '../rpc/contract.js';
import { dialRpc } from '../rpc/transport.js';
import type { AgentPki } from '../runtime/pki.js';

const ANSWER_TIMEOUT_MS = 4000;

/** A microVM's console output, straight from its host. It fails here, not later, if the host does not answer. */
export async function openLogs(
  { state, pki }: { state: State; pki: AgentPki },
  vm: StoredMicroVm,
  query: Omit<LogsRequest, 'uid'>,
  signal: AbortSignal,
): Promise<AsyncIterable<Uint8Array> | Uint8Array[]> {
  const host = state.get('hosts', vm.internal.claim?.host ?? '')?.row;
  const { address, servicePort: port } = host?.status ?? {};
  const uid = vm.internal.claim?.uid;
  if (!host || !address || !port || !uid) return [];
  const expected = { name: hostCertificateName(host.name), keyHash: host.internal.keyHash };
  const client = dialRpc({ address, port }, { ...pki.tls, ca: pki.hostsCa.cert }, expected);
  const { path, requestSerialize, responseDeserialize } = logsMethod;
  const call = client.makeServerStreamRequest(path, requestSerialize, responseDeserialize, {
    ...query,
    uid,
  });
  const close = (): void => {
    call.cancel();
    client.close();
  };
  call.on('error', () => {});
  signal.addEventListener('abort', close);
  try {
    await once(call, 'metadata', { signal: AbortSignal.timeout(ANSWER_TIMEOUT_MS) });
    signal.throwIfAborted();
  } catch (error) {
    close();
    throw new WeftError(
      'host_unreachable',
      `the logs are on host ${host.name}, which does not answer (${messageOf(error)})`,
    );
  }
  const chunks: AsyncIterable<LogChunk> = call;
  return (async function* () {
    try {
      for await (const { data } of chunks) yield data;
    } finally {
      close();
    }
  })();
}
