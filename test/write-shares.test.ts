import { afterEach, expect, it, vi } from 'vitest';
import { withShares } from '../src/gateway/write-shares.js';

afterEach(() => vi.useRealTimers());

it("keeps a project's flood of writes out of the leader's queue, and refuses what has waited too long", async () => {
  vi.useFakeTimers();
  const sent = [];
  const write = withShares((request) => new Promise((resolve, reject) => sent.push({ request, resolve, reject })), 1);
  const writeTo = (project, n) =>
    write({ need: { project }, identity: { user: `u${n}` }, n }).catch(({ code }) => code);
  const flood = Array.from({ length: 200 }, (_, n) => writeTo('loud', n));
  void writeTo('quiet', 'quiet');
  expect(sent).toHaveLength(129);
  expect(sent.at(-1).request.n).toBe('quiet');

  sent[0].resolve('done');
  sent[1].reject({ code: 'conflict' });
  await vi.advanceTimersByTimeAsync(1000);
  expect(sent.slice(129).map(({ request }) => request.n)).toEqual([128, 129]);
  await vi.advanceTimersByTimeAsync(1000);
  for (const { resolve } of sent) resolve('done');
  expect(await Promise.all(flood)).toEqual([
    'done',
    'conflict',
    ...Array(128).fill('done'),
    ...Array(70).fill('unavailable'),
  ]);

  // What was refused has kept no part of the share.
  for (let n = 0; n < 128; n++) void writeTo('loud', n);
  expect(sent).toHaveLength(131 + 128);
});
