import { createHash } from 'node:crypto';
import { z } from 'zod';
import { listSome } from '../resources/errors.js';
import { digestSchema, type ImageConfig } from '../resources/image-source.js';
import { MiB } from '../resources/quantity.js';
import { badImage, tame } from './messages.js';

export const OCI_MANIFEST = 'application/vnd.oci.image.manifest.v1+json';
export const MAX_DOCUMENT_BYTES = 4 * MiB;
export const MAX_LAYERS = 256;
const MAX_INDEX_DEPTH = 4;
const MAX_RUN_CONFIG_BYTES = 128 * 1024;

const descriptorSchema = z.object({
  mediaType: z.string().default(''),
  digest: digestSchema,
  size: z.int().min(0),
  urls: z.array(z.string()).nullish(),
  platform: z.object({ os: z.string(), architecture: z.string(), variant: z.string().nullish() }).nullish(),
});
export type Descriptor = z.output<typeof descriptorSchema>;

export const manifestSchema = z.object({
  config: descriptorSchema,
  layers: z
    .array(descriptorSchema)
    .max(MAX_LAYERS)
    .nullish()
    .transform((layers) => layers ?? []),
});
export type Manifest = z.output<typeof manifestSchema>;

const outlineSchema = z.object({
  schemaVersion: z.int().optional(),
  manifests: z.array(descriptorSchema).max(1000).optional(),
});

const strings = z.array(z.string()).nullish();
const configSchema = z.object({
  os: z.string(),
  architecture: z.string(),
  config: z
    .object({
      Entrypoint: strings,
      Cmd: strings,
      Env: strings,
      User: z.string().nullish(),
      WorkingDir: z.string().nullish(),
    })
    .nullish(),
});

export function digestOf(data: string | Uint8Array): string {
  return `sha256:${createHash('sha256').update(data).digest('hex')}`;
}

export function parseDocument<Schema extends z.ZodType>(schema: Schema, text: string, what: string): z.output<Schema> {
  let document: unknown;
  try {
    document = JSON.parse(text);
  } catch {
    throw badImage(`its ${what} is not JSON`);
  }
  const { data, error } = schema.safeParse(document);
  if (!error) return data;
  const [issue] = error.issues;
  throw badImage(`its ${what} is malformed (${tame(`${issue?.path.join('.')}: ${issue?.message}`)})`);
}

/** The entries of an index that may be for linux/amd64, best first. Undefined if `text` is no index. */
export function candidatesIn(text: string): [Descriptor, ...Descriptor[]] | undefined {
  const { schemaVersion, manifests } = parseDocument(outlineSchema, text, 'manifest');
  if (schemaVersion === 1) throw badImage("it has Docker's old schema 1. Push it again with a current tool");
  if (!manifests) return undefined;
  // The lowest variant runs on every host.
  const rank = ({ platform }: Descriptor): string => (platform ? (platform.variant ?? '') : 'z');
  const [best, ...others] = manifests
    .filter(({ platform }) => !platform || (platform.os === 'linux' && platform.architecture === 'amd64'))
    .sort((a, b) => rank(a).localeCompare(rank(b)));
  if (best) return [best, ...others];
  throw wrongPlatform(manifests.map(({ platform }) => `${platform?.os}/${platform?.architecture}`));
}

function wrongPlatform(platforms: readonly string[]): Error {
  const found = tame(listSome([...new Set(platforms)].filter((name) => name !== 'unknown/unknown'))) || 'no platform';
  return badImage(`it is for ${found}, and hosts run linux/amd64. Build it with --platform linux/amd64`);
}

/** Goes from an index or a manifest down to the manifest for linux/amd64. */
export async function findManifest(top: string, read: (digest: string) => Promise<string>): Promise<Manifest> {
  let text = top;
  for (let depth = 0; depth <= MAX_INDEX_DEPTH; depth++) {
    const candidates = candidatesIn(text);
    if (!candidates) return parseManifest(text);
    text = await read(candidates[0].digest);
  }
  throw badImage('its indexes are nested too deeply');
}

export function parseManifest(text: string): Manifest {
  const manifest = parseDocument(manifestSchema, text, 'manifest');
  const { config, layers } = manifest;
  if ([config, ...layers].some(({ urls }) => urls?.length)) {
    throw badImage('it has foreign layers, which are fetched from outside the registry. Push it with all its layers');
  }
  if (!/\.(image\.config\.v1|container\.image\.v1)\+json$|^(application\/octet-stream)?$/.test(config.mediaType)) {
    throw badImage(`it is no container image, but ${tame(config.mediaType)}`);
  }
  if (config.size > MAX_DOCUMENT_BYTES) throw badImage('its config is too large');
  return manifest;
}

/**
 * A manifest with the same blobs and nothing else. Go reads JSON keys in any case and merges repeated ones,
 * so in the registry's own text skopeo could find `urls` that were not seen here.
 */
export function bareManifest({ config, layers }: Manifest): string {
  const bare = (type: string, { digest, size }: Descriptor): object => ({
    mediaType: `application/vnd.oci.image.${type}`,
    digest,
    size,
  });
  return JSON.stringify({
    schemaVersion: 2,
    mediaType: OCI_MANIFEST,
    config: bare('config.v1+json', config),
    layers: layers.map((layer) => bare('layer.v1.tar+gzip', layer)),
  });
}

export function parseConfig(text: string): ImageConfig {
  const { os, architecture, config } = parseDocument(configSchema, text, 'config');
  if (os !== 'linux' || architecture !== 'amd64') throw wrongPlatform([`${os}/${architecture}`]);
  const result = {
    entrypoint: config?.Entrypoint ?? [],
    cmd: config?.Cmd ?? [],
    env: config?.Env ?? [],
    user: config?.User ?? '',
    workdir: config?.WorkingDir ?? '',
  };
  const values = Object.values(result).flat();
  if (values.some((value) => value.includes('\0'))) throw badImage('its command, environment or user holds a NUL');
  if (Buffer.byteLength(values.join('\0')) > MAX_RUN_CONFIG_BYTES) {
    throw badImage('its command and environment are longer than 128Ki');
  }
  return result;
}
