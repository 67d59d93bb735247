import { z } from 'zod';
import { commonStatus, declareKind, type RecordOf } from './kind.js';

export const apiKeyKind = declareKind({
  name: 'ApiKey',
  plural: 'api-keys',
  noun: 'api-key',
  summary: 'A bearer token for programs, good for one project',
  inProject: true,
  access: { read: 'admin', write: 'admin', delete: 'admin' },
  spec: z.strictObject({}),
  status: z.object({ ...commonStatus }),
  columns: () => ({}),
});

export type ApiKey = RecordOf<typeof apiKeyKind>;
