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
import { collectionPath, recordSchema } from '../resources/kind.js';
import { nameSchema } from '../resources/names.js';
import { parseDuration, parseSize, roundSize } from '../resources/quantity.js';
import { validate } from '../resources/validation.js';
import { randomId } from '../runtime/secrets.js';
import type { Call, Operation, Reply } from './operation.js';

/** Each takes up to `limits.archive` of this appliance's disk. */
const MOST_UPLOADS = 4;

export function uploadsFolder({ dataDir }: AgentConfig): string {
  return join(dataDir, 'uploads');
}

/** Saves the body, and gives its digest. `check` throws if that many bytes are too many. */
async function receive(
  incoming: IncomingMessage,
  file: string,
  idleMs: number,
  check: (bytes: number) => void,
): Promise<string> {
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
    return `sha256:${hash.digest('hex')}`;
  } catch (error) {
    throw incoming.destroyed ? new WeftError('bad_request', 'the body was cut off') : error;
  } finally {
    clearTimeout(idle);
    await output.close();
  }
}

async function importImage(call: Call): Promise<Reply> {
  const { project = '', name, incoming, outgoing } = call;
  const { config, blobs, tools, view } = call.services;
  const { archive, projectBlobs, requestTime } = config.limits;
  validate(z.object({ name: nameSchema }), { name });
  requireProject(view, project);
  call.takeTime();
  const usedBytes = (await blobs.list()).reduce((sum, blob) => sum + (blob.project === project ? blob.bytes : 0), 0);
  const check = (bytes: number): void => {
    if (bytes > parseSize(archive))
      throw new WeftError(
        'too_large',
        `the archive is larger than the limit of ${archive}: push the image to a registry instead`,
      );
    if (usedBytes + bytes > parseSize(projectBlobs))
      throw new WeftError(
        'quota_exceeded',
        `project ${project} may store ${projectBlobs} of images, and has ${roundSize(usedBytes)}: remove some, and allow ten minutes for that to count`,
      );
  };
  const left = new AbortController();
  outgoing.on('close', () => left.abort());
  const file = join(uploadsFolder(config), randomId());
  await mkdir(uploadsFolder(config), { recursive: true, mode: 0o700 });
  try {
    const digest = await receive(incoming, file, parseDuration(requestTime), check);
    await checkArchive(file, tools, left.signal);
    const source = { digest, blob: await blobs.write(project, file, left.signal) };
    return await call.write(
      { op: 'import-image', project, name, digest },
      { pins: { [pinKey({ kind: imageKind.name, project, name })]: { source } } },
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
