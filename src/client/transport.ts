import { randomUUID } from 'node:crypto';
import { isIP } from 'node:net';
import { Readable } from 'node:stream';
import { setTimeout as delay } from 'node:timers/promises';
import type { Dispatcher } from 'undici';
import { ERROR_HEADER, REQUEST_ID_HEADER } from '../resources/call-headers.js';
import { codeOf, messageOf, WeftError } from '../resources/errors.js';
import { Connections } from './connections.js';
import { Discovery, type DiscoveryOptions, describeTarget } from './discovery.js';
import { problemOf } from './problems.js';
import type { Target } from './srv.js';

export interface ClientOptions extends DiscoveryOptions {
  /** The CA of the gateways' certificates, in PEM. Default: Node's own list. */
  ca?: string | undefined;
  /** A bearer token, or a function that gives the current one. */
  token?: string | (() => string | Promise<string>) | undefined;
  /** How long one call keeps trying, over all gateways. Default: 30,000. */
  timeoutMs?: number | undefined;
  /** Told when an answer comes from a view that has lost the quorum, because no gateway had a better one. */
  onStale?: ((seconds: number) => void) | undefined;
}

export interface CallOptions {
  signal?: AbortSignal | undefined;
}

export interface Request extends CallOptions {
  method: 'GET' | 'PUT' | 'POST' | 'DELETE';
  path: string;
  query?: Record<string, string | number | boolean | string[] | undefined>;
  headers?: Record<string, string | undefined>;
  body?: unknown;
  /** A body that is not JSON. `open` is called for each attempt. */
  upload?: { type: string; open(): AsyncIterable<Uint8Array> };
  anonymous?: boolean;
  /** A write that does no harm twice, and so needs no idempotency key. */
  repeatable?: boolean;
  /** How long one gateway gets to answer. */
  silenceMs?: number;
  /** Added to every wait, for a call that is much work. */
  extraMs?: number;
  /** Hand over the body unread, and give up on it after this much silence (0: never). */
  streamSilenceMs?: number;
}

/** A call that may take effect each time that it arrives, and whose answer may be a tenant's. */
export interface Delivery extends CallOptions {
  method: string;
  /** With the query. */
  path: string;
  headers: Record<string, string | string[]>;
  body: string | Uint8Array | AsyncIterable<Uint8Array> | undefined;
  /** Hand over Weft's own errors too, but for those after which another gateway is tried. */
  withErrors?: boolean;
}

export interface Answer {
  status: number;
  header(name: string): string | undefined;
  /** Empty for a stream. */
  text: string;
  body: Dispatcher.ResponseData['body'];
  target: Target;
}

/** A key that the client made dies with its call. It is kept this much longer, for a copy that a frozen gateway holds. */
const OWN_KEY_SECONDS = 3600;
/** A gateway answers within these, if only with a 503. One that does not is silent. */
const SILENCE_MS = { read: 3000, write: 6000, upload: 300_000 };

const NEVER_SENT = /REFUSED|NOTFOUND|UNREACH|CERT|SIGNATURE|SSL/;

interface Failures {
  /** The latest, for each gateway. */
  causes: Map<string, string>;
  /** Whether any attempt may have taken effect. */
  doubt: boolean;
}

interface Round<Result> {
  answer?: Result | undefined;
  worthRetrying?: boolean;
}

/** Sends each call to one gateway after another until one answers. */
export class Transport {
  readonly discovery: Discovery;
  /** It holds the token, so it must not show when a client is logged. */
  readonly #options: ClientOptions;
  readonly #connections: Connections;
  #revision = 0n;
  #everAnswered = false;

  /** `withoutSni` gets the cluster's certificate from a gateway that also has one of the operator's own. */
  constructor(options: ClientOptions, tls: { withoutSni?: boolean } = {}) {
    this.#options = options;
    this.#connections = new Connections({ ca: options.ca, ...tls });
    this.discovery = new Discovery(options);
  }

  async json<Body>(request: Request): Promise<Body> {
    return JSON.parse((await this.send(request)).text || 'null');
  }

