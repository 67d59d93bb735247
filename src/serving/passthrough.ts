// /fn/PROJECT/NAME/PATH: any method, streamed both ways, and WebSocket.

import { WeftError } from '../resources/errors.js';
import type { Invocation } from '../resources/invocation.js';
import type { Delivery } from './delivery.js';
import type { Exchange } from './exchange.js';
import { forCaller } from './headers.js';
import type { WarmPath } from './paths.js';

const ROUTE = /^\/fn\/([^/?]+)\/([^/?]+)(.*)$/s;

async function tunnel(exchange: Exchange, call: Invocation, warm: WarmPath): Promise<void> {
  const { incoming, outgoing, life } = exchange;
  const { socket: caller } = incoming;
  // Node no longer reads the socket, and so would not notice a caller that leaves while it waits.
  const waitForEnd = (): void => void caller.read(0);
  const hangUp = (): void => void caller.destroy();
  caller.on('readable', waitForEnd).on('end', hangUp);
  const opened = await warm
    .upgrade(call, life.signal)
    .finally(() => caller.off('readable', waitForEnd).off('end', hangUp));
  if (!('socket' in opened)) return exchange.relay(opened);
  const { socket: replica } = opened;
  const close = (): void => {
    caller.destroy();
    replica.destroy();
  };
  life.signal.addEventListener('abort', close);
  try {
    life.signal.throwIfAborted();
    const headers = [
      ...forCaller(opened.headers),
      ...exchange.headers,
      'connection',
      'Upgrade',
      'upgrade',
      'websocket',
    ];
    outgoing.writeHead(101, headers).flushHeaders();
  } catch (error) {
    close();
    throw error;
  }
  replica.on('error', close).pipe(caller).pipe(replica);
  // What the replica said last must reach the caller, but a caller that then stays is not waited for.
  replica.on('close', () => caller.destroySoon());
  caller.on('finish', close).on('close', close);
}

export async function passThrough(
  exchange: Exchange,
  delivery: Delivery,
  warm: WarmPath,
  upgrade: boolean,
): Promise<void> {
  const { incoming, life } = exchange;
  const [, project, name, rest = ''] = ROUTE.exec(incoming.url ?? '') ?? [];
  if (!project || !name) throw new WeftError('not_found', 'a function is called at /fn/PROJECT/NAME/PATH');
  const isWebSocket = upgrade && incoming.method === 'GET' && incoming.headers.upgrade?.toLowerCase() === 'websocket';
  if (upgrade && !isWebSocket && exchange.body.length !== 0)
    throw new WeftError('bad_request', 'a call with a body cannot ask for an upgrade');
  const admitted = await exchange.admit({ project, name }, rest.startsWith('/') ? rest : `/${rest}`);
  const { call } = admitted;
  call.headers.push('x-forwarded-proto', 'https', 'x-forwarded-prefix', `/fn/${project}/${name}`);
  if (incoming.headers.host) call.headers.push('x-forwarded-host', incoming.headers.host);
  if (isWebSocket) await tunnel(exchange, call, warm);
  else exchange.relay(await delivery.held(admitted, exchange.body, life));
}
