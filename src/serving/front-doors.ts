// The routes by which functions are called. They pass by the API's router, and build no web Request or Response.

import type { IncomingMessage, ServerResponse } from 'node:http';
import { createServer, type ServerHttp2Session } from 'node:http2';
import type { Duplex } from 'node:stream';
import { Histogram } from 'prom-client';
import type { AgentConfig } from '../resources/config.js';
import { WeftError } from '../resources/errors.js';
import type { Invocation } from '../resources/invocation.js';
import { parseSize } from '../resources/quantity.js';
import { callLog, type Log } from '../runtime/log.js';
import { Bodies } from './bodies.js';
import { Delivery } from './delivery.js';
import { Entrance, type EntranceOptions } from './entrance.js';
import { type Deadlines, Exchange } from './exchange.js';
import { refuseGrpc, serveGrpc } from './grpc.js';
import { endWhenIdle } from './idle-sessions.js';
import { NVCF_ERRORED, serveNvcf } from './nvcf.js';
import { passThrough } from './passthrough.js';
import type { StoredPath, WarmPath } from './paths.js';
import { stated } from './refusals.js';

const IDLE_SESSION_MS = 60_000;
const STREAMS_PER_SESSION = 1000;

export interface FrontDoorOptions extends EntranceOptions {
  config: AgentConfig;
  warm: WarmPath;
  stored: StoredPath;
  deadlines: Deadlines;
  counts: { noteCall(id: string, latencyMs: number, failed: boolean): void };
  log: Log;
}

export interface FrontDoors {
  /** False if the route is none of these. With `upgrade`, Node has let go of the socket. */
  takeCall(incoming: IncomingMessage, outgoing: ServerResponse, upgrade: boolean): boolean;
  takeHttp2(socket: Duplex, from: string | undefined): void;
  /** For other doors onto the same replicas. */
  entrance: Entrance;
  bodies: Bodies;
}

export function openFrontDoors(options: FrontDoorOptions): FrontDoors {
  const { config, warm, stored, deadlines, counts, log, metrics } = options;
  const logCall = callLog(log);
  const entrance = new Entrance(options);
  const bodies = new Bodies(config.limits);
  const delivery = new Delivery({ warm, stored, bodies, serving: config.serving, view: options.view });
  const nvcf = { delivery, stored, bodies, nesting: config.limits.nesting };
  const seconds = new Histogram({
    name: 'weft_invocation_seconds',
    help: 'Time until the answer to a call of a function begins',
    labelNames: ['route', 'outcome'],
    buckets: [0.005, 0.025, 0.1, 0.5, 2.5, 10, 60],
    registers: [metrics],
  });

  async function measure(
    route: string,
    work: () => Promise<void>,
    refuse: (error: WeftError) => void,
    hasLeft: () => boolean,
    result: () => { call: Invocation | undefined; status?: number },
  ): Promise<void> {
    const startedAt = performance.now();
    let outcome = 'answered';
    try {
      await work();
    } catch (error) {
      const left = hasLeft();
      if (!(error instanceof WeftError) && !left)
        log.error({ err: error, requestId: result().call?.id }, 'a call failed');
      const refusal = stated(error);
      outcome = left ? 'cancelled' : refusal.code;
      if (!left) refuse(refusal);
    }
    const latencyMs = performance.now() - startedAt;
    seconds.observe({ route, outcome }, latencyMs / 1000);
    const { call, status = 200 } = result();
    if (!call) return;
    const failed = outcome !== 'cancelled' && (outcome !== 'answered' || status >= 500);
    counts.noteCall(call.pool, latencyMs, failed);
    logCall(
      failed,
      { requestId: call.id, project: call.project, function: call.pool, outcome, status },
      'called a function',
    );
  }

  const maxHeaderListSize = parseSize(config.limits.token) + 16 * 1024;
  const http2 = createServer({
    settings: { maxConcurrentStreams: STREAMS_PER_SESSION, maxHeaderListSize },
    maxSessionMemory: 100,
  });
  function serveSession(session: ServerHttp2Session, socket: Duplex, from: string | undefined): void {
    const keepFor = endWhenIdle(session, socket, IDLE_SESSION_MS);
    session.on('stream', (stream, headers) => {
      let call: Invocation | undefined;
      const onAdmitted = (admitted: Invocation): void => {
        call = admitted;
        keepFor(stream);
      };
      void measure(
        'grpc',
        () => serveGrpc(stream, { headers, from, onAdmitted }, entrance, warm),
        (error) => refuseGrpc(stream, error),
        () => stream.destroyed || stream.closed,
        () => ({ call }),
      );
    });
  }

  return {
    entrance,
    bodies,
    takeHttp2(socket, from) {
      // The session is made at once. It knows its peer's address only if the socket is a real one.
      http2.once('session', (session) => serveSession(session, socket, from)).emit('connection', socket);
    },
    takeCall(incoming, outgoing, upgrade) {
      const route = incoming.url?.startsWith('/fn/')
        ? 'fn'
        : incoming.url?.startsWith('/v2/nvcf/')
          ? 'nvcf'
          : undefined;
      if (!route) return false;
      const exchange = new Exchange(incoming, outgoing, entrance, deadlines);
      const { life } = exchange;
      const work = async (): Promise<void> => {
        if (route === 'fn') return passThrough(exchange, delivery, warm, upgrade);
        if (upgrade) throw new WeftError('bad_request', 'this route takes no upgrade');
        return serveNvcf(exchange, nvcf);
      };
      const refuse = (error: WeftError): void =>
        exchange.refuse(life.reason instanceof WeftError ? life.reason : error, route === 'nvcf' ? NVCF_ERRORED : []);
      const result = () => ({ call: exchange.admitted?.call, status: outgoing.statusCode });
      void measure(route, work, refuse, () => incoming.socket.destroyed, result);
      return true;
    },
  };
}
