import { describe, expect, it } from 'vitest';
import { parseRates } from '../src/resources/rate.js';
import { RateLimits } from '../src/serving/rate-limits.js';
import { seededRandom } from './support/random.js';

const limit = (key, rate) => [{ key, rate }];

describe('rate limits', () => {
  it('pass a burst of exactly N, and say when the next call would pass', () => {
    const limits = new RateLimits();
    const take = (now) => limits.take(limit('acme/f', '3-S'), now);
    expect([0, 0, 0, 0, 400, 999, 1000].map(take)).toEqual([0, 0, 0, 1000, 600, 1, 0]);
  });

  it('count a refused call against nothing', () => {
    const limits = new RateLimits();
    const take = (caller) => limits.take([...limit('acme/f', '2-M'), ...limit(`acme/f/${caller}`, '1-S')], 0);
    expect(['ana', 'ana', 'ana', 'bo', 'cy'].map(take)).toEqual([0, 1000, 1000, 0, 60_000]);
  });

  it('keep the count when a rate changes, and count once for a period that is given twice', () => {
    const limits = new RateLimits();
    const rates = ['1-H', '9-H,3-H', '3-H,9-H', '9-H,3-H', '2-H', '4-H'];
    expect(rates.map((rate) => limits.take(limit('acme/f', rate), 0) === 0)).toEqual([
      true,
      true,
      true,
      false,
      false,
      true,
    ]);
  });

  it('hold a project to its own room, drop no counter in use, and forget those that are over', () => {
    const limits = new RateLimits(10);
    expect(limits.take(limit('quiet/f', '1-H'), 0)).toBe(0);
    const passed = Array.from({ length: 100 }, (_, n) => limits.take(limit(`loud/${n}`, '1-M'), 0)).filter(
      (ms) => ms === 0,
    );
    expect([passed.length, limits.size]).toEqual([10, 11]);
    expect(limits.take(limit('loud/0', '1-M'), 30_000)).toBe(30_000);
    expect(limits.take(limit('quiet/f', '1-H'), 30_000)).toBe(3_570_000);
    expect(limits.take(limit('quiet/g', '1-S'), 30_000)).toBe(0);
    expect(limits.take(limit('loud/99', '1-M'), 60_000)).toBe(0);
    expect(limits.size).toBe(2);
  });

  it.each([1, 2, 3, 4, 5])('never pass more than N in a period, nor refuse without cause (seed %i)', (seed) => {
    const random = seededRandom(seed);
    const upTo = (most) => Math.floor(random() * most);
    const limits = new RateLimits();
    const shared = { key: 'acme/f', rate: `${1 + upTo(60)}-S,${100 + upTo(300)}-M`, passed: [] };
    const callers = [0, 1, 2].map((n) => ({ key: `acme/f/${n}`, rate: `${1 + upTo(30)}-S`, passed: [] }));
    const flaws = [];
    let [now, refused] = [0, 0];
    const isFull = (both, stretch) =>
      both.some(({ rate, passed }) =>
        parseRates(rate).some(({ calls, periodMs }) => passed.at(-calls) > now - periodMs * stretch),
      );
    for (let step = 0; step < 5000; step++) {
      now += upTo([1, 10, 10, 100][upTo(4)]);
      const both = [shared, callers[upTo(3)]];
      const waitMs = limits.take(both, now);
      if (waitMs > 0) {
        refused++;
        if (!isFull(both, 33 / 32)) flaws.push(`refused at ${now}`);
        if (random() < 0.9) continue;
        now += waitMs;
        if (limits.take(both, now - 1) !== 1 || limits.take(both, now) !== 0) flaws.push(`a wrong wait until ${now}`);
      }
      if (isFull(both, 1)) flaws.push(`passed at ${now}`);
      for (const { passed } of both) passed.push(now);
    }
    expect(flaws).toEqual([]);
    expect(Math.min(refused, shared.passed.length)).toBeGreaterThan(100);
  });
});

describe('token limits', () => {
  const tokens = limit('acme/m', '1000-M');

  it('hold a burst to its estimates, and give back what a call did not use', () => {
    const limits = new RateLimits();
    const tabs = [];
    while (limits.waitMs(tokens, 0) === 0) tabs.push(limits.openTab(tokens, 100, 200, 0));
    expect([tabs.length, limits.waitMs(tokens, 0)]).toEqual([4, 1000]);
    for (const tab of tabs) tab.settle(240, 5000);
    expect(limits.waitMs(tokens, 5000)).toBe(0);
    limits.openTab(tokens, 1, 1, 5000).settle(40, 5000);
    expect([5000, 60_000].map((now) => limits.waitMs(tokens, now))).toEqual([55_000, 0]);
  });

  it('stop a stream at twice the limit, but none that is slow, or within its estimate', () => {
    const stoppedAt = (prompt, msPerToken) => {
      const limits = new RateLimits();
      const [tab, modest] = [limits.openTab(tokens, prompt, 10, 0), limits.openTab(tokens, 0, 100, 0)];
      let output = 0;
      while (output < 10_000 && tab.advance(++output, output * msPerToken));
      expect(modest.advance(100, output * msPerToken)).toBe(true);
      return output;
    };
    expect([stoppedAt(0, 1), stoppedAt(50_000, 1), stoppedAt(0, 100)]).toEqual([1901, 901, 10_000]);
  });

  it('charge a call that outlasts its period, and refund nothing that no longer counts', () => {
    const limits = new RateLimits();
    const [small, large] = [limits.openTab(tokens, 0, 400, 0), limits.openTab(tokens, 0, 400, 0)];
    expect(limits.waitMs(tokens, 100_000)).toBe(0);
    small.settle(0, 100_000);
    large.settle(1400, 100_000);
    expect(limits.waitMs(tokens, 100_000)).toBe(60_000);
    expect([limits.waitMs(tokens, 200_000), limits.size]).toEqual([0, 0]);
  });
});
