import { createHash } from 'node:crypto';
import { chmod, open } from 'node:fs/promises';
import { join } from 'node:path';
import { WeftError } from '../resources/errors.js';
import type { ImageConfig, ImageSource, RegistryAccess } from '../resources/image-source.js';
import { roundSize } from '../resources/quantity.js';
import { unlessAborted, withDeadline } from '../runtime/deadline.js';
import { syncPath } from '../runtime/files.js';
import type { Outbound } from '../runtime/outbound.js';
import { openArchive } from './archive.js';
import { type FlattenOptions, flatten } from './flatten.js';
import type { PackedImage } from './layer-reader.js';
import { badImage, tooLarge } from './messages.js';
import { pullImage } from './registry.js';

const BUILD_MS = 2 * 3_600_000;
const BLOB_IDLE_MS = 120_000;

interface BuildOptions extends FlattenOptions {
  tools: { skopeo: string; mksquashfs: string; zstd: string };
  source: ImageSource;
  access: RegistryAccess;
  outbound: Outbound;
  openBlob(signal: AbortSignal): AsyncIterable<Uint8Array>;
  /** An empty folder, which the caller removes. */
  work: string;
}

/** Fetches an image and writes its root file system to `disk`. */
export function buildDisk(disk: string, given: BuildOptions): Promise<ImageConfig> {
  const late = new WeftError('registry_unreachable', 'fetching and unpacking the image took over 2 hours');
  return withDeadline(given.signal, BUILD_MS, late, async (signal) => {
    const options = { ...given, signal };
    const { source, tools, work } = options;
    const { config, layers } = source.registry
      ? await pullImage({
          ...options,
          reference: source.registry,
          digest: source.digest,
          skopeo: tools.skopeo,
          home: work,
        })
      : await fetchArchive(options);
    await flatten(layers, disk, options);
    await chmod(disk, 0o644);
    await syncPath(disk);
    return config;
  });
}

async function fetchArchive(options: BuildOptions): Promise<PackedImage> {
  const { source, maxBytes, signal } = options;
  const total = source.blob?.bytes ?? 0;
  if (total > maxBytes) throw tooLarge(maxBytes);
  await options.needRoom(total);
  const file = join(options.work, 'archive.tar');
  const mismatch = badImage('the stored archive does not match its digest. Import it again');
  const stalled = new WeftError('unavailable', 'the blob store stopped sending the image');
  const hash = createHash('sha256');
  const done = new AbortController();
  const output = await open(file, 'wx', 0o600);
  let chunks: AsyncIterator<Uint8Array> | undefined;
  try {
    const iterator = options.openBlob(done.signal)[Symbol.asyncIterator]();
    chunks = iterator;
    for (let received = 0; ; ) {
      const next = await withDeadline(signal, BLOB_IDLE_MS, stalled, (signal) =>
        unlessAborted(iterator.next(), signal),
      );
      if (next.done) break;
      received += next.value.length;
      if (received > total) throw mismatch;
      hash.update(next.value);
      await output.writeFile(next.value);
      options.onProgress(`pulling ${roundSize(received)} of ${roundSize(total)}`);
    }
  } finally {
    done.abort();
    // Not waited for: a source that has stalled would never answer.
    chunks?.return?.().catch(() => {});
    await output.close();
  }
  if (`sha256:${hash.digest('hex')}` !== source.digest) throw mismatch;
  return openArchive(file, signal);
}
