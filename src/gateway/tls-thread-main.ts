// What the TLS thread runs: it passes the plain bytes of each connection to the agent's thread, and back.
import type { TLSSocket } from 'node:tls';
import { type MessagePort, parentPort, workerData } from 'node:worker_threads';
import { messageOf } from '../resources/errors.js';
import { hangWithAgent } from '../runtime/pulse.js';
import type { Pulsed, ThreadStart } from '../runtime/threads.js';
import type { SocketFacts } from './relayed-socket.js';
import { detached, type FrameKind, FrameWriter, readFrames, WINDOW_BYTES } from './socket-frames.js';
import { listenTls, type TlsSettings } from './tls-listeners.js';
import type { ToTlsThread } from './tls-thread.js';

/** The agent takes what it has written for sent, so a close waits this long for the rest of it. */
const LINGER_MS = 1000;
/** Written only for its callback, which comes when all before it has been sent. */
const NOTHING = Buffer.alloc(0);

class Relay {
  readonly #sockets = new Map<number, TLSSocket>();
  #lastId = 0;

  constructor(private readonly frames: FrameWriter) {}

  readonly adopt = (socket: TLSSocket): void => {
    const { frames } = this;
    const id = ++this.#lastId;
    const { remoteAddress, localPort, alpnProtocol } = socket;
    const facts: SocketFacts = { remoteAddress, localPort, alpnProtocol };
    this.#sockets.set(id, socket);
    frames.send('open', id, [{ chunk: JSON.stringify(facts) }]);
    // The agent's side ends its half, once it has read all that came.
    socket.allowHalfOpen = true;
    let sentBytes = 0;
    socket
      .on('data', (chunk: Buffer) => {
        sentBytes += frames.send('data', id, [{ chunk }]);
        if (sentBytes < WINDOW_BYTES) return;
        sentBytes = 0;
        socket.pause();
        frames.send('full', id);
      })
      .on('end', () => frames.send('end', id))
      .on('error', () => socket.destroy())
      .on('close', (hadError) => {
        // After both ends, the agent's side closes by itself, and may still have bytes to read.
        const isOver = !hadError && socket.readableEnded && socket.writableFinished;
        if (this.#sockets.delete(id) && !isOver) frames.send('close', id);
      })
      .on('finish', () => frames.send('finished', id));
  };

  readonly hear = (kind: FrameKind, id: number, payload: Buffer): void => {
    const socket = this.#sockets.get(id);
    if (!socket) return;
    if (kind === 'data') socket.write(socket.writableLength > 0 ? detached(payload) : payload);
    else if (kind === 'full') socket.write(NOTHING, () => this.frames.send('drained', id));
    else if (kind === 'drained') socket.resume();
    else if (kind === 'end') socket.end();
    else this.#close(id, socket);
  };

  #close(id: number, socket: TLSSocket): void {
    this.#sockets.delete(id);
    if (socket.writableLength === 0) return void socket.destroy();
    const timer = setTimeout(() => socket.destroy(), LINGER_MS);
    socket.pause().on('close', () => clearTimeout(timer));
    if (socket.writableEnded) socket.on('finish', () => socket.destroy());
    else socket.write(NOTHING, () => socket.destroy());
  }
}

async function serve(agent: MessagePort, settings: TlsSettings & Pulsed): Promise<void> {
  const relay = new Relay(new FrameWriter(agent));
  let start: ThreadStart = {};
  try {
    const listeners = await listenTls(settings, relay.adopt);
    agent.on('message', (message: ToTlsThread) => {
      if (message instanceof ArrayBuffer) readFrames(message, relay.hear);
      else if (message === 'stop') setImmediate(() => listeners.stop().finally(() => process.exit()));
      else listeners.renew(message);
    });
    hangWithAgent(settings.pulse);
  } catch (error) {
    start = { failure: messageOf(error) };
  }
  agent.postMessage(start);
}

if (parentPort) await serve(parentPort, workerData);
