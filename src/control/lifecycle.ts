// A microVM's life cycle, as steps from one stored row to the next. Admission, reports and controllers all use these.
import { isDeepStrictEqual } from 'node:util';
import type { State } from '../raft-view/state.js';
import { WeftError } from '../resources/errors.js';
import { type Assignment, type GuestReport, hasEnded } from '../resources/guest.js';
import type { MicroVM, MicroVmAction } from '../resources/microvm.js';
import { hostPort } from '../resources/names.js';
import { recordId, type StoredMicroVm } from '../resources/stored.js';
import { claimOn, decide } from './scheduling.js';

type Vm = StoredMicroVm;
type Condition = Pick<MicroVM['status'], 'phase' | 'reason' | 'ready' | 'exitCode' | 'console'>;

function withInternal(vm: Vm, internal: Partial<Vm['internal']>): Vm {
  return { ...vm, internal: { ...vm.internal, ...internal } };
}

/** The whole status: `condition`, and what follows from the claim. */
function withStatus(state: State, vm: Vm, condition: Condition): Vm {
  const { claim } = vm.internal;
  const host = claim && state.get('hosts', claim.host)?.row;
  const address = host?.status.address;
  const endpoints =
    address && claim?.ports.length ? claim.ports.map((port) => [port.guest, hostPort(address, port.host)]) : undefined;
  const status = {
    ...condition,
    host: claim?.host,
    az: host?.spec.az,
    hypervisor: host?.status.hypervisor,
    instance: claim?.instance?.id,
    endpoints: endpoints && Object.fromEntries(endpoints),
    observedGeneration: vm.generation,
    createdAt: vm.status.createdAt,
  };
  return { ...vm, status };
}

/** Asks the host to end the current instance. Its vCPU and RAM stay claimed until the host confirms. */
function retire(vm: Vm): Vm {
  const { claim } = vm.internal;
  return claim?.instance ? withInternal(vm, { claim: { ...claim, instance: { ...claim.instance, stop: true } } }) : vm;
}

/** Takes the step towards the goal that needs no word from the host, if there is one. */
export function advance(state: State, vm: Vm): Vm {
  const { goal, claim } = vm.internal;
  const silent = claim && state.get('hosts', claim.host)?.row.status.phase !== 'Ready';
  const reason = silent ? `host ${claim.host} does not answer` : undefined;
  if (goal === 'delete' || (claim?.instance && (goal !== 'run' || claim.instance.stop))) {
    return withStatus(state, retire(vm), { phase: 'Stopping', reason });
  }
  if (claim?.instance) return silent ? withStatus(state, vm, { phase: 'Unknown', reason }) : vm;
  if (goal === 'stop') return withStatus(state, vm, { phase: 'Stopped' });
  if (goal === 'ended') return vm;
  const decision = decide(state, vm);
  if (decision.host === undefined) return withStatus(state, vm, { phase: 'Pending', reason: decision.reason });
  return withStatus(state, withInternal(vm, { claim: claimOn(state, vm, decision) }), { phase: 'Starting' });
}

/** A change to what the guest runs restarts it, and runs again one that has ended. A stopped one stays stopped. */
export function withNewSpec(vm: Vm, before: Vm['spec']): Vm {
  const launched = ({ image, flavor, command, env = {}, ports = [] }: Vm['spec']): unknown => [
    image,
    flavor,
    command,
    env,
    ports.toSorted(),
  ];
  if (isDeepStrictEqual(launched(vm.spec), launched(before))) return vm;
  return retire(vm.internal.goal === 'ended' ? withInternal(vm, { goal: 'run' }) : vm);
}

export function act(state: State, vm: Vm, action: MicroVmAction): Vm {
  const { goal } = vm.internal;
  if (goal === 'delete') throw new WeftError('conflict', `microvm ${recordId(vm)} is being deleted`);
  if (action === 'stop') return goal === 'ended' ? vm : advance(state, withInternal(vm, { goal: 'stop' }));
  return advance(state, withInternal(action === 'restart' ? retire(vm) : vm, { goal: 'run' }));
}

/** The row after its host's report, or undefined once the host has removed it. Reports on other instances are ignored. */
export function applyReport(state: State, vm: Vm, { instance: reported, state: guest }: GuestReport): Vm | undefined {
  const { goal, claim } = vm.internal;
  if (guest.phase === 'removed') return goal === 'delete' ? undefined : vm;
  if (!claim?.instance || claim.instance.id !== reported) return advance(state, vm);
  if (!hasEnded(guest)) {
    if (claim.instance.stop) return advance(state, vm);
    if (guest.phase === 'unresponsive') return withStatus(state, vm, { phase: 'Unknown', reason: guest.reason });
    return withStatus(
      state,
      vm,
      guest.phase === 'running' ? { phase: 'Running', ready: guest.ready } : { phase: 'Starting' },
    );
  }
  const freed = withInternal(vm, { claim: { ...claim, instance: undefined } });
  if (claim.instance.stop || guest.phase === 'stopped') return advance(state, freed);
  const { exitCode, reason = `the command exited with code ${exitCode}` } = guest;
  const failure: Condition = { phase: 'Failed', exitCode, reason, console: guest.console };
  return withStatus(
    state,
    withInternal(freed, { goal: 'ended' }),
    exitCode === 0 ? { phase: 'Succeeded', exitCode } : failure,
  );
}

export function assignmentOf({ internal: { uid, goal, claim } }: Vm): Assignment {
  return { uid, instance: claim?.instance, remove: goal === 'delete' };
}
