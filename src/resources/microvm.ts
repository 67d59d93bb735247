import { z } from 'zod';
import { pciAddressSchema } from './gpu.js';
import { restartPolicies } from './guest.js';
import { commonStatus, declareKind, type RecordOf } from './kind.js';
import { nameSchema, portSchema, valuesSchema } from './names.js';
import { allDiffer, templateFields, volumeUsesSchema, withCommandChecks } from './template.js';

const spec = withCommandChecks(
  z.strictObject({
    ...templateFields,
    volumes: volumeUsesSchema,
    config: valuesSchema.optional().describe('Files in /run/weft/config, which change without a restart.'),
    restart: z.enum(restartPolicies).optional().describe('Whether to boot it again when it ends. Default: never.'),
    ports: z
      .array(portSchema)
      .max(64)
      .refine(allDiffer, 'lists a port twice')
      .optional()
      .describe('TCP ports of the guest to publish on its host.'),
    az: nameSchema.optional().describe('Only hosts of this AZ.'),
    rule: nameSchema.optional().describe('A Rule of the same project.'),
    onHostLoss: z
      .enum(['stay', 'move'])
      .default('stay')
      .describe(
        'stay: never duplicated or stopped. move: started elsewhere with an empty disk, and stopped if its host loses the quorum.',
      ),
  }),
).refine(({ volumes = [], onHostLoss }) => volumes.length === 0 || onHostLoss === 'stay', {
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
    owner: z.string().optional().describe('The function, task or model that runs it, as KIND/NAME.'),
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
    ready: z
      .boolean()
      .optional()
      .describe('The command has started, and has listened on every published port. For a replica: it is healthy.'),
    progress: z.int().optional().describe('In percent, if it runs a task that reports it.'),
    resumed: z.boolean().optional().describe('Whether it started from a snapshot.'),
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
