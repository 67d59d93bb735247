import { stat } from 'node:fs/promises';
import { posix } from 'node:path';
import { text } from 'node:stream/consumers';
import { z } from 'zod';
import { WeftError } from '../resources/errors.js';
import { withDeadline } from '../runtime/deadline.js';
import { compressionOf, type Extent, type PackedImage, readExtent } from './layer-reader.js';
import { candidatesIn, findManifest, MAX_DOCUMENT_BYTES, MAX_LAYERS, parseConfig, parseDocument } from './manifests.js';
import { badImage } from './messages.js';
import { quoteName, readTar } from './tar-reader.js';

const CHECK_MS = 600_000;
const MAX_ENTRIES = 10_000;
const WRAP_IT =
  'If it is a root file system, as from "docker export", import what "skopeo copy tarball:FILE oci:FOLDER" makes of it';
const EXPECTED_NAME =
  /^(index\.json|manifest\.json|blobs\/sha256\/[0-9a-f]{64}|(sha256:)?[0-9a-f]{64}(\.json|\.tar|\.tar\.gz|\/layer\.tar)?)$/;

const savedImagesSchema = z.array(
  z.object({ Config: z.string(), Layers: z.array(z.string()).max(MAX_LAYERS).nullish() }),
);

/**
 * Checks that `file` is an OCI layout or a `docker save` archive with one linux/amd64 image.
 * Its layers must be there, but are not looked into.
 */
export async function checkArchive(file: string, signal: AbortSignal): Promise<void> {
  const late = new WeftError('unavailable', 'checking the archive took too long: try again');
  await withDeadline(signal, CHECK_MS, late, (signal) => openArchive(file, signal));
}

export async function openArchive(file: string, signal: AbortSignal): Promise<PackedImage> {
  const members = await listMembers(file, signal);
  const member = (name: string): Extent => {
    const extent = members.get(posix.normalize(name));
    if (!extent) throw badImage(`the archive lacks ${quoteName(name)}. Save it again, for linux/amd64`);
    return extent;
  };
  const read = (name: string): Promise<string> => {
    if (member(name).bytes > MAX_DOCUMENT_BYTES) throw badImage(`${quoteName(name)} in the archive is too large`);
    return text(readExtent(member(name), signal));
  };
  const blob = (digest: string): string => `blobs/${digest.replace(':', '/')}`;

  // Docker 25 writes both. Its index may name platforms that it did not save, and manifest.json only what it did.
  if (members.has('manifest.json')) {
    const saved = parseDocument(savedImagesSchema, await read('manifest.json'), 'manifest.json');
    const [image] = saved;
    const count = new Set(saved.map(({ Config }) => Config)).size;
    if (!image || count > 1) throw notOneImage(count);
    return { config: parseConfig(await read(image.Config)), layers: (image.Layers ?? []).map(member) };
  }
  if (!members.has('index.json')) {
    throw badImage(`the archive is neither an OCI layout nor from "docker save". ${WRAP_IT}`);
  }
  const index = await read('index.json');
  const count = new Set(candidatesIn(index)?.map(({ digest }) => digest)).size;
  if (count !== 1) throw notOneImage(count);
  const { config, layers } = await findManifest(index, (digest) => read(blob(digest)));
  return {
    config: parseConfig(await read(blob(config.digest))),
    layers: layers.map(({ digest }) => member(blob(digest))),
  };
}

function notOneImage(count: number): WeftError {
  return badImage(`the archive holds ${count} images. Save exactly one`);
}

async function listMembers(file: string, signal: AbortSignal): Promise<Map<string, Extent>> {
  const whole = { file, start: 0, bytes: (await stat(file)).size };
  const compression = await compressionOf(whole, signal);
  if (compression) throw badImage(`the archive is compressed with ${compression}. Decompress it first`);
  const members = new Map<string, Extent>();
  const links = new Map<string, string>();
  let entries = 0;
  await readTar(readExtent(whole, signal), 'the archive', ({ header, start }) => {
    if (++entries > MAX_ENTRIES) throw badImage(`the archive has too many files to be an image. ${WRAP_IT}`);
    const name = posix.normalize(header.name);
    if (!EXPECTED_NAME.test(name)) return;
    if (header.type === 'file') members.set(name, { file, start, bytes: header.size });
    // `docker save` stores a repeated layer as a link. It is looked up among the members, never on the host.
    if ((header.type === 'symlink' || header.type === 'link') && header.linkname?.length < 256) {
      links.set(name, posix.join(header.type === 'link' ? '.' : posix.dirname(name), header.linkname));
    }
  });
  for (const [name, target] of links) {
    const extent = members.get(target);
    if (extent && !members.has(name)) members.set(name, extent);
  }
  return members;
}
