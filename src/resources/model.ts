import { z } from 'zod';
import { comfyUiSchema } from './comfyui.js';
import { engines } from './engine.js';
import { commonStatus, declareKind, type RecordOf } from './kind.js';
import { guestTextSchema, nameSchema, portSchema, urlPathSchema } from './names.js';
import { duration } from './quantity.js';
import { rateSchema, tokenRateSchema } from './rate.js';
import { externalSchema, peerModelSchema, remoteModelSchema } from './remote.js';
import { allDiffer, azsSchema, templateFields } from './template.js';
import { weightSourcesSchema } from './weights.js';

/** They are not written into a spec, where most would mean nothing to an external model. */
export const modelDefaults = {
  min: 0,
  concurrency: 16,
  idle: '10m',
  wait: '1m',
  timeout: '10m',
  drainTime: '15m',
  startTime: '30m',
  priority: 0,
  weight: 1,
};

const { command: _, ...guestFields } = templateFields;

export const profileSchema = z.strictObject({
  name: nameSchema.optional().describe("Default: the flavor's name."),
  engine: z.enum(engines).describe('openai stands for any server that speaks that API.'),
  ...guestFields,
  args: z.array(guestTextSchema).max(1024).optional().describe('They follow those that Weft gives the engine.'),
  priority: z.int().min(0).max(1000).optional().describe('Calls go to the lowest that has a free slot. Default: 0.'),
  weight: z
    .int()
    .min(1)
    .max(1000)
    .optional()
    .describe('Within a priority, calls go to the replica with the fewest for its weight. Default: 1.'),
  weights: weightSourcesSchema.optional().describe("In place of the model's."),
  port: portSchema.optional().describe("Default: the engine's usual one."),
  healthPath: urlPathSchema.optional().describe("A GET without a key must answer 2xx. Default: the engine's own."),
  model: remoteModelSchema.optional().describe('The name that the engine knows it by. Default: PROJECT/NAME.'),
});

export type Profile = z.output<typeof profileSchema>;

export function profileName({ name, flavor }: Profile): string {
  return name ?? flavor;
}

const scale = z
  .strictObject({
    min: z.int().min(0).max(1000).optional().describe('Default: 0.'),
    max: z.int().min(1).max(1000).optional().describe('Default: min, or 1 if that is 0.'),
    concurrency: z.int().min(1).max(10_000).optional().describe('Calls at once on one replica. Default: 16.'),
    idle: duration('1s', '7d').optional().describe('How long a replica above min may go without a call. Default: 10m.'),
  })
  .refine(({ min = 0, max = min }) => min <= max, { path: ['max'], error: 'must not be below min' });

export const aliasSchema = z
  .string()
  .regex(/^[A-Za-z0-9][\w.:-]{0,127}$/, 'must be up to 128 of A-Z, a-z, 0-9 and "_.:-"');

const hostedFields = {
  profiles: z.array(profileSchema).min(1).max(8).optional().describe('A replica gets the first that has room.'),
  weights: weightSourcesSchema.optional().describe('The engine loads the first.'),
  scale: scale.optional(),
  azs: azsSchema,
  comfyui: comfyUiSchema.optional(),
  wait: duration('0s', '1h').optional().describe('How long a call is held for a replica. Default: 1m.'),
  startTime: duration('1s', '1d').optional().describe('How long the engine may take to get healthy. Default: 30m.'),
  drainTime: duration('0s', '1d').optional().describe('How long a replica may finish its calls. Default: 15m.'),
};

const spec = z
  .strictObject({
    aliases: z.array(aliasSchema).max(32).refine(allDiffer, 'lists an alias twice').optional(),
    ...hostedFields,
    external: externalSchema.optional(),
    peer: peerModelSchema.optional(),
    fallbacks: z
      .array(nameSchema)
      .max(8)
      .refine(allDiffer, 'lists a model twice')
      .optional()
      .describe('Models of the same project, tried in order. Their own fallbacks are not.'),
    timeout: duration('1s', '1d').optional().describe('How long a call may pass no byte. Default: 10m.'),
    streamUsage: z
      .boolean()
      .optional()
      .describe('False for a server that refuses stream_options. Its streams are then estimated.'),
    rateLimit: rateSchema.optional().describe('Calls, for all callers together.'),
    callerRateLimit: rateSchema.optional().describe('Calls, for each user or API key.'),
    tokenRateLimit: tokenRateSchema.optional().describe('Tokens, for all callers together.'),
    callerTokenRateLimit: tokenRateSchema.optional().describe('Tokens, for each user or API key.'),
  })
  .check(({ value, issues }) => {
    const refuse = (message: string, ...path: (string | number)[]): unknown =>
      issues.push({ code: 'custom', message, path, input: value });
    if ([value.profiles, value.external, value.peer].filter(Boolean).length !== 1)
      refuse('needs one of profiles, external and peer');
    else if (!value.profiles)
      for (const field of Object.keys(value))
        if (field in hostedFields) refuse('is only for a model with profiles', field);
    const names = (value.profiles ?? []).map(profileName);
    for (const [index, profile] of (value.profiles ?? []).entries()) {
      if (names.indexOf(profileName(profile)) < index)
        refuse(
          `another profile is called ${profileName(profile)}: give this one a name of its own`,
          'profiles',
          index,
          'name',
        );
      if (value.comfyui && profile.engine !== 'comfyui')
        refuse('must be comfyui, since the model has spec.comfyui', 'profiles', index, 'engine');
    }
    if (!value.comfyui && value.profiles?.some(({ engine }) => engine === 'comfyui'))
      refuse('is required with the engine comfyui', 'comfyui');
  });

export const modelKind = declareKind({
  name: 'Model',
  plural: 'models',
  noun: 'model',
  summary: "A model behind the OpenAI-compatible routes: one that runs here, a provider's or a peer's",
  inProject: true,
  access: { read: 'viewer', write: 'member', delete: 'member' },
  spec,
  status: z.object({
    ...commonStatus,
    phase: z
      .enum(['Idle', 'Starting', 'Ready', 'Failing', 'Unavailable'])
      .describe("Unavailable is for an external model or a peer's that is withdrawn."),
    reason: z.string().optional().describe('Why it is in that phase.'),
    rollout: z
      .enum(['RollingOut', 'Failed'])
      .optional()
      .describe('Set while replicas run as before the latest change.'),
    ready: z.int().describe('Replicas that take calls.'),
    replicas: z.int().describe('With those that are starting.'),
    weights: z
      .array(
        z.object({
          url: z.string().optional(),
          huggingFace: z.string().optional(),
          commit: z.string().optional().describe('What the revision of the repository was pinned to.'),
          files: z.int(),
          bytes: z.int(),
        }),
      )
      .optional()
      .describe('What each source in the spec stands for, but for volumes.'),
  }),
  columns: ({ aliases, profiles, external, peer }, { phase, ready, replicas, reason }) => ({
    PHASE: phase,
    READY: profiles && `${ready}/${replicas}`,
    ENGINE: profiles
      ? [...new Set(profiles.map(({ engine }) => engine))].join(', ')
      : external
        ? 'external'
        : `peer ${peer?.name}`,
    ALIASES: aliases?.join(', '),
    REASON: reason,
  }),
});

export type Model = RecordOf<typeof modelKind>;
