import type { z } from 'zod';
import { type FieldError, listSome, quote, WeftError } from './errors.js';

const MOST_FIELD_ERRORS = 20;

type PlacedError = FieldError & { path: (string | number)[] };

export function safeValidate<Schema extends z.ZodType>(
  schema: Schema,
  input: unknown,
): { data: z.output<Schema> } | { flaws: PlacedError[] } {
  const quick = schema.safeParse(input);
  if (quick.success) return { data: quick.data };
  const { error = quick.error } = schema.safeParse(input, {
    error: (issue) => (issue.input === undefined ? 'is required' : undefined),
  });
  return { flaws: error.issues.slice(0, MOST_FIELD_ERRORS).flatMap(fieldErrors).slice(0, MOST_FIELD_ERRORS) };
}

/** Parses `input`, or throws an error that names every bad field. `subject` says where the input came from. */
export function validate<Schema extends z.ZodType>(schema: Schema, input: unknown, subject?: string): z.output<Schema> {
  const result = safeValidate(schema, input);
  if ('data' in result) return result.data;
  const errors = result.flaws.map(({ field, message }) => ({ field, message }));
  const lines = errors.map(({ field, message }) => (field ? `${field}: ${message}` : message));
  throw new WeftError('invalid', (subject ? `${subject}: ` : '') + listSome(lines), errors);
}

function fieldErrors(issue: z.core.$ZodIssue): PlacedError[] {
  const at = (steps: PropertyKey[], message: string): PlacedError => {
    return {
      path: steps.map((step) => (typeof step === 'number' ? step : String(step))),
      field: fieldPath(steps),
      message,
    };
  };
  if (issue.code === 'unrecognized_keys') return issue.keys.map((key) => at([...issue.path, key], 'unknown field'));
  const message = (issue.code === 'invalid_key' && issue.issues[0]?.message) || issue.message;
  return [at(issue.path, message.replace(/^Invalid input: /, ''))];
}

export function fieldPath(path: readonly PropertyKey[]): string {
  const steps = path.map((step) => {
    if (typeof step === 'number') return `[${step}]`;
    return /^[\w-]{1,80}$/.test(String(step)) ? `.${String(step)}` : `[${quote(String(step))}]`;
  });
  return steps.join('').replace(/^\./, '');
}

/** Parses JSON from outside, refusing what would be lost or would exhaust the stack later. */
export function parseJson(text: string, maxNesting: number): unknown {
  let value: unknown;
  try {
    value = JSON.parse(text);
  } catch (error) {
    throw new WeftError('invalid_json', `the body is not valid JSON: ${error instanceof Error ? error.message : ''}`);
  }
  for (let level = [value], depth = 1; level.length > 0; depth++) {
    const containers = level.filter((item) => typeof item === 'object' && item !== null);
    if (containers.length > 0 && depth > maxNesting) {
      throw new WeftError('invalid_json', `the body is nested deeper than ${maxNesting} levels`);
    }
    // Schemas drop this key without a word.
    if (containers.some((item) => Object.hasOwn(item, '__proto__'))) {
      throw new WeftError('invalid_json', 'the body has a key named "__proto__", which cannot be stored');
    }
    level = containers.flatMap((item) => Object.values(item));
  }
  return value;
}
