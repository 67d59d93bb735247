// What the usage routes take and give.

import { z } from 'zod';
import { lineSchema, nameSchema } from './names.js';
import { parseDuration } from './quantity.js';
import { spans } from './stored-usage.js';

export const usageGroups = ['project', 'key', 'model', 'tags', ...spans] as const;
export type UsageGroup = (typeof usageGroups)[number];

const dateSchema = z.union([z.iso.date(), z.iso.datetime({ offset: true })]);
const LONGEST_AGO_MS = parseDuration('3650d');

/** In milliseconds since 1970, or NaN. A duration counts back from `now`. */
export function parseMoment(text: string, now: number): number {
  if (dateSchema.safeParse(text).success) return Date.parse(text);
  const ago = text.length > 40 ? Number.NaN : parseDuration(text);
  return ago <= LONGEST_AGO_MS ? now - ago : Number.NaN;
}

export const momentSchema = z
  .string()
  .refine(
    (text) => !Number.isNaN(parseMoment(text, 0)),
    'must be a duration such as 24h, a date such as 2026-01-31, or a time such as 2026-01-31T08:00:00Z',
  );

export function parseGroups(text: string): UsageGroup[] {
  return [...new Set(text.split(','))].flatMap((name) => usageGroups.filter((group) => group === name));
}

export const groupsSchema = z
  .string()
  .refine(
    (text) => text === '' || parseGroups(text).length === text.split(',').length,
    `must be some of ${usageGroups.join(', ')}, each once, with commas between them`,
  )
  .refine(
    (text) => spans.filter((span) => parseGroups(text).includes(span)).length <= 1,
    'takes only one of hour, day and month',
  );

export const usageQuerySchema = z.strictObject({
  since: momentSchema
    .optional()
    .describe('A duration before now, a date in UTC, or a time. Default: 24h before until.'),
  until: momentSchema.optional().describe('In the same forms. Default: now.'),
  by: groupsSchema
    .optional()
    .describe(`Some of ${usageGroups.join(', ')}, with commas between them. Default: project,key,model.`),
  key: lineSchema(256).min(1).optional().describe("Only this API key's calls, or this user's."),
  model: nameSchema.optional().describe('Only this model, by its name and not an alias.'),
  tag: lineSchema(256).min(1).optional().describe('Only calls that had this tag.'),
});
export type UsageFilters = z.output<typeof usageQuerySchema>;

export function defaultSince({ until = '0s' }: UsageFilters, now: number): string {
  return new Date(Math.max(0, parseMoment(until, now) - parseDuration('24h'))).toISOString();
}

const totalsSchema = z.object({
  requests: z.int().describe('With those that failed or were aborted, and without those that a rate limit refused.'),
  failed: z.int(),
  aborted: z.int(),
  estimated: z.int().describe('Requests whose tokens the engine did not report.'),
  promptTokens: z.number(),
  completionTokens: z.number(),
  images: z.int(),
  callSeconds: z.number().describe('How long models were at work on the requests, added up.'),
  gpuSeconds: z.record(z.string(), z.number()).describe('Its share of what the replicas held, by type of GPU.'),
});
export type UsageTotals = z.output<typeof totalsSchema>;

const rowSchema = z.object({
  period: z.string().optional().describe('In UTC: 2026-01-31T08:00Z, 2026-01-31 or 2026-01.'),
  project: z.string().optional(),
  deleted: z.literal(true).optional().describe('The project is gone, though a new one may have its name.'),
  key: z.string().optional().describe('api-key/PROJECT/NAME, or a user. GPU time that no call accounts for has none.'),
  model: z.string().optional(),
  tags: z.array(z.string()).optional(),
  ...totalsSchema.shape,
});
export type UsageRow = z.output<typeof rowSchema>;

export const usageReportSchema = z
  .object({
    since: z.iso.datetime().describe('What was asked for, widened to the hours, days or months that are stored.'),
    until: z.iso.datetime(),
    items: z.array(rowSchema),
    total: totalsSchema,
  })
  .meta({ id: 'UsageReport' });
export type UsageReport = z.output<typeof usageReportSchema>;
