// Where gateways reach this host's replicas, by instance id.

import * as http from 'node:http';
import * as http2 from 'node:http2';
import { createServer } from 'node:tls';
import { WeftError } from '../resources/errors.js';
import { HOLD_MS, MOST_HEADER_BYTES, type Refusal, wire } from '../rpc/proxy-wire.js';
import { type Endpoint, listen } from '../runtime/listen.js';
import type { MutualTls } from '../runtime/pki.js';
import type { Running } from '../runtime/teardown.js';
import { failStream, relayStream } from './proxy-grpc.js';
import { relayCall, relayUpgrade, say, sayAndClose } from './proxy-http.js';
import type { ReplicaSlot } from './replica.js';
import type { Replicas } from './replicas.js';
import { Reservations } from './reservations.js';

const KEEPALIVE_MS = 15_000;
const HANDSHAKE_MS = 30_000;
const SESSION_MEGABYTES = 256;

/** `tls.ca` is the agents' CA, so another host cannot call. */
export async function serveProxy(endpoint: Endpoint, tls: MutualTls, replicas: Replicas): Promise<Running> {
  const reservations = new Reservations();
  const reserved = (headers: http.IncomingHttpHeaders): ReplicaSlot | undefined =>
    reservations.claim(String(headers[wire.instance]), String(headers[wire.token]));
  const refusalOf = (instance: string): Refusal => (replicas.findOpen(instance) ? 'full' : 'gone');
  const admit = (headers: http.IncomingHttpHeaders): ReplicaSlot | Refusal => {
    const instance = String(headers[wire.instance]);
    return reserved(headers) ?? replicas.take(instance, 'gateway') ?? refusalOf(instance);
  };

  const reserve = ({ headers }: http.IncomingMessage, response: http.ServerResponse): void => {
    const instance = String(headers[wire.instance]);
    const answer = (slot: ReplicaSlot | undefined, ...more: string[]): void =>
      slot ? say(response, 'done', [wire.token, reservations.keep(slot), ...more]) : say(response, refusalOf(instance));
    const slot = replicas.take(instance, 'gateway');
    const replica = replicas.findOpen(instance);
    const afterWait = (later: ReplicaSlot | undefined): void => answer(later, wire.queued, '1');
    if (slot || !replica || !headers[wire.queued]) answer(slot);
    else response.once('close', replica.standInLine(HOLD_MS, afterWait));
  };

  // Only the gateway closes an idle connection, so that no call meets one that is closing.
  const options = { requestTimeout: 0, keepAliveTimeout: 0, maxHeaderSize: 2 * MOST_HEADER_BYTES };
  const plain = http.createServer(options, (request, response) => {
    const ask = request.headers[wire.ask];
    response.sendDate = false;
    if (ask === 'reserve') return reserve(request, response);
    if (ask === 'release') reserved(request.headers)?.release();
    if (ask !== undefined) return say(response, 'done');
    const slot = admit(request.headers);
    return typeof slot === 'string' ? say(response, slot) : relayCall(slot, request, response);
  });
  plain.on('upgrade', (request, socket) => {
    const slot = admit(request.headers);
    return typeof slot === 'string' ? sayAndClose(socket, slot) : relayUpgrade(slot, request, socket);
  });
  const multiplexed = http2.createServer({ maxSessionMemory: SESSION_MEGABYTES, maxHeaderListPairs: 1024 });
  multiplexed.on('stream', (stream, headers) => {
    stream.on('error', () => {});
    const slot = admit(headers);
    if (typeof slot !== 'string') return relayStream(slot, stream, headers);
    return failStream(stream, new WeftError('no_replica', `the replica is ${slot}`));
  });

  const credential = () => ({ ca: tls.ca, cert: tls.cert, key: tls.key });
  const server = createServer(
    {
      ...credential(),
      requestCert: true,
      rejectUnauthorized: true,
      ALPNProtocols: ['h2', 'http/1.1'],
      handshakeTimeout: HANDSHAKE_MS,
    },
    (socket) => {
      socket
        .on('error', () => {})
        .setNoDelay()
        .setKeepAlive(true, KEEPALIVE_MS);
      (socket.alpnProtocol === 'h2' ? multiplexed : plain).emit('connection', socket);
    },
  );
  server.on('tlsClientError', (_, socket) => socket.destroy());
  const running = await listen(server, "the host's proxy", endpoint);
  const reload = (): void => server.setSecureContext(credential());
  const stopListening = tls.renewed?.listen(reload);
  // It may have been renewed while the port was being bound.
  reload();
  return {
    stop: () => {
      stopListening?.();
      return running.stop();
    },
  };
}
