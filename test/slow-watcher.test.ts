import { once } from 'node:events';
import { createServer, get } from 'node:http';
import { expect, it } from 'vitest';
import { Streams } from '../src/gateway/streams.js';
import { View } from '../src/raft-view/view.js';
import { listen } from '../src/runtime/listen.js';
import { freshAddress, testScope } from './support/scope.js';

it('cuts a watcher who reads nothing, and no other stream', async () => {
  const streams = new Streams();
  const config = { limits: { watches: 8, requestTime: '1s' } };
  const services = { view: new View(), tokens: { verify: async () => {} }, config };
  async function* endless() {
    for (;;) yield 'x'.repeat(2 ** 20);
  }
  const ended = [];
  const server = createServer(async (incoming, outgoing) => {
    const call = { services, incoming, outgoing, identity: { admin: true, user: 'root' }, need: {} };
    await streams.send(call, { contentType: incoming.headers.accept, open: async () => endless() }, []);
    ended.push(incoming.headers.accept);
  });
  const address = freshAddress();
  testScope().add(await listen(server, 'the streams', { address, port: 0 }));
  for (const accept of ['text/plain', 'text/event-stream']) {
    const request = get({ host: address, port: server.address().port, headers: { accept }, agent: false });
    await once(
      request.on('error', () => {}),
      'response',
    );
  }
  await expect.poll(() => ended).toEqual(['text/event-stream']);
  expect(streams.open).toBe(1);
});
