import { readdir, stat } from 'node:fs/promises';
import { join } from 'node:path';
import { quote, WeftError } from '../resources/errors.js';
import { kinds } from '../resources/kinds.js';
import { type Manifest, manifestSchemas } from '../resources/manifest.js';
import { formatSize } from '../resources/quantity.js';
import { recordId } from '../resources/stored.js';
import { describeFlaws, type Piece, readPieces, readText } from '../runtime/documents.js';
import { type Flaw, isMapping, looseReader, type Path, suggest } from '../runtime/loose-input.js';

const MOST_ERRORS = 20;

async function filesOf(path: string): Promise<string[]> {
  if (!(await stat(path).catch(() => undefined))?.isDirectory()) return [path];
  const names = (await readdir(path, { recursive: true })).filter(
    (name) => /\.(ya?ml|json)$/i.test(name) && !/(^|\/)\./.test(name),
  );
  return names.sort().map((name) => join(path, name));
}

/** A record, a list of them, or a list as `ls` prints it. */
function recordsIn({ value }: Piece): [record: unknown, path: Path][] {
  if (Array.isArray(value)) return value.map((record, index) => [record, [index]]);
  if (isMapping(value) && !value.kind && Array.isArray(value.items))
    return value.items.map((record, index) => [record, ['items', index]]);
  return [[value, []]];
}

/** Reads files, folders and stdin (`-`). It reports all the mistakes that it finds, each with its file and line. */
export async function readManifests(
  paths: readonly string[],
  project: string,
  limitBytes: number,
): Promise<Manifest[]> {
  const readers = new Map(
    Object.values(kinds).map((kind) => [
      kind.name.toLowerCase(),
      { kind, read: looseReader(manifestSchemas[kind.plural]) },
    ]),
  );
  const records: Manifest[] = [];
  const errors: string[] = [];
  const firstIn = new Map<string, string>();
  const read = (value: unknown, file: string): Flaw[] => {
    if (!isMapping(value)) return [{ path: [], field: '', message: 'a record is a mapping with kind, name and spec' }];
    const reader = readers.get(String(value.kind).trim().toLowerCase());
    if (!reader) {
      const names = Object.values(kinds).map(({ name }) => name);
      const message =
        typeof value.kind === 'string'
          ? `${quote(value.kind)} is no kind; ${suggest(value.kind, names)}`
          : `is required; use one of ${names.join(', ')}`;
      return [{ path: ['kind'], field: 'kind', message }];
    }
    const result = reader.read(value);
    if ('flaws' in result) return result.flaws;
    const record: Manifest = Object.assign(
      result.data,
      reader.kind.inProject && { project: result.data.project ?? project },
    );
    const key = `${record.kind} ${recordId(record)}`;
    if (firstIn.has(key))
      return [
        { path: ['name'], field: 'name', message: `${key} is given twice, first in ${firstIn.get(key)}; remove one` },
      ];
    firstIn.set(key, file);
    records.push(record);
    return [];
  };

  let left = limitBytes;
  for (const path of new Set((await Promise.all(paths.map(filesOf))).flat())) {
    const text = await readText(path, limitBytes);
    left -= text.length;
    if (left < 0)
      throw new WeftError('too_large', `the files together are larger than the limit of ${formatSize(limitBytes)}`);
    const file = path === '-' ? 'stdin' : path;
    for (const piece of readPieces(file, text)) {
      for (const [value, under] of recordsIn(piece)) {
        const spec = isMapping(value) ? value.spec : undefined;
        // To a chart, "false" is true.
        if (isMapping(spec) && spec.chart && spec.values) spec.values = piece.typed([...under, 'spec', 'values']);
        if (value !== null && errors.length < MOST_ERRORS)
          errors.push(...describeFlaws(piece, read(value, file), under));
      }
      if (errors.length >= MOST_ERRORS) break;
    }
  }
  if (errors.length > 0) throw new WeftError('invalid', errors.slice(0, MOST_ERRORS).join('\n'));
  if (records.length === 0) throw new WeftError('invalid', `there are no records in ${paths.join(', ')}`);
  return records;
}
