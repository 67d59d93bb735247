// The appliances' own records. They only show what hosts report: a host runs its appliance from its bundle.
import type { Draft } from '../raft-view/draft.js';
import { WeftError } from '../resources/errors.js';
import type { Inventory } from '../resources/host.js';
import { SYSTEM_PROJECT } from '../resources/image.js';
import { kinds } from '../resources/kinds.js';
import { parseSize } from '../resources/quantity.js';
import { recordId, type StoredHost, type StoredMicroVm } from '../resources/stored.js';
import { revise } from './revise.js';

type Appliance = NonNullable<Inventory['appliance']>;

export function applianceRecordId(dc: string): string {
  return `${SYSTEM_PROJECT}/appliance-${dc}`;
}

export function refuseIfAppliance(vm: StoredMicroVm | undefined): void {
  if (!vm?.internal.appliance) return;
  throw new WeftError(
    'conflict',
    `microvm ${recordId(vm)} is the appliance of DC ${vm.status.az}, which host ${vm.status.host} runs from its bundle: use "weft cluster apply" or "upgrade", or "weft appliance" on that host`,
  );
}

function recordOf(host: StoredHost, appliance: Appliance, old: StoredMicroVm | undefined): StoredMicroVm {
  const { dc, release, vcpu, ram, disk, running, ready, instance, restarts } = appliance;
  const spec = { image: `weft-appliance:${release.replace(/[^\w.-]/g, '-')}`, flavor: 'appliance', restart: 'always' };
  const common = revise(kinds.microvms, { name: `appliance-${dc}`, project: SYSTEM_PROJECT, labels: {}, spec }, old);
  const silent = host.status.phase !== 'Ready';
  const phase = silent ? 'Unknown' : running ? 'Running' : 'Starting';
  const reason = silent ? `host ${host.name} does not answer` : undefined;
  const size = { vcpu, ramBytes: parseSize(ram), scratchBytes: parseSize(disk), gpu: 0 };
  return {
    ...common,
    status: {
      ...common.status,
      phase,
      reason,
      host: host.name,
      az: dc,
      hypervisor: host.status.hypervisor,
      ready,
      instance,
      restarts,
    },
    // With no claim and this goal, no controller acts on it.
    internal: { ...common.internal, goal: 'ended', size, appliance: true },
  };
}

/** Makes the records match the hosts. Of two hosts that name one DC, the one that answers counts. */
export function listAppliances(draft: Draft): void {
  const listed = new Set<string>();
  const hosts = draft.find('hosts', 'appliance', 'yes').map(({ row }) => row);
  const rank = ({ name, status }: StoredHost): string => `${status.phase === 'Ready' ? 0 : 1}${name}`;
  for (const host of hosts.sort((a, b) => rank(a).localeCompare(rank(b)))) {
    const { appliance } = host.status;
    const id = applianceRecordId(appliance?.dc ?? '');
    const old = draft.get('microvms', id)?.row;
    if (!appliance || listed.has(id) || (old && !old.internal.appliance)) continue;
    if (!draft.get('projects', SYSTEM_PROJECT))
      draft.put(
        'projects',
        SYSTEM_PROJECT,
        revise(kinds.projects, { name: SYSTEM_PROJECT, labels: {}, spec: {} }, undefined),
      );
    draft.put('microvms', id, recordOf(host, appliance, old));
    listed.add(id);
  }
  for (const { id, row } of draft.find('microvms', 'project', SYSTEM_PROJECT))
    if (row.internal.appliance && !listed.has(id)) draft.delete('microvms', id);
}
