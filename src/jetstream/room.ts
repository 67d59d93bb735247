// Claiming or ending a call is itself a write, so a full store could never empty. NATS's own limit for each stream is no
// help: it splits the store for good, and setting one drops what a stream already holds above it.

import { jetstreamManager } from '@nats-io/jetstream';
import type { NatsConnection } from '@nats-io/transport-node';
import { MiB } from '../resources/quantity.js';
import { pause } from '../runtime/waiting.js';
import { BLOB_STREAM, BUFFER_STREAMS, isStreamMissing, nameOf } from './streams.js';

const STREAMS = [BLOB_STREAM, ...BUFFER_STREAMS.map(nameOf)];
/** How many margins each kind of write leaves free. The last is for the records of the calls that were accepted. */
const MARGINS = { blob: 3, call: 2, result: 1 };
const MOST_MARGIN_BYTES = 512 * MiB;
const COUNT_LASTS_MS = 500;
const COUNT_MS = 2000;
/** A stream that is electing a leader must not hold up writes to the others. */
const WAIT_MS = 250;

/** How full a write of this kind may make the store. */
export function roomFor(kind: keyof typeof MARGINS, storageBytes: number): number {
  return storageBytes - MARGINS[kind] * Math.min(MOST_MARGIN_BYTES, storageBytes / 8);
}

/** How full the store is: NATS's latest count, and what this agent has written since. */
export class Room {
  readonly #sizes = new Map<string, number>();
  #countedAt = Number.NEGATIVE_INFINITY;
  #counting: Promise<unknown> | undefined;
  #writing = 0;
  #written = 0;

  constructor(
    private readonly connection: () => Promise<NatsConnection>,
    private readonly storageBytes: number,
  ) {}

  /** Undefined if there is no room. Otherwise what to call, once, when the write is over. */
  async take(kind: keyof typeof MARGINS, bytes: number): Promise<(() => void) | undefined> {
    const most = roomFor(kind, this.storageBytes);
    const fits = (): boolean =>
      [...this.#sizes.values()].reduce((sum, size) => sum + size, this.#writing + this.#written + bytes) <= most;
    if (!fits() || performance.now() - this.#countedAt > COUNT_LASTS_MS) await this.#refresh();
    if (!fits()) return undefined;
    this.#writing += bytes;
    return () => {
      this.#writing -= bytes;
      this.#written += bytes;
    };
  }

  #refresh(): Promise<unknown> {
    if (this.#counting) return this.#counting;
    const over = new AbortController();
    this.#counting = pause(WAIT_MS, over.signal);
    this.#count()
      // The write that follows finds out what is wrong.
      .catch(() => {})
      .finally(() => {
        this.#counting = undefined;
        over.abort();
      });
    return this.#counting;
  }

  async #count(): Promise<void> {
    const written = this.#written;
    const manager = await jetstreamManager(await this.connection(), { checkAPI: false, timeout: COUNT_MS });
    const measure = async (name: string): Promise<void> => {
      try {
        this.#sizes.set(name, (await manager.streams.info(name)).state.bytes);
      } catch (error) {
        if (!isStreamMissing(error)) throw error;
        this.#sizes.delete(name);
      }
    };
    await Promise.all(STREAMS.map(measure));
    this.#written -= written;
    this.#countedAt = performance.now();
  }
}
