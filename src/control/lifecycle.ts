// A microVM's life cycle, as steps from one stored row to the next. Admission, reports and controllers all use these.

import { isDeepStrictEqual } from 'node:util';
import type { Spot } from '../placement/model.js';
import type { Draft } from '../raft-view/draft.js';
import type { Change } from '../raft-view/history.js';
import type { State } from '../raft-view/state.js';
import { hostPort } from '../resources/addressing.js';
import { type Assignment, type GuestReport, hasEnded } from '../resources/guest.js';
import type { MicroVM } from '../resources/microvm.js';
import { parseDuration } from '../resources/quantity.js';
import type { StoredMicroVm } from '../resources/stored.js';
import { choose, chooseElsewhere, claimOn, openScheduler } from './scheduling.js';
import { markVolumesUsed, placeVolumes } from './volumes.js';

type Vm = StoredMicroVm;
type Condition = Pick<
  MicroVM['status'],
  'phase' | 'reason' | 'ready' | 'exitCode' | 'console' | 'restarts' | 'appliedConfigRevision' | 'progress' | 'resumed'
>;

export function withInternal(vm: Vm, internal: Partial<Vm['internal']>): Vm {
  return { ...vm, internal: { ...vm.internal, ...internal } };
}

/** The whole status: `condition`, and what follows from the claim. */
export function withStatus(state: State, vm: Vm, condition: Condition): Vm {
  const { claim, owner } = vm.internal;
  const host = claim && state.get('hosts', claim.host)?.row;
  const address = host?.status.address;
  const endpoints =
    address && claim?.ports.length ? claim.ports.map((port) => [port.guest, hostPort(address, port.host)]) : undefined;
  // Named one by one: adding members to a copy of objects of many shapes is slow.
  const { phase, reason, ready, exitCode, console, restarts, appliedConfigRevision, progress, resumed } = condition;
  const status = {
    phase,
    ready,
    reason,
    exitCode,
    console,
    restarts,
    appliedConfigRevision,
    progress,
    resumed,
    owner: owner && `${owner.kind}/${owner.name}`,
    host: claim?.host,
    az: host?.spec.az,
    hypervisor: host?.status.hypervisor,
    instance: claim?.instance?.id,
    gpus: claim?.instance?.launch.gpus.length ? claim.instance.launch.gpus : undefined,
    endpoints: endpoints && Object.fromEntries(endpoints),
    imageDigest: (vm.internal.source ?? (vm.internal.replica && claim?.instance?.launch.source))?.digest,
    configRevision: vm.internal.configRevision,
    observedGeneration: vm.generation,
    createdAt: vm.status.createdAt,
  };
  return { ...vm, status };
}

/** Asks the host to end the current instance. Its vCPU and RAM stay claimed until the host confirms. */
export function retire(vm: Vm): Vm {
  const { claim } = vm.internal;
  return claim?.instance ? withInternal(vm, { claim: { ...claim, instance: { ...claim.instance, stop: true } } }) : vm;
}

/** With `force`, its current instance gets no grace time. */
export function hurried(vm: Vm, force: boolean | undefined): Vm {
  return force ? withInternal(vm, { killed: vm.internal.claim?.instance?.id }) : vm;
}

/** Only its task may decide on another attempt, and a pod cannot join its release again. So neither is started a second time. */
export function failIfOnce(state: State, vm: Vm, reason: string): Vm | undefined {
  if ((vm.internal.owner?.kind !== 'Task' && !vm.internal.pod) || vm.internal.goal !== 'run') return undefined;
  return withStatus(state, withInternal(vm, { goal: 'ended', waiting: undefined }), { phase: 'Failed', reason });
}

