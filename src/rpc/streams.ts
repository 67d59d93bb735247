import { once } from 'node:events';
import type { Writable } from 'node:stream';
import { type Client, Metadata, type MethodDefinition, type sendUnaryData, status } from '@grpc/grpc-js';
import { codeOf, messageOf, WeftError } from '../resources/errors.js';

/** Sends each message as the other end takes it. */
export async function writeAll(call: Writable, messages: AsyncIterable<object>, signal: AbortSignal): Promise<void> {
  for await (const message of messages) {
    signal.throwIfAborted();
    if (!call.write(message)) await once(call, 'drain', { signal });
  }
}

export async function* asChunks(pieces: AsyncIterable<Uint8Array>): AsyncGenerator<{ data: Uint8Array }> {
  for await (const data of pieces) yield { data };
}

/** A refusal that trying again will not mend is FAILED_PRECONDITION. */
function statusOf(error: unknown): { code: status; details: string } {
  const lasting = error instanceof WeftError && error.status < 500;
  return { code: lasting ? status.FAILED_PRECONDITION : status.UNAVAILABLE, details: messageOf(error) };
}

export function isRefusal(error: unknown): boolean {
  return codeOf(error) === status.FAILED_PRECONDITION;
}

/** The other end's own words, without gRPC's. */
export function detailsOf(error: unknown): string {
  return error instanceof Error && 'details' in error ? String(error.details) : messageOf(error);
}

/** Answers a call with the messages that `open` gives. The headers tell the caller that it has opened. */
export async function answerWith(
  call: Writable & { sendMetadata(metadata: Metadata): void },
  open: (signal: AbortSignal) => Promise<AsyncIterable<object>>,
): Promise<void> {
  const cancelled = new AbortController();
  call.on('cancelled', () => cancelled.abort());
  try {
    const messages = await open(cancelled.signal);
    call.sendMetadata(new Metadata());
    await writeAll(call, messages, cancelled.signal);
    call.end();
  } catch (error) {
    if (!cancelled.signal.aborted) call.emit('error', statusOf(error));
  }
}

/** A handler for a call that has one answer. */
export function answering<Call, Response>(
  work: (call: Call) => Promise<Response>,
): (call: Call, answer: sendUnaryData<Response>) => void {
  return (call, answer) =>
    void work(call).then(
      (response) => answer(null, response),
      (error) => answer(statusOf(error)),
    );
}

/** Makes a call that has one answer. */
export function askOnce<Request, Response>(
  client: Client,
  { path, requestSerialize, responseDeserialize }: MethodDefinition<Request, Response>,
  request: Request,
  timeoutMs: number,
): Promise<Response> {
  return new Promise((resolve, reject) =>
    client.makeUnaryRequest(
      path,
      requestSerialize,
      responseDeserialize,
      request,
      { deadline: Date.now() + timeoutMs },
      (error, response) => (response ? resolve(response) : reject(error)),
    ),
  );
}

/** The same, for a request that is many messages. */
export function sendAll<Request extends object, Response>(
  client: Client,
  { path, requestSerialize, responseDeserialize }: MethodDefinition<Request, Response>,
  messages: AsyncIterable<Request>,
  timeoutMs: number,
): Promise<Response> {
  const answered = new AbortController();
  return new Promise((resolve, reject) => {
    const call = client.makeClientStreamRequest(
      path,
      requestSerialize,
      responseDeserialize,
      { deadline: Date.now() + timeoutMs },
      (error, response) => {
        if (response) resolve(response);
        else reject(error);
        answered.abort();
      },
    );
    writeAll(call, messages, answered.signal).then(
      () => call.end(),
      (error) => {
        reject(error);
        call.cancel();
      },
    );
  });
}
