import type { Registry } from 'prom-client';
import { MiB } from '../resources/quantity.js';
import type { Log } from '../runtime/log.js';
import { gauge } from '../runtime/metrics.js';
import { startLoop } from '../runtime/waiting.js';
import type { Etcd, MemberStatus } from './etcd.js';
import type { View } from './view.js';

const EVERY_MS = 500;
const IDLE_EVERY_MS = 4000;
/** A member starts only in the first tenth of its turn, so that it is done before the next one's. */
const TURN_MS = 60_000;

/** The size that etcd's file may reach: room for `quota` of records, and for their history and the file's own waste. */
export function fileLimitFor(quotaBytes: number): number {
  return 4 * quotaBytes + 16 * MiB;
}

/** What a member needs now. etcd drops history by age on its own; this is for when writes outrun that. */
function planUpkeep(
  { fileBytes, usedBytes, outOfSpace }: MemberStatus,
  fileLimit: number,
): { compact: boolean; defragment: boolean } {
  const waste = fileBytes - usedBytes;
  return {
    compact: outOfSpace || usedBytes > fileLimit / 2,
    // Defragmenting stops the member for a moment, so it has to be worth it.
    defragment: outOfSpace || (waste > usedBytes && waste > Math.min(64 * MiB, fileLimit / 4)),
  };
}

/** etcd keeps the alarm of a member that was removed, and no agent is left to clear it. It would stop all writes for good. */
async function clearAlarmsOfRemoved(etcd: Etcd, alarmed: readonly string[]): Promise<void> {
  if (alarmed.length === 0) return;
  const present = (await etcd.members()).map(({ id }) => id);
  for (const id of alarmed) if (!present.includes(id)) await etcd.clearSpaceAlarm(id);
}

export interface UpkeepOptions {
  etcd: Etcd;
  view: Pick<View, 'revision'>;
  quotaBytes: number;
  /** This member's place among all, so that they take turns at defragmenting and a quorum is always free. */
  rank: number;
  members: number;
  log: Log;
  metrics: Registry;
  signal: AbortSignal;
}

/** Keeps this appliance's etcd member from running out of space, and brings it back if it has. */
export function startUpkeep({ etcd, view, quotaBytes, rank, members, log, metrics, signal }: UpkeepOptions): void {
  const fileLimit = fileLimitFor(quotaBytes);
  let last = { revision: 0, at: 0 };
  let usedBytes = 0;
  gauge(metrics, 'weft_etcd_used_bytes', "What this member's file holds, history included", () => usedBytes);
  gauge(metrics, 'weft_etcd_limit_bytes', 'The size of that file at which etcd stops all writes', () => fileLimit);
  const pass = async (): Promise<void> => {
    if (view.revision === last.revision && performance.now() - last.at < IDLE_EVERY_MS) return;
    last = { revision: view.revision, at: performance.now() };
    let status = await etcd.status(2000);
    await clearAlarmsOfRemoved(etcd, status.othersOutOfSpace);
    if (planUpkeep(status, fileLimit).compact) {
      await etcd.compact(status.revision);
      status = await etcd.status(2000);
    }
    usedBytes = status.usedBytes;
    const myTurn = members === 1 || Math.floor((Date.now() / TURN_MS) * 10) % (members * 10) === rank * 10;
    // With the alarm on, nothing can be written anyway.
    if (!planUpkeep(status, fileLimit).defragment || !(myTurn || status.outOfSpace)) return;
    await etcd.defragment();
    const { fileBytes } = await etcd.status(2000);
    log.info({ before: status.fileBytes, after: fileBytes }, "reclaimed space in etcd's file");
    if (status.outOfSpace && fileBytes < fileLimit * 0.9) await etcd.clearSpaceAlarm(status.id);
  };
  startLoop(pass, { everyMs: EVERY_MS, signal, onError: (error) => log.debug({ err: error }, 'no upkeep of etcd') });
}
