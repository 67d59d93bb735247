import type { IncomingMessage } from 'node:http';
import { createServer } from 'node:https';
import { pipeline, Readable } from 'node:stream';
import { json } from 'node:stream/consumers';
import { z } from 'zod';
import type { WriteRequest } from '../control/commands.js';
import { NotApplied } from '../raft-view/group-commit.js';
import { messageOf } from '../resources/errors.js';
import { type Endpoint, listen } from '../runtime/listen.js';
import { callLog, type Log } from '../runtime/log.js';
import type { MutualTls } from '../runtime/pki.js';
import type { Running } from '../runtime/teardown.js';
import { PEER_ROUTES, type Peers } from './peers.js';
import { NOT_APPLIED_STATUS, type WritePath } from './write-path.js';

/** Only agents get through TLS here, and they have validated the request, so its identity is believed. */
const requestSchema = z.custom<WriteRequest>(
  (value) => typeof value === 'object' && value !== null && 'command' in value,
);

/** By path. Each takes the request's JSON, and gives JSON or a stream of bytes. */
export type PeerHandlers = Record<string, (body: unknown) => Promise<object>>;

/** Where agents probe each other, and forward writes to the leader. A write that arrives here is never forwarded again. */
export async function servePeers(
  endpoint: Endpoint,
  tls: MutualTls,
  peers: Peers,
  writeHere: WritePath,
  others: PeerHandlers,
  log: Log,
): Promise<Running> {
  const logCall = callLog(log);
  const handlers = new Map(Object.entries(others)).set(PEER_ROUTES.write, async (body) => {
    const request = requestSchema.parse(body);
    const { requestId, identity, command } = request;
    const note = (outcome: object): void =>
      logCall(
        requestId !== undefined,
        { requestId, user: identity.user, op: command.op, ...outcome },
        'took a forwarded write',
      );
    const answer = await writeHere(request).catch((error) => {
      note({ cause: messageOf(error) });
      throw error;
    });
    note({ status: answer.status, revision: answer.revision });
    return answer;
  });
  const answer = async (request: IncomingMessage): Promise<[status: number, body: object]> => {
    if (request.url === PEER_ROUTES.health) return [200, peers.ownHealth()];
    const handle = handlers.get(request.url ?? '');
    if (!handle) return [404, {}];
    try {
      return [200, await handle(await json(request))];
    } catch (error) {
      return [error instanceof NotApplied ? NOT_APPLIED_STATUS : 503, { cause: messageOf(error) }];
    }
  };
  const context = () => ({ ca: tls.ca, cert: tls.cert, key: tls.key });
  const options = {
    ...context(),
    requestCert: true,
    rejectUnauthorized: true,
    keepAliveTimeout: 60_000,
    requestTimeout: 30_000,
    headersTimeout: 30_000,
  };
  const server = createServer(options, async (request, response) => {
    const [status, body] = await answer(request);
    if (body instanceof Readable) {
      response.writeHead(status, { 'content-type': 'application/octet-stream' }).flushHeaders();
      pipeline(body, response, () => {});
    } else {
      response.writeHead(status, { 'content-type': 'application/json' }).end(JSON.stringify(body));
    }
  });
  const listening = await listen(server, 'forwarding', endpoint);
  const stopFollowing = tls.renewed?.listen(() => server.setSecureContext(context()));
  return {
    stop: () => {
      stopFollowing?.();
      return listening.stop();
    },
  };
}
