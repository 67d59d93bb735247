import { existsSync } from 'node:fs';
import { copyFile, mkdir, open, readdir, realpath, symlink } from 'node:fs/promises';
import { dirname, join, relative } from 'node:path';
import { WeftError } from '../resources/errors.js';
import type { PrivateApt, Unpacked } from '../toolchain/apt.js';
import { LOADER, librariesOf } from './shared-libraries.js';

export const LIBRARIES = 'lib/x86_64-linux-gnu';

/** Debian packages unpacked over each other. Paths in it leave out usr/, since releases differ in what lies there. */
export class DebianTree {
  private constructor(
    readonly root: string,
    private readonly owners: ReadonlyMap<string, Unpacked>,
  ) {}

  /** `root` must be a real path. */
  static async unpack(
    apt: PrivateApt,
    packages: readonly string[],
    root: string,
    progress: (text: string) => void,
  ): Promise<DebianTree> {
    const all = new Set([...packages, 'libc6', ...(await apt.librariesOf(packages))]);
    const unpacked = await apt.unpack([...all], root, progress);
    return new DebianTree(root, new Map(unpacked.flatMap((each) => each.paths.map((path) => [path, each]))));
  }

  #places(path: string): string[] {
    return [join(this.root, 'usr', path), join(this.root, path)].filter((place) => existsSync(place));
  }

  has(path: string): boolean {
    return this.#places(path).length > 0;
  }

  find(path: string): string {
    const [place] = this.#places(path);
    if (!place)
      throw new WeftError('environment', `the packages from apt hold no ${path}: build on Debian 12 or later`);
    return place;
  }

  /** The plain files below `folder` whose names match. */
  async list(folder: string, pattern: RegExp): Promise<string[]> {
    const found = await Promise.all(
      this.#places(folder).map((place) => readdir(place, { recursive: true, withFileTypes: true })),
    );
    return found
      .flat()
      .filter((entry) => entry.isFile() && pattern.test(entry.name))
      .map((entry) => relative(this.root, join(entry.parentPath, entry.name)).replace(/^usr\//, ''))
      .sort();
  }

  /** The command that loads a program with this tree's libraries, after those in `first`. */
  loader(...first: string[]): string[] {
    const folders = [...first, ...this.#places(LIBRARIES)];
    return [this.find(`${LIBRARIES}/${LOADER}`), '--inhibit-cache', '--library-path', folders.join(':')];
  }

  /** It refuses a file of the builder's, which a link or the loader may lead to. */
  async ownerOf(file: string): Promise<Unpacked> {
    const owner = this.owners.get(await realpath(file));
    if (!owner) throw new WeftError('environment', `${file} is in none of the packages from apt`);
    return owner;
  }
}

/** Only programs that ask for the loader have libraries. Its name is in their first page. */
export async function isDynamic(program: string): Promise<boolean> {
  const file = await open(program);
  const { buffer } = await file.read({ buffer: Buffer.alloc(4096) }).finally(() => file.close());
  return buffer.includes(LOADER);
}

/** A tree of chosen files from a `DebianTree`, which knows the packages that they came from. */
export class Selection {
  readonly packages = new Set<Unpacked>();

  private constructor(
    private readonly tree: DebianTree,
    private readonly root: string,
    private readonly withLibc: boolean,
  ) {}

  static async open(tree: DebianTree, root: string, { withLibc }: { withLibc: boolean }): Promise<Selection> {
    for (const folder of ['bin', 'sbin', 'lib']) {
      await mkdir(join(root, 'usr', folder), { recursive: true });
      await symlink(`usr/${folder}`, join(root, folder));
    }
    return new Selection(tree, root, withLibc);
  }

  /** Counts the package of `file` as used, and takes its licence. */
  async credit(file: string): Promise<void> {
    const owner = await this.tree.ownerOf(file);
    if (this.packages.has(owner)) return;
    this.packages.add(owner);
    const licence = `share/doc/${owner.name}/copyright`;
    if (this.tree.has(licence)) await this.#place(this.tree.find(licence), join('usr', licence));
  }

  async #place(file: string, path: string): Promise<void> {
    const target = join(this.root, path);
    if (existsSync(target)) return;
    await mkdir(dirname(target), { recursive: true });
    await copyFile(file, target);
  }

  async addFile(path: string, as = join('usr', path)): Promise<void> {
    await this.credit(this.tree.find(path));
    await this.#place(this.tree.find(path), as);
  }

  async addProgram(path: string): Promise<void> {
    await this.addFile(path);
    const program = this.tree.find(path);
    if (await isDynamic(program)) await this.addLibraries(await librariesOf(program, this.tree.loader()));
  }

  async addLibraries(libraries: ReadonlyMap<string, string>): Promise<void> {
    for (const [name, file] of libraries) {
      if (!this.withLibc && (await this.tree.ownerOf(file)).name === 'libc6') continue;
      await this.credit(file);
      await this.#place(file, join('usr', LIBRARIES, name));
    }
  }
}
