// Saves a running guest's RAM, device state and scratch disk.
import { constants } from 'node:fs';
import { type FileHandle, open, readlink, stat, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { WeftError } from '../resources/errors.js';
import { MiB } from '../resources/quantity.js';
import { finishAll, pause } from '../runtime/waiting.js';
import type { GuestRecord } from './guest-record.js';
import { connectMonitor, leaveOutRam, type Monitor } from './monitor.js';
import { guestFiles, ramMebibytes, type SnapshotFiles, snapshotDescriptors } from './qemu-args.js';
import type { StateSocket } from './state-socket.js';
import { copySparse } from './writable-disk.js';

const O_PATH = 0o10000000;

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
