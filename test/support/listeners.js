// node listeners.js SPEC...: what the network tests try to reach, run inside a namespace.
//   tcp=ADDRESS:PORT     says "hello" and the caller's address, and then echoes
//   dns=ADDRESS:PORT     answers every A query with 203.0.113.10
//   chatty=ADDRESS:PORT  keeps sending datagrams to whoever has sent it one
import { createSocket } from 'node:dgram';
import { once } from 'node:events';
import { createServer } from 'node:net';
import { Packet } from 'dns2';

const kinds = {
  tcp: (address, port) =>
    createServer((socket) => {
      socket.on('error', () => {}).write(`hello ${socket.remoteAddress}\n`);
      socket.pipe(socket);
    }).listen(port, address),
  dns: (address, port) => {
    const socket = createSocket('udp4').on('message', (bytes, from) => {
      const query = Packet.parse(bytes);
      const reply = Packet.createResponseFromRequest(query);
      const [question] = query.questions;
      if (question.type === Packet.TYPE.A) reply.answers.push({ ...question, ttl: 5, address: '203.0.113.10' });
      socket.send(reply.toBuffer(), from.port, from.address);
    });
    return socket.bind(port, address);
  },
  chatty: (address, port) => {
    const socket = createSocket('udp4').on('message', (_, from) => {
      setInterval(() => socket.send('private', from.port, from.address), 50);
    });
    return socket.bind(port, address);
  },
};

for (const spec of process.argv.slice(2)) {
  const [kind, address, port] = spec.split(/[=:]/);
  await once(kinds[kind](address, Number(port)), 'listening');
}
console.log('ready');
