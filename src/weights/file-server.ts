import type { Dispatcher } from 'undici';
import { tame } from '../oci/messages.js';
import { connectionError } from '../oci/registry-answers.js';
import { Upstream } from '../oci/upstream.js';
import { invalidField, WeftError } from '../resources/errors.js';
import type { WeightDownload } from '../resources/weights.js';
import type { Outbound } from '../runtime/outbound.js';

export type ServerAccess = Pick<WeightDownload, 'token' | 'allowed'>;

/** Its `url` is where the redirects ended. */
type Answer = Dispatcher.ResponseData & { url: URL };

/** A refusal that says when to ask again. */
export class Throttled extends WeftError {
  constructor(
    message: string,
    readonly waitMs: number,
  ) {
    super('registry_unreachable', message);
  }
}

/** From Retry-After, or from the RateLimit that Hugging Face sends, such as `"resolvers";r=0;t=55`. */
function waitMsOf({ headers }: Answer): number | undefined {
  const after = String(headers['retry-after']);
  const seconds = /^\d+$/.exec(after)?.[0] ?? /;\s*r=0\s*;\s*t=(\d+)/.exec(String(headers.ratelimit))?.[1];
  const ms = seconds === undefined ? Date.parse(after) - Date.now() : 1000 * Number(seconds);
  return ms > 0 ? ms : undefined;
}

/** A URL for a message. Its query may hold a signature. */
export function nameOf({ host, pathname }: URL): string {
  return tame(host + pathname);
}

/** Gives up an answer without reading the rest of it. */
export function drop({ body }: Answer): void {
  body.on('error', () => {}).destroy();
}

/** Where the answer starts in the file, and the size of the whole file if the server says it. */
export function extentOf({ statusCode, headers }: Answer): { start: number; total: number | undefined } {
  const number = (text: unknown): number | undefined => (/^\d{1,15}$/.test(String(text)) ? Number(text) : undefined);
  if (statusCode === 200) return { start: 0, total: number(headers['content-length']) };
  const [, start, total] = /^bytes (?:(\d+)-\d+|\*)\/(\d+|\*)$/.exec(String(headers['content-range'])) ?? [];
  return { start: number(start) ?? 0, total: number(total) };
}

/** The body is never shown: a server that an admin has allowed may have pages that tenants should not read. */
function refusalOf(url: URL, answer: Answer, hadToken: boolean): WeftError {
  const { statusCode: status, headers } = answer;
  const what = nameOf(url);
  const store = answer.url.origin === url.origin ? undefined : tame(answer.url.host);
  if (status >= 500 || status === 408 || status === 429) {
    const advice = status === 429 && !hadToken && !store ? ': a token may get a higher rate' : '';
    const why = `${what} cannot be had now (${status}${store ? ` from ${store}` : ''})${advice}`;
    const waitMs = waitMsOf(answer);
    return waitMs ? new Throttled(why, waitMs) : new WeftError('registry_unreachable', why);
  }
  if (store)
    return new WeftError(
      'invalid',
      `${what} leads to ${store}, which refuses it (${status}): check that the network allows that host`,
    );
  const hubCode = headers['x-error-code'];
  if (hubCode === 'RevisionNotFound')
    return invalidField('revision', 'the repository has no such branch, tag or commit');
  const advice = hadToken ? 'check the name and the token' : 'check the name, or give a token';
  const why =
    hubCode === 'GatedRepo'
      ? `${what} is gated (${status}): accept its terms on the hub, and give a token of that account`
      : status === 401 || status === 403
        ? `access to ${what} is denied (${status}): ${advice}`
        : `${what} ${status === 404 ? 'was not found' : 'was refused'} (${status}): ${advice}`;
  return new WeftError('invalid', why);
}

/** A server that a tenant has named. An error with the code `invalid` will not pass. */
export class FileServer {
  readonly #upstream: Upstream;
  readonly #origin: URL;
  readonly #token: string | undefined;

  constructor(origin: URL, { token, allowed }: ServerAccess, outbound: Outbound, idleMs?: number) {
    if (origin.protocol === 'http:' && !allowed?.plainHttp) {
      const command = `weft registry set NAME --host ${origin.host} --plain-http`;
      throw new WeftError('invalid', `${origin.host} is named without HTTPS. An admin can allow that with: ${command}`);
    }
    // A value from a file mostly ends with a newline.
    this.#token = token?.trim();
    if (this.#token !== undefined && !/^[!-~]{1,8192}$/.test(this.#token))
      throw invalidField('token', "the secret's value must be one word of printable ASCII");
    this.#origin = origin;
    this.#upstream = new Upstream(origin.host, allowed, outbound, idleMs);
  }

  /** Answers 200, or with `range` also 206 or 416. The caller must read the answer or drop it. */
  async get(url: URL, signal: AbortSignal, range?: [first: number, last: number]): Promise<Answer> {
    const token = url.origin === this.#origin.origin ? this.#token : undefined;
    const headers = {
      'user-agent': 'weft',
      'accept-encoding': 'identity',
      ...(token && { authorization: `Bearer ${token}` }),
      ...(range && { range: `bytes=${range.join('-')}` }),
    };
    let asked = url;
    const onRedirect = (next: URL): void => {
      asked = next;
    };
    const answer = await this.#upstream.fetch({ url, method: 'GET', headers, signal, onRedirect }).catch((error) => {
      throw this.#explain(asked, error);
    });
    if (answer.statusCode === 200 || (range && [206, 416].includes(answer.statusCode))) return answer;
    drop(answer);
    throw refusalOf(url, answer, token !== undefined);
  }

  /** The body, with errors that name the server. */
  async *read({ body, url }: Answer): AsyncGenerator<Buffer> {
    try {
      yield* body;
    } catch (error) {
      throw this.#explain(url, error);
    }
  }

  stop(): Promise<void> {
    return this.#upstream.stop();
  }

  #explain({ host }: URL, error: unknown): WeftError {
    const first = this.#origin.host;
    return connectionError(host === first ? host : `${tame(host)} (to which ${first} redirects)`, error);
  }
}
