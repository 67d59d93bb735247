// The time just after a restore, when hosts may still act on what the old cluster told them.

import type { Draft } from '../raft-view/draft.js';
import type { State } from '../raft-view/state.js';
import type { StoredRestore } from '../resources/stored.js';

export const RESTORE_ID = 'latest';

export function latestRestore(state: State): StoredRestore | undefined {
  return state.get('restores', RESTORE_ID)?.row;
}

/** While this holds, a lease that the old cluster granted may still run. */
export function isSettling(state: State): boolean {
  return latestRestore(state)?.stage === 'settling';
}

export function endSettling(draft: Draft): void {
  const restore = latestRestore(draft);
  if (restore?.stage === 'settling') draft.put('restores', RESTORE_ID, { ...restore, stage: 'done' });
}

/** What is to be placed may run already, on a host that is about to say so. */
export function whyUnsettled(state: State): string | undefined {
  if (!isSettling(state)) return undefined;
  const origin = latestRestore(state)?.origin;
  const unheard = state.all('hosts').some(({ row }) => row.internal.keyHash && row.internal.origin !== origin);
  return unheard ? 'not every host has reported since the restore, and one may run it already' : undefined;
}
