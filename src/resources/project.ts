import { z } from 'zod';
import { commonStatus, declareKind, type RecordOf, roles } from './kind.js';
import { lineSchema } from './names.js';

const member = z
  .strictObject({
    user: lineSchema(256).min(1).optional().describe("A user's name, token subject or verified email address."),
    group: lineSchema(256).min(1).optional().describe("A value of the token's groups claim."),
    role: z.enum(roles),
  })
  .refine(({ user, group }) => (user === undefined) !== (group === undefined), 'needs either a user or a group');

export const projectKind = declareKind({
  name: 'Project',
  plural: 'projects',
  noun: 'project',
  summary: 'A tenant: its workloads, and who may use them',
  inProject: false,
  access: { read: 'viewer', write: 'admin', delete: 'cluster-admin' },
  spec: z.strictObject({ members: z.array(member).max(1000).optional() }),
  status: z.object(commonStatus),
  columns: (spec) => ({ MEMBERS: spec.members?.length ?? 0 }),
});

export type Project = RecordOf<typeof projectKind>;
