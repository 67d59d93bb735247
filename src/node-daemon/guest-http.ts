// HTTP/1.1 to a guest. Each call has a connection of its own: a guest may close an idle one at any moment, and a call
// that was lost to that could not be told from one that it has seen.

import { type IncomingMessage, request, validateHeaderName, validateHeaderValue } from 'node:http';
import { Socket } from 'node:net';
import type { Readable } from 'node:stream';
import { codeOf, messageOf, WeftError } from '../resources/errors.js';
import { flushHead, valueIn } from '../rpc/header-lists.js';
import { MOST_HEADER_BYTES } from '../rpc/proxy-wire.js';

interface GuestRequest {
  method: string;
  path: string;
  headers: string[];
  body?: Readable | undefined;
  length?: number | undefined;
}

export function asCallError(error: unknown): WeftError {
  if (error instanceof WeftError) return error;
  const garbled = String(codeOf(error)).startsWith('HPE_');
  const what = garbled ? 'did not answer in HTTP/1.1' : 'broke the call off';
  return new WeftError('function_failed', `the replica ${what} (${messageOf(error)})`);
}

/**
 * It is not connected yet. A write that fails does not end it: a server may answer and close before it has read the body,
 * and that answer must still be read. Reading fails soon enough.
 */
export class GuestSocket extends Socket {
  constructor() {
    super();
    this.on('error', () => {}).setNoDelay();
  }

  override _write(chunk: Buffer, encoding: BufferEncoding, done: () => void): void {
    super._write(chunk, encoding, () => done());
  }

  override _writev(chunks: { chunk: Buffer; encoding: BufferEncoding }[], done: () => void): void {
    super._writev?.(chunks, () => done());
  }
}

/** The lenient parser is there for lines that end in a bare LF, as CGI scripts write them. The rest of its leniency is taken back. */
function checkHead({ statusCode = 0, rawHeaders }: IncomingMessage): void {
  if (statusCode < 200 && statusCode !== 101) throw new Error(`it answered with the status ${statusCode}`);
  let framings = 0;
  for (let at = 0; at < rawHeaders.length; at += 2) {
    const [name = '', value = ''] = rawHeaders.slice(at, at + 2);
    validateHeaderName(name);
    validateHeaderValue(name, value);
    if (/^(content-length|transfer-encoding)$/i.test(name)) framings++;
  }
  if (framings > 1) throw new Error('its answer states its length twice');
}

/** Destroying `socket` with an error ends the call with it. After a 101, the socket is the caller's. */
export function askGuest(socket: Socket, call: GuestRequest): Promise<IncomingMessage> {
  const { method, path, body, length } = call;
  const headers = [...call.headers];
  if (valueIn(headers, 'host') === undefined) headers.push('host', 'localhost');
  headers.push('connection', valueIn(headers, 'upgrade') === undefined ? 'close' : 'upgrade');
  if (body && length === undefined) headers.push('transfer-encoding', 'chunked');
  else if (length || !['GET', 'HEAD'].includes(method)) headers.push('content-length', String(length ?? 0));

  return new Promise((resolve, reject) => {
    let answer: IncomingMessage | undefined;
    const fail = (error: unknown): void => {
      reject(asCallError(error));
      if (answer && !answer.complete) answer.destroy(asCallError(error));
      socket.destroy();
    };
    const options = { method, path, headers, maxHeaderSize: MOST_HEADER_BYTES, createConnection: () => socket };
    const outgoing = request({ ...options, insecureHTTPParser: true }).on('error', fail);
    const accept = (incoming: IncomingMessage): void => {
      try {
        checkHead(incoming);
        answer = incoming;
        resolve(incoming);
      } catch (error) {
        fail(error);
      }
    };
    outgoing.on('close', () => {
      body?.unpipe(outgoing);
      if (!answer) fail(new Error('it closed the connection'));
    });
    outgoing.on('response', (incoming) => {
      incoming.on('error', () => {});
      if (incoming.statusCode === 101) return fail(new Error('it switched protocols unasked'));
      // A connection that is closed in order would hold one of this host's ports for a minute.
      incoming.prependListener('end', () => socket.destroyed || socket.writableEnded || socket.resetAndDestroy());
      accept(incoming);
    });
    if (valueIn(headers, 'upgrade') !== undefined)
      outgoing.on('upgrade', (incoming, _, early) => {
        if (early.length > 0) socket.unshift(early);
        accept(incoming);
      });
    if (!body || length === 0) return void outgoing.end();
    // The replica may want to answer before the caller sends anything.
    if (body.readableLength === 0) flushHead(outgoing);
    body.on('error', fail).pipe(outgoing);
  });
}
