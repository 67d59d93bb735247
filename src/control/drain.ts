import type { State } from '../raft-view/state.js';
import type { Drain } from '../resources/messages.js';
import { isPooled, recordId, type StoredHost, type StoredMicroVm } from '../resources/stored.js';
import { chooseElsewhere } from './scheduling.js';
import { straysOn } from './strays.js';

/** Why the host must stay, if it has the only copy of what this task's guest left. */
function whyResultsStay(state: State, { project, internal: { owner, goal } }: StoredMicroVm): string | undefined {
  if (owner?.kind !== 'Task' || goal === 'delete') return undefined;
  const { phase = 'Pending', reason } =
    state.get('tasks', recordId({ project, name: owner.name }))?.row.status.results ?? {};
  if (phase !== 'Pending') return undefined;
  const advice = reason ? `${reason}; wait, or download them and use "weft task rm ${owner.name}"` : 'wait';
  return `the results of task ${owner.name} are not stored yet: ${advice}`;
}

/** What still runs on a host: what is on its way off, and what will not go by itself. */
export function drainOf(state: State, { name, status }: StoredHost): Drain {
  const drain: Drain = { draining: status.draining ?? false, moving: [], blocking: [] };
  for (const { id, row: vm } of state.find('microvms', 'host', name).sort((a, b) => a.id.localeCompare(b.id))) {
    const instance = vm.internal.claim?.instance;
    if (!instance) {
      const reason = whyResultsStay(state, vm);
      if (reason) drain.blocking.push({ microvm: id, reason, stopping: false, results: true });
      continue;
    }
    if (isPooled(vm)) {
      drain.moving.push(id);
      continue;
    }
    let reason: string | undefined;
    if (instance.stop) {
      const willMove =
        instance.leaseMs &&
        (vm.internal.goal === 'delete' || (vm.internal.goal === 'run' && chooseElsewhere(state, vm).spots));
      if (!willMove && status.phase !== 'Ready') reason = 'it is stopping, but its host does not answer';
    } else if (vm.internal.owner?.kind === 'Task') {
      const task = vm.internal.owner.name;
      reason = `it runs task ${task}: wait for its end, or use "weft task cancel ${task}"`;
    } else if (vm.spec.onHostLoss === 'stay') {
      reason = 'its onHostLoss is "stay": stop it or delete it';
    } else {
      const decision = chooseElsewhere(state, vm);
      if (!decision.spots) reason = `it has nowhere to go: ${decision.reasons.join('; ')}`;
    }
    if (reason) drain.blocking.push({ microvm: id, reason, stopping: instance.stop });
    else drain.moving.push(id);
  }
  for (const stray of straysOn(state, name).filter(({ running }) => running)) {
    const reason = `it is a stray, which only "weft host discard ${name} ${stray.id}" stops`;
    drain.blocking.push({ microvm: `${stray.project}/${stray.name}`, reason, stopping: false, stray: stray.id });
  }
  return drain;
}
