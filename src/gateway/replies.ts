import type { IncomingMessage, ServerResponse } from 'node:http';
import type { Outcome } from '../control/commands.js';
import type { Serialized } from './operation.js';

/** How long the rest of a body that nobody wants may take. Closing at once would lose the answer. */
const DISCARD_MS = 500;

/** Names and values in turns, which is the form that costs Node least. */
export type HeaderList = string[];

export function safeHeaders(): HeaderList {
  return ['x-content-type-options', 'nosniff', 'cache-control', 'no-store'];
}

/** Adds to `headers`. */
export function sendReply(outgoing: ServerResponse, reply: Outcome | Serialized, headers: HeaderList): void {
  const { status, etag } = reply;
  const json = 'json' in reply ? reply.json : reply.body && `${JSON.stringify(reply.body)}\n`;
  if (json === undefined) {
    outgoing.writeHead(status, headers).end();
    return;
  }
  headers.push('content-type', status < 400 ? 'application/json' : 'application/problem+json');
  headers.push('content-length', String(Buffer.byteLength(json)));
  if (etag) headers.push('etag', etag);
  if (status === 401) headers.push('www-authenticate', 'Bearer');
  if (status === 503) headers.push('retry-after', '1');
  outgoing.writeHead(status, headers).end(json);
}

/** For a request that has its answer. A caller that goes on sending loses its connection. */
export function discardRest(incoming: IncomingMessage, outgoing: ServerResponse): void {
  if (incoming.complete || !(incoming.headers['content-length'] || incoming.headers['transfer-encoding'])) return;
  const discard = (): void => {
    incoming.resume();
    setTimeout(() => incoming.complete || incoming.socket?.destroySoon(), DISCARD_MS).unref();
  };
  if (outgoing.writableFinished) discard();
  else outgoing.once('finish', discard);
}
