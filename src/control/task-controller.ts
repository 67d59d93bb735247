import type { GroupCommit } from '../raft-view/group-commit.js';
import type { LeaderOptions } from './leader-options.js';

/** Runs the tasks until the term ends. */
export function controlTasks(_term: GroupCommit, _options: LeaderOptions): void {}
