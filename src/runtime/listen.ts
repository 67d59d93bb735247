import { once } from 'node:events';
import type { Server, Socket } from 'node:net';
import { hostPort } from '../resources/addressing.js';
import { codeOf, messageOf, WeftError } from '../resources/errors.js';
import type { Running } from './teardown.js';

export interface Endpoint {
  address: string;
  port: number;
}

export function bindError(what: string, { address, port }: Endpoint, error: unknown): WeftError {
  const causes: Record<string, string> = {
    EADDRINUSE: `the port is in use. "ss -tulpn 'sport = :${port}'" shows by what; stop that, or use another address (for "weft dev", with --address)`,
    EADDRNOTAVAIL: 'this machine does not have that address',
    EACCES: 'ports below 1024 need root or CAP_NET_BIND_SERVICE',
  };
  const cause = causes[String(codeOf(error))] ?? messageOf(error);
  return new WeftError('environment', `${what} cannot listen on ${hostPort(address, port)}: ${cause}`);
}

/** Binds exactly the address given. Stopping closes open connections too. */
export async function listen(server: Server, what: string, endpoint: Endpoint): Promise<Running> {
  const sockets = new Set<Socket>();
  server.on('connection', (socket) => {
    sockets.add(socket);
    socket.once('close', () => sockets.delete(socket));
  });
  try {
    await once(server.listen({ host: endpoint.address, port: endpoint.port, ipv6Only: true }), 'listening');
  } catch (error) {
    throw bindError(what, endpoint, error);
  }
  return {
    stop: () =>
      new Promise((resolve) => {
        server.close(() => resolve());
        for (const socket of sockets) socket.destroy();
      }),
  };
}
