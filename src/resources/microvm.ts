import { z } from 'zod';
import { pciAddressSchema } from './gpu.js';
import { commonStatus, declareKind, type RecordOf } from './kind.js';
import { labelsSchema, lineSchema, nameSchema, portSchema } from './names.js';

export const builtInImages: readonly string[] = ['busybox'];

const MAX_LAUNCH_BYTES = 64 * 1024;

// In Unicode mode \p{Cs} matches only half of a surrogate pair, which UTF-8 cannot carry to the guest.
const argument = z.string().refine((text) => !/[\0\p{Cs}]/u.test(text), 'must be valid text with no NUL character');

const spec = z
  .strictObject({
    image: lineSchema(512).min(1),
    flavor: nameSchema,
    command: z
      .array(argument)
      .min(1)
      .max(1024)
      .refine(([program]) => program !== '', 'must begin with a program')
      .optional()
      .describe("Run as it is, with no shell. Left out, the image's own command runs."),
    env: z.record(z.string().regex(/^[A-Za-z_]\w*$/, 'must be a variable name such as LOG_LEVEL'), argument).optional(),
    ports: z
      .array(portSchema)
      .max(64)
      .refine((ports) => new Set(ports).size === ports.length, 'lists a port twice')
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
  .refine(({ command, env }) => new TextEncoder().encode(JSON.stringify([command, env])).length <= MAX_LAUNCH_BYTES, {
    path: ['command'],
    error: 'command and env together are larger than 64Ki',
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
    reason: z.string().optional().describe('Why it is Pending, Failed or Unknown.'),
    host: z.string().optional(),
    az: z.string().optional(),
    hypervisor: z.string().optional(),
    instance: z.string().optional().describe('New at each start, restart or move. A reboot of the host keeps it.'),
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
