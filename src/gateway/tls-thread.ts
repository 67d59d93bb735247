// Gives the gateway's sockets and all their TLS to a thread of their own. What requests mean stays on this one.
import { once } from 'node:events';
import type { Credential } from '../runtime/certificates.js';
import { startThread } from '../runtime/threads.js';
import { RelayedSocket } from './relayed-socket.js';
import { FrameWriter, readFrames } from './socket-frames.js';
import type { TlsListeners, TlsSettings } from './tls-listeners.js';

/** Until then, what arrives piles up between the threads. */
const HUNG_AFTER_MS = 1000;

export type ToTlsThread = ArrayBuffer | Credential | 'stop';

export async function listenTlsOnThread(
  settings: TlsSettings,
  take: (socket: RelayedSocket) => void,
): Promise<TlsListeners> {
  const sockets = new Map<number, RelayedSocket>();
  const post = (message: ToTlsThread, transfer?: ArrayBuffer[]): void => worker.postMessage(message, transfer);
  const frames = new FrameWriter({ postMessage: post });
  let stopping = false;

  function open(id: number, facts: Buffer): void {
    const socket = new RelayedSocket(frames, id, JSON.parse(facts.toString()));
    sockets.set(id, socket);
    take(socket.on('close', () => sockets.delete(id)));
  }

  const worker = await startThread('tls', settings, HUNG_AFTER_MS, (batch: ArrayBuffer) => {
    if (stopping) return;
    readFrames(batch, (kind, id, payload) =>
      kind === 'open' ? open(id, payload) : sockets.get(id)?.hear(kind, payload),
    );
  });
  return {
    renew: (cluster) => post(cluster),
    async stop() {
      if (stopping) return;
      stopping = true;
      for (const socket of sockets.values()) socket.destroy();
      frames.flush();
      post('stop');
      await once(worker, 'exit');
    },
  };
}
