import { mkdir, rm } from 'node:fs/promises';
import { join } from 'node:path';
import { messageOf, WeftError } from '../resources/errors.js';
import type { Launch } from '../resources/guest.js';
import { checkPort } from '../runtime/port-check.js';
import { type ProcessId, spawnRecorded } from '../runtime/processes.js';
import type { Accelerator } from './accelerator.js';
import type { BootFiles } from './boot-files.js';
import { consoleSize } from './console-log.js';
import { type GuestRecord, writeGuestRecord } from './guest-record.js';
import { guestFiles, qemuArgs } from './qemu-args.js';
import { prepareScratch } from './scratch-disk.js';
import type { VmmTools } from './tools.js';

/** What all guests of one host share. */
export interface Machine {
  tools: VmmTools;
  boot: BootFiles;
  accelerator: Accelerator;
  address: string;
}

/** Starts QEMU for one instance in `dir`, and records it there. If that cannot be done, the record says why. */
export async function launchGuest(
  dir: string,
  instance: string,
  launch: Launch,
  machine: Machine,
): Promise<GuestRecord> {
  const { tools, boot, accelerator, address } = machine;
  const record: GuestRecord = { instance, launch, consoleOffset: await consoleSize(dir) };
  try {
    const rootDisk = boot.images[launch.image];
    if (!rootDisk) throw new WeftError('environment', `this host has no image ${launch.image}`);
    for (const { guest, host } of launch.ports) await checkPort(`port ${guest}`, { address, port: host });
    await mkdir(dir, { recursive: true, mode: 0o700 });
    await prepareScratch(join(dir, guestFiles.scratch), launch.scratchBytes, tools);
    const logFile = join(dir, guestFiles.qemuLog);
    await rm(logFile, { force: true });
    const { id, child } = await spawnRecorded({
      command: [tools.qemu, ...qemuArgs({ instance, launch, address, rootDisk }, boot, accelerator)],
      cwd: dir,
      env: { PATH: process.env.PATH },
      logFile,
      diesWithParent: false,
      record: (process: ProcessId) => writeGuestRecord(dir, { ...record, process }),
    });
    child.unref();
    return { ...record, process: id };
  } catch (error) {
    record.outcome = { phase: 'failed', reason: `cannot launch: ${messageOf(error)}`.slice(0, 2000) };
    // A full disk may be the very cause. Then the next daemon tries again, which is safe: nothing ran.
    await writeGuestRecord(dir, record).catch(() => {});
    return record;
  }
}
