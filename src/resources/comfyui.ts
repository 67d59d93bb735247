// What a model that runs on ComfyUI says of itself.

import { z } from 'zod';
import { jsonBytes, keySchema, nameSchema } from './names.js';
import { downloadFields, relativePathSchema, type WeightSource } from './weights.js';

const node = z.looseObject({ class_type: z.string(), inputs: z.record(z.string(), z.unknown()) });

export const comfyUiSchema = z.strictObject({
  environment: nameSchema.optional().describe("Models of one environment share a replica. Default: the model's name."),
  checkpoint: relativePathSchema.optional().describe("Put into the workflow's checkpoint loader."),
  workflow: z
    .record(z.string(), node)
    .refine((workflow) => jsonBytes(workflow) <= 64 * 1024, 'is larger than 64Ki')
    .optional()
    .describe("In ComfyUI's API format. Default: plain text to image."),
  customNodes: z
    .array(z.strictObject({ name: keySchema, ...downloadFields }))
    .max(32)
    .optional()
    .describe('Each is a tar or zip archive.'),
});

export type ComfyUi = z.output<typeof comfyUiSchema>;

/** Hosts fetch them as they do weights. */
export function customNodeSources({ customNodes = [] }: ComfyUi = {}): WeightSource[] {
  return customNodes.map(({ name, ...download }) => ({ ...download, to: `custom_nodes/${name}` }));
}
