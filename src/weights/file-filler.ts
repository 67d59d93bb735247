import { createHash, type Hash } from 'node:crypto';
import { type FileHandle, open } from 'node:fs/promises';
import { quote, WeftError } from '../resources/errors.js';
import type { WeightDownload } from '../resources/weights.js';
import { unlessAborted } from '../runtime/deadline.js';
import { download } from './download.js';
import { type FileServer, nameOf } from './file-server.js';
import { appendTo, type DiskFile, readFile, type WeightDisk } from './weight-disk.js';

/** How long a URL that sent the wrong content is left alone. It doubles each time. */
const REST_MS = { first: 5 * 60_000, most: 6 * 3_600_000 };
const MOST_MISMATCHES = 1000;

interface Filling {
  /** Files are shared only within one. */
  project: string;
  wanted: WeightDownload;
  file: DiskFile;
  disk: FileHandle;
  /** The project's disks. */
  neighbours(): WeightDisk[];
  server(): FileServer;
  signal: AbortSignal;
}

function newHash({ checksum, bytes }: DiskFile): Hash {
  return checksum.startsWith('git:') ? createHash('sha1').update(`blob ${bytes}\0`) : createHash('sha256');
}

export function isSameFile(a: Pick<DiskFile, 'checksum' | 'bytes'>, b: Pick<DiskFile, 'checksum' | 'bytes'>): boolean {
  return a.checksum === b.checksum && a.bytes === b.bytes;
}

/** Gets files their content: from another disk of the project as far as one has it, and the rest from the network. */
export class FileFiller {
  /** The end of the queue for each file that is being filled. */
  readonly #turns = new Map<string, Promise<unknown>>();
  /** Of what each file has so far, so that another try need not read it all again. */
  readonly #hashes = new WeakMap<DiskFile, Hash>();
  readonly #mismatches = new Map<string, { error: WeftError; restMs: number; until: number }>();

  /** Returns once the file is verified. */
  async fill(filling: Filling): Promise<void> {
    const key = `${filling.project} ${filling.file.checksum}`;
    const before = this.#turns.get(key) ?? Promise.resolve();
    const work = unlessAborted(before, filling.signal).then(() => this.#fill(filling));
    const over = Promise.allSettled([before, work]).then(() => {
      if (this.#turns.get(key) === over) this.#turns.delete(key);
    });
    this.#turns.set(key, over);
    return work;
  }

  async #fill(filling: Filling): Promise<void> {
    const { project, wanted, file, disk, signal } = filling;
    const url = new URL(wanted.url);
    const source = `${project} ${file.checksum} ${wanted.url}`;
    const mismatch = this.#mismatches.get(source);
    let hash = await this.#hashSoFar(filling);
    const keep = async (data: Buffer): Promise<void> => {
      await appendTo(disk, file, data);
      hash.update(data);
    };
    await this.#borrow(filling, keep);
    for (;;) {
      const isFromScratch = file.have === 0;
      if (file.have < file.bytes) {
        if (mismatch && performance.now() < mismatch.until) throw mismatch.error;
        await download({ url, bytes: file.bytes, have: () => file.have, keep }, filling.server(), signal);
      }
      const [kind, expected] = file.checksum.split(':');
      const actual = hash.digest('hex');
      file.verified = actual === expected;
      if (file.verified) return void this.#mismatches.delete(source);
      file.have = 0;
      hash = newHash(file);
      this.#hashes.set(file, hash);
      // Otherwise the fault may lie in what was there before, from another URL or from before a crash.
      if (!isFromScratch) continue;
      const what = kind === 'git' ? 'git id' : 'SHA-256';
      const why = `${quote(file.path)} has the wrong checksum: ${nameOf(url)} sent a file whose ${what} is ${actual}, not ${expected}`;
      throw this.#remember(source, new WeftError('invalid', why));
    }
  }

  #remember(source: string, error: WeftError): WeftError {
    const restMs = Math.min(REST_MS.most, 2 * (this.#mismatches.get(source)?.restMs ?? REST_MS.first / 2));
    this.#mismatches.delete(source);
    this.#mismatches.set(source, { error, restMs, until: performance.now() + restMs });
    const [oldest = ''] = this.#mismatches.keys();
    if (this.#mismatches.size > MOST_MISMATCHES) this.#mismatches.delete(oldest);
    return error;
  }

  async #hashSoFar({ file, disk, signal }: Filling): Promise<Hash> {
    const known = this.#hashes.get(file);
    if (known) return known;
    const hash = newHash(file);
    for await (const data of readFile(disk, file, 0, file.have)) {
      signal.throwIfAborted();
      hash.update(data);
    }
    this.#hashes.set(file, hash);
    return hash;
  }

  async #borrow({ file, neighbours, signal }: Filling, keep: (data: Buffer) => Promise<void>): Promise<void> {
    const [best] = neighbours()
      .flatMap(({ path, files }) => files.map((twin) => ({ path, twin })))
      .filter(({ twin }) => isSameFile(twin, file) && twin.have > file.have)
      .sort((a, b) => Number(b.twin.verified) - Number(a.twin.verified) || b.twin.have - a.twin.have);
    // It may have been evicted this moment.
    const disk = best && (await open(best.path, 'r').catch(() => undefined));
    if (!disk) return;
    try {
      for await (const data of readFile(disk, best.twin, file.have, best.twin.have)) {
        signal.throwIfAborted();
        await keep(data);
      }
    } finally {
      await disk.close();
    }
  }
}
