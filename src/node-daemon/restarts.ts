import type { GuestState, Launch } from '../resources/guest.js';
import type { GuestRecord } from '../vmm/guest-record.js';

const LONGEST_DELAY_MS = 300_000;
/** A guest that lived this long is restarted at the shortest delay again. */
const SETTLED_MS = 60_000;

export interface Restart {
  delayMs: number;
  /** For the record of the next boot. */
  restarts: NonNullable<GuestRecord['restarts']>;
}

/** Undefined if the policy lets this end stand. */
export function restartAfter(
  policy: Launch['restart'],
  end: GuestState,
  livedMs: number,
  before: GuestRecord['restarts'],
): Restart | undefined {
  const failed = end.phase === 'failed' || (end.phase === 'exited' && end.exitCode !== 0);
  if (!(policy === 'always' ? failed || end.phase === 'exited' : policy === 'on-failure' && failed)) return undefined;
  const inARow = livedMs >= SETTLED_MS ? 0 : (before?.inARow ?? 0);
  return {
    delayMs: Math.min(1000 * 2 ** inARow, LONGEST_DELAY_MS),
    restarts: { count: (before?.count ?? 0) + 1, inARow: inARow + 1 },
  };
}
