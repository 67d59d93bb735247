import { once } from 'node:events';
import type { IncomingMessage } from 'node:http';
import type { Duplex } from 'node:stream';
import { text } from 'node:stream/consumers';
import { messageOf, WeftError } from '../resources/errors.js';
import type { Exec, SessionInput, SessionOutput } from '../resources/session.js';
import { type Frame, inputFrames, readOutput } from '../resources/session-frames.js';
import { describeTarget } from './discovery.js';
import { problemOf } from './problems.js';
import type { CallOptions, Transport } from './transport.js';

const SILENCE_MS = 40_000;

export interface SessionOptions extends CallOptions {
  /** Default: none, and so end-of-file at once. */
  input?: AsyncIterable<SessionInput> | Iterable<SessionInput>;
}

async function openSocket(
  transport: Transport,
  record: string,
  route: string,
  signal: AbortSignal | undefined,
): Promise<Duplex> {
  const { WebSocket, createWebSocketStream } = await import('ws');
  // A session cannot be tried twice, but a read can, and it finds a gateway that works.
  const { target } = await transport.send({ method: 'GET', path: record, signal });
  const socket = new WebSocket(`wss://${describeTarget(target)}${record}/${route}`, {
    ...(await transport.credentialsFor(target)),
    handshakeTimeout: 10_000,
    perMessageDeflate: false,
  });
  const stream = createWebSocketStream(socket, { readableObjectMode: true, decodeStrings: false }).on(
    'error',
    () => {},
  );
  await new Promise((resolve, reject) => {
    socket
      .on('open', resolve)
      .on('error', (error) => reject(new WeftError('unavailable', `cannot open a session: ${messageOf(error)}`)));
    socket.on('unexpected-response', async (_, response: IncomingMessage) => {
      reject(problemOf({ status: response.statusCode ?? 500, text: await text(response).catch(() => '') }));
      socket.terminate();
    });
  });
  // The gateway pings every 15 s. They go unheard while the reader holds the socket up.
  const silence = setTimeout(() => (socket.isPaused ? silence.refresh() : socket.terminate()), SILENCE_MS).unref();
  for (const event of ['ping', 'message']) socket.on(event, () => silence.refresh());
  socket.on('close', () => clearTimeout(silence));
  return stream;
}

/** Ends after the output that has `exitCode`, or when `signal` aborts. Leaving the loop hangs up. */
export async function* runSession(
  transport: Transport,
  record: string,
  route: string,
  exec: Exec | undefined,
  { input = [{ eof: true }], signal }: SessionOptions,
): AsyncGenerator<SessionOutput> {
  const socket = await openSocket(transport, record, route, signal);
  const hangUp = (): void => void socket.destroy();
  let inputFailure: unknown;
  const feed = async (): Promise<void> => {
    if (exec) socket.write(JSON.stringify(exec));
    for await (const each of input) {
      if (!socket.writable) return;
      // A write fails if the program ended first, and its last output must still be read.
      for (const frame of inputFrames(each)) if (!socket.write(frame)) await once(socket, 'drain').catch(() => {});
    }
  };
  signal?.addEventListener('abort', hangUp);
  if (signal?.aborted) hangUp();
  feed().catch((error) => {
    inputFailure = error;
    hangUp();
  });
  try {
    const frames: AsyncIterable<Frame> = socket;
    for await (const frame of frames) {
      const { opened, ...output } = readOutput(frame);
      if (!opened) yield output;
      if (output.exitCode !== undefined) return;
    }
  } catch (error) {
    if (error instanceof WeftError) throw error;
  } finally {
    signal?.removeEventListener('abort', hangUp);
    hangUp();
  }
  if (!signal?.aborted)
    throw inputFailure ?? new WeftError('unavailable', 'the session broke off: its gateway was lost');
}
