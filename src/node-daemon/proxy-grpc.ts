// Passes a gRPC call between a gateway and a replica, which speaks HTTP/2 without TLS.

import {
  connect,
  constants,
  type IncomingHttpHeaders,
  type OutgoingHttpHeaders,
  type ServerHttp2Stream,
} from 'node:http2';
import { status } from '@grpc/grpc-js';
import { VERSION_HEADER } from '../resources/invocation.js';
import { asList, headerTable } from '../rpc/header-lists.js';
import { endToEnd } from '../rpc/proxy-wire.js';
import { asCallError } from './guest-http.js';
import type { ReplicaSlot } from './replica.js';

/** How long a gateway has to read the end of a call that failed. */
const LINGER_MS = 10_000;

function passed(headers: IncomingHttpHeaders, ...without: string[]): OutgoingHttpHeaders {
  return headerTable(endToEnd(asList(headers), ...without));
}

function statusOf(error: unknown): OutgoingHttpHeaders {
  const { code, message } = asCallError(error);
  return {
    'grpc-status': code === 'function_timeout' ? status.DEADLINE_EXCEEDED : status.UNAVAILABLE,
    'grpc-message': encodeURIComponent(message),
  };
}

export function failStream(stream: ServerHttp2Stream, error: unknown): void {
  if (stream.closed || stream.destroyed) return;
  stream.respond({ ':status': 200, 'content-type': 'application/grpc', ...statusOf(error) }, { endStream: true });
  stream.close();
  stream.resume();
}

export async function relayStream(
  slot: ReplicaSlot,
  stream: ServerHttp2Stream,
  headers: IncomingHttpHeaders,
): Promise<void> {
  let trailers: OutgoingHttpHeaders | undefined;
  let hangUp = (): void => {};
  let over = false;
  /** Without an error, the replica has said all. */
  const finish = (error?: unknown): void => {
    if (over) return;
    over = true;
    hangUp();
    slot.release();
    if (stream.closed || stream.destroyed) return;
    stream.unpipe().resume();
    if (!stream.headersSent) return void failStream(stream, error);
    if (error) trailers = statusOf(error);
    if (error) setTimeout(() => stream.destroy(asCallError(error)), LINGER_MS).unref();
    stream.end();
  };
  // Node throws at some headers that it has itself accepted, and those are a tenant's.
  const guarded = (step: () => void): void => {
    try {
      step();
    } catch (error) {
      if (over) stream.destroy(asCallError(error));
      else finish(error);
    }
  };
  stream.once('close', () => finish(new Error('the caller left')));
  stream.once('wantTrailers', () =>
    guarded(() => {
      stream.sendTrailers(trailers ?? {});
      // The caller may never end its side. Node sends the trailers at the next turn, and the reset must follow them.
      setImmediate(() => stream.close());
    }),
  );

  try {
    const socket = await slot.connect();
    const { version, timeoutMs } = slot.replica.listed.serving;
    socket.setTimeout(0);
    const session = connect('http://localhost', { createConnection: () => socket, settings: { enablePush: false } });
    hangUp = () => session.destroy();
    session.on('error', finish);
    const upstream = session.request(
      { ...passed(headers, VERSION_HEADER, ':scheme'), te: 'trailers', [VERSION_HEADER]: version },
      { endStream: false },
    );
    upstream.on('error', finish).setTimeout(timeoutMs, () => finish(slot.silence()));
    upstream.once('trailers', (last) => {
      trailers = passed(last);
    });
    upstream.once('response', (first, flags) =>
      guarded(() => {
        if (over || stream.closed) return;
        slot.replica.heard(socket);
        const whole = (flags & constants.NGHTTP2_FLAG_END_STREAM) !== 0;
        stream.respond(passed(first), whole ? { endStream: true } : { waitForTrailers: true });
        if (!whole) return void upstream.pipe(stream, { end: false });
        stream.close();
        finish();
      }),
    );
    const onEnd = (): void => finish(trailers ? undefined : new Error('it sent no status'));
    upstream.once('end', onEnd).once('close', onEnd);
    // Node ends a stream that was reset as if it were whole.
    stream.once('end', () => over || stream.aborted || upstream.end()).pipe(upstream, { end: false });
  } catch (error) {
    finish(error);
  }
}
