// proto/task.proto, with each message parsed into a typed value as it arrives.
import { z } from 'zod';
import { idSchema } from '../resources/guest.js';
import { MiB } from '../resources/quantity.js';
import { bytes, method } from './contract.js';

const requestSchema = z.object({ uid: idSchema });
const summarySchema = z.object({
  bytes: z.int().min(0),
  problem: z.string().max(1000).optional(),
  log: bytes.refine(({ length }) => length <= MiB, 'is larger than 1Mi'),
});
const partSchema = z.object({ summary: summarySchema.optional(), data: bytes.optional() });

export type OutputRequest = z.output<typeof requestSchema>;
export type OutputSummary = z.output<typeof summarySchema>;
export type OutputPart = z.output<typeof partSchema>;

export const outputMethod = method('TaskService', 'ReadOutput', requestSchema, partSchema);
