// Many records at once: what `apply` and `plan` take and give.

import { z } from 'zod';
import { typedGpuListSchema } from './gpu.js';

import type { Kind } from './kind.js';
import { kinds, type Plural } from './kinds.js';
import { labelsSchema, nameSchema } from './names.js';

/** The most microVMs in one placement group: it is written in one transaction. */
export const MOST_IN_GROUP = 256;

function manifestOf<K extends Kind, Status extends z.ZodType>(kind: K, status: Status) {
  return z.strictObject({
    kind: z.literal<K['name']>(kind.name),
    name: nameSchema,
    project: kind.inProject
      ? nameSchema.optional()
      : z
          .string()
          .refine(() => false, `a ${kind.name} is in no project`)
          .optional(),
    labels: labelsSchema.default({}),
    spec: kind.spec as K['spec'],
    status: status.optional(),
    revision: z.string().optional(),
    generation: z.int().optional(),
  });
}

const ignored = z.unknown();

/** `apply` ignores every status. `plan` reads those of hosts, volumes and microVMs. */
export const manifestSchemas = {
  projects: manifestOf(kinds.projects, ignored),
  users: manifestOf(kinds.users, ignored),
  flavors: manifestOf(kinds.flavors, ignored),
  hosts: manifestOf(kinds.hosts, z.strictObject({ ...kinds.hosts.status.shape, gpus: typedGpuListSchema }).partial()),
  holds: manifestOf(kinds.holds, ignored),
  'power-budgets': manifestOf(kinds['power-budgets'], ignored),
  rules: manifestOf(kinds.rules, ignored),
  registries: manifestOf(kinds.registries, ignored),
  images: manifestOf(kinds.images, ignored),
  secrets: manifestOf(kinds.secrets, ignored),
  'api-keys': manifestOf(kinds['api-keys'], ignored),
  functions: manifestOf(kinds.functions, ignored),
  tasks: manifestOf(kinds.tasks, ignored),
  peers: manifestOf(kinds.peers, ignored),
  models: manifestOf(kinds.models, ignored),
  volumes: manifestOf(kinds.volumes, z.strictObject(kinds.volumes.status.shape).partial()),
  microvms: manifestOf(kinds.microvms, z.strictObject(kinds.microvms.status.shape).partial()),
} satisfies Record<Plural, z.ZodType>;

export type Manifest = z.output<(typeof manifestSchemas)[Plural]>;

const { projects, ...others } = manifestSchemas;
export const manifestSchema = z.discriminatedUnion('kind', [projects, ...Object.values(others)]);

/** MicroVMs that name one rule form a group, at the place of its first member. Every other is alone. */
export function placementGroups<Vm extends { project?: string | undefined; spec: { rule?: string | undefined } }>(
  vms: readonly Vm[],
): Vm[][] {
  const groups = new Map<unknown, Vm[]>();
  for (const vm of vms) {
    const key = vm.spec.rule === undefined ? vm : `${vm.project}/${vm.spec.rule}`;
    groups.get(key)?.push(vm) ?? groups.set(key, [vm]);
  }
  return [...groups.values()];
}

export const planRequestSchema = z.strictObject({
  records: z.array(manifestSchema).min(1),
  together: z
    .boolean()
    .optional()
    .describe('Place all the new microVMs or none. They must share their project and rule.'),
});

export const applyRequestSchema = planRequestSchema.extend({ dryRun: z.boolean().optional() });

export const appliedSchema = z.object({
  results: z.array(
    z.object({
      kind: z.string(),
      project: z.string().optional(),
      name: z.string(),
      action: z.enum(['created', 'changed', 'unchanged']),
      diff: z
        .array(z.object({ field: z.string(), from: z.unknown().optional(), to: z.unknown().optional() }))
        .optional(),
      phase: z.string().optional(),
      host: z.string().optional(),
      reason: z.string().optional(),
    }),
  ),
});
export type Applied = z.output<typeof appliedSchema>;

const named = { project: z.string(), name: z.string() };
export const planSchema = z.object({
  placed: z.array(z.object({ ...named, host: z.string(), gpus: z.array(z.string()) })),
  unplaced: z.array(z.object({ ...named, reasons: z.array(z.string()) })),
});
export type Plan = z.output<typeof planSchema>;

export type ManifestInput = z.input<typeof manifestSchema>;
