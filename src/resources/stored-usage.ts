// Part of what is in etcd: see stored.ts. Times are milliseconds since 1970.

import { z } from 'zod';

export const usageCounts = [
  'requests',
  'failed',
  'aborted',
  'estimated',
  'promptTokens',
  'completionTokens',
  'images',
  'callMs',
] as const;

const count = z.number().optional();

/** A count that is left out is 0. */
const lineSchema = z.object({
  /** Absent for GPU time that no call accounts for. */
  key: z.string().optional(),
  model: z.string(),
  tags: z.array(z.string()).readonly().optional(),
  /** The name of the entry whose replicas ran the calls, until its GPU time has been shared out. */
  pool: z.string().optional(),
  requests: count,
  failed: count,
  aborted: count,
  estimated: count,
  promptTokens: count,
  completionTokens: count,
  images: count,
  callMs: count,
  gpuMs: z.array(z.tuple([z.string(), z.number()])).optional(),
});
export type UsageLine = z.output<typeof lineSchema>;

/** An amount for each type of GPU. */
export type ByGpuType = [type: string, amount: number][];

/** What one gateway counted for one project in one hour. */
export const usageSumSchema = z.object({
  project: z.string(),
  uid: z.string(),
  start: z.int(),
  lines: z.array(lineSchema),
});
export type UsageSum = z.output<typeof usageSumSchema>;

/** A sender numbers its batches, and sends the next only once the last was confirmed. */
export const usageBatchSchema = z.object({ sender: z.string(), serial: z.int(), sums: z.array(usageSumSchema) });
export type UsageBatch = z.output<typeof usageBatchSchema>;

export const spans = ['hour', 'day', 'month'] as const;
export type Span = (typeof spans)[number];

/** Replicas and their GPUs: how many in a `StoredHolding`, and those times milliseconds in a `StoredPeriod`. */
export interface Held {
  pool: string;
  replicas: number;
  gpus: ByGpuType;
}

/** `uid` is the project's, which a new project of the same name does not share. */
export interface StoredPeriod extends UsageSum {
  type: 'period';
  span: Span;
  /** Only of an hour. Calls may still be reported, so it is shared out when the hour is read, or merged into its day. */
  held?: Held[] | undefined;
}

/** What a project's models have held without a change since `since`. Earlier time is in its periods. */
export interface StoredHolding {
  type: 'holding';
  project: string;
  uid: string;
  since: number;
  held: Held[];
}

/** The last batch that was counted of each of one gateway's latest runs. */
interface StoredReceipts {
  type: 'receipts';
  senders: Pick<UsageBatch, 'sender' | 'serial'>[];
}

export type StoredUsage = StoredPeriod | StoredHolding | StoredReceipts;

export const usageIndexes = {
  type: (row: StoredUsage) => row.type,
  uid: (row: StoredUsage) => (row.type === 'receipts' ? undefined : row.uid),
};
