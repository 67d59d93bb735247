// Asks one of a peer's gateways what it offers.

import { z } from 'zod';
import { codeOf, messageOf } from '../resources/errors.js';
import { MiB } from '../resources/quantity.js';
import { flawOf, readUpTo } from './remote-answers.js';
import { Unanswered } from './remote-exchange.js';
import type { Endpoint, RemoteLinks } from './remote-links.js';

const LONGEST_LISTING = 2 * MiB;

/** By model: the clusters that a call to it passes, from the peer on. Undefined if the peer does not say. */
export type Listing = ReadonlyMap<string, readonly string[] | undefined>;

/** `trouble` stays the same while its cause lasts, and holds none of the peer's words. `detail` is for the log. */
type Reply = { listing: Listing } | { trouble: string; detail?: string };

const listingSchema = z.object({ data: z.array(z.unknown()) });
const entrySchema = z.object({
  id: z.string().regex(/^[!-~]{1,256}$/),
  weft_via: z
    .array(z.string().regex(/^\w{1,64}$/))
    .min(1)
    .max(8)
    .optional(),
});

/** An entry that makes no sense is left out, and takes no other with it. */
function parseListing(bytes: Buffer): Listing | undefined {
  try {
    const { data } = listingSchema.parse(JSON.parse(bytes.toString()));
    const entries = data.flatMap((each) => entrySchema.safeParse(each).data ?? []);
    return new Map(entries.map(({ id, weft_via }) => [id, weft_via]));
  } catch {
    return undefined;
  }
}

/** A server that is down refuses, resets or times out by turns, so those are one reason. */
function whyUnanswered(cause: unknown): string {
  const code = String(codeOf(cause));
  if (/CERT|UNABLE_TO_/.test(code)) return `has a certificate that is not trusted (${code})`;
  if (code === 'ENOTFOUND') return 'has a name that does not resolve';
  return messageOf(cause).startsWith('the proxy ') ? 'cannot be reached through the proxy' : 'does not answer';
}

export async function askForListing(
  links: RemoteLinks,
  server: Endpoint,
  headers: string[],
  timeoutMs: number,
  stop: AbortSignal,
): Promise<Reply> {
  const life = new AbortController();
  const end = (): void => life.abort(new Error(`no whole answer in ${timeoutMs / 1000} s`));
  const timer = setTimeout(end, timeoutMs);
  stop.addEventListener('abort', end);
  try {
    stop.throwIfAborted();
    const request = { method: 'GET', path: '/v1/models', headers, body: null, timeoutMs, signal: life.signal } as const;
    const answer = await links.request(server, request);
    const bytes = 'bytes' in answer ? answer.bytes : await readUpTo(answer.body, LONGEST_LISTING);
    const flaw = flawOf(answer);
    if (flaw) return { trouble: flaw };
    if (answer.status === 508) return { trouble: 'is this cluster itself, or has the same keys' };
    if (answer.status >= 500) return { trouble: 'is not ready', detail: `status ${answer.status}` };
    if (answer.status !== 200) return { trouble: `answers ${answer.status} for /v1/models` };
    if (!bytes) return { trouble: `lists more than ${LONGEST_LISTING / MiB}Mi` };
    const listing = parseListing(bytes);
    return listing ? { listing } : { trouble: 'answers with something that is no list of models' };
  } catch (error) {
    const cause = error instanceof Unanswered ? error.cause : error;
    return { trouble: whyUnanswered(cause), detail: messageOf(cause) };
  } finally {
    clearTimeout(timer);
    stop.removeEventListener('abort', end);
  }
}
