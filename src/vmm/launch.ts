import { mkdir, rm } from 'node:fs/promises';
import { join } from 'node:path';
import { messageOf, WeftError } from '../resources/errors.js';
import type { Instance } from '../resources/guest.js';
import { checkPort } from '../runtime/port-check.js';
import { spawnRecorded } from '../runtime/processes.js';
import type { Accelerator } from './accelerator.js';
import type { BootFiles } from './boot-files.js';
import { consoleSize } from './console-log.js';
import { type GuestRecord, writeGuestRecord } from './guest-record.js';
import type { Passthrough } from './passthrough.js';
import { guestFiles, qemuCommand } from './qemu-args.js';
import { prepareScratch } from './scratch-disk.js';
import type { VmmTools } from './tools.js';
import { uptimeMs, watchdogCommand } from './watchdog.js';

/** What all guests of one host share. */
export interface Machine {
  tools: VmmTools;
  boot: BootFiles;
  accelerator: Accelerator;
  passthrough: Passthrough;
  address: string;
}

/**
 * Starts QEMU for one instance in `dir`, and records it there. If that cannot be done, the record says why.
 * `leaseEndsAt` is read for an instance that needs a lease, and is on the clock of `uptimeMs`.
 */
export async function launchGuest(
  dir: string,
  { id: instance, launch, leaseMs }: Instance,
  machine: Machine,
  leaseEndsAt: () => number,
): Promise<GuestRecord> {
  const { tools, boot, accelerator, passthrough, address } = machine;
  const record: GuestRecord = { instance, launch, consoleOffset: await consoleSize(dir) };
  let launchedUntil: number | undefined;
  try {
    const rootDisk = boot.images[launch.image];
    if (!rootDisk) throw new WeftError('environment', `this host has no image ${launch.image}`);
    for (const { guest, host } of launch.ports) {
      await checkPort('', { address, port: host }).catch(() => {
        const advice = 'an admin can free it, or remove the microVM and run it again to get another';
        throw new WeftError(
          'environment',
          `port ${guest} cannot be published on ${address}:${host}: the port is in use or the address is gone; ${advice}`,
        );
      });
    }
    await mkdir(dir, { recursive: true, mode: 0o700 });
    await prepareScratch(join(dir, guestFiles.scratch), launch.scratchBytes, tools);
    const logFile = join(dir, guestFiles.qemuLog);
    await rm(logFile, { force: true });
    const devices = launch.gpus.length > 0 ? await passthrough.attach(dir, launch.gpus) : undefined;
    launchedUntil = leaseMs === undefined ? undefined : leaseEndsAt();
    const child = await spawnRecorded({
      keeper: launchedUntil === undefined ? undefined : watchdogCommand(launchedUntil),
      command: qemuCommand(tools.qemu, { instance, launch, address, rootDisk, devices }, boot, accelerator),
      cwd: dir,
      env: { PATH: process.env.PATH },
      logFile,
      diesWithParent: false,
      record: (process, watchdog) => writeGuestRecord(dir, Object.assign(record, { process, watchdog })),
    });
    child.unref();
    return record;
  } catch (error) {
    // The lease ran out first. That is no fault of the guest's, so the leader starts another instance.
    if (launchedUntil !== undefined && launchedUntil <= uptimeMs()) return { ...record, outcome: { phase: 'stopped' } };
    record.outcome = { phase: 'failed', reason: `cannot launch: ${messageOf(error)}`.slice(0, 2000) };
    // A full disk may be the very cause. Then the next daemon tries again, which is safe: nothing ran.
    await writeGuestRecord(dir, record).catch(() => {});
    return record;
  }
}
