// How the pods of one release wait for each other. All of them are on this host.

import { hasEnded, type Launch } from '../resources/guest.js';
import { isLead } from '../resources/stored-release.js';
import type { Guest } from '../vmm/guest.js';

/** By their uids. */
type Guests = ReadonlyMap<string, { guest?: Guest }>;

/** The pods before it, in order. Undefined until each has been launched. */
function podsBefore(
  guests: Guests,
  { release, index }: NonNullable<Launch['pod']>,
): { uid: string; guest: Guest }[] | undefined {
  const found = new Map<number, { uid: string; guest: Guest }>();
  for (const [uid, { guest }] of guests) {
    const pod = guest?.record.launch.pod;
    if (guest && pod?.release === release && pod.index < index) found.set(pod.index, { uid, guest });
  }
  return found.size === index ? [...found].sort(([a], [b]) => a - b).map(([, each]) => each) : undefined;
}

/** A pod connects to the QEMUs of those before it. Their folders, once each listens or has ended. */
export function foldersBefore(guests: Guests, { pod }: Launch): string[] | undefined {
  const before = pod ? podsBefore(guests, pod) : [];
  const isSettled = before?.every(
    ({ guest }) => guest.link.state !== undefined || (guest.state && hasEnded(guest.state)),
  );
  return isSettled ? before?.map(({ uid }) => `../${uid}`) : undefined;
}

/** A function's lead is not ready before the others are, and a task's does not end before the other Jobs have. */
export function releaseLeads(guests: Guests): void {
  for (const { guest: lead } of guests.values()) {
    const { pod, task } = lead?.record.launch ?? {};
    if (!pod || !isLead(pod) || lead?.link.state?.say !== 'running') continue;
    const isDone = ({ guest: { record, state } }: { guest: Guest }): boolean | undefined =>
      (state?.phase === 'exited' && state.exitCode === 0) ||
      (!record.launch.pod?.job && (task !== undefined || state?.ready));
    if (podsBefore(guests, pod)?.every(isDone)) lead.link.send('proceed');
  }
}
