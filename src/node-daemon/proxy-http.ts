// Passes HTTP/1.1 calls and upgrades between a gateway and a replica.

import type { IncomingMessage, ServerResponse } from 'node:http';
import { type Duplex, type Readable, Transform } from 'node:stream';
import { flushHead, lengthLast, lengthOf } from '../rpc/header-lists.js';
import { endToEnd, MOST_DECLINE_BYTES, type Outcome, TUNNEL, wire } from '../rpc/proxy-wire.js';
import { asCallError } from './guest-http.js';
import type { ReplicaSlot } from './replica.js';

/** How long one end of an upgraded connection may outlast the other. */
const LINGER_MS = 10_000;

/** An answer of the host's own. It has no body, and says all in its headers, so it suits a HEAD too. */
export function say(response: ServerResponse, outcome: Outcome, more: string[] = []): void {
  response.writeHead(204, [wire.outcome, outcome, ...more]).end();
}

export function sayAndClose(socket: Duplex, outcome: Outcome, more: string[] = []): void {
  socket.resume().end(headOf(204, [wire.outcome, outcome, ...more]), 'latin1');
}

function headOf(status: number, headers: readonly string[]): string {
  const lines = headers.map((each, at) => (at % 2 === 0 ? `${each}: ` : `${each}\r\n`));
  return `HTTP/1.1 ${status} -\r\n${lines.join('')}\r\n`;
}

function failureOf(error: unknown): [Outcome, string[]] {
  const { code, message } = asCallError(error);
  return [code === 'function_timeout' ? 'timeout' : 'failed', [wire.detail, encodeURIComponent(message)]];
}

function callOf({ method = 'GET', url, headers, rawHeaders }: IncomingMessage): Parameters<ReplicaSlot['ask']>[0] {
  return { method, path: headers[wire.ownPath] ? undefined : url, headers: rawHeaders };
}

function lessFirstByte(): Transform {
  let skip = 1;
  return new Transform({
    transform(chunk: Buffer, _, done) {
      const rest = chunk.subarray(skip);
      skip = 0;
      done(null, rest.length > 0 ? rest : undefined);
    },
  });
}

function bodyOf(request: IncomingMessage): [body: Readable, length: number | undefined] {
  const length = lengthOf(request);
  return request.headers[wire.padded] ? [request.pipe(lessFirstByte()), length && length - 1] : [request, length];
}

export async function relayCall(slot: ReplicaSlot, request: IncomingMessage, response: ServerResponse): Promise<void> {
  response.once('close', () => {
    slot.release();
    request.unpipe().resume();
  });
  try {
    const answer = await slot.ask(callOf(request), ...bodyOf(request));
    if (answer.destroyed) throw answer.errored;
    const { statusCode = 0, rawHeaders } = answer;
    const bodiless = statusCode === 204 || statusCode === 304;
    response.writeHead(
      statusCode,
      bodiless ? endToEnd(rawHeaders, 'content-length') : lengthLast(endToEnd(rawHeaders)),
    );
    if (answer.readableLength === 0 && !answer.complete) flushHead(response);
    // What was written must still arrive, and the missing end tells the gateway that it broke off.
    const breakOff = (): void => {
      slot.release();
      response.flushHeaders();
      response.socket?.destroySoon();
    };

    answer.once('error', breakOff).pipe(response);
    // The timeout of the guest's connection ends with it, and a reader may stall on the last bytes.
    slot.socket?.once('close', () => {
      if (response.destroyed) return;
      const timer = setTimeout(() => response.destroy(), slot.replica.listed.serving.timeoutMs).unref();
      response.once('close', () => clearTimeout(timer));
    });
  } catch (error) {
    slot.release();
    if (response.headersSent) response.destroy();
    else say(response, ...failureOf(error));
  }
}

async function readSome(body: Readable, most: number): Promise<Buffer> {
  const chunks: Buffer[] = [];
  let bytes = 0;
  for await (const chunk of body) {
    chunks.push(chunk);
    bytes += chunk.length;
    if (bytes >= most) break;
  }
  return Buffer.concat(chunks, Math.min(bytes, most));
}

export async function relayUpgrade(slot: ReplicaSlot, request: IncomingMessage, socket: Duplex): Promise<void> {
  const leave = (): void => void socket.destroy();
  socket.once('close', () => slot.release()).once('end', leave);
  try {
    const { upgrade = '' } = request.headers;
    const answer = upgrade === TUNNEL ? undefined : await slot.ask(callOf(request), undefined, 0, upgrade);
    const guest = answer?.socket ?? (await slot.connect());
    const headers = endToEnd(answer?.rawHeaders ?? [], 'content-length');
    if (answer && answer.statusCode !== 101) {
      const body = await readSome(answer, MOST_DECLINE_BYTES);
      slot.release();
      socket.write(headOf(answer.statusCode ?? 0, [...headers, 'content-length', String(body.length)]), 'latin1');
      return void socket.resume().end(body);
    }
    socket.write(headOf(101, [...headers, 'connection', 'upgrade', 'upgrade', upgrade]), 'latin1');
    const linger = (): void => void setTimeout(leave, LINGER_MS).unref();
    guest.once('close', () => {
      slot.release();
      if (!guest.readableEnded) return leave();
      socket.resume();
      linger();
    });
    socket.allowHalfOpen = true;
    socket.off('end', leave).once('end', linger).pipe(guest).pipe(socket);
  } catch (error) {
    slot.release();
    sayAndClose(socket, ...failureOf(error));
  }
}
