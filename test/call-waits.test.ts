// How long a gateway waits for a replica or a body, and what it says then.

import { once } from 'node:events';
import { PassThrough } from 'node:stream';
import { afterEach, beforeEach, describe, expect, it, vi } from 'vitest';
import { sharedCatchUp } from '../src/gateway/shared-catch-up.js';
import { Bodies } from '../src/serving/bodies.js';
import { Delivery } from '../src/serving/delivery.js';
import { PoolRouter } from '../src/serving/pool-router.js';

const { signal } = new AbortController();
const MINUTE = 60_000;

function watch(promise) {
  const seen = { outcome: 'waiting' };
  promise.then(
    (outcome) => Object.assign(seen, { outcome }),
    ({ code }) => Object.assign(seen, { outcome: code }),
  );
  return async (ms) => {
    await vi.advanceTimersByTimeAsync(ms);
    return seen.outcome;
  };
}

describe('by the clock', () => {
  beforeEach(() => void vi.useFakeTimers({ toFake: ['setTimeout', 'clearTimeout', 'performance'] }));
  afterEach(() => void vi.useRealTimers());

  it('a caller outwaits a rollout and one more serving.wait, but not serving.queueTime', async () => {
    const router = new PoolRouter({ serving: { wait: '5m', queueTime: '1h' }, mostWaiting: 9, onWait: () => {} });
    const roll = (next) => router.update({ current: { version: 'old' }, next }, []);
    const wait = () => watch(router.acquire({ protocol: 'http', cameAt: performance.now(), signal }));
    roll(undefined);
    let after = wait();
    expect([await after(4 * MINUTE), await after(MINUTE)]).toEqual(['waiting', 'no_replica']);
    after = wait();
    roll({});
    expect(await after(22 * MINUTE)).toBe('waiting');
    roll(undefined);
    expect([await after(4 * MINUTE), await after(MINUTE)]).toEqual(['waiting', 'no_replica']);
    roll({});
    after = wait();
    expect([await after(59 * MINUTE), await after(MINUTE)]).toEqual(['waiting', 'no_replica']);
  });

  const bodies = new Bodies({ invocation: '1Mi', requestTime: '1m' });
  const read = (stream, mayPause?) =>
    watch(bodies.with('acme', { stream, mayPause }, signal, async (whole) => `${whole}`));

  it("a request's body may not pause for long, but a function's answer may", async () => {
    expect(await read(new PassThrough())(MINUTE)).toBe('bad_request');
    const stream = new PassThrough();
    const after = read(stream, true);
    expect(await after(14 * MINUTE)).toBe('waiting');
    stream.end('late');
    expect(await after(1)).toBe('late');
  });

  it('a large body that trickles loses its room', async () => {
    const stream = new PassThrough();
    const after = read(stream);
    stream.write(Buffer.alloc(100_000));
    let minutes = 0;
    for (; minutes < 20 && (await after(MINUTE / 2)) === 'waiting'; minutes += 0.5) stream.write('.');
    expect([Math.ceil(minutes), await after(0)]).toEqual([10, 'bad_request']);
  });
});

describe('a stored call without an answer', () => {
  const hold = (answer, get) => {
    const warm = { isWarm: () => false };
    const stored = { submit: async () => ({ answer, cancel: () => {} }) };
    const delivery = new Delivery({
      warm,
      stored,
      bodies: new Bodies({ invocation: '1Mi', requestTime: '1m' }),
      serving: { wait: '5ms', queueTime: '1h' },
      view: { get },
    });
    return delivery.held({ call: {}, named: false }, { length: 0 }, signal);
  };

  it('is held through a rollout', async () => {
    const left = [{ next: {} }, { next: {} }, { next: {} }, {}, {}];
    const never = (_, over) => once(over, 'abort').then(() => undefined);
    await expect(hold(never, () => ({ row: left.shift() }))).rejects.toMatchObject({ code: 'no_replica' });
    expect(left.length).toBeLessThan(2);
  });

  it('is told when the cause is that the gateway stops', async () => {
    await expect(
      hold(
        async () => undefined,
        () => undefined,
      ),
    ).rejects.toMatchObject({ code: 'unavailable' });
  });
});

it('refused calls share one catch-up, but none that began before them', async () => {
  const catchUp = vi.fn();
  const shared = sharedCatchUp({ view: { slowness: 1 }, catchUp });
  for (const round of [1, 2]) {
    await Promise.all([shared(), shared(), shared()]);
    expect(catchUp).toHaveBeenCalledTimes(round);
  }
});
