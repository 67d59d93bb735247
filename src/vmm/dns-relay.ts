// Guests ask the host, which asks for them: its resolver may be on loopback, or in a range that they cannot reach.

import { createSocket } from 'node:dgram';
import { on, once } from 'node:events';
import { connect, createServer, isIPv6, type Socket } from 'node:net';
import { Packet } from 'dns2';
import { bindError, type Endpoint, listen } from '../runtime/listen.js';
import { assemble, type Running } from '../runtime/teardown.js';
import { pause } from '../runtime/waiting.js';

const MOST_QUERY_BYTES = 1232;
const MOST_OPEN = { guest: 64, project: 512, host: 4096 };
/** The next server is asked after the first time, and each is heard until the second. */
const NEXT_SERVER_MS = 1500;
const UPSTREAM_TIMEOUT_MS = 5000;
const TCP_IDLE_MS = 10_000;
const ZONE_TRANSFERS = [251, 252];

/** The servers to ask about a name, in order. The name is in lower case. */
type Upstreams = (name: string) => readonly Endpoint[];

/** The name in a plain query. An update or a zone transfer gets none: upstream may allow those to the host's address. */
export function queriedName(packet: Buffer): string | undefined {
  if (packet.length < Packet.HEADER_SIZE || packet.length > MOST_QUERY_BYTES) return undefined;
  const { qr, opcode, qdcount, ancount, nscount, arcount } = Packet.Header.parse(packet);
  if (qr !== 0 || opcode !== 0 || qdcount !== 1 || ancount + nscount > 0 || arcount > 1) return undefined;
  const { questions, errors } = Packet.parse(packet);
  const [question] = questions;
  if (!question || errors.length > 0 || ZONE_TRANSFERS.includes(question.type)) return undefined;
  return question.name.toLowerCase();
}

function serverFailure(query: Buffer): Buffer {
  const reply = Buffer.from(query);
  // It is a response, recursion is available, and the code is SERVFAIL.
  reply.writeUInt16BE((query.readUInt16BE(2) & 0x0100) | 0x8082, 2);
  return reply;
}

function framed(packet: Buffer): Buffer {
  return Buffer.concat([Buffer.from([packet.length >> 8, packet.length & 0xff]), packet]);
}

async function* framesOf(socket: Socket): AsyncGenerator<Buffer> {
  let pending = Buffer.alloc(0);
  for await (const chunk of socket.iterator({ destroyOnReturn: false })) {
    pending = Buffer.concat([pending, chunk]);
    while (pending.length >= 2 && pending.length >= 2 + pending.readUInt16BE(0)) {
      const end = 2 + pending.readUInt16BE(0);
      yield pending.subarray(2, end);
      pending = pending.subarray(end);
    }
  }
}

/** A socket for each query, so that every one has its own random port and no answer can go to another guest. */
async function askByUdp({ address, port }: Endpoint, query: Buffer): Promise<Buffer | undefined> {
  const signal = AbortSignal.timeout(UPSTREAM_TIMEOUT_MS);
  const socket = createSocket(isIPv6(address) ? 'udp6' : 'udp4').on('error', () => {});
  try {
    socket.connect(port, address);
    await once(socket, 'connect', { signal });
    socket.send(query);
    for await (const [reply] of on(socket, 'message', { signal }))
      if (reply.length >= Packet.HEADER_SIZE && reply.readUInt16BE(0) === query.readUInt16BE(0)) return reply;
    return undefined;
  } finally {
    socket.close();
  }
}

async function askByTcp({ address, port }: Endpoint, query: Buffer): Promise<Buffer | undefined> {
  const socket = connect({ host: address, port, signal: AbortSignal.timeout(UPSTREAM_TIMEOUT_MS) }).on(
    'error',
    () => {},
  );
  try {
    socket.write(framed(query));
    for await (const reply of framesOf(socket)) return reply;
    return undefined;
  } finally {
    socket.destroy();
  }
}

/** Relays queries, byte for byte, over the transport that they came by. It keeps no cache. */
export function startDnsRelay(
  endpoint: Endpoint,
  upstreams: Upstreams,
  projectOf: (guest: string) => string | undefined,
): Promise<Running> {
  const silent = new Set<string>();
  const relay = async (query: Buffer, ask: typeof askByUdp): Promise<Buffer | undefined> => {
    const name = queriedName(query);
    if (name === undefined) return undefined;
    const nameOf = ({ address, port }: Endpoint): string => `${address} ${port}`;
    const servers = upstreams(name).toSorted((a, b) => Number(silent.has(nameOf(a))) - Number(silent.has(nameOf(b))));
    const asked: Promise<Buffer>[] = [];
    for (const server of servers) {
      const answer = ask(server, query).then((reply) => reply ?? Promise.reject(new Error('no reply')));
      asked.push(answer);
      const prompt = await Promise.race([Promise.any(asked), answer, pause(NEXT_SERVER_MS)]).catch(() => undefined);
      if (prompt) {
        answer.then(
          () => silent.delete(nameOf(server)),
          () => {},
        );
        return prompt;
      }
      silent.add(nameOf(server));
    }
    return Promise.any(asked).catch(() => serverFailure(query));
  };

  const open = new Map<string, number>();
  /** No guest and no project can use up the daemon's descriptors, or the others' share. */
  const withinShare = async (guest: string, work: () => Promise<void>): Promise<void> => {
    const shares = Object.entries({
      [guest]: MOST_OPEN.guest,
      [`project ${projectOf(guest)}`]: MOST_OPEN.project,
      host: MOST_OPEN.host,
    });
    if (shares.some(([name, most]) => (open.get(name) ?? 0) >= most)) return;
    for (const [name] of shares) open.set(name, (open.get(name) ?? 0) + 1);
    await work().catch(() => {});
    for (const [name] of shares) {
      const left = (open.get(name) ?? 1) - 1;
      if (left > 0) open.set(name, left);
      else open.delete(name);
    }
  };

  const serve = async (socket: Socket): Promise<void> => {
    const idle = setTimeout(() => socket.destroy(), TCP_IDLE_MS);
    socket.once('close', () => clearTimeout(idle));
    for await (const query of framesOf(socket)) {
      const reply = await relay(query, askByTcp);
      if (!reply) return;
      await new Promise((resolve) => socket.write(framed(reply), resolve));
      idle.refresh();
    }
  };

  return assemble(async (teardown) => {
    const udp = createSocket('udp4');
    teardown.defer(() => once(udp.close(), 'close'));
    udp.on('message', (query, from) => {
      void withinShare(from.address, async () => {
        const reply = await relay(query, askByUdp);
        if (reply) udp.send(reply, from.port, from.address);
      });
    });
    await once(udp.bind(endpoint.port, endpoint.address), 'listening').catch((error) => {
      throw bindError("the guests' DNS", endpoint, error);
    });
    udp.on('error', () => {});
    const tcp = createServer({ allowHalfOpen: true }, (socket) => {
      socket.on('error', () => {});
      void withinShare(socket.remoteAddress ?? '', () => serve(socket)).finally(() => socket.destroy());
    });
    teardown.add(await listen(tcp, "the guests' DNS", endpoint));
    return {};
  });
}
