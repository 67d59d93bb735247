// Times DNS answers at a steady rate. It has a thread of its own, so that the benchmark's other work is not counted.
import { createSocket } from 'node:dgram';
import { once } from 'node:events';
import { isMainThread, parentPort, Worker, workerData } from 'node:worker_threads';
import { Packet } from 'dns2';
import { pause } from '../dist/runtime/waiting.js';

const EVERY_MS = 4;
const LAST_ANSWER_MS = 300;

export function srvQuery(name) {
  const packet = new Packet();
  packet.questions.push({ name, type: Packet.TYPE.SRV, class: Packet.CLASS.IN });
  return packet.toBuffer();
}

/** The p99 of the answers to `query` while `work` runs, in milliseconds. One that never comes counts until the end. */
export async function dnsP99While({ address, port }, query, work) {
  const worker = new Worker(new URL(import.meta.url), { workerData: { address, port, query } });
  try {
    await once(worker, 'message');
    await work();
    worker.postMessage('stop');
    const [times] = await once(worker, 'message');
    return times.sort((a, b) => a - b)[Math.floor(times.length * 0.99)];
  } finally {
    await worker.terminate();
  }
}

if (!isMainThread) {
  const { address, port, query } = workerData;
  const socket = createSocket('udp4');
  const sentAt = [];
  const took = [];
  socket.on('message', (answer) => {
    const id = answer.readUInt16BE(0);
    if (answer.readUInt16BE(6) === 0) throw new Error('a DNS answer has no record');
    took[id] = performance.now() - sentAt[id];
  });
  // A refusal is an answer that never comes. To throw here would hide why the server has gone.
  socket.on('error', () => {});
  socket.connect(port, address);
  await once(socket, 'connect');
  const timer = setInterval(() => {
    const packet = Buffer.from(query);
    packet.writeUInt16BE(sentAt.push(performance.now()) - 1);
    socket.send(packet);
  }, EVERY_MS);
  parentPort.postMessage('ready');
  await once(parentPort, 'message');
  clearInterval(timer);
  await pause(LAST_ANSWER_MS);
  parentPort.postMessage(sentAt.map((at, id) => took[id] ?? performance.now() - at));
}
