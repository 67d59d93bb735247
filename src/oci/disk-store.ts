import { randomUUID } from 'node:crypto';
import { existsSync, renameSync } from 'node:fs';
import { chmod, mkdir, readdir, rm, stat, statfs, utimes } from 'node:fs/promises';
import { join } from 'node:path';
import { z } from 'zod';
import { type ImageConfig, imageConfigSchema } from '../resources/image-source.js';
import { readState, syncPath, writeState } from '../runtime/files.js';

const DISK = 'root.squashfs';
const RECORD = 'image.json';
const WORK = 'work';
// QEMU may run as another user, who must reach a disk but need not list them.
const PASSABLE = 0o711;

const recordSchema = z.object({ config: imageConfigSchema, bytes: z.int(), name: z.string().optional() });

interface StoredDisk extends z.output<typeof recordSchema> {
  disk: string;
  usedAtMs: number;
}

/** The cache's files: a folder for each key, which comes and goes by a rename. */
export class DiskStore {
  readonly #dir: string;
  readonly #disks = new Map<string, StoredDisk>();

  private constructor(dir: string) {
    this.#dir = dir;
  }

  static async open(dir: string): Promise<DiskStore> {
    const store = new DiskStore(dir);
    await mkdir(dir, { recursive: true, mode: PASSABLE });
    await rm(join(dir, WORK), { recursive: true, force: true });
    await mkdir(join(dir, WORK), { mode: 0o700 });
    for (const key of await readdir(dir)) if (/^[0-9a-f]{64}$/.test(key)) await store.#load(key);
    return store;
  }

  async #load(key: string): Promise<void> {
    const disk = join(this.#dir, key, DISK);
    // Whatever cannot be read can be built again.
    const record = await readState(join(this.#dir, key, RECORD), recordSchema).catch(() => undefined);
    const found = await stat(disk).catch(() => undefined);
    if (record && found?.size === record.bytes) this.#disks.set(key, { ...record, disk, usedAtMs: found.mtimeMs });
    else await this.remove(key);
  }

  get(key: string): StoredDisk | undefined {
    const stored = this.#disks.get(key);
    return stored && existsSync(stored.disk) ? stored : undefined;
  }

  /** Least recently used first. */
  keys(): string[] {
    return [...this.#disks].sort(([, a], [, b]) => a.usedAtMs - b.usedAtMs).map(([key]) => key);
  }

  get bytes(): number {
    return [...this.#disks.values()].reduce((sum, { bytes }) => sum + bytes, 0);
  }

  async freeBytes(): Promise<number> {
    const { bavail, bsize } = await statfs(this.#dir);
    return bavail * bsize;
  }

  touch(key: string): void {
    const stored = this.#disks.get(key);
    if (!stored) return;
    stored.usedAtMs = performance.timeOrigin + performance.now();
    // This only orders eviction after a restart.
    utimes(stored.disk, stored.usedAtMs / 1000, stored.usedAtMs / 1000).catch(() => {});
  }

  /** Lets `build` write a disk, with a folder to work in, and then stores it whole. */
  async add(
    { key, name }: { key: string; name: string },
    signal: AbortSignal,
    build: (disk: string, work: string) => Promise<ImageConfig>,
  ): Promise<void> {
    const work = join(this.#dir, WORK, randomUUID());
    const draft = join(work, 'draft');
    try {
      await this.remove(key);
      await mkdir(draft, { recursive: true, mode: 0o700 });
      const config = await build(join(draft, DISK), work);
      const { size: bytes } = await stat(join(draft, DISK));
      await writeState(join(draft, RECORD), { config, bytes, name });
      await chmod(draft, PASSABLE);
      // Nothing may come between these: a build that was given up may have a successor by now.
      signal.throwIfAborted();
      renameSync(draft, join(this.#dir, key));
      this.#disks.set(key, { config, bytes, name, disk: join(this.#dir, key, DISK), usedAtMs: Date.now() });
      await syncPath(this.#dir);
    } finally {
      await rm(work, { recursive: true, force: true });
    }
  }

  /** The key is free again before the first wait. */
  async remove(key: string): Promise<void> {
    this.#disks.delete(key);
    if (!existsSync(join(this.#dir, key))) return;
    const trash = join(this.#dir, WORK, randomUUID());
    renameSync(join(this.#dir, key), trash);
    await rm(trash, { recursive: true, force: true });
  }
}
