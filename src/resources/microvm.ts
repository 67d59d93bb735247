import { z } from 'zod';
import { pciAddressSchema } from './gpu.js';
import { restartPolicies } from './guest.js';
import { imageReferenceSchema } from './image.js';
import { commonStatus, declareKind, type RecordOf } from './kind.js';
import {
  guestPathSchema,
  guestTextSchema,
  jsonBytes,
  keySchema,
  labelsSchema,
  nameSchema,
  portSchema,
  valuesSchema,
  variableSchema,
} from './names.js';
import { duration } from './quantity.js';
import { userSchema, workdirSchema } from './session.js';

export const DEFAULT_STOP_GRACE = '10s';

const MAX_LAUNCH_BYTES = 64 * 1024;

const mountPath = guestPathSchema.refine(
  (path) => !/^\/(proc|sys|dev|run\/weft)(\/|$)|^\/run$/.test(path),
  'must not be /run, or in /proc, /sys, /dev or /run/weft',
);

const secretUse = z
  .strictObject({
    name: nameSchema.describe('A Secret of the same project.'),
    key: keySchema,
    env: variableSchema.optional(),
    file: mountPath.optional().describe("It is kept in memory, and only the command's user may read it."),
  })
  .refine(({ env, file }) => (env === undefined) !== (file === undefined), 'needs either env or file');

const volumeUse = z.strictObject({
  name: nameSchema.describe('A Volume of the same project.'),
  path: mountPath,
  readOnly: z.boolean().optional(),
});

function allDiffer(values: readonly unknown[]): boolean {
  return new Set(values).size === values.length;
}

const spec = z
  .strictObject({
    image: imageReferenceSchema,
    pullSecret: nameSchema
      .optional()
      .describe("A Secret with the keys username and password, for the image's registry."),
    flavor: nameSchema,
    entrypoint: z
      .array(guestTextSchema)
      .max(1024)
      .optional()
      .describe("In place of the image's entrypoint and cmd. It may be empty."),
    command: z
      .array(guestTextSchema)
      .min(1)
      .max(1024)
      .optional()
      .describe("In place of the image's cmd. It follows the entrypoint, and runs with no shell."),
    env: z.record(variableSchema, guestTextSchema).optional(),
    user: userSchema.optional(),
    workdir: workdirSchema.optional(),
    secrets: z
      .array(secretUse)
      .max(32)
      .refine((uses) => allDiffer(uses.map(({ env, file }) => env ?? file)), 'lists a variable or a file twice')
      .optional(),
    volumes: z
      .array(volumeUse)
      .max(8)
      .refine((uses) => allDiffer(uses.flatMap(({ name, path }) => [name, path])), 'lists a volume or a path twice')
      .optional(),
    config: valuesSchema.optional().describe('Files in /run/weft/config, which change without a restart.'),
    restart: z.enum(restartPolicies).optional().describe('Whether to boot it again when it ends. Default: never.'),
    stopGrace: duration('0s', '1h')
      .optional()
      .describe(`The time between SIGTERM and the kill. Default: ${DEFAULT_STOP_GRACE}.`),
    ports: z
      .array(portSchema)
      .max(64)
      .refine(allDiffer, 'lists a port twice')
      .optional()
      .describe('TCP ports of the guest to publish on its host.'),
    az: nameSchema.optional().describe('Only hosts of this AZ.'),
    hostSelector: labelsSchema.optional().describe('Only hosts that have all of these labels.'),
    rule: nameSchema.optional().describe('A Rule of the same project.'),
    onHostLoss: z
      .enum(['stay', 'move'])
      .default('stay')
      .describe(
        'stay: never duplicated or stopped. move: started elsewhere with an empty disk, and stopped if its host loses the quorum.',
      ),
  })
  .refine(({ entrypoint = [], command = [] }) => [...entrypoint, ...command][0] !== '', {
    path: ['command'],
    error: 'must begin with a program',
  })
  .refine(({ entrypoint, command, env }) => jsonBytes([entrypoint, command, env]) <= MAX_LAUNCH_BYTES, {
    path: ['command'],
    error: 'command and env together are larger than 64Ki',
  })
  .refine(({ volumes = [], onHostLoss }) => volumes.length === 0 || onHostLoss === 'stay', {
    path: ['volumes'],
    error: 'a volume is on one host, so its microVM cannot have onHostLoss "move"',
  });

export const microVmKind = declareKind({
  name: 'MicroVM',
  plural: 'microvms',
  noun: 'microvm',
  summary: 'A guest that runs one command from an image',
  inProject: true,
  access: { read: 'viewer', write: 'member', delete: 'member' },
  spec,
  status: z.object({
    ...commonStatus,
    phase: z.enum(['Pending', 'Starting', 'Running', 'Stopping', 'Stopped', 'Succeeded', 'Failed', 'Unknown']),
    reason: z.string().optional().describe('Why it is Pending, Failed or Unknown, or what it is doing while Starting.'),
    host: z.string().optional(),
    az: z.string().optional(),
    hypervisor: z.string().optional(),
    instance: z
      .string()
      .optional()
      .describe('New at each start, restart or move. Its restart policy, and a reboot of the host, keep it.'),
    imageDigest: z.string().optional().describe('What the image was pinned to. A built-in image has none.'),
    restarts: z.int().optional().describe('How often the restart policy has booted this instance again.'),
    configRevision: z.int().optional().describe('Counts changes to `config`.'),
    appliedConfigRevision: z.int().optional().describe('The revision that the running guest has.'),
    gpus: z.array(pciAddressSchema).optional().describe('The PCI addresses, on its host, of the GPUs that it holds.'),
    endpoints: z.record(z.string(), z.string()).optional().describe('ADDRESS:PORT for each published port.'),
    ready: z.boolean().optional().describe('The command has started, and has listened on every published port.'),
    exitCode: z.int().optional(),
    console: z.array(z.string()).optional().describe('The last console lines of a guest that failed.'),
  }),
  columns: ({ image, flavor }, status) => ({
    PHASE: status.phase,
    IMAGE: image,
    FLAVOR: flavor,
    HOST: status.host,
    ENDPOINTS: Object.entries(status.endpoints ?? {})
      .map(([port, endpoint]) => `${endpoint} (${port})`)
      .join(', '),
    RESTARTS: status.restarts,
    REASON: status.reason,
  }),
});

export type MicroVM = RecordOf<typeof microVmKind>;

export const microVmActionNames = ['start', 'stop', 'restart'] as const;
export type MicroVmAction = (typeof microVmActionNames)[number];

export const microVmActions: Record<MicroVmAction, string> = {
  start: 'Boot a microVM that is stopped or has ended',
  stop: 'Stop a microVM, keeping its scratch disk and ports',
  restart: 'Stop a microVM and boot it again',
};
