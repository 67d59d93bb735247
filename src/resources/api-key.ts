import { z } from 'zod';
import { commonStatus, declareKind, type RecordOf } from './kind.js';
import { nameSchema, timeSchema } from './names.js';

/** What every key begins with, and no JWT can. */
export const API_KEY_PREFIX = 'weft_';

/** There is no admin among them, so that a key can never make another, or add a member. */
export const keyRoles = ['invoker', 'viewer', 'member'] as const;
export type KeyRole = (typeof keyRoles)[number];

const spec = z
  .strictObject({
    role: z
      .enum(keyRoles)
      .default('invoker')
      .describe("An invoker may only call the project's functions and models. The others are as for a user."),
    functions: z
      .array(nameSchema)
      .min(1)
      .max(100)
      .optional()
      .describe('With this or models, an invoker may call only what they list.'),
    models: z.array(nameSchema).min(1).max(100).optional().describe('By name, not by alias.'),
    expiresAt: timeSchema.optional().describe('Default: never.'),
  })
  .refine(({ role, functions }) => role === 'invoker' || !functions, {
    path: ['functions'],
    error: 'is only for the role invoker: a viewer can call no function, and a member can change them all',
  })
  .refine(({ role, models }) => role === 'invoker' || !models, {
    path: ['models'],
    error: 'is only for the role invoker: a viewer can call no model, and a member can change them',
  });

export function hasExpired({ expiresAt }: { expiresAt?: string | undefined }): boolean {
  return expiresAt !== undefined && Date.parse(expiresAt) <= Date.now();
}

export const apiKeyKind = declareKind({
  name: 'ApiKey',
  plural: 'api-keys',
  noun: 'api-key',
  summary: 'A bearer token for programs, good for one project',
  inProject: true,
  access: { read: 'admin', write: 'admin', delete: 'admin' },
  spec,
  status: z.object({
    ...commonStatus,
    createdBy: z.string().describe("A user's name. The key does not depend on that user's grants."),
    key: z.string().optional().describe('Only in the answer to the PUT that creates it.'),
  }),
  columns: ({ role, functions, models, expiresAt }, { createdBy }) => ({
    ROLE: role,
    FUNCTIONS: functions?.join(', '),
    MODELS: models?.join(', '),
    EXPIRES: hasExpired({ expiresAt }) ? 'expired' : (expiresAt ?? 'never'),
    CREATOR: createdBy,
  }),
});

export type ApiKey = RecordOf<typeof apiKeyKind>;
