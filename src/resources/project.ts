import { z } from 'zod';
import { gpuTypeSchema } from './gpu.js';
import { commonStatus, declareKind, type RecordOf, roles } from './kind.js';
import { lineSchema } from './names.js';
import { size } from './quantity.js';

const member = z
  .strictObject({
    user: lineSchema(256).min(1).optional().describe("A user's name, token subject or verified email address."),
    group: lineSchema(256).min(1).optional().describe("A value of the token's groups claim."),
    role: z.enum(roles),
  })
  .refine(({ user, group }) => (user === undefined) !== (group === undefined), 'needs either a user or a group');

const count = z.int().min(0);

export const usageSchema = z.strictObject({
  microvms: count,
  vcpu: count,
  ram: size(),
  gpus: z.record(gpuTypeSchema, count),
  volumes: count,
  storage: size().describe('The sizes of its volumes, added up.'),
  weights: size()
    .optional()
    .describe('The fetched weights of its replicas. Each set counts once, on however many hosts.'),
});
export type Usage = z.output<typeof usageSchema>;

export const quotaSchema = usageSchema.partial().describe('What is left out, a type of GPU too, has no limit.');
export type Quota = z.output<typeof quotaSchema>;

export const projectKind = declareKind({
  name: 'Project',
  plural: 'projects',
  noun: 'project',
  summary: 'A tenant: its workloads, and who may use them',
  inProject: false,
  access: { read: 'viewer', write: 'admin', delete: 'cluster-admin' },
  spec: z.strictObject({ members: z.array(member).max(1000).optional(), quota: quotaSchema.optional() }),
  status: z.object({ ...commonStatus, used: usageSchema.optional().describe('In reads and lists; not in watches.') }),
  columns: ({ members = [], quota = {} }, { used }) => {
    const beside = (use: string | number = 0, limit?: string | number): string =>
      limit === undefined ? `${use}` : `${use}/${limit}`;
    const gpus = Object.keys({ ...quota.gpus, ...used?.gpus }).map(
      (type) => `${beside(used?.gpus[type], quota.gpus?.[type])} ${type}`,
    );
    return {
      MEMBERS: members.length,
      MICROVMS: beside(used?.microvms, quota.microvms),
      VCPU: beside(used?.vcpu, quota.vcpu),
      RAM: beside(used?.ram, quota.ram),
      GPUS: gpus.join(', '),
      STORAGE: used?.volumes || quota.storage ? beside(used?.storage, quota.storage) : undefined,
      WEIGHTS: used?.weights || quota.weights ? beside(used?.weights, quota.weights) : undefined,
    };
  },
});

export type Project = RecordOf<typeof projectKind>;
