import { randomUUID } from 'node:crypto';
import { existsSync, renameSync } from 'node:fs';
import { mkdir, open, readdir, rm, statfs } from 'node:fs/promises';
import { join, resolve } from 'node:path';
import { isDeepStrictEqual } from 'node:util';
import { type Cached, SPARE_BYTES } from '../oci/image-cache.js';
import { codeOf, WeftError } from '../resources/errors.js';
import { MOST_REPORTED_SETS, weightsKeySchema } from '../resources/guest.js';
import { roundSize } from '../resources/quantity.js';
import { totalBytes, type WeightDownload } from '../resources/weights.js';
import { unlessAborted } from '../runtime/deadline.js';
import type { Outbound } from '../runtime/outbound.js';
import { SharedBuild, type Waiter } from '../runtime/shared-build.js';
import type { DiskTools } from './blank-disk.js';
import { probe } from './download.js';
import { FileFiller, isSameFile } from './file-filler.js';
import { FileServer } from './file-server.js';
import { WeightDisk } from './weight-disk.js';

const FILES_AT_ONCE = 4;
/** Progress is told, and saved, this often. A try that fails at once tells none, and so changes no status. */
const TICK_MS = 2000;
/** Tiny sets would otherwise pile up without end. */
const MOST_SETS = 1000;
/** For this long after its last use, a set goes for another project's only if that has none of its own to give up. */
const RECENT_MS = 24 * 3_600_000;

interface WeightCacheOptions {
  tools: DiskTools;
  outbound: Outbound;
  /** Of all sets, those in use and those that are not whole too. */
  maxBytes: number;
  /** The keys of the sets that must stay. */
  inUse(): Iterable<string>;
  /** How long a server may be silent. Default: 60 s. */
  idleMs?: number;
}

interface WeightRequest extends Waiter {
  /** From `weightsKeyOf`. */
  key: string;
  /** May be empty if the cache has the set. */
  files: readonly WeightDownload[];
}

interface Need {
  files: readonly WeightDownload[];
  /** Whether it has been given its room. */
  admitted: boolean;
}

interface Fetch extends Need {
  build: SharedBuild;
}

function projectOf(key: string): string {
  return key.slice(0, key.indexOf('-'));
}

/** A host's disks of weights. */
export class WeightCache {
  readonly #disks = new Map<string, WeightDisk>();
  readonly #fetches = new Map<string, Fetch>();
  readonly #filler = new FileFiller();
  /** Room is given out one set at a time. */
  #admitting: Promise<unknown> = Promise.resolve();
  #stopped: WeftError | undefined;

  private constructor(
    private readonly dir: string,
    private readonly options: WeightCacheOptions,
  ) {}

  static async open(dir: string, options: WeightCacheOptions): Promise<WeightCache> {
    const cache = new WeightCache(resolve(dir), options);
    await mkdir(dir, { recursive: true, mode: 0o700 });
    // Whatever else is here stays: the folder may be the top of a file system of its own.
    for (const name of (await readdir(dir)).filter((each) => /^(trash|[0-9a-f]{20})-/.test(each))) {
      const disk = weightsKeySchema.safeParse(name).success && (await WeightDisk.load(join(cache.dir, name)));
      if (disk) cache.#disks.set(name, disk);
      else await rm(join(dir, name), { recursive: true, force: true });
    }
    return cache;
  }

