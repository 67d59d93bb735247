import { BlobStore, type StoredBlob } from '../jetstream/blob-store.js';
import type { Nats } from '../jetstream/connection.js';
import type { Blob } from '../resources/image-source.js';
import { pollUntil } from '../runtime/waiting.js';

const LAST_USERS_MS = 600_000;

/** False for what an interrupted removal left behind. */
function isWhole({ project, id, parts }: StoredBlob): boolean {
  return parts.every((_, index) => parts.includes(`${project}/${id}/${index}`));
}

/** The blobs of a cluster that grows from one DC to three: in the old standalone store, until they are copied. */
export class GrowingBlobStore extends BlobStore {
  #phase: 'alone' | 'copying' | 'copied' = 'alone';
  readonly #users = { writers: 0, readers: 0 };

  constructor(
    replicated: Nats,
    private readonly old: BlobStore,
    /** Whether all three DCs vote. Until then the config may still go back to one. */
    private readonly hasGrown: () => boolean,
  ) {
    super(replicated);
  }

  get copied(): boolean {
    return this.#phase === 'copied';
  }

  override async put(blob: Blob, data: AsyncIterable<Uint8Array>): Promise<void> {
    if (this.#phase !== 'alone') return super.put(blob, data);
    this.#users.writers++;
    await this.old.put(blob, data).finally(() => this.#users.writers--);
  }

  override async *read(blob: Blob): AsyncGenerator<Uint8Array> {
    if (this.#phase === 'copied') return yield* super.read(blob);
    this.#users.readers++;
    try {
      const isOld = (await this.old.list()).some(({ id }) => id === blob.id);
      yield* isOld ? this.old.read(blob) : super.read(blob);
    } finally {
      this.#users.readers--;
    }
  }

  override async has(blob: Blob): Promise<boolean> {
    if (this.#phase === 'copied') return super.has(blob);
    this.#users.readers++;
    const isOld = await this.old.has(blob).finally(() => this.#users.readers--);
    // Until all three vote, the replicated store has nothing and does not answer.
    return isOld || (this.hasGrown() && super.has(blob));
  }

  override async list(): Promise<StoredBlob[]> {
    if (this.#phase === 'copied') return super.list();
    const [old, replicated] = await Promise.all([this.old.list(), this.#phase === 'alone' ? [] : super.list()]);
    return [...new Map([...replicated, ...old].map((blob) => [blob.id, blob])).values()];
  }

  override remove(blob: StoredBlob): Promise<void> {
    return this.#phase === 'alone' ? this.old.remove(blob) : super.remove(blob);
  }

  /** Returns true once the old store is no longer needed. It can be repeated after any failure. */
  async carryOver(signal: AbortSignal): Promise<boolean> {
    if (!this.hasGrown()) return false;
    await this.prepare();
    if (this.#phase === 'alone') this.#phase = 'copying';
    if (!(await pollUntil(() => this.#users.writers === 0, LAST_USERS_MS, signal))) return false;
    const copied = new Map((await super.list()).map(({ id, bytes }) => [id, bytes]));
    for (const blob of (await this.old.list()).filter(isWhole)) {
      signal.throwIfAborted();
      if (copied.get(blob.id) !== blob.bytes) await super.put(blob, this.old.read(blob));
    }
    this.#phase = 'copied';
    await pollUntil(() => this.#users.readers === 0, LAST_USERS_MS, signal);
    return !signal.aborted;
  }
}
