// What every protocol does before a call sets out: who calls, which function, whether they may, and how often.

import { randomUUID } from 'node:crypto';
import type { IncomingHttpHeaders } from 'node:http';
import type { Registry } from 'prom-client';
import type { View } from '../raft-view/view.js';
import { REQUEST_ID_HEADER } from '../resources/call-headers.js';
import { codeOf, quote, WeftError } from '../resources/errors.js';
import { type Invocation, invocationSchema } from '../resources/invocation.js';
import { revisionSchema } from '../resources/kind.js';
import type { StoredFunction, StoredPool } from '../resources/stored-pool.js';
import { gauge } from '../runtime/metrics.js';
import { FairStart } from './fair-start.js';
import { forFunction } from './headers.js';
import type { Life } from './life.js';
import { RateLimits } from './rate-limits.js';
import { RateLimited } from './refusals.js';

const CATCH_UP_MS = 1000;
const RECHECK_MS = 1000;

/** Someone whose token was verified. */
export interface Caller {
  /** The same in every DC, and nobody else's. */
  name: string;
  /** What the function is told. */
  subject: string;
  /** Throws unless they may call it now. */
  authorize(project: string, name: string): void;
  /** Without `pool`: whether they may for any. */
  mayCollect(project: string, pool?: string): boolean;
  /** The project of an API key. */
  project: string | undefined;
  mayUseModel(project: string, name: string): boolean;
  /** Throws the reason, unless they may use it now. */
  authorizeModel(project: string, name: string): void;
}

export type Callee = { project: string; name: string } | { id: string; version: string | undefined };

interface Arrival {
  method: string;
  path: string | undefined;
  headers: IncomingHttpHeaders;
  rawHeaders: readonly string[];
  from: string | undefined;
  protocol: StoredPool['current']['protocol'];
}

export interface Admitted {
  call: Invocation;
  /** Whether the caller chose the id, and so can collect the result whatever happens to this connection. */
  named: boolean;
}

export interface EntranceOptions {
  view: View;
  identify(headers: IncomingHttpHeaders): Caller | Promise<Caller>;
  catchUp(timeoutMs: number): Promise<unknown>;
  metrics: Registry;
  signal: AbortSignal;
}

export function requestIdOf(text: unknown, what: string): string {
  const id = invocationSchema.shape.id.safeParse(text).data;
  if (!id) throw new WeftError('bad_request', `${what} must be a UUID`);
  return id.toLowerCase();
}

/** The id that the caller chose, or else a new one. */
export function identityOf(headers: IncomingHttpHeaders): { id: string; named: boolean } {
  const chosen = headers[REQUEST_ID_HEADER];
  return chosen === undefined
    ? { id: randomUUID(), named: false }
    : { id: requestIdOf(chosen, 'Weft-Request-Id'), named: true };
}

export class Entrance {
  readonly #limits = new RateLimits();
  readonly #underWay = new Map<Life, () => void>();
  readonly #starts: FairStart;

