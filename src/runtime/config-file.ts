import { readFile, stat } from 'node:fs/promises';
import { dirname, resolve } from 'node:path';
import { parse } from 'yaml';
import type { z } from 'zod';
import { codeOf, messageOf, WeftError } from '../resources/errors.js';
import { MiB } from '../resources/quantity.js';
import { validate } from '../resources/validation.js';

/** Reads a YAML or JSON config file. Top-level fields named `…File` or `…Dir` become paths from the file's folder. */
export async function readConfig<Schema extends z.ZodType<object>>(
  path: string,
  schema: Schema,
): Promise<z.output<Schema>> {
  let document: unknown;
  try {
    if ((await stat(path)).size > MiB) throw new Error('it is larger than 1Mi');
    document = parse(decode(await readFile(path)), { logLevel: 'error', merge: true });
  } catch (error) {
    const cause = codeOf(error) === 'ENOENT' ? 'it does not exist' : messageOf(error).split(/:?\n/)[0];
    throw new WeftError('environment', `cannot read ${path}: ${cause}`);
  }
  if (document === null) throw new WeftError('invalid', `${path} is empty`);
  const config = validate(schema, document, path);
  const paths = Object.entries(config)
    .filter(([field, value]) => /(File|Dir)$/.test(field) && typeof value === 'string')
    .map(([field, value]) => [field, resolve(dirname(path), value)]);
  return Object.assign(config, Object.fromEntries(paths));
}

function decode(bytes: Buffer): string {
  const mark = bytes.subarray(0, 2).toString('hex');
  const encoding = mark === 'fffe' ? 'utf-16le' : mark === 'feff' ? 'utf-16be' : 'utf-8';
  try {
    return new TextDecoder(encoding, { fatal: true }).decode(bytes).replace(/\r\n?/g, '\n');
  } catch {
    throw new Error('it is not UTF-8 or UTF-16 text');
  }
}
