// What an admin may do to a host's record.

import type { State } from '../raft-view/state.js';
import { listSome, WeftError } from '../resources/errors.js';
import { type HostAction, hostKind } from '../resources/host.js';
import type { StoredHost } from '../resources/stored.js';
import { applianceRecordId } from './appliances.js';
import type { Policy } from './commands.js';
import { buildsOf } from './images.js';
import { type Incoming, type KindRules, revise } from './revise.js';
import { straysOn } from './strays.js';

function admitHost(state: State, incoming: Incoming, old: StoredHost | undefined, policy: Policy): StoredHost {
  // A new machine under the old name would be handed the old one's microVMs.
  if (state.get('removedHosts', incoming.name))
    throw new WeftError(
      'conflict',
      `host ${incoming.name} is still being removed: try again when its leases have run out`,
    );
  const host = revise(hostKind, incoming, old);
  // A pin or a rule that held for the old place might not hold for the new.
  const newAz = old && host.spec.az !== old.spec.az;
  const moved = old && (newAz || host.spec.rack !== old.spec.rack);
  const guests = moved
    ? state
        .find('microvms', 'host', host.name)
        .flatMap(({ id, row }) => (newAz || row.spec.rule ? [`microvm ${id}`] : []))
    : [];
  if (guests.length > 0)
    throw new WeftError(
      'in_use',
      `the ${newAz ? 'AZ' : 'rack'} of host ${host.name} cannot change while it holds ${listSome(guests)}`,
    );
  return {
    ...host,
    internal: { ...host.internal, builds: buildsOf(state, host, old, policy) },
    status: {
      phase: 'Pending',
      ...host.status,
      draining: (host.spec.cordoned && old?.status.draining) || undefined,
    },
  };
}

export const hostRules: KindRules<StoredHost> = {
  admit: admitHost,
  usedBy: (state, host) => [
    ...(host.status.appliance ? [`microvm ${applianceRecordId(host.status.appliance.dc)}`] : []),
    ...state.find('microvms', 'host', host.name).map(({ id }) => `microvm ${id}`),
    ...state.find('volumes', 'host', host.name).map(({ id }) => `volume ${id}`),
    ...straysOn(state, host.name).map(({ id }) => `stray ${id}`),
  ],
  canForce: true,
  beginDelete: (draft, { name }) => {
    if ((['microvms', 'remnants', 'volumes'] as const).some((table) => draft.find(table, 'host', name).length > 0))
      draft.put('removedHosts', name, {});
    return undefined;
  },
};

/** Draining implies a cordon, and ends with it. */
export function actOnHost(host: StoredHost, action: HostAction): StoredHost {
  const revised = revise(hostKind, { ...host, spec: { ...host.spec, cordoned: action !== 'uncordon' } }, host);
  const draining = action === 'drain' || (action === 'cordon' && host.status.draining) || undefined;
  return { ...revised, status: { ...host.status, ...revised.status, draining } };
}
