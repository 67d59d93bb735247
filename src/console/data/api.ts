// Calls to the public API. When a gateway fails, or has lost the quorum, they go on through another.

import { applianceName, hostPort } from '../../resources/addressing.js';
import { REQUEST_ID_HEADER } from '../../resources/call-headers.js';
import { WeftError } from '../../resources/errors.js';
import { type Cluster, problemSchema } from '../../resources/messages.js';
import type { Session } from './session.js';

/** A gateway begins to answer within these, if only with a 503. */
const SILENCE_MS = { read: 4000, write: 30_000 };

export interface Call {
  method?: 'GET' | 'PUT' | 'POST' | 'DELETE';
  body?: unknown;
  headers?: Record<string, string>;
  signal?: AbortSignal | undefined;
}

async function errorOf(response: Response): Promise<WeftError> {
  const { status, headers } = response;
  const problem = problemSchema.safeParse(await response.json().catch(() => undefined)).data;
  const detail = problem?.detail ?? `the gateway answered ${status}`;
  const id = status >= 500 && headers.get(REQUEST_ID_HEADER);
  return new WeftError({
    title: '',
    code: 'internal',
    ...problem,
    status,
    detail: id ? `${detail} (request ${id})` : detail,
  });
}

async function leavesDoubt(response: Response): Promise<boolean> {
  return response.status === 503 && !['unavailable', 'no_quorum'].includes((await errorOf(response.clone())).code);
}

export class Api {
  /** The highest that any answer has had. */
  revision = 0;
  /** The one that answered last comes first. */
  #gateways = [location.origin];
  #written = 0;

  constructor(private readonly session: Session) {}

  get gateway(): string {
    return this.#gateways[0] ?? location.origin;
  }

  /** A page that was reached by name goes on by name, since its certificate may be the operator's own. */
  learnGateways({ members }: Cluster): void {
    const { zone } = this.session.cluster;
    const byName = location.hostname.endsWith(`.${zone}`);
    for (const { name, address } of members) {
      const host = hostPort(byName ? applianceName(name, zone) : address, Number(location.port || 443));
      const { origin } = new URL(`https://${host}`);
      if (!this.#gateways.includes(origin)) this.#gateways.push(origin);
    }
  }

  async json<Body>(path: string, call: Call = {}): Promise<Body> {
    return JSON.parse((await (await this.send(path, call)).text()) || 'null');
  }

  /** Throws any status from 400 up. A write keeps one idempotency key through its attempts. */
  async send(path: string, { method = 'GET', headers, ...call }: Call = {}): Promise<Response> {
    const id = crypto.randomUUID();
    const key = method !== 'GET' && { 'idempotency-key': id, 'weft-idempotency-seconds': '3600' };
    const response = await this.#tryEach(path, {
      ...call,
      method,
      headers: { ...headers, ...key, [REQUEST_ID_HEADER]: id },
    });
    const revision = Number(response.headers.get('weft-revision'));
    this.revision = Math.max(this.revision, revision);
    if (method !== 'GET') this.#written = Math.max(this.#written, revision);
    if (response.ok) return response;
    const error = await errorOf(response);
    if (response.status === 401) this.session.end(`You were signed out: ${error.message}.`);
    throw error;
  }

  /** A call to a function or a model. It is sent once, and any answer is handed over. */
  async deliver(path: string, init: RequestInit & { headers: Record<string, string> }): Promise<Response> {
    const headers = { ...init.headers, authorization: `Bearer ${await this.session.token()}` };
    // A function could otherwise send the browser, with this token, to a route of the API.
    return fetch(this.gateway + path, { ...init, headers, redirect: 'manual', cache: 'no-store' });
  }

  async #tryEach(path: string, call: Call): Promise<Response> {
    const token = await this.session.token();
    let fallback: { gateway: string; response: Response } | undefined;
    let mayBeDone = false;
    for (const gateway of [...this.#gateways]) {
      const response = await this.#attempt(gateway + path, call, token).catch(() => call.signal?.throwIfAborted());
      if (call.method !== 'GET') mayBeDone ||= !response || (await leavesDoubt(response));
      if (!response) continue;
      const isGood = response.status !== 503 && !response.headers.has('weft-stale');
      const isBetter = isGood || !fallback || fallback.response.status === 503;
      void (isBetter ? fallback?.response : response)?.body?.cancel().catch(() => {});
      if (isBetter) fallback = { gateway, response };
      if (isGood) break;
    }
    // A later gateway's "nothing was changed" is true only of its own attempt.
    if (mayBeDone && (fallback?.response.status ?? 503) === 503)
      throw new WeftError('maybe_applied', 'no gateway has confirmed this, so it may or may not have been done');
    if (!fallback) throw new WeftError('unavailable', 'no gateway answers');
    this.#gateways = [...new Set([fallback.gateway, ...this.#gateways])];
    return fallback.response;
  }

  async #attempt(url: string, { method = 'GET', body, headers, signal }: Call, token: string): Promise<Response> {
    const silence = new AbortController();
    const timer = setTimeout(() => silence.abort(), method === 'GET' ? SILENCE_MS.read : SILENCE_MS.write);
    return fetch(url, {
      method,
      headers: { ...headers, authorization: `Bearer ${token}`, 'weft-min-revision': String(this.#written) },
      body: body === undefined ? null : JSON.stringify(body),
      signal: AbortSignal.any(signal ? [signal, silence.signal] : [silence.signal]),
      redirect: 'error',
    }).finally(() => clearTimeout(timer));
  }
}
