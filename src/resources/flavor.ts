import { z } from 'zod';
import { gpuTypeSchema } from './gpu.js';
import { imageReferenceSchema, SYSTEM_PROJECT } from './image.js';
import { commonStatus, declareKind, type RecordOf } from './kind.js';
import { size } from './quantity.js';

export const flavorKind = declareKind({
  name: 'Flavor',
  plural: 'flavors',
  noun: 'flavor',
  summary: 'A size of microVM',
  inProject: false,
  access: { read: 'signed-in', write: 'cluster-admin', delete: 'cluster-admin' },
  spec: z
    .strictObject({
      vcpu: z.int().min(1).max(255),
      ram: size('1Mi', '64Ti'),
      gpu: z.int().min(0).max(64).optional(),
      gpuType: gpuTypeSchema.optional(),
      scratch: size('16Mi').default('1Gi'),
      shm: size('1Mi', '64Ti').optional().describe('The size of /dev/shm. Default: half the RAM.'),
      watts: z.int().min(0).max(1e6).optional().describe('What it counts for in a power budget. Default: an estimate.'),
      driverImage: imageReferenceSchema
        .optional()
        .describe(`An image of the project ${SYSTEM_PROJECT}, or a registry reference, with the GPU's driver.`),
    })
    .refine(({ gpu, gpuType }) => !gpu || gpuType, { path: ['gpuType'], error: 'is required when gpu is 1 or more' })
    .refine(({ gpu, gpuType }) => gpu || !gpuType, { path: ['gpu'], error: 'must be 1 or more when gpuType is set' }),
  status: z.object(commonStatus),
  columns: ({ vcpu, ram, scratch, gpu, gpuType, watts }) => ({
    VCPU: vcpu,
    RAM: ram,
    SCRATCH: scratch,
    GPU: gpu ? `${gpu} x ${gpuType}` : undefined,
    WATTS: watts,
  }),
});

export type Flavor = RecordOf<typeof flavorKind>;
