// NVIDIA Cloud Functions' routes: pexec passes bodies through, exec wraps them in JSON, and both are polled.

import { codeOf, type Problem, quote, WeftError } from '../resources/errors.js';
import { DEFAULT_POLL_SECONDS, execRequestSchema, MOST_POLL_SECONDS } from '../resources/nvcf.js';
import { parseJson, validate } from '../resources/validation.js';
import { valueIn } from '../rpc/header-lists.js';
import type { Bodies } from './bodies.js';
import type { Delivery } from './delivery.js';
import { requestIdOf } from './entrance.js';
import type { Exchange } from './exchange.js';
import { without } from './headers.js';
import { jsonOf, sourceOfMember } from './json-source.js';
import type { Answer, StoredPath } from './paths.js';

const ROUTE = /^\/v2\/nvcf\/(p?exec)\/(?:functions\/([^/?]+)(?:\/versions\/([^/?]+))?|status\/([^/?]+))\/?(?:\?.*)?$/s;
const MOST_DETAIL_BYTES = 4096;

export const NVCF_ERRORED = ['nvcf-status', 'errored'];

interface NvcfOptions {
  delivery: Delivery;
  stored: StoredPath;
  bodies: Bodies;
  nesting: number;
}

function pollSecondsOf({ incoming }: Exchange): number {
  const text = incoming.headers['nvcf-poll-seconds'] ?? `${DEFAULT_POLL_SECONDS}`;
  if (/^\d{1,4}$/.test(`${text}`) && Number(text) <= MOST_POLL_SECONDS) return Number(text);
  throw new WeftError('bad_request', `NVCF-POLL-SECONDS must be a whole number from 0 to ${MOST_POLL_SECONDS}`);
}

function unwrap(whole: Buffer, nesting: number): { body: Buffer; seconds: number | undefined } {
  try {
    const text = whole.toString();
    const { requestHeader } = validate(execRequestSchema, parseJson(text, nesting));
    // As the caller wrote it, so that numbers keep their digits.
    return {
      body: Buffer.from(sourceOfMember(text, 'requestBody') ?? ''),
      seconds: requestHeader?.pollDurationSeconds,
    };
  } catch (error) {
    // NVCF has no 422.
    throw error instanceof WeftError && error.code === 'invalid'
      ? new WeftError('bad_request', error.message, error.errors)
      : error;
  }
}

async function problemOf({ status, body }: Answer): Promise<Problem> {
  let start = Buffer.alloc(0);
  try {
    for await (const chunk of body) {
      start = Buffer.concat([start, chunk]);
      if (start.length >= MOST_DETAIL_BYTES) break;
    }
  } catch {
    // Its status is an answer even so.
  }
  const text = start.subarray(0, MOST_DETAIL_BYTES).toString().trim();
  const json = jsonOf(text);
  const said =
    typeof json === 'object' && json !== null && 'error' in json && typeof json.error === 'string' ? json.error : text;
  return { title: 'function error', status, code: 'function_error', detail: said || `the function answered ${status}` };
}

async function reply(
  exchange: Exchange,
  { wrapped, id, project }: { wrapped: boolean; id: string; project: string },
  answer: Answer | undefined,
  bodies: Bodies,
): Promise<void> {
  const { signal } = exchange.life;
  if (!answer) {
    signal.throwIfAborted();
    const headers = ['nvcf-status', 'in-progress', 'location', `/v2/nvcf/${wrapped ? 'exec' : 'pexec'}/status/${id}`];
    return exchange.send(202, wrapped ? JSON.stringify({ reqId: id, status: 'in-progress' }) : undefined, headers);
  }
  const fulfilled = ['nvcf-status', 'fulfilled'];
  if (answer.status < 400 && (!wrapped || valueIn(answer.headers, 'content-type')?.startsWith('text/event-stream'))) {
    // A client would take the function's own 202 as a reason to poll.
    return exchange.relay({ ...answer, status: answer.status === 202 ? 200 : answer.status }, fulfilled);
  }
  const abandon = (): void => void answer.body.destroy();
  if (signal.aborted) abandon();
  signal.addEventListener('abort', abandon);
  if (answer.status >= 400) return exchange.send(answer.status, JSON.stringify(await problemOf(answer)), NVCF_ERRORED);
  await bodies
    .with(project, { stream: answer.body, length: undefined, mayPause: true }, signal, async (whole) => {
      const text = whole.toString();
      // As the function wrote it, so that large numbers keep their digits.
      const response = jsonOf(text) === undefined ? JSON.stringify(text) : text;
      exchange.send(200, `{"reqId":"${id}","status":"fulfilled","response":${response}}`, fulfilled);
    })
    .catch((error) => {
      abandon();
      if (codeOf(error) !== 'too_large' && codeOf(error) !== 'bad_request') throw error;
      throw new WeftError(
        'function_failed',
        `the function's answer cannot be wrapped: ${error.message}; pexec streams it`,
      );
    });
}

export async function serveNvcf(exchange: Exchange, { delivery, stored, bodies, nesting }: NvcfOptions): Promise<void> {
  const { incoming, life } = exchange;
  const [, style, id, version, requestId] = ROUTE.exec(incoming.url ?? '') ?? [];
  if (!style)
    throw new WeftError('not_found', `there is no route ${quote(incoming.url ?? '')}; see /api/v1/openapi.json`);
  exchange.requireMethod(id ? 'POST' : 'GET');
  const wrapped = style === 'exec';
  const seconds = pollSecondsOf(exchange);
  if (!id) {
    const caller = await exchange.entrance.identify(incoming.headers);
    const wanted = requestIdOf(requestId, 'the request id');
    exchange.identifyAs(wanted);
    let project = '';
    const mayRead = (candidate: string, pool?: string): boolean => {
      // Only the project that has the call is asked about with a pool.
      if (pool !== undefined) project = candidate;
      return caller.mayCollect(candidate, pool);
    };
    const found = await stored.collect(wanted, mayRead, seconds * 1000, life.signal);
    if (!found) throw new WeftError('not_found', `there is no stored call ${wanted}, or its result is no longer kept`);
    return reply(exchange, { wrapped, id: wanted, project }, found.answer, bodies);
  }
  const admitted = await exchange.admit({ id: id.toLowerCase(), version: version?.toLowerCase() }, undefined);
  const { call } = admitted;
  // An error's text must be readable, and so must what exec wraps.
  call.headers = without(call.headers, wrapped ? /^(accept-encoding|content-.*)$/ : /^accept-encoding$/);
  if (wrapped) call.headers.push('content-type', 'application/json');
  const streams = incoming.headers.accept?.includes('text/event-stream');
  const answer = await delivery.polled(admitted, exchange.body, life.signal, (whole) => {
    const { body, seconds: asked } = wrapped ? unwrap(whole, nesting) : { body: whole, seconds };
    return { body, pollMs: streams ? undefined : (asked ?? seconds) * 1000 };
  });
  return reply(exchange, { wrapped, id: call.id, project: call.project }, answer, bodies);
}
