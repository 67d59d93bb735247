import { isDeepStrictEqual } from 'node:util';
import { Draft } from '../raft-view/draft.js';
import { invalidField, quote, WeftError } from '../resources/errors.js';
import { type MicroVmAction, microVmKind } from '../resources/microvm.js';
import { recordId, type StoredMicroVm } from '../resources/stored.js';
import { refuseIfAppliance } from './appliances.js';
import type { Policy } from './commands.js';
import { currentSize } from './flavors.js';
import { sourceOf } from './images.js';
import { advance, beginRemoval, halt, retire, withInternal } from './lifecycle.js';
import { checkQuota } from './quotas.js';
import { type Incoming, type KindRules, revise } from './revise.js';
import { groupOf, openScheduler } from './scheduling.js';
import { checkSecrets } from './secrets.js';
import { placeWritten, unplaceable } from './starting.js';
import { checkVolumes } from './volumes.js';

type Vm = StoredMicroVm;

function refuseIfDeleting(vm: Vm | undefined): void {
  if (vm?.internal.goal === 'delete')
    throw new WeftError('conflict', `microvm ${recordId(vm)} is being deleted: wait until it is gone`);
}

function refuseIfOwned(vm: Vm | undefined): void {
  if (!vm?.internal.owner) return;
  const { kind, name } = vm.internal.owner;
  throw new WeftError(
    'conflict',
    `microvm ${recordId(vm)} belongs to ${kind.toLowerCase()} ${name}: change or delete that instead`,
  );
}

function whatItRuns(spec: Vm['spec']): unknown {
  const {
    image,
    flavor,
    entrypoint,
    command,
    env = {},
    user,
    workdir,
    secrets = [],
    volumes = [],
    ports = [],
    restart = 'never',
    onHostLoss,
  } = spec;
  return [
    image,
    flavor,
    entrypoint,
    command,
    env,
    user,
    workdir,
    secrets,
    volumes,
    ports.toSorted(),
    restart,
    onHostLoss,
  ];
}

function whereItRuns({ az, hostSelector = {}, rule }: Vm['spec']): unknown {
  return [az, hostSelector, rule];
}

/** Takes the steps that need no placement. `placeWritten` follows. */
function unplaced(draft: Draft, vm: Vm): Vm {
  return vm.internal.goal === 'run' && !vm.internal.claim?.instance ? vm : advance(draft, vm);
}

/** A change to what the guest runs restarts it, and runs again one that has ended. A stopped one stays stopped. */
function admitMicroVm(draft: Draft, incoming: Incoming, old: Vm | undefined, policy: Policy): Vm {
  refuseIfAppliance(old);
  refuseIfOwned(old);
  refuseIfDeleting(old);
  const common = revise(microVmKind, incoming, old);
  const { image, flavor, rule, onHostLoss } = common.spec;
  const relaunch = !old || !isDeepStrictEqual(whatItRuns(common.spec), whatItRuns(old.spec));
  const size = old && !relaunch ? old.internal.size : currentSize(draft, flavor);
  let vm: Vm = {
    ...common,
    status: { phase: 'Pending', ...common.status },
    internal: { goal: 'run', ...common.internal, size },
  };
  if (vm.generation === old?.generation) return vm;

  // The pin holds for as long as the spec names the same image.
  if (image !== old?.spec.image)
    vm = withInternal(vm, { source: sourceOf(draft, vm, 'spec.image', image, vm.project ?? '', policy) });
  if (!isDeepStrictEqual(vm.spec.config ?? {}, old?.spec.config ?? {})) {
    const configRevision = (vm.internal.configRevision ?? 0) + 1;
    vm = { ...withInternal(vm, { configRevision }), status: { ...vm.status, configRevision } };
  }
  if (relaunch || vm.spec.pullSecret !== old.spec.pullSecret) checkSecrets(draft, vm);
  if (rule !== undefined && !draft.get('rules', `${vm.project}/${rule}`)) {
    throw invalidField('spec.rule', `there is no rule ${quote(rule)} in project ${vm.project}`);
  }
  if (old?.internal.claim && !isDeepStrictEqual(whereItRuns(vm.spec), whereItRuns(old.spec))) {
    const broken = openScheduler(draft).whyNever(groupOf(draft, [vm], 'home'));
    if (broken) throw unplaceable([vm], [...broken, 'remove it and create it again to put it elsewhere']);
  }
  // A group has one rule.
  if (old?.internal.waiting && rule !== old.spec.rule)
    vm = withInternal(vm, { waiting: { ...old.internal.waiting, group: undefined } });
  if (relaunch) {
    const leaseMs = onHostLoss === 'move' ? policy.moveLeaseMs : undefined;
    vm = retire(withInternal(vm, { leaseMs, goal: vm.internal.goal === 'ended' ? 'run' : vm.internal.goal }));
    checkVolumes(draft, vm);
  }
  return unplaced(draft, vm);
}

/** The row after a start, a stop or a restart. A start takes the flavor's size anew. */
export function actOn(draft: Draft, vm: Vm, action: MicroVmAction): Vm {
  refuseIfAppliance(vm);
  // A forced drain must be able to stop a task's guest. That fails the attempt.
  if (action !== 'stop' || vm.internal.owner?.kind !== 'Task') refuseIfOwned(vm);
  refuseIfDeleting(vm);
  const { goal, claim } = vm.internal;
  if (action === 'stop') return goal === 'ended' ? vm : halt(draft, vm);
  if (action === 'start' && goal === 'run' && claim?.instance) return vm;
  const started = withInternal(retire(vm), { goal: 'run', size: currentSize(draft, vm.spec.flavor) });
  checkSecrets(draft, started);
  checkVolumes(draft, started);
  return unplaced(draft, started);
}

/** Stores one microVM that a request has changed, within its project's quota, and places it if it is due. */
function writeMicroVm(draft: Draft, vm: Vm, policy: Policy): void {
  const old = draft.get('microvms', recordId(vm))?.row;
  const next = new Draft(draft);
  // A new one is stored with its decision.
  if (old) next.put('microvms', recordId(vm), vm);
  if (needsPlacing(vm, old)) {
    placeWritten(next, [[vm]], policy.reserveAfterMs, (vms, reasons) => {
      throw unplaceable(vms, reasons);
    });
    checkQuota(draft, next, vm.project ?? '');
  }
  draft.absorb(next);
}

/** Whether the write asks for more than a stop, or a change that a running guest takes in its stride. */
export function needsPlacing({ spec, internal }: Vm, old: Vm | undefined): boolean {
  const matters = (each: Vm['spec']): unknown => [whatItRuns(each), whereItRuns(each)];
  if (!old || !isDeepStrictEqual(matters(spec), matters(old.spec))) return true;
  const ignored = { tag: '', configRevision: 0 };
  return internal.goal === 'run' && !isDeepStrictEqual({ ...internal, ...ignored }, { ...old.internal, ...ignored });
}

export const microVmRules: KindRules<Vm> = {
  admit: admitMicroVm,
  write: writeMicroVm,
  usedBy: () => [],
  beginDelete: (draft, vm, force) => {
    refuseIfAppliance(vm);
    // A replica may go, and is replaced.
    if (!vm.internal.replica) refuseIfOwned(vm);
    return beginRemoval(draft, vm, force);
  },
};
