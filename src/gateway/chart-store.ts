// Charts in the blob store. They have no records: a function or a task keeps its own, and any other is collected.

import { Readable } from 'node:stream';
import { buffer } from 'node:stream/consumers';
import type { BlobStore } from '../jetstream/blob-store.js';
import { digestOf } from '../oci/manifests.js';
import type { AgentConfig } from '../resources/config.js';
import { WeftError } from '../resources/errors.js';
import type { Blob } from '../resources/image-source.js';
import { randomId, sha256 } from '../runtime/secrets.js';
import { checkBlobRoom } from './uploads.js';

interface Archive {
  digest: string;
  blob: Blob;
}

/** Of one project. With `uid`, a later project of the same name finds none of its archives. */
export class ChartStore {
  constructor(
    private readonly services: { blobs: BlobStore; config: AgentConfig },
    private readonly project: string,
    private readonly uid: string,
  ) {}

  async keep(data: Uint8Array, id = randomId()): Promise<Blob> {
    const { project, services } = this;
    const others = (await services.blobs.list()).filter((blob) => blob.project === project && blob.id !== id);
    checkBlobRoom(services.config.limits, project, others, data.length);
    const blob = { project, id, bytes: data.length };
    await services.blobs.put(blob, Readable.from([data]));
    return blob;
  }

  async keepArchive(data: Uint8Array): Promise<Archive> {
    const digest = digestOf(data);
    return { digest, blob: await this.keep(data, this.#idOf(digest)) };
  }

  /** An archive that is not `fresh` may be collected at any moment, unless something uses it. */
  async findArchive(digest: string): Promise<{ blob: Blob; fresh: boolean }> {
    const { project } = this;
    const found = (await this.services.blobs.list()).find(({ id }) => id === this.#idOf(digest));
    if (found)
      return { blob: { project, id: found.id, bytes: found.bytes }, fresh: Date.now() - found.writtenAt < 60_000 };
    throw new WeftError(
      'invalid',
      `project ${project} has no such archive, and keeps an unused one for ten minutes only: use "weft chart upload"`,
    );
  }

  read(blob: Blob): Promise<Buffer> {
    return buffer(this.services.blobs.read(blob));
  }

  #idOf(digest: string): string {
    return sha256(`${this.uid} ${digest}`).slice(0, 20);
  }
}