  /** With all that the sets will take once they are whole. */
  get bytes(): number {
    const coming = [...this.#fetches].filter(([key, { admitted }]) => admitted && !this.#disks.has(key));
    return totalBytes([...this.#disks.values(), ...coming.flatMap(([, { files }]) => files)]);
  }

  has(key: string): boolean {
    const disk = this.#disks.get(key);
    return disk?.whole === true && disk.exists;
  }

  /** Infinite for a set that has not been begun. */
  missingBytes(key: string): number {
    return this.#disks.get(key)?.missingBytes ?? Number.POSITIVE_INFINITY;
  }

  /** The keys of the whole sets. Of too many, the largest, which matter most to placement. */
  held(): string[] {
    return [...this.#disks]
      .filter(([, { whole }]) => whole)
      .sort(([, a], [, b]) => b.bytes - a.bytes)
      .slice(0, MOST_REPORTED_SETS)
      .map(([key]) => key)
      .sort();
  }

  list(): (Cached & { projectUid: string })[] {
    const idle = new Set(this.#idle());
    return [...this.#disks].map(([key, { files, bytes, usedAtMs, whole }]) => {
      const [largest] = files.toSorted((a, b) => b.bytes - a.bytes);
      const name = `${largest?.path}${files.length > 1 ? ` and ${files.length - 1} more` : ''}${whole ? '' : ', in part'}`;
      return {
        key,
        name,
        bytes,
        usedAtMs,
        projectUid: projectOf(key),
        inUse: !idle.has(key),
        remove: () => this.#remove(key),
      };
    });
  }

  /** The path of the set's disk, once it is whole. It stays for as long as `inUse` names it. */
  async acquire(request: WeightRequest): Promise<string> {
    const { key, files, signal } = request;
    for (;;) {
      signal.throwIfAborted();
      if (this.#stopped) throw this.#stopped;
      const disk = this.#disks.get(key);
      if (disk && this.has(key)) {
        disk.touch();
        return disk.path;
      }
      if (files.length === 0) throw new WeftError('unavailable', 'the weights have just left this host');
      const fetch = this.#fetches.get(key) ?? this.#start(key, files);
      if (!fetch.build.joinable) await unlessAborted(fetch.build.over, signal);
      else
        await fetch.build.wait(request).catch((error) => {
          // Another model may have the same files from another URL, or with another token.
          if (isDeepStrictEqual(files, fetch.files)) throw error;
        });
    }
  }

  /** Removes the least recently used sets that are not in use, down to `maxBytes` with the disks' own overhead. */
  async evict(): Promise<void> {
    for (const key of this.options.inUse()) this.#disks.get(key)?.touch();
    const isOver = (): boolean =>
      this.#disks.size > MOST_SETS ||
      [...this.#disks.values()].reduce((sum, { overheadBytes }) => sum + overheadBytes, this.bytes) >
        this.options.maxBytes;
    for (let [key] = this.#idle(); key && isOver(); [key] = this.#idle()) await this.#remove(key);
  }

  async stop(): Promise<void> {
    this.#stopped ??= new WeftError('unavailable', 'the host is stopping');
    const builds = [...this.#fetches.values()].map(({ build }) => build);
    for (const build of builds) build.stop(this.#stopped);
    await Promise.all(builds.map(({ over }) => over));
  }

  #start(key: string, files: readonly WeightDownload[]): Fetch {
    const need: Need = { files, admitted: false };
    const build = new SharedBuild(async (signal, onProgress) => {
      try {
        await this.#admit(key, need, false);
        if (!need.admitted) {
          // Between two turns, so that a slow server holds up no other set.
          await this.#probe(key, files, signal);
          await this.#admit(key, need, true);
        }
        const disk =
          this.#disks.get(key) ?? (await WeightDisk.create(join(this.dir, key), files, this.options.tools, signal));
        this.#disks.set(key, disk);
        await this.#fill(key, disk, { files, onProgress, signal });
      } catch (error) {
        const cause = codeOf(error) === 'ENOSPC' ? new WeftError('environment', "this host's disk is full") : error;
        if (!(cause instanceof WeftError)) throw cause;
        throw new WeftError({ ...cause.toProblem(), detail: `weights: ${cause.message}` });
      } finally {
        this.#fetches.delete(key);
      }
    });
    const fetch = Object.assign(need, { build });
    this.#fetches.set(key, fetch);
    return fetch;
  }

  async #fill(
    key: string,
    disk: WeightDisk,
    { files, onProgress, signal: outer }: Omit<WeightRequest, 'key'>,
  ): Promise<void> {
    const project = projectOf(key);
    const neighbours = (): WeightDisk[] => this.#disksOf(project);
    const handle = await open(disk.path, 'r+');
    const failed = new AbortController();
    const signal = AbortSignal.any([outer, failed.signal]);
    let savedAt = disk.missingBytes;
    let saving = false;
    const ticks = setInterval(() => {
      const percent = Math.floor((100 * (disk.bytes - disk.missingBytes)) / (disk.bytes || 1));
      onProgress(`fetching weights: ${percent}% of ${roundSize(disk.bytes)}`);
      if (saving || savedAt === disk.missingBytes) return;
      [saving, savedAt] = [true, disk.missingBytes];
      disk.save().then(
        () => {
          saving = false;
        },
        (error) => failed.abort(error),
      );
    }, TICK_MS);
    const servers = new Map<string, FileServer>();
    const serverOf = (wanted: WeightDownload): FileServer => {
      const url = new URL(wanted.url);
      const name = `${url.origin} ${wanted.token}`;
      const server = servers.get(name) ?? new FileServer(url, wanted, this.options.outbound, this.options.idleMs);
      servers.set(name, server);
      return server;
    };
    const queue = disk.files.values();
    const work = async (): Promise<void> => {
      for (const file of queue) {
        const wanted = files.find(({ path }) => path === file.path);
        if (!wanted) throw new WeftError('invalid', 'the list of files is not the one that this host began with');
        const server = (): FileServer => serverOf(wanted);
        if (!file.verified)
          await this.#filler.fill({ project, wanted, file, disk: handle, neighbours, server, signal });
      }
    };
    await Promise.all(Array.from({ length: FILES_AT_ONCE }, () => work().catch((error) => failed.abort(error))));
    clearInterval(ticks);
    await Promise.all([handle.close(), ...[...servers.values()].map((server) => server.stop())]);
    disk.touch();
    await disk.save();
    failed.signal.throwIfAborted();
  }

  #admit(key: string, need: Need, mayEvict: boolean): Promise<void> {
    const admission = this.#admitting.then(() => this.#makeRoom(key, need, mayEvict));
    this.#admitting = admission.catch(() => {});
    return admission;
  }

  /** Nothing is evicted for a set whose largest missing file cannot be had. */
  async #probe(key: string, files: readonly WeightDownload[], signal: AbortSignal): Promise<void> {
    const here = this.#disksOf(projectOf(key)).flatMap((disk) => disk.files.filter(({ verified }) => verified));
    const [largest] = files
      .filter((file) => file.bytes > 0 && !here.some((other) => isSameFile(file, other)))
      .sort((a, b) => b.bytes - a.bytes);
    if (!largest) return;
    const url = new URL(largest.url);
    const server = new FileServer(url, largest, this.options.outbound, this.options.idleMs);
    await probe({ url, bytes: largest.bytes }, server, signal).finally(() => server.stop());
  }

  #disksOf(project: string): WeightDisk[] {
    return [...this.#disks].flatMap(([key, disk]) => (projectOf(key) === project ? [disk] : []));
  }

  /** Which of `idle` goes first for `key`. One that has much of the same content goes last, to be copied from. */
  #victimFor(key: string, { files }: Need, idle: readonly string[]): string | undefined {
    const rankOf = (each: string): number => {
      const disk = this.#disks.get(each);
      const isOwn = projectOf(each) === projectOf(key);
      if (!disk || disk.missingBytes === disk.bytes) return 0;
      const common = isOwn
        ? totalBytes(disk.files.filter((file) => files.some((other) => isSameFile(file, other))))
        : 0;
      if (2 * common > Math.min(disk.bytes, totalBytes(files))) return 3;
      if (Date.now() - disk.usedAtMs > RECENT_MS) return 0;
      return isOwn ? 1 : 2;
    };
    const ranks = idle.map(rankOf);
    return idle[ranks.indexOf(Math.min(...ranks))];
  }

  async #makeRoom(key: string, need: Need, mayEvict: boolean): Promise<void> {
    if (!this.#disks.get(key)?.exists) await this.#remove(key);
    const { maxBytes } = this.options;
    const missing = (each: string, { files }: Need): number => this.#disks.get(each)?.missingBytes ?? totalBytes(files);

    for (;;) {
      const { bavail, bsize } = await statfs(this.dir);
      const promised = [...this.#fetches].reduce(
        (sum, [each, other]) => sum + (other.admitted ? missing(each, other) : 0),
        SPARE_BYTES,
      );
      const overCache = this.bytes + (this.#disks.has(key) ? 0 : totalBytes(need.files)) - maxBytes;
      const overDisk = promised + missing(key, need) - bavail * bsize;
      if (overCache <= 0 && overDisk <= 0) break;
      const idle = this.#idle();
      const disks = idle.flatMap((each) => this.#disks.get(each) ?? []);
      const inCache = totalBytes(disks);
      const onDisk = disks.reduce((left, { missingBytes }) => left - missingBytes, inCache);
      const victim = this.#victimFor(key, need, idle);
      // One that cannot fit anyway must not empty the cache.
      if (!victim || overCache > inCache || overDisk > onDisk) {
        const why =
          overCache > inCache
            ? `its weights.cache of ${roundSize(maxBytes)} is too small beside what is in use`
            : 'its disk is too full';
        throw new WeftError('environment', `this host has no room for ${roundSize(totalBytes(need.files))}: ${why}`);
      }
      if (!mayEvict) return;
      await this.#remove(victim);
    }
    need.admitted = true;
  }

  /** Least recently used first. */
  #idle(): string[] {
    const kept = new Set([...this.options.inUse(), ...this.#fetches.keys()]);
    return [...this.#disks]
      .filter(([key]) => !kept.has(key))
      .sort(([, a], [, b]) => a.usedAtMs - b.usedAtMs)
      .map(([key]) => key);
  }

  /** The key is free again before the first wait. */
  async #remove(key: string): Promise<void> {
    this.#disks.delete(key);
    if (!existsSync(join(this.dir, key))) return;
    const trash = join(this.dir, `trash-${randomUUID()}`);
    renameSync(join(this.dir, key), trash);
    await rm(trash, { recursive: true, force: true });
  }
}
