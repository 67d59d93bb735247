import type { HttpBindings } from '@hono/node-server';
import { RESPONSE_ALREADY_SENT } from '@hono/node-server/utils/response';
import { type Context, Hono } from 'hono';
import { Histogram, type Registry } from 'prom-client';
import { z } from 'zod';
import type { Outcome } from '../control/commands.js';
import { authorize, type Need } from '../control/grants.js';
import { quote, WeftError } from '../resources/errors.js';
import { validate } from '../resources/validation.js';
import type { Log } from '../runtime/log.js';
import { gauge } from '../runtime/metrics.js';
import { CLUSTER_ISSUER } from '../runtime/pki.js';
import type { AuditLog } from './audit-log.js';
import type { BodyDeadlines } from './body-deadlines.js';
import { Callers, nobody } from './callers.js';
import type { Call, Operation, Services } from './operation.js';
import { allOperations } from './operations.js';
import { checkedHeader, parseQuery, readJsonBody } from './request-input.js';
import { Streams } from './streams.js';

type Env = { Bindings: HttpBindings };
type ReplyHeaders = Record<string, string>;

/** How long a read waits for the view to reach Weft-Min-Revision. */
const CATCH_UP_MS = 1000;
const NO_QUERY = z.strictObject({});
const SAFE_HEADERS = { 'x-content-type-options': 'nosniff', 'cache-control': 'no-store' };

function toResponse({ status, body, etag }: Outcome, extra: ReplyHeaders = {}): Response {
  const headers: ReplyHeaders = {
    ...SAFE_HEADERS,
    ...extra,
    'content-type': status < 400 ? 'application/json' : 'application/problem+json',
  };
  if (!body) return new Response(null, { status, headers: { ...SAFE_HEADERS, ...extra } });
  if (etag) headers.etag = etag;
  if (status === 401) headers['www-authenticate'] = 'Bearer';
  if (status === 503) headers['retry-after'] = '1';
  return new Response(`${JSON.stringify(body)}\n`, { status, headers });
}

