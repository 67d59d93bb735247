// Reads an object from whichever member has it. The library's way takes a consumer, which needs a quorum, and which
// NATS may place on a member that is down.

import { createHash } from 'node:crypto';
import { jetstreamManager } from '@nats-io/jetstream';
import type { NatsConnection } from '@nats-io/transport-node';
import { z } from 'zod';
import { BLOB_BUCKET, BLOB_STREAM } from './streams.js';

const CALL_MS = 3000;

const objectSchema = z.object({
  nuid: z.string(),
  chunks: z.int(),
  digest: z.string().default(''),
  deleted: z.boolean().optional(),
});

function paddedBase64Url(bytes: Buffer): string {
  return bytes.toString('base64').replaceAll('+', '-').replaceAll('/', '_');
}

/** Where the object store describes an object. */
export function metaSubjectOf(name: string): string {
  return `$O.${BLOB_BUCKET}.M.${paddedBase64Url(Buffer.from(name))}`;
}

/** The way to read the object, or undefined if the member that answers does not have it. */
export async function findObject(
  connection: NatsConnection,
  name: string,
): Promise<(() => Promise<Uint8Array>) | undefined> {
  const { direct } = await jetstreamManager(connection, { checkAPI: false, timeout: CALL_MS });
  const meta = await direct.getMessage(BLOB_STREAM, { last_by_subj: metaSubjectOf(name) });
  const object = meta && objectSchema.parse(meta.json());
  if (!object || object.deleted) return undefined;
  return async () => {
    const chunks: Uint8Array[] = [];
    for (let seq = 1; chunks.length < object.chunks; ) {
      const chunk = await direct.getMessage(BLOB_STREAM, { seq, next_by_subj: `$O.${BLOB_BUCKET}.C.${object.nuid}` });
      if (!chunk) break;
      chunks.push(chunk.data);
      seq = chunk.seq + 1;
    }
    const data = Buffer.concat(chunks);
    if (object.digest !== `SHA-256=${paddedBase64Url(createHash('sha256').update(data).digest())}`)
      throw new Error(`${name} does not match its checksum`);
    return data;
  };
}
