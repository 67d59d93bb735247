import { z } from 'zod';
import { lineSchema } from './names.js';
import { size } from './quantity.js';

export const gpuTypeSchema = z.string().regex(/^[a-z0-9][a-z0-9.-]{0,62}$/, 'must be a GPU type such as nvidia-h200');

export const pciAddressSchema = z
  .string()
  .toLowerCase()
  .regex(/^[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]$/, 'must be a PCI address such as 0000:1b:00.0');

/** A whole card, or a MIG slice, as its host reports it. */
const gpuSchema = z.object({
  type: gpuTypeSchema,
  address: pciAddressSchema.describe("For a MIG slice, its virtual function's."),
  numaNode: z.int().optional(),
  iommuGroup: z.int().optional(),
  bars: z.array(size()).optional().describe('The sizes of its memory BARs.'),
  card: pciAddressSchema.optional().describe('For a MIG slice, the card that it is cut from.'),
  problem: lineSchema(500).optional().describe('Why it cannot be given to a guest.'),
});

function listOf<Item extends z.ZodType<{ address: string }>>(item: Item): z.ZodArray<Item> {
  return z
    .array(item)
    .max(256)
    .refine((gpus) => new Set(gpus.map(({ address }) => address)).size === gpus.length, 'lists an address twice');
}

export const gpuListSchema = listOf(gpuSchema);
/** In a file that a person wrote, an unknown field is a mistake. */
export const typedGpuListSchema = listOf(z.strictObject(gpuSchema.shape));

export type Gpu = z.output<typeof gpuSchema>;

/** Which cards a host hands to Weft. No other device is ever touched. */
export const gpuConfigSchema = z.strictObject({
  cards: z.array(pciAddressSchema).default([]),
  types: z
    .record(
      z.string().regex(/^[0-9a-f]{4}:[0-9a-f]{4}$/, 'must be a PCI id in lower case, such as 10de:2335'),
      gpuTypeSchema,
    )
    .default({}),
  mig: z
    .record(
      pciAddressSchema,
      z
        .array(z.string().regex(/^\dg\.\d+gb$/, 'must be a MIG profile such as 1g.18gb'))
        .min(1)
        .max(7),
    )
    .default({}),
  firmware: z.string().startsWith('/', 'must be an absolute path').default('/usr/share/ovmf/OVMF.fd'),
});

export type GpuConfig = z.output<typeof gpuConfigSchema>;
