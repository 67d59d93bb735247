// Makes the records agree with what a host holds from before this cluster's founding or restore. Each step is safe to
// repeat, because the host is sent nothing until all are done.

import type { Draft } from '../raft-view/draft.js';
import type { State } from '../raft-view/state.js';
import type { HeldClaim, Instance, Launch } from '../resources/guest.js';
import type { Claim, StoredMicroVm } from '../resources/stored.js';
import { advance, failIfOnce, withInternal, withStatus } from './lifecycle.js';

type Vm = StoredMicroVm;

/** It changes when a user starts, stops, restarts, changes or deletes the microVM. */
export function intentOf({ generation, internal: { goal, claim } }: Vm): string {
  return [goal, generation, claim?.instance?.stop].join();
}

function launchOf({ instance, lastInstance }: HeldClaim): Launch | undefined {
  return (instance ?? lastInstance)?.launch;
}

/** The instance that may have a process. */
function instanceOf({ instance, lastInstance, remove }: HeldClaim): Instance | undefined {
  const last = instance ?? lastInstance;
  return remove ? last && { ...last, stop: true } : instance;
}

/** `known` is the cluster's own idea of the claim. A disk at rest gives up the ports that another has by now. */
function claimOf(host: string, held: HeldClaim, all: readonly HeldClaim[], known: Claim | undefined): Claim {
  const told = instanceOf(held);
  // A host is not believed about an instance that the cluster has a record of.
  if (told && told.id === known?.instance?.id) {
    const { scratchBytes, ports, adopted, watts } = known;
    return {
      uid: held.uid,
      host,
      scratchBytes,
      ports,
      adopted,
      watts,
      instance: { ...known.instance, stop: told.stop },
    };
  }
  const { ports = [], scratchBytes = 0 } = launchOf(held) ?? known ?? {};
  const isFree = (port: number): boolean =>
    !all.some((other) => other !== held && launchOf(other)?.ports.some((each) => each.host === port));
  return {
    uid: held.uid,
    host,
    scratchBytes,
    ports: told ? ports : ports.filter((port) => isFree(port.host)),
    instance: told,
    adopted: told && true,
    watts: known?.watts,
  };
}

/** One that is to run queues, since placing it now would come before the rest of its host is known. */
function atRest(draft: Draft, vm: Vm): Vm {
  const failed = failIfOnce(draft, vm, 'its host no longer has it, and it may have run since the backup was made');
  if (failed) return failed;
  const { goal, waiting = { since: Date.parse(vm.status.createdAt), reserveAt: Date.now() } } = vm.internal;
  if (goal === 'run')
    return withStatus(draft, withInternal(vm, { waiting }), { phase: 'Pending', reason: 'it waits for its turn' });
  return advance(draft, withStatus(draft, vm, vm.status));
}

/** The row of a microVM whose claim the host holds, as `claim`. */
function adopted(draft: Draft, vm: Vm, claim: Claim, { lastInstance, config }: HeldClaim): Vm {
  const { goal, claim: known, restoredIntent, configRevision = 0 } = vm.internal;
  const { instance } = claim;
  // The guest must see the record's config as a new one.
  const revised = config && config.revision > configRevision ? { configRevision: config.revision + 1 } : {};
  const next = withInternal(vm, { claim, restoredIntent: undefined, ...revised });
  if (!instance) {
    // The host still knows how it ended, and will say so. Without this, a job that is done would run again.
    const ended =
      known?.instance && known.instance.id === lastInstance?.id && known.instance.launch.restart !== 'always';
    return ended
      ? withInternal(next, { claim: { ...claim, instance: known.instance, adopted: known.adopted } })
      : atRest(draft, next);
  }
  // It was started after the backup, and nobody has asked for anything since the restore.
  const newer =
    instance.id !== known?.instance?.id && !instance.stop && goal !== 'delete' && restoredIntent === intentOf(vm);
  const stop = !newer && (instance.stop || goal !== 'run' || (known?.instance?.stop ?? false));
  const running = withInternal(next, {
    goal: newer ? 'run' : goal,
    claim: { ...claim, instance: { ...instance, stop } },
    waiting: undefined,
  });
  return advance(draft, withStatus(draft, running, vm.status));
}

