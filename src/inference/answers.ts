// What an engine or a provider answered, made fit for the caller before any of it is sent.

import { Readable } from 'node:stream';
import { messageOf, WeftError } from '../resources/errors.js';
import { valueIn } from '../rpc/header-lists.js';
import type { Answer, WholeAnswer } from '../serving/paths.js';
import type { ModelAnswer } from './model-call.js';
import { asOpenAiError } from './openai-errors.js';

const MOST_ERROR_BYTES = 64 * 1024;

/** Whether another replica or model may do better. A mistake of the caller's would be one everywhere. */
export function isFailure({ status }: ModelAnswer): boolean {
  return status >= 500 || status === 429 || status === 408;
}

/** An event stream gets no length, since its meter may take an event out. */
function passedHeaders(headers: readonly string[], length = valueIn(headers, 'content-length')): string[] {
  const type = valueIn(headers, 'content-type') ?? 'application/json';
  if (/^text\/event-stream/i.test(type))
    return ['content-type', type, 'cache-control', 'no-store', 'x-accel-buffering', 'no'];
  return ['content-type', type, 'cache-control', 'no-store', ...(length ? ['content-length', length] : [])];
}

function firstByteOf(body: Readable): Promise<void> {
  return new Promise((resolve, reject) => {
    const settle = (): void => {
      body.off('readable', settle).off('close', settle);
      if (body.readableLength === 0) body.destroy();
      if (body.destroyed) reject(body.errored ?? new WeftError('model_failed', 'its answer was empty'));
      else resolve();
    };
    if (body.readableLength > 0 || body.destroyed) settle();
    else body.on('readable', settle).on('close', settle);
  });
}

async function wholeError({ status, headers, body }: Answer): Promise<Answer> {
  let start = Buffer.alloc(0);
  try {
    for await (const chunk of body) {
      start = Buffer.concat([start, chunk]);
      if (start.length >= MOST_ERROR_BYTES) break;
    }
  } catch (error) {
    if (start.length === 0) start = Buffer.from(messageOf(error));
  }
  const json = Buffer.from(asOpenAiError(status, start.toString()));
  const retryAfter = valueIn(headers, 'retry-after');
  return {
    status,
    headers: [...passedHeaders([], `${json.length}`), ...(retryAfter ? ['retry-after', retryAfter] : [])],
    body: Readable.from([json], { objectMode: false }),
  };
}

/** Of one that is a success, and neither empty nor compressed. */
export function fitted({ status, headers, bytes }: WholeAnswer): WholeAnswer {
  return { status, headers: passedHeaders(headers, `${bytes.length}`), bytes };
}

/** Settles once there is a byte to send, or throws. An error's body has been read whole, and so holds no slot. */
export async function begun(answer: Answer): Promise<Answer> {
  const { status, headers, body } = answer;
  const refuse = (why: string): never => {
    body.destroy();
    throw new WeftError('model_failed', why);
  };
  // A caller would take these for a verdict on its own key.
  if (status === 401 || status === 403) refuse(`it refused Weft's key with the status ${status}`);
  if (status >= 400 && status < 600) return wholeError(answer);
  if (status < 200 || status >= 300) refuse(`it answered with the status ${status}`);
  if ((valueIn(headers, 'content-encoding') ?? 'identity') !== 'identity') refuse('it compressed its answer unasked');
  await firstByteOf(body);
  return { status, headers: passedHeaders(headers), body };
}
