import { type Assignment, type GuestReport, type GuestState, hasEnded, type Instance } from '../resources/guest.js';

/** What this host has of one microVM: always a folder, and perhaps an instance. */
export interface Holding {
  uid: string;
  /** Undefined if there is only a disk, or if the process vanished while no daemon was watching. */
  instance?: string | undefined;
  /** Undefined while an adopted guest has not answered. */
  state?: GuestState | undefined;
  /** From then on its boot is in its tenant's hands, and holds up no other. */
  kernelUp?: boolean;
  /** Whether it is being restored from a snapshot. */
  resuming?: boolean;
  /** Set if it has ended, and its restart policy boots it again. */
  restart?: { delayMs: number; due: boolean } | undefined;
}

export type HostAction =
  | { act: 'remove'; uid: string }
  | { act: 'stop'; uid: string; graceMs?: number | undefined }
  | { act: 'launch'; uid: string; instance: Instance };

function isLive(holding: Holding | undefined): boolean {
  return holding?.instance !== undefined && !(holding.state && hasEnded(holding.state));
}

/** The instances that should boot now. */
export function dueToBoot(
  assignments: readonly Assignment[],
  holdings: readonly Holding[],
): { uid: string; instance: Instance }[] {
  const held = new Map(holdings.map((holding) => [holding.uid, holding]));
  return assignments.flatMap(({ uid, instance, remove }) => {
    if (!instance || instance.stop || remove) return [];
    return held.get(uid)?.instance !== instance.id || held.get(uid)?.restart?.due ? [{ uid, instance }] : [];
  });
}

/** Projects with fewer live guests here go first, so that one's long queue does not hold up another. */
function inTurns<Due extends { instance: Instance }>(
  due: readonly Due[],
  holdings: readonly Holding[],
  wanted: Map<string, Assignment>,
): Due[] {
  const counts = new Map<string | undefined, number>();
  const count = (instance: Instance | undefined): number => {
    const turn = counts.get(instance?.launch.project) ?? 0;
    counts.set(instance?.launch.project, turn + 1);
    return turn;
  };
  for (const { uid } of holdings.filter(isLive)) count(wanted.get(uid)?.instance);
  return due
    .map((each) => ({ each, turn: count(each.instance) }))
    .sort((a, b) => a.turn - b.turn)
    .map(({ each }) => each);
}

/** What this host must do now to match `assignments`. At most `mostBooting` guests boot at a time, and each only once `mayBoot`.
 * As many again may be restored, which is too quick to wait behind a boot. */
export function planHost(
  assignments: readonly Assignment[],
  holdings: readonly Holding[],
  mostBooting: number,
  mayBoot: (instance: Instance) => boolean,
  resumes: (instance: Instance) => boolean = () => false,
): HostAction[] {
  const wanted = new Map(assignments.map((assignment) => [assignment.uid, assignment]));
  const actions: HostAction[] = [];
  let strangers = false;
  for (const holding of holdings) {
    const { uid } = holding;
    const { instance, remove = true, stopGraceMs: graceMs } = wanted.get(uid) ?? {};
    if (!isLive(holding)) {
      if (remove) actions.push({ act: 'remove', uid });
    } else if (remove || !instance || instance.stop || instance.id !== holding.instance) {
      actions.push({ act: 'stop', uid, graceMs });
      strangers ||= instance?.id !== holding.instance;
    }
  }
  // The cluster has no claim for a guest that it does not know, and may have promised its RAM and ports to another.
  if (strangers) return actions;
  const starting = holdings.filter(({ state, kernelUp }) => state?.phase === 'booting' && !kernelUp);
  const resuming = starting.filter((each) => each.resuming).length;
  const room = { boot: mostBooting - starting.length + resuming, resume: mostBooting - resuming };
  for (const due of inTurns(dueToBoot(assignments, holdings), holdings, wanted))
    if (mayBoot(due.instance) && room[resumes(due.instance) ? 'resume' : 'boot']-- > 0)
      actions.push({ act: 'launch', ...due });
  return actions;
}

function awaitingRestart(
  { exitCode, reason = `the command exited with code ${exitCode}`, ...end }: GuestState,
  delayMs: number,
): GuestState {
  return {
    ...end,
    phase: 'booting',
    exitCode,
    reason: `${reason.slice(0, 1900)}; restarting after ${delayMs / 1000} s`,
  };
}

/** What to tell the leader. An end is reported only when no process of that microVM lives. */
export function reportOn(assignments: readonly Assignment[], holdings: readonly Holding[]): GuestReport[] {
  const held = new Map(holdings.map((holding) => [holding.uid, holding]));
  return assignments.flatMap(({ uid, instance, remove }): GuestReport[] => {
    const holding = held.get(uid);
    if (remove && !holding) return [{ uid, state: { phase: 'removed' } }];
    if (!instance) return [];
    if (holding?.instance === instance.id) {
      const { state, restart } = holding;
      if (!state) return [];
      // Its end is not reported, so it keeps its claim.
      const restarting = restart && !instance.stop && !remove;
      return [{ uid, instance: instance.id, state: restarting ? awaitingRestart(state, restart.delayMs) : state }];
    }
    return [
      { uid, instance: instance.id, state: { phase: instance.stop && !isLive(holding) ? 'stopped' : 'booting' } },
    ];
  });
}
