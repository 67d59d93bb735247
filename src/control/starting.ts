// What happens between a request to run microVMs and their claims: the checks, the queue, and all or none.

import type { Decision, Scheduler } from '../placement/scheduler.js';
import type { Draft } from '../raft-view/draft.js';
import type { State } from '../raft-view/state.js';
import { listSome, quote, WeftError } from '../resources/errors.js';
import { recordId, type StoredMicroVm } from '../resources/stored.js';
import { randomId } from '../runtime/secrets.js';
import { keep, startOn, withInternal, withStatus } from './lifecycle.js';
import { choose, groupOf, openQueue, openScheduler, turnTaker, type Where, waitingGroups } from './scheduling.js';

type Vm = StoredMicroVm;

/** So that one pass fits in one transaction. The next pass follows at once. */
const MOST_CHANGES = 256;
const MOST_CHANGED_BYTES = 2 ** 20;

export function unplaceable(vms: readonly Vm[], reasons: readonly string[]): WeftError {
  const flavors = listSome([...new Set(vms.map(({ spec }) => spec.flavor))]);
  const message = `cannot place ${listSome(vms.map(({ name }) => quote(name)))} (flavor ${flavors}): ${reasons.join('; ')}`;
  return new WeftError('unplaceable', message, [{ field: 'spec', message: reasons.join('; ') }]);
}

/** Why no hosts could run `vms` even when empty. On empty hosts, the others under their rule are gone too. */
export function whyNever(scheduler: Scheduler, state: State, vms: readonly Vm[]): string[] | undefined {
  const where: Where = vms[0]?.spec.onHostLoss === 'move' ? 'anywhere' : 'home';
  return scheduler.whyNever({ ...groupOf(state, vms, where), peers: [] });
}

function isGrowing({ internal: { goal, size, claim } }: Vm): boolean {
  if (goal !== 'run' || !claim?.instance?.stop) return false;
  const { vcpu, ramBytes, gpus, gpuType } = claim.instance.launch;
  return size.vcpu > vcpu || size.ramBytes > ramBytes || size.gpu > (size.gpuType === gpuType ? gpus.length : 0);
}

/** Stores a decision on a group: claims for all, or the reason for each. */
function carryOut(draft: Draft, vms: readonly Vm[], decision: Decision): void {
  for (const [index, vm] of vms.entries()) {
    const spot = decision.spots?.[index];
    const reason = decision.spots ? undefined : decision.reasons.join('; ');
    keep(draft, recordId(vm), spot ? startOn(draft, vm, spot) : withStatus(draft, vm, { phase: 'Pending', reason }));
  }
}

/**
 * Places microVMs that a request has just written, group by group, behind those that wait. What could never run is
 * handed to `refuse`. A microVM that is running is only checked, so that it is not stopped for nothing.
 */
export function placeWritten(
  draft: Draft,
  groups: readonly (readonly Vm[])[],
  reserveAfterMs: number,
  refuse: (vms: readonly Vm[], reasons: string[]) => void,
): void {
  if (groups.length === 0) return;
  const scheduler = openQueue(draft, groups.flat());
  for (const [order, written] of groups.entries()) {
    // The fraction keeps the order of one request.
    const since = Date.now() + order / 1024;
    const group = written.length > 1 ? randomId() : undefined;
    const due = written.filter(({ internal }) => internal.goal === 'run' && !internal.claim?.instance);
    const vms = due.map((vm) =>
      withInternal(vm, { waiting: vm.internal.waiting ?? { since, reserveAt: since + reserveAfterMs, group } }),
    );
    // One that is part of a group that waits is placed with that group, by the next pass.
    const ownTurn = vms.length > 0 && vms[0]?.internal.waiting?.group === group;
    const decision = ownTurn ? choose(scheduler, draft, vms) : undefined;
    const whole =
      ownTurn || vms.length === 0
        ? written
        : (waitingGroups(draft).find((each) => each.some(({ internal }) => internal.uid === vms[0]?.internal.uid)) ??
          written);
    const never = decision?.spots ? undefined : whyNever(scheduler, draft, whole);
    if (never) refuse(whole, never);
    else if (decision) carryOut(draft, vms, decision);
    // A restart keeps its room, but for more than that it queues like anyone.
    for (const vm of written.filter(isGrowing))
      keep(draft, recordId(vm), withInternal(vm, { waiting: { since, reserveAt: since + reserveAfterMs } }));
  }
}

/** Gives every group that waits its turn, oldest first. Returns whether there is more to do. */
export function placeWaiting(draft: Draft): boolean {
  const groups = waitingGroups(draft);
  if (groups.length === 0) return false;
  const takeTurn = turnTaker(openScheduler(draft), draft);
  for (const vms of groups) {
    carryOut(draft, vms, takeTurn(vms));
    if (draft.writes.size >= MOST_CHANGES || draft.bytes >= MOST_CHANGED_BYTES) return true;
  }
  return false;
}
