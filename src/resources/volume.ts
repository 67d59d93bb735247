import { z } from 'zod';
import { commonStatus, declareKind, type RecordOf } from './kind.js';
import { size } from './quantity.js';

export const volumeKind = declareKind({
  name: 'Volume',
  plural: 'volumes',
  noun: 'volume',
  summary: 'A disk on one host that outlives its microVMs',
  inProject: true,
  access: { read: 'viewer', write: 'member', delete: 'member' },
  spec: z.strictObject({ size: size('16Mi') }),
  status: z.object({
    ...commonStatus,
    phase: z
      .enum(['Unplaced', 'Placed', 'Lost'])
      .describe('It is placed with its first microVM, and lost if its host is removed.'),
    host: z.string().optional(),
  }),
  columns: ({ size }, { phase, host }) => ({ PHASE: phase, SIZE: size, HOST: host }),
});

export type Volume = RecordOf<typeof volumeKind>;
