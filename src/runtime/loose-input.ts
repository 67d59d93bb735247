import { z } from 'zod';
import type { FieldError } from '../resources/errors.js';
import { fieldPath, safeValidate } from '../resources/validation.js';

type JsonSchema = z.core.JSONSchema.JSONSchema;
export type Path = (string | number)[];
export type Flaw = FieldError & { path: Path };

export const BOOLEANS = new Map(
  Object.entries({ true: true, yes: true, on: true, false: false, no: false, off: false }),
);

function editDistance(a: string, b: string): number {
  let row = Array.from({ length: b.length + 1 }, (_, at) => at);
  for (const [i, letter] of [...a].entries()) {
    const next = [i + 1];
    for (const [j, other] of [...b].entries())
      next.push(Math.min((next[j] ?? 0) + 1, (row[j + 1] ?? 0) + 1, (row[j] ?? 0) + Number(letter !== other)));
    row = next;
  }
  return row.at(-1) ?? 0;
}

/** "did you mean …", or else the whole choice. */
export function suggest(word: string, choices: readonly string[]): string {
  const distance = (choice: string): number => editDistance(word.slice(0, 40).toLowerCase(), choice.toLowerCase());
  const [best] = choices.toSorted((a, b) => distance(a) - distance(b));
  if (best === undefined) return 'nothing belongs here';
  return distance(best) <= Math.max(2, best.length / 3) && distance(best) < best.length
    ? `did you mean "${best}"?`
    : `use one of ${choices.join(', ')}`;
}

export function isMapping(value: unknown): value is Record<string, unknown> {
  return typeof value === 'object' && value !== null && !Array.isArray(value);
}

function convertText(schema: JsonSchema, text: string): unknown {
  const word = text.trim().toLowerCase();
  // No leading zero: YAML versions disagree on whether 010 is eight or ten.
  if (schema.type === 'integer' || schema.type === 'number')
    return /^[-+]?(0|[1-9]\d*)(\.\d+)?$/.test(word) ? Number(word) : text;
  if (schema.type === 'boolean') return BOOLEANS.get(word) ?? text;
  return (
    (schema.enum ?? [schema.const]).find((choice) => typeof choice === 'string' && choice.toLowerCase() === word) ??
    text
  );
}

function convert(schema: JsonSchema | boolean | undefined, value: unknown, path: Path, flaws: Flaw[]): unknown {
  if (typeof schema !== 'object') return value;
  if (value === null && schema.type === 'string')
    flaws.push({
      path,
      field: fieldPath(path),
      message: 'has no value; write "" for empty text, or "null" for that word',
    });
  if (typeof value === 'string') return convertText(schema, value);
  if (Array.isArray(value))
    return value.map((item, index) =>
      convert(Array.isArray(schema.items) ? undefined : schema.items, item, [...path, index], flaws),
    );
  if (!isMapping(value) || schema.type !== 'object') return value;
  const { properties = {}, additionalProperties, required = [] } = schema;
  const result: Record<string, unknown> = {};
  for (const [key, item] of Object.entries(value)) {
    const known = Object.hasOwn(properties, key) ? properties[key] : undefined;
    if (key === '__proto__' || (!known && additionalProperties === false)) {
      flaws.push({
        path: [...path, key],
        field: fieldPath([...path, key]),
        message: `unknown field; ${suggest(key, Object.keys(properties))}`,
      });
    } else if (item !== null || !known) {
      result[key] = convert(known ?? additionalProperties, item, [...path, key], flaws);
    }
  }
  // A field with nothing after its colon counts as left out, and a mapping that is left out as empty.
  for (const key of required) {
    const wanted = properties[key];
    if (result[key] === undefined && typeof wanted === 'object' && wanted.type === 'object') result[key] = {};
  }
  return result;
}

/**
 * A reader for values in which every scalar is still the text that was typed. The schema says which are numbers or
 * booleans, so `"4"` is four where a count belongs, and `1.10` stays "1.10" where text does.
 */
export function looseReader<Schema extends z.ZodType>(
  schema: Schema,
): (value: unknown) => { data: z.output<Schema> } | { flaws: Flaw[] } {
  const described = z.toJSONSchema(schema, { io: 'input', unrepresentable: 'any' });
  return (value) => {
    const flaws: Flaw[] = [];
    const converted = convert(described, value, [], flaws);
    return flaws.length > 0 ? { flaws } : safeValidate(schema, converted);
  };
}
