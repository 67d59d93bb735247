import { readdir } from 'node:fs/promises';
import { join } from 'node:path';
import { z } from 'zod';
import { codeOf, messageOf, WeftError } from '../resources/errors.js';
import { guestStateSchema, idSchema, launchSchema } from '../resources/guest.js';
import { readState, writeState } from '../runtime/files.js';
import { processIdSchema } from '../runtime/processes.js';
import { guestFiles } from './qemu-args.js';

const guestRecordSchema = z.object({
  instance: idSchema,
  launch: launchSchema,
  process: processIdSchema.optional(),
  /** Present if it runs under a lease. */
  watchdog: processIdSchema.optional(),
  /** Where this host reaches a replica's port. */
  reach: z.object({ address: z.string(), port: z.int() }).optional(),
  /** Its part in a snapshot. One that is still `resuming` has never counted as running. */
  snapshot: z.enum(['source', 'resuming', 'resumed']).optional(),
  /** Where this instance's output starts in the console log. */
  consoleOffset: z.int(),
  /** Present once the restart policy has booted it again. `inARow` counts the short lives since the last long one. */
  restarts: z.object({ count: z.int(), inARow: z.int() }).optional(),
  /** How it ended. Written before QEMU is told to go, so an instance that ended is never launched again. */
  outcome: guestStateSchema.optional(),
});

/** What a guest's folder says of its latest instance. */
export type GuestRecord = z.output<typeof guestRecordSchema>;

export function readGuestRecord(dir: string): Promise<GuestRecord | undefined> {
  return readState(join(dir, guestFiles.record), guestRecordSchema);
}

export function writeGuestRecord(dir: string, record: GuestRecord): Promise<void> {
  return writeState(join(dir, guestFiles.record), record);
}

/** The folder that holds a node's guests, one folder each, named by the uid of the microVM's claim. */
export function guestsFolder(nodeDir: string): string {
  return join(nodeDir, 'guests');
}

/** A folder that cannot be read must not pass for an empty one: its guests would be launched a second time. */
export async function listGuestUids(nodeDir: string): Promise<string[]> {
  const folder = guestsFolder(nodeDir);
  const names = await readdir(folder).catch((error) => {
    if (codeOf(error) === 'ENOENT') return [];
    throw new WeftError('environment', `cannot read ${folder}: ${messageOf(error)}`);
  });
  return names.filter((name) => idSchema.safeParse(name).success);
}
