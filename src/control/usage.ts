import type { GroupCommit } from '../raft-view/group-commit.js';
import type { LeaderOptions } from './leader-options.js';

export function controlUsage(_term: GroupCommit, _options: LeaderOptions): void {
  // PLACEHOLDER
}
