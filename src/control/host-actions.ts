import { type HostAction, hostKind } from '../resources/host.js';
import type { StoredHost } from '../resources/stored.js';
import { revise } from './revise.js';

/** Draining implies a cordon, and ends with it. */
export function actOnHost(host: StoredHost, action: HostAction): StoredHost {
  const revised = revise(hostKind, { ...host, spec: { ...host.spec, cordoned: action !== 'uncordon' } }, host);
  const draining = action === 'drain' || (action === 'cordon' && host.status.draining) || undefined;
  return { ...revised, status: { ...host.status, ...revised.status, draining } };
}
