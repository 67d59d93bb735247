import type { State } from '../raft-view/state.js';
import type { Drain } from '../resources/messages.js';
import type { StoredHost } from '../resources/stored.js';
import { chooseElsewhere } from './scheduling.js';
import { straysOn } from './strays.js';

/** What still runs on a host: what is on its way off, and what will not go by itself. */
export function drainOf(state: State, { name, status }: StoredHost): Drain {
  const drain: Drain = { draining: status.draining ?? false, moving: [], blocking: [] };
  for (const { id, row: vm } of state.find('microvms', 'host', name).sort((a, b) => a.id.localeCompare(b.id))) {
    const instance = vm.internal.claim?.instance;
    if (!instance) continue;
    if (vm.internal.replica) {
      drain.moving.push(id);
      continue;
    }
    let reason: string | undefined;
    if (instance.stop) {
      const willMove =
        instance.leaseMs &&
        (vm.internal.goal === 'delete' || (vm.internal.goal === 'run' && chooseElsewhere(state, vm).spots));
      if (!willMove && status.phase !== 'Ready') reason = 'it is stopping, but its host does not answer';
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
