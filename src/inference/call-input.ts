// What a call to a model says, checked at the edge.

import type { IncomingHttpHeaders } from 'node:http';
import { invalidField, messageOf, quote, WeftError } from '../resources/errors.js';
import { extentOf } from '../serving/json-source.js';
import type { Asked, ModelRoute } from './model-call.js';
import { estimatePrompt, expectedOutput, writesText } from './usage-tokens.js';

const MOST_TAGS = 8;
const TAG = /^[\w.:/=@-]{1,64}$/;
const MOST_HOPS = 4;
const CLUSTER_ID = /^[\w-]{1,64}$/;
/** Objects, arrays and strings. Parsed, `{}` takes over twenty times its bytes. */
const MOST_PARTS = 250_000;
/** Numbers are cheap, and a prompt may be a list of token ids. */
const MOST_VALUES = 2_000_000;
const LONGEST_STREAM_OPTIONS = 1024;

function listIn(header: string | string[] | undefined): string[] {
  return header === undefined
    ? []
    : String(header)
        .split(',')
        .flatMap((item) => item.trim() || []);
}

export function tagsOf(headers: IncomingHttpHeaders): string[] {
  if (headers['weft-tags'] === undefined) return [];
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

function parse(text: string, nesting: number): unknown {
  const { depth, parts, commas } = extentOf(text);
  if (depth > nesting) throw new WeftError('invalid_json', `the body is nested deeper than ${nesting} levels`);
  if (parts > MOST_PARTS)
    throw new WeftError('too_large', `the body holds more than ${MOST_PARTS} objects, arrays and strings`);
  if (commas >= MOST_VALUES) throw new WeftError('too_large', `the body holds more than ${MOST_VALUES} values`);
  try {
    return JSON.parse(text);
  } catch (error) {
    throw new WeftError('invalid_json', `the body is not valid JSON: ${messageOf(error)}`);
  }
}

function optionsForUsage(given: unknown): object | undefined {
  if (given === undefined || given === null) return { include_usage: true };
  // Options of another type are the engine's to refuse.
  if (!isObject(given) || given.include_usage === true) return undefined;
  if (JSON.stringify(given).length > LONGEST_STREAM_OPTIONS)
    throw invalidField('stream_options', `must be at most ${LONGEST_STREAM_OPTIONS} characters`);
  return { ...given, include_usage: true };
}

/** Only what the gateway acts on is checked, and kept. The rest is the engine's to judge. */
export function askedIn(body: Buffer, route: ModelRoute, nesting: number): Asked {
  const fields = parse(body.toString(), nesting);
  if (!isObject(fields)) throw new WeftError('invalid_json', 'the body must be a JSON object');
  const { model } = fields;
  const stream = fields.stream ?? false;
  if (typeof model !== 'string' || model === '')
    throw invalidField('model', 'is required, as PROJECT/NAME, a name or an alias');
  // An engine may take "true" or 1 for true, and would then stream without saying what it used.
  if (typeof stream !== 'boolean') throw invalidField('stream', 'must be true or false');
  return {
    name: model,
    stream,
    usageOptions: stream && writesText(route) ? optionsForUsage(fields.stream_options) : undefined,
    promptTokens: estimatePrompt(route, fields),
    outputTokens: expectedOutput(route, fields),
  };
}
