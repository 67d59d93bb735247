// Bodies that are not JSON, and are taken as they come.
import { mkdir, open } from 'node:fs/promises';
import type { IncomingMessage } from 'node:http';
import { dirname, join } from 'node:path';
import type { AgentConfig } from '../resources/config.js';
import { codeOf, WeftError } from '../resources/errors.js';
import type { Blob } from '../resources/image-source.js';
import { parseSize, roundSize } from '../resources/quantity.js';

export function uploadsFolder({ dataDir }: AgentConfig): string {
  return join(dataDir, 'uploads');
}

/** With `idleMs`, a caller that is silent so long loses its connection. The time that the reader takes does not count. */
export async function* chunksOf(incoming: IncomingMessage, idleMs?: number): AsyncGenerator<Buffer> {
  const watch = (): NodeJS.Timeout | undefined =>
    idleMs ? setTimeout(() => incoming.destroy(), idleMs).unref() : undefined;
  let idle = watch();
  try {
    for await (const chunk of incoming.iterator({ destroyOnReturn: false })) {
      clearTimeout(idle);
      yield chunk;
      idle = watch();
    }
  } catch {
    throw new WeftError('bad_request', 'the body was cut off');
  } finally {
    clearTimeout(idle);
  }
}

/** Makes `file`, for `fill` to append to. Whoever calls this removes it, after a failure too. */
export async function fillFile<Result>(
  file: string,
  fill: (append: (chunk: Buffer) => Promise<void>) => Promise<Result>,
): Promise<Result> {
  try {
    await mkdir(dirname(file), { recursive: true, mode: 0o700 });
    const output = await open(file, 'wx', 0o600);
    return await fill((chunk) => output.appendFile(chunk)).finally(() => output.close());
  } catch (error) {
    throw codeOf(error) === 'ENOSPC' ? new WeftError('store_full', "this appliance's data disk is full") : error;
  }
}

/** `stored` are the project's own. */
export function checkBlobRoom(
  { projectBlobs }: AgentConfig['limits'],
  project: string,
  stored: readonly Blob[],
  bytes: number,
): void {
  const usedBytes = stored.reduce((sum, blob) => sum + blob.bytes, 0);
  if (usedBytes + bytes > parseSize(projectBlobs))
    throw new WeftError(
      'quota_exceeded',
      `project ${project} may store ${projectBlobs} of images and results, and has ${roundSize(usedBytes)}: remove some, and allow ten minutes for that to count`,
    );
}
