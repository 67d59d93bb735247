import { type Assignment, type GuestReport, type GuestState, hasEnded, type Instance } from '../resources/guest.js';

/** What this host has of one microVM: always a folder, and perhaps an instance. */
export interface Holding {
  uid: string;
  /** Undefined if there is only a disk, or if the process vanished while no daemon was watching. */
  instance?: string | undefined;
  /** Undefined while an adopted guest has not answered. */
  state?: GuestState | undefined;
}

export type HostAction = { act: 'stop' | 'remove'; uid: string } | { act: 'launch'; uid: string; instance: Instance };

function isLive(holding: Holding | undefined): boolean {
  return holding?.instance !== undefined && !(holding.state && hasEnded(holding.state));
}

/** What this host must do now to match `assignments`. At most `mostBooting` guests boot at a time, and one that
 * needs a lease boots only while `isGranted`. */
export function planHost(
  assignments: readonly Assignment[],
  holdings: readonly Holding[],
  mostBooting: number,
  isGranted: (instance: string) => boolean,
): HostAction[] {
  const wanted = new Map(assignments.map((assignment) => [assignment.uid, assignment]));
  const held = new Map(holdings.map((holding) => [holding.uid, holding]));
  const actions: HostAction[] = [];
  let strangers = false;
  for (const holding of holdings) {
    const { uid } = holding;
    const { instance, remove = true } = wanted.get(uid) ?? {};
    if (!isLive(holding)) {
      if (remove) actions.push({ act: 'remove', uid });
    } else if (remove || !instance || instance.stop || instance.id !== holding.instance) {
      actions.push({ act: 'stop', uid });
      strangers ||= instance?.id !== holding.instance;
    }
  }
  // The cluster has no claim for a guest that it does not know, and may have promised its RAM and ports to another.
  if (strangers) return actions;
  let room = mostBooting - holdings.filter(({ state }) => state?.phase === 'booting').length;
  for (const { uid, instance, remove } of assignments) {
    if (!instance || instance.stop || remove || held.get(uid)?.instance === instance.id) continue;
    if ((instance.leaseMs && !isGranted(instance.id)) || room-- <= 0) continue;
    actions.push({ act: 'launch', uid, instance });
  }
  return actions;
}

/** What to tell the leader. An end is reported only when no process of that microVM lives. */
export function reportOn(assignments: readonly Assignment[], holdings: readonly Holding[]): GuestReport[] {
  const held = new Map(holdings.map((holding) => [holding.uid, holding]));
  return assignments.flatMap(({ uid, instance, remove }): GuestReport[] => {
    const holding = held.get(uid);
    if (remove && !holding) return [{ uid, state: { phase: 'removed' } }];
    if (!instance) return [];
    if (holding?.instance === instance.id)
      return holding.state ? [{ uid, instance: instance.id, state: holding.state }] : [];
    return [
      { uid, instance: instance.id, state: { phase: instance.stop && !isLive(holding) ? 'stopped' : 'booting' } },
    ];
  });
}
