import { z } from 'zod';
import { engines } from './engine.js';
import { gpuListSchema, pciAddressSchema } from './gpu.js';
import { HOST_BUILD, imageReferenceSchema, SYSTEM_PROJECT } from './image.js';
import { commonStatus, declareKind, type RecordOf } from './kind.js';
import { lineSchema, nameSchema, portSchema } from './names.js';
import { size } from './quantity.js';

export const portRangeSchema = z
  .strictObject({ from: portSchema, to: portSchema })
  .refine(({ from, to }) => from <= to, '"from" must not be above "to"');

/** What a node reports about its host. */
export const inventorySchema = z.object({
  address: z.ipv4().describe("Where the host's published ports are reached."),
  servicePort: portSchema,
  proxyPort: portSchema.optional().describe('Where gateways reach its replicas.'),
  hypervisor: z.enum(['qemu-kvm', 'qemu-tcg', 'apple-vz']),
  hypervisorNote: lineSchema(500).optional().describe('Why KVM is not used.'),
  vcpu: z.int().min(0).describe('What can be allocated, as are ram and scratch.'),
  ram: size(),
  scratch: size(),
  weightCache: size().optional().describe("Its room for models' weights."),
  gpus: gpuListSchema,
  boardProblem: lineSchema(600)
    .optional()
    .describe('Why its HGX board cannot be given whole, and so only card by card.'),
  nvSwitches: z.int().optional().describe('How many its HGX board has.'),
  publishedPorts: portRangeSchema,
  version: lineSchema(64),
  release: lineSchema(80).optional().describe('The version, with the build of its host package.'),
  startedAt: z.iso.datetime().describe('When the node daemon started.'),
  appliance: z
    .object({
      dc: nameSchema,
      release: lineSchema(80),
      vcpu: z.int().min(1),
      ram: size(),
      disk: size(),
      running: z.boolean(),
      ready: z.boolean(),
      instance: lineSchema(20).optional(),
      restarts: z.int().optional(),
    })
    .optional()
    .describe("The appliance that it runs. Its size has been taken off the host's vcpu, ram and scratch."),
});

export type Inventory = z.output<typeof inventorySchema>;

export const hostKind = declareKind({
  name: 'Host',
  plural: 'hosts',
  noun: 'host',
  summary: 'A machine that runs microVMs',
  inProject: false,
  access: { read: 'cluster-admin', write: 'cluster-admin', delete: 'cluster-admin' },
  spec: z.strictObject({
    az: nameSchema,
    rack: nameSchema.optional(),
    cordoned: z.boolean().default(false).describe('A cordoned host takes no new microVMs.'),
    disabledGpus: z.array(pciAddressSchema).max(256).optional().describe('Cards that are out of service.'),
    engineBuilds: z
      .partialRecord(z.enum(engines), imageReferenceSchema)
      .optional()
      .describe(
        `What a model whose image is ${HOST_BUILD} runs here: an image of ${SYSTEM_PROJECT}, or a registry reference.`,
      ),
  }),
  status: z.object({
    ...commonStatus,
    phase: z.enum(['Pending', 'Ready', 'Unknown']).describe('Pending until it first reports; Unknown while silent.'),
    draining: z.boolean().optional().describe('From `drain` until `uncordon`.'),
    ...inventorySchema.partial().shape,
  }),
  columns: (spec, status) => ({
    PHASE: status.phase + (status.draining ? ', draining' : spec.cordoned ? ', cordoned' : ''),
    AZ: spec.az,
    RACK: spec.rack,
    ADDRESS: status.address,
    HYPERVISOR: status.hypervisor,
    VCPU: status.vcpu,
    RAM: status.ram,
    SCRATCH: status.scratch,
    GPUS: [...new Set(status.gpus?.map(({ type }) => type))]
      .map((type) => `${status.gpus?.filter((gpu) => gpu.type === type).length} x ${type}`)
      .join(', '),
    RELEASE: status.release,
  }),
});

export type Host = RecordOf<typeof hostKind>;

export const hostActionNames = ['cordon', 'uncordon', 'drain'] as const;
export type HostAction = (typeof hostActionNames)[number];

export const hostActions: Record<HostAction, string> = {
  cordon: 'Place no new microVMs on a host',
  uncordon: 'Let a host take new microVMs again, and end its drain',
  drain: 'Cordon a host, and move the microVMs that may move',
};
