import { z } from 'zod';
import { chartStatusSchema, checkImageOrChart, imageOrChartFields } from './chart.js';
import { commonStatus, declareKind, type RecordOf } from './kind.js';
import { nameSchema, portSchema, urlPathSchema } from './names.js';
import { duration } from './quantity.js';
import { rateSchema } from './rate.js';
import { azsSchema, withCommandChecks } from './template.js';

const scale = z
  .strictObject({
    min: z.int().min(0).max(1000).default(0),
    max: z.int().min(1).max(1000).optional().describe('Default: min, or 1 if that is 0.'),
    concurrency: z.int().min(1).max(10_000).default(1).describe('Calls at once on one replica.'),
    idle: duration('1s', '7d').default('5m').describe('How long a replica above min may go without a call.'),
  })
  .refine(({ min, max = min }) => min <= max, { path: ['max'], error: 'must not be below min' });

const health = z.strictObject({
  path: urlPathSchema
    .optional()
    .describe('A GET must answer 2xx. Left out, it is enough that the command listens on the port.'),
  timeout: duration('100ms', '1m').default('5s').describe('For one check.'),
  startTime: duration('1s', '1d')
    .default('5m')
    .describe('How long a replica may take to get healthy, once its command runs.'),
});

const spec = withCommandChecks(
  z.strictObject({
    ...imageOrChartFields,
    service: nameSchema.optional().describe('With a chart: the Service that takes the calls, at its `port`.'),
    azs: azsSchema,
    port: portSchema,
    protocol: z.enum(['http', 'grpc']).default('http').describe('What the port speaks: HTTP/1.1, or gRPC without TLS.'),
    path: urlPathSchema.default('/').describe('Where exec and pexec deliver.'),
    health: health.prefault({}),
    scale: scale.prefault({}),
    timeout: duration('1s', '1d').default('15m').describe('How long a call may pass no byte in either direction.'),
    drainTime: duration('0s', '1d').default('15m').describe('How long a replica that is to stop may finish its calls.'),
    snapshot: z.boolean().optional().describe('Start later replicas from a snapshot of a healthy one. Not with GPUs.'),
    rateLimit: rateSchema.optional().describe('For all callers together.'),
    callerRateLimit: rateSchema.optional().describe('For each user or API key.'),
  }),
).check(checkImageOrChart('service'));

export const functionKind = declareKind({
  name: 'Function',
  plural: 'functions',
  noun: 'function',
  summary: 'A server that is started when it is called, and scales with its calls',
  inProject: true,
  access: { read: 'viewer', write: 'member', delete: 'member' },
  spec,
  status: z.object({
    ...commonStatus,
    id: z.uuid().describe('It stays the same through all versions.'),
    version: z.uuid().describe('The version that takes the calls.'),
    phase: z.enum(['Idle', 'Starting', 'Ready', 'Failing']),
    reason: z.string().optional().describe('Why a replica or a new version does not come up.'),
    ready: z.int().describe('Replicas that take calls.'),
    replicas: z.int().describe('With those that are starting.'),
    chart: chartStatusSchema.optional(),
    versions: z
      .array(
        z.object({
          id: z.uuid(),
          number: z.int().describe('The generation that made it.'),
          image: z.string(),
          state: z.enum(['RollingOut', 'Serving', 'Failed', 'Retired']),
          createdAt: z.iso.datetime(),
        }),
      )
      .describe('The latest few, newest first.'),
  }),
  columns: ({ image, flavor }, { phase, ready, replicas, versions, reason }) => ({
    PHASE: phase,
    READY: `${ready}/${replicas}`,
    VERSION: versions.find(({ state }) => state === 'Serving')?.number,
    IMAGE: image ?? versions[0]?.image,
    FLAVOR: flavor,
    REASON: reason,
  }),
});

export type FunctionRecord = RecordOf<typeof functionKind>;

export const rollbackRequestSchema = z.strictObject({
  to: z
    .int()
    .min(1)
    .optional()
    .describe("A version's number. Default: the last one that served before the current spec."),
});
