// From the gateway's ports to requests.
import { createServer, type IncomingMessage, type Server, ServerResponse, STATUS_CODES } from 'node:http';
import { availableParallelism } from 'node:os';
import type { Duplex } from 'node:stream';
import type { AgentConfig } from '../resources/config.js';
import { codeOf, type Problem, WeftError } from '../resources/errors.js';
import { parseDuration, parseSize } from '../resources/quantity.js';
import type { Credential } from '../runtime/certificates.js';
import type { MutualTls } from '../runtime/pki.js';
import { assemble, type Running } from '../runtime/teardown.js';
import { threadsAreCheap } from '../runtime/threads.js';
import type { SocketFacts } from './relayed-socket.js';
import { listenTls } from './tls-listeners.js';
import { listenTlsOnThread } from './tls-thread.js';

const PROBLEM_TYPE = 'application/problem+json';

/** Answers what Node's parser refused, which would otherwise get a bare status line. */
export function refuseConnection(code: unknown, socket: Duplex, tokenLimit: string): void {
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

export interface Handlers {
  /** With `upgrade`, Node has let go of the socket. */
  onRequest(incoming: IncomingMessage, outgoing: ServerResponse, upgrade: boolean): void;
  onHttp2(socket: Duplex, from: string | undefined): void;
}

function createHttp1Server(limits: AgentConfig['limits'], handlers: Handlers): Server {
  const options = {
    maxHeaderSize: parseSize(limits.token) + 16 * 1024,
    headersTimeout: parseDuration(limits.requestTime),
    requestTimeout: 0,
    keepAliveTimeout: 60_000,
    connectionsCheckingInterval: 1000,
  };
  const server = createServer(options, (incoming, outgoing) => handlers.onRequest(incoming, outgoing, false));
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
    handlers.onRequest(incoming, outgoing, true);
  });
  // It is handed its connections, and Node enforces `headersTimeout` only from this event on.
  server.emit('listening');
  return server;
}

export function acceptConnections(
  { limits, ports }: AgentConfig,
  addresses: readonly string[],
  certificates: { cluster: MutualTls; own: Credential | undefined },
  handlers: Handlers,
): Promise<Running> {
  const { cluster, own } = certificates;
  const current = (): Credential => ({ cert: cluster.cert, key: cluster.key });
  return assemble(async (teardown) => {
    const http1 = createHttp1Server(limits, handlers);
    teardown.defer(() => http1.close());
    const take = (socket: Duplex & SocketFacts): void => {
      if (socket.alpnProtocol !== 'h2') {
        http1.emit('connection', socket);
        return;
      }
      // HTTP/2 has no use for half a connection. Node would end its own half first, and on a relayed socket a frame
      // that it writes meanwhile throws where nothing can catch it.
      socket.once('end', () => socket.destroy());
      handlers.onHttp2(socket, socket.remoteAddress);
    };
    const handshakeMs = parseDuration(limits.requestTime);
    const settings = { addresses, port: ports.gateway, handshakeMs, cluster: current(), own };
    // On one core, passing the bytes between threads would only add work.
    const listen = threadsAreCheap() && availableParallelism() > 1 ? listenTlsOnThread : listenTls;
    const listeners = teardown.add(await listen(settings, take));
    const stopListening = cluster.renewed?.listen(() => listeners.renew(current()));
    teardown.defer(() => stopListening?.());
    // It may have been renewed while the ports were being bound.
    if (cluster.cert !== settings.cluster.cert) listeners.renew(current());
    return {};
  });
}
