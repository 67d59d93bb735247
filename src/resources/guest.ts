import { z } from 'zod';
import { pciAddressSchema } from './gpu.js';
import { imageSourceSchema, registryAccessSchema } from './image-source.js';
import { nameSchema, portSchema } from './names.js';

/** A random id. Hosts use these as folder names. */
export const idSchema = z.string().regex(/^[0-9a-f]{20}$/);

export const restartPolicies = ['never', 'on-failure', 'always'] as const;

/** All that a host needs to boot one instance. It is fixed when the instance is placed. */
export const launchSchema = z.object({
  project: nameSchema,
  hostname: nameSchema,
  /** As the spec has it. Without a `source`, it names a built-in image. */
  image: z.string(),
  source: imageSourceSchema.optional(),

  driver: imageSourceSchema.optional(),
  /** In place of the image's. */
  entrypoint: z.object({ args: z.array(z.string()) }).optional(),
  command: z.array(z.string()),
  env: z.record(z.string(), z.string()),
  user: z.string().optional(),
  workdir: z.string().optional(),
  restart: z.enum(restartPolicies).optional(),
  /** Only where each goes. The host asks for the values at each boot, and never stores them. */
  secrets: z
    .array(z.object({ name: z.string(), key: z.string(), env: z.string().optional(), file: z.string().optional() }))
    .default([]),
  volumes: z
    .array(
      z.object({
        uid: idSchema,
        bytes: z.int(),
        path: z.string(),
        readOnly: z.boolean(),
        /** Whether a guest has had it. Then its file must be there. */
        used: z.boolean(),
      }),
    )
    .default([]),
  shmBytes: z.int().optional(),
  vcpu: z.int(),
  ramBytes: z.int(),
  scratchBytes: z.int(),
  ports: z.array(z.object({ guest: portSchema, host: portSchema })),
  gpus: z.array(pciAddressSchema).default([]),
  gpuType: z.string().optional(),
});

export type Launch = z.output<typeof launchSchema>;

const instanceSchema = z.object({
  id: idSchema,
  stop: z.boolean(),
  launch: launchSchema,
  /** If set, the instance may run only for this long after each heartbeat that the leader has granted. */
  leaseMs: z.int().optional(),
});

export type Instance = z.output<typeof instanceSchema>;

const guestConfigSchema = z.object({ revision: z.int(), values: z.record(z.string(), z.string()) });

/** The files of /run/weft/config. */
export type GuestConfig = z.output<typeof guestConfigSchema>;

/** What a host is to do about one microVM. Without an instance it only keeps the disk, or removes it. */
export const assignmentSchema = z.object({
  uid: idSchema,
  instance: instanceSchema.optional(),
  remove: z.boolean(),
  /** Whether `uid` names a volume, which is only ever mentioned to have it removed. */
  volume: z.boolean().optional(),
  /** These two change under a running instance. */
  config: guestConfigSchema.optional(),
  stopGraceMs: z.int().optional(),
});

export type Assignment = z.output<typeof assignmentSchema>;

/** Everything that one host should have, at one revision. */
export const desiredStateSchema = z.object({ revision: z.int(), assignments: z.array(assignmentSchema) });

export type DesiredState = z.output<typeof desiredStateSchema>;

const heldClaimSchema = assignmentSchema.extend({
  /** What last booted from the disk, if the assignment has no instance. */
  lastInstance: instanceSchema.optional(),
});

export type HeldClaim = z.output<typeof heldClaimSchema>;

/** What a host has, and the revision of the desired state that it is from: 0 if it has none. */
export const heldStateSchema = z.object({ revision: z.int(), assignments: z.array(heldClaimSchema) });

export type HeldState = z.output<typeof heldStateSchema>;

const livePhases = ['booting', 'running', 'unresponsive'] as const;
/** Each of these is reported only once the process is gone. */
const endedPhases = ['exited', 'failed', 'stopped', 'removed'] as const;

export const guestStateSchema = z.object({
  phase: z.enum([...livePhases, ...endedPhases]),
  ready: z.boolean().optional(),
  exitCode: z.int().optional(),
  restarts: z.int().optional(),
  configRevision: z.int().optional(),
  reason: z.string().max(2000).optional(),
  console: z.array(z.string().max(500)).max(20).optional(),
});

export type GuestState = z.output<typeof guestStateSchema>;

export function hasEnded({ phase }: GuestState): boolean {
  return endedPhases.some((ended) => ended === phase);
}

export const guestReportSchema = z.object({ uid: idSchema, instance: idSchema.optional(), state: guestStateSchema });

export type GuestReport = z.output<typeof guestReportSchema>;

/** What a host needs for one boot, and must not keep. */
export const suppliesSchema = z.object({
  /** In the order of the launch's `secrets`. */
  secrets: z.array(z.string()),
  image: registryAccessSchema,
  driver: registryAccessSchema,
});

export type Supplies = z.output<typeof suppliesSchema>;
