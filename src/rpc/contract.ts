// proto/node.proto, with each message parsed into a typed value as it arrives.

import type { MethodDefinition } from '@grpc/grpc-js';
import { loadSync } from '@grpc/proto-loader';
import { z } from 'zod';
import {
  desiredStateSchema,
  guestReportSchema,
  heldStateSchema,
  idSchema,
  MOST_REPORTED_SETS,
  replicaLoadSchema,
  suppliesSchema,
  weightsKeySchema,
} from '../resources/guest.js';
import { inventorySchema } from '../resources/host.js';
import { sessionRequestSchema, terminalSizeSchema } from '../resources/session.js';
import { validate } from '../resources/validation.js';
import { packageFile } from '../runtime/files.js';

const nodeMessageSchema = z.object({
  sentAtMs: z.int(),
  inventory: inventorySchema.optional(),
  report: z
    .object({
      guests: z.array(guestReportSchema),
      weights: z.array(weightsKeySchema).max(MOST_REPORTED_SETS).optional(),
    })
    .optional(),
  held: heldStateSchema.optional(),
  loads: z.array(replicaLoadSchema).optional(),
});
const leaderMessageSchema = z.object({
  desired: desiredStateSchema.optional(),
  appliances: z.array(z.string()).optional(),
  grant: z.object({ sentAtMs: z.int(), instances: z.array(idSchema) }).optional(),
});
const logsRequestSchema = z.object({ uid: idSchema, follow: z.boolean(), tail: z.int().optional() });
export const bytes = z.custom<Uint8Array>((value) => value instanceof Uint8Array);
const chunkSchema = z.object({ data: bytes });
const suppliesRequestSchema = z.object({ instance: idSchema, weights: z.boolean().optional() });
const archiveRequestSchema = z.object({ instance: idSchema, blob: idSchema });
const attachInputSchema = z
  .object({
    open: sessionRequestSchema.extend({ uid: idSchema, instance: idSchema }),
    data: bytes,
    eof: z.boolean(),
    resize: terminalSizeSchema,
  })
  .partial();
const attachOutputSchema = z.object({ stdout: bytes, stderr: bytes, eof: z.boolean(), exitCode: z.int() }).partial();

export type NodeMessage = z.output<typeof nodeMessageSchema>;
export type LeaderMessage = z.output<typeof leaderMessageSchema>;
export type LogsRequest = z.output<typeof logsRequestSchema>;
export type Chunk = z.output<typeof chunkSchema>;
export type SuppliesRequest = z.output<typeof suppliesRequestSchema>;
export type ArchiveRequest = z.output<typeof archiveRequestSchema>;
export type AttachInput = z.output<typeof attachInputSchema>;
export type AttachOutput = z.output<typeof attachOutputSchema>;

export const LEADER_TRAILER = 'weft-leader';

const definitions = loadSync(
  ['node', 'appliance', 'worker', 'task', 'fleet'].map((name) => packageFile(`proto/${name}.proto`)),
  {
    longs: Number,
    defaults: true,
  },
);

export function method<Request extends object, Response extends object>(
  service: string,
  name: string,
  request: z.ZodType<Request>,
  response: z.ZodType<Response>,
): MethodDefinition<Request, Response> {
  const definition = definitions[`weft.node.v1.${service}`];
  const raw = definition && !('format' in definition) ? definition[name] : undefined;
  if (!raw) throw new Error(`proto/ has no ${service}.${name}`);
  return {
    ...raw,
    requestDeserialize: (bytes) => validate(request, raw.requestDeserialize(bytes)),
    responseDeserialize: (bytes) => validate(response, raw.responseDeserialize(bytes)),
  };
}

export const sessionMethod = method('NodeService', 'Session', nodeMessageSchema, leaderMessageSchema);
export const logsMethod = method('HostService', 'Logs', logsRequestSchema, chunkSchema);
export const attachMethod = method('HostService', 'Attach', attachInputSchema, attachOutputSchema);
export const suppliesMethod = method('NodeService', 'Supplies', suppliesRequestSchema, suppliesSchema);
export const archiveMethod = method('NodeService', 'ReadArchive', archiveRequestSchema, chunkSchema);
