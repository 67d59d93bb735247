// From what is typed into a form to a request, and from the server's errors back to the form's fields.

import { type FieldError, invalidField, messageOf, WeftError } from '../../resources/errors.js';

export interface Field {
  /** Into the request, as the server's errors name it: `spec.profiles[0].image`. */
  path: string;
  label: string;
  hint?: string;
  initial?: string;
  required?: boolean;
  /** Values, or values with their labels. */
  options?: readonly (string | readonly [value: string, label: string])[];
  multiline?: boolean;
  /** Throws the reason. It is not given empty text, which leaves the field out. */
  parse?(text: string): unknown;
}

export type Values = Record<string, unknown>;

export function wholeNumber(text: string): number {
  if (!/^\d+$/.test(text)) throw new Error('must be a whole number');
  return Number(text);
}

export function listOf<Item>(parse: (text: string) => Item): (text: string) => Item[] {
  return (text) =>
    text
      .split(/[\s,]+/)
      .filter(Boolean)
      .map(parse);
}

/** Splits as a shell does, by spaces, quotes and backslashes. Nothing is expanded. */
export function words(line: string): string[] {
  const part = /'([^']*)'|"((?:[^"\\]|\\.)*)"|\\(.)|([^\s'"\\]+)/gs;
  const word = new RegExp(`(?:${part.source})+`, 'gs');
  if (line.replace(word, '').trim()) throw new Error('has a quote that is not closed, or ends with a backslash');
  const unquote = (_: string, single?: string, double?: string, escaped?: string, bare?: string): string =>
    single ?? double?.replace(/\\(["\\$`])/g, '$1') ?? escaped ?? bare ?? '';
  return (line.match(word) ?? []).map((each) => each.replace(part, unquote));
}

/** Fields that come later in the form give way, so that free text can only add to what has a field of its own. */
function merged(first: unknown, later: unknown): unknown {
  if (typeof first !== 'object' || typeof later !== 'object' || !first || !later) return first ?? later;
  const [own, more] = [new Map(Object.entries(first)), new Map(Object.entries(later))];
  const entries = [...new Set([...own.keys(), ...more.keys()])].map((key) => [
    key,
    merged(own.get(key), more.get(key)),
  ]);
  return Array.isArray(first) ? entries.map(([, value]) => value) : Object.fromEntries(entries);
}

function nested(path: string, value: unknown): unknown {
  return path.split(/\.|(?=\[)/).reduceRight((inner, step) => (step === '[0]' ? [inner] : { [step]: inner }), value);
}

/** Throws as the server would. */
export function valuesOf(fields: readonly Field[], typed: (path: string) => string): Values {
  let values: unknown = {};
  for (const { path, required, parse = String } of fields) {
    const text = typed(path);
    if (!text.trim() && required) throw invalidField(path, 'is required');
    try {
      if (text.trim()) values = merged(values, nested(path, parse(text.includes('\n') ? text : text.trim())));
    } catch (error) {
      throw invalidField(path, messageOf(error));
    }
  }
  return Object(values);
}

/** Each goes to the field with the longest path that holds it. `general` is set if one has no field. */
export function placeErrors(
  fields: readonly Field[],
  error: unknown,
): { byField: Map<string, string[]>; general: boolean } {
  const errors: FieldError[] = error instanceof WeftError ? error.errors : [];
  const byField = new Map<string, string[]>();
  let general = error !== undefined && errors.length === 0;
  for (const { field, message } of errors) {
    const [place] = fields
      .filter(({ path }) => field === path || field.startsWith(`${path}.`) || field.startsWith(`${path}[`))
      .sort((a, b) => b.path.length - a.path.length);
    // A refusal of the whole spec, such as for lack of a host, is no fault of the box for its other fields.
    if (!place || (field === 'spec' && place.path === 'spec' && !/^(is not|must be)/.test(message))) general = true;
    else {
      const within = field
        .slice(place.path.length)
        .replace(/^\./, '')
        .replace(/^\[(\d+)\]/, (_, at) => `Item ${Number(at) + 1}`);
      byField.set(place.path, [...(byField.get(place.path) ?? []), within ? `${within}: ${message}` : message]);
    }
  }
  return { byField, general };
}
