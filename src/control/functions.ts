import type { Draft } from '../raft-view/draft.js';
import { WeftError } from '../resources/errors.js';
import type { Tables } from '../resources/stored.js';
import type { Policy } from './commands.js';
import type { KindRules } from './revise.js';

export const functionRules: KindRules<Tables['functions']> = {
  admit: () => {
    throw new WeftError('unavailable', 'not built yet');
  },
  usedBy: () => [],
};

export function rollBack(
  _draft: Draft,
  row: Tables['functions'],
  _to: number | undefined,
  _policy: Policy,
): Tables['functions'] {
  return row;
}