/** Takes the step towards the goal that needs no word from the host, if there is one. */
export function advance(state: Draft, vm: Vm): Vm {
  const { goal, claim } = vm.internal;
  const silent = claim && state.get('hosts', claim.host)?.row.status.phase !== 'Ready';
  const reason = silent ? `host ${claim.host} does not answer` : undefined;
  if (goal === 'delete' || (claim?.instance && (goal !== 'run' || claim.instance.stop))) {
    return withStatus(state, retire(vm), { phase: 'Stopping', reason });
  }
  if (claim?.instance) return silent ? withStatus(state, vm, { phase: 'Unknown', reason }) : vm;
  const failure = vm.internal.pod?.failure;
  if (failure) return withStatus(state, withInternal(vm, { goal: 'ended' }), { phase: 'Failed', ...failure });
  if (goal === 'stop') return withStatus(state, vm, { phase: 'Stopped', exitCode: vm.status.exitCode });
  if (goal === 'ended') return vm;
  if (vm.internal.waiting)
    return vm.status.phase === 'Pending'
      ? vm
      : withStatus(state, vm, { phase: 'Pending', reason: 'it waits for its turn' });
  // It was running a moment ago, so it does not queue for the room that it has just left.
  const decision =
    claim && !state.get('hosts', claim.host)
      ? { reasons: ['its host was removed'] }
      : choose(openScheduler(state, vm), state, [vm]);
  if (decision.spots?.[0]) return startOn(state, vm, decision.spots[0]);
  const waiting = { since: Date.parse(vm.status.createdAt), reserveAt: Date.now() };
  return withStatus(state, withInternal(vm, { waiting }), {
    phase: 'Pending',
    reason: decision.spots ? undefined : decision.reasons.join('; '),
  });
}

/** Lets go of the claim. The host is still charged for it, until it confirms that the process and the disk are gone. */
export function leave(draft: Draft, vm: Vm): Vm {
  const { claim } = retire(vm).internal;
  if (claim && draft.get('hosts', claim.host)) draft.put('remnants', claim.uid, claim);
  return withInternal(vm, { claim: undefined });
}

export function startOn(draft: Draft, vm: Vm, spot: Spot): Vm {
  const free = vm.internal.claim?.host === spot.host ? vm : leave(draft, vm);
  placeVolumes(draft, vm, spot.host);
  return withStatus(draft, withInternal(free, { claim: claimOn(draft, free, spot), waiting: undefined }), {
    phase: 'Starting',
  });
}

/** Stops it, and takes it out of the queue for room. */
export function halt(draft: Draft, vm: Vm): Vm {
  return advance(draft, withInternal(vm, { goal: 'stop', waiting: undefined }));
}

/** The row that stays listed until its host has removed it. Undefined if no host has it, so that it can go at once. */
export function beginRemoval(draft: Draft, vm: Vm, force: boolean | undefined): Vm | undefined {
  return vm.internal.claim && advance(draft, withInternal(hurried(vm, force), { goal: 'delete', waiting: undefined }));
}

/** Stops it, so that it starts again on another host. */
export function evict(draft: Draft, vm: Vm): Vm {
  return advance(draft, retire(vm));
}

/**
 * The row once its lease has run out, and so its guest is certainly dead. With nowhere to go it keeps its claim, and
 * so its disk, in case the host comes back first.
 */
export function afterLease(draft: Draft, vm: Vm): Vm | undefined {
  const { goal, claim } = vm.internal;
  if (goal === 'delete') {
    leave(draft, vm);
    return undefined;
  }
  if (goal !== 'run') return vm;
  const decision = chooseElsewhere(draft, vm);
  if (decision.spots) return decision.spots[0] ? startOn(draft, vm, decision.spots[0]) : vm;
  const silent = draft.get('hosts', claim?.host ?? '')?.row.status.phase !== 'Ready';
  if (!silent || claim?.instance?.stop) return vm;
  return withStatus(draft, vm, {
    phase: 'Unknown',
    reason: `host ${claim?.host} does not answer, and it cannot move: ${decision.reasons.join('; ')}`,
  });
}

/** The row once an operator has removed its host, and any lease has run out. A `stay` microVM is not started again. */
export function afterHostRemoval(draft: Draft, vm: Vm): Vm | undefined {
  const { goal, claim } = vm.internal;
  const free = withInternal(leave(draft, vm), { waiting: undefined });
  if (goal === 'delete') return undefined;
  if (goal === 'ended') return withStatus(draft, free, vm.status);
  // An unleased guest may live on, whatever its spec says by now.
  const mayMove = vm.spec.onHostLoss === 'move' && (!claim?.instance || claim.instance.leaseMs);
  if (goal === 'stop' || mayMove) return advance(draft, free);
  return withStatus(draft, withInternal(free, { goal: 'ended' }), {
    phase: 'Failed',
    reason: `its host ${claim?.host} was removed, and its disk with it`,
  });
}

