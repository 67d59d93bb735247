// The one reader of files that people write: YAML or JSON, in UTF-8 or UTF-16.
import { createReadStream } from 'node:fs';
import { Composer, type Document, isMap, isNode, isScalar, isSeq, Parser, parseDocument, visit } from 'yaml';
import { codeOf, messageOf, WeftError } from '../resources/errors.js';
import { formatSize } from '../resources/quantity.js';
import { BOOLEANS, type Flaw, type Path } from './loose-input.js';

const MOST_NESTING = 64;
const MOST_ALIASES = 10_000;
/** A YAML list longer than this is parsed item by item: whole, it takes a hundred times its size in memory. */
const BIG_LIST_CHARS = 256 * 1024;
const yamlOptions = {
  schema: 'failsafe',
  customTags: ['null' as const],
  merge: true,
  logLevel: 'silent' as const,
  prettyErrors: false,
};

/** A document, or one item of a long list. Its scalars are text, or null. */
export interface Piece {
  value: unknown;
  /** "FILE:LINE" of what is at `path`, or of the nearest thing above it. */
  place(path: Path): string;
  /** What is at `path`, with numbers and booleans, for a part that no schema describes. */
  typed(path: Path): unknown;
}

export function describeFlaws(piece: Piece, flaws: readonly Flaw[], under: Path = []): string[] {
  return flaws.map(
    ({ path, field, message }) => `${piece.place([...under, ...path])}: ${field ? `${field}: ` : ''}${message}`,
  );
}

/** `-` is stdin. */
export async function readText(path: string, limitBytes: number): Promise<string> {
  try {
    const chunks: Buffer[] = [];
    let size = 0;
    for await (const chunk of path === '-' ? process.stdin : createReadStream(path)) {
      size += chunk.length;
      if (size > limitBytes) throw new Error(`it is larger than the limit of ${formatSize(limitBytes)}`);
      chunks.push(chunk);
    }
    return decode(Buffer.concat(chunks));
  } catch (error) {
    throw new WeftError(
      'environment',
      `cannot read ${path}: ${codeOf(error) === 'ENOENT' ? 'it does not exist' : messageOf(error)}`,
    );
  }
}

function decode(bytes: Buffer): string {
  const [first, second] = bytes;
  const encoding = first === 0xfe || first === 0 ? 'utf-16be' : first === 0xff || second === 0 ? 'utf-16le' : 'utf-8';
  try {
    // A byte order mark may also start a line, where files were joined with `cat`.
    return new TextDecoder(encoding, { fatal: true })
      .decode(bytes)
      .replace(/\r\n?/g, '\n')
      .replace(/^\ufeff/gm, '');
  } catch {
    throw new Error('it is not UTF-8 or UTF-16 text; save it as UTF-8');
  }
}

function offsetIn(document: Document, path: Path): number {
  let node: unknown = document.contents;
  let offset = isNode(node) ? (node.range?.[0] ?? 0) : 0;
  for (const step of path) {
    const pair = isMap(node) ? node.items.find(({ key }) => isScalar(key) && key.value === step) : undefined;
    node = isSeq(node) ? node.items[Number(step)] : pair?.value;
    const start = pair?.key ?? node;
    if (isNode(start)) offset = start.range?.[0] ?? offset;
  }
  return offset;
}

/** Only scalars without quotes change. */
function typedIn(original: Document, path: Path): unknown {
  const document = original.clone();
  visit(document, {
    Scalar(key, scalar) {
      if (key === 'key' || scalar.type !== 'PLAIN' || scalar.tag || typeof scalar.value !== 'string') return;
      const isNumber = /^[-+]?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?$/.test(scalar.value);
      scalar.value = isNumber ? Number(scalar.value) : (BOOLEANS.get(scalar.value.toLowerCase()) ?? scalar.value);
    },
  });
  return path.reduce<unknown>((value, step) => Object(value)[step], document.toJS({ maxAliasCount: MOST_ALIASES }));
}

