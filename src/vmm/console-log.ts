import { open, stat } from 'node:fs/promises';
import { join } from 'node:path';
import { stripVTControlCharacters } from 'node:util';
import { MiB } from '../resources/quantity.js';
import { lastLines } from '../runtime/last-lines.js';
import { runProgram } from '../runtime/processes.js';
import { pause } from '../runtime/waiting.js';
import { guestFiles } from './qemu-args.js';

const KEPT_BYTES = MiB;

function consolePath(dir: string): string {
  return join(dir, guestFiles.console);
}

export async function consoleSize(dir: string): Promise<number> {
  return (await stat(consolePath(dir)).catch(() => undefined))?.size ?? 0;
}

/** Frees the disk under old output. QEMU keeps appending, and readers' offsets stay right. */
export async function trimConsole(dir: string): Promise<void> {
  const { size, blocks } = await stat(consolePath(dir));
  if (blocks * 512 < 3 * KEPT_BYTES || size <= 2 * KEPT_BYTES) return;
  await runProgram(['fallocate', '--punch-hole', '--length', String(size - 2 * KEPT_BYTES), consolePath(dir)]);
}

/** What is kept of the output from `offset` on, and the offset after it. */
async function readFrom(dir: string, offset: number): Promise<{ bytes: Buffer; end: number }> {
  const file = await open(consolePath(dir), 'r').catch(() => undefined);
  if (!file) return { bytes: Buffer.alloc(0), end: offset };
  try {
    const { size } = await file.stat();
    const start = Math.min(size, Math.max(offset, size - KEPT_BYTES));
    const { buffer, bytesRead } = await file.read(Buffer.alloc(size - start), 0, size - start, start);
    return { bytes: buffer.subarray(0, bytesRead), end: start + bytesRead };
  } finally {
    await file.close();
  }
}

function shortAndPlain(line: string): string {
  return stripVTControlCharacters(line.slice(0, 1000))
    .trimEnd()
    .slice(0, 300)
    .replace(/[\p{Cc}\p{Cs}]/gu, ' ');
}

/** The last lines since `offset`, as text for a status, and the kernel's reason if it panicked. */
export async function consoleTail(
  dir: string,
  offset: number,
): Promise<{ lines: string[]; panic: string | undefined }> {
  const recent = lastLines((await readFrom(dir, offset)).bytes, 200)
    .toString()
    .split('\n')
    .map(shortAndPlain)
    .filter(Boolean);
  // A panic's reason is followed by a long backtrace.
  const panic = recent
    .findLast((line) => line.includes('Kernel panic - '))
    ?.replace(/.*Kernel panic - (not syncing: )?/, '');
  return { lines: recent.slice(-20), panic };
}

/** Whether the guest's last words show that it ended by its own doing, not with its host or at a daemon's request. */
export async function endedByItself(dir: string, offset: number): Promise<boolean> {
  const { lines, panic } = await consoleTail(dir, offset);
  return panic !== undefined || /\] reboot: /.test(lines.at(-1) ?? '');
}

interface ConsoleQuery {
  /** Start this many lines from the end. */
  tail?: number | undefined;
  /** Keep reading for as long as this is true. */
  follow(): boolean;
}

export async function* readConsole(
  dir: string,
  { tail, follow }: ConsoleQuery,
  signal: AbortSignal,
): AsyncGenerator<Buffer> {
  let more = follow();
  let { bytes, end } = await readFrom(dir, 0);
  if (tail !== undefined) bytes = lastLines(bytes, tail);
  while (!signal.aborted) {
    if (bytes.length > 0) yield bytes;
    if (!more) return;
    await pause(100, signal);
    // Asked before the read, so that a guest's last words are not missed.
    more = follow();
    ({ bytes, end } = await readFrom(dir, end));
  }
}
