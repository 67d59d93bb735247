import { mkdir, readdir, rm, stat, statfs } from 'node:fs/promises';
import { join } from 'node:path';
import { z } from 'zod';
import { WeftError } from '../resources/errors.js';
import { idSchema } from '../resources/guest.js';
import { formatSize, MiB } from '../resources/quantity.js';
import { readState, syncPath, writeState } from '../runtime/files.js';
import { randomId, sha256 } from '../runtime/secrets.js';
import type { SnapshotFiles } from './qemu-args.js';

const MANIFEST = 'snapshot.json';
/** Of the node's file system. Guests' disks and images leave a tenth of it. */
const SHARE = 0.05;

const manifestSchema = z.object({
  key: idSchema,
  salt: z.string(),
  /** Of the salt and the binding. */
  hash: z.string(),
  bridged: z.boolean(),
  /** The lengths of its files. */
  lengths: z.array(z.int()),
  /** What they take on the disk. */
  bytes: z.int(),
});

export interface Snapshot extends z.output<typeof manifestSchema> {
  dir: string;
}

export function filesOf(dir: string): SnapshotFiles {
  return { ram: join(dir, 'ram.img'), state: join(dir, 'devices.bin'), scratch: join(dir, 'scratch.img') };
}

async function measure(dir: string): Promise<Pick<Snapshot, 'lengths' | 'bytes'>> {
  const files = await Promise.all(Object.values(filesOf(dir)).map((file) => stat(file)));
  return { lengths: files.map(({ size }) => size), bytes: files.reduce((sum, { blocks }) => sum + blocks * 512, 0) };
}

/** Why it cannot be used for a guest with this binding, if so. */
export async function flawOf({ dir, salt, hash, lengths }: Snapshot, binding: string): Promise<string | undefined> {
  if (sha256(salt + binding) !== hash) return "the secrets, the image or this host's programs have changed";
  const now = await measure(dir).catch(() => undefined);
  return now?.lengths.join() === lengths.join() ? undefined : 'its files are damaged';
}

/** A host's snapshots, one folder each. A folder counts once its manifest is there, which is written last. */
export class SnapshotStore {
  /** By key. The one that was used longest ago comes first. */
  readonly #all = new Map<string, Snapshot>();
  /** The room of those that are being written, by folder. */
  readonly #reserved = new Map<string, number>();

  private constructor(
    private readonly dir: string,
    private readonly mostBytes: number | undefined,
  ) {}

  /** A snapshot can be made again, so one that is incomplete, damaged or of another format is deleted. */
  static async open(nodeDir: string, mostBytes?: number): Promise<SnapshotStore> {
    const store = new SnapshotStore(join(nodeDir, 'snapshots'), mostBytes);
    for (const name of await readdir(store.dir).catch(() => [])) {
      const dir = join(store.dir, name);
      const manifest = await readState(join(dir, MANIFEST), manifestSchema).catch(() => undefined);
      if (manifest && !store.#all.has(manifest.key)) store.#all.set(manifest.key, { ...manifest, dir });
      else await rm(dir, { recursive: true, force: true });
    }
    return store;
  }

  list(): Snapshot[] {
    return [...this.#all.values()];
  }

  has(key: string): boolean {
    return this.#all.has(key);
  }

  use(key: string): Snapshot | undefined {
    const snapshot = this.#all.get(key);
    if (snapshot && this.#all.delete(key)) this.#all.set(key, snapshot);
    return snapshot;
  }

  /** It is out of use at once. Clones have copies of their own, and go on. */
  async discard({ key, dir }: Snapshot): Promise<void> {
    if (this.#all.get(key)?.dir === dir) this.#all.delete(key);
    await this.abandon(dir);
  }

  /** Makes room for `bytes`, and gives a new folder, which must go to `commit` or `abandon`. */
  async begin(bytes: number): Promise<string> {
    await mkdir(this.dir, { recursive: true, mode: 0o700 });
    const { blocks, bavail, bsize } = await statfs(this.dir);
    const most = this.mostBytes ?? blocks * bsize * SHARE;
    const writing = [...this.#reserved.values()].reduce((sum, each) => sum + each, bytes);
    if (writing > most || 2 * writing > bavail * bsize) {
      const size = formatSize(Math.ceil(bytes / MiB) * MiB);
      throw new WeftError('environment', `this host has no room for a snapshot of ${size}`);
    }
    const dir = join(this.dir, randomId());
    this.#reserved.set(dir, bytes);
    let total = this.list().reduce((sum, each) => sum + each.bytes, writing);
    const evicted: Snapshot[] = [];
    for (const each of this.list()) {
      if (total <= most) break;
      total -= each.bytes;
      evicted.push(each);
    }
    await Promise.all([mkdir(dir, { mode: 0o700 }), ...evicted.map((each) => this.discard(each))]).catch(
      async (error) => {
        await this.abandon(dir);
        throw error;
      },
    );
    return dir;
  }

  async commit(
    dir: string,
    { key, bridged, binding }: Pick<Snapshot, 'key' | 'bridged'> & { binding: string },
  ): Promise<void> {
    const salt = randomId() + randomId();
    const manifest = { key, salt, hash: sha256(salt + binding), bridged, ...(await measure(dir)) };
    // The guest ran on between the estimate and the copy, and its QEMU is not trusted.
    if (manifest.bytes > 1.25 * (this.#reserved.get(dir) ?? 0) + 32 * MiB)
      throw new WeftError('environment', 'the guest grew while it was saved');
    for (const path of [...Object.values(filesOf(dir)), dir]) await syncPath(path);
    await writeState(join(dir, MANIFEST), manifest);
    this.#reserved.delete(dir);
    this.#all.set(key, { ...manifest, dir });
  }

  async abandon(dir: string): Promise<void> {
    this.#reserved.delete(dir);
    await rm(join(dir, MANIFEST), { force: true });
    await rm(dir, { recursive: true, force: true });
  }
}
