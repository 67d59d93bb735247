// What microVMs, functions and tasks have alike: the guest to run.

import { z } from 'zod';
import { imageReferenceSchema } from './image.js';
import {
  guestPathSchema,
  guestTextSchema,
  jsonBytes,
  keySchema,
  labelsSchema,
  nameSchema,
  variableSchema,
} from './names.js';
import { duration } from './quantity.js';
import { userSchema, workdirSchema } from './session.js';

export const DEFAULT_STOP_GRACE = '10s';

const MAX_LAUNCH_BYTES = 64 * 1024;

const mountPath = guestPathSchema.refine(
  (path) => !/^\/(proc|sys|dev|run\/weft)(\/|$)|^\/run$/.test(path),
  'must not be /run, or in /proc, /sys, /dev or /run/weft',
);

const secretUse = z
  .strictObject({
    name: nameSchema.describe('A Secret of the same project.'),
    key: keySchema,
    env: variableSchema.optional(),
    file: mountPath.optional().describe("It is kept in memory, and only the command's user may read it."),
  })
  .refine(({ env, file }) => (env === undefined) !== (file === undefined), 'needs either env or file');

const volumeUse = z.strictObject({
  name: nameSchema.describe('A Volume of the same project.'),
  path: mountPath,
  readOnly: z.boolean().optional(),
});

export function allDiffer(values: readonly unknown[]): boolean {
  return new Set(values).size === values.length;
}

export const templateFields = {
  image: imageReferenceSchema,
  pullSecret: nameSchema.optional().describe("A Secret with the keys username and password, for the image's registry."),
  flavor: nameSchema,
  entrypoint: z
    .array(guestTextSchema)
    .max(1024)
    .optional()
    .describe("In place of the image's entrypoint and cmd. It may be empty."),
  command: z
    .array(guestTextSchema)
    .min(1)
    .max(1024)
    .optional()
    .describe("In place of the image's cmd. It follows the entrypoint, and runs with no shell."),
  env: z.record(variableSchema, guestTextSchema).optional(),
  user: userSchema.optional(),
  workdir: workdirSchema.optional(),
  secrets: z
    .array(secretUse)
    .max(32)
    .refine((uses) => allDiffer(uses.map(({ env, file }) => env ?? file)), 'lists a variable or a file twice')
    .optional(),
  stopGrace: duration('0s', '1h')
    .optional()
    .describe(`The time between SIGTERM and the kill. Default: ${DEFAULT_STOP_GRACE}.`),
  hostSelector: labelsSchema.optional().describe('Only hosts that have all of these labels.'),
};

/** Parsing a larger spec with it picks out the template. */
export const templateSchema = z.object(templateFields);

export type Template = z.output<typeof templateSchema>;

export const volumeUsesSchema = z
  .array(volumeUse)
  .max(8)
  .refine((uses) => allDiffer(uses.flatMap(({ name, path }) => [name, path])), 'lists a volume or a path twice')
  .optional();

export const azsSchema = z
  .array(nameSchema)
  .min(1)
  .max(16)
  .refine(allDiffer, 'lists an AZ twice')
  .optional()
  .describe('Only hosts of these AZs. Default: any.');

export function withCommandChecks<Spec extends z.ZodType<Pick<Template, 'entrypoint' | 'command' | 'env'>>>(
  spec: Spec,
): Spec {
  return spec
    .refine(({ entrypoint = [], command = [] }) => [...entrypoint, ...command][0] !== '', {
      path: ['command'],
      error: 'must begin with a program',
    })
    .refine(({ entrypoint, command, env }) => jsonBytes([entrypoint, command, env]) <= MAX_LAUNCH_BYTES, {
      path: ['command'],
      error: 'command and env together are larger than 64Ki',
    });
}
