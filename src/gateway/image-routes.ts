import { createHash } from 'node:crypto';
import { mkdir, open, rm } from 'node:fs/promises';
import type { IncomingMessage } from 'node:http';
import { join } from 'node:path';
import { z } from 'zod';
import { requireProject } from '../control/grants.js';
import { pinKey } from '../control/images.js';
import { checkArchive } from '../oci/archive.js';
import type { AgentConfig } from '../resources/config.js';
import { WeftError } from '../resources/errors.js';
import { imageKind } from '../resources/image.js';
import type { Blob, ImageSource } from '../resources/image-source.js';
import { collectionPath, recordSchema } from '../resources/kind.js';
import { nameSchema } from '../resources/names.js';
import { parseDuration, parseSize } from '../resources/quantity.js';
import { validate } from '../resources/validation.js';
import { randomId } from '../runtime/secrets.js';
import { checkBlobRoom } from './chart-store.js';
import type { Call, Operation, Reply } from './operation.js';

/** Each takes up to `limits.archive` of this appliance's disk. */
const MOST_UPLOADS = 4;

export function uploadsFolder({ dataDir }: AgentConfig): string {
  return join(dataDir, 'uploads');
}

async function receive(
  incoming: IncomingMessage,
  file: string,
  idleMs: number,
  limit: string,
): Promise<{ digest: string; bytes: number }> {
  const check = (bytes: number): void => {
    if (bytes > parseSize(limit))
      throw new WeftError(
        'too_large',
        `the archive is larger than the limit of ${limit}: push the image to a registry instead`,
      );
  };
  check(Number(incoming.headers['content-length'] ?? 0));
  const hash = createHash('sha256');
  const output = await open(file, 'wx', 0o600);
  const idle = setTimeout(() => incoming.destroy(), idleMs);
  let bytes = 0;
  try {
    for await (const chunk of incoming.iterator({ destroyOnReturn: false })) {
      bytes += chunk.length;
      check(bytes);
      hash.update(chunk);
      await output.appendFile(chunk);
      idle.refresh();
    }
    return { digest: `sha256:${hash.digest('hex')}`, bytes };
  } catch (error) {
    throw incoming.destroyed ? new WeftError('bad_request', 'the body was cut off') : error;
  } finally {
    clearTimeout(idle);
    await output.close();
  }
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
  const { archive, requestTime } = config.limits;
  validate(z.object({ name: nameSchema }), { name });
  requireProject(view, project);
  call.takeTime();
  const stored = (await blobs.list()).filter((blob) => blob.project === project);
  const left = new AbortController();
  outgoing.on('close', () => left.abort());
  const file = join(uploadsFolder(config), randomId());
  const store = async (digest: string, bytes: number): Promise<ImageSource> => {
    checkBlobRoom(config.limits, project, stored, bytes);
    await checkArchive(file, left.signal);
    return { digest, blob: await blobs.write(project, file, left.signal) };
  };
  await mkdir(uploadsFolder(config), { recursive: true, mode: 0o700 });
  try {
    const { digest, bytes } = await receive(incoming, file, parseDuration(requestTime), archive);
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
