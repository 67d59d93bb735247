// Which replicas a gateway may send a pool's calls to, and which of them gets the next.

import type { State } from '../raft-view/state.js';
import type { Serve } from '../resources/guest.js';
import { isRoutable } from '../resources/stored.js';
import type { StoredPool } from '../resources/stored-pool.js';
import type { HostAddress } from './host-link.js';

export interface Target {
  instance: string;
  version: string;
  protocol: Serve['protocol'];
  concurrency: number;
  /** How long a call may pass no byte. */
  timeoutMs: number;
  az: string;
  host: HostAddress;
}

/** What this gateway has learnt of a replica. Times are on the clock of `performance.now`. */
export interface Standing {
  target: Target;
  link: { answers: boolean };
  inFlight: number;
  /** This gateway's places in the host's line. */
  inLine: number;
  /** Others have taken its slots. */
  fullUntil: number;
  /** Its host does not offer it, whatever the view says. */
  goneUntil: number;
  /** It failed a call, and so is the last choice. */
  suspectUntil: number;
}

export interface Wish {
  protocol: Serve['protocol'];
  version?: string | undefined;
}

/** In the same order on every gateway. */
export function targetsOf(state: State, pool: string, { current }: StoredPool): Target[] {
  const targets = state.find('microvms', 'pool', pool).flatMap(({ row }): Target[] => {
    const { claim, replica } = row.internal;
    const host = claim && state.get('hosts', claim.host)?.row;
    const protocol = claim?.instance?.launch.serve?.protocol;
    if (!isRoutable(row) || !replica || !claim?.instance || !host || !protocol) return [];
    const { address, proxyPort: port } = host.status;
    const { keyHash } = host.internal;
    const { az } = host.spec;
    if (!address || !port || !keyHash || current.azs?.includes(az) === false) return [];
    const { version, concurrency, timeoutMs } = replica.serving;
    const at = { name: claim.host, address, port, keyHash };
    return [{ instance: claim.instance.id, version, protocol, concurrency, timeoutMs, az, host: at }];
  });
  return targets.sort((a, b) => (a.instance < b.instance ? -1 : 1));
}

/** Whether it could take the call, if it had a slot. */
export function serves({ target, link, goneUntil }: Standing, { protocol, version }: Wish, now: number): boolean {
  return (
    link.answers && goneUntil <= now && target.protocol === protocol && (version ?? target.version) === target.version
  );
}

export function isContended({ inLine, fullUntil }: Standing, now: number): boolean {
  return inLine > 0 || fullUntil > now;
}

export function seemsFree(route: Standing, now: number): boolean {
  return route.inFlight < route.target.concurrency && !isContended(route, now);
}

/** Among equals the first wins, so that replicas that are not needed get no calls, and idle out. */
export function choose<Route extends Standing>(
  routes: Iterable<Route>,
  wish: Wish,
  dc: string,
  now: number,
): Route | undefined {
  let best: Route | undefined;
  let least = Number.POSITIVE_INFINITY;
  for (const route of routes) {
    if (!serves(route, wish, now) || !seemsFree(route, now)) continue;
    const { az, concurrency } = route.target;
    const cost = (route.suspectUntil > now ? 2 : 0) + (az === dc ? 0 : 1) + route.inFlight / concurrency;
    if (cost < least) [best, least] = [route, cost];
  }
  return best;
}
