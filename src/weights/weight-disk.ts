import { existsSync } from 'node:fs';
import { type FileHandle, mkdir, open, rm, stat, utimes } from 'node:fs/promises';
import { join } from 'node:path';
import { z } from 'zod';
import { WeftError } from '../resources/errors.js';
import { MiB } from '../resources/quantity.js';
import { totalBytes, type WeightDownload } from '../resources/weights.js';
import { readState, writeState } from '../runtime/files.js';
import { type DiskTools, makeBlankDisk, overheadOf } from './blank-disk.js';

const DISK = 'weights.img';
const RECORD = 'weights.json';

// It holds no URL, since one may be signed.
const fileSchema = z.object({
  path: z.string(),
  bytes: z.int(),
  checksum: z.string(),
  runs: z.array(z.tuple([z.int(), z.int()])),
  /** How many of its first bytes are on the disk. */
  have: z.int(),
  verified: z.boolean(),
});

export type DiskFile = z.output<typeof fileSchema>;

/** The parts of the disk that hold `length` bytes of `file`, from `from` on. */
function* placesOf(
  { runs }: DiskFile,
  from: number,
  length: number,
): Generator<{ at: number; skip: number; bytes: number }> {
  let runStart = 0;
  for (const [diskOffset, runBytes] of runs) {
    const start = Math.max(from, runStart);
    const end = Math.min(from + length, runStart + runBytes);
    if (start < end) yield { at: diskOffset + start - runStart, skip: start - from, bytes: end - start };
    runStart += runBytes;
  }
}

/** Reads `file` from `from` up to `to`, through a handle of its disk. */
export async function* readFile(disk: FileHandle, file: DiskFile, from: number, to: number): AsyncGenerator<Buffer> {
  for (let next = from; next < to; next += MiB) {
    const buffer = Buffer.alloc(Math.min(MiB, to - next));
    for (const { at, skip, bytes } of placesOf(file, next, buffer.length)) await disk.read(buffer, skip, bytes, at);
    yield buffer;
  }
}

/** Writes `data` after what `file` has. */
export async function appendTo(disk: FileHandle, file: DiskFile, data: Buffer): Promise<void> {
  for (const { at, skip, bytes } of placesOf(file, file.have, data.length)) {
    const { bytesWritten } = await disk.write(data, skip, bytes, at);
    if (bytesWritten < bytes) throw new WeftError('environment', "this host's disk is full");
  }
  file.have += data.length;
}

/** One set of weights on a host, whole or in part: a folder with the disk, and a record of how far each file is. */
export class WeightDisk {
  readonly path: string;
  readonly bytes: number;
  readonly overheadBytes: number;
  /** Whether the record on disk says that every file is verified. */
  #whole: boolean;
  #saved: Promise<unknown> = Promise.resolve();

  private constructor(
    private readonly dir: string,
    readonly files: readonly DiskFile[],
    public usedAtMs: number,
  ) {
    this.path = join(dir, DISK);
    this.bytes = totalBytes(files);
    this.overheadBytes = overheadOf(files);
    this.#whole = files.every(({ verified }) => verified);
  }

  /** Undefined if it cannot be read. Then it can be fetched again. */
  static async load(dir: string): Promise<WeightDisk | undefined> {
    const record = await readState(join(dir, RECORD), z.object({ files: z.array(fileSchema) })).catch(() => undefined);
    const found = await stat(join(dir, DISK)).catch(() => undefined);
    return record && found && new WeightDisk(dir, record.files, found.mtimeMs);
  }

  static async create(
    dir: string,
    wanted: readonly WeightDownload[],
    tools: DiskTools,
    signal: AbortSignal,
  ): Promise<WeightDisk> {
    await rm(dir, { recursive: true, force: true });
    await mkdir(dir, { mode: 0o700 });
    const runs = await makeBlankDisk(join(dir, DISK), wanted, tools, signal).catch(async (error) => {
      await rm(dir, { recursive: true, force: true });
      throw error;
    });
    const files = wanted.map(({ path, bytes, checksum }, index) => ({
      path,
      bytes,
      checksum,
      runs: runs[index] ?? [],
      have: 0,
      verified: false,
    }));
    return new WeightDisk(dir, files, Date.now());
  }

  get exists(): boolean {
    return existsSync(this.path);
  }

  get whole(): boolean {
    return this.#whole;
  }

  /** What it has yet to take of the file system. */
  get missingBytes(): number {
    return this.files.reduce((left, { have }) => left - have, this.bytes);
  }

  touch(): void {
    this.usedAtMs = performance.timeOrigin + performance.now();
    // This only orders eviction after a restart.
    utimes(this.path, this.usedAtMs / 1000, this.usedAtMs / 1000).catch(() => {});
  }

  /** Makes what has been written so far outlast a crash. */
  save(): Promise<void> {
    const saving = this.#saved.then(async () => {
      // Taken before the sync, so that the record claims nothing that came after.
      const files = this.files.map((file) => ({ ...file }));
      const disk = await open(this.path, 'r');
      await disk.sync().finally(() => disk.close());
      await writeState(join(this.dir, RECORD), { files });
      this.#whole = files.every(({ verified }) => verified);
    });
    this.#saved = saving.catch(() => {});
    return saving;
  }
}
