import { WeftError } from '../resources/errors.js';
import type { Tables } from '../resources/stored.js';
import type { KindRules } from './revise.js';

export const apiKeyRules: KindRules<Tables['api-keys']> = {
  admit: () => {
    throw new WeftError('unavailable', 'not built yet');
  },
  usedBy: () => [],
};
