import { setImmediate as nextTurn } from 'node:timers/promises';
import { describe, expect, it } from 'vitest';
import { FairStart } from '../src/serving/fair-start.js';

function gateOf(slowness = 1) {
  const clock = { now: 0 };
  const gate = new FairStart(slowness, () => clock.now);
  const [started, refused] = [[], []];
  const call = async (owner, at) => {
    try {
      await gate.wait(owner);
      started.push(`${owner} ${at}`);
    } catch (error) {
      refused.push(`${owner} ${error.status}`);
    }
  };
  const send = (owner, count) => Promise.all(Array.from({ length: count }, (_, at) => call(owner, at)));
  return { gate, clock, started, refused, send };
}

describe('the start of calls', () => {
  it("lets another's call pass a long line, and keeps each line in order", async () => {
    const { gate, started, send } = gateOf();
    const all = Promise.all([send('loud', 1000), send('quiet', 1)]);
    await nextTurn();
    expect(started).toHaveLength(32);
    expect(started[1]).toBe('quiet 0');
    await all;
    expect(started.filter((each) => each !== 'quiet 0')).toEqual(Array.from({ length: 1000 }, (_, at) => `loud ${at}`));
    expect(gate.waiting).toBe(0);
  });

  it.each([
    ['a burst', 5000, 0, 1, false],
    ['a short line, however slow the appliance is', 120, 60_000, 1, false],
    ['a long line in an appliance that is known to be slow', 1000, 2000, 5, false],
    ['a long line that does not move', 1000, 600, 1, true],
    ['a line that is full', 8192, 0, 1, true],
  ])('after %s', async (_, calls, laterMs, slowness, refuses) => {
    const { clock, started, refused, send } = gateOf(slowness);
    const first = send('loud', calls);
    clock.now += laterMs;
    await Promise.all([first, send('loud', 1), send('quiet', 1)]);
    expect(refused).toEqual(refuses ? ['loud 429'] : []);
    expect(started).toHaveLength(calls + 2 - refused.length);
    await send('loud', 200);
    expect(refused).toHaveLength(Number(refuses));
  });

  it('refuses a flood that is spread over many short lines', async () => {
    const { clock, refused, send } = gateOf();
    const first = Array.from({ length: 100 }, (_, user) => send(`user-${user}`, 20));
    clock.now += 600;
    await Promise.all([...first, send('user-99', 1), send('quiet', 5)]);
    expect(refused).toEqual(['user-99 429']);
  });
});