  constructor(private readonly options: EntranceOptions) {
    this.#starts = new FairStart(options.view.slowness);
    gauge(
      options.metrics,
      'weft_calls_waiting_to_start',
      "Calls that wait for this gateway's own CPU",
      () => this.#starts.waiting,
    );
    const timer = setInterval(() => this.#recheck(), RECHECK_MS).unref();
    options.signal.addEventListener('abort', () => clearInterval(timer));
  }

  /** Settles when the caller's request may start. Throws `too_many_requests`. */
  turnOf({ name, project }: Pick<Caller, 'name' | 'project'>): Promise<void> {
    // All the keys of a project share a line, or more keys would buy more turns.
    return this.#starts.wait(project ? `api-key/${project}` : name);
  }

  /** It also waits for the caller's turn. */
  async identify(headers: IncomingHttpHeaders): Promise<Caller> {
    const { view, identify } = this.options;
    const found = identify(headers);
    const caller = found instanceof Promise ? await found : found;
    view.requireSynced();
    await this.turnOf(caller);
    const wanted = headers['weft-min-revision'];
    if (wanted === undefined) return caller;
    if (!revisionSchema.safeParse(wanted).success)
      throw new WeftError('bad_request', 'Weft-Min-Revision must be a decimal revision');
    if (await view.reach(Number(wanted), CATCH_UP_MS)) return caller;
    throw new WeftError('unavailable', `this appliance has not reached revision ${wanted} yet`);
  }

  /** `life` is aborted if the caller loses the right to the call. Pass it to `leave` at the end. */
  async admit(arrival: Arrival, target: Callee, life: Life): Promise<Admitted> {
    const caller = await this.identify(arrival.headers);
    const { row, pool } = await this.lookUp(() => this.#find(caller, target));
    const { project } = pool;
    if (pool.current.protocol !== arrival.protocol)
      throw new WeftError('bad_request', `function ${row.name} has the protocol ${pool.current.protocol}`);
    const { id, named } = identityOf(arrival.headers);
    this.#count(row, pool, caller);
    this.watch(life, () => caller.authorize(project, row.name));
    const headers = forFunction(arrival.rawHeaders);
    headers.push('nvcf-reqid', id, 'nvcf-function-id', row.status.id, 'nvcf-function-name', row.name);
    headers.push('nvcf-sub', caller.subject.toWellFormed().replace(/[^!-$&-~]/gu, encodeURIComponent));
    if (arrival.from) headers.push('x-forwarded-for', arrival.from);
    const { method, path } = arrival;
    const version = 'version' in target ? target.version : undefined;
    return { call: { id, project, pool: row.status.id, version, method, path, headers }, named };
  }

  /** What `find` misses may have been deployed, or granted, a moment ago through another DC. */
  lookUp<Found>(find: () => Found): Found | Promise<Found> {
    const { view, catchUp } = this.options;
    try {
      return find();
    } catch (refusal) {
      if (!view.fresh) throw refusal;
      return catchUp(CATCH_UP_MS).then(find, find);
    }
  }

  /** Aborts `life` once `authorize` throws. */
  watch(life: Life, authorize: () => void): void {
    if (!life.aborted) this.#underWay.set(life, authorize);
  }

  leave(life: Life): void {
    this.#underWay.delete(life);
  }

  /** What its status says of why it has no replica. */
  troubleOf({ pool, project }: Invocation): string | undefined {
    const { view } = this.options;
    return view.get('functions', `${project}/${view.get('pools', pool)?.row.owner.name}`)?.row.status.reason;
  }

  #find(caller: Caller, target: Callee): { row: StoredFunction; pool: StoredPool } {
    const { view } = this.options;
    const missing = (): WeftError =>
      new WeftError(
        'not_found',
        `there is no function ${quote('id' in target ? target.id : `${target.project}/${target.name}`)}`,
      );
    const byId = 'id' in target ? view.get('pools', target.id)?.row : undefined;
    if (byId && byId.owner.kind !== 'Function') throw missing();
    const { project, name } = 'id' in target ? { project: byId?.project, name: byId?.owner.name } : target;
    if (project === undefined || name === undefined) throw missing();
    try {
      caller.authorize(project, name);
    } catch (error) {
      // Its own words would name the project that an id belongs to.
      throw codeOf(error) === 'not_found' ? missing() : error;
    }
    const row = view.get('functions', `${project}/${name}`)?.row;
    const pool = row && view.get('pools', row.status.id)?.row;
    if (!row || !pool) throw missing();
    if ('version' in target && target.version !== undefined && target.version !== pool.current.version) {
      const state = row.status.versions.find(({ id }) => id === target.version)?.state;
      const what = `version ${quote(target.version)} of function ${name}`;
      if (!state) throw new WeftError('not_found', `there is no ${what}`);
      if (state === 'RollingOut') throw new WeftError('conflict', `${what} does not serve yet`);
      throw new WeftError('version_gone', `${what} does not serve: ${pool.current.version} does`);
    }
    return { row, pool };
  }

  #count(row: StoredFunction, { current, project }: StoredPool, caller: Caller): void {
    const { rateLimit, callerRateLimit } = row.internal.versions.find(({ id }) => id === current.version)?.spec ?? {};
    if (!rateLimit && !callerRateLimit) return;
    const id = `${project}/${row.status.id}`;
    const waitMs = this.#limits.take([
      ...(rateLimit ? [{ key: id, rate: rateLimit }] : []),
      ...(callerRateLimit ? [{ key: `${id}/${caller.name}`, rate: callerRateLimit }] : []),
    ]);
    if (waitMs > 0)
      throw new RateLimited(`function ${row.name} is called more often than its rate limit allows`, waitMs);
  }

  #recheck(): void {
    for (const [life, authorize] of this.#underWay) {
      try {
        authorize();
      } catch {
        life.abort(new WeftError('forbidden', 'the right to make this call was withdrawn'));
      }
    }
  }
}
