// From a call of /v1/images/generations to the workflow that ComfyUI is to run.

import { z } from 'zod';
import { checkpointOf } from '../resources/comfyui-files.js';
import {
  defaultWorkflow,
  isMarked,
  linkOf,
  PROMPT_MARK,
  type Slot,
  slotsOf,
  type Workflow,
} from '../resources/comfyui-workflow.js';
import { invalidField } from '../resources/errors.js';
import type { StoredModel } from '../resources/stored-model.js';

const MOST_TEXT = 32_000;
const MOST_FILLED_TEXT = 8 * MOST_TEXT;
const SIZE_RULE = 'must be auto or WIDTHxHEIGHT, each a multiple of 8 from 64 to 4096';

const textSchema = z
  .string({ error: 'must be a string' })
  .max(MOST_TEXT, `must be at most ${MOST_TEXT} characters`)
  .refine((text) => !/\p{Cs}/u.test(text), 'must be valid text');

const whole = (min: number, max: number): z.ZodInt =>
  z
    .int({ error: `must be a whole number from ${min} to ${max}` })
    .min(min)
    .max(max);

const requestSchema = z.object({
  prompt: textSchema.min(1, 'must not be empty'),
  negative_prompt: textSchema.nullish(),
  n: whole(1, 10).nullish(),
  size: z
    .string({ error: SIZE_RULE })
    .regex(/^(auto|\d{2,4}x\d{2,4})$/, SIZE_RULE)
    .transform((size) => (size === 'auto' ? undefined : size.split('x').map(Number)))
    .refine((sides = []) => sides.every((side) => side >= 64 && side <= 4096 && side % 8 === 0), SIZE_RULE)
    .nullish(),
  seed: whole(0, Number.MAX_SAFE_INTEGER).nullish(),
  steps: whole(1, 200).nullish(),
  response_format: z.enum(['b64_json', 'url'], { error: 'must be b64_json or url' }).nullish(),
  output_format: z.enum(['png', 'jpeg', 'webp'], { error: 'must be png, jpeg or webp' }).nullish(),
  output_compression: whole(0, 100).nullish(),
  stream: z.boolean({ error: 'must be true or false' }).nullish(),
});

export type ImageRequest = z.output<typeof requestSchema>;

export function readImageRequest(fields: unknown): ImageRequest {
  const { data, error } = requestSchema.safeParse(fields);
  if (data) return data;
  throw invalidField(String(error.issues[0]?.path[0]), error.issues[0]?.message ?? '');
}

export interface Job {
  /** A UUID. The names of its files begin with it. */
  id: string;
  workflow: Workflow;
  /** The inputs that hold what the caller sent. */
  given: (Slot & { field: keyof ImageRequest })[];
}

/** Nobody looks at a preview, so each is dropped, or else saved if the workflow saves nothing. */
function withoutPreviews(workflow: Workflow): Workflow {
  const nodes = Object.entries(structuredClone(workflow));
  const linked = new Set(nodes.flatMap(([, { inputs }]) => Object.values(inputs).map(linkOf)));
  const saves = nodes.some(([, { class_type, inputs }]) => /save/i.test(class_type) || 'filename_prefix' in inputs);
  return Object.fromEntries(
    nodes.flatMap(([id, node]) => {
      if (node.class_type !== 'PreviewImage') return [[id, node]];
      if (!saves) return [[id, { class_type: 'SaveImage', inputs: { ...node.inputs, filename_prefix: '' } }]];
      return linked.has(id) ? [[id, node]] : [];
    }),
  );
}

/** `seed` is for a request that has none. */
export function jobOf(model: StoredModel, request: ImageRequest, { id, seed }: { id: string; seed: number }): Job {
  const workflow = withoutPreviews(model.spec.comfyui?.workflow ?? defaultWorkflow);
  const slots = slotsOf(workflow);
  const given: Job['given'] = [];
  let room = MOST_FILLED_TEXT;
  const put = (targets: Slot[], value: (old: unknown) => unknown): void => {
    for (const { node, input } of targets) {
      const inputs = workflow[node]?.inputs;
      if (inputs) inputs[input] = value(inputs[input]);
    }
  };
  const give = (field: keyof ImageRequest, targets: Slot[], value: string | number | null | undefined): void => {
    if (value === undefined || value === null || value === '') return;
    if (targets.length === 0) throw invalidField(field, `the workflow of ${model.name} has no input for it`);
    put(targets, (old) => {
      if (typeof value === 'number') return value;
      const around = field === 'prompt' && isMarked(old) ? old.split(PROMPT_MARK) : ['', ''];
      room -= value.length * (around.length - 1);
      if (room < 0)
        throw invalidField(field, `is too long for the many places that it has in the workflow of ${model.name}`);
      return around.join(value);
    });
    given.push(...targets.map((slot) => ({ ...slot, field })));
  };

  const checkpoint = checkpointOf(model);
  if (checkpoint) put(slots.checkpoint, () => checkpoint);
  // A name of its own also keeps ComfyUI from answering out of its cache, with files that are gone.
  put(slots.prefix, () => id);
  put(slots.seed, () => seed);
  put(slots.batch, () => 1);
  give('prompt', slots.prompt, request.prompt);
  give('negative_prompt', slots.negative, request.negative_prompt);
  give('size', slots.width, request.size?.[0]);
  give('size', slots.height, request.size?.[1]);
  give('n', slots.batch, request.n === 1 ? undefined : request.n);
  give('seed', slots.seed, request.seed);
  give('steps', slots.steps, request.steps);
  return { id, workflow, given };
}
