// The streams that Weft keeps in NATS, whose names are part of the stored format, and NATS's errors about them.

import { JetStreamApiCodes, JetStreamApiError } from '@nats-io/jetstream';
import { messageOf } from '../resources/errors.js';

export const BLOB_BUCKET = 'weft-blobs-v1';
/** The object store keeps a bucket in a stream of this name. */
export const BLOB_STREAM = `OBJ_${BLOB_BUCKET}`;

export const BUFFER_STREAMS = ['queue', 'calls', 'bodies', 'results'] as const;
export type Stream = (typeof BUFFER_STREAMS)[number];

export const nameOf = (stream: Stream): string => `weft-${stream}-v1`;
export const prefixOf = (stream: Stream): string => `weft.v1.${stream}.`;

export function apiCodeOf(error: unknown): number | undefined {
  return error instanceof JetStreamApiError ? error.code : undefined;
}

export function isStreamMissing(error: unknown): boolean {
  return apiCodeOf(error) === JetStreamApiCodes.StreamNotFound;
}

export function isStoreFull(error: unknown): boolean {
  return /insufficient (storage )?resources|resource limits exceeded/.test(messageOf(error));
}
