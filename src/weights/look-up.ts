// From a source to the files that it stands for now.

import { invalidField, WeftError } from '../resources/errors.js';
import { MiB } from '../resources/quantity.js';
import { type FoundWeights, fileNameOf, type WeightSource, weightLimits } from '../resources/weights.js';
import { drop, extentOf, type FileServer, nameOf } from './file-server.js';
import { DEFAULT_HUB, listRepository } from './hub.js';

/** Forges make archives as they send them, and so state no size. */
const MOST_COUNTED = 64 * MiB;

/** The URL whose server is asked first. */
export function urlOf({ url, endpoint = DEFAULT_HUB }: WeightSource): string {
  return url ?? endpoint;
}

/** Not by HEAD, which a URL that is signed for GET refuses. */
async function sizeOf(url: URL, server: FileServer, signal: AbortSignal): Promise<number> {
  const probe = await server.get(url, signal, [0, 0]);
  const { total } = extentOf(probe);
  if (total !== undefined || probe.statusCode !== 200) drop(probe);
  if (total !== undefined) return total;
  let bytes = 0;
  for await (const { length } of server.read(probe.statusCode === 200 ? probe : await server.get(url, signal))) {
    bytes += length;
    if (bytes > MOST_COUNTED)
      throw new WeftError('invalid', `${nameOf(url)} has more than 64Mi, so its server must state its size`);
  }
  return bytes;
}

async function filesOf(
  source: WeightSource,
  server: FileServer,
  signal: AbortSignal,
  commit?: string,
): Promise<FoundWeights> {
  const { url, sha256, to } = source;
  if (!url) return listRepository(source, server, signal, commit);
  const path = to ?? fileNameOf(url);
  if (!path) throw invalidField('to', 'is required, since the url does not end in a file name');
  return { files: [{ path, url, bytes: await sizeOf(new URL(url), server, signal), checksum: `sha256:${sha256}` }] };
}

/** An error's field, if it has one, is a field of `source`. A repository is read at `commit`, if that is given. */
export async function lookUp(
  source: WeightSource,
  server: FileServer,
  signal: AbortSignal,
  commit?: string,
): Promise<FoundWeights> {
  const found = await filesOf(source, server, signal, commit);
  const { files } = found;
  const huge = files.find(({ bytes }) => bytes > weightLimits.fileBytes);
  if (huge) throw new WeftError('invalid', `${nameOf(new URL(huge.url))} has more than 4Ti`);
  return source.token ? { ...found, files: files.map((file) => ({ ...file, token: source.token })) } : found;
}
