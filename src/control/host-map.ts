// Who holds what on each host, for people. Placement keeps its own count.

import { holdOn } from '../placement/model.js';
import type { State } from '../raft-view/state.js';
import type { GpuSeat, HostOccupancy } from '../resources/occupancy.js';
import { parseSize } from '../resources/quantity.js';
import type { Claim, StoredHost } from '../resources/stored.js';
import { activeHolds } from './occupancy.js';

type Holder = NonNullable<GpuSeat['holder']>;

function holdingsOn(state: State, host: string): { claim: Claim | undefined; holder: Holder }[] {
  const own = state.find('microvms', 'host', host).map(({ row: { project, name, status, internal } }) => ({
    claim: internal.claim,
    holder: { project, name, owner: status.owner },
  }));
  const left = state.find('remnants', 'host', host).map(({ row: claim }) => {
    const { project, hostname: name } = claim.instance?.launch ?? {};
    return { claim, holder: { project, name, leftOver: true as const } };
  });
  return [...own, ...left];
}

export function occupancyOf(state: State, { name, spec, status }: StoredHost): HostOccupancy {
  const used = { vcpu: 0, ramBytes: 0 };
  const holders = new Map<string, Holder>();
  const projects = new Set<string>();
  let microvms = 0;
  for (const { claim, holder } of holdingsOn(state, name)) {
    if (!holder.leftOver) microvms++;
    if (holder.project) projects.add(holder.project);
    const { vcpu = 0, ramBytes = 0, gpus = [] } = claim?.instance?.launch ?? {};
    used.vcpu += vcpu;
    used.ramBytes += ramBytes;
    for (const address of gpus) holders.set(address, holder);
  }
  const silence = status.phase === 'Unknown' ? 'its host is silent' : undefined;
  const gpus = (status.gpus ?? []).map(({ address, type, card, problem: reported }): GpuSeat => {
    const disabled = spec.disabledGpus?.some((each) => each === address || each === card);
    const problem = reported ?? (disabled ? 'an admin has disabled it' : silence);
    const holder = holders.get(address);
    return { address, type, card, state: holder ? 'held' : problem ? 'out-of-service' : 'free', problem, holder };
  });
  return {
    name,
    az: spec.az,
    rack: spec.rack,
    phase: status.phase,
    cordoned: spec.cordoned,
    draining: status.draining ?? false,
    hold: holdOn({ name, spec }, activeHolds(state)),
    capacity: { vcpu: status.vcpu ?? 0, ramBytes: parseSize(status.ram ?? '0B') },
    used,
    microvms,
    projects: [...projects].sort(),
    gpus,
  };
}
