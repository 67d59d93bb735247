import { rm } from 'node:fs/promises';
import { type IncomingMessage, ServerResponse, STATUS_CODES } from 'node:http';
import { createServer, type Server } from 'node:https';
import { join } from 'node:path';
import type { Duplex } from 'node:stream';
import type { TLSSocket } from 'node:tls';
import type { Registry } from 'prom-client';
import { Agent } from 'undici';
import { openModelDoor } from '../inference/door.js';
import type { Metering, RemoteModels } from '../inference/model-call.js';
import { codeOf, type Problem, WeftError } from '../resources/errors.js';
import { applianceName } from '../resources/names.js';
import { MiB, parseDuration, parseSize } from '../resources/quantity.js';
import { listen } from '../runtime/listen.js';
import type { Log } from '../runtime/log.js';
import { gauge } from '../runtime/metrics.js';
import { Outbound } from '../runtime/outbound.js';
import { assemble, type Running } from '../runtime/teardown.js';
import { openFrontDoors } from '../serving/front-doors.js';
import type { EnginePath, StoredPath, WarmPath } from '../serving/paths.js';
import { createApp } from './app.js';
import { AuditLog } from './audit-log.js';
import { BodyDeadlines } from './body-deadlines.js';
import { ImagePins } from './image-pins.js';
import { uploadsFolder } from './image-routes.js';
import { invokersOf } from './invokers.js';
import { JwksCache } from './jwks-cache.js';
import type { Services } from './operation.js';
import { clusterCertificateOptions, ownCertificateOptions } from './server-tls.js';
import { sharedCatchUp } from './shared-catch-up.js';
import { Syslog } from './syslog.js';
import { TokenVerifier } from './tokens.js';
import { WeightPins } from './weight-pins.js';

const PROBLEM_TYPE = 'application/problem+json';

/** Answers what Node's parser refused, which would otherwise get a bare status line. */
function refuseConnection(code: unknown, socket: Duplex, tokenLimit: string): void {
  const problems: Record<string, Problem> = {
    HPE_HEADER_OVERFLOW: {
      ...new WeftError('too_large', `the headers are too large; a token may have ${tokenLimit}`).toProblem(),
      status: 431,
    },
    ERR_HTTP_REQUEST_TIMEOUT: {
      ...new WeftError('bad_request', 'the request took too long to arrive').toProblem(),
      status: 408,
    },
  };
  const problem = problems[String(code)] ?? new WeftError('bad_request', 'the request is not valid HTTP').toProblem();
  const body = JSON.stringify(problem);
  const head = [
    `HTTP/1.1 ${problem.status} ${STATUS_CODES[problem.status]}`,
    `content-type: ${PROBLEM_TYPE}`,
    `content-length: ${body.length}`,
    'connection: close',
  ];
  if (socket.writable) socket.end(`${head.join('\r\n')}\r\n\r\n${body}`);
  // Closing at once, with input unread, would reset the connection and lose the answer.
  setTimeout(() => socket.destroy(), 1000).unref();
}

function divertHttp2(server: Server, take: (socket: TLSSocket) => void): void {
  const http1 = server.listeners('secureConnection');
  server.removeAllListeners('secureConnection').on('secureConnection', (socket: TLSSocket) => {
    if (socket.alpnProtocol === 'h2') take(socket);
    else for (const listener of http1) listener.call(server, socket);
  });
}

