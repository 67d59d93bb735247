// What a daemon that starts makes of the guests' folders.
import { endProcess, isAlive } from '../runtime/processes.js';
import { endedByItself } from '../vmm/console-log.js';
import { type GuestRecord, writeGuestRecord } from '../vmm/guest-record.js';
import { type Machine, releaseGuest } from '../vmm/launch.js';

/** The record to follow. Undefined if there is only a disk: its instance is launched again if it is still wanted. */
export async function takeOver(
  dir: string,
  record: GuestRecord | undefined,
  machine: Machine,
): Promise<GuestRecord | undefined> {
  if (record?.snapshot === 'resuming') {
    // It may still have the address and the entropy of its snapshot, and it has had no call.
    if (record.process) await endProcess(record.process, 0);
  } else if (record) {
    const runs = record.process && isAlive(record.process);
    if (record.outcome || runs || (await endedByItself(dir, record.consoleOffset))) return record;
  }
  // One that vanished without a word went down with its host.
  await releaseGuest(dir, machine);
  // A pod that was launched again would have no links to the pods after it.
  if (!record?.launch.task && !record?.launch.pod) return undefined;
  const failed: GuestRecord = { ...record, outcome: { phase: 'failed', reason: 'its host went down while it ran' } };
  // If the disk is full, the next daemon comes to the same end.
  await writeGuestRecord(dir, failed).catch(() => {});
  return failed;
}
