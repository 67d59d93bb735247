import type { State } from '../raft-view/state.js';
import type { Drain } from '../resources/messages.js';
import type { StoredHost } from '../resources/stored.js';
import { decide } from './scheduling.js';

/** What still runs on a host: what is on its way off, and what will not go by itself. */
export function drainOf(state: State, { name, status }: StoredHost): Drain {
  const drain: Drain = { draining: status.draining ?? false, moving: [], blocking: [] };
  for (const { id, row: vm } of state.find('microvms', 'host', name).sort((a, b) => a.id.localeCompare(b.id))) {
    const instance = vm.internal.claim?.instance;
    if (!instance) continue;
    let reason: string | undefined;
    if (instance.stop) {
      if (!instance.leaseMs && status.phase !== 'Ready') reason = 'it is stopping, but its host does not answer';
    } else if (vm.spec.onHostLoss === 'stay') {
      reason = 'its onHostLoss is "stay": stop it or delete it';
    } else {
      const decision = decide(state, vm, 'elsewhere');
      if (decision.host === undefined) reason = `it has nowhere to go: ${decision.reason}`;
    }
    if (reason) drain.blocking.push({ microvm: id, reason, stopping: instance.stop });
    else drain.moving.push(id);
  }
  return drain;
}
