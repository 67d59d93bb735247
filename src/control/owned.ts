// MicroVMs that a controller runs for another record. They are placed, counted and ended like any other.

import { Draft } from '../raft-view/draft.js';
import type { State } from '../raft-view/state.js';
import { WeftError } from '../resources/errors.js';
import type { ImageSource } from '../resources/image-source.js';
import { type MicroVM, microVmKind } from '../resources/microvm.js';
import { recordId, type StoredMicroVm } from '../resources/stored.js';
import { currentSize } from './flavors.js';
import { beginRemoval, keep } from './lifecycle.js';
import { checkQuota } from './quotas.js';
import { revise } from './revise.js';
import { checkSecrets } from './secrets.js';
import { placeWritten, unplaceable } from './starting.js';
import { checkVolumes } from './volumes.js';

export interface Owned extends Pick<StoredMicroVm['internal'], 'owner' | 'replica' | 'pod'> {
  project: string;
  name: string;
  spec: Omit<MicroVM['spec'], 'onHostLoss'>;
  source: ImageSource | undefined;
  /** In place of its flavor's. */
  size?: StoredMicroVm['internal']['size'];
}

/** The row that it begins with. */
export function rowOf(
  state: State,
  { project, name, spec, size = currentSize(state, spec.flavor), ...bonds }: Owned,
): StoredMicroVm {
  const common = revise(microVmKind, { project, name, spec, labels: {} }, undefined);
  return {
    ...common,
    status: { ...common.status, phase: 'Pending' },
    internal: { ...common.internal, ...bonds, goal: 'run', size, configRevision: spec.config && 1 },
  };
}

/** Places all of them, or puts them in the queue for room. Throws, and changes nothing, if they could never run or are over quota. */
export function startOwned(draft: Draft, members: readonly Owned[], reserveAfterMs: number): void {
  const vms = members.map((member) => rowOf(draft, member));
  const next = new Draft(draft);
  for (const vm of vms) {
    const id = recordId(vm);
    if (draft.get('microvms', id)) throw new WeftError('conflict', `microvm ${id} exists already`);
    checkSecrets(draft, vm);
    checkVolumes(draft, vm);
    next.put('microvms', id, vm);
  }
  // They count whether or not they are placed, and placing costs far more.
  checkQuota(draft, next, vms[0]?.project ?? '');
  placeWritten(next, [vms], reserveAfterMs, (refused, reasons) => {
    throw unplaceable(refused, reasons);
  });
  draft.absorb(next);
}

/** It, and any other pods of its release. */
export function withCompanions(state: State, vm: StoredMicroVm): StoredMicroVm[] {
  const { pod } = vm.internal;
  return pod ? state.find('microvms', 'release', pod.release).map(({ row }) => row) : [vm];
}

/** It stays listed, as Stopping, until its host has removed it. */
export function removeOwned(draft: Draft, vm: StoredMicroVm, force = false): void {
  // Those that wait with it would otherwise take the room without it.
  if (vm.internal.pod && !vm.internal.claim)
    for (const other of withCompanions(draft, vm)) if (!other.internal.claim) draft.delete('microvms', recordId(other));
  keep(draft, recordId(vm), beginRemoval(draft, vm, force));
}
