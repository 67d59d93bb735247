import { z } from 'zod';
import { chartStatusSchema, checkImageOrChart, describeChart, imageOrChartFields } from './chart.js';
import { taskFolders } from './guest.js';
import { commonStatus, declareKind, type RecordOf } from './kind.js';
import { duration, size } from './quantity.js';
import { azsSchema, volumeUsesSchema, withCommandChecks } from './template.js';

export const DEFAULT_MAX_QUEUE_TIME = '3d';
export const MOST_RETRIES = 100;
export const PROGRESS_FILE = `${taskFolders.progress}/progress`;

export const timeLimitSchema = duration('1s', '365d');
export const resultsSizeSchema = size('1Ki');

const finalPhases = ['Completed', 'Cancelled', 'Errored', 'RunTimeExceeded', 'QueueTimeExceeded'] as const;

export type FinalPhase = (typeof finalPhases)[number];

const results = z.object({
  phase: z
    .enum(['Pending', 'Stored', 'Partial', 'Lost'])
    .describe('Pending: still on the host. Partial: stored, but files are missing.'),
  bytes: z.int().optional().describe('The size of the tar.'),
  reason: z.string().optional().describe('Why they are not Stored.'),
});

export const taskKind = declareKind({
  name: 'Task',
  plural: 'tasks',
  noun: 'task',
  summary: 'A command that runs to completion',
  inProject: true,
  access: { read: 'viewer', write: 'member', delete: 'member' },
  spec: withCommandChecks(
    z.strictObject({
      ...imageOrChartFields,
      azs: azsSchema,
      volumes: volumeUsesSchema,
      retries: z.int().min(0).max(MOST_RETRIES).optional().describe('How often to try again. Default: 0.'),
      maxRunTime: timeLimitSchema.optional().describe('How long an attempt may run. Default: no limit.'),
      maxQueueTime: timeLimitSchema
        .optional()
        .describe(`How long an attempt may take to start its command. Default: ${DEFAULT_MAX_QUEUE_TIME}.`),
      maxResultsSize: resultsSizeSchema
        .optional()
        .describe("How much of its results folder is kept, as a tar. Default and most: the cluster's limit."),
    }),
  ).check(checkImageOrChart()),
  status: z.object({
    ...commonStatus,
    id: z.uuid().describe('Its NVCT_TASK_ID.'),
    phase: z.enum(['Queued', 'Launched', 'Running', ...finalPhases]),
    reason: z.string().optional().describe('What it waits for, or why it did not complete.'),
    attempt: z.int().describe('How many attempts have been launched. The fields below are of the latest.'),
    microvm: z.string().optional(),
    host: z.string().optional(),
    progress: z.int().optional().describe('In percent, if it reports any.'),
    exitCode: z.int().optional(),
    console: z.array(z.string()).optional().describe('The last console lines of an attempt that failed.'),
    launchedAt: z.iso.datetime().optional().describe('When it was given a host.'),
    startedAt: z.iso.datetime().optional().describe('When its command was first seen to run.'),
    finishedAt: z.iso.datetime().optional(),
    chart: chartStatusSchema.optional(),
    results: results.optional().describe('Present once the attempt is over.'),
  }),
  columns: ({ image, flavor }, status) => ({
    PHASE: status.phase,
    PROGRESS: status.progress === undefined ? undefined : `${status.progress}%`,
    IMAGE: status.chart ? describeChart(status.chart) : image,
    FLAVOR: flavor,
    HOST: status.host,
    ATTEMPT: status.attempt > 1 ? status.attempt : undefined,
    RESULTS: status.results?.phase,
    REASON: status.reason ?? status.results?.reason,
  }),
});

export type Task = RecordOf<typeof taskKind>;

/** It will never be launched again. Its guest may still be stopping, and its results be on their way. */
export function isFinished({ status }: Pick<Task, 'status'>): boolean {
  return finalPhases.some((phase) => phase === status.phase);
}
