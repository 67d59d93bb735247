// MicroVMs that a controller runs for another record. They are placed, counted and ended like any other.

import { Draft } from '../raft-view/draft.js';
import { WeftError } from '../resources/errors.js';
import type { ImageSource } from '../resources/image-source.js';
import { type MicroVM, microVmKind } from '../resources/microvm.js';
import { recordId, type StoredMicroVm } from '../resources/stored.js';
import { advance, hurried, keep, withInternal } from './lifecycle.js';
import { checkQuota } from './quotas.js';
import { revise } from './revise.js';
import { checkSecrets } from './secrets.js';
import { currentSize, placeWritten, unplaceable } from './starting.js';
import { checkVolumes } from './volumes.js';

export interface Owned extends Pick<StoredMicroVm['internal'], 'owner' | 'replica'> {
  project: string;
  name: string;
  spec: Omit<MicroVM['spec'], 'onHostLoss'>;
  source: ImageSource | undefined;
}

/** Places it, or puts it in the queue for room. Throws, and changes nothing, if it could never run or is over quota. */
export function startOwned(
  draft: Draft,
  { project, name, spec, source, ...bonds }: Owned,
  reserveAfterMs: number,
): void {
  const id = recordId({ project, name });
  if (draft.get('microvms', id)) throw new WeftError('conflict', `microvm ${id} exists already`);
  const common = revise(microVmKind, { project, name, spec, labels: {} }, undefined);
  const vm: StoredMicroVm = {
    ...common,
    status: { ...common.status, phase: 'Pending' },
    internal: {
      ...common.internal,
      ...bonds,
      goal: 'run',
      size: currentSize(draft, spec.flavor),
      source,
      configRevision: spec.config && 1,
    },
  };
  checkSecrets(draft, vm);
  checkVolumes(draft, vm);
  const next = new Draft(draft);
  next.put('microvms', id, vm);
  // It counts whether or not it is placed, and placing costs far more.
  checkQuota(draft, next, project);
  placeWritten(next, [[vm]], reserveAfterMs, (vms, reasons) => {
    throw unplaceable(vms, reasons);
  });

  draft.absorb(next);
}

/** It stays listed, as Stopping, until its host has removed it. */
export function removeOwned(draft: Draft, vm: StoredMicroVm, force = false): void {
  const leaving = withInternal(hurried(vm, force), { goal: 'delete', waiting: undefined });
  keep(draft, recordId(vm), vm.internal.claim && advance(draft, leaving));
}