/** Volumes that were first used after the backup are on this host. Returns the size of those that have no record. */
function adoptVolumes(draft: Draft, host: string, { project, volumes }: Launch): number {
  const records = volumes.length > 0 ? draft.find('volumes', 'project', project) : [];
  for (const { id, row } of records)
    if (!row.status.host && volumes.some(({ uid }) => uid === row.internal.uid))
      draft.put('volumes', id, { ...row, status: { ...row.status, phase: 'Placed', host } });
  return volumes
    .filter(({ uid }) => !records.some(({ row }) => row.internal.uid === uid))
    .reduce((sum, { bytes }) => sum + bytes, 0);
}

function adoptClaim(
  draft: Draft,
  host: string,
  held: HeldClaim,
  all: readonly HeldClaim[],
  id: string | undefined,
): void {
  const launch = launchOf(held);
  const unrecordedBytes = launch ? adoptVolumes(draft, host, launch) : 0;
  const vm = id === undefined ? undefined : draft.get('microvms', id)?.row;
  if (id !== undefined && vm?.internal.claim?.uid === held.uid) {
    draft.put('microvms', id, adopted(draft, vm, claimOf(host, held, all, vm.internal.claim), held));
    return;
  }
  const remnant = draft.get('remnants', held.uid)?.row;
  // A host is not believed about another's claims.
  if (remnant && (remnant.host !== host || remnant.volume)) return;
  const claim = claimOf(host, held, all, remnant);
  const { instance } = claim;
  // A microVM that moved away left a leased instance behind. Any other that runs is not what the cluster gave up.
  const unforeseen = instance && !instance.stop && !instance.leaseMs && instance.id !== remnant?.instance?.id;
  // A replica holds nothing that is worth keeping, and its pool makes another if it wants one.
  if (held.remove || launch?.serve || (launch?.pod && !launch.task) || (remnant && !remnant.stray && !unforeseen)) {
    draft.put('remnants', held.uid, claim);
    return;
  }
  draft.put('remnants', held.uid, {
    ...claim,
    scratchBytes: claim.scratchBytes + unrecordedBytes,
    stray: {
      project: launch?.project,
      name: launch?.hostname,
      volumes: launch?.volumes.map(({ uid }) => uid),
      config: held.config,
      stopGraceMs: held.stopGraceMs,
    },
  });
}

/** Its disk is gone, and its GPUs and ports may be another's by now. */
function dropClaim(draft: Draft, id: string, uid: string): void {
  const vm = draft.get('microvms', id)?.row;
  if (vm?.internal.claim?.uid !== uid) return;
  if (vm.internal.goal === 'delete' || vm.internal.replica) draft.delete('microvms', id);
  else draft.put('microvms', id, atRest(draft, withInternal(vm, { claim: undefined, restoredIntent: undefined })));
}

/** One step for each claim, so that a full host is not too much for a transaction. */
export function adoptionSteps(state: State, host: string, held: readonly HeldClaim[]): ((draft: Draft) => void)[] {
  const owners = new Map(
    state.find('microvms', 'host', host).map(({ id, row }) => [row.internal.claim?.uid ?? '', id]),
  );
  const uids = new Set(held.map(({ uid }) => uid));
  const goneStrays = state.find('remnants', 'host', host).filter(({ id, row }) => row.stray && !uids.has(id));
  return [
    ...held.map((each) => (draft: Draft) => adoptClaim(draft, host, each, held, owners.get(each.uid))),
    ...[...owners]
      .filter(([uid]) => !uids.has(uid))
      .map(
        ([uid, id]) =>
          (draft: Draft) =>
            dropClaim(draft, id, uid),
      ),
    ...goneStrays.map(
      ({ id }) =>
        (draft: Draft) =>
          draft.delete('remnants', id),
    ),
  ];
}
