// What a model that runs on ComfyUI says of itself.

import { z } from 'zod';
import { slotsOf, valueAt, workflowFlaw, workflowSchema } from './comfyui-workflow.js';
import { jsonBytes, keySchema, nameSchema } from './names.js';
import { allDiffer } from './template.js';
import { downloadFields, relativePathSchema, type WeightSource } from './weights.js';

export const comfyUiSchema = z
  .strictObject({
    environment: nameSchema
      .optional()
      .describe("Models of one environment share a replica. Default: the model's name."),
    checkpoint: relativePathSchema
      .optional()
      .describe(
        "Put into the workflow's checkpoint loader. Default: the workflow's own, or else the only one in weights.",
      ),
    workflow: workflowSchema
      .refine((workflow) => jsonBytes(workflow) <= 64 * 1024, 'is larger than 64Ki')
      .optional()
      .describe("In ComfyUI's API format. Default: plain text to image."),
    customNodes: z
      .array(z.strictObject({ name: keySchema, ...downloadFields }))
      .max(32)
      .refine((nodes) => allDiffer(nodes.map(({ name }) => name)), 'lists a name twice')
      .optional()
      .describe('Each is a tar or zip archive.'),
  })
  .check(({ value: { workflow, checkpoint }, issues }) => {
    if (!workflow || issues.length > 0) return;
    const refuse = (field: string, message: string): unknown =>
      issues.push({ code: 'custom', message, path: [field], input: workflow });
    const flaw = workflowFlaw(workflow);
    if (flaw) refuse('workflow', flaw);
    if (!checkpoint) return;
    const loaded = new Set(slotsOf(workflow).checkpoint.map((slot) => valueAt(workflow, slot)));
    if (loaded.size === 0)
      refuse('checkpoint', 'has no place: no node of the workflow has the input ckpt_name or unet_name');
    if (loaded.size > 1)
      refuse('checkpoint', 'cannot be used, since the workflow loads several: name them in the workflow');
  });

export type ComfyUi = z.output<typeof comfyUiSchema>;

/** Hosts fetch them as they do weights. */
export function customNodeSources({ customNodes = [] }: ComfyUi = {}): WeightSource[] {
  return customNodes.map(({ name, ...download }) => ({ ...download, to: `custom_nodes/${name}` }));
}

/** Undefined for a model that does not run on ComfyUI. */
export function environmentOf({
  name,
  spec,
}: {
  name: string;
  spec: { comfyui?: ComfyUi | undefined };
}): string | undefined {
  return spec.comfyui && (spec.comfyui.environment ?? name);
}
