import type { z } from 'zod';
import { type FieldError, listSome, quote, WeftError } from './errors.js';

const MOST_FIELD_ERRORS = 20;

/** Parses `input`, or throws an error that names every bad field. `subject` says where the input came from. */
export function validate<Schema extends z.ZodType>(schema: Schema, input: unknown, subject?: string): z.output<Schema> {
  const result = schema.safeParse(input, { error: (issue) => (issue.input === undefined ? 'is required' : undefined) });
  if (result.success) return result.data;
  const errors = result.error.issues.flatMap(fieldErrors).slice(0, MOST_FIELD_ERRORS);
  const lines = errors.map(({ field, message }) => (field ? `${field}: ${message}` : message));
  throw new WeftError('invalid', (subject ? `${subject}: ` : '') + listSome(lines), errors);
}

function fieldErrors(issue: z.core.$ZodIssue): FieldError[] {
  if (issue.code === 'unrecognized_keys') {
    return issue.keys.map((key) => ({ field: fieldPath([...issue.path, key]), message: 'unknown field' }));
  }
  const message = (issue.code === 'invalid_key' && issue.issues[0]?.message) || issue.message;
  return [{ field: fieldPath(issue.path), message: message.replace(/^Invalid input: /, '') }];
}

function fieldPath(path: readonly PropertyKey[]): string {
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
