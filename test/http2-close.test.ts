import { once } from 'node:events';
import { connect } from 'node:tls';
import { expect, it } from 'vitest';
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
