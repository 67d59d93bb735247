import { modelKind } from '../resources/model.js';
import type { StoredModel } from '../resources/stored-model.js';
import { admitRemote } from './remote-models.js';
import { type KindRules, revise } from './revise.js';

// PLACEHOLDER
export const modelRules: KindRules<StoredModel> = {
  admit: (draft, incoming, old, policy) => {
    const row = revise(modelKind, incoming, old);
    return admitRemote(
      draft,
      { ...row, status: { ...row.status, phase: 'Ready', ready: 0, replicas: 0 } },
      old,
      policy,
    );
  },
  usedBy: () => [],
};
