import { readdir, readFile, stat } from 'node:fs/promises';
import { join } from 'node:path';
import { type Bundle, bundleSchema, KEY_FILE_PREFIX } from '../resources/bundle.js';
import { codeOf, messageOf, quote, WeftError } from '../resources/errors.js';
import { keySchema } from '../resources/names.js';
import { keyIn, LONGEST_KEY } from '../resources/remote.js';

/** A bundle travels in one message, and reaches the appliance in another. */
const MOST_KEY_FILES = 64;
const MOST_BYTES = 256 * 1024;

async function readKeyFile(dir: string, name: string): Promise<[string, string]> {
  const [path, inBundle] = [join(dir, name), KEY_FILE_PREFIX + name];
  if (!keySchema.safeParse(name).success || !bundleSchema.keyType.safeParse(inBundle).success)
    throw new WeftError(
      'invalid',
      `${quote(name)} in ${dir}: a key file's name is up to 60 of A-Z, a-z, 0-9 and "_.-"`,
    );
  const unreadable = (error: unknown): never => {
    throw new WeftError('environment', `cannot read ${path}: ${messageOf(error)}`);
  };
  const about = await stat(path).catch(unreadable);
  const key = about.isFile() && about.size <= LONGEST_KEY && keyIn(await readFile(path, 'utf8').catch(unreadable));
  if (!key) throw new WeftError('invalid', `${path} must be a file with one key, in printable ASCII with no space`);
  return [inBundle, key];
}

/** The keys of external models and peers in `dir`, as files of a bundle. Hidden files are passed over. */
export async function readKeyFiles(dir: string): Promise<Bundle> {
  const all = await readdir(dir).catch((error) => {
    if (codeOf(error) === 'ENOENT') return [];
    throw new WeftError('environment', `cannot read ${dir}: ${messageOf(error)}`);
  });
  const names = all.filter((name) => !name.startsWith('.'));
  const tooMuch = new WeftError(
    'too_large',
    `${dir} may hold ${MOST_KEY_FILES} keys, of ${MOST_BYTES / 1024}Ki together: keep the rest in secrets`,
  );
  if (names.length > MOST_KEY_FILES) throw tooMuch;
  const files = await Promise.all(names.map((name) => readKeyFile(dir, name)));
  if (files.reduce((bytes, [, key]) => bytes + key.length, 0) > MOST_BYTES) throw tooMuch;
  return Object.fromEntries(files);
}
