import { createSocket } from 'node:dgram';
import { once } from 'node:events';
import { createServer, isIPv6, type Socket } from 'node:net';
import { bindError, type Endpoint, listen } from '../runtime/listen.js';
import type { Running } from '../runtime/teardown.js';
import type { Transport } from './wire.js';

export type Responder = (packet: Buffer, transport: Transport) => Buffer | undefined;

const TCP_IDLE_MS = 10_000;
const MOST_TCP_CONNECTIONS = 2000;

export async function listenUdp(endpoint: Endpoint, respond: Responder): Promise<Running> {
  const family = isIPv6(endpoint.address) ? 6 : 4;
  const socket = createSocket({
    type: family === 6 ? 'udp6' : 'udp4',
    ipv6Only: family === 6,
    // Replies go to addresses, so the resolver's round trip through the event loop is not needed.
    lookup: (address, _options, done) => done(null, address, family),
  });
  socket.on('message', (packet, from) => {
    // Node throws on sending to port 0, which a forged packet can name.
    const reply = from.port === 0 ? undefined : respond(packet, 'udp');
    if (reply) socket.send(reply, from.port, from.address);
  });
  const listening = once(socket, 'listening');
  socket.bind(endpoint.port, endpoint.address);
  await listening.catch((error) => {
    socket.close();
    throw bindError('DNS', endpoint, error);
  });
  socket.on('error', () => {});
  return { stop: () => new Promise((resolve) => socket.close(resolve)) };
}

export function listenTcp(endpoint: Endpoint, respond: Responder): Promise<Running> {
  const server = createServer({ noDelay: true }, (socket) => serveConnection(socket, respond));
  server.maxConnections = MOST_TCP_CONNECTIONS;
  return listen(server, 'DNS', endpoint);
}

function serveConnection(socket: Socket, respond: Responder): void {
  // Only a whole query counts as activity, so dripping bytes does not hold a connection open.
  const idle = setTimeout(() => socket.destroy(), TCP_IDLE_MS);
  let pending: Buffer = Buffer.alloc(0);
  socket.on('close', () => clearTimeout(idle));
  socket.on('error', () => {});
  socket.on('drain', () => socket.resume());
  socket.on('data', (chunk) => {
    pending = Buffer.concat([pending, chunk]);
    const replies: Buffer[] = [];
    while (pending.length >= 2 && pending.length >= 2 + pending.readUInt16BE(0)) {
      const end = 2 + pending.readUInt16BE(0);
      const reply = respond(pending.subarray(2, end), 'tcp');
      pending = pending.subarray(end);
      if (reply) replies.push(Buffer.from([reply.length >> 8, reply.length & 0xff]), reply);
    }
    if (replies.length === 0) return;
    idle.refresh();
    if (!socket.write(Buffer.concat(replies))) socket.pause();
  });
}
