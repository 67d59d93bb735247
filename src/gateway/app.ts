import type { IncomingMessage, ServerResponse } from 'node:http';
import { Histogram, type Registry } from 'prom-client';
import { z } from 'zod';
import type { Outcome } from '../control/commands.js';
import { authorize, type Identity, knownAs } from '../control/grants.js';
import type { AuditLog } from '../journal/audit-log.js';
import { REQUEST_ID_HEADER } from '../resources/call-headers.js';
import { messageOf, WeftError } from '../resources/errors.js';
import { callLog, type Log } from '../runtime/log.js';
import { gauge } from '../runtime/metrics.js';
import { CLUSTER_ISSUER } from '../runtime/pki.js';
import type { Entrance } from '../serving/entrance.js';
import { stated } from '../serving/refusals.js';
import { ApiCall } from './api-call.js';
import type { BodyDeadlines } from './body-deadlines.js';
import { Callers, nobody } from './callers.js';
import type { Operation, Serialized, Services } from './operation.js';
import { allOperations } from './operations.js';
import { discardRest, type HeaderList, safeHeaders, sendReply } from './replies.js';
import { checkedHeader, parseQuery } from './request-input.js';
import { createRouter, type NoRoute, type Route } from './router.js';
import { Streams } from './streams.js';

/** How long a read waits for the view to reach Weft-Min-Revision. */
const CATCH_UP_MS = 1000;
const NO_QUERY = z.strictObject({});
const ANY_QUERY = z.looseObject({});

function headersOf({ id, revision, staleSeconds }: ApiCall): HeaderList {
  const headers = safeHeaders();
  headers.push(REQUEST_ID_HEADER, id);
  if (revision !== undefined) headers.push('weft-revision', String(revision));
  if (staleSeconds !== undefined) headers.push('weft-stale', String(staleSeconds));
  return headers;
}

