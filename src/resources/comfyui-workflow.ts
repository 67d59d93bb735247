// A ComfyUI workflow in its API format, and the inputs of it that a call fills in.

import { z } from 'zod';
import { quote } from './errors.js';

export const workflowSchema = z.record(
  z.string(),
  z.looseObject(
    { class_type: z.string(), inputs: z.record(z.string(), z.unknown()) },
    { error: "must be a node with class_type and inputs: export the workflow in ComfyUI's API format" },
  ),
);

export type Workflow = z.output<typeof workflowSchema>;
type WorkflowNode = Workflow[string];

/** One input of one node. */
export interface Slot {
  node: string;
  input: string;
}

export const PROMPT_MARK = '{{prompt}}';

const TEXT_INPUT = /^(text(_[gl])?|clip_[gl]|t5xxl|llama|(user_)?prompt)$/;
const EMPTY_LATENT = /^Empty.*Latent/;
/** Their noise schedule depends on the size. */
const SIZED = /^(ModelSamplingFlux|Flux2Scheduler)$/;

export const defaultWorkflow: Workflow = {
  checkpoint: { class_type: 'CheckpointLoaderSimple', inputs: { ckpt_name: '' } },
  positive: { class_type: 'CLIPTextEncode', inputs: { text: '', clip: ['checkpoint', 1] } },
  negative: { class_type: 'CLIPTextEncode', inputs: { text: '', clip: ['checkpoint', 1] } },
  latent: { class_type: 'EmptyLatentImage', inputs: { width: 1024, height: 1024, batch_size: 1 } },
  sampler: {
    class_type: 'KSampler',
    inputs: {
      model: ['checkpoint', 0],
      positive: ['positive', 0],
      negative: ['negative', 0],
      latent_image: ['latent', 0],
      seed: 0,
      steps: 20,
      cfg: 7,
      sampler_name: 'euler',
      scheduler: 'normal',
      denoise: 1,
    },
  },
  decode: { class_type: 'VAEDecode', inputs: { samples: ['sampler', 0], vae: ['checkpoint', 2] } },
  save: { class_type: 'SaveImage', inputs: { images: ['decode', 0], filename_prefix: '' } },
};

/** The node that an input's value links to, if it is a link. */
export function linkOf(value: unknown): string | undefined {
  const isLink = Array.isArray(value) && value.length === 2 && typeof value[1] === 'number';
  return isLink && typeof value[0] === 'string' ? value[0] : undefined;
}

export function valueAt(workflow: Workflow, { node, input }: Slot): unknown {
  return workflow[node]?.inputs[input];
}

function slotsWhere(workflow: Workflow, holds: (input: string, node: WorkflowNode) => boolean): Slot[] {
  return Object.entries(workflow).flatMap(([id, node]) =>
    Object.keys(node.inputs).flatMap((input) => (holds(input, node) ? [{ node: id, input }] : [])),
  );
}

/** The texts of the encoders whose conditioning reaches one of `ends`. */
function textsBehind(workflow: Workflow, ends: Slot[]): Slot[] {
  const texts: Slot[] = [];
  const reached = new Set(ends.map((end) => linkOf(valueAt(workflow, end))));
  // The loop also visits what it adds.
  for (const id of reached) {
    const node = id === undefined ? undefined : workflow[id];
    if (id === undefined || !node || node.class_type === 'ConditioningZeroOut') continue;
    // A node that passes on both sides is not crossed: its own `positive` and `negative` are among the ends.
    for (const [input, value] of Object.entries(node.inputs))
      if (input.startsWith('cond')) reached.add(linkOf(value));
      else if (TEXT_INPUT.test(input)) texts.push({ node: id, input });
  }
  return texts;
}

export function isMarked(value: unknown): value is string {
  return typeof value === 'string' && value.includes(PROMPT_MARK);
}

export type SlotName =
  'prompt' | 'negative' | 'width' | 'height' | 'batch' | 'seed' | 'steps' | 'checkpoint' | 'prefix';

export function slotsOf(workflow: Workflow): Record<SlotName, Slot[]> {
  const named = (...names: string[]): Slot[] => slotsWhere(workflow, (input) => names.includes(input));
  const ofSize = (name: string): Slot[] =>
    slotsWhere(
      workflow,
      (input, { class_type }) => input === name && (EMPTY_LATENT.test(class_type) || SIZED.test(class_type)),
    );
  const marked = slotsWhere(workflow, (input, { inputs }) => isMarked(inputs[input]));
  const positiveEnds = slotsWhere(
    workflow,
    (input, { class_type }) =>
      input === 'positive' || (class_type.endsWith('Guider') && /^cond(itioning|1)$/.test(input)),
  );
  const positive = textsBehind(workflow, positiveEnds);
  const taken = new Set([...positive, ...marked].map(({ node }) => node));
  const checkpoints = named('ckpt_name');
  return {
    prompt: marked.length > 0 ? marked : positive,
    // A model that takes no negative prompt often has one encoder wired to both sides.
    negative: textsBehind(workflow, named('negative')).filter(({ node }) => !taken.has(node)),
    width: ofSize('width'),
    height: ofSize('height'),
    batch: ofSize('batch_size'),
    seed: named('seed', 'noise_seed'),
    steps: named('steps'),
    checkpoint: checkpoints.length > 0 ? checkpoints : named('unet_name'),
    prefix: named('filename_prefix'),
  };
}

/** Why no call could be answered with it, as far as that is known without ComfyUI. */
export function workflowFlaw(workflow: Workflow): string | undefined {
  for (const [id, { inputs }] of Object.entries(workflow))
    for (const [input, value] of Object.entries(inputs)) {
      const source = linkOf(value);
      if (source !== undefined && !Object.hasOwn(workflow, source))
        return `links the input ${quote(input)} of node ${quote(id)} to node ${quote(source)}, which it does not have`;
    }
  const { prompt, prefix } = slotsOf(workflow);
  if (prompt.length === 0)
    return `has no text encoder behind a sampler's positive input: write ${PROMPT_MARK} where the prompt belongs`;
  if (prefix.length === 0 && !Object.values(workflow).some(({ class_type }) => /save|preview/i.test(class_type)))
    return 'saves no image: add a SaveImage node';
  return undefined;
}
