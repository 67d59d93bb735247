// Turns the cluster's state into placement's input, and its decision into a claim.
import { type Amounts, type Candidate, type Decision, place } from '../placement/place.js';
import { assignPorts } from '../placement/ports.js';
import type { State } from '../raft-view/state.js';
import { parseSize } from '../resources/quantity.js';
import type { Claim, StoredMicroVm } from '../resources/stored.js';
import { randomId } from '../runtime/secrets.js';

function otherClaims(state: State, host: string, vm: StoredMicroVm): Claim[] {
  const current = state
    .find('microvms', 'host', host)
    .flatMap(({ row }) => (row.internal.uid === vm.internal.uid ? [] : (row.internal.claim ?? [])));
  return [...current, ...state.find('remnants', 'host', host).map(({ row }) => row)];
}

function candidates(state: State, vm: StoredMicroVm): Candidate[] {
  return state.all('hosts').flatMap(({ row: { name, spec, status } }) => {
    const { vcpu, ram, scratch, publishedPorts } = status;
    if (vcpu === undefined || !ram || !scratch || !publishedPorts) return [];
    const used: Amounts = { vcpu: 0, ramBytes: 0, scratchBytes: 0, ports: 0 };
    for (const { instance, scratchBytes, ports } of otherClaims(state, name, vm)) {
      used.vcpu += instance?.launch.vcpu ?? 0;
      used.ramBytes += instance?.launch.ramBytes ?? 0;
      used.scratchBytes += scratchBytes;
      used.ports += ports.length;
    }
    const ports = publishedPorts.to - publishedPorts.from + 1;
    const capacity = { vcpu, ramBytes: parseSize(ram), scratchBytes: parseSize(scratch), ports };
    return { name, ready: status.phase === 'Ready', cordoned: spec.cordoned, capacity, used };
  });
}

export interface Spot {
  host: string;
  demand: Amounts;
}

/**
 * Where `vm` would go now. What it holds itself counts as free. Its home is the host of its disk; one that has none yet
 * may go anywhere.
 */
export function decide(
  state: State,
  vm: StoredMicroVm,
  where: 'home' | 'elsewhere' | 'anywhere',
): Exclude<Decision, { host: string }> | Spot {
  const flavor = state.get('flavors', vm.spec.flavor)?.row.spec;
  if (!flavor) return { never: true, reason: `there is no flavor ${vm.spec.flavor}` };
  if (flavor.gpu) return { never: true, reason: `no host offers a GPU of type ${flavor.gpuType}` };
  const claim = where === 'home' ? vm.internal.claim : undefined;
  const demand = {
    vcpu: flavor.vcpu,
    ramBytes: parseSize(flavor.ram),
    // A scratch disk never shrinks.
    scratchBytes: Math.max(parseSize(flavor.scratch), claim?.scratchBytes ?? 0),
    ports: vm.spec.ports?.length ?? 0,
  };
  const decision = place(
    { demand, home: claim?.host, leaving: where === 'elsewhere' ? vm.internal.claim?.host : undefined },
    candidates(state, vm),
  );
  return decision.host === undefined ? decision : { ...decision, demand };
}

/** A claim with a new instance, on the host that `decide` chose. */
export function claimOn(state: State, vm: StoredMicroVm, { host, demand }: Spot): Claim {
  const held = vm.internal.claim?.host === host ? vm.internal.claim : undefined;
  const { image, command = [], env = {}, ports: wanted = [] } = vm.spec;
  const taken = new Set(otherClaims(state, host, vm).flatMap((claim) => claim.ports.map((port) => port.host)));
  const range = state.get('hosts', host)?.row.status.publishedPorts ?? { from: 1, to: 0 };
  const ports = assignPorts(wanted, held?.ports ?? [], taken, range, Number.parseInt(vm.internal.uid.slice(0, 8), 16));
  const { vcpu, ramBytes, scratchBytes } = demand;
  const launch = { hostname: vm.name, image, command, env, vcpu, ramBytes, scratchBytes, ports };
  return {
    uid: held?.uid ?? randomId(),
    host,
    scratchBytes,
    ports,
    instance: { id: randomId(), stop: false, launch, leaseMs: vm.internal.leaseMs },
  };
}