export function createApp(
  services: Services,
  { audit, deadlines, entrance }: { audit: AuditLog; deadlines: BodyDeadlines; entrance: Entrance },
  log: Log,
  metrics: Registry,
): (incoming: IncomingMessage, outgoing: ServerResponse) => void {
  const { view, config } = services;
  const routeOf = createRouter(allOperations());
  const callers = new Callers(services);
  const streams = new Streams();
  const logCall = callLog(log);
  const seconds = new Histogram({
    name: 'weft_http_request_seconds',
    help: 'Time to answer a request; for a stream, its whole life',
    labelNames: ['operation', 'status'],
    buckets: [0.001, 0.005, 0.025, 0.1, 0.5, 2.5],
    registers: [metrics],
  });
  gauge(metrics, 'weft_http_streams', 'Open watches, log streams and sessions', () => streams.open);

  function failure(error: unknown, requestId?: string): Outcome {
    if (error instanceof WeftError) return { status: error.status, body: error.toProblem() };
    log.error({ err: error, requestId }, 'a request failed');
    return failure(stated(error));
  }

  function turnOf({ user, apiKey }: Identity): Promise<void> {
    try {
      return entrance.turnOf({ name: user, project: apiKey?.project });
    } catch (error) {
      // The API's clients take a 503 to another DC, and a 429 for the last word.
      throw new WeftError('unavailable', messageOf(error));
    }
  }

  /** Everything between the request and its route: who calls, from how new a view, and whether they may. */
  async function letIn(operation: Operation, call: ApiCall): Promise<void> {
    const { incoming } = call;
    call.token = callers.bearerToken(incoming);
    const isHost = operation.access === 'join-token' || operation.access === 'host-key';
    if (!isHost) call.identity = services.tokens.known(call.token) ?? (await services.tokens.verify(call.token));
    else if (operation.access === 'join-token') call.identity = await callers.joiningHost(call.name, call.token);
    else call.identity = await callers.renewingHost(call.name, call.token);
    view.requireSynced();
    if (!isHost) await turnOf(call.identity);
    const minRevision = Number(checkedHeader(incoming, 'Weft-Min-Revision') ?? 0);
    if (minRevision > view.revision && !(await view.reach(minRevision, CATCH_UP_MS))) {
      throw new WeftError('unavailable', `this appliance has not reached revision ${minRevision} yet`);
    }
    const hasQuery = incoming.url?.includes('?');
    if (hasQuery && parseQuery(incoming, ANY_QUERY).consistency === 'linearizable') await services.replica.catchUp();
    if (!isHost && callers.isNew(call.identity)) await callers.record(call.identity);
    if (!view.fresh) call.staleSeconds = Math.floor(view.ageMs / 1000);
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

  function noteRevision(call: ApiCall): void {
    if (call.identity !== nobody && view.synced) call.revision ??= view.revision;
  }

  async function serve(route: Route, incoming: IncomingMessage, outgoing: ServerResponse): Promise<void> {
    const startedAt = performance.now();
    const { operation } = route;
    const call = new ApiCall(services, deadlines, route, incoming, outgoing);
    // Read now: a socket forgets its peer once it is closed, as a stream's is by the end.
    const from = incoming.socket.remoteAddress;
    let outcome: Outcome | Serialized | undefined;
    try {
      call.id = checkedHeader(incoming, 'Weft-Request-Id')?.toLowerCase() ?? call.id;
      if (operation.access !== 'public') await letIn(operation, call);
      const handled = operation.handle(call);
      const reply = handled instanceof Promise ? await handled : handled;
      if ('json' in reply) call.revision = reply.revision;
      noteRevision(call);
      if ('open' in reply) await streams.send(call, reply, headersOf(call));
      else if ('converse' in reply) await streams.upgrade(call, reply);
      else outcome = reply;
    } catch (error) {
      noteRevision(call);
      outcome = failure(error, call.id);
    }
    const status = outcome?.status ?? (operation.answers[101] ? 101 : 200);
    seconds.observe({ operation: operation.id, status }, (performance.now() - startedAt) / 1000);
    const { user, issuer, subject } = call.identity;
    const requestId = call.id;
    const failed = status >= 500 && call.identity !== nobody;
    logCall(failed, { requestId, operation: operation.id, user, status }, 'answered a request');
    const isPlainRead = operation.method === 'get' && !operation.audited;
    // The cluster's own token passes by the OIDC issuer and its logs, so its reads are noted too.
    if ((!isPlainRead || issuer === CLUSTER_ISSUER) && call.identity !== nobody) {
      await audit.write({
        dc: config.dc,
        requestId,
        user,
        knownAs: knownAs(call.identity),
        issuer,
        subject,
        from,
        operation: operation.id,
        method: incoming.method ?? '',
        path: route.path.slice(0, 300),
        projects: call.projects,
        read: isPlainRead || undefined,
        status,
        revision: status < 300 ? call.revision?.toString() : undefined,
      });
    }
    if (outcome) sendReply(outgoing, outcome, headersOf(call));
    if (status !== 101) discardRest(incoming, outgoing);
  }

  function refuse({ refusal, allow }: NoRoute, incoming: IncomingMessage, outgoing: ServerResponse): void {
    sendReply(outgoing, failure(refusal), allow ? [...safeHeaders(), 'allow', allow] : safeHeaders());
    discardRest(incoming, outgoing);
  }

  return (incoming, outgoing) => {
    // An error that got out of a listener would end the agent.
    const fail = (error: unknown): void => {
      const outcome = failure(error);
      if (outgoing.headersSent) outgoing.destroy();
      else sendReply(outgoing, outcome, safeHeaders());
    };
    try {
      const route = routeOf(incoming);
      if ('operation' in route) serve(route, incoming, outgoing).catch(fail);
      else refuse(route, incoming, outgoing);
    } catch (error) {
      fail(error);
    }
  };
}
