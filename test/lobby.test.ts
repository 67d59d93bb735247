import { EventEmitter } from 'node:events';
import { expect, it } from 'vitest';
import { Lobby } from '../src/control/lobby.js';

it('begins sessions one at a time and in order, skips those that gave up, and keeps the rest from giving up', async () => {
  const calls = Array.from({ length: 5000 }, (_, id) =>
    Object.assign(new EventEmitter(), { id, got: [], write: (message) => calls[id].got.push(message) }),
  );
  const [begun, refused] = [[], []];
  calls[2].on('error', ({ details }) => refused.push(details));
  const lobby = new Lobby(({ id }) => {
    if (id === 2) throw new Error('a bad certificate');
    begun.push(id);
  });
  for (const call of calls) lobby.enter(call);
  expect(begun).toEqual([0]);
  calls[1].emit('cancelled');
  await expect.poll(() => calls.at(-1).got[0]).toEqual({});
  for (const call of calls.slice(0, -1)) call.emit('cancelled');
  await expect.poll(() => begun.at(-1)).toBe(4999);
  expect([begun.slice(0, 3), refused, calls[0].got]).toEqual([[0, 3, 4], ['a bad certificate'], []]);
});
