import { MiB } from '../resources/quantity.js';
import { type Attributes, MAX_PATH_BYTES } from './layer-entry.js';
import { badImage } from './messages.js';
import { quoteName } from './tar-reader.js';

const WHITEOUT = '.wh.';
const OPAQUE = '.wh..wh..opq';
const MAX_SYMLINK_HOPS = 40;
const MAX_DEPTH = 512;
const MAX_IDS = 65_535;

/** Over all layers. They bound the tree's memory, and the time that paths through symlinks can take. */
export const TREE_LIMITS = { entries: 1_000_000, nameBytes: 256 * MiB, steps: 100_000_000 };

const IMPLICIT_FOLDER: Attributes = { type: 'directory', mode: 0o755, uid: 0, gid: 0, mtimeSeconds: 0, size: 0 };

/** Anything but a folder. Hard links share one. */
export interface Leaf {
  attributes: Attributes;
  /** Which entry of which layer holds the content. */
  layer: number;
  entry: number;
}

export interface Folder {
  attributes: Attributes;
  /** Empty for the root; any other ends with a slash. */
  path: string;
  parent: Folder | undefined;
  depth: number;
  /** `layer` is the last that wrote at or below the name: a whiteout hides only what lower layers left. */
  children: Map<string, { node: Folder | Leaf; layer: number }>;
  clearedInLayer: number;
}

/** The files that a stack of layers leaves. It is only in memory, so no name can lead to a file of the host's. */
export class FileTree {
  readonly root = newFolder('', undefined);
  readonly #left: typeof TREE_LIMITS;
  readonly #ids = new Set([0]);

  constructor(limits = TREE_LIMITS) {
    this.#left = { ...limits };
  }

  apply(name: string, attributes: Attributes, layer: number, entry: number): void {
    this.#spend('entries', 1);
    this.#spend('nameBytes', name.length + (attributes.target?.length ?? 0));
    if (this.#ids.add(attributes.uid).add(attributes.gid).size > MAX_IDS) throw badImage('it has too many owners');
    const parents = cleanPath(name);
    const base = parents.pop();
    if (base === undefined) {
      if (attributes.type !== 'directory') throw badImage('a layer replaces / with something that is no folder');
      this.root.attributes = attributes;
      return;
    }
    // The bookkeeping of AUFS, which old layers carry.
    if (parents.some((part) => part.startsWith(WHITEOUT + WHITEOUT))) return;
    const folder = this.#walk(parents, layer);
    if (!folder) return;

    if (base === OPAQUE) {
      clearLower(folder, layer);
    } else if (base.startsWith(WHITEOUT)) {
      hideLower(folder, base.slice(WHITEOUT.length), layer);
    } else if (attributes.type === 'directory') {
      this.#enter(folder, base, layer).attributes = attributes;
    } else {
      const leaf = attributes.type === 'link' ? this.#linked(name, attributes) : { attributes, layer, entry };
      this.#put(folder, base, leaf, layer);
    }
  }

  #linked(name: string, { target = '' }: Attributes): Leaf {
    const parents = cleanPath(target);
    const base = parents.pop() ?? '';
    const node = this.#walk(parents)?.children.get(base)?.node;
    if (node && !('children' in node)) return node;
    throw badImage(`${quoteName(name)} is a hard link to ${quoteName(target)}, which is no file in the image`);
  }

  /** Follows symlinks as a process would whose root is the image. With `writingLayer`, it makes what is missing. */
  #walk(parts: readonly string[], writingLayer?: number): Folder | undefined {
    const ahead = parts.toReversed();
    let folder = this.root;
    let hops = 0;
    for (let part = ahead.pop(); part !== undefined; part = ahead.pop()) {
      this.#spend('steps', 1);
      if (part === '' || part === '.') continue;
      const node = part === '..' ? (folder.parent ?? folder) : folder.children.get(part)?.node;
      const target = node?.attributes.target;
      if (target !== undefined) {
        if (++hops > MAX_SYMLINK_HOPS) throw badImage(`${quoteName(parts.join('/'))} leads into a loop of symlinks`);
        if (target.startsWith('/')) folder = this.root;
        ahead.push(...target.split('/').reverse());
      } else if (writingLayer !== undefined && part !== '..') {
        if (!node || !('children' in node)) this.#spend('entries', 1);
        folder = this.#enter(folder, part, writingLayer);
      } else if (node && 'children' in node) {
        folder = node;
      } else {
        return undefined;
      }
    }
    return folder;
  }

  /** The folder of that name, which replaces anything else that has it. */
  #enter(parent: Folder, name: string, layer: number): Folder {
    const child = parent.children.get(name);
    if (child && 'children' in child.node) {
      child.layer = layer;
      return child.node;
    }
    const folder = newFolder(`${parent.path}${name}/`, parent);
    this.#put(parent, name, folder, layer);
    return folder;
  }

  #put(parent: Folder, name: string, node: Folder | Leaf, layer: number): void {
    const pathBytes = parent.path.length + name.length;
    if (name.length > 255 || pathBytes > MAX_PATH_BYTES || parent.depth >= MAX_DEPTH) {
      throw badImage(`${quoteName(parent.path + name)} has too long a path`);
    }
    this.#spend('nameBytes', pathBytes);
    parent.children.set(name, { node, layer });
  }

  #spend(what: keyof typeof TREE_LIMITS, amount: number): void {
    this.#left[what] -= amount;
    if (this.#left[what] < 0) throw badImage('it has too many files, or too many long paths. Use a smaller image');
  }
}

function newFolder(path: string, parent: Folder | undefined): Folder {
  const depth = parent ? parent.depth + 1 : 0;
  return { attributes: IMPLICIT_FOLDER, path, parent, depth, children: new Map(), clearedInLayer: -1 };
}

/** As Docker cleans a name, before any symlink is looked at: `..` stops at the root. */
function cleanPath(name: string): string[] {
  const parts: string[] = [];
  for (const part of name.split('/')) {
    if (part === '..') parts.pop();
    else if (part !== '' && part !== '.') parts.push(part);
  }
  return parts;
}

function hideLower(folder: Folder, name: string, layer: number): void {
  const child = folder.children.get(name);
  if (!child) return;
  if (child.layer < layer) folder.children.delete(name);
  else if ('children' in child.node) clearLower(child.node, layer);
}

function clearLower(folder: Folder, layer: number): void {
  // Or a layer of repeated markers would take quadratic time.
  if (folder.clearedInLayer === layer) return;
  folder.clearedInLayer = layer;
  for (const name of folder.children.keys()) hideLower(folder, name, layer);
}
