import { open } from 'node:fs/promises';
import { jetstream } from '@nats-io/jetstream';
import { type ObjectStore, Objm, StorageType } from '@nats-io/obj';
import type { NatsConnection } from '@nats-io/transport-node';
import { messageOf, WeftError } from '../resources/errors.js';
import type { Blob } from '../resources/image-source.js';
import { MiB } from '../resources/quantity.js';
import { randomId } from '../runtime/secrets.js';
import { pause } from '../runtime/waiting.js';
import type { Nats } from './connection.js';

const BUCKET = 'weft-blobs-v1';
/**
 * A blob is the objects PROJECT/ID/0, 1 and so on, each of this size but the last. The library reads an object
 * without regard for a slow reader, and one that fails half-way is cheap to try again.
 */
const PART_BYTES = 4 * MiB;
const ATTEMPT_MS = 10_000;
/** A stream takes up to 7 s to get a new leader. */
const PATIENCE_MS = 20_000;

export interface StoredBlob extends Blob {
  /** When its latest part was written, in milliseconds since 1970. */
  writtenAt: number;
  parts: string[];
}

function within<Result>(work: Promise<Result>): Promise<Result> {
  const over = new AbortController();
  const late = pause(ATTEMPT_MS, over.signal).then(() => Promise.reject(new Error('no answer in time')));
  return Promise.race([work, late]).finally(() => over.abort());
}

/** Large things, replicated to every DC. A blob is written once, under an id that is never used again. */
export class BlobStore {
  readonly #buckets = new WeakMap<NatsConnection, ObjectStore>();

  constructor(private readonly nats: Nats) {}

  /** Makes the bucket, which takes every DC. From then on two are enough. */
  async prepare(): Promise<void> {
    await this.#try(async () => {});
  }

  async write(project: string, file: string, signal: AbortSignal): Promise<Blob> {
    const blob = { project, id: randomId(), bytes: 0 };
    const source = await open(file, 'r');
    try {
      for (let part = 0; ; part++) {
        signal.throwIfAborted();
        const { buffer, bytesRead } = await source.read(Buffer.allocUnsafe(PART_BYTES), 0, PART_BYTES, blob.bytes);
        if (bytesRead === 0) return blob;
        await this.#try((bucket) =>
          bucket.putBlob({ name: `${project}/${blob.id}/${part}` }, buffer.subarray(0, bytesRead)),
        );
        blob.bytes += bytesRead;
      }
    } finally {
      await source.close();
    }
  }

  async *read({ project, id, bytes }: Blob): AsyncGenerator<Uint8Array> {
    for (let part = 0; part * PART_BYTES < bytes; part++) {
      yield await this.#try(async (bucket) => {
        const data = await bucket.getBlob(`${project}/${id}/${part}`);
        // A member that is catching up may not have it yet.
        if (!data) throw new Error('a part of the archive is missing; if that lasts, import the image again');
        return data;
      });
    }
  }

  async list(): Promise<StoredBlob[]> {
    const blobs = new Map<string, StoredBlob>();
    for (const { name, size, mtime } of await this.#try((bucket) => bucket.list())) {
      const [project = '', id = ''] = name.split('/');
      const blob = blobs.get(id) ?? { project, id, bytes: 0, writtenAt: 0, parts: [] };
      blob.bytes += size;
      blob.writtenAt = Math.max(blob.writtenAt, Date.parse(mtime));
      blob.parts.push(name);
      blobs.set(id, blob);
    }
    return [...blobs.values()];
  }

  async remove({ parts }: StoredBlob): Promise<void> {
    for (const name of parts) await this.#try((bucket) => bucket.delete(name));
  }

  async #bucket(connection: NatsConnection): Promise<ObjectStore> {
    const options = { storage: StorageType.File, replicas: this.nats.servers.length };
    const bucket =
      this.#buckets.get(connection) ??
      (await new Objm(jetstream(connection, { timeout: 3000 })).create(BUCKET, options));
    this.#buckets.set(connection, bucket);
    return bucket;
  }

  async #try<Result>(work: (bucket: ObjectStore) => Promise<Result>): Promise<Result> {
    const deadline = performance.now() + PATIENCE_MS;
    const unavailable = (error: unknown): WeftError =>
      new WeftError('unavailable', `the blob store (NATS) does not answer: ${messageOf(error)}`);
    for (;;) {
      const connection = await this.nats.connection().catch((error) => Promise.reject(unavailable(error)));
      try {
        return await within(this.#bucket(connection).then(work));
      } catch (error) {
        if (/insufficient (storage )?resources|resource limits exceeded/.test(messageOf(error)))
          throw new WeftError(
            'store_full',
            'the blob store is full: remove images, or raise nats.storage on every appliance',
          );
        if (performance.now() > deadline) throw unavailable(error);
        await pause(250);
      }
    }
  }
}
