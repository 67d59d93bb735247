// What a call to a model says, checked at the edge.

import type { IncomingHttpHeaders } from 'node:http';
import { invalidField, messageOf, quote, WeftError } from '../resources/errors.js';

const MOST_TAGS = 8;
const TAG = /^[\w.:/=@-]{1,64}$/;
const MOST_HOPS = 4;
const CLUSTER_ID = /^[\w-]{1,64}$/;

function listIn(header: string | string[] | undefined): string[] {
  return header === undefined
    ? []
    : String(header)
        .split(',')
        .flatMap((item) => item.trim() || []);
}

export function tagsOf(headers: IncomingHttpHeaders): string[] {
  const tags = [...new Set(listIn(headers['weft-tags']))].sort();
  const bad = tags.find((tag) => !TAG.test(tag));
  if (bad)
    throw new WeftError('bad_request', `Weft-Tags: ${quote(bad)} must be up to 64 of A-Z, a-z, 0-9 and "_.:/=@-"`);
  if (tags.length > MOST_TAGS) throw new WeftError('bad_request', `Weft-Tags holds more than ${MOST_TAGS} tags`);
  return tags;
}

export function viaOf(headers: IncomingHttpHeaders, clusterId: string): string[] {
  const via = listIn(headers['weft-via']);
  if (!via.every((id) => CLUSTER_ID.test(id))) throw new WeftError('bad_request', 'Weft-Via must be a list of ids');
  if (via.includes(clusterId))
    throw new WeftError('loop_detected', 'the call has come back to a cluster that passed it on');
  if (via.length > MOST_HOPS)
    throw new WeftError('loop_detected', `the call has passed more than ${MOST_HOPS} clusters`);
  return via;
}

function isObject(value: unknown): value is Record<string, unknown> {
  return typeof value === 'object' && value !== null && !Array.isArray(value);
}

/** Only what the gateway acts on is checked. The rest is the engine's to judge. */
export function fieldsOf(body: Buffer): { fields: Record<string, unknown>; model: string } {
  let fields: unknown;
  try {
    fields = JSON.parse(body.toString());
  } catch (error) {
    throw new WeftError('invalid_json', `the body is not valid JSON: ${messageOf(error)}`);
  }
  if (!isObject(fields)) throw new WeftError('invalid_json', 'the body must be a JSON object');
  const { model, stream } = fields;
  if (typeof model !== 'string' || model === '')
    throw invalidField('model', 'is required, as PROJECT/NAME, a name or an alias');
  // An engine may take "true" or 1 for true, and would then stream without saying what it used.
  if (typeof (stream ?? false) !== 'boolean') throw invalidField('stream', 'must be true or false');
  return { fields, model };
}
