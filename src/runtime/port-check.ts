import { createSocket } from 'node:dgram';
import { once } from 'node:events';
import { createServer, isIPv6 } from 'node:net';
import { bindError, type Endpoint, listen } from './listen.js';

/** Throws the error that a listener would get, for programs that would say it less clearly or much later. */
export async function checkPort(what: string, endpoint: Endpoint, protocol: 'tcp' | 'udp' = 'tcp'): Promise<void> {
  if (protocol === 'tcp') return (await listen(createServer(), what, endpoint)).stop();
  const socket = createSocket(isIPv6(endpoint.address) ? 'udp6' : 'udp4');
  try {
    await once(socket.bind(endpoint.port, endpoint.address), 'listening');
  } catch (error) {
    throw bindError(what, endpoint, error);
  } finally {
    await once(socket.close(), 'close');
  }
}

export async function freeLoopbackPort(): Promise<Endpoint> {
  const address = '127.0.0.1';
  const server = createServer().listen(0, address);
  await once(server, 'listening');
  const bound = server.address();
  await once(server.close(), 'close');
  if (bound === null || typeof bound === 'string') throw new Error(`no free port on ${address}`);
  return { address, port: bound.port };
}
