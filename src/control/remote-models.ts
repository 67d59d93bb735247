import type { GroupCommit } from '../raft-view/group-commit.js';
import type { State } from '../raft-view/state.js';
import { peerKind } from '../resources/peer.js';
import type { Tables } from '../resources/stored.js';
import type { StoredModel } from '../resources/stored-model.js';
import type { Policy } from './commands.js';
import type { LeaderOptions } from './leader-options.js';
import { type KindRules, revise } from './revise.js';

/** For a model that is external or a peer's: checks what it names, and gives it its first status. */
export function admitRemote(
  _state: State,
  row: StoredModel,
  _old: StoredModel | undefined,
  _policy: Policy,
): StoredModel {
  return row; // PLACEHOLDER
}

/** The external models and the peers whose key is in `secret`. */
export function remoteUsersOf(_state: State, _secret: Tables['secrets']): string[] {
  return []; // PLACEHOLDER
}

// PLACEHOLDER
export const peerRules: KindRules<Tables['peers']> = {
  admit: (_state, incoming, old) => {
    const row = revise(peerKind, incoming, old);
    return { ...row, status: { phase: 'Unknown', ...row.status } };
  },
  usedBy: () => [],
};

/** Keeps the status of peers, and of the models that are external or a peer's, for one term of office. */
export function controlRemotes(_term: GroupCommit, _options: LeaderOptions): void {
  // PLACEHOLDER
}
