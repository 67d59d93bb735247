import { once } from 'node:events';
import { connect } from 'node:http2';
import type { Socket } from 'node:net';
import { messageOf, WeftError } from '../resources/errors.js';
import type { Serve } from '../resources/guest.js';
import { askGuest } from './guest-http.js';

const GRPC_HEALTH = '/grpc.health.v1.Health/Check';
const GRPC_EMPTY = Buffer.alloc(5);
const GRPC_SERVING = Buffer.from([0, 0, 0, 0, 2, 8, 1]);

interface CheckFailure {
  reason: string;
  /** It said nothing in time, as a server does that is busy. */
  silent: boolean;
}

function judge(status: number, mayRedirect = false): string | undefined {
  return status >= 200 && status < (mayRedirect ? 400 : 300) ? undefined : `answered ${status}`;
}

async function overHttp2(socket: Socket, path: string): Promise<string | undefined> {
  const session = connect('http://localhost', { createConnection: () => socket }).on('error', () => {});
  const grpc = { ':method': 'POST', 'content-type': 'application/grpc', te: 'trailers' };
  const stream = session.request({ ':path': path, ...(path === GRPC_HEALTH && grpc) });
  if (path === GRPC_HEALTH) stream.end(GRPC_EMPTY);
  return new Promise<string | undefined>((resolve, reject) => {
    let heard = Buffer.alloc(0);
    stream.on('error', reject).on('close', () => resolve('gave no status'));
    stream.on('response', (headers) => path === GRPC_HEALTH || resolve(judge(Number(headers[':status']))));
    stream.on('data', (chunk: Buffer) => {
      heard = Buffer.concat([heard, chunk]);
      if (heard.length >= GRPC_SERVING.length) resolve(heard.equals(GRPC_SERVING) ? undefined : 'is not SERVING');
    });
  }).finally(() => session.destroy());
}

/** Asks once, over a socket that is still connecting, and leaves it closed. Undefined if the replica is healthy. */
export async function checkHealth(
  socket: Socket,
  path: string,
  { protocol, healthTimeoutMs, healthMayRedirect }: Serve,
): Promise<CheckFailure | undefined> {
  let silent = false;
  const timer = setTimeout(() => {
    silent = true;
    socket.destroy(new WeftError('function_timeout'));
  }, healthTimeoutMs);
  const ask = async (): Promise<string | undefined> => {
    await once(socket, 'connect');
    if (protocol === 'grpc') return overHttp2(socket, path);
    const answer = await askGuest(socket, { method: 'GET', path, headers: ['user-agent', 'weft-health-check'] });
    return judge(answer.resume().statusCode ?? 0, healthMayRedirect);
  };
  const problem = await ask().catch((error) => `failed: ${messageOf(error)}`);
  clearTimeout(timer);
  socket.destroy();
  if (problem === undefined) return undefined;
  const what = silent ? `got no answer in ${healthTimeoutMs} ms` : problem;
  return { reason: `the health check ${path.slice(0, 100)} ${what}`.slice(0, 300), silent };
}
