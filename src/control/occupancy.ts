// What is claimed on each host.

import { isDeepStrictEqual } from 'node:util';
import { byFullness, Fleet } from '../placement/fleet.js';
import { hostInfoOf, type Request } from '../placement/model.js';
import { wattsOf } from '../placement/power.js';
import { charge, copyOf, emptySite, holdWeights, type Site } from '../placement/room.js';
import { derived, type Follower, rowsOf } from '../raft-view/derived.js';
import type { Change } from '../raft-view/history.js';
import type { State } from '../raft-view/state.js';
import { type Launch, weightsKeyOf } from '../resources/guest.js';
import { type Claim, recordId, type StoredMicroVm, type Tables } from '../resources/stored.js';
import { claimOfVolume } from './volumes.js';

/** `own` is a row that is newer than the state's. */
export function claimsOn(state: State, host: string, own: StoredMicroVm | undefined): Claim[] {
  const claims: Claim[] = [];
  for (const { row } of state.find('microvms', 'host', host)) {
    const { claim } = row.internal.uid === own?.internal.uid ? own.internal : row.internal;
    if (claim?.host === host) claims.push(claim);
  }
  for (const { row } of state.find('remnants', 'host', host)) claims.push(row);
  for (const { row } of state.find('volumes', 'host', host)) claims.push(claimOfVolume(row));
  return claims;
}

export function activeHolds(state: State): Tables['holds'][] {
  return state.find('holds', 'phase', 'Active').map(({ row }) => row);
}

export function weightsOf(launch: Pick<Launch, 'weights' | 'projectUid'>): Request['weights'] {
  const key = weightsKeyOf(launch);
  return key && launch.weights ? { key, bytes: launch.weights.bytes } : undefined;
}

function chargeClaim(site: Site, { instance, scratchBytes, ports, watts }: Claim): void {
  const { vcpu = 0, ramBytes = 0, gpus = [], gpuType } = instance?.launch ?? {};
  charge(
    site,
    { vcpu, ramBytes, scratchBytes, ports: ports.length },
    gpus,
    wattsOf({ vcpu, gpu: gpus.length, gpuType, watts }),
  );
  if (instance) holdWeights(site, weightsOf(instance.launch));
}

function claimsOf(change: Change): (Claim | undefined)[] {
  return (
    rowsOf('microvms', change)?.map((vm) => vm?.internal.claim) ??
    rowsOf('volumes', change)?.map((volume) =>
      volume?.status.phase === 'Placed' ? claimOfVolume(volume) : undefined,
    ) ??
    rowsOf('remnants', change) ??
    []
  );
}

/** A new claim is added to its host. Nothing is ever subtracted: after any other change the host is counted anew. */
class Occupancy implements Follower {
  readonly #sites = new Map<string, Site>();
  readonly #fullestFirst: Site[] = [];
  /** The hosts to count anew. Undefined for all. */
  #stale: Set<string> | undefined;

  follow(change: Change): void {
    const stale = this.#stale;
    if (!stale) return;
    if (change.table === 'hosts') stale.add(change.id);
    if (change.table === 'holds') for (const name of this.#sites.keys()) stale.add(name);
    const [before, after] = claimsOf(change);
    // Most changes are to a status.
    if (before && isDeepStrictEqual(before, after)) return;
    if (before) {
      stale.add(before.host);
      if (after) stale.add(after.host);
    } else if (after) {
      const lent = this.#remove(after.host);
      if (!lent) return;
      const site = copyOf(lent);
      chargeClaim(site, after);
      this.#insert(site);
    }
  }

  sites(state: State, own: StoredMicroVm | undefined): Site[] {
    const stale = this.#stale ?? new Set(state.all('hosts').map(({ id }) => id));
    const ownHost = own && state.get('microvms', recordId(own))?.row.internal.claim?.host;
    this.#stale = ownHost ? stale.add(ownHost) : stale;
    const holds = stale.size > 0 ? activeHolds(state) : [];
    for (const name of stale) {
      this.#remove(name);
      const host = state.get('hosts', name)?.row;
      if (!host) continue;
      const site = emptySite(hostInfoOf(host, holds));
      for (const claim of claimsOn(state, name, own)) chargeClaim(site, claim);
      this.#insert(site);
    }
    // That one was not counted as the state has it.
    this.#stale = new Set(ownHost ? [ownHost] : []);
    return [...this.#fullestFirst];
  }

  #remove(name: string): Site | undefined {
    const site = this.#sites.get(name);
    if (site) this.#fullestFirst.splice(this.#fullestFirst.indexOf(site), 1);
    this.#sites.delete(name);
    return site;
  }

  #insert(site: Site): void {
    let low = 0;
    for (let high = this.#fullestFirst.length; low < high; ) {
      const middle = (low + high) >> 1;
      if (byFullness(this.#fullestFirst[middle] ?? site, site) < 0) low = middle + 1;
      else high = middle;
    }
    this.#fullestFirst.splice(low, 0, site);
    this.#sites.set(site.info.name, site);
  }
}

const inStepWith = derived(() => new Occupancy());

/** All hosts, charged with every claim, to read. */
export function sitesOf(state: State, own?: StoredMicroVm): readonly Site[] {
  return inStepWith(state).sites(state, own);
}

/** The fleet is the caller's own to fill. */
export function fleetOf(state: State, own?: StoredMicroVm): Fleet {
  return Fleet.borrowing(
    sitesOf(state, own),
    state.all('power-budgets').map(({ row }) => row),
  );
}
