import { createReadStream, existsSync } from 'node:fs';
import { open, realpath, stat } from 'node:fs/promises';
import { join } from 'node:path';
import { pipeline } from 'node:stream';
import { createGunzip } from 'node:zlib';
import { messageOf, WeftError } from '../../resources/errors.js';
import { imageKind } from '../../resources/image.js';
import { roundSize } from '../../resources/quantity.js';
import { type Globals, openContext } from '../context.js';
import { printRecord } from '../output.js';
import { packPath } from '../tar-files.js';
import { progressLines } from '../terminal.js';

/** The way to read `path` as an uncompressed tar, as often as need be. */
async function archiveAt(path: string): Promise<() => AsyncIterable<Uint8Array>> {
  const stats = await stat(path);
  if (stats.isDirectory()) {
    if (!existsSync(join(path, 'index.json'))) throw new Error('a folder must be an OCI layout, with an index.json');
    const folder = await realpath(path);
    return () => packPath(folder, '.');
  }
  if (!stats.isFile()) throw new Error('it must be a file or a folder, since a retry reads it again');
  const file = await open(path);
  const { buffer } = await file.read(Buffer.alloc(2), 0, 2, 0).finally(() => file.close());
  return () =>
    buffer.readUInt16BE() === 0x1f8b
      ? pipeline(createReadStream(path), createGunzip(), () => {})
      : createReadStream(path);
}

export async function importImage(options: Globals, name: string, path: string): Promise<void> {
  const unreadable = (error: unknown): WeftError =>
    new WeftError('environment', `cannot import ${path}: ${messageOf(error)}`);
  const read = await archiveAt(path).catch((error) => Promise.reject(unreadable(error)));
  const { client, project } = await openContext(options);
  const progress = progressLines();
  async function* withProgress(): AsyncGenerator<Uint8Array> {
    let bytes = 0;
    try {
      for await (const chunk of read()) {
        bytes += chunk.length;
        progress(`Uploading ${path}`, roundSize(bytes));
        yield chunk;
      }
    } catch (error) {
      throw unreadable(error);
    }
    progress('Checking it, and storing it in the cluster');
  }
  printRecord(options.output, imageKind, await client.images(project).import(name, withProgress));
}
