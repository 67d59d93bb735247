import type { IncomingMessage } from 'node:http';
import { Readable } from 'node:stream';
import type { Client } from '@grpc/grpc-js';
import { codeOf, messageOf } from '../resources/errors.js';
import { MiB } from '../resources/quantity.js';
import { writeAll } from '../rpc/streams.js';
import { answerHeadSchema, type RunInput, type RunOutput, workerService } from '../rpc/worker-contract.js';
import type { Slot } from './replica-slots.js';

async function* bodyOf(inputs: AsyncIterator<RunInput>, bytes: number): AsyncGenerator<Uint8Array> {
  for (let left = bytes; left > 0; ) {
    const { done, value } = await inputs.next();
    if (done) throw new Error('the body broke off');
    left -= value.data?.length ?? 0;
    if (value.data) yield value.data;
  }
}

async function* outputsOf(answer: IncomingMessage): AsyncGenerator<RunOutput> {
  const headers = answer.rawHeaders.map((text, index) => (index % 2 === 0 ? text.toLowerCase() : text));
  const head = answerHeadSchema.safeParse({ status: answer.statusCode, headers }).data;
  if (!head) throw new Error("the replica's status or headers are not valid HTTP, or too long");
  yield { head };
  const pieces: AsyncIterable<Buffer> = answer;
  for await (const piece of pieces)
    for (let at = 0; at < piece.length; at += MiB) yield { data: piece.subarray(at, at + MiB) };
  yield { end: true };
}

/** Runs one stored call in `slot`, and frees that. It settles once the agent has no more use for the stream, and never fails. */
export async function runStoredCall(
  client: Client,
  token: string,
  slot: Slot,
  isHealthy: () => boolean,
  signal: AbortSignal,
): Promise<void> {
  if (signal.aborted) return slot.release();
  const { path, requestSerialize, responseDeserialize } = workerService.run;
  const call = client.makeBidiStreamRequest(path, requestSerialize, responseDeserialize).on('error', () => {});
  const over = new AbortController();
  const ended = new Promise((resolve) => over.signal.addEventListener('abort', resolve));
  const abort = (): void => over.abort();
  signal.addEventListener('abort', abort);
  over.signal.addEventListener('abort', () => call.cancel());
  call.on('status', abort);
  const inputs: AsyncIterator<RunInput> = call[Symbol.asyncIterator]();
  let body: Readable | undefined;
  let answer: IncomingMessage | undefined;
  try {
    call.write({ token });
    const first = await inputs.next();
    const request = first.done ? undefined : first.value.request;
    if (!request) throw new Error('the agent sent no call');
    body = Readable.from(bodyOf(inputs, request.bodyBytes), { objectMode: false }).on('error', () => {});
    answer = await slot.send(request, body, request.bodyBytes, over.signal);
    await writeAll(call, outputsOf(answer), over.signal);
  } catch (error) {
    const timedOut = codeOf(error) === 'function_timeout' && isHealthy();
    if (!over.signal.aborted) call.write({ failure: { message: messageOf(error).slice(0, 2000), timedOut } });
  } finally {
    body?.destroy();
    if (!answer?.complete) answer?.destroy();
    slot.release();
  }
  await ended;
  signal.removeEventListener('abort', abort);
}
