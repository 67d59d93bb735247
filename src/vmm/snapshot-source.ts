// Saves a running guest's RAM, device state and scratch disk.
import { once } from 'node:events';
import { constants } from 'node:fs';
import { chmod, type FileHandle, mkdir, open, readlink, rm, stat, writeFile } from 'node:fs/promises';
import { createServer, type Socket } from 'node:net';
import { join } from 'node:path';
import { WeftError } from '../resources/errors.js';
import { MiB } from '../resources/quantity.js';
import { finishAll, pause } from '../runtime/waiting.js';
import type { GuestRecord } from './guest-record.js';
import { connectMonitor, leaveOutRam, type Monitor } from './monitor.js';
import { guestFiles, ramMebibytes, type SnapshotFiles, snapshotDescriptors } from './qemu-args.js';
import { copySparse } from './writable-disk.js';

const MOST_STATE_BYTES = 32 * MiB;
const O_PATH = 0o10000000;

/** Where a guest's QEMU sends its device state. It is opened before the launch: later, nothing can be handed into the jail. */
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

/** QEMU could have put any file at that descriptor, so it is not opened for reading until it is known to be the RAM. */
async function findRam({ process, launch }: GuestRecord): Promise<FileHandle> {
  const handle = await open(`/proc/${process?.pid}/fd/${snapshotDescriptors.ram}`, O_PATH | constants.O_RDONLY);
  const [name, { size }] = await Promise.all([readlink(`/proc/self/fd/${handle.fd}`), handle.stat()]);
  if (name === '/memfd:weft-ram (deleted)' && size === ramMebibytes(launch) * MiB) return handle;
  await handle.close();
  throw new WeftError('environment', "QEMU no longer holds the guest's RAM");
}

/** The most disk that a snapshot of the guest in `dir` would take now. */
export async function snapshotBytes(dir: string, record: GuestRecord): Promise<number> {
  const ram = await findRam(record);
  const sizes = await Promise.all([ram.stat(), stat(join(dir, guestFiles.scratch))]).finally(() => ram.close());
  return sizes.reduce((sum, { blocks }) => sum + blocks * 512, 0);
}

/** At its end the guest is paused, with its writes on the disk. */
async function saveDevices(monitor: Monitor, socket: StateSocket, signal: AbortSignal): Promise<Buffer> {
  await leaveOutRam(monitor);
  await monitor.execute('migrate', { uri: `unix:/proc/self/fd/${snapshotDescriptors.state}` });
  const state = await socket.receive(signal);
  for (;;) {
    const status = await monitor.execute('query-migrate');
    if (status === 'completed') return state;
    if (status === 'failed' || status === 'cancelled')
      throw new WeftError('environment', 'QEMU could not save the guest');
    await pause(2);
    signal.throwIfAborted();
  }
}

/** Leaves the guest paused, even if it fails: see `Guest.whilePaused`. The files are copies, and not synced. */
export async function saveGuest(
  dir: string,
  record: GuestRecord,
  socket: StateSocket,
  into: SnapshotFiles,
  signal: AbortSignal,
): Promise<void> {
  const monitor = await connectMonitor(dir, signal);
  const state = await saveDevices(monitor, socket, signal).finally(() => monitor.close());
  const ram = await findRam(record);
  await finishAll([
    copySparse(`/proc/${process.pid}/fd/${ram.fd}`, into.ram, signal),
    copySparse(join(dir, guestFiles.scratch), into.scratch, signal),
    writeFile(into.state, state, { mode: 0o600 }),
  ]).finally(() => ram.close());
}
