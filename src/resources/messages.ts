// Bodies of the API that are not records.

import { z } from 'zod';
import { keyRoles } from './api-key.js';
import { idSchema } from './guest.js';
import { roles } from './kind.js';
import { quotaSchema, usageSchema } from './project.js';
import { duration } from './quantity.js';

export const problemSchema = z
  .object({
    title: z.string(),
    status: z.int(),
    code: z.string().describe('Stable: programs can test it.'),
    detail: z.string(),
    errors: z.array(z.object({ field: z.string(), message: z.string() })).optional(),
  })
  .meta({ id: 'Problem' });

export const wellKnownSchema = z.object({
  issuer: z.string(),
  clientId: z.string(),
  audience: z.string(),
  scopes: z.array(z.string()),
  nodePort: z.int(),
  zone: z.string(),
});
export type WellKnown = z.output<typeof wellKnownSchema>;

export const callerSchema = z.object({
  user: z.string(),
  subject: z.string(),
  email: z.string().optional(),
  groups: z.array(z.string()),
  admin: z.boolean(),
  projects: z.record(z.string(), z.enum(roles)),
  apiKey: z
    .object({ project: z.string(), name: z.string(), role: z.enum(keyRoles) })
    .optional()
    .describe('Present if the token is an API key.'),
});
export type Caller = z.output<typeof callerSchema>;

export const clusterSchema = z.object({
  leader: z.string().nullable().describe('The DC whose agent takes writes. Null while there is none.'),
  members: z.array(
    z.object({
      name: z.string(),
      address: z.string(),
      healthy: z.boolean().describe('It answers, and is in touch with a quorum.'),
      lag: z.int().optional().describe('How many revisions its view is behind. Absent if it does not answer.'),
    }),
  ),
  answeredBy: z.string().describe('The DC whose knowledge this is.'),
  srv: z
    .array(z.object({ priority: z.int(), weight: z.int(), port: z.int(), target: z.string() }))
    .optional()
    .describe("What that DC's DNS now answers for _weft._tcp in the zone."),
  blobCopies: z.int().optional().describe('How many DCs hold every imported image.'),
});
export type Cluster = z.output<typeof clusterSchema>;

export const joinTokenRequestSchema = z.strictObject({ ttl: duration('1s', '30d').default('1h') });

export const joinTokenSchema = z.object({ token: z.string(), expiresAt: z.iso.datetime() });
export type JoinToken = z.output<typeof joinTokenSchema>;

export const joinRequestSchema = z.strictObject({
  publicKey: z.string().max(1000).describe("The host's P-256 public key, in PEM."),
});

export const joinAnswerSchema = z.object({ certificate: z.string().describe("The host's certificate, in PEM.") });
export type JoinAnswer = z.output<typeof joinAnswerSchema>;

export const drainSchema = z.object({
  draining: z.boolean(),
  moving: z.array(z.string()).describe('MicroVMs, as PROJECT/NAME, that are on their way off the host.'),
  blocking: z.array(
    z.object({
      microvm: z.string(),
      reason: z.string(),
      stopping: z.boolean(),
      stray: z.string().optional().describe('Its id, if it is a stray and so has no record.'),
      results: z
        .boolean()
        .optional()
        .describe("Set if it has ended, and the host has the only copy of its task's results."),
    }),
  ),
});
export type Drain = z.output<typeof drainSchema>;

const straySchema = z.object({
  id: idSchema,
  project: z.string().optional().describe('Absent, as is the name, if the host has nothing but a disk.'),
  name: z.string().optional(),
  running: z.boolean(),
  vcpu: z.int(),
  ram: z.string(),
  scratch: z.string(),
  gpus: z.array(z.string()),
  ports: z.array(z.int()).describe('On the host.'),
  volumes: z.array(idSchema).describe("Each is the file volumes/ID.img in the node's folder."),
});
export type StrayGuest = z.output<typeof straySchema>;

export const straysSchema = z.object({ items: z.array(straySchema) });

export const discardRequestSchema = z.strictObject({ id: idSchema });

export const capacitySchema = z.object({
  quota: quotaSchema,
  used: usageSchema,
  flavors: z.array(
    z.object({
      name: z.string(),
      fits: z.int().describe('How many more would be placed now: the lesser of the other two.'),
      onHosts: z.int(),
      inQuota: z.int().optional(),
    }),
  ),
});
export type Capacity = z.output<typeof capacitySchema>;
