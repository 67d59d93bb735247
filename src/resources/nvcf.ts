// The wire contract of NVIDIA Cloud Functions.

import { z } from 'zod';

export const DEFAULT_POLL_SECONDS = 60;
export const MOST_POLL_SECONDS = 3600;

export const execRequestSchema = z.object({
  requestBody: z
    .unknown()
    .refine((body) => body !== undefined, 'is required')
    .describe('The function gets it as JSON.'),
  requestHeader: z.object({ pollDurationSeconds: z.int().min(0).max(MOST_POLL_SECONDS).optional() }).optional(),
});

export const execAnswerSchema = z.object({
  reqId: z.uuid(),
  status: z.enum(['in-progress', 'fulfilled']),
  response: z.unknown().optional().describe("The function's answer: its JSON, or else its text."),
});
