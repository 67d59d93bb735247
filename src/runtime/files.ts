import { createHash, randomBytes } from 'node:crypto';
import { createWriteStream } from 'node:fs';
import { mkdir, open, readFile, rename, rm } from 'node:fs/promises';
import { homedir } from 'node:os';
import { dirname, isAbsolute, join } from 'node:path';
import { pipeline } from 'node:stream/promises';
import { fileURLToPath } from 'node:url';
import { z } from 'zod';
import { codeOf, messageOf, WeftError } from '../resources/errors.js';
import { formatSize } from '../resources/quantity.js';
import { validate } from '../resources/validation.js';

/** Replaces a file whole and durably: a crash leaves the old content or the new. */
export async function writeAtomic(path: string, data: string | Uint8Array, mode = 0o600): Promise<void> {
  await mkdir(dirname(path), { recursive: true, mode: 0o700 });
  const temporary = `${path}.${randomBytes(4).toString('hex')}.tmp`;
  const file = await open(temporary, 'wx', mode);
  try {
    await file.writeFile(data);
    await file.sync();
  } catch (error) {
    await rm(temporary, { force: true });
    throw error;
  } finally {
    await file.close();
  }
  await rename(temporary, path);
  await syncPath(dirname(path));
}

/** True if it wrote. */
export async function writeIfChanged(path: string, text: string, mode?: number): Promise<boolean> {
  if ((await readIfPresent(path)) === text) return false;
  await writeAtomic(path, text, mode);
  return true;
}

/** Gives the SHA-256 of what it wrote. The file is not synced, and is the caller's to remove after a failure. */
export async function writeHashed(
  path: string,
  data: AsyncIterable<Uint8Array>,
  mostBytes = Number.POSITIVE_INFINITY,
): Promise<string> {
  const hash = createHash('sha256');
  async function* hashed(): AsyncGenerator<Uint8Array> {
    let bytes = 0;
    for await (const chunk of data) {
      bytes += chunk.length;
      if (bytes > mostBytes) throw new WeftError('invalid', `it is larger than ${formatSize(mostBytes)}`);
      hash.update(chunk);
      yield chunk;
    }
  }
  await pipeline(hashed(), createWriteStream(path, { mode: 0o644 }));
  return hash.digest('hex');
}

export async function syncPath(path: string): Promise<void> {
  const handle = await open(path, 'r');
  await handle.sync().finally(() => handle.close());
}

export async function readIfPresent(path: string): Promise<string | undefined> {
  try {
    return await readFile(path, 'utf8');
  } catch (error) {
    if (codeOf(error) === 'ENOENT') return undefined;
    throw new WeftError('environment', `cannot read ${path}: ${messageOf(error)}`);
  }
}

export async function readRequired(path: string, what: string): Promise<string> {
  const text = await readIfPresent(path);
  if (text === undefined) throw new WeftError('environment', `cannot read ${what}: ${path} does not exist`);
  return text;
}

const STATE_FORMAT = 1;

/** One of Weft's own state files, with its format version. */
export function stateText(state: object): string {
  return `${JSON.stringify({ format: STATE_FORMAT, ...state })}\n`;
}

export function writeState(path: string, state: object): Promise<void> {
  return writeAtomic(path, stateText(state));
}

/** Reads what `writeState` wrote. A file from a newer release is refused, and left as it is. */
export async function readState<Schema extends z.ZodType>(
  path: string,
  schema: Schema,
): Promise<z.output<Schema> | undefined> {
  const text = await readIfPresent(path);
  if (text === undefined) return undefined;
  let state: unknown;
  try {
    state = JSON.parse(text);
  } catch (error) {
    throw new WeftError('environment', `${path} is damaged: ${messageOf(error)}`);
  }
  const { format } = validate(z.object({ format: z.int() }), state, path);
  if (format > STATE_FORMAT) {
    throw new WeftError('environment', `${path} has format ${format}, from a newer release: upgrade Weft to read it`);
  }
  return validate(schema, state, path);
}

const USER_FOLDERS = { CONFIG: '.config', CACHE: '.cache', STATE: '.local/state' };

/** Weft's folder under one of the XDG base folders. */
export function userFolder(kind: keyof typeof USER_FOLDERS): string {
  const base = process.env[`XDG_${kind}_HOME`];
  return join(base && isAbsolute(base) ? base : join(homedir(), USER_FOLDERS[kind]), 'weft');
}

/** A file that ships in the package. */
export function packageFile(path: string): string {
  return fileURLToPath(new URL(`../../${path}`, import.meta.url));
}

/** In the package. Its script is for browsers, and so is no module of Weft's. */
export const CONSOLE_FOLDER = 'dist/console';
