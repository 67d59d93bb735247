// The daemon's half of images/watchdog.sh.
import { closeSync, constants, openSync, readFileSync, writeSync } from 'node:fs';
import { packageFile } from '../runtime/files.js';
import { isAlive, type ProcessId } from '../runtime/processes.js';

/** What the watchdog logs when it was not the one that ended the guest. */
export const ENDED_BY_ITSELF = 'weft-watchdog: the guest ended by itself';

/** The clock of leases: milliseconds since boot, suspension included. */
export function uptimeMs(): number {
  return Math.round(Number.parseFloat(readFileSync('/proc/uptime', 'latin1')) * 1000);
}

export function watchdogCommand(leaseEndsAt: number): string[] {
  return ['bash', packageFile('images/watchdog.sh'), String(leaseEndsAt)];
}

/** Never blocks. If the watchdog is gone, so is its guest, and there is nothing to extend. */
export function extendLease(watchdog: ProcessId, endsAt: number): void {
  let pipe: number | undefined;
  try {
    if (!isAlive(watchdog)) return;
    pipe = openSync(`/proc/${watchdog.pid}/fd/5`, constants.O_WRONLY | constants.O_NONBLOCK);
    // Asked again, in case its process id was used anew in between.
    if (isAlive(watchdog)) writeSync(pipe, `${endsAt}\n`);
  } catch {
    // A lease that is not extended runs out, which is the safe side.
  } finally {
    if (pipe !== undefined) closeSync(pipe);
  }
}
