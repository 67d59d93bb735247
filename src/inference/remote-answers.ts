// What of a provider's or a peer's answer may reach a caller.

import { Readable } from 'node:stream';
import { WeftError } from '../resources/errors.js';
import { MiB } from '../resources/quantity.js';
import { valueIn } from '../rpc/header-lists.js';
import type { Answer } from '../serving/paths.js';
import type { ModelAnswer } from './model-call.js';

const LONGEST_ERROR = MiB;
/** Anything shorter is a stand-in for a key, and would match by chance. */
const SHORTEST_SECRET = 8;

/** Undefined, and the call is aborted, if it is longer than `mostBytes`. */
export async function readUpTo(body: Readable, mostBytes: number): Promise<Buffer | undefined> {
  const chunks: Buffer[] = [];
  let bytes = 0;
  for await (const chunk of body) {
    bytes += chunk.length;
    if (bytes > mostBytes) return undefined;
    chunks.push(chunk);
  }
  return Buffer.concat(chunks);
}

/** Completes "the server …". The body of a refusal often quotes the key, and its status would blame the caller's. */
export function flawOf({ status, headers }: ModelAnswer): string | undefined {
  if (status === 401 || status === 403 || status === 407) return `refused this cluster's key (${status})`;
  if (status >= 300 && status < 400) return `answered with a redirect (${status}), which is not followed`;
  if (status > 599) return 'answered with a status that is not valid';
  const encoding = valueIn(headers, 'content-encoding');
  return encoding && encoding.toLowerCase() !== 'identity' ? 'compressed its answer unasked' : undefined;
}

/** JSON may escape any character. It is written anew only if that hides the key. */
function withoutEscapedKey(bytes: Buffer, key: string): Buffer {
  try {
    const [plain, quoted] = [JSON.stringify(JSON.parse(bytes.toString())), JSON.stringify(key).slice(1, -1)];
    return plain.includes(quoted) ? Buffer.from(plain.replaceAll(quoted, '[key]')) : bytes;
  } catch {
    return bytes;
  }
}

async function withoutKey({ status, headers, body }: Answer, key: string): Promise<Answer> {
  const whole = await readUpTo(body, LONGEST_ERROR);
  if (!whole) throw new WeftError('model_failed', `its server answered ${status}, at too great a length`);
  const hide = (text: string): string => text.replaceAll(key, '[key]');
  const bytes = withoutEscapedKey(Buffer.from(hide(whole.toString('latin1')), 'latin1'), key);
  return {
    status,
    headers: headers.map((each, at) => (headers[at - 1] === 'content-length' ? `${bytes.length}` : hide(each))),
    body: Readable.from([bytes], { objectMode: false }),
  };
}

/** Throws `model_failed` for what must not be passed on. */
export function screen(answer: ModelAnswer, key: string | undefined): ModelAnswer | Promise<Answer> {
  if ('bytes' in answer) return answer;
  const flaw = flawOf(answer);
  if (flaw) {
    answer.body.destroy();
    throw new WeftError('model_failed', `its server ${flaw}`);
  }
  return answer.status >= 400 && key && key.length >= SHORTEST_SECRET ? withoutKey(answer, key) : answer;
}

/** Nothing in them comes from the caller but `via`. */
export function headersFor(key: string | undefined, via: readonly string[], clusterId: string): string[] {
  const passed = via.length > 0 ? `${via.join(', ')}, ${clusterId}` : clusterId;
  const headers = ['accept-encoding', 'identity', 'user-agent', 'weft', 'weft-via', passed];
  if (key) headers.push('authorization', `Bearer ${key}`);
  return headers;
}
