import { once } from 'node:events';
import { connect as connectHttp2, createServer } from 'node:http2';
import { connect as connectPlain } from 'node:net';
import { connect } from 'node:tls';
import { describe, expect, it } from 'vitest';
import { endWhenIdle } from '../src/serving/idle-sessions.js';
import { startAppliance } from './support/appliance.js';
import { testScope } from './support/scope.js';

const PREFACE = Buffer.from('PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n');
const SETTINGS = Buffer.from('000000040000000000', 'hex');
/** POST / on stream 1, whose refusal comes a moment later. */
const REQUEST = Buffer.from('000006010500000001838784010161', 'hex');

it('the gateway outlives HTTP/2 clients that hang up while it owes them a frame', async () => {
  const { address, ca, call } = await startAppliance(testScope());
  const thrown = [];
  const hear = (error) => thrown.push(error.code);
  process.on('uncaughtExceptionMonitor', hear);
  const hangUp = async () => {
    const socket = connect({ host: address, port: 7443, ca, ALPNProtocols: ['h2'] }).on('error', () => {});
    socket.write(Buffer.concat([PREFACE, SETTINGS]));
    await once(socket, 'data');
    await new Promise((resolve) => socket.end(REQUEST).resume().on('close', resolve));
  };
  for (let round = 0; round < 5; round++) await Promise.all(Array.from({ length: 20 }, hangUp));
  process.off('uncaughtExceptionMonitor', hear);
  expect(thrown).toEqual([]);
  expect((await call('GET', '/cluster')).status).toBe(200);
});

describe('a quiet connection', () => {
  const DATA_ON_STREAM_0 = Buffer.from('00000100000000000000', 'hex');

  async function serve(isCall, idleMs) {
    const server = createServer().listen(0, '127.0.0.1');
    testScope().defer(() => server.close());
    const seen = { streams: [], timeouts: 0, closed: false };
    let session;
    server.on('session', (made) => {
      session = made.on('timeout', () => seen.timeouts++);
    });
    server.on('connection', (socket) => {
      const keepFor = endWhenIdle(session, socket, idleMs);
      socket.on('close', () => Object.assign(seen, { closed: true }));
      session.on('stream', (stream) => {
        seen.streams.push(stream.on('error', () => {}));
        if (isCall) keepFor(stream);
        stream.respond({ ':status': 200 });
        stream.write('a');
      });
    });
    await once(server, 'listening');
    return { port: server.address().port, seen };
  }

  it.each([false, true])('is let go after a protocol error (with a call: %s)', async (isCall) => {
    const { port, seen } = await serve(isCall, 100);
    const socket = connectPlain(port, '127.0.0.1').on('error', () => {});
    testScope().defer(() => socket.destroy());
    socket.write(Buffer.concat([PREFACE, SETTINGS, REQUEST, DATA_ON_STREAM_0]));
    await expect.poll(() => seen.closed).toBe(true);
  });

  it('stays while it has a call, and is closed after that', async () => {
    const { port, seen } = await serve(true, 1500);
    const client = connectHttp2(`http://127.0.0.1:${port}`);
    testScope().defer(() => client.destroy());
    const answer = client.request().toArray();
    await expect.poll(() => seen.timeouts).toBeGreaterThan(2);
    seen.streams[0].end('b');
    expect((await answer).join('')).toBe('ab');
    await expect.poll(() => seen.closed).toBe(true);
  });
});
