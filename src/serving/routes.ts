// Which replicas a gateway may send a pool's calls to, and which of them gets the next.

import type { State } from '../raft-view/state.js';
import type { Serve } from '../resources/guest.js';
import { isRoutable, type StoredHost } from '../resources/stored.js';
import type { ReplicaProfile, StoredPool } from '../resources/stored-pool.js';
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
  /** Of a model's replica. */
  profile: ReplicaProfile | undefined;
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
  /** Instances that have failed the call. */
  avoid?: ReadonlySet<string> | undefined;
  /** The model's name. A replica that several share may be older than the files of one. */
  member?: string | undefined;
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
    return [
      {
        instance: claim.instance.id,
        version,
        protocol,
        concurrency,
        timeoutMs,
        az,
        host: at,
        profile: replica.profile,
      },
    ];
  });
  return targets.sort((a, b) => (a.instance < b.instance ? -1 : 1));
}

/** Whether `targetsOf` could give something else after this change to a host. Most are of its phase alone. */
export function reroutes(before: StoredHost | undefined, after: StoredHost | undefined): boolean {
  return (
    before?.status.address !== after?.status.address ||
    before?.status.proxyPort !== after?.status.proxyPort ||
    before?.internal.keyHash !== after?.internal.keyHash ||
    before?.spec.az !== after?.spec.az
  );
}

/** Whether it could take the call, if it had a slot. */
export function serves(
  { target, link, goneUntil }: Standing,
  { protocol, version, avoid, member }: Wish,
  now: number,
): boolean {
  if (member !== undefined && target.profile?.members?.includes(member) === false) return false;
  return (
    link.answers &&
    goneUntil <= now &&
    target.protocol === protocol &&
    (version ?? target.version) === target.version &&
    !avoid?.has(target.instance)
  );
}

export function isContended({ inLine, fullUntil }: Standing, now: number): boolean {
  return inLine > 0 || fullUntil > now;
}

export function seemsFree(route: Standing, now: number): boolean {
  return route.inFlight < route.target.concurrency && !isContended(route, now);
}

/** Above any other cost. */
const SUSPECT_COST = 1e9;
/** Above any load. */
const PRIORITY_COST = 1e5;
/** Below any difference in load. */
const TIE_COST = 1e-7;

/** A function's call stays in its DC if it can. A model's takes so long that the load matters more than the distance. */
function costOf({ target: { az, concurrency, profile }, inFlight }: Standing, dc: string): number {
  const far = az === dc ? 0 : 1;
  if (!profile) return far + inFlight / concurrency;
  return profile.priority * PRIORITY_COST + (inFlight + 1) / profile.weight + far * TIE_COST;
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
    const cost = (route.suspectUntil > now ? SUSPECT_COST : 0) + costOf(route, dc);
    if (cost < least) [best, least] = [route, cost];
  }
  return best;
}
