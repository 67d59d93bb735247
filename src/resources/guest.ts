import { z } from 'zod';
import { pciAddressSchema } from './gpu.js';
import { type ImageSource, imageSourceSchema, registryAccessSchema } from './image-source.js';
import { nameSchema, portSchema } from './names.js';
import { weightSupplySchema } from './weights.js';

/** A random id. Hosts use these as folder names. */
export const idSchema = z.string().regex(/^[0-9a-f]{20}$/);

export const restartPolicies = ['never', 'on-failure', 'always'] as const;

/** In a task's guest: the folder that is kept, and the one that holds its progress file. */
export const taskFolders = { results: '/var/task/results', progress: '/var/task' };

const serveSchema = z.object({
  pool: z.uuid(),
  port: portSchema,
  protocol: z.enum(['http', 'grpc']),
  /** Without one, it is healthy while it listens. */
  healthPath: z.string().optional(),
  /** Whether 3xx counts as healthy too, as for a chart's probe. */
  healthMayRedirect: z.boolean().optional(),
  healthTimeoutMs: z.int(),
  /** Set if it may start from a snapshot, or leave one. It changes with the image, the spec and the secrets. */
  snapshot: idSchema.optional(),
  /** The variable in which its command gets the instance's engine key. */
  keyVariable: z.string().optional(),
});

/** What makes an instance a replica. */
export type Serve = z.output<typeof serveSchema>;

const servingSchema = z.object({
  version: z.uuid(),
  concurrency: z.int(),
  /** For calls that name no path. */
  path: z.string(),
  /** How long a call may pass no byte. */
  timeoutMs: z.int(),
  /** How long its calls may hold up a stop. */
  drainMs: z.int(),
});

/** What can change under a running replica. */
export type Serving = z.output<typeof servingSchema>;

export const replicaLoadSchema = z.object({
  instance: idSchema,
  /** All its calls, from every gateway. */
  inFlight: z.int().min(0),
  /** Those of them that came from the request buffer, and so count as its depth too. */
  stored: z.int().min(0),
  /** Since the end of its last call, or since it got healthy. 0 while it has calls. */
  idleMs: z.int().min(0),
});

export type ReplicaLoad = z.output<typeof replicaLoadSchema>;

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
  serve: serveSchema.optional(),
  /** The disk at /weights. The host asks for the list of its files if it lacks it. */
  weights: z.object({ id: idSchema, bytes: z.int() }).optional(),
  /** With `weights`. Hosts share files within it, so a later project of the same name gets none of them. */
  projectUid: idSchema.optional(),
  /** What makes an instance a task's. It is never launched twice. */
  task: z.object({ resultsBytes: z.int() }).optional(),
  /** Set if it runs a pod of a chart in place of its command. The host asks for the containers at each boot. */
  pod: z
    .object({
      /** The same for the pods that were placed together. */
      release: idSchema,
      index: z.int().min(0),
      count: z.int().min(1),
      job: z.boolean(),
      images: z.array(z.object({ name: z.string(), source: imageSourceSchema.optional() })),
    })
    .optional(),
});

export type Launch = z.output<typeof launchSchema>;

/** All the images that a launch boots from, but for built-in ones. */
export function sourcesOf({ source, driver, pod }: Pick<Launch, 'source' | 'driver' | 'pod'>): ImageSource[] {
  return [source, driver, ...(pod?.images ?? []).map((image) => image.source)].flatMap((each) => each ?? []);
}

/** The name under which a host keeps and reports a launch's weights. */
export function weightsKeyOf({ weights, projectUid }: Pick<Launch, 'weights' | 'projectUid'>): string | undefined {
  return weights && projectUid && `${projectUid}-${weights.id}`;
}

export const weightsKeySchema = z.string().regex(/^[0-9a-f]{20}-[0-9a-f]{20}$/);

/** The most sets that a host reports. */
export const MOST_REPORTED_SETS = 256;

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
  /** These change under a running instance. */
  config: guestConfigSchema.optional(),
  stopGraceMs: z.int().optional(),
  /** Set if a task's stop is not to wait for its results. */
  forced: z.boolean().optional(),
  serving: servingSchema.optional(),
});

export type Assignment = z.output<typeof assignmentSchema>;

/** Everything that one host should have, at one revision. */
export const desiredStateSchema = z.object({
  revision: z.int(),
  assignments: z.array(assignmentSchema),
  /** The snapshots to keep, as `Serve` names them. */
  snapshots: z.array(idSchema).optional(),
});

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
  /** Of a task, in percent. */
  progress: z.int().min(0).max(100).optional(),
  /** Whether it started from a snapshot. */
  resumed: z.boolean().optional(),
  /** Of a task that was stopped because its daemon restarted before it was told its command. */
  neverRan: z.boolean().optional(),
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
  /** For the launch's `serve.keyVariable`. */
  engineKey: z.string().optional(),
  /** If the host asked for them. */
  weights: z.array(weightSupplySchema).optional(),
  /** `spec` is a `PodSpec` in JSON. `images` are in the order of the launch's. */
  pod: z.object({ spec: z.string(), images: z.array(registryAccessSchema) }).optional(),
});

export type Supplies = z.output<typeof suppliesSchema>;
