// Latency and bandwidth between two hosts, over one plain TCP connection.
//
// The sender gives the token, and then pings: single bytes, which come back. What follows the last is counted, and the
// count is the answer to the sender's end of input.

import { once } from 'node:events';
import { connect, createServer, type Socket } from 'node:net';
import { hostPort } from '../resources/addressing.js';
import { messageOf, WeftError } from '../resources/errors.js';
import { type NetTestResult, netTestLimits } from '../resources/fleet.js';
import type { NetTestDoor, RunNetTestRequest } from '../rpc/fleet-contract.js';
import { type Endpoint, listen } from '../runtime/listen.js';
import { randomId } from '../runtime/secrets.js';
import { pause } from '../runtime/waiting.js';

const PINGS = 21;
const CONNECT_MS = 4000;
/** For the pings, and for what is still in the buffers at the end. */
const SPARE_MS = 12_000;
const MOST_CHUNK_BYTES = 256 * 1024;

function receive(socket: Socket, token: string, onAdmitted: () => void): void {
  let [said, pings, bytes] = ['', 0, 0];
  socket.on('data', (chunk: Buffer) => {
    if (said === token && pings === PINGS) bytes += chunk.length;
    else if (said === token) {
      pings++;
      socket.write('.');
    } else {
      said += chunk.toString('latin1', 0, token.length + 1);
      if (said === token) {
        onAdmitted();
        socket.write('.');
      } else if (said.length >= token.length) socket.destroy();
    }
  });
  socket.on('end', () => socket.end(String(bytes))).on('error', () => {});
}

async function ping(socket: Socket, text: string, signal: AbortSignal): Promise<number> {
  const sentAt = performance.now();
  socket.write(text);
  await once(socket, 'data', { signal });
  return performance.now() - sentAt;
}

async function measure(
  socket: Socket,
  { door, seconds, maxMbps }: RunNetTestRequest,
  signal: AbortSignal,
): Promise<NetTestResult> {
  await ping(socket, door.token, signal);
  const trips: number[] = [];
  while (trips.length < PINGS) trips.push(await ping(socket, '.', signal));
  trips.sort((a, b) => a - b);
  const bytesPerMs = maxMbps * 125;
  const chunk = Buffer.alloc(Math.min(MOST_CHUNK_BYTES, 5 * bytesPerMs));
  const startedAt = performance.now();
  for (let sent = 0, ms = 0; ms < 1000 * seconds; ms = performance.now() - startedAt) {
    signal.throwIfAborted();
    if (sent + chunk.length > ms * bytesPerMs) await pause(1);
    else {
      sent += chunk.length;
      // A write that the kernel takes at once must not keep heartbeats waiting either.
      if (!socket.write(chunk)) await once(socket, 'drain', { signal });
      await new Promise(setImmediate);
    }
  }
  const [count] = await once(socket.end(), 'data', { signal });
  const bytes = Number(String(count));
  const mbps = bytes / 125 / (performance.now() - startedAt);
  const ms = (at: number): number => Number(trips[at]?.toPrecision(3));
  const latency = { minMs: ms(0), medianMs: ms(PINGS >> 1), maxMs: ms(PINGS - 1) };
  return { ...latency, mbps: Number(mbps.toPrecision(3)), bytes, capped: mbps > 0.9 * maxMbps };
}

/** A host takes part in one test at a time, and its port is open only then. */
export class NetTester {
  #busy = false;

  constructor(
    private readonly endpoint: Endpoint,
    private readonly signal: AbortSignal,
  ) {}

  async open(): Promise<NetTestDoor> {
    this.#begin();
    const token = randomId();
    const [came, over] = [new AbortController(), new AbortController()];
    const server = createServer({ allowHalfOpen: true, noDelay: true }, (socket) =>
      receive(socket, token, () => {
        came.abort();
        socket.on('close', () => over.abort());
      }),
    );
    server.maxConnections = 16;
    const listener = await listen(server, 'the network test', this.endpoint).catch((error) => {
      this.#end();
      throw new WeftError('conflict', messageOf(error));
    });
    const close = async (): Promise<void> => {
      await pause(CONNECT_MS + 1000, AbortSignal.any([came.signal, this.signal]));
      const mostMs = 1000 * netTestLimits.seconds.most + SPARE_MS;
      if (came.signal.aborted) await pause(mostMs, AbortSignal.any([over.signal, this.signal]));
      await listener.stop();
      this.#end();
    };
    void close();
    return { ...this.endpoint, token };
  }

  async run(request: RunNetTestRequest): Promise<NetTestResult> {
    this.#begin();
    const { address, port } = request.door;
    const broken = new AbortController();
    const socket = connect({ host: address, port, localAddress: this.endpoint.address, noDelay: true });
    const fail = (why: string) => (): void => broken.abort(new Error(why));
    socket.on('error', (error) => broken.abort(error)).on('close', fail('it closed the connection'));
    const connecting = setTimeout(fail('no answer: is that port open between hosts?'), CONNECT_MS);
    const deadline = setTimeout(fail('it stalled'), 1000 * request.seconds + SPARE_MS);
    const signal = AbortSignal.any([broken.signal, this.signal]);
    try {
      await once(socket, 'connect', { signal }).finally(() => clearTimeout(connecting));
      return await measure(socket, request, signal);
    } catch (error) {
      throw new WeftError(
        'conflict',
        `the test to ${hostPort(address, port)} failed: ${messageOf(signal.reason ?? error)}`,
      );
    } finally {
      clearTimeout(deadline);
      socket.destroy();
      this.#end();
    }
  }

  #begin(): void {
    if (this.#busy) throw new WeftError('conflict', `the host at ${this.endpoint.address} is in another test`);
    this.#busy = true;
  }

  #end(): void {
    this.#busy = false;
  }
}
