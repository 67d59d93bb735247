// Keeps the pods of a release together. Pools and tasks know only its lead: it fails with any other pod, and they go with it.

import type { Draft } from '../raft-view/draft.js';
import { recordId, type StoredMicroVm } from '../resources/stored.js';
import { isCompanion, type PodRole } from '../resources/stored-release.js';
import { halt, withInternal } from './lifecycle.js';
import { removeOwned } from './owned.js';
import { abandon, isOnSilentHost } from './replicas.js';

type Vm = StoredMicroVm;

/** So that one pass fits in one transaction. Its commit brings on the next. */
const MOST_CHANGES = 128;

function failureOf({ internal: { pod, goal }, status }: Vm): PodRole['failure'] {
  const { phase, exitCode, console = [] } = status;
  if (goal === 'run' || (phase === 'Succeeded' && pod?.finite)) return undefined;
  return { reason: `pod ${pod?.name}: ${status.reason ?? 'it was stopped'}`, exitCode, console };
}

function tend(draft: Draft, members: readonly Vm[]): void {
  const companions = members.filter(isCompanion);
  const lead = members.find((vm) => !isCompanion(vm));
  const role = lead?.internal.pod;
  if (lead && role && lead.internal.goal === 'run') {
    const lost = members.length < role.count ? { reason: 'one of its pods is gone', console: [] } : undefined;
    const failure = companions.map(failureOf).find(Boolean) ?? lost;
    if (failure) draft.put('microvms', recordId(lead), halt(draft, withInternal(lead, { pod: { ...role, failure } })));
    return;
  }
  // It may still be finishing calls, which need the others.
  if (lead?.internal.claim?.instance) return;
  for (const vm of companions) {
    if (!lead && isOnSilentHost(draft, vm)) abandon(draft, vm);
    else if (vm.internal.goal !== 'delete') removeOwned(draft, vm);
  }
}

export function tendReleases(draft: Draft): void {
  const ids = new Set(draft.find('microvms', 'pod', 'yes').map(({ row }) => row.internal.pod?.release ?? ''));
  for (const id of ids)
    if (draft.writes.size < MOST_CHANGES)
      tend(
        draft,
        draft.find('microvms', 'release', id).map(({ row }) => row),
      );
}