export function startGateway(
  {
    tools,
    paths,
    models,
    ...parts
  }: Omit<Services, 'tokens' | 'pins'> & {
    tools: { skopeo: string };
    paths: { warm: WarmPath & EnginePath; stored: StoredPath };
    models: { remotes: RemoteModels; metering: Metering };
  },
  addresses: readonly string[],
  log: Log,
  metrics: Registry,
): Promise<Running> {
  const {
    dc,
    zone,
    oidc,
    limits,
    dataDir,
    ports,
    audit: { syslog: syslogUrl },
  } = parts.config;
  return assemble(async (teardown) => {
    const outbound = await Outbound.read(parts.config);
    const ownCertificate = await ownCertificateOptions(parts.config, log, metrics, teardown.signal);
    const dispatcher = new Agent({ maxResponseSize: MiB, connect: outbound.connector() });
    teardown.defer(() => dispatcher.destroy());
    const jwks = await JwksCache.open({
      issuer: oidc.issuer,
      file: join(dataDir, 'jwks.json'),
      refreshMs: parseDuration(oidc.keyRefresh),
      maxAgeMs: parseDuration(oidc.maxKeyAge),
      dispatcher,
      log,
      signal: teardown.signal,
    });
    gauge(metrics, 'weft_jwks_age_seconds', "Time since the issuer's keys were last fetched", () => jwks.ageMs / 1000);
    const audit = new AuditLog(join(dataDir, 'audit.log'), log);
    teardown.defer(() => audit.close());
    if (syslogUrl) {
      const { secureContext } = outbound;
      const syslog = teardown.add(
        new Syslog({ url: syslogUrl, hostname: applianceName(dc, zone), secureContext, log, metrics }),
      );
      audit.written.listen(({ time, line }) => syslog.send(time, line));
    }
    await rm(uploadsFolder(parts.config), { recursive: true, force: true });
    const requestTimeout = parseDuration(limits.requestTime);
    const deadlines = new BodyDeadlines(requestTimeout, ({ socket }) =>
      refuseConnection('ERR_HTTP_REQUEST_TIMEOUT', socket, limits.token),
    );
    const catchUp = (): Promise<unknown> => parts.replica.catchUp();
    const images = new ImagePins(parts.view, parts.pki.keyring, tools, outbound, catchUp);
    const weights = new WeightPins(parts.view, parts.pki.keyring, outbound, catchUp);
    const pins: Services['pins'] = {
      async pin(records) {
        const [ofImages, ofWeights] = await Promise.all([images.pin(records), weights.pin(records)]);
        return ofWeights ? { ...ofImages, ...ofWeights } : ofImages;
      },
    };
    const services = { ...parts, pins, tokens: new TokenVerifier(oidc, jwks, parts.pki.adminPublicKey, parts.replica) };
    const doors = openFrontDoors({
      ...paths,
      config: parts.config,
      view: parts.view,
      identify: invokersOf(services),
      catchUp: sharedCatchUp(parts.replica),
      deadlines,
      log,
      metrics,
      signal: teardown.signal,
    });
    const { entrance, bodies } = doors;
    const takeModelCall = openModelDoor({
      ...models,
      entrance,
      bodies,
      deadlines,
      view: parts.view,
      engines: paths.warm,
      keyring: parts.pki.keyring,
      log,
      signal: teardown.signal,
    });
    const takeCall: typeof doors.takeCall = (...call) => doors.takeCall(...call) || takeModelCall(...call);
    const listener = createApp(services, audit, deadlines, log, metrics);

    const { tls } = parts.pki;
    for (const address of addresses) {
      const server = createServer(
        {
          ...clusterCertificateOptions(tls),
          ...ownCertificate,
          // In this order only a client that offers nothing else, as gRPC's do, gets HTTP/2.
          ALPNProtocols: ['http/1.1', 'h2'],
          maxHeaderSize: parseSize(limits.token) + 16 * 1024,
          handshakeTimeout: requestTimeout,
          headersTimeout: requestTimeout,
          requestTimeout: 0,
          keepAliveTimeout: 60_000,
          connectionsCheckingInterval: 1000,
        },
        (incoming, outgoing) => {
          if (takeCall(incoming, outgoing, false)) return;
          deadlines.start(incoming);
          listener(incoming, outgoing);
        },
      );
      divertHttp2(server, doors.takeHttp2);
      const stopListening = tls.renewed?.listen(() => server.setSecureContext(clusterCertificateOptions(tls)));
      teardown.defer(() => stopListening?.());
      server.on('clientError', (error, socket) => refuseConnection(codeOf(error), socket, limits.token));
      server.on('upgrade', (incoming: IncomingMessage, socket: Duplex, head: Buffer) => {
        if (head.length > 0) socket.unshift(head);
        // It takes the usual way through the routes, and gets an ordinary answer unless its route takes the socket.
        const outgoing = new ServerResponse(incoming);
        outgoing.shouldKeepAlive = false;
        try {
          outgoing.assignSocket(incoming.socket.on('error', () => {}));
        } catch {
          // It was pipelined behind a request whose answer still has the socket.
          socket.destroy();
          return;
        }
        // Node does this only for the responses that it made itself.
        socket.on('drain', () => outgoing.emit('drain'));
        outgoing.on('finish', () => incoming.socket.destroySoon());
        if (!takeCall(incoming, outgoing, true)) listener(incoming, outgoing);
      });
      teardown.add(await listen(server, 'the gateway', { address, port: ports.gateway }));
    }
    return {};
  });
}
