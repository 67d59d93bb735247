import { createHash } from 'node:crypto';
import { resolve } from 'node:path';
import { isDeepStrictEqual } from 'node:util';
import { codeOf, WeftError } from '../resources/errors.js';
import type { ImageConfig, ImageSource, RegistryAccess } from '../resources/image-source.js';
import { MiB, roundSize } from '../resources/quantity.js';
import { Outbound } from '../runtime/outbound.js';
import { SharedBuild } from '../runtime/shared-build.js';
import { Notifier } from '../runtime/waiting.js';
import { buildDisk } from './build.js';
import { DiskStore } from './disk-store.js';

/** One project's slow registry must not hold up the others. */
const MAX_BUILDS = { all: 8, project: 2 };
const QUEUE_MS = 2 * 3_600_000;
/** Left free for everything else on the file system. */
export const SPARE_BYTES = 256 * MiB;

export interface RootImage {
  /** A squashfs. */
  disk: string;
  config: ImageConfig;
  release(): void;
}

/** A disk in a cache. It is true only until the next wait, and so `remove` must be called before that. */
export interface Cached {
  key: string;
  name: string;
  bytes: number;
  usedAtMs: number;
  inUse: boolean;
  remove(): Promise<void>;
}

interface ImageRequest {
  project: string;
  source: ImageSource;
  access: RegistryAccess;
  openBlob(signal: AbortSignal): AsyncIterable<Uint8Array>;
  onProgress(text: string): void;
  signal: AbortSignal;
}

interface ImageCacheOptions {
  tools: { skopeo: string; mksquashfs: string; zstd: string };
  /** Default: no proxy, and Node's own CAs. */
  outbound?: Outbound;
  /** Of all disks. Those in use are kept even beyond it. */
  maxBytes: number;
  /** Of all disks and builds, whatever is in use. The rest of the file system is promised to guests. */
  limitBytes: number;
  /** What weights have taken of `limitBytes`. */
  lentBytes?(): number;
  /** Of one image, both as it is fetched and as its layers are when uncompressed. */
  maxImageBytes: number;
  inUse(): Iterable<ImageSource>;
}

/** A digest is no secret, and anyone can serve a copied manifest, so where an image came from is part of its key. */
function keyOf({ digest, registry, blob }: ImageSource): string {
  const origin = registry ? ['registry', registry.host, registry.repository] : ['project', blob?.project];
  return createHash('sha256')
    .update(JSON.stringify([digest, ...origin]))
    .digest('hex');
}

function nameOf({ digest, registry, blob }: ImageSource): string {
  return `${registry ? `${registry.host}/${registry.repository}` : `an import of ${blob?.project}`}@${digest}`;
}

/** Whether a build that failed for `leader` would fail for `request` too. */
function sharesFate(request: ImageRequest, leader: ImageRequest, error: unknown): boolean {
  if (request === leader) return true;
  if (request.source.registry) return isDeepStrictEqual(request.access, leader.access);
  return codeOf(error) === 'invalid' && isDeepStrictEqual(request.source, leader.source);
}

/** A host's root disks. */
export class ImageCache {
  readonly #store: DiskStore;
  readonly #options: ImageCacheOptions;
  readonly #holds = new Set<{ key: string }>();
  readonly #builds = new Set<{ key: string; leader: ImageRequest; build: SharedBuild }>();
  /** One for each build that runs, with the room that its present step may still take. */
  readonly #slots = new Set<{ project: string; bytes: number }>();
  readonly #slotFreed = new Notifier();
  #stopped: WeftError | undefined;

  private constructor(store: DiskStore, options: ImageCacheOptions) {
    this.#store = store;
    this.#options = options;
  }

  static async open(dir: string, options: ImageCacheOptions): Promise<ImageCache> {
    return new ImageCache(await DiskStore.open(resolve(dir)), options);
  }