/** The pieces of a file, one at a time, so that only one is ever parsed in memory. Empty documents are left out. */
export function* readPieces(name: string, text: string): Generator<Piece> {
  const at = (offset: number): string => {
    let line = 1;
    for (let index = text.indexOf('\n'); index !== -1 && index < offset; index = text.indexOf('\n', index + 1)) line++;
    return `${name}:${line}`;
  };
  const fail = (offset: number, message: string): WeftError => new WeftError('invalid', `${at(offset)}: ${message}`);
  const json = /^\s*[[{]/.test(text) ? readJson(text, fail) : undefined;
  if (json) {
    for (const { value, start, end } of json) {
      const parsed = (): Document => parseDocument(text.slice(start, end), yamlOptions);
      yield { value, place: (path) => at(start + offsetIn(parsed(), path)), typed: (path) => typedIn(parsed(), path) };
    }
    return;
  }
  for (const [start, end] of cutLongList(text)) {
    const part = text.slice(start, end);
    const deep = new RegExp(`(?:[[{]\\s*){${MOST_NESTING * 4}}`).exec(part);
    if (deep) throw fail(start + deep.index, `it is nested deeper than ${MOST_NESTING} levels`);
    for (const document of new Composer(yamlOptions).compose(new Parser().parse(part))) {
      const [error] = document.errors;
      if (error?.code === 'DUPLICATE_KEY') {
        const key = /[^:\n]*/.exec(part.slice(error.pos[0], error.pos[0] + 80))?.[0];
        throw fail(start + error.pos[0], `the key ${key} is given twice; remove one, or put "---" between two records`);
      }
      if (error)
        throw fail(start + error.pos[0], error.message + hintFor(part.slice(error.pos[0], error.pos[0] + 200)));
      // Standard tags say nothing that the schema does not. Any other asks for something that will not happen.
      const tag = document.warnings.find(
        ({ code, pos }) => code === 'TAG_RESOLVE_FAILED' && !/^!!(int|float|bool)/.test(part.slice(...pos)),
      );
      if (tag) throw fail(start + tag.pos[0], 'a tag ("!") means nothing here; put the value in quotes if it is text');
      const place = (path: Path): string => at(start + offsetIn(document, path));
      let value: unknown;
      try {
        value = document.toJS({ maxAliasCount: MOST_ALIASES });
      } catch (cause) {
        // The parser would name the alias, which may be a password that begins with "*".
        const [, alias] = /^Unresolved alias.*?: (.*)/s.exec(messageOf(cause)) ?? [];
        if (alias)
          throw fail(
            start + part.indexOf(`*${alias}`),
            'an alias ("*") has no anchor before it; put the value in quotes if it is text',
          );
        throw fail(start + offsetIn(document, []), messageOf(cause));
      }
      if (isTooDeep(value, 0))
        throw fail(start + offsetIn(document, []), `it is nested deeper than ${MOST_NESTING} levels`);
      if (value !== null && value !== '') yield { value, place, typed: (path) => typedIn(document, path) };
    }
  }
}

/** Two things that come with text copied from a web page, and that the parser's message does not name. */
function hintFor(text: string): string {
  if (text.startsWith('```')) return '; remove the Markdown fence';
  return text.includes('\u00a0') ? '; there is a no-break space here, which should be an ordinary one' : '';
}

function isTooDeep(value: unknown, depth: number): boolean {
  return (
    typeof value === 'object' &&
    value !== null &&
    (depth >= MOST_NESTING || Object.values(value).some((item) => isTooDeep(item, depth + 1)))
  );
}

/** Cuts at the items of a list that starts in the first column. Aliases could cross a cut, so then there is none. */
function cutLongList(text: string): [start: number, end: number][] {
  const cuttable = text.length > BIG_LIST_CHARS && !/^[^-\s#]/m.test(text) && !/[\s[{,]\*\w/.test(text);
  const starts = [0, ...(cuttable ? [...text.matchAll(/^-\s/gm)].map(({ index }) => index) : [])];
  return starts.map((start, index) => [start, starts[index + 1] ?? text.length]);
}

function unescaped(string: string): string {
  try {
    return JSON.parse(string);
  } catch {
    return string;
  }
}

/** JSON is YAML too, but this is many times faster. Undefined if the text is not JSON. */
function readJson(
  text: string,
  fail: (offset: number, message: string) => Error,
): { value: unknown; start: number; end: number }[] | undefined {
  const open: Set<string>[] = [];
  const items: number[] = [];
  let flaw: Error | undefined;
  const quoted = text.replace(
    /("[^"\\]*(?:\\.[^"\\]*)*")(\s*:)?|[[\]{}]|-?\d[\d.eE+-]*|true|false/g,
    (token, string, colon, offset) => {
      if (token === '{' || token === '[') {
        if (open.length === 1) items.push(offset);
        if (open.push(new Set()) > MOST_NESTING) throw fail(offset, `it is nested deeper than ${MOST_NESTING} levels`);
      } else if (token === '}' || token === ']') {
        open.pop();
      } else if (colon) {
        const key = string.includes('\\') ? unescaped(string) : string.slice(1, -1);
        if (open.at(-1)?.has(key)) flaw ??= fail(offset, `the key ${string} is given twice; remove one`);
        open.at(-1)?.add(key);
      } else if (!string) {
        return `"${token}"`;
      }
      return token;
    },
  );
  let value: unknown;
  try {
    value = JSON.parse(quoted);
  } catch {
    return undefined;
  }
  if (flaw) throw flaw;
  if (!Array.isArray(value) || value.length !== items.length) return [{ value, start: 0, end: text.length }];
  return items.map((start, index) => ({ value: value[index], start, end: items[index + 1] ?? text.length }));
}
