// gRPC, relayed frame by frame. Nothing on the wire tells a unary call from a stream, so neither can be stored.

import { type ClientHttp2Stream, constants, type IncomingHttpHeaders, type ServerHttp2Stream } from 'node:http2';
import { status } from '@grpc/grpc-js';
import { ERROR_HEADER, REQUEST_ID_HEADER } from '../resources/call-headers.js';
import { WeftError } from '../resources/errors.js';
import type { Invocation } from '../resources/invocation.js';
import { asList } from '../rpc/header-lists.js';
import type { Entrance } from './entrance.js';
import { asRecord, forCaller, SANDBOX } from './headers.js';
import { Life } from './life.js';
import type { WarmPath } from './paths.js';
import { RateLimited } from './refusals.js';

const GRPC_TYPE = 'application/grpc';
/** How long a caller that is not gRPC has to read its refusal. */
const LINGER_MS = 10_000;
const BY_HTTP_STATUS: Record<number, status> = {
  400: status.INVALID_ARGUMENT,
  401: status.UNAUTHENTICATED,
  403: status.PERMISSION_DENIED,
  404: status.NOT_FOUND,
  409: status.FAILED_PRECONDITION,
  410: status.NOT_FOUND,
  429: status.RESOURCE_EXHAUSTED,
  502: status.UNAVAILABLE,
  503: status.UNAVAILABLE,
  504: status.DEADLINE_EXCEEDED,
};

function trailersOf(error: WeftError): Record<string, string> {
  return {
    'grpc-status': `${BY_HTTP_STATUS[error.status] ?? status.INTERNAL}`,
    'grpc-message': encodeURIComponent(error.message.toWellFormed()),
    [ERROR_HEADER]: error.code,
    ...(error instanceof RateLimited && { 'retry-after': `${error.retryAfterSeconds}` }),
  };
}

export function refuseGrpc(caller: ServerHttp2Stream, error: WeftError): void {
  if (caller.destroyed || caller.closed) return;
  const late = caller.headersSent;
  if (!late) caller.respond({ ':status': 200, 'content-type': GRPC_TYPE, ...trailersOf(error) }, { endStream: true });
  caller.close(late ? constants.NGHTTP2_INTERNAL_ERROR : constants.NGHTTP2_NO_ERROR);
}

function relay(caller: ServerHttp2Stream, replica: ClientHttp2Stream, id: string, signal: AbortSignal): void {
  const failure = (): WeftError =>
    [signal.reason, replica.errored].find((cause) => cause instanceof WeftError) ??
    new WeftError('function_failed', 'the function broke the call off');
  const safe = (headers: IncomingHttpHeaders): Record<string, string> => asRecord(forCaller(asList(headers)));
  // Node throws at a header that it does not like, and a tenant chose them.
  const guarded = (step: () => void): void => {
    try {
      step();
    } catch {
      caller.destroy();
    }
  };
  let trailers: IncomingHttpHeaders | undefined;
  const cancel = (): void => replica.close(constants.NGHTTP2_CANCEL);
  signal.addEventListener('abort', cancel);
  if (signal.aborted) cancel();
  replica
    .on('error', () => {})
    .on('trailers', (last: IncomingHttpHeaders) => {
      trailers = last;
    });
  replica.on('response', (headers, flags) =>
    guarded(() => {
      const endStream = (flags & constants.NGHTTP2_FLAG_END_STREAM) !== 0;
      const own = { ...asRecord(SANDBOX), [REQUEST_ID_HEADER]: id, ':status': headers[':status'] };
      caller.respond({ ...safe(headers), ...own }, { endStream, waitForTrailers: !endStream });
      if (endStream) caller.close();
      else replica.pipe(caller, { end: false });
      replica.resume();
    }),
  );
  caller.on('wantTrailers', () =>
    guarded(() => {
      // The function's status does not hold for an answer of which a part was dropped.
      caller.sendTrailers(trailers && replica.readableEnded ? safe(trailers) : trailersOf(failure()));
      setImmediate(() => caller.close());
    }),
  );
  // What the function has not read of the request would keep the stream open, and with it the slot.
  replica.on('end', () => replica.destroy());
  replica.on('close', () => {
    caller.unpipe(replica).resume();
    if (caller.headersSent) caller.end();
    else refuseGrpc(caller, failure());
  });
  // A caller that cancels also ends its half, which the function must not take for a whole request.
  caller.on('end', () => caller.aborted || caller.rstCode || replica.end()).pipe(replica, { end: false });
}

export async function serveGrpc(
  caller: ServerHttp2Stream,
  {
    headers,
    from,
    onAdmitted,
  }: { headers: IncomingHttpHeaders; from: string | undefined; onAdmitted(call: Invocation): void },
  entrance: Entrance,
  warm: WarmPath,
): Promise<void> {
  const life = new Life();
  const leave = (): void => {
    entrance.leave(life);
    life.abort(new Error('the caller has left'));
  };
  caller
    .on('error', () => {})
    .on('aborted', leave)
    .on('close', leave);
  if (headers[':method'] !== 'POST' || !headers['content-type']?.startsWith(GRPC_TYPE)) {
    const problem = new WeftError(
      'bad_request',
      'HTTP/2 is for gRPC only: offer HTTP/1.1 for the other routes',
    ).toProblem();
    caller.respond({ ':status': problem.status, 'content-type': 'application/problem+json' });
    if (!caller.writableEnded) caller.end(JSON.stringify(problem));
    // It may never end its request, nor read.
    const linger = setTimeout(() => caller.destroy(), LINGER_MS).unref();
    caller
      .on('close', () => clearTimeout(linger))
      .resume()
      .close();
    return;
  }
  const [id, version] = [headers['function-id'], headers['function-version-id']].map((each) =>
    each?.toString().toLowerCase(),
  );
  if (!id) throw new WeftError('bad_request', 'name the function in the metadata "function-id"');
  const arrival = {
    method: 'POST',
    path: headers[':path'],
    headers,
    rawHeaders: asList(headers),
    from,
    protocol: 'grpc',
  } as const;
  const { call } = await entrance.admit(arrival, { id, version }, life);
  onAdmitted(call);
  relay(caller, await warm.openStream(call, life.signal), call.id, life.signal);
}
