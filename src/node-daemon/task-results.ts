// A task's results, in its guest's folder, from the end of its command until the leader has them.

import { createReadStream } from 'node:fs';
import { type FileHandle, open } from 'node:fs/promises';
import { join } from 'node:path';
import { buffer } from 'node:stream/consumers';
import { z } from 'zod';
import { messageOf } from '../resources/errors.js';
import { formatSize } from '../resources/quantity.js';
import { asChunks } from '../rpc/streams.js';
import type { OutputPart } from '../rpc/task-contract.js';
import { readState, writeState } from '../runtime/files.js';
import { readConsole } from '../vmm/console-log.js';

const TAR = 'results.tar';
/** Written last: without it, the tar does not count. */
const RECEIPT = 'results.json';
const BLOCK = 512;
const END_BYTES = 2 * BLOCK;

const receiptSchema = z.object({ bytes: z.int(), problem: z.string().optional() });

export async function hasResults(dir: string): Promise<boolean> {
  return (await readState(join(dir, RECEIPT), receiptSchema)) !== undefined;
}

/** Cuts a tar that breaks off after its last whole entry, and ends it properly. Returns its size. */
async function keepWholeEntries(
  file: FileHandle,
  written: number,
  mostBytes: number,
  signal: AbortSignal,
): Promise<number> {
  const header = Buffer.alloc(BLOCK);
  const limit = Math.min(written, mostBytes - END_BYTES);
  let whole = 0;
  for (let at = 0; at + BLOCK <= limit && !signal.aborted; ) {
    await file.read(header, 0, BLOCK, at);
    const size = /^ *([0-7]+)[ \0]/.exec(header.toString('latin1', 124, 136))?.[1];
    if (size === undefined) break;
    at += BLOCK + Math.ceil(Number.parseInt(size, 8) / BLOCK) * BLOCK;
    // A long name is an entry of its own, ahead of the one that it belongs to.
    if (at <= limit && !'LK'.includes(header.toString('latin1', 156, 157))) whole = at;
  }
  const bytes = whole > 0 ? whole + END_BYTES : 0;
  await file.truncate(whole);
  await file.truncate(bytes);
  return bytes;
}

/** Keeps what it can of `tar`, and why that is not all. After `signal` aborts it keeps nothing, so that it is taken again. */
export async function saveResults(
  dir: string,
  tar: AsyncIterable<Uint8Array>,
  mostBytes: number,
  signal: AbortSignal,
): Promise<void> {
  const file = await open(join(dir, TAR), 'w+', 0o600);
  let bytes = 0;
  let problem: string | undefined;
  try {
    try {
      for await (const chunk of tar) {
        const piece = chunk.subarray(0, mostBytes - bytes);
        await file.appendFile(piece);
        bytes += piece.length;
        if (piece.length < chunk.length)
          throw new Error(`the folder is larger than the limit of ${formatSize(mostBytes)}`);
      }
    } catch (error) {
      problem = messageOf(error).slice(0, 500);
      bytes = await keepWholeEntries(file, bytes, mostBytes, signal);
    }
    await file.sync();
  } finally {
    await file.close();
  }
  if (!signal.aborted) await writeState(join(dir, RECEIPT), { bytes, problem });
}

export async function* readOutput(dir: string, signal: AbortSignal): AsyncGenerator<OutputPart> {
  const { bytes, problem } = (await readState(join(dir, RECEIPT), receiptSchema)) ?? {
    bytes: 0,
    problem: 'the guest was gone before they could be taken',
  };
  const log = await buffer(readConsole(dir, { follow: () => false }, signal));
  yield { summary: { bytes, problem, log } };
  if (bytes > 0) yield* asChunks(createReadStream(join(dir, TAR), { signal }));
}
