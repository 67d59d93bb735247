import { stringify } from 'yaml';
import type { Kind, RecordOf } from '../resources/kind.js';
import { plain } from '../resources/plain-text.js';
import { paint } from './terminal.js';

export type Format = 'table' | 'json' | 'yaml';
export type Row = Record<string, string | number | undefined>;

const COLOURS: Record<string, Parameters<typeof paint>[1]> = {
  Running: 'green',
  Ready: 'green',
  Succeeded: 'green',
  ok: 'green',
  healthy: 'green',
  unreachable: 'red',
  Failed: 'red',
  fail: 'red',
  Pending: 'yellow',
  Unknown: 'yellow',
  warn: 'yellow',
};

/** The columns of a table that grows, and their widths so far. */
export type Columns = Map<string, number>;

/** Columns in which every row is empty are left out, unless the table grows: then only its first rows get a header. */
export function printTable(rows: readonly Row[], growing?: Columns): void {
  const header = !growing?.size;
  const headings = Object.keys(rows[0] ?? {}).filter(
    (heading) => growing || rows.some((row) => (row[heading] ?? '') !== ''),
  );
  const cells = rows.map((row) =>
    headings.map((heading) => plain(String(row[heading] ?? '')).replaceAll('\n', ' ') || '-'),
  );
  const widths = headings.map((heading, column) =>
    cells.reduce((most, row) => Math.max(most, row[column]?.length ?? 0), growing?.get(heading) ?? heading.length),
  );
  for (const [column, heading] of headings.entries()) growing?.set(heading, widths[column] ?? 0);
  for (const row of header ? [headings, ...cells] : cells) {
    const padded = row.map((cell, column) => {
      const colour =
        Object.hasOwn(COLOURS, cell) && ['PHASE', 'STATE'].includes(headings[column] ?? '') ? COLOURS[cell] : undefined;
      return (colour ? paint(process.stdout, colour, cell) : cell) + ' '.repeat((widths[column] ?? 0) - cell.length);
    });
    console.log(padded.join('  ').trimEnd());
  }
}

/** Neither format escapes the C1 controls, which a terminal obeys. */
function escaped(text: string): string {
  return text.replace(/[\x7f-\x9f]/g, (char) => `\\u00${char.charCodeAt(0).toString(16)}`);
}

/** As `print`, for one of a stream: a line of JSON, or a YAML document. */
export function printItem(format: Format, data: unknown, forPeople: () => void): void {
  if (format === 'yaml') console.log('---');
  if (format === 'json') console.log(escaped(JSON.stringify(data)));
  else print(format, data, forPeople);
}

/** Prints `data` for a script, or calls `forPeople`. */
export function print(format: Format, data: unknown, forPeople: () => void): void {
  if (format === 'json') console.log(escaped(JSON.stringify(data, null, 2)));
  else if (format === 'yaml')
    process.stdout.write(escaped(stringify(data, { aliasDuplicateObjects: false, lineWidth: 0, compat: 'yaml-1.1' })));
  else forPeople();
}

function age(since: unknown): string {
  const seconds = Math.max(0, (Date.now() - Date.parse(String(since))) / 1000);
  const [size, unit] = (
    [
      [86_400, 'd'],
      [3600, 'h'],
      [60, 'm'],
    ] as const
  ).find(([each]) => seconds >= each) ?? [1, 's'];
  return `${Math.floor(seconds / size)}${unit}`;
}

export function rowOf(kind: Kind, { name, spec, status }: RecordOf<Kind>): Row {
  const { REASON, ...columns } = kind.columns(spec, status);
  return { NAME: name, ...columns, AGE: age(Reflect.get(Object(status), 'createdAt')), REASON };
}

export function printRecord(format: Format, kind: Kind, record: RecordOf<Kind>): void {
  print(format, record, () => printTable([rowOf(kind, record)]));
}
