import { expect, it } from 'vitest';
import { Attention } from '../src/control/attention.js';

/** The times, up to a minute, at which the leader would not judge. */
function blindTimes(arrivalsAt, isAsked = () => true) {
  let now = 0;
  const attention = new Attention(() => now);
  const blind = [];
  for (; now < 60_000; now += 250) {
    for (const host of arrivalsAt(now)) attention.noteArrival(host);
    if (isAsked(now) && !attention.mayJudge()) blind.push(now);
  }
  return [blind[0], blind.at(-1)];
}

it('judges no host while a crowd of them arrives, nor just after a stall', () => {
  const crowd = (now) => (now < 20_000 ? Array.from({ length: 10 }, (_, n) => `host-${now}-${n}`) : []);
  expect(blindTimes(crowd)).toEqual([0, 24_500]);
  expect(
    blindTimes(
      () => [],
      (now) => now < 1000 || now >= 9000,
    ),
  ).toEqual([9000, 9750]);
});

it('is not kept from judging by a host that reconnects without end', () => {
  expect(blindTimes(() => ['a', 'a', 'a', 'a'])).toEqual([0, 0]);
});

it('judges once a minute while hosts never stop arriving', () => {
  let now = 0;
  const attention = new Attention(() => now);
  const judged = [];
  for (; now < 130_000; now += 500) {
    for (let n = 0; n < 10; n++) attention.noteArrival(`host-${now}-${n}`);
    if (attention.mayJudge()) judged.push(now);
  }
  expect(judged).toEqual([60_000, 60_500, 120_500, 121_000]);
});
