import { createLocalJWKSet, type JSONWebKeySet, type JWTVerifyGetKey } from 'jose';
import { type Dispatcher, request } from 'undici';
import { z } from 'zod';
import { issuerSchema } from '../resources/config.js';
import { messageOf, quote, WeftError } from '../resources/errors.js';
import { validate } from '../resources/validation.js';
import { readState, writeState } from '../runtime/files.js';
import type { Log } from '../runtime/log.js';
import { startLoop } from '../runtime/waiting.js';

const REFETCH_GAP_MS = 5000;
const FETCH_TIMEOUT_MS = 3000;
/** undici sends neither by itself, and a firewall in front of an issuer may refuse a request without them. */
const HEADERS = { accept: 'application/json, application/jwk-set+json', 'user-agent': 'weft' };

const keySetSchema = z.object({ keys: z.array(z.looseObject({ kty: z.string() })) });
const cachedSchema = z.object({ issuer: z.string(), fetchedAt: z.number(), keySet: keySetSchema });

export interface JwksOptions {
  issuer: string;
  file: string;
  refreshMs: number;
  /** How long the last good keys are trusted while the issuer is away. */
  maxAgeMs: number;
  dispatcher: Dispatcher;
  log: Log;
  signal: AbortSignal;
  now?(): number;
}

function parseAnswer(url: string, text: string): unknown {
  try {
    return JSON.parse(text);
  } catch {
    throw new Error(`${url} did not answer with JSON`);
  }
}

/** The issuer's public keys, in memory and on disk. jose's own remote set gives up ten minutes into an outage. */
export class JwksCache {
  /** Where the issuer gives and revokes tokens, once that is known. It may be another origin than its own. */
  tokenUrls: string[] = [];
  #held: { json: string; lookup: JWTVerifyGetKey; fetchedAt: number } | undefined;
  #fetching: Promise<void> | undefined;
  #demandedAt = Number.NEGATIVE_INFINITY;
  #failure: string | undefined;
  readonly #now: () => number;

  private constructor(private readonly options: JwksOptions) {
    this.#now = options.now ?? Date.now;
  }

  static async open(options: JwksOptions): Promise<JwksCache> {
    const { file, issuer, log, refreshMs, signal } = options;
    const cache = new JwksCache(options);
    const saved = await readState(file, cachedSchema).catch((error) =>
      log.warn({ cause: messageOf(error) }, 'ignoring the saved keys'),
    );
    if (saved?.issuer === issuer) cache.#hold(saved.keySet, saved.fetchedAt);
    let first = true;
    const refreshIfDue = async (): Promise<void> => {
      // The age is below zero once the clock has been set back.
      if (first || cache.#failure || cache.ageMs >= refreshMs || cache.ageMs < 0) await cache.#fetch();
      first = false;
    };
    startLoop(refreshIfDue, { everyMs: Math.min(refreshMs, REFETCH_GAP_MS), signal, onError: () => {} });
    return cache;
  }

  get ageMs(): number {
    return this.#now() - (this.#held?.fetchedAt ?? Number.NEGATIVE_INFINITY);
  }

  /** The keys to check with, if they are young enough. It is a new function whenever the keys have changed. */
  get current(): JWTVerifyGetKey | undefined {
    return this.ageMs <= this.options.maxAgeMs ? this.#held?.lookup : undefined;
  }

  /** For a token that the keys at hand do not cover. Callers share one fetch, and there is at most one in 5 s. */
  async refetch(): Promise<JWTVerifyGetKey> {
    const [lacking, joined] = [this.current, this.#fetching];
    await joined;
    // A fetch that was under way may have read the keys just before the new one was added.
    const settled = joined !== undefined && (this.current !== lacking || this.#failure !== undefined);
    if (!settled && !this.#fetching && this.#now() - this.#demandedAt >= REFETCH_GAP_MS) {
      this.#demandedAt = this.#now();
      void this.#fetch();
    }
    await this.#fetching;
    if (this.current) return this.current;
    const state = this.#held ? 'are too old to trust' : 'have never been fetched';
    throw new WeftError('unavailable', `the keys of ${this.options.issuer} ${state}: ${this.#failure}`);
  }

  /** Waits for a fetch under way, which ends by writing the file. Once `signal` has aborted, the cache starts none itself. */
  async settled(): Promise<void> {
    await this.#fetching;
  }

  #hold(keySet: JSONWebKeySet, fetchedAt: number): void {
    const json = JSON.stringify(keySet);
    this.#held = { json, fetchedAt, lookup: json === this.#held?.json ? this.#held.lookup : createLocalJWKSet(keySet) };
  }

  #fetch(): Promise<void> {
    this.#fetching ??= this.#download()
      .catch((error) => {
        if (messageOf(error) !== this.#failure)
          this.options.log.warn({ cause: messageOf(error) }, "cannot fetch the issuer's keys");
        this.#failure = messageOf(error);
      })
      .finally(() => {
        this.#fetching = undefined;
      });
    return this.#fetching;
  }

  async #download(): Promise<void> {
    const { issuer, file, dispatcher } = this.options;
    const signal = AbortSignal.timeout(FETCH_TIMEOUT_MS);
    const get = async <Schema extends z.ZodType>(url: string, schema: Schema): Promise<z.output<Schema>> => {
      const { statusCode, body } = await request(url, { dispatcher, signal, headers: HEADERS });
      const text = await body.text();
      if (statusCode !== 200) throw new Error(`${url} answered ${statusCode}`);
      return validate(schema, parseAnswer(url, text), url);
    };
    const endpoint = issuerSchema.optional().catch(undefined);
    const discoverySchema = z.object({
      issuer: z.literal(issuer, {
        error: ({ input }) => `is ${quote(String(input))}, and oidc.issuer must be the same to the letter`,
      }),
      jwks_uri: issuerSchema,
      token_endpoint: endpoint,
      revocation_endpoint: endpoint,
    });
    const discovery = await get(`${issuer.replace(/\/$/, '')}/.well-known/openid-configuration`, discoverySchema);
    this.tokenUrls = [discovery.token_endpoint, discovery.revocation_endpoint].flatMap((url) => url ?? []);
    const keySet = await get(discovery.jwks_uri, keySetSchema);
    const fetchedAt = this.#now();
    this.#hold(keySet, fetchedAt);
    this.#failure = undefined;
    await writeState(file, { issuer, fetchedAt, keySet });
  }
}
