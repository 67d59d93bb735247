// Load that keeps its rate whatever the answers do, as many callers who know nothing of each other would. wrk slows down with the server.
import { once } from 'node:events';
import { connect } from 'node:tls';
import { pause } from '../../dist/runtime/waiting.js';

export async function dial(origin, ca) {
  const { hostname: host, port } = new URL(origin);
  const socket = connect({ host, port: Number(port), ca }).setNoDelay(true);
  await once(socket, 'secureConnect');
  return socket.on('error', () => {});
}

export function requestOf(method, path, token, body) {
  const head = [
    `${method} ${path} HTTP/1.1`,
    'host: weft',
    `authorization: Bearer ${token}`,
    ...(body === undefined ? [] : ['content-type: application/json', `content-length: ${Buffer.byteLength(body)}`]),
  ];
  return Buffer.from(`${head.join('\r\n')}\r\n\r\n${body ?? ''}`);
}

/** Kept connections that send what `requestOf(n)` gives. The answers must state their length. */
export class OpenLoad {
  #idle = [];
  #all = [];
  #sent = 0;

  constructor(requestOf) {
    this.requestOf = requestOf;
  }

  async open(origin, ca, connections) {
    while (this.#all.length < connections) {
      const sockets = Array.from({ length: Math.min(32, connections - this.#all.length) }, () => dial(origin, ca));
      for (const socket of await Promise.all(sockets)) this.#adopt(socket);
    }
    return this;
  }

  /** Gives the latencies in ms by status, and how many requests were `unsent` because every connection was busy. */
  async run(rate, seconds) {
    const result = { byStatus: new Map(), unsent: 0 };
    const began = performance.now();
    let open = 0;
    for (let sent = 0; sent < rate * seconds; await pause(1)) {
      const due = Math.min(seconds, (performance.now() - began) / 1000) * rate;
      for (; sent < due; sent++) {
        const connection = this.#idle.shift();
        if (!connection) {
          result.unsent++;
          continue;
        }
        const sentAt = performance.now();
        open++;
        connection.onAnswer = (status) => {
          open--;
          if (!result.byStatus.has(status)) result.byStatus.set(status, []);
          result.byStatus.get(status).push(performance.now() - sentAt);
        };
        connection.socket.write(this.requestOf(this.#sent++));
      }
    }
    for (const deadline = performance.now() + 30_000; open > 0; await pause(10))
      if (performance.now() > deadline) throw new Error(`${open} calls got no answer`);
    return { ...result, seconds: (performance.now() - began) / 1000 };
  }

  async stop() {
    for (const { socket } of this.#all) socket.destroy();
  }

  #adopt(socket) {
    const connection = { socket };
    let text = '';
    socket.setEncoding('latin1').on('data', (more) => {
      text += more;
      const headEnd = text.indexOf('\r\n\r\n');
      if (headEnd < 0 || text.length < headEnd + 4 + Number(/content-length: (\d+)/i.exec(text)[1])) return;
      connection.onAnswer(Number(text.slice(9, 12)));
      text = '';
      this.#idle.push(connection);
    });
    this.#all.push(connection);
    this.#idle.push(connection);
  }
}
