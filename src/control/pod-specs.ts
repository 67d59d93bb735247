// The blob that holds what the pods of a release run. It is sealed, since a chart's Secrets are in it.

import { json } from 'node:stream/consumers';
import { z } from 'zod';
import type { BlobStore } from '../jetstream/blob-store.js';
import type { Blob } from '../resources/image-source.js';
import { type PodSpec, podSpecSchema } from '../resources/pod.js';
import { type Keyring, seal, unseal } from '../runtime/secrets.js';

const sealedSchema = z.object({ format: z.literal(1), keyId: z.string(), data: z.string() });

export function sealPodSpecs(keyring: Keyring, project: string, specs: readonly PodSpec[]): Buffer {
  return Buffer.from(JSON.stringify({ format: 1, ...seal(keyring, JSON.stringify(specs), `pods/${project}`) }));
}

export async function readPodSpecs(blobs: BlobStore, keyring: Keyring, blob: Blob): Promise<PodSpec[]> {
  const sealed = sealedSchema.parse(await json(blobs.read(blob)));
  return z.array(podSpecSchema).parse(JSON.parse(unseal(keyring, sealed, `pods/${blob.project}`)));
}
