// What one pod's guest is to run. It is stored sealed, and a host gets it for each boot and never keeps it. Every later
// release must read it: add optional fields, and change none.

import { z } from 'zod';

/** Each has a link to each other, and each of its images is a disk. QEMU's `microvm` has room for 24 devices. */
export const podLimits = { pods: 12, images: 6, containers: 16 };

/** From a range that is set aside for benchmarks. It leads nowhere but to the pods of the same release. */
export function podAddress(index: number): string {
  return `198.19.255.${index + 1}`;
}

/** In the order of `enum` in images/init/init.h. */
export const probeNames = ['startup', 'readiness', 'liveness', 'postStart', 'preStop'] as const;

const probeSchema = z.object({
  delayMs: z.int(),
  periodMs: z.int(),
  timeoutMs: z.int(),
  /** Of successes for readiness, and otherwise of failures. */
  threshold: z.int(),
  /** Or else it connects to `port`, and sends `request` if there is one. */
  command: z.array(z.string()).optional(),
  port: z.int().optional(),
  request: z.string().optional(),
});
export type Probe = z.output<typeof probeSchema>;

/** An index into the launch's `secrets`, for a value that is a project's and not the chart's. */
const secret = z.int().optional();

const containerSchema = z.object({
  name: z.string(),
  /** An index into the launch's `pod.images`. */
  image: z.int(),
  role: z.enum(['init', 'sidecar', 'main']),
  restart: z.enum(['never', 'on-failure', 'always']),
  command: z.array(z.string()).optional(),
  args: z.array(z.string()).optional(),
  env: z.array(z.object({ name: z.string(), value: z.string().optional(), secret, expands: z.boolean().optional() })),
  workdir: z.string().optional(),
  user: z.int().optional(),
  group: z.int().optional(),
  notRoot: z.boolean().optional(),
  noNewPrivileges: z.boolean().optional(),
  readOnlyRoot: z.boolean().optional(),
  droppedCapabilities: z.array(z.int()),
  mounts: z.array(z.object({ volume: z.int(), subPath: z.string(), path: z.string(), readOnly: z.boolean() })),
  probes: z.partialRecord(z.enum(probeNames), probeSchema),
});
export type Container = z.output<typeof containerSchema>;

const volumeSchema = z.object({
  /** In bytes, or 0 for half the RAM. Without it, the volume is on the scratch disk. */
  memory: z.int().optional(),
  files: z.array(z.object({ path: z.string(), mode: z.int(), base64: z.string().optional(), secret })).optional(),
});
export type PodVolume = z.output<typeof volumeSchema>;

export const podSpecSchema = z.object({
  hostname: z.string(),
  /** Lines for /etc/hosts. */
  hosts: z.array(z.string()),
  forwards: z.array(z.object({ port: z.int(), target: z.int() })),
  fsGroup: z.int().optional(),
  groups: z.array(z.int()),
  graceMs: z.int(),
  deadlineMs: z.int().optional(),
  /** How many failures of its containers it outlasts. Default: any number. */
  retries: z.int().optional(),
  volumes: z.array(volumeSchema),
  containers: z.array(containerSchema),
});
export type PodSpec = z.output<typeof podSpecSchema>;
