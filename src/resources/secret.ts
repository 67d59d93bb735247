import { z } from 'zod';
import { commonStatus, declareKind, type RecordOf } from './kind.js';
import { valuesSchema } from './names.js';

export const secretKind = declareKind({
  name: 'Secret',
  plural: 'secrets',
  noun: 'secret',
  summary: 'Values that microVMs can be given, and that nobody can read back',
  inProject: true,
  access: { read: 'viewer', write: 'member', delete: 'member' },
  spec: z.strictObject({
    data: valuesSchema
      .optional()
      .describe('Never in an answer. It replaces all keys; left out, they stay as they are.'),
  }),
  status: z.object({ ...commonStatus, keys: z.array(z.string()) }),
  columns: (_, { keys }) => ({ KEYS: keys.join(', ') }),
});

export type Secret = RecordOf<typeof secretKind>;
