import { FileTree, type Folder, type Leaf } from './file-tree.js';
import { type Attributes, attributesOf } from './layer-entry.js';
import { type Extent, readLayer } from './layer-reader.js';
import { tooLarge } from './messages.js';
import { type Write, writeSquashfs } from './squashfs.js';
import { paddingAfter, tarHeader } from './tar-headers.js';
import { readTar } from './tar-reader.js';

export interface FlattenOptions {
  tools: { mksquashfs: string; zstd: string };
  /** Of all layers together, uncompressed. */
  maxBytes: number;
  needRoom(bytes: number): Promise<void>;
  onProgress(text: string): void;
  signal: AbortSignal;
}

/**
 * Makes a squashfs of what the layers leave. They are read twice: first for which entries survive,
 * then for their content. mksquashfs gets a tar with headers written here, and none of the tenant's.
 */
export async function flatten(layers: readonly Extent[], disk: string, options: FlattenOptions): Promise<void> {
  const { root, bytes } = await buildTree(layers, options);
  await options.needRoom(bytes);
  const { mksquashfs } = options.tools;
  await writeSquashfs({ disk, root: root.attributes, mksquashfs, signal: options.signal }, async (write) => {
    const contents = layers.map(() => new Map<number, Content>());
    await writeFolder(root, contents, write);
    for (const [index, layer] of layers.entries()) {
      options.onProgress(`unpacking layer ${index + 1} of ${layers.length}`);
      const wanted = contents[index];
      if (wanted?.size) await writeContents(layer, wanted, write, options);
    }
  });
}

async function buildTree(layers: readonly Extent[], options: FlattenOptions): Promise<{ root: Folder; bytes: number }> {
  const { tools, maxBytes, signal } = options;
  const tree = new FileTree();
  let bytes = 0;
  async function* counted(chunks: AsyncIterable<Uint8Array>): AsyncGenerator<Uint8Array> {
    for await (const chunk of chunks) {
      bytes += chunk.length;
      if (bytes > maxBytes) throw tooLarge(maxBytes);
      yield chunk;
    }
  }
  for (const [index, layer] of layers.entries()) {
    const what = `layer ${index + 1}`;
    options.onProgress(`checking ${what} of ${layers.length}`);
    const bytesBefore = bytes;
    let entry = 0;
    await readTar(counted(readLayer(layer, what, tools.zstd, signal)), what, (item) => {
      const attributes = attributesOf(item);
      if (bytesBefore + item.start + attributes.size > maxBytes) throw tooLarge(maxBytes);
      tree.apply(item.header.name, attributes, index, entry++);
    });
  }
  return { root: tree.root, bytes };
}

/** A regular file, and the names that it still has. */
interface Content {
  leaf: Leaf;
  path: string;
  links: string[];
}

/** Writes all that has no content, and notes the rest in `contents`, by layer and entry. */
async function writeFolder(folder: Folder, contents: readonly Map<number, Content>[], write: Write): Promise<void> {
  for (const [name, { node }] of folder.children) {
    const path = folder.path + name;
    if ('children' in node || node.attributes.type !== 'file') {
      await write(tarHeader(path, node.attributes));
      if ('children' in node) await writeFolder(node, contents, write);
      continue;
    }
    const known = contents[node.layer]?.get(node.entry);
    if (known) known.links.push(path);
    else contents[node.layer]?.set(node.entry, { leaf: node, path, links: [] });
  }
}

function writeContents(
  layer: Extent,
  wanted: ReadonlyMap<number, Content>,
  write: Write,
  { tools, signal }: FlattenOptions,
): Promise<void> {
  let entry = 0;
  return readTar(readLayer(layer, 'a layer', tools.zstd, signal), 'a layer', async ({ content }) => {
    const file = wanted.get(entry++);
    if (!file) return;
    const { attributes } = file.leaf;
    await write(tarHeader(file.path, attributes));
    if (attributes.size > 0) {
      for await (const chunk of content) await write(chunk);
      await write(paddingAfter(attributes.size));
    }
    const link: Attributes = { ...attributes, type: 'link', size: 0, target: file.path, capability: undefined };
    for (const path of file.links) await write(tarHeader(path, link));
  });
}
