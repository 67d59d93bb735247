import { z } from 'zod';
import { pciAddressSchema } from './gpu.js';
import { nameSchema, portSchema } from './names.js';

/** A random id. Hosts use these as folder names. */
export const idSchema = z.string().regex(/^[0-9a-f]{20}$/);

/** All that a host needs to boot one instance. It is fixed when the instance is placed. */
export const launchSchema = z.object({
  hostname: nameSchema,
  image: z.string(),
  command: z.array(z.string()),
  env: z.record(z.string(), z.string()),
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

/** What a host is to do about one microVM. Without an instance it only keeps the disk, or removes it. */
export const assignmentSchema = z.object({
  uid: idSchema,
  instance: instanceSchema.optional(),
  remove: z.boolean(),
});

export type Assignment = z.output<typeof assignmentSchema>;

/** Everything that one host should have, at one revision. */
export const desiredStateSchema = z.object({ revision: z.int(), assignments: z.array(assignmentSchema) });

export type DesiredState = z.output<typeof desiredStateSchema>;

const livePhases = ['booting', 'running', 'unresponsive'] as const;
/** Each of these is reported only once the process is gone. */
const endedPhases = ['exited', 'failed', 'stopped', 'removed'] as const;

export const guestStateSchema = z.object({
  phase: z.enum([...livePhases, ...endedPhases]),
  ready: z.boolean().optional(),
  exitCode: z.int().optional(),
  reason: z.string().max(2000).optional(),
  console: z.array(z.string().max(500)).max(20).optional(),
});

export type GuestState = z.output<typeof guestStateSchema>;

export function hasEnded({ phase }: GuestState): boolean {
  return endedPhases.some((ended) => ended === phase);
}

export const guestReportSchema = z.object({ uid: idSchema, instance: idSchema.optional(), state: guestStateSchema });

export type GuestReport = z.output<typeof guestReportSchema>;
