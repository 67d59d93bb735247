import { dirname, resolve } from 'node:path';
import type { z } from 'zod';
import { WeftError } from '../resources/errors.js';
import { MiB } from '../resources/quantity.js';
import { describeFlaws, readPieces, readText } from './documents.js';
import { looseReader } from './loose-input.js';

/** Reads a config file. Top-level fields named `…File` or `…Dir` become paths from the file's folder. */
export async function readConfig<Schema extends z.ZodType<object>>(
  path: string,
  schema: Schema,
): Promise<z.output<Schema>> {
  const [piece, extra] = readPieces(path, await readText(path, MiB));
  if (!piece) throw new WeftError('invalid', `${path} is empty`);
  if (extra) throw new WeftError('invalid', `${extra.place([])}: a config file holds one document`);
  const result = looseReader(schema)(piece.value);
  if ('flaws' in result) throw new WeftError('invalid', describeFlaws(piece, result.flaws).join('\n'));
  const paths = Object.entries(result.data)
    .filter(([field, value]) => /(File|Dir)$/.test(field) && typeof value === 'string')
    .map(([field, value]) => [field, resolve(dirname(path), value)]);
  return Object.assign(result.data, Object.fromEntries(paths));
}
