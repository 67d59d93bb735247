// Which of a version's guests a new replica gets, by how each has fared. Nothing here reads the cluster's state.

import { type GuestRecord, guestsOf, type PoolGuest, type PoolVersion } from '../resources/stored-pool.js';
import { afterFailure } from './pool-plan.js';

/** After a failure: for how long a guest is not tried at all, and for how long it is tried last. Both double each time. */
const BARRED = { firstMs: 2000, mostMs: 120_000 };
const LAST = { firstMs: 300_000, mostMs: 6 * 3_600_000 };
/** And for how long no other pool's replica gives way to it. */
const HUMBLED = { firstMs: 300_000, mostMs: 1_800_000 };

function isWithin({ firstMs, mostMs }: typeof LAST, { proven, failures }: GuestRecord, now: number): boolean {
  // One crash of a guest that has worked may be a call's doing.
  if (!failures || (proven && failures.count < 2)) return false;
  return Math.abs(now - failures.at) < Math.min(mostMs, firstMs * 2 ** (failures.count - 1));
}

/** Those that a new replica may get, best first. There is always one. A version on trial gets its verdict without a pause. */
export function guestsToTry(version: PoolVersion, isOnTrial: boolean, now: number): PoolGuest[] {
  const recordOf = ({ guest }: PoolGuest): GuestRecord => version.records?.[guest] ?? {};
  const failedAt = (guest: PoolGuest): number => recordOf(guest).failures?.at ?? 0;
  const sound = guestsOf(version).filter((guest) => !isWithin(LAST, recordOf(guest), now));
  const failing = guestsOf(version)
    .filter((guest) => !sound.includes(guest))
    .sort((a, b) => failedAt(a) - failedAt(b));
  // The pause lets the pool queue for a sound guest, and have an idle replica give way to it.
  const mayPause = sound.length > 0 && !isOnTrial;
  return [...sound, ...failing.filter((each) => !(mayPause && isWithin(BARRED, recordOf(each), now)))];
}

/** Whether it is worth another pool's replica, which may take minutes to load again. */
export function mayEvict(version: PoolVersion, { guest }: PoolGuest, now: number): boolean {
  return !isWithin(HUMBLED, version.records?.[guest] ?? {}, now);
}

function withRecord(version: PoolVersion, guest: string, record: GuestRecord): PoolVersion {
  return version.profile ? { ...version, records: { ...version.records, [guest]: record } } : version;
}

export function withFailure(
  version: PoolVersion,
  guest: string,
  reason: string,
  startedAt: number,
  now: number,
): PoolVersion {
  const record = version.records?.[guest];
  return withRecord({ ...version, failures: afterFailure(version.failures, reason, startedAt, now) }, guest, {
    ...record,
    failures: afterFailure(record?.failures, reason, startedAt, now),
  });
}

/** Takes note of a healthy replica. It returns `version` itself if that is no news. */
export function withSuccess(version: PoolVersion, guest: string, startedAt: number): PoolVersion {
  const { proven, failures } = version.records?.[guest] ?? {};
  // One that was healthy before the failure says nothing of those that come after it.
  const left = failures && startedAt < failures.at ? failures : undefined;
  return proven && left === failures ? version : withRecord(version, guest, { proven: true, failures: left });
}
