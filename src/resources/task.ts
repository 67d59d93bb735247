import { z } from 'zod';
import { commonStatus, declareKind, type RecordOf } from './kind.js';
import { azsSchema, templateFields, volumeUsesSchema, withCommandChecks } from './template.js';

export const taskKind = declareKind({
  name: 'Task',
  plural: 'tasks',
  noun: 'task',
  summary: 'A command that runs to completion',
  inProject: true,
  access: { read: 'viewer', write: 'member', delete: 'member' },
  spec: withCommandChecks(z.strictObject({ ...templateFields, azs: azsSchema, volumes: volumeUsesSchema })),
  status: z.object({ ...commonStatus }),
  columns: ({ image, flavor }) => ({ IMAGE: image, FLAVOR: flavor }),
});

export type Task = RecordOf<typeof taskKind>;
