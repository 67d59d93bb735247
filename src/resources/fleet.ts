// What the routes that reach a host take and give.

import { z } from 'zod';
import { lineSchema, nameSchema } from './names.js';
import { duration } from './quantity.js';

export const cacheIdSchema = z.string().regex(/^[0-9a-f]{12}$/, 'must be an id from "weft host cache ls"');

export const cacheItemSchema = z.object({
  id: cacheIdSchema,
  kind: z.enum(['image', 'weights']),
  name: z.string().max(1000).describe("An image's origin and digest, or the largest file of a set of weights."),
  project: z.string().optional().describe('Whose weights they are, unless that project is gone.'),
  bytes: z.int().min(0),
  usedAt: z.iso.datetime(),
  inUse: z.boolean().describe('By a microVM that is assigned to the host, or by a download.'),
});
export type CacheItem = z.output<typeof cacheItemSchema>;

export const cacheListSchema = z.object({ items: z.array(cacheItemSchema) });

export const evictRequestSchema = z
  .strictObject({
    ids: z.array(cacheIdSchema).min(1).max(1000).optional(),
    unused: z.literal(true).optional().describe('In place of ids: all that is not in use.'),
  })
  .refine(({ ids, unused }) => !ids !== !unused, 'needs either ids or unused');

export const netTestLimits = { seconds: { usual: 3, most: 30 }, mbps: { usual: 1000, most: 100_000 } };

export const netTestRequestSchema = z.strictObject({
  to: nameSchema.describe('The host that receives.'),
  seconds: z.int().min(1).max(netTestLimits.seconds.most).default(netTestLimits.seconds.usual),
  maxMbps: z
    .int()
    .min(1)
    .max(netTestLimits.mbps.most)
    .default(netTestLimits.mbps.usual)
    .describe('It sends no faster.'),
});

export const netTestResultSchema = z.object({
  minMs: z.number().describe('Of a round trip, before the load.'),
  medianMs: z.number(),
  maxMs: z.number(),
  mbps: z.number().describe('In millions of bits a second, on one TCP connection.'),
  bytes: z.int(),
  capped: z.boolean().describe('Whether maxMbps set the pace, and not the link.'),
});
export type NetTestResult = z.output<typeof netTestResultSchema>;

export const packageSumSchema = z
  .string()
  .toLowerCase()
  .regex(/^[0-9a-f]{64}$/, 'must be a SHA-256, in 64 hex digits');

/** It names a folder on the host. */
export const hostReleaseSchema = lineSchema(80).regex(/^\d[\w.+-]*$/, 'must be a release, such as 1.2.0+3f9c0a7b');

export const storedPackageSchema = z.object({ release: hostReleaseSchema });

export const upgradeTimeSchema = duration('5s', '10m');

export const upgradeRequestSchema = storedPackageSchema.strict().extend({
  timeout: upgradeTimeSchema.default('1m').describe('How long it gets to reach the leader.'),
});

export const upgradeStateSchema = z.object({
  current: hostReleaseSchema,
  previous: hostReleaseSchema.optional().describe('It is still on the host.'),
  trial: hostReleaseSchema.optional().describe('The release that is being tried.'),
  failure: z.string().max(2000).optional().describe('Why the latest trial was given up, if it was.'),
});
export type UpgradeState = z.output<typeof upgradeStateSchema>;
