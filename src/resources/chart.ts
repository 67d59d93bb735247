// What a function or a task says in place of an image, to run a Helm chart.

import { z } from 'zod';
import { messageOf } from './errors.js';
import { parseReference, type RegistryReference } from './image-reference.js';
import { digestSchema } from './image-source.js';
import { jsonBytes, lineSchema } from './names.js';
import { MiB } from './quantity.js';
import { templateFields } from './template.js';

export const MOST_CHART_BYTES = 4 * MiB;
const OCI = 'oci://';

/** Undefined for the digest of an uploaded archive. */
export function parseChart(text: string): RegistryReference | undefined {
  if (digestSchema.safeParse(text).success) return undefined;
  if (!text.startsWith(OCI) || !/\/.*[:@]/.test(text.slice(OCI.length)))
    throw new Error('must be oci://HOST/NAME:VERSION, or the digest from "weft chart upload"');
  // Helm writes a version's "+" as "_", since a tag cannot hold it.
  return parseReference(text.slice(OCI.length).replace('+', '_'));
}

const chart = lineSchema(512).check(({ value, issues }) => {
  try {
    parseChart(value);
  } catch (error) {
    issues.push({ code: 'custom', input: value, message: messageOf(error) });
  }
});

/** `checkImageOrChart` goes with them. */
export const imageOrChartFields = {
  ...templateFields,
  image: templateFields.image.optional(),
  flavor: templateFields.flavor
    .optional()
    .describe("An image needs one. A chart's pods take from it what they do not request."),
  chart: chart
    .optional()
    .describe('In place of an image: oci://HOST/NAME:VERSION, or the digest of an uploaded archive.'),
  values: z
    .record(z.string(), z.unknown())
    .refine((values) => jsonBytes(values) <= 64 * 1024, 'is larger than 64Ki')
    .optional()
    .describe("The chart's values. Viewers can read them."),
};

const ONLY_FOR_IMAGES = [
  'image',
  'entrypoint',
  'command',
  'env',
  'user',
  'workdir',
  'secrets',
  'stopGrace',
  'snapshot',
  'volumes',
];

/** The fields that a spec must not have, with a chart or without one. */
export function foreignFields(hasChart: boolean): string[] {
  return hasChart ? ONLY_FOR_IMAGES : ['chart', 'values', 'service'];
}

/** `alsoNeeded` is what a chart needs beside itself. */
export function checkImageOrChart(
  ...alsoNeeded: string[]
): (context: z.core.ParsePayload<Record<string, unknown>>) => void {
  return ({ value, issues }) => {
    const hasChart = value.chart !== undefined;
    const refuse = (field: string, message: string): number =>
      issues.push({ code: 'custom', input: value, path: [field], message });
    for (const field of hasChart ? alsoNeeded : ['image', 'flavor'])
      if (value[field] === undefined) refuse(field, 'is required');
    for (const field of foreignFields(hasChart))
      if (value[field] !== undefined)
        refuse(field, hasChart ? 'does not go with a chart: use its values' : 'needs a chart');
  };
}

export const chartStatusSchema = z
  .object({
    name: z.string(),
    digest: z.string().describe('Of its archive.'),
    pods: z.array(z.object({ name: z.string(), vcpu: z.int(), ram: z.string(), gpu: z.int().optional() })),
    notices: z.array(z.string()).describe('What was skipped, or works otherwise than in Kubernetes.'),
  })
  .describe('What its chart was rendered to.');
export type ChartStatus = z.output<typeof chartStatusSchema>;

export const uploadedChartSchema = z.object({
  digest: digestSchema.describe('Give it as `chart`, within ten minutes.'),
});

export function describeChart({ name, digest }: Pick<ChartStatus, 'name' | 'digest'>): string {
  return `chart ${name}@${digest.slice(0, 19)}`;
}
