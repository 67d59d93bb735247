import { mkdir, rm } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import { messageOf, WeftError } from '../resources/errors.js';
import type { Instance } from '../resources/guest.js';
import { syncPath } from '../runtime/files.js';
import { checkPort } from '../runtime/port-check.js';
import { spawnRecorded } from '../runtime/processes.js';
import { finishAll } from '../runtime/waiting.js';
import type { Accelerator } from './accelerator.js';
import type { BootFiles } from './boot-files.js';
import { removeCgroups } from './cgroups.js';
import type { Fields } from './channel.js';
import type { Confinement } from './confinement.js';
import { consoleSize } from './console-log.js';
import type { GuestNetwork, Link } from './guest-network.js';
import { type GuestRecord, readGuestRecord, writeGuestRecord } from './guest-record.js';
import { commandOf, type Materials, setupSteps } from './guest-setup.js';
import type { Passthrough } from './passthrough.js';
import { guestFiles, type SnapshotRole } from './qemu-args.js';
import type { VmmTools } from './tools.js';
import { prepareVolumes, withUsedVolumes } from './volumes.js';
import { uptimeMs, watchdogCommand } from './watchdog.js';
import { copySparse, prepareDisk } from './writable-disk.js';

/** What all guests of one host share. */
export interface Machine {
  tools: VmmTools;
  boot: BootFiles;
  accelerator: Accelerator;
  passthrough: Passthrough;
  network: GuestNetwork;
  confinement: Confinement;
  address: string;
  /** The node's folder. */
  dir: string;
}

/** One boot of an instance. */
export interface Boot {
  instance: Instance;
  /** Or why they cannot be had. */
  materials: Materials | Error;
  restarts: GuestRecord['restarts'];
  /** Read for an instance that needs a lease. It is on the clock of `uptimeMs`. */
  leaseEndsAt(): number;
  snapshot?: SnapshotRole | undefined;
}

export interface Launched {
  record: GuestRecord;
  /** These two are there if QEMU was started. `setup` is for its init. */
  setup?: Fields;
  link?: Link;
}

/** Gives back what the guest in `dir` held of the host. Its process must be gone. */
export function releaseGuest(dir: string, { passthrough, network }: Machine): Promise<void> {
  return finishAll([passthrough.release(dir), network.release(dir), removeCgroups(dir)]);
}

/** Starts QEMU in `dir`, and records it there. If that cannot be done, the record says why. */
export async function launchGuest(
  dir: string,
  { instance: { id: instance, launch: wanted, leaseMs }, materials, restarts, leaseEndsAt, snapshot }: Boot,
  machine: Machine,
): Promise<Launched> {
  const { tools, boot, passthrough, network, confinement, address } = machine;
  const launch = withUsedVolumes(wanted, await readGuestRecord(dir));
  const record: GuestRecord = { instance, launch, restarts, consoleOffset: await consoleSize(dir) };
  if (snapshot) record.snapshot = snapshot.as === 'source' ? 'source' : 'resuming';
  let launchedUntil: number | undefined;
  try {
    if (materials instanceof Error) throw materials;
    const { rootDisk, driverDisk, weightsDisk, pod } = materials;
    commandOf(launch, materials.imageConfig);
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
    // Its record is all that keeps a task from running twice, so the way to that must outlast a power cut too.
    if (launch.task) await Promise.all([syncPath(dirname(dir)), syncPath(machine.dir)]);
    const scratch = join(dir, guestFiles.scratch);
    // A used disk holds callers' data, which must not get into a snapshot. A failed restore's is of no use to a boot.
    if (launch.serve?.snapshot) await rm(scratch, { force: true });
    if (snapshot?.as === 'clone') await copySparse(snapshot.of.scratch, scratch);
    else await prepareDisk(scratch, launch.scratchBytes, tools);
    const volumeDisks = materials.volumeDisks ?? (await prepareVolumes(machine.dir, launch, tools));
    const logFile = join(dir, guestFiles.qemuLog);
    await rm(logFile, { force: true });
    const devices = launch.gpus.length > 0 ? await passthrough.attach(dir, launch.gpus) : undefined;
    const link = await network.attach(dir, launch);
    record.reach = link.reach;
    const plan = { instance, launch, link, rootDisk, volumeDisks, driverDisk, weightsDisk, pod, devices, snapshot };
    const setup = setupSteps(launch, materials, link);
    launchedUntil = leaseMs === undefined ? undefined : leaseEndsAt();
    const child = await spawnRecorded({
      keeper: launchedUntil === undefined ? undefined : watchdogCommand(launchedUntil),
      command: confinement.command(dir, plan, boot),
      cwd: dir,
      env: { PATH: process.env.PATH },
      logFile,
      diesWithParent: false,
      record: async (process, watchdog) => {
        await confinement.limit(dir, plan, process, watchdog);
        await writeGuestRecord(dir, Object.assign(record, { process, watchdog }));
      },
    });
    child.unref();
    return { record, link, setup };
  } catch (error) {
    // The lease ran out first. That is no fault of the guest's, so the leader starts another instance.
    if (launchedUntil !== undefined && launchedUntil <= uptimeMs())
      return { record: { ...record, outcome: { phase: 'stopped' } } };
    record.outcome = { phase: 'failed', reason: `cannot launch: ${messageOf(error)}`.slice(0, 2000) };
    // A full disk may be the very cause. Then the next daemon tries again, which is safe: nothing ran.
    await writeGuestRecord(dir, record).catch(() => {});
    return { record };
  }
}
