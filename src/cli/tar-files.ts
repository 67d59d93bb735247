// Files of this machine to a tar, and back.

import { createReadStream } from 'node:fs';
import { link, lstat, mkdir, open, readdir, readlink, rename, rm, symlink } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import { Readable } from 'node:stream';
import { pipeline } from 'node:stream/promises';
import { extract, type Pack, pack } from 'tar-stream';
import { codeOf, quote, WeftError } from '../resources/errors.js';
import { randomId } from '../runtime/secrets.js';
import { tell } from './terminal.js';

async function add(tar: Pack, path: string, name: string): Promise<void> {
  const stats = await lstat(path);
  const header = { name, mode: stats.mode & 0o777, mtime: stats.mtime };
  if (stats.isFile()) await pipeline(createReadStream(path), tar.entry({ ...header, size: stats.size }));
  else if (stats.isSymbolicLink()) tar.entry({ ...header, type: 'symlink', linkname: await readlink(path) });
  else if (!stats.isDirectory()) tell(`warning: ${path} is no file, folder or link, and is left out`);
  else {
    tar.entry({ ...header, type: 'directory' });
    for (const child of (await readdir(path)).sort()) await add(tar, join(path, child), `${name}/${child}`);
  }
}

/** A tar of the file or folder at `path`, which is called `name` in it. */
export function packPath(path: string, name: string): AsyncIterable<Uint8Array> {
  const tar = pack();
  add(tar, path, name).then(
    () => tar.finalize(),
    (error) => tar.destroy(error),
  );
  return Readable.from(tar);
}

/** Throws if the way from `root` down `steps` leads through a link. */
async function resolveInside(root: string, steps: readonly string[]): Promise<string> {
  let path = root;
  for (const step of steps) {
    if (!(await lstat(path)).isDirectory()) throw new WeftError('conflict', `${path} is not a folder`);
    path = join(path, step);
  }
  return path;
}

/** Unpacks a tar that holds `top` and what is under it, as `target`. It comes from a guest, so nothing may land outside. */
export async function unpackTo(tar: AsyncIterable<Uint8Array>, top: string, target: string): Promise<void> {
  const place = (name: string): Promise<string> => {
    const steps = name.split('/').filter((step) => step !== '' && step !== '.');
    if (
      (top !== '.' && steps.shift() !== top) ||
      steps.some((step) => step === '..' || (process.platform === 'win32' && /[\\:]/.test(step)))
    )
      throw new WeftError('conflict', `the guest sent ${quote(name)}, which was not asked for`);
    return resolveInside(target, steps);
  };
  const entries = extract();
  const write = async (): Promise<void> => {
    for await (const entry of entries) {
      const { name, type, mode = 0o644, linkname, mtime = new Date() } = entry.header;
      const path = await place(name);
      if (type === 'directory')
        await mkdir(path, (mode & 0o777) | 0o700).catch((error) => codeOf(error) === 'EEXIST' || Promise.reject(error));
      else if (type === 'symlink') await rm(path, { force: true }).then(() => symlink(linkname ?? '', path));
      else if (type === 'file') await replaceFile(path, Readable.from(entry), mode & 0o777, mtime);
      else if (type === 'link') await replaceByLink(path, await place(linkname ?? ''));
      else tell(`warning: ${name} is no file, folder or link, and is left out`);
      entry.resume();
    }
  };
  await Promise.all([pipeline(tar, entries), write()]);
}

/** Never a copy, or a small tar could fill the disk. */
async function replaceByLink(path: string, original: string): Promise<void> {
  if (!(await lstat(original)).isFile())
    throw new WeftError('conflict', `the guest sent a hard link to ${quote(original)}, which is not a file`);
  const partial = join(dirname(path), `.weft-${randomId()}`);
  await link(original, partial);
  await rename(partial, path).finally(() => rm(partial, { force: true }));
}

/** The new file takes the place of the old one only when it is whole. */
async function replaceFile(path: string, content: AsyncIterable<Uint8Array>, mode: number, mtime: Date): Promise<void> {
  const partial = join(dirname(path), `.weft-${randomId()}`);
  const file = await open(partial, 'wx', mode);
  try {
    for await (const chunk of content) await file.appendFile(chunk);
    await file.utimes(mtime, mtime);
    await rename(partial, path);
  } finally {
    await file.close();
    await rm(partial, { force: true });
  }
}
