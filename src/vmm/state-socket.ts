import { once } from 'node:events';
import { chmod, type FileHandle, mkdir, open, rm } from 'node:fs/promises';
import { createServer, type Socket } from 'node:net';
import { join } from 'node:path';
import { WeftError } from '../resources/errors.js';
import { MiB } from '../resources/quantity.js';
import { guestFiles } from './qemu-args.js';

const MOST_STATE_BYTES = 32 * MiB;

/**
 * Carries the device state out of a snapshot's source, or into a clone: from version 11, QEMU refuses a plain file's
 * descriptor for that. It is opened before the launch, since later nothing can be handed into the jail.
 */
export class StateSocket {
  readonly #server = createServer({ pauseOnConnect: true }, (socket) => {
    this.#connection = socket.on('error', () => {});
  });
  #connection: Socket | undefined;
  #closed = false;

  private constructor(private readonly folder: FileHandle) {}

  static async open(dir: string): Promise<StateSocket> {
    await mkdir(dir, { recursive: true, mode: 0o700 });
    await rm(join(dir, guestFiles.state), { force: true });
    const socket = new StateSocket(await open(dir, 'r'));
    // A socket's path holds 107 bytes, so go through the open folder.
    const path = `/proc/self/fd/${socket.folder.fd}/${guestFiles.state}`;
    socket.#server.maxConnections = 1;
    try {
      await once(socket.#server.listen(path), 'listening');
      // For QEMU's own user. The folder keeps all others out.
      await chmod(path, 0o666);
    } catch (error) {
      await socket.close();
      throw error;
    }
    return socket;
  }

  async receive(signal: AbortSignal): Promise<Buffer> {
    if (!this.#connection) await once(this.#server, 'connection', { signal });
    const pieces: Buffer[] = [];
    let bytes = 0;
    signal.throwIfAborted();
    signal.addEventListener('abort', () => this.#connection?.destroy());
    for await (const piece of this.#connection ?? []) {
      bytes += piece.length;
      if (bytes > MOST_STATE_BYTES) throw new WeftError('environment', 'QEMU sent too much device state');
      pieces.push(piece);
    }
    return Buffer.concat(pieces);
  }

  /** Call before the launch. QEMU reads it when it is told to load. */
  offer(state: Buffer): void {
    this.#server.once('connection', (socket) => socket.end(state));
  }

  /** Safe to repeat. */
  async close(): Promise<void> {
    if (this.#closed) return;
    this.#closed = true;
    this.#connection?.destroy();
    // It removes the socket by its path, so the folder must still be open.
    this.#server.close();
    await this.folder.close();
  }
}
