import { execFileSync } from 'node:child_process';
import { createHash } from 'node:crypto';
import { mkdirSync, readdirSync, readFileSync, statSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { ImageCache } from '../../src/oci/image-cache.js';
import { programs } from './programs.js';
import { tempDir } from './scope.js';

const FLAGS = { file: 0, link: 1, symlink: 2, 'character-device': 3, 'block-device': 4, directory: 5, fifo: 6 };
const MODES = { directory: 0o755, symlink: 0o777 };

export function sha256(bytes) {
  return `sha256:${createHash('sha256').update(bytes).digest('hex')}`;
}

function block(fields, content) {
  const { name, flag, mode = 0, uid = 0, gid = 0, mtime = 0, linkname = '', size = content.length } = fields;
  const header = Buffer.alloc(512);
  const octal = (value, at, width) => header.write(value.toString(8).padStart(width - 1, '0'), at, width - 1);
  header.write(name, 0, 100);
  octal(mode, 100, 8);
  octal(uid, 108, 8);
  octal(gid, 116, 8);
  octal(size, 124, 12);
  octal(mtime, 136, 12);
  header.write(`        ${flag}${linkname}`, 148, 109);
  header.write('ustar\u000000', 257);
  octal(fields.devmajor ?? 0, 329, 8);
  octal(fields.devminor ?? 0, 337, 8);
  const checksum = header.reduce((sum, byte) => sum + byte);
  header.write(`${checksum.toString(8).padStart(6, '0')}\0`, 148);
  return [header, content, Buffer.alloc(-content.length & 511)];
}

function paxRecord([key, value]) {
  const rest = Buffer.concat([Buffer.from(` ${key}=`), Buffer.from(value), Buffer.from('\n')]);
  const length = rest.length + String(rest.length + String(rest.length).length).length;
  return Buffer.concat([Buffer.from(String(length)), rest]);
}

/**
 * A tar of `{name, content?, type?, linkname?, mode?, uid?, gid?, mtime?, pax?, size?}`, written as given, however wrong.
 * Types are named as in tar-stream, and a name that ends with a slash is a folder.
 */
export function layer(entries) {
  const blocks = entries.flatMap((entry) => {
    const { name, type = name.endsWith('/') ? 'directory' : 'file', content = '', linkname = '' } = entry;
    const pax = { ...entry.pax };
    if (Buffer.byteLength(name) > 100) pax.path = name;
    if (Buffer.byteLength(linkname) > 100) pax.linkpath = linkname;
    for (const id of ['uid', 'gid']) if (entry[id] >= 8 ** 7) pax[id] = String(entry[id]);
    const records = Buffer.concat(Object.entries(pax).map(paxRecord));
    const fields = { mtime: 1_700_000_000, ...entry, flag: FLAGS[type] ?? type };
    return [
      ...(records.length > 0 ? block({ name: 'pax', flag: 'x' }, records) : []),
      ...block({ ...fields, mode: entry.mode ?? MODES[type] ?? 0o644 }, Buffer.from(content)),
    ];
  });
  return Buffer.concat([...blocks, Buffer.alloc(1024)]);
}

/** Writes an OCI layout with one image, and gives `dir`. Layers are plain tars, or compressed with gzip or zstd. */
export function writeLayout(dir, { layers, config = {}, architecture = 'amd64' }) {
  mkdirSync(join(dir, 'blobs/sha256'), { recursive: true });
  const blob = (type, content) => {
    const bytes = Buffer.isBuffer(content) ? content : Buffer.from(JSON.stringify(content));
    writeFileSync(join(dir, 'blobs', sha256(bytes).replace(':', '/')), bytes);
    return { mediaType: `application/vnd.oci.image.${type}`, digest: sha256(bytes), size: bytes.length };
  };
  const suffix = (bytes) => ({ '1f8b': '+gzip', '28b5': '+zstd' })[bytes.toString('hex', 0, 2)] ?? '';
  const rootfs = { type: 'layers', diff_ids: layers.map(sha256) };
  const manifest = blob('manifest.v1+json', {
    schemaVersion: 2,
    mediaType: 'application/vnd.oci.image.manifest.v1+json',
    config: blob('config.v1+json', { os: 'linux', architecture, config, rootfs }),
    layers: layers.map((bytes) => blob(`layer.v1.tar${suffix(bytes)}`, bytes)),
  });
  writeFileSync(join(dir, 'index.json'), JSON.stringify({ schemaVersion: 2, manifests: [manifest] }));
  writeFileSync(join(dir, 'oci-layout'), '{"imageLayoutVersion":"1.0.0"}');
  return dir;
}

/** The files under `dir`, as entries for `layer`. */
export function entriesOf(dir, prefix = '') {
  return readdirSync(dir, { recursive: true })
    .filter((name) => statSync(join(dir, name)).isFile())
    .map((name) => ({ name: prefix + name, content: readFileSync(join(dir, name)) }));
}

export function archiveOf(scope, image) {
  return layer(entriesOf(writeLayout(tempDir(scope), image)));
}

export async function openCache(scope, { dir = tempDir(scope), ...options } = {}) {
  const defaults = {
    tools: await programs(),
    maxBytes: 2 ** 30,
    limitBytes: Number.POSITIVE_INFINITY,
    maxImageBytes: 2 ** 26,
    inUse: () => [],
  };
  return scope.add(await ImageCache.open(dir, { ...defaults, ...options }));
}

export function imageRequest(source, more = {}) {
  return { source, access: {}, onProgress: () => {}, signal: new AbortController().signal, ...more };
}

export function importRequest(archive, { project = 'acme', ...more } = {}) {
  const source = { digest: sha256(archive), blob: { project, id: 'one', bytes: archive.length } };
  async function* openBlob() {
    yield archive;
  }
  return imageRequest(source, { openBlob, ...more });
}

/** Reads a squashfs with unsquashfs. `list` gives "MODE UID/GID PATH" for all below the root. */
export async function inspectDisk(disk) {
  const { unsquashfs } = await programs();
  const run = (...args) => execFileSync(unsquashfs, args, { encoding: 'utf8', env: { ...process.env, TZ: 'UTC' } });
  const lines = run('-lln', '-d', '', disk).trimEnd().split('\n');
  const [root, ...list] = lines.map((line) => line.replace(/^(\S+ \S+) .*? \d\d:\d\d ?/, '$1 ').trim());
  const paths = list.map((line) => line.split(' ').slice(2).join(' '));
  return { root, list, paths, lines, run, read: (path) => run('-no-wildcards', '-cat', disk, path) };
}
