import { createReadStream } from 'node:fs';
import { stat } from 'node:fs/promises';
import { jetstream, jetstreamManager } from '@nats-io/jetstream';
import { type ObjectInfo, type ObjectStore, Objm, StorageType } from '@nats-io/obj';
import type { NatsConnection } from '@nats-io/transport-node';
import { messageOf, WeftError } from '../resources/errors.js';
import type { Blob } from '../resources/image-source.js';
import { MiB } from '../resources/quantity.js';
import { randomId } from '../runtime/secrets.js';
import { pause } from '../runtime/waiting.js';
import { MAKE_STREAM_MS, type Nats } from './connection.js';
import { findObject, metaSubjectOf } from './direct-read.js';
import { BLOB_BUCKET, BLOB_STREAM, isStoreFull } from './streams.js';

/**
 * A blob is the objects PROJECT/ID/0, 1 and so on, each of this size but the last. An object is read whole, to check
 * it, and one that fails half-way is cheap to try again.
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

function full(): WeftError {
  return new WeftError('store_full', 'the blob store is full: remove images, or raise nats.storage on every appliance');
}

function within<Result>(work: Promise<Result>): Promise<Result> {
  const over = new AbortController();
  const late = pause(ATTEMPT_MS, over.signal).then(() => Promise.reject(new Error('no answer in time')));
  return Promise.race([work, late]).finally(() => over.abort());
}

async function* inParts(data: AsyncIterable<Uint8Array>): AsyncGenerator<Uint8Array> {
  let part = Buffer.allocUnsafe(PART_BYTES);
  let filled = 0;
  for await (const chunk of data) {
    for (let taken = 0; taken < chunk.length; ) {
      const piece = chunk.subarray(taken, taken + PART_BYTES - filled);
      part.set(piece, filled);
      filled += piece.length;
      taken += piece.length;
      if (filled < PART_BYTES) continue;
      yield part;
      part = Buffer.allocUnsafe(PART_BYTES);
      filled = 0;
    }
  }
  if (filled > 0) yield part.subarray(0, filled);
}

/**
 * A deleted object leaves a marker, which every `list` would read for ever. A `list` that has counted the marker, and
 * not yet got it, waits in vain and is tried again.
 */
async function dropMarker(connection: NatsConnection, name: string): Promise<void> {
  const { streams } = await jetstreamManager(connection, { checkAPI: false });
  const last = await streams.getMessage(BLOB_STREAM, { last_by_subj: metaSubjectOf(name) });
  // The object may have been written again meanwhile.
  if (last?.json<ObjectInfo>().deleted) await streams.deleteMessage(BLOB_STREAM, last.seq, false);
}

/** Large things, replicated to every DC. An id never stands for other bytes. */
export class BlobStore {
  readonly #buckets = new WeakMap<NatsConnection, Promise<ObjectStore>>();

  constructor(private readonly nats: Nats) {}

  /** Makes the bucket, which takes every DC. From then on two are enough. */
  async prepare(): Promise<void> {
    await this.#try(async () => {});
  }

  async write(project: string, file: string, signal: AbortSignal): Promise<Blob> {
    const blob = { project, id: randomId(), bytes: (await stat(file)).size };
    await this.put(blob, createReadStream(file, { signal, highWaterMark: MiB }));
    return blob;
  }

  /** Writes a blob under the id that it has elsewhere. `data` may come in chunks of any size. It is safe to repeat. */
  async put({ project, id, bytes }: Blob, data: AsyncIterable<Uint8Array>): Promise<void> {
    const wrongSize = (): WeftError => new WeftError('invalid', `blob ${project}/${id} does not have ${bytes} bytes`);
    let written = 0;
    for await (const part of inParts(data)) {
      // So that a stream that ends early cannot replace a whole part with a short one.
      if (part.length !== Math.min(PART_BYTES, bytes - written)) throw wrongSize();
      const name = `${project}/${id}/${written / PART_BYTES}`;
      const done = await this.nats.room.take('blob', part.length);
      if (!done) throw full();
      await this.#try((bucket) => bucket.putBlob({ name }, part)).finally(done);
      written += part.length;
    }
    if (written !== bytes) throw wrongSize();
  }

  async *read({ project, id, bytes }: Blob): AsyncGenerator<Uint8Array> {
    for (let part = 0; part * PART_BYTES < bytes; part++) {
      yield await this.#retry(async (connection) => {
        const read = await findObject(connection, `${project}/${id}/${part}`);
        // A member that is catching up may not have it yet.
        if (!read) throw new Error('a part of the archive is missing; if that lasts, import the image again');
        return read();
      });
    }
  }

  /** Whether its last part is there, which is written last. Like `read`, it needs no quorum. */
  async has({ project, id, bytes }: Blob): Promise<boolean> {
    const last = `${project}/${id}/${Math.ceil(bytes / PART_BYTES) - 1}`;
    return (await this.#retry((connection) => findObject(connection, last))) !== undefined;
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

  /**
   * Leaves a blob that was written again since it was listed: a chart's archive has the same id each time.
   * NATS has no conditional delete, so a write in the moment between the check and the delete is still lost.
   */
  async remove({ parts, writtenAt }: StoredBlob): Promise<void> {
    for (const name of parts) {
      const isGone = await this.#try(async (bucket) => {
        const now = await bucket.info(name);
        if (now && !now.deleted && Date.parse(now.mtime) > writtenAt) return false;
        await bucket.delete(name);
        return true;
      });
      if (!isGone) return;
      await this.#retry((connection) => dropMarker(connection, name));
    }
  }

  async #open(connection: NatsConnection): Promise<ObjectStore> {
    const options = { storage: StorageType.File, replicas: this.nats.servers.length };
    const stores = (timeout: number): Objm => new Objm(jetstream(connection, { timeout }));
    return stores(3000)
      .open(BLOB_BUCKET)
      .catch(async (error) => {
        if (!this.nats.makesStreams || !/not found/.test(messageOf(error))) throw error;
        await stores(MAKE_STREAM_MS).create(BLOB_BUCKET, options);
        return stores(3000).open(BLOB_BUCKET);
      });
  }

  #bucket(connection: NatsConnection): Promise<ObjectStore> {
    const bucket = this.#buckets.get(connection) ?? this.#open(connection);
    if (!this.#buckets.has(connection)) bucket.catch(() => this.#buckets.delete(connection));
    this.#buckets.set(connection, bucket);
    return bucket;
  }

  #try<Result>(work: (bucket: ObjectStore) => Promise<Result>): Promise<Result> {
    return this.#retry((connection) => this.#bucket(connection).then(work));
  }

  async #retry<Result>(work: (connection: NatsConnection) => Promise<Result>): Promise<Result> {
    const deadline = performance.now() + PATIENCE_MS;
    const unavailable = (error: unknown): WeftError =>
      new WeftError('unavailable', `the blob store (NATS) does not answer: ${messageOf(error)}`);
    for (;;) {
      const connection = await this.nats.connection().catch((error) => Promise.reject(unavailable(error)));
      try {
        return await within(work(connection));
      } catch (error) {
        if (isStoreFull(error)) throw full();
        if (performance.now() > deadline) throw unavailable(error);
        await pause(250);
      }
    }
  }
}
