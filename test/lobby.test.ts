import { EventEmitter } from 'node:events';
import { expect, it } from 'vitest';
import { Lobby } from '../src/control/lobby.js';

it('begins sessions in turn, the urgent first, skips those that gave up, and keeps the rest from giving up', async () => {
  const calls = Array.from({ length: 5000 }, (_, id) =>
    Object.assign(new EventEmitter(), { id, got: [], write: (message) => calls[id].got.push(message) }),
  );
  const [begun, refused] = [[], []];
  calls[2].on('error', ({ details }) => refused.push(details));
  const lobby = new Lobby(({ id }) => {
    if (id === 2) throw new Error('a bad certificate');
    begun.push(id);
  });
  for (const call of calls) lobby.enter(call, call.id === 9);
  expect(begun).toEqual([0]);
  calls[1].emit('cancelled');
  await expect.poll(() => calls.at(-1).got[0]).toEqual({});
  for (const call of calls.slice(0, -1)) call.emit('cancelled');
  await expect.poll(() => begun.at(-1)).toBe(4999);
  expect([begun.slice(0, 3), refused, calls[0].got]).toEqual([[0, 9, 3], ['a bad certificate'], []]);
});

it('begins several in a turn of the event loop that takes long, and never all', async () => {
  let begun = 0;
  const lobby = new Lobby(() => begun++);
  for (let n = 0; n < 20; n++) lobby.enter(Object.assign(new EventEmitter(), { write() {} }), false);
  Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 100);
  while (begun === 1) await new Promise(setImmediate);
  expect(begun).toBe(9);
});
