// Calls from any agent straight to a host.

import { once } from 'node:events';
import { type Client, type ClientReadableStream, type MethodDefinition, status } from '@grpc/grpc-js';
import type { State } from '../raft-view/state.js';
import { hostCertificateName } from '../resources/addressing.js';
import { codeOf, WeftError } from '../resources/errors.js';
import type { OpenSession } from '../resources/session.js';
import type { Claim, StoredMicroVm } from '../resources/stored.js';
import { attachMethod, type Chunk, type LogsRequest, logsMethod } from '../rpc/contract.js';
import { detailsOf, isRefusal, writeAll } from '../rpc/streams.js';
import { type OutputSummary, outputMethod } from '../rpc/task-contract.js';
import { dialRpc } from '../rpc/transport.js';
import type { AgentPki } from '../runtime/pki.js';
import { refuseIfAppliance } from './appliances.js';

const LOGS_TIMEOUT_MS = 4000;
/** The guest has to answer too. */
const SESSION_TIMEOUT_MS = 25_000;

interface Means {
  view: State;
  pki: AgentPki;
}

function troubleWith(name: string, error: unknown): WeftError {
  if (error instanceof WeftError) return error;
  if (isRefusal(error)) return new WeftError('conflict', detailsOf(error));
  if (codeOf(error) === status.UNIMPLEMENTED)
    return new WeftError('conflict', `the release on host ${name} is too old for this`);
  return new WeftError('host_unreachable', `host ${name} does not answer (${detailsOf(error)})`);
}

function dialHost({ view, pki }: Means, name: string): Client {
  const host = view.get('hosts', name)?.row;
  const { address, servicePort: port } = host?.status ?? {};
  if (!host || !address || !port) throw troubleWith(name, host ? 'it has never reported' : 'it was removed');
  return dialRpc(
    { address, port },
    { ...pki.tls, ca: pki.hostsCa.cert },
    { name: hostCertificateName(name), keyHash: host.internal.keyHash },
  );
}

/** For a call that has one answer. */
export async function askHost<Answer>(
  means: Means,
  name: string,
  ask: (client: Client) => Promise<Answer>,
): Promise<Answer> {
  const client = dialHost(means, name);
  try {
    return await ask(client);
  } catch (error) {
    throw troubleWith(name, error);
  } finally {
    client.close();
  }
}

/** For one that streams. It fails here, not later, if the host does not answer. */
async function callHost<Message>(
  means: Means,
  name: string,
  start: (client: Client) => ClientReadableStream<Message>,
  timeoutMs: number,
  signal: AbortSignal,
): Promise<AsyncIterable<Message>> {
  const client = dialHost(means, name);
  const call = start(client).on('error', () => {});
  const close = (): void => {
    call.cancel();
    client.close();
  };
  signal.addEventListener('abort', close);
  try {
    await once(call, 'metadata', { signal: AbortSignal.timeout(timeoutMs) });
    signal.throwIfAborted();
  } catch (error) {
    close();
    throw troubleWith(name, error);
  }
  return (async function* () {
    try {
      yield* call;
    } catch (error) {
      throw troubleWith(name, error);
    } finally {
      close();
    }
  })();
}

export async function openLogs(
  means: Means,
  vm: StoredMicroVm,
  query: Omit<LogsRequest, 'uid'>,
  signal: AbortSignal,
): Promise<AsyncIterable<Uint8Array> | Uint8Array[]> {
  refuseIfAppliance(vm);
  const { claim } = vm.internal;
  if (!claim) return [];
  return readFromHost(means, claim.host, logsMethod, { ...query, uid: claim.uid }, signal);
}

export async function readFromHost<Request>(
  means: Means,
  name: string,
  { path, requestSerialize, responseDeserialize }: MethodDefinition<Request, Chunk>,
  request: Request,
  signal: AbortSignal,
): Promise<AsyncIterable<Uint8Array>> {
  const start = (client: Client) =>
    client.makeServerStreamRequest(path, requestSerialize, responseDeserialize, request);
  const chunks = await callHost(means, name, start, LOGS_TIMEOUT_MS, signal);
  return (async function* () {
    for await (const { data } of chunks) yield data;
  })();
}

/** What a task's guest left on its host. `signal` must abort in the end, whether or not the tar was read. */
export async function openOutput(
  means: Means,
  { host, uid }: Claim,
  mostBytes: number,
  signal: AbortSignal,
): Promise<OutputSummary & { tar: AsyncIterable<Uint8Array> }> {
  const { path, requestSerialize, responseDeserialize } = outputMethod;
  const start = (client: Client) =>
    client.makeServerStreamRequest(path, requestSerialize, responseDeserialize, { uid });
  const parts = (await callHost(means, host, start, SESSION_TIMEOUT_MS, signal))[Symbol.asyncIterator]();
  const first = await parts.next();
  const summary = first.done ? undefined : first.value.summary;
  const misbehaved = new WeftError('host_unreachable', `host ${host} sent results of the wrong size`);
  if (!summary || summary.bytes > mostBytes) throw misbehaved;
  const tar = async function* (): AsyncGenerator<Uint8Array> {
    let left = summary.bytes;
    for (let part = await parts.next(); !part.done; part = await parts.next()) {
      const { data = new Uint8Array() } = part.value;
      left -= data.length;
      if (left < 0) break;
      yield data;
    }
    if (left !== 0) throw misbehaved;
  };
  return { ...summary, tar: tar() };
}

/** Throws at once unless the microVM may be running. A session names the instance, so it cannot land in another. */
export function sessionsOf(means: Means, vm: StoredMicroVm): OpenSession {
  refuseIfAppliance(vm);
  const {
    name,
    status: { phase },
    internal: { claim },
  } = vm;
  const instance = claim?.instance?.id;
  if (!claim || !instance || phase === 'Starting')
    throw new WeftError('conflict', `microvm ${name} is not running: it is ${phase}`);
  const { path, requestSerialize, responseDeserialize } = attachMethod;
  return (request, inputs, signal) => {
    const start = (client: Client) => {
      const call = client.makeBidiStreamRequest(path, requestSerialize, responseDeserialize);
      call.write({ open: { ...request, uid: claim.uid, instance } });
      writeAll(call, inputs, signal).catch(() => call.cancel());
      return call;
    };
    return callHost(means, claim.host, start, SESSION_TIMEOUT_MS, signal);
  };
}