  /** The disk is kept from eviction until it is released. */
  async acquire(request: ImageRequest): Promise<RootImage> {
    const key = keyOf(request.source);
    const hold = { key };
    const release = (): void => {
      if (this.#holds.delete(hold)) this.#store.touch(key);
    };
    this.#holds.add(hold);
    try {
      for (;;) {
        request.signal.throwIfAborted();
        if (this.#stopped) throw this.#stopped;
        const stored = this.#store.get(key);
        if (stored) {
          this.#store.touch(key);
          return { disk: stored.disk, config: stored.config, release };
        }
        const running = [...this.#builds].find((other) => other.key === key && other.build.joinable);
        const { leader, build } = running ?? this.#start(key, request);
        await build.wait(request).catch((error) => {
          if (sharesFate(request, leader, error)) throw error;
        });
      }
    } catch (error) {
      release();
      throw error;
    }
  }

  has(source: ImageSource): boolean {
    return this.#store.get(keyOf(source)) !== undefined;
  }

  list(): Cached[] {
    const kept = this.#kept();
    return this.#store.keys().flatMap((key) => {
      const stored = this.#store.get(key);
      if (!stored) return [];
      const { name = 'an image', bytes, usedAtMs } = stored;
      return { key, name, bytes, usedAtMs, inUse: kept.has(key), remove: () => this.#store.remove(key) };
    });
  }

  /** Removes the least recently used disks, down to `maxBytes`, but none that is held or in use. */
  async evict(): Promise<void> {
    for (const source of this.#options.inUse()) this.#store.touch(keyOf(source));
    while (this.#store.bytes > this.#options.maxBytes && (await this.#evictOne()));
  }

  async stop(): Promise<void> {
    this.#stopped ??= new WeftError('unavailable', 'the host is stopping');
    for (const { build } of this.#builds) build.stop(this.#stopped);
    await Promise.all([...this.#builds].map(({ build }) => build.over));
  }

  #start(key: string, leader: ImageRequest): { leader: ImageRequest; build: SharedBuild } {
    const { tools, outbound = new Outbound(), maxImageBytes: maxBytes } = this.#options;
    const { project, source, access } = leader;
    const hasTurn = (): boolean =>
      this.#slots.size < MAX_BUILDS.all &&
      [...this.#slots].filter((slot) => slot.project === project).length < MAX_BUILDS.project;
    const build = new SharedBuild(async (signal, onProgress) => {
      const slot = { project, bytes: 0 };
      while (!hasTurn()) {
        onProgress('waiting for other images');
        const free = await this.#slotFreed.until(hasTurn, QUEUE_MS, signal);
        signal.throwIfAborted();
        if (!free) throw new WeftError('unavailable', 'this host has been busy with other images for 2 hours');
      }
      this.#slots.add(slot);
      try {
        await this.evict();
        signal.throwIfAborted();
        const needRoom = (bytes: number): Promise<void> => this.#reserve(slot, bytes);
        const openBlob = (signal: AbortSignal): AsyncIterable<Uint8Array> => leader.openBlob(signal);
        await this.#store.add({ key, name: nameOf(source) }, signal, (disk, work) =>
          buildDisk(disk, { tools, outbound, source, access, openBlob, work, maxBytes, needRoom, onProgress, signal }),
        );
        await this.evict();
      } finally {
        this.#slots.delete(slot);
        this.#slotFreed.notify();
      }
    });
    const entry = { key, leader, build };
    this.#builds.add(entry);
    void build.over.then(() => this.#builds.delete(entry));
    return entry;
  }

  async #reserve(slot: { bytes: number }, bytes: number): Promise<void> {
    slot.bytes = bytes;
    for (;;) {
      const needed = [...this.#slots].reduce((sum, other) => sum + other.bytes, SPARE_BYTES);
      const limit = this.#options.limitBytes - (this.#options.lentBytes?.() ?? 0);
      const free = Math.min(await this.#store.freeBytes(), limit + SPARE_BYTES - this.#store.bytes);
      if (free >= needed) return;
      // An image that cannot fit anyway must not empty the cache.
      if (free + this.#store.bytes >= needed && (await this.#evictOne())) continue;
      const why = `it needs ${roundSize(needed)} free, and has ${roundSize(free)}`;
      throw new WeftError('environment', `this host has no room for the image: ${why}. Ask an admin to free some`);
    }
  }

  #kept(): Set<string> {
    return new Set([...[...this.#holds].map(({ key }) => key), ...[...this.#options.inUse()].map(keyOf)]);
  }

  async #evictOne(): Promise<boolean> {
    const kept = this.#kept();
    const key = this.#store.keys().find((key) => !kept.has(key));
    if (key) await this.#store.remove(key);
    return key !== undefined;
  }
}