export function createApp(
  services: Services,
  audit: AuditLog,
  deadlines: BodyDeadlines,
  log: Log,
  metrics: Registry,
): Hono<Env> {
  const { view, config } = services;
  const callers = new Callers(services);
  const streams = new Streams();
  const seconds = new Histogram({
    name: 'weft_http_request_seconds',
    help: 'Time to answer a request; for a stream, its whole life',
    labelNames: ['operation', 'status'],
    buckets: [0.001, 0.005, 0.025, 0.1, 0.5, 2.5],
    registers: [metrics],
  });
  gauge(metrics, 'weft_http_streams', 'Open watches, log streams and sessions', () => streams.open);

  function failure(error: unknown): Outcome {
    if (error instanceof WeftError) return { status: error.status, body: error.toProblem() };
    log.error({ err: error }, 'a request failed');
    return failure(new WeftError('internal', 'something went wrong in the appliance; its log has the cause'));
  }

  function createCall({ access, nameIsProject, forInvokers }: Operation, c: Context<Env>, headers: ReplyHeaders): Call {
    const { incoming, outgoing } = c.env;
    const { project, name = '' } = c.req.param();
    const need: Need = {
      access: access === 'public' || access === 'join-token' || access === 'host-key' ? 'signed-in' : access,
      project: nameIsProject ? name : project,
      forInvokers,
    };
    const call: Call = {
      services,
      identity: nobody,
      token: '',
      need,
      project,
      name,
      incoming,
      outgoing,
      header: (field) => c.req.header(field),
      query: (schema) => parseQuery(incoming, schema),
      body: async (schema, limit = config.limits.body) =>
        validate(schema, await readJsonBody(incoming, { ...config.limits, body: limit })),
      takeTime: () => deadlines.lift(incoming),
      write: async (command, { part, pins } = {}) => {
        const key = checkedHeader(incoming, 'Idempotency-Key');
        const keptMs =
          Math.min(Number(checkedHeader(incoming, 'Weft-Idempotency-Seconds') ?? Number.POSITIVE_INFINITY), 86_400) *
          1000;
        const answer = await services.write({
          identity: call.identity,
          need,
          command,
          pins,
          idempotency: key === undefined ? undefined : { key: part ? `${key}\n${part}` : key, keptMs },
        });
        headers['weft-revision'] = String(answer.revision);
        return answer;
      },
    };
    return call;
  }

  /** Everything between the request and its route: who calls, from how new a view, and whether they may. */
  async function letIn(operation: Operation, call: Call, headers: ReplyHeaders): Promise<void> {
    const { incoming } = call;
    call.token = callers.bearerToken(incoming);
    const isHost = operation.access === 'join-token' || operation.access === 'host-key';
    if (!isHost) call.identity = await services.tokens.verify(call.token);
    else if (operation.access === 'join-token') call.identity = await callers.joiningHost(call.name, call.token);
    else call.identity = await callers.renewingHost(call.name, call.token);
    view.requireSynced();
    const minRevision = checkedHeader(incoming, 'Weft-Min-Revision');
    if (minRevision && !(await view.reach(Number(minRevision), CATCH_UP_MS))) {
      throw new WeftError('unavailable', `this appliance has not reached revision ${minRevision} yet`);
    }
    const hasQuery = incoming.url?.includes('?');
    if (hasQuery && parseQuery(incoming, z.looseObject({})).consistency === 'linearizable')
      await services.replica.catchUp();
    if (!isHost) await callers.record(call.identity);
    if (!view.fresh) headers['weft-stale'] = String(Math.floor(view.ageMs / 1000));
    try {
      authorize(view, call.identity, call.need);
    } catch (refusal) {
      // The grant may have been made a moment ago in another DC, and a write is not refused from an old view.
      if (operation.method === 'get' || !view.fresh) throw refusal;
      await services.replica.catchUp(CATCH_UP_MS).catch(() => {});
      authorize(view, call.identity, call.need);
    }
    if (hasQuery) parseQuery(incoming, operation.query ?? NO_QUERY);
  }

  async function serve(operation: Operation, c: Context<Env>): Promise<Response> {
    const stopTimer = seconds.startTimer();
    const headers: ReplyHeaders = {};
    const call = createCall(operation, c, headers);
    // Read now: a socket forgets its peer once it is closed, as a stream's is by the end.
    const from = call.incoming.socket.remoteAddress;
    const noteRevision = (): void => {
      if (call.identity !== nobody && view.synced) headers['weft-revision'] ??= String(view.revision);
    };
    let outcome: Outcome | undefined;
    try {
      if (operation.access !== 'public') await letIn(operation, call, headers);
      const reply = await operation.handle(call);
      noteRevision();
      if ('open' in reply) await streams.send(call, reply, { ...SAFE_HEADERS, ...headers });
      else if ('converse' in reply) await streams.upgrade(call, reply);
      else outcome = reply;
    } catch (error) {
      noteRevision();
      outcome = failure(error);
    }
    const status = outcome?.status ?? (operation.answers[101] ? 101 : 200);
    stopTimer({ operation: operation.id, status });
    const { user, issuer, subject } = call.identity;
    // The cluster's own token passes by the OIDC issuer and its logs, so its reads are noted too.
    if ((operation.method !== 'get' || operation.audited || issuer === CLUSTER_ISSUER) && call.identity !== nobody) {
      const { method, path } = c.req;
      const revision = status < 300 ? headers['weft-revision'] : undefined;

      audit.write({
        dc: config.dc,
        user,
        issuer,
        subject,
        from,
        operation: operation.id,
        method,
        path: path.slice(0, 300),
        status,
        revision,
      });
    }
    return outcome ? toResponse(outcome, headers) : RESPONSE_ALREADY_SENT;
  }

  const app = new Hono<Env>({ strict: false });
  const methodsByPath = new Map<string, string[]>();
  for (const operation of allOperations()) {
    const path = operation.path.replace(/\{(\w+)\}/g, ':$1');
    app.on(operation.method, path, (c) => serve(operation, c));
    methodsByPath.set(path, [...(methodsByPath.get(path) ?? []), operation.method.toUpperCase()]);
  }
  for (const [path, methods] of methodsByPath) {
    const allow = methods.join(', ');
    app.all(path, (c) =>
      toResponse(failure(new WeftError('method_not_allowed', `${c.req.method} is not allowed here; use ${allow}`)), {
        allow,
      }),
    );
  }
  app.notFound((c) =>
    toResponse(failure(new WeftError('not_found', `there is no route ${quote(c.req.path)}; see /api/v1/openapi.json`))),
  );
  app.onError((error) => toResponse(failure(error)));
  return app;
}
