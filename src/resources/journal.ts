// What the routes for events, the audit log and activity take and give.

import { z } from 'zod';
import { revisionSchema } from './kind.js';
import { kinds } from './kinds.js';
import { lineSchema, nameSchema } from './names.js';
import { momentSchema } from './usage-report.js';

export const MOST_LISTED = 1000;
export const USUALLY_LISTED = 100;

export const requestIdSchema = z.guid('must be a UUID');

const knownAsSchema = z
  .string()
  .optional()
  .describe('For a user whose name is a hash: their verified email address, or cluster-token/NAME.');

const eventKinds = ['Cluster', ...Object.values(kinds).map(({ name }) => name)];

const eventSchema = z
  .object({
    id: z.string().describe('The same in every DC. Give it as Last-Event-ID to resume a watch.'),
    time: z.iso.datetime().describe("On the leader's clock."),
    type: z.enum(['Created', 'Changed', 'Deleted', 'Status']),
    kind: z.string().describe("A record's kind, or Cluster for a change of leader."),
    project: z.string().optional(),
    name: z.string(),
    owner: z.string().optional().describe('The function, task or model that runs this microVM, as KIND/NAME.'),
    phase: z.string().optional().describe('Afterwards, for a kind that has one.'),
    message: z.string().optional().describe('Where it runs, why it is in that phase, or which fields changed.'),
    user: z.string().optional().describe('Whose request did it. Absent for what the cluster did by itself.'),
    knownAs: knownAsSchema,
    requestId: z.string().optional(),
  })
  .meta({ id: 'Event' });
export type ClusterEvent = z.output<typeof eventSchema>;

export const eventPageSchema = z.object({ items: z.array(eventSchema), revision: revisionSchema });
export type EventPage = z.output<typeof eventPageSchema>;

export const eventFiltersSchema = z.strictObject({
  kind: z.enum(eventKinds).optional().describe('Only events of this kind.'),
  name: nameSchema.optional().describe('Only of records of this name. With `kind`, also of the microVMs that it runs.'),
});
export type EventFilters = z.output<typeof eventFiltersSchema>;

/** Bodies are left out: they may hold secrets. */
export const auditLineSchema = z
  .object({
    time: z.iso.datetime(),
    dc: z.string().describe('The gateway that was called.'),
    requestId: z.string().optional(),
    user: z.string(),
    knownAs: knownAsSchema,
    issuer: z.string().describe('Who vouched for the caller.'),
    subject: z.string(),
    from: z.string().optional().describe("The caller's address."),
    operation: z.string(),
    method: z.string(),
    path: z.string(),
    projects: z.array(z.string()).optional().describe('Those that it concerned.'),
    read: z.literal(true).optional().describe("A plain read, which is noted only for the cluster's own token."),
    status: z.int(),
    revision: z.string().optional(),
  })
  .meta({ id: 'AuditLine' });
export type AuditLine = z.output<typeof auditLineSchema>;

const missingSchema = z.array(z.string()).describe('The DCs that did not answer, and whose part is left out.');

export const auditPageSchema = z.object({ items: z.array(auditLineSchema), missing: missingSchema });
export type AuditPage = z.output<typeof auditPageSchema>;

export const auditFiltersSchema = z.strictObject({
  since: momentSchema.optional().describe('A duration before now, a date in UTC, or a time.'),
  until: momentSchema.optional().describe('In the same forms.'),
  user: lineSchema(256).min(1).optional().describe("A user's name, subject or `knownAs`, or api-key/PROJECT/NAME."),
  requestId: requestIdSchema.optional(),
});
export type AuditFilters = z.output<typeof auditFiltersSchema>;

export const activitySchema = z
  .object({
    stepSeconds: z.int(),
    points: z.array(
      z.object({
        time: z.iso.datetime().describe('When the step began.'),
        replicas: z.int().describe('The most that took calls.'),
        queued: z.int().describe('The most calls that waited for a slot, or were stored and had not ended.'),
        calls: z.int(),
        failed: z.int().describe('Those that were admitted, and got a status of 500 or more, or a refusal.'),
        medianMs: z.number().optional().describe('Until the answer began, to within a tenth.'),
        p95Ms: z.number().optional(),
        promptTokens: z.number(),
        completionTokens: z.number(),
      }),
    ),
    missing: missingSchema,
  })
  .meta({ id: 'Activity' });
export type Activity = z.output<typeof activitySchema>;
