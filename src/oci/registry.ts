import { mkdtemp, readFile, rm, stat } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { WeftError } from '../resources/errors.js';
import type { RegistryReference } from '../resources/image-reference.js';
import type { RegistryAccess } from '../resources/image-source.js';
import { roundSize } from '../resources/quantity.js';
import { withDeadline } from '../runtime/deadline.js';
import { Outbound } from '../runtime/outbound.js';
import type { PackedImage } from './layer-reader.js';
import {
  bareManifest,
  candidatesIn,
  type Descriptor,
  digestOf,
  findManifest,
  MAX_DOCUMENT_BYTES,
  parseConfig,
  parseManifest,
} from './manifests.js';
import { badImage, tooLarge } from './messages.js';
import { type Skopeo, type SkopeoOptions, withSkopeo } from './skopeo.js';

const RESOLVE_MS = 30_000;

/**
 * The digest of the top-level manifest or index. The registry is asked even for a reference with a digest,
 * because that proves access.
 */
export function resolveDigest(
  reference: RegistryReference,
  access: RegistryAccess,
  tools: { skopeo: string },
  signal: AbortSignal,
  outbound = new Outbound(),
): Promise<string> {
  const late = new WeftError('registry_unreachable', `${reference.host} did not answer in ${RESOLVE_MS / 1000} s`);
  return withDeadline(signal, RESOLVE_MS, late, async (signal) => {
    const home = await mkdtemp(join(tmpdir(), 'weft-resolve-'));
    try {
      return await withSkopeo({ reference, access, outbound, skopeo: tools.skopeo, home, signal }, async (skopeo) => {
        const bytes = await readManifest(skopeo, reference);
        if (!candidatesIn(bytes.toString())) parseManifest(bytes.toString());
        return digestOf(bytes);
      });
    } finally {
      await rm(home, { recursive: true, force: true });
    }
  });
}

export async function readManifest(
  skopeo: Skopeo,
  { tag = 'latest', digest }: Partial<RegistryReference>,
): Promise<Buffer> {
  let received = 0;
  skopeo.relay.onBytes = (count) => {
    received += count;
    if (received > MAX_DOCUMENT_BYTES) throw badImage('its manifest is too large');
  };
  const bytes = await skopeo.readManifest(digest ? `@${digest}` : `:${tag}`);
  if (digest && digestOf(bytes) !== digest) throw badImage(`the registry's manifest does not match ${digest}`);
  return bytes;
}

interface PullOptions extends SkopeoOptions {
  digest: string;
  maxBytes: number;
  needRoom(bytes: number): Promise<void>;
  onProgress(text: string): void;
}

/** Fetches the image's blobs into `home`. */
export function pullImage(options: PullOptions): Promise<PackedImage> {
  const { digest, home, maxBytes, onProgress } = options;
  return withSkopeo(options, async (skopeo) => {
    onProgress('reading the manifest');
    const read = async (digest: string): Promise<string> => (await readManifest(skopeo, { digest })).toString();
    const manifest = await findManifest(await read(digest), read);
    const total = manifest.layers.reduce((sum, { size }) => sum + size, manifest.config.size);
    if (total > maxBytes) throw tooLarge(maxBytes);
    // Beside the layers come tokens, and the config more than once.
    const mostBytes = total + 3 * MAX_DOCUMENT_BYTES;
    await options.needRoom(mostBytes);

    let received = 0;
    skopeo.relay.onBytes = (count, isBlob) => {
      received += count;
      if (received > mostBytes) throw badImage('the registry sends more than its manifest says');
      if (isBlob) onProgress(`pulling ${roundSize(Math.min(received, total))} of ${roundSize(total)}`);
    };
    const dir = join(home, 'blobs');
    await skopeo.copy(skopeo.relay.offer(bareManifest(manifest)), dir);

    const extentOf = async ({ digest }: Descriptor) => {
      const file = join(dir, digest.slice('sha256:'.length));
      return { file, start: 0, bytes: (await stat(file)).size };
    };
    const config = await extentOf(manifest.config);
    if (config.bytes > MAX_DOCUMENT_BYTES) throw badImage('its config is too large');
    return {
      config: parseConfig(await readFile(config.file, 'utf8')),
      layers: await Promise.all(manifest.layers.map(extentOf)),
    };
  });
}
