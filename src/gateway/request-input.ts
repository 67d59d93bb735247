import type { IncomingMessage } from 'node:http';
import { z } from 'zod';
import type { Precondition } from '../control/commands.js';
import type { AgentConfig } from '../resources/config.js';
import { WeftError } from '../resources/errors.js';
import { requestIdSchema } from '../resources/journal.js';
import { revisionSchema } from '../resources/kind.js';
import { parseSize } from '../resources/quantity.js';
import { parseJson, validate } from '../resources/validation.js';

const UTF8 = new TextDecoder('utf-8', { fatal: true });

export const flagSchema = z.enum(['true', 'false']).optional();

export function countSchema(min: number, max: number) {
  return z.coerce.number({ error: 'must be a whole number' }).int().min(min).max(max).optional();
}

/** What every read of the cluster's state takes. */
export const readQuerySchema = z.strictObject({
  consistency: z.enum(['linearizable']).optional().describe('Confirm the read with a quorum.'),
});

/** What every route for logs takes. `follow` says how long that one goes on. */
export function logsQuery(follow: string, tail = 'Start this many lines from the end.') {
  return z.strictObject({ follow: flagSchema.describe(follow), tail: countSchema(0, 1_000_000).describe(tail) });
}

export const requestHeaders = {
  'Idempotency-Key': z
    .string()
    .regex(/^[ -~]{1,255}$/, 'must be 1 to 255 printable ASCII characters')
    .describe('A repeat by the same caller within 24 hours gets the first answer, and changes nothing.'),
  'Weft-Idempotency-Seconds': z
    .string()
    .regex(/^[1-9]\d{0,8}$/, 'must be a whole number of seconds')
    .describe('Keep the first answer only this long, for a key that will not be used again after that.'),
  'Weft-Min-Revision': revisionSchema.describe('Answer only from a view that has reached this revision.'),
  'Weft-Request-Id': requestIdSchema.describe(
    'Names the call in its answer, in logs and in events. Default: a new one.',
  ),
  'If-Match': z.string().describe('Only if the record still has this ETag.'),
  'If-None-Match': z.string().describe('With *, only if the record does not exist.'),
  'Last-Event-ID': z
    .string()
    .regex(/^\d{1,16}(\.\d{1,6})?$/, 'must be an event id, or the revision of a list')
    .describe('Resume a watch after this event id, or after the revision of a list.'),
};

export function checkedHeader(incoming: IncomingMessage, name: keyof typeof requestHeaders): string | undefined {
  const value = incoming.headers[name.toLowerCase()];
  return value === undefined ? undefined : checkedField(name, requestHeaders[name], value);
}

export function preconditionOf({ headers }: IncomingMessage): Precondition {
  return { ifMatch: headers['if-match'], ifNoneMatch: headers['if-none-match'] };
}

/** Its error names `field`. An object schema is dear to make, so only a bad value gets one. */
export function checkedField(field: string, schema: z.ZodType<string>, value: unknown): string | undefined {
  return schema.safeParse(value).data ?? validate(z.object({ [field]: schema }), { [field]: value })[field];
}

export function parseQuery<Schema extends z.ZodObject>(incoming: IncomingMessage, schema: Schema): z.output<Schema> {
  const url = incoming.url ?? '';
  const search = new URLSearchParams(url.includes('?') ? url.slice(url.indexOf('?')) : '');
  const values = [...search.keys()].map((name) => {
    const all = search.getAll(name);
    return [name, name === 'label' || all.length > 1 ? all : all[0]];
  });
  return validate(schema, Object.fromEntries(values), 'query');
}

/** The JSON body. An empty one reads as `{}`. */
export async function readJsonBody(incoming: IncomingMessage, limits: AgentConfig['limits']): Promise<unknown> {
  const limit = parseSize(limits.body);
  const tooLarge = (): WeftError => new WeftError('too_large', `the body is larger than the limit of ${limits.body}`);
  if (Number(incoming.headers['content-length']) > limit) throw tooLarge();
  const chunks: Buffer[] = [];
  let size = 0;
  await new Promise<void>((resolve, reject) => {
    const cutOff = (): void => reject(new WeftError('bad_request', 'the body was cut off'));
    if (incoming.destroyed) cutOff();
    incoming.on('data', (chunk: Buffer) => {
      size += chunk.length;
      if (size <= limit) chunks.push(chunk);
      else reject(tooLarge());
    });
    incoming.on('end', resolve).on('error', cutOff);
  });
  if (size === 0) return {};
  let text: string;
  try {
    text = UTF8.decode(chunks.length === 1 ? chunks[0] : Buffer.concat(chunks));
  } catch {
    throw new WeftError('invalid_json', 'the body is not valid UTF-8');
  }
  return parseJson(text, limits.nesting);
}
