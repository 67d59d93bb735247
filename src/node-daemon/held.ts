import type { Assignment, HeldState, Instance } from '../resources/guest.js';
import type { GuestRecord } from '../vmm/guest-record.js';

/** What a cluster that does not know this host's guests needs, to take them over. `records` has every folder, by uid. */
export function heldState(
  revision: number,
  latest: readonly Assignment[],
  records: ReadonlyMap<string, GuestRecord | undefined>,
): HeldState {
  const lastOn = (uid: string): Instance | undefined => {
    const record = records.get(uid);
    return record && { id: record.instance, launch: record.launch, stop: false };
  };
  // Without a copy the guests' own records must do. They lack the length of a lease, so a leased guest counts as a disk.
  const fromRecords = (): Assignment[] =>
    [...records].map(([uid, record]) => {
      const runs = record && !record.outcome && !record.watchdog;
      return { uid, remove: false, instance: runs ? lastOn(uid) : undefined };
    });
  const assignments = (revision > 0 ? latest : fromRecords())
    .filter(({ uid, remove }) => !remove || records.has(uid))
    .map((each) => (each.instance ? each : { ...each, lastInstance: lastOn(each.uid) }));
  return { revision, assignments };
}
