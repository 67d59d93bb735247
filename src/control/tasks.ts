import type { Draft } from '../raft-view/draft.js';
import { WeftError } from '../resources/errors.js';
import type { Tables } from '../resources/stored.js';
import type { KindRules } from './revise.js';

export const taskRules: KindRules<Tables['tasks']> = {
  admit: () => {
    throw new WeftError('unavailable', 'not built yet');
  },
  usedBy: () => [],
};

export function cancelTask(_draft: Draft, row: Tables['tasks']): Tables['tasks'] {
  return row;
}
