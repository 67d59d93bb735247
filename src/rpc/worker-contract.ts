// proto/worker.proto, with each message parsed into a typed value as it arrives.
import { z } from 'zod';
import { idSchema } from '../resources/guest.js';
import { MiB } from '../resources/quantity.js';
import { bytes, method } from './contract.js';

export const WORKER_HEARTBEAT_MS = 1000;
export const WORKER_SILENCE_MS = 4000;

const MOST_REPLICAS = 10_000;
const MOST_HEADER_CHARACTERS = 64 * 1024;

const offersSchema = z.object({
  offers: z.array(z.object({ instance: idSchema, version: z.uuid(), free: z.int().max(10_000) })).max(MOST_REPLICAS),
  invitationsSeen: z.int(),
  declined: z.array(idSchema).max(MOST_REPLICAS),
});
const invitationSchema = z.object({ token: idSchema, instance: idSchema, version: z.uuid().optional() });
const newsSchema = z.object({
  invitation: invitationSchema.optional(),
  backlog: z.boolean(),
  silenceMs: z.int(),
  better: z.array(z.string()),
  over: idSchema.optional(),
});

/** An empty `bytes` field is decoded as an empty array. */
const data = z.preprocess((value) => (Array.isArray(value) ? undefined : value), bytes.optional());
const requestSchema = z.object({
  method: z.string(),
  path: z.string().optional(),
  headers: z.array(z.string()),
  bodyBytes: z.int(),
});
const runInputSchema = z.object({ request: requestSchema.optional(), data: data.optional() });

const isHeaderText = (text: string, index: number): boolean =>
  (index % 2 === 0 ? /^[a-z0-9!#$%&'*+.^_`|~-]+$/ : /^[\t -~\x80-\xff]*$/).test(text);

export const answerHeadSchema = z.object({
  status: z.int().min(200).max(999),
  headers: z
    .array(z.string())
    .refine((list) => list.length % 2 === 0 && list.every(isHeaderText), 'must be HTTP headers')
    .refine((list) => JSON.stringify(list).length <= MOST_HEADER_CHARACTERS, 'are too long'),
});
const runOutputSchema = z
  .object({
    token: idSchema,
    head: answerHeadSchema,
    data: data.refine((piece) => (piece?.length ?? 0) <= MiB, 'is too long'),
    end: z.boolean(),
    failure: z.object({ message: z.string().max(2000), timedOut: z.boolean() }),
  })
  .partial();

export type WorkerOffers = z.output<typeof offersSchema>;
export type WorkerNews = z.output<typeof newsSchema>;
export type Invitation = z.output<typeof invitationSchema>;
export type RunInput = z.output<typeof runInputSchema>;
export type RunOutput = z.output<typeof runOutputSchema>;
export type AnswerHead = z.output<typeof answerHeadSchema>;

export const workerService = {
  pull: method('WorkerService', 'Pull', offersSchema, newsSchema),
  run: method('WorkerService', 'Run', runOutputSchema, runInputSchema),
};
