// What QEMU, its jailer and its watchdog print. A guest can make QEMU complain without end.
import { open, stat, truncate } from 'node:fs/promises';
import { join } from 'node:path';
import { MiB } from '../resources/quantity.js';
import { guestFiles } from './qemu-args.js';

const TAIL_BYTES = 16 * 1024;

export async function qemuLogTail(dir: string): Promise<string[]> {
  const file = await open(join(dir, guestFiles.qemuLog)).catch(() => undefined);
  if (!file) return [];
  try {
    const start = Math.max(0, (await file.stat()).size - TAIL_BYTES);
    const { buffer, bytesRead } = await file.read(Buffer.alloc(TAIL_BYTES), 0, TAIL_BYTES, start);
    return buffer.toString('utf8', 0, bytesRead).trim().split('\n');
  } finally {
    await file.close();
  }
}

/** The last that QEMU, or a program in front of it, has complained of. */
export async function lastComplaint(dir: string): Promise<string | undefined> {
  return (await qemuLogTail(dir)).findLast((line) => /^(qemu|prlimit|weft-jailer)/.test(line))?.slice(0, 500);
}

export async function trimQemuLog(dir: string): Promise<void> {
  const path = join(dir, guestFiles.qemuLog);
  if ((await stat(path)).size > MiB) await truncate(path);
}