  /** A call keeps one request id through all its attempts, and a write one idempotency key. Any status from 400 up is thrown. */
  async send(request: Request): Promise<Answer> {
    const { signal, method, headers } = request;
    const timeoutMs = (this.#options.timeoutMs ?? 30_000) + (request.extraMs ?? 0);
    const needsKey = method !== 'GET' && !request.repeatable && headers?.['idempotency-key'] === undefined;
    const ownKey = needsKey && {
      'idempotency-key': randomUUID(),
      'weft-idempotency-seconds': String(Math.ceil(OWN_KEY_SECONDS + timeoutMs / 1000)),
    };
    const keyed: Request = { ...request, headers: { [REQUEST_ID_HEADER]: randomUUID(), ...headers, ...ownKey } };
    const round = (failures: Failures, deadline: number) => this.#tryEach(keyed, failures, deadline);
    return this.#accept(await this.#goRound(round, timeoutMs, signal, keyed.headers?.['idempotency-key']));
  }

  /** Moves on to the next gateway only while the call has certainly not arrived. Only `signal` ends the wait for an answer. */
  deliver(delivery: Delivery): Promise<Dispatcher.ResponseData> {
    const round = (failures: Failures, deadline: number) => this.#offerEach(delivery, failures, deadline);
    return this.#goRound(round, this.#options.timeoutMs ?? 30_000, delivery.signal);
  }

  async #goRound<Result>(
    round: (failures: Failures, deadline: number) => Promise<Round<Result>>,
    timeoutMs: number,
    signal: AbortSignal | undefined,
    key?: string,
  ): Promise<Result> {
    const deadline = performance.now() + timeoutMs;
    const failures: Failures = { causes: new Map(), doubt: false };
    for (let backoffMs = 50; ; backoffMs = Math.min(backoffMs * 2, 500)) {
      const { answer, worthRetrying } = await round(failures, deadline);
      if (answer) return answer;
      if (!worthRetrying || performance.now() + backoffMs > deadline) {
        const causes = [...failures.causes].map(([target, cause]) => `${target}: ${cause}`).join('; ');
        if (!key || !failures.doubt) throw new WeftError('unavailable', `no gateway could answer (${causes})`);
        throw new WeftError(
          'maybe_applied',
          `the write may or may not have been applied; its idempotency key is ${key}. The last attempts: ${causes}`,
        );
      }
      await delay(backoffMs * (0.5 + Math.random() / 2), undefined, { signal });
    }
  }

  /** What a connection of the caller's own to `target` needs. */
  async credentialsFor(
    target: Target,
  ): Promise<{ ca: string | undefined; servername: string | undefined; headers: Record<string, string> }> {
    const headers = { authorization: `Bearer ${await this.#token()}`, 'weft-min-revision': String(this.#revision) };
    return { ca: this.#options.ca, servername: isIP(target.name) ? undefined : target.name, headers };
  }

  async #token(): Promise<string | undefined> {
    const { token } = this.#options;
    return typeof token === 'function' ? token() : token;
  }

  close(): Promise<void> {
    return this.#connections.close();
  }

  async #beginRound(failures: Failures): Promise<{ targets: Target[]; worthRetrying: boolean }> {
    // A client that has never had an answer, and is only refused, has the wrong address or CA: say so at once.
    const worthRetrying = this.#everAnswered;
    try {
      return { targets: await this.discovery.targets(), worthRetrying };
    } catch (error) {
      failures.causes.set('DNS', messageOf(error));
      return { targets: [], worthRetrying: worthRetrying || /TIMEOUT|SERVFAIL/.test(messageOf(error)) };
    }
  }

  async #offerEach(delivery: Delivery, failures: Failures, deadline: number): Promise<Round<Dispatcher.ResponseData>> {
    let { targets, worthRetrying } = await this.#beginRound(failures);
    for (const target of targets) {
      if (performance.now() >= deadline) break;
      const result = await this.#offer(target, delivery);
      if (!(result instanceof Error)) {
        this.discovery.succeeded(target);
        return { answer: result };
      }
      worthRetrying ||= !NEVER_SENT.test(String(codeOf(result)));
      failures.causes.set(describeTarget(target), messageOf(result));
      this.discovery.failed(target);
    }
    return { worthRetrying };
  }

