import { createHash } from 'node:crypto';
import { rm } from 'node:fs/promises';
import { join } from 'node:path';
import { requireProject } from '../control/grants.js';
import { pinKey } from '../control/images.js';
import { checkArchive } from '../oci/archive.js';
import { WeftError } from '../resources/errors.js';
import { imageKind } from '../resources/image.js';
import type { Blob, ImageSource } from '../resources/image-source.js';
import { collectionPath, recordSchema } from '../resources/kind.js';
import { nameSchema } from '../resources/names.js';
import { parseSize } from '../resources/quantity.js';
import { randomId } from '../runtime/secrets.js';
import type { Call, Operation, Reply } from './operation.js';
import { checkedField } from './request-input.js';
import { checkBlobRoom, fillFile, uploadsFolder } from './uploads.js';

/** Each takes up to `limits.archive` of this appliance's disk. */
const MOST_UPLOADS = 4;

function checkSize(bytes: number, limit: string): void {
  if (bytes > parseSize(limit))
    throw new WeftError(
      'too_large',
      `the archive is larger than the limit of ${limit}: push the image to a registry instead`,
    );
}

function receive(
  chunks: AsyncIterable<Buffer>,
  file: string,
  limit: string,
): Promise<{ digest: string; bytes: number }> {
  return fillFile(file, async (append) => {
    const hash = createHash('sha256');
    let bytes = 0;
    for await (const chunk of chunks) {
      bytes += chunk.length;
      checkSize(bytes, limit);
      hash.update(chunk);
      await append(chunk);
    }
    return { digest: `sha256:${hash.digest('hex')}`, bytes };
  });
}

/** The project's own copy of this very archive, if it has one that is whole. */
function twinOf({ services, project = '' }: Call, digest: string, stored: readonly Blob[]): ImageSource | undefined {
  return services.view
    .find('images', 'project', project)
    .map(({ row }) => row.internal.source)
    .find(
      (source) =>
        source.digest === digest &&
        stored.some(({ id, bytes }) => id === source.blob?.id && bytes === source.blob.bytes),
    );
}

async function importImage(call: Call): Promise<Reply> {
  const { project = '', name, incoming, outgoing } = call;
  const { config, blobs, view } = call.services;
  const { archive } = config.limits;
  checkedField('name', nameSchema, name);
  requireProject(view, project);
  checkSize(Number(incoming.headers['content-length'] ?? 0), archive);
  const chunks = call.upload();
  const stored = (await blobs.list()).filter((blob) => blob.project === project);
  const left = new AbortController();
  outgoing.on('close', () => left.abort());
  const file = join(uploadsFolder(config), randomId());
  const store = async (digest: string, bytes: number): Promise<ImageSource> => {
    checkBlobRoom(config.limits, project, stored, bytes);
    await checkArchive(file, left.signal);
    return { digest, blob: await blobs.write(project, file, left.signal) };
  };
  try {
    const { digest, bytes } = await receive(chunks, file, archive);
    const twin = twinOf(call, digest, stored);
    const pin = { source: twin ?? (await store(digest, bytes)), shared: twin !== undefined };
    return await call.write(
      { op: 'import-image', project, name, digest },
      { pins: { [pinKey({ kind: imageKind.name, project, name })]: pin } },
    );
  } finally {
    await rm(file, { force: true });
  }
}

export function imageRoutes(): Operation[] {
  const schema = recordSchema(imageKind);
  const uploading: (string | undefined)[] = [];
  return [
    {
      id: 'importImage',
      tag: imageKind.name,
      method: 'put',
      path: `${collectionPath(imageKind, '{project}')}/{name}/archive`,
      summary: 'Create or replace an image from an uncompressed tar: an OCI layout, or what `docker save` writes',
      access: imageKind.access.write,
      upload: 'application/x-tar',
      answers: { 200: { description: 'Replaced', schema }, 201: { description: 'Created', schema } },
      handle: async (call) => {
        if (
          uploading.length >= MOST_UPLOADS ||
          uploading.filter((each) => each === call.project).length >= MOST_UPLOADS / 2
        )
          throw new WeftError('unavailable', 'this gateway is busy with other imports');
        uploading.push(call.project);
        return importImage(call).finally(() => uploading.splice(uploading.indexOf(call.project), 1));
      },
    },
  ];
}
