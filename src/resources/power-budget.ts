import { z } from 'zod';
import { describeArea } from './hold.js';
import { commonStatus, declareKind, type RecordOf } from './kind.js';
import { nameSchema } from './names.js';

export const powerBudgetKind = declareKind({
  name: 'PowerBudget',
  plural: 'power-budgets',
  noun: 'power-budget',
  summary: 'The most that the microVMs of an AZ or a rack may draw',
  inProject: false,
  access: { read: 'cluster-admin', write: 'cluster-admin', delete: 'cluster-admin' },
  spec: z.strictObject({
    az: nameSchema,
    rack: nameSchema.optional().describe('Only this rack of the AZ.'),
    watts: z.int().min(0).max(1e9).describe('What is left once the idle hosts and all else there are fed.'),
  }),
  status: z.object({
    ...commonStatus,
    usedWatts: z.int().optional().describe('Worked out when it is read. A watch does not have it.'),
  }),
  columns: (spec, { usedWatts }) => ({ ON: describeArea(spec), WATTS: spec.watts, USED: usedWatts }),
});

export type PowerBudget = RecordOf<typeof powerBudgetKind>;
