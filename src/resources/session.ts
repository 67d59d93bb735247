// A program or a connection that a caller opens in a running guest. It has this shape at every hop on the way.

import { z } from 'zod';
import { guestPathSchema, guestTextSchema, jsonBytes, lineSchema, portSchema, variableSchema } from './names.js';

export const terminalSizeSchema = z.strictObject({
  rows: z.int().min(0).max(65535),
  columns: z.int().min(0).max(65535),
});
type TerminalSize = z.output<typeof terminalSizeSchema>;

export const userSchema = lineSchema(128).regex(/^[^:]+(:[^:]+)?$/, 'must be USER or USER:GROUP, by name or by number');
export const workdirSchema = z.union([z.literal('/'), guestPathSchema], {
  error: 'must be an absolute path such as /app',
});

const commandSchema = z
  .array(guestTextSchema)
  .min(1)
  .max(1024)
  .refine(([program]) => program !== '', 'must begin with a program');

export const execSchema = z
  .strictObject({
    command: commandSchema,
    env: z.record(variableSchema, guestTextSchema).optional().describe("Added to the microVM's."),
    user: userSchema.optional(),
    workdir: workdirSchema.optional(),
    terminal: terminalSizeSchema
      .optional()
      .describe('Run it on a terminal of this size. All its output is then stdout.'),
    builtin: z.boolean().optional().describe("Take the program from Weft's own busybox, and not from the image."),
  })
  .refine((exec) => jsonBytes(exec) <= 64 * 1024, 'is larger than 64Ki')
  .meta({ id: 'Exec' });
export type Exec = z.output<typeof execSchema>;

/** It has one of the two. */
export const sessionRequestSchema = z.object({ exec: execSchema.optional(), port: portSchema.optional() });
export type SessionRequest = z.output<typeof sessionRequestSchema>;

/** Each has one field. */
export interface SessionInput {
  data?: Uint8Array | undefined;
  eof?: boolean | undefined;
  resize?: TerminalSize | undefined;
}

/** Each has one field. `eof` is a connection's half-close. `exitCode` comes last, and is 0 for a connection. */
export interface SessionOutput {
  stdout?: Uint8Array | undefined;
  stderr?: Uint8Array | undefined;
  eof?: boolean | undefined;
  exitCode?: number | undefined;
}

/** Resolves once the guest has opened it. The outputs end after `exitCode`, or throw. `signal` hangs up. */
export type OpenSession = (
  request: SessionRequest,
  inputs: AsyncIterable<SessionInput>,
  signal: AbortSignal,
) => Promise<AsyncIterable<SessionOutput>>;
