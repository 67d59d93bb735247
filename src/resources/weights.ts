// Where a model's weights come from, and the files that those are pinned to.

import { z } from 'zod';
import { registryAccessSchema } from './image-source.js';
import { jsonBytes, keySchema, nameSchema } from './names.js';

/** In a replica: the files that its host has fetched, and a folder for each volume. */
export const weightFolders = { fetched: '/weights', volumes: '/volumes' };

export const relativePathSchema = z
  .string()
  .max(512)
  .regex(/^\w[\w.+@=,-]*(\/\w[\w.+@=,-]*)*$/, 'must be a relative path such as checkpoints/base.safetensors')
  .refine((path) => !/[^/]{256}|(\/[^/]*){16}/.test(path), 'may have 16 names, each of 255 characters');

/** Of one model, and of one replica. The lists are part of rows in etcd, which every agent holds in memory. */
export const weightLimits = { files: 512, listBytes: 256 * 1024, fileBytes: 2 ** 42 };

/** Whether a file that a server named can lie under /weights. The names also go into a script for debugfs. */
export function isSafePath(path: string): boolean {
  const isName = (name: string): boolean =>
    /^[^\p{C}\p{Zl}\p{Zp}"\\]+$/u.test(name) &&
    !/^(\.\.?|<.*)$/.test(name) &&
    new TextEncoder().encode(name).length <= 255;
  const names = path.split('/');
  return path.length <= 1024 && names.length <= 16 && names.every(isName);
}

/** What a URL's file is called if its source has no `to`. */
export function fileNameOf(url: string): string | undefined {
  try {
    const name = decodeURIComponent(new URL(url).pathname.split('/').at(-1) ?? '');
    return isSafePath(name) && !name.includes('/') ? name : undefined;
  } catch {
    return undefined;
  }
}

const downloadUrl = z
  .url({ protocol: /^https?$/, error: 'must be an https URL' })
  .max(2048)
  .refine((text) => {
    const url = URL.parse(text);
    return !url?.username && !url?.password;
  }, 'must not hold a user or a password: give a token');

const secretKeySchema = z.strictObject({
  name: nameSchema.describe('A Secret of the same project.'),
  key: keySchema,
});

export const downloadFields = {
  url: downloadUrl,
  sha256: z
    .string()
    .toLowerCase()
    .regex(/^[0-9a-f]{64}$/, 'must be a SHA-256 in hex'),
  token: secretKeySchema.optional().describe('Sent as a bearer token, to that server alone.'),
};

const fieldsOf = {
  url: ['sha256', 'token', 'to'],
  huggingFace: ['revision', 'files', 'endpoint', 'token', 'to'],
  volume: ['path'],
};

const weightSourceSchema = z
  .strictObject({
    url: downloadFields.url.optional().describe('One file. It needs sha256.'),
    sha256: downloadFields.sha256.optional(),
    huggingFace: z
      .string()
      .regex(/^\w[\w.-]{0,95}\/\w[\w.-]{0,95}$/, 'must be a repository such as Qwen/Qwen3-8B')
      .optional(),
    revision: z
      .string()
      .regex(/^\w[\w./-]{0,127}$/, 'must be a branch, a tag or a commit')
      .optional()
      .describe('Default: main. It is pinned to its commit when this entry is first written.'),
    files: z.array(z.string().min(1).max(256)).min(1).max(32).optional().describe('Patterns with *. Default: all.'),
    endpoint: downloadUrl.optional().describe('A mirror of Hugging Face.'),
    token: downloadFields.token,
    to: relativePathSchema.optional().describe("Under /weights: the path of a URL's file, or a repository's folder."),
    volume: nameSchema.optional().describe('A Volume of the same project, mounted at /volumes/NAME.'),
    path: relativePathSchema.optional().describe('The file or folder in the volume. Default: all of it.'),
  })
  .check(({ value, issues }) => {
    const refuse = (message: string, ...path: string[]): unknown =>
      issues.push({ code: 'custom', message, path, input: value });
    const [chosen, ...more] = Object.entries(fieldsOf).filter(([name]) => name in value);
    if (!chosen || more.length > 0) return void refuse('needs one of url, huggingFace and volume');
    const [name, allowed] = chosen;
    for (const field of Object.keys(value))
      if (field !== name && !allowed.includes(field)) refuse(`does not go with ${name}`, field);
    if (value.url && !value.sha256) refuse('is required with a url', 'sha256');
    if (value.url && !value.to && URL.canParse(value.url) && !fileNameOf(value.url))
      refuse('is required, since the url does not end in a file name', 'to');
  });

export type WeightSource = z.output<typeof weightSourceSchema>;

export const weightSourcesSchema = z.array(weightSourceSchema).max(32);

export interface WeightFile {
  /** Under /weights. */
  path: string;
  url: string;
  bytes: number;
  /** `sha256:HEX`, or `git:HEX` for the id of a git blob. */
  checksum: string;
  token?: z.output<typeof secretKeySchema> | undefined;
}

/** A source with what it stood for when it was first written. A volume has no files. */
export interface PinnedWeights {
  source: WeightSource;
  /** Of a repository. */
  commit?: string | undefined;
  files: WeightFile[];
}

export type FoundWeights = Omit<PinnedWeights, 'source'>;

/** All that one replica has under /weights. */
export interface WeightSet {
  /** It follows from the paths, the sizes and the checksums alone. */
  id: string;
  files: WeightFile[];
}

/** Files of one server as a host is given them, with the token's value and what an admin has allowed. */
export const weightSupplySchema = z.object({
  files: z.array(
    z.object({
      path: z.string().refine(isSafePath),
      url: z.url(),
      bytes: z.int().min(0),
      checksum: z.string().regex(/^(sha256:[0-9a-f]{64}|git:[0-9a-f]{40})$/),
    }),
  ),
  token: z.string().optional(),
  allowed: registryAccessSchema.shape.allowed,
});

export type WeightSupply = z.output<typeof weightSupplySchema>;

export type WeightDownload = WeightSupply['files'][number] & Omit<WeightSupply, 'files'>;

export function totalBytes(files: readonly { bytes: number }[]): number {
  return files.reduce((sum, { bytes }) => sum + bytes, 0);
}

export function fitsWeightLimits(files: readonly WeightFile[]): boolean {
  return files.length <= weightLimits.files && jsonBytes(files) <= weightLimits.listBytes;
}
