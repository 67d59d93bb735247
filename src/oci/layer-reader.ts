import { createReadStream } from 'node:fs';
import { Readable } from 'node:stream';
import { buffer } from 'node:stream/consumers';
import { pipeline } from 'node:stream/promises';
import { createGunzip } from 'node:zlib';
import { codeOf } from '../resources/errors.js';
import type { ImageConfig } from '../resources/image-source.js';
import { startChild } from '../runtime/child.js';
import { damaged } from './tar-reader.js';

const CHUNK_BYTES = 256 * 1024;

/** A run of bytes in a file. An archive's members are read in place, so nothing of it is ever extracted. */
export interface Extent {
  file: string;
  start: number;
  bytes: number;
}

export interface PackedImage {
  config: ImageConfig;
  /** Lowest first. */
  layers: Extent[];
}

export function readExtent({ file, start, bytes }: Extent, signal: AbortSignal): Readable {
  signal.throwIfAborted();
  if (bytes === 0) return Readable.from([]);
  return createReadStream(file, { start, end: start + bytes - 1, highWaterMark: CHUNK_BYTES, signal });
}

export async function compressionOf(extent: Extent, signal: AbortSignal): Promise<'gzip' | 'zstd' | undefined> {
  const magic = (await buffer(readExtent({ ...extent, bytes: Math.min(4, extent.bytes) }, signal))).toString('hex');
  if (magic.startsWith('1f8b08')) return 'gzip';
  // A zstd stream may also begin with a skippable frame.
  return /^(28b52ffd|5.2a4d18)$/.test(magic) ? 'zstd' : undefined;
}

/** The layer's plain tar. Media types are often wrong, so the first bytes say how it is compressed. */
export async function* readLayer(
  layer: Extent,
  what: string,
  zstd: string,
  signal: AbortSignal,
): AsyncGenerator<Uint8Array> {
  const compression = await compressionOf(layer, signal);
  if (!compression) return yield* readExtent(layer, signal);

  if (compression === 'gzip') {
    const gunzip = createGunzip({ chunkSize: CHUNK_BYTES });
    // A failure to read destroys `gunzip`, and is thrown from there.
    pipeline(readExtent(layer, signal), gunzip, { signal }).catch(() => {});
    try {
      return yield* gunzip;
    } catch (error) {
      throw String(codeOf(error)).startsWith('Z_') ? damaged(what, error) : error;
    }
  }

  const child = startChild([zstd, '--decompress', '--stdout', '--quiet'], { signal });
  try {
    // Input that is cut short makes zstd fail.
    pipeline(readExtent(layer, signal), child.stdin).catch(() => {});
    yield* child.stdout;
    const complaint = await child.ended;
    if (complaint !== undefined) throw damaged(what, complaint);
  } finally {
    child.kill();
    await child.ended;
  }
}
