// What ComfyUI says of a job. It is a tenant's word.

import { z } from 'zod';
import { invalidField, quote, WeftError } from '../resources/errors.js';
import type { Job } from './comfyui-request.js';

const MOST_IMAGES = 40;

const reasonSchema = z.object({
  message: z.string(),
  details: z.string().catch(''),
  extra_info: z.object({ input_name: z.string().optional() }).catch({}),
});

const receiptSchema = z.object({
  prompt_id: z
    .string()
    .regex(/^[\w-]{1,64}$/)
    .optional(),
  error: reasonSchema.optional().catch(undefined),
  node_errors: z.record(z.string(), z.object({ class_type: z.string(), errors: z.array(reasonSchema) })).catch({}),
});

const fileSchema = z.object({
  filename: z.string().max(255),
  subfolder: z.string().max(1024),
  type: z.string().max(16),
});

const historySchema = z.record(
  z.string(),
  z.object({
    outputs: z.record(z.string(), z.object({ images: z.array(fileSchema).catch([]) })),
    status: z.object({ status_str: z.string(), messages: z.array(z.tuple([z.string(), z.unknown()])) }),
  }),
);

const crashSchema = z.object({ node_id: z.string(), node_type: z.string(), exception_message: z.string() });

export interface SavedImage {
  file: z.output<typeof fileSchema>;
  format: 'png' | 'jpeg' | 'webp';
}

export function engineFault(message: string): WeftError {
  return new WeftError('model_failed', `ComfyUI ${message}`);
}

function excerpt(...parts: string[]): string {
  const text = parts.filter(Boolean).join(': ').trim();
  return JSON.stringify(text.length > 300 ? `${text.slice(0, 300)}…` : text);
}

/** The answer to POST /prompt. It can have both: ComfyUI queues a workflow if any one of its outputs is sound. */
export function readReceipt(body: unknown, { given }: Job): { id?: string | undefined; refusal?: WeftError } {
  const { prompt_id: id, error, node_errors = {} } = receiptSchema.safeParse(body).data ?? {};
  for (const [node, { class_type, errors }] of Object.entries(node_errors))
    for (const { message, details, extra_info } of errors) {
      const said = `refused node ${quote(node)} (${quote(class_type)}): ${excerpt(message, details)}`;
      const field = given.find((slot) => slot.node === node && slot.input === extra_info.input_name)?.field;
      return { id, refusal: field ? invalidField(field, `ComfyUI ${said}`) : engineFault(said) };
    }
  return error
    ? { id, refusal: engineFault(`refused the workflow: ${excerpt(error.message, error.details)}`) }
    : { id };
}

function formatOf(filename: string): SavedImage['format'] | undefined {
  const ending = filename.toLowerCase().split('.').at(-1);
  if (ending === 'jpg') return 'jpeg';
  return ending === 'png' || ending === 'jpeg' || ending === 'webp' ? ending : undefined;
}

/** From the answer to GET /history/ID. Undefined until the job has ended. Throws if it made no images. */
export function readImages(body: unknown, id: string): SavedImage[] | undefined {
  const history = historySchema.safeParse(body).data;
  if (!history) throw engineFault('sent a history that cannot be read');
  const run = Object.hasOwn(history, id) ? history[id] : undefined;
  if (!run) return undefined;
  const events = new Map(run.status.messages);
  if (run.status.status_str !== 'success') {
    const crash = crashSchema.safeParse(events.get('execution_error')).data;
    if (crash)
      throw engineFault(
        `failed in node ${quote(crash.node_id)} (${quote(crash.node_type)}): ${excerpt(crash.exception_message)}`,
      );
    throw engineFault(events.has('execution_interrupted') ? 'was interrupted' : 'failed, and did not say why');
  }
  const images = Object.values(run.outputs)
    .flatMap(({ images }) => images)
    .flatMap((file) => {
      const format = formatOf(file.filename);
      return format && file.type === 'output' ? [{ file, format }] : [];
    });
  if (images.length > MOST_IMAGES)
    throw engineFault(`saved ${images.length} images, and a call may have ${MOST_IMAGES}`);
  if (images.length > 0) return images;
  throw engineFault('saved no image, or took the whole run from its cache: end the workflow with a SaveImage node');
}