/** Stores the next row, or deletes the record if there is none. */
export function keep(draft: Draft, id: string, next: Vm | undefined): void {
  if (next) draft.put('microvms', id, next);
  else draft.delete('microvms', id);
}

/** The row after its host's report, or undefined once the host has removed it. Reports on other instances are ignored. */
export function applyReport(state: Draft, vm: Vm, { instance: reported, state: guest }: GuestReport): Vm | undefined {
  const { goal, claim } = vm.internal;
  if (guest.phase === 'removed') return goal === 'delete' ? undefined : vm;
  if (!claim?.instance || claim.instance.id !== reported) return advance(state, vm);
  if (guest.phase === 'running' || guest.exitCode !== undefined) markVolumesUsed(state, vm);
  if (!hasEnded(guest)) {
    if (claim.instance.stop) return advance(state, vm);
    const { ready, reason, exitCode, restarts, progress, resumed, configRevision: appliedConfigRevision } = guest;
    const phase = guest.phase === 'running' ? 'Running' : guest.phase === 'booting' ? 'Starting' : 'Unknown';
    const console = guest.console?.length ? guest.console : undefined;
    return withStatus(state, vm, {
      phase,
      ready,
      reason,
      exitCode,
      console,
      restarts,
      appliedConfigRevision,
      progress,
      resumed,
    });
  }
  const freed = withInternal(vm, { claim: { ...claim, instance: undefined } });
  const isTask = vm.internal.owner?.kind === 'Task';
  // The attempt has not begun, so it may still be made, on any host.
  if (isTask && guest.neverRan && goal === 'run' && !vm.internal.pod) return advance(state, leave(state, freed));
  // A host says "exited" only of a command that ended before the stop reached it.
  const outranStop = isTask && guest.phase === 'exited' && goal !== 'delete';
  if ((claim.instance.stop && !outranStop) || guest.phase === 'stopped')
    return (
      failIfOnce(state, freed, 'its host stopped it') ??
      advance(state, { ...freed, status: { ...freed.status, exitCode: guest.exitCode } })
    );
  const { exitCode, reason = `the command exited with code ${exitCode}` } = guest;
  const { restarts } = guest;
  const failure: Condition = { phase: 'Failed', restarts, exitCode, reason, console: guest.console };
  return withStatus(
    state,
    withInternal(freed, { goal: 'ended' }),
    exitCode === 0 ? { phase: 'Succeeded', exitCode, restarts } : failure,
  );
}

/** The hosts whose assignments may differ after `change`. Most changes are to a status, which is no part of them. */
export function reassignedBy({ before, after }: Change<Vm>): string[] {
  const hosts = [before, after].flatMap((entry) => entry?.row.internal.claim?.host ?? []);
  const same = (part: 'internal' | 'spec'): boolean => isDeepStrictEqual(before?.row[part], after?.row[part]);
  return same('internal') && same('spec') ? [] : hosts;
}

/** All that `host` should have. */
export function assignmentsOf(state: State, host: string): Assignment[] {
  const current = state.find('microvms', 'host', host).flatMap(({ row: { internal, spec } }) => {
    const { claim, goal, configRevision: revision } = internal;
    const config = revision && claim?.instance ? { revision, values: spec.config ?? {} } : undefined;
    const killed = internal.killed !== undefined && internal.killed === claim?.instance?.id;
    const grace = killed ? '0s' : spec.stopGrace;
    const stopGraceMs = grace === undefined ? undefined : parseDuration(grace);
    return claim
      ? [
          {
            uid: claim.uid,
            instance: claim.instance,
            remove: goal === 'delete',
            config,
            stopGraceMs,
            forced: (killed && internal.owner?.kind === 'Task') || undefined,
            serving: internal.replica?.serving,
          },
        ]
      : [];
  });
  return [
    ...current,
    ...state
      .find('remnants', 'host', host)
      .map(({ id: uid, row: { stray, instance, volume } }) =>
        stray
          ? { uid, instance, remove: false, config: stray.config, stopGraceMs: stray.stopGraceMs }
          : { uid, remove: true, volume },
      ),
  ];
}