  /** Returns an error after which the call can be sent elsewhere, and throws any other. */
  async #offer(target: Target, { body, withErrors, ...delivery }: Delivery): Promise<Dispatcher.ResponseData | Error> {
    const upload: { begun?: true; failure?: unknown } = {};
    async function* noting(chunks: AsyncIterable<Uint8Array>): AsyncGenerator<Uint8Array> {
      upload.begun = true;
      try {
        yield* chunks;
      } catch (error) {
        upload.failure = error;
        throw error;
      }
    }
    const isWhole = body === undefined || typeof body === 'string' || body instanceof Uint8Array;
    const headers = { ...delivery.headers, ...(await this.credentialsFor(target)).headers };
    let problem: WeftError;
    let admitted: boolean;
    try {
      const response = await this.#connections.to(target).request({
        ...delivery,
        headers,
        body: isWhole ? body : Readable.from(noting(body)),
        idempotent: false,
        headersTimeout: 0,
        bodyTimeout: 0,
      });
      this.#everAnswered = true;
      const code = response.headers[ERROR_HEADER]?.toString();
      if (code === undefined) return response;
      admitted = REQUEST_ID_HEADER in response.headers;
      const { statusCode: status } = response;
      if (withErrors && (admitted || status !== 503)) return response;
      const text = await response.body.text();
      // The answer to a HEAD has no body.
      problem = text
        ? problemOf({ status, text })
        : new WeftError({ title: '', status, code, detail: `the gateway answered ${status} (${code})` });
    } catch (error) {
      delivery.signal?.throwIfAborted();
      if (this.#connections.neverOpened(error) && !upload.begun) return error;
      if (/^UND_ERR_(INVALID_ARG|NOT_SUPPORTED|REQ_CONTENT_LENGTH)/.test(String(codeOf(error))))
        throw new WeftError('invalid', `the request cannot be sent: ${messageOf(error)}`);
      if (upload.failure) throw upload.failure;
      this.discovery.failed(target);
      throw new WeftError(
        'maybe_applied',
        `the call may or may not have run: ${describeTarget(target)}: ${messageOf(error)}`,
      );
    }
    if (problem.status === 503 && !admitted && !upload.begun) return problem;
    throw problem;
  }

  async #tryEach(request: Request, failures: Failures, deadline: number): Promise<Round<Answer>> {
    const token = request.anonymous ? undefined : await this.#token();
    let { targets, worthRetrying } = await this.#beginRound(failures);
    let stale: Answer | undefined;
    for (const target of targets) {
      if (performance.now() >= deadline) break;
      try {
        const answer = await this.#attempt(target, request, token, deadline);
        this.#everAnswered = worthRetrying = true;
        // A write that a stale view refuses might pass in a fresh one.
        const staleRefusal = request.method !== 'GET' && answer.status >= 400 && answer.header('weft-stale');
        if (answer.status === 503 || staleRefusal) throw problemOf(answer);
        stale?.body.on('error', () => {}).destroy();
        stale = answer;
        if (!answer.header('weft-stale')) {
          this.discovery.succeeded(target);
          return { answer };
        }
      } catch (error) {
        request.signal?.throwIfAborted();
        const code = String(codeOf(error));
        if (code === 'environment') throw error;
        if (code === 'UND_ERR_INVALID_ARG')
          throw new WeftError('invalid', `the request cannot be sent: ${messageOf(error)}`);
        worthRetrying ||= !NEVER_SENT.test(code);
        failures.doubt ||=
          error instanceof WeftError
            ? code === 'maybe_applied'
            : !NEVER_SENT.test(code) && code !== 'UND_ERR_CONNECT_TIMEOUT';
        failures.causes.set(describeTarget(target), messageOf(error));
      }
      this.discovery.failed(target);
    }
    return { answer: stale, worthRetrying };
  }

  async #attempt(target: Target, request: Request, token: string | undefined, deadline: number): Promise<Answer> {
    const { method, query = {}, body: input, upload, signal, streamSilenceMs } = request;
    const pairs = Object.entries(query).flatMap(([name, value]) =>
      [value ?? []].flat().map((each): [string, string] => [name, String(each)]),
    );
    const headers = {
      ...request.headers,
      authorization: token && `Bearer ${token}`,
      'content-type': upload?.type ?? (input === undefined ? undefined : 'application/json'),
      'weft-min-revision': this.#revision > 0n ? String(this.#revision) : undefined,
    };
    const silenceMs = upload
      ? SILENCE_MS.upload
      : Math.min(
          method === 'GET' && streamSilenceMs !== 0 ? SILENCE_MS.read : SILENCE_MS.write + (request.extraMs ?? 0),
          request.silenceMs ?? Number.POSITIVE_INFINITY,
          deadline - performance.now(),
        );
    const attempt = new AbortController();
    const timer = setTimeout(
      () => attempt.abort(new Error(`no answer in ${(silenceMs / 1000).toFixed(1)} s`)),
      silenceMs,
    );
    const abort = (): void => attempt.abort(signal?.reason);
    const release = (): void => signal?.removeEventListener('abort', abort);
    signal?.throwIfAborted();
    signal?.addEventListener('abort', abort);
    try {
      const response = await this.#connections.to(target).request({
        method,
        path: pairs.length > 0 ? `${request.path}?${new URLSearchParams(pairs)}` : request.path,
        headers,
        body: upload
          ? Readable.from(refreshing(timer, upload.open()))
          : input === undefined
            ? undefined
            : JSON.stringify(input),
        signal: attempt.signal,
        bodyTimeout: streamSilenceMs ?? SILENCE_MS.read,
      });
      clearTimeout(timer);
      const { statusCode: status, body } = response;
      body.once('close', release);
      const text = streamSilenceMs === undefined || status >= 400 ? await body.text() : '';
      return { status, body, text, target, header: (name) => response.headers[name]?.toString() };
    } catch (error) {
      clearTimeout(timer);
      release();
      throw error;
    }
  }

  #accept(answer: Answer): Answer {
    const revision = answer.header('weft-revision');
    if (revision && /^\d+$/.test(revision) && BigInt(revision) > this.#revision) this.#revision = BigInt(revision);
    const stale = answer.header('weft-stale');
    if (stale) this.#options.onStale?.(Number(stale));
    if (answer.status >= 300) throw problemOf(answer);
    return answer;
  }
}

async function* refreshing(timer: NodeJS.Timeout, chunks: AsyncIterable<Uint8Array>): AsyncGenerator<Uint8Array> {
  for await (const chunk of chunks) {
    timer.refresh();
    yield chunk;
  }
}
