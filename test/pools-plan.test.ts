import fc from 'fast-check';
import { expect, test } from 'vitest';
import { PoolClocks } from '../src/control/pool-clocks.js';
import { afterFailure, mayStartAfter, planPool, rankAzs } from '../src/control/pool-plan.js';
import { PoolRests } from '../src/control/pool-rests.js';

const IDLE_MS = 60_000;
const load = (inFlight, more = {}) => ({ load: { inFlight, stored: 0, idleMs: 0, ...more } });
const idle = load(0, { idleMs: IDLE_MS });
const replica = (name, facts = {}) => ({
  name,
  az: 'a',
  state: 'healthy',
  version: 'current',
  leaving: false,
  ...load(0),
  ...facts,
});

function pool({ min = 0, max = 4, replicas = {}, ...facts }) {
  return {
    scale: { min, max, idleMs: IDLE_MS },
    concurrency: 2,
    proving: false,
    backlog: 0,
    peak: undefined,
    mayStart: Number.POSITIVE_INFINITY,
    replicas: Object.entries(replicas).map(([name, each]) => replica(name, each)),
    ...facts,
  };
}

const old = { version: 'old' };
const draining = { state: 'stopping', ...load(1) };

test.each([
  [
    'lets a download of an hour go on with no caller',
    { unneededMs: 3_600_000, replicas: { a: { state: 'booting' } } },
    {},
  ],
  ['gives it up at length', { unneededMs: 6 * 3_600_000, replicas: { a: { state: 'booting' } } }, { stop: ['a'] }],
  ['meets a burst in one step', { backlog: 7 }, { start: 4 }],
  ['counts a stored call that runs once', { backlog: 2, replicas: { a: load(2, { stored: 2 }) } }, {}],
  ['adds warm calls to those that wait', { backlog: 1, replicas: { a: load(2) } }, { start: 1 }],
  ['doubts one call too many', { doubtful: true, backlog: 1, replicas: { a: load(2) } }, {}],
  ['does not doubt a burst', { doubtful: true, backlog: 3, replicas: { a: load(2) } }, { start: 2 }],
  ['does not doubt a call from zero', { doubtful: true, backlog: 1 }, { start: 1 }],
  ['starts nothing for the calls of a replica that drains', { replicas: { a: draining } }, {}],
  ['keeps an idle replica for a call that waits', { backlog: 1, replicas: { a: idle } }, {}],
  ['keeps a replica that it has not heard of', { replicas: { a: { load: undefined }, b: idle } }, { stop: ['b'] }],
  [
    'keeps an idle replica while the other still boots',
    { backlog: 1, replicas: { a: idle, b: { state: 'booting' } } },
    {},
  ],
  ['shrinks to min across AZs', { min: 2, replicas: { x: { ...idle, az: 'b' }, y: idle, z: idle } }, { stop: ['y'] }],
  [
    'takes a replica that is no longer needed out of the queue',
    { replicas: { a: { state: 'pending' } } },
    { stop: ['a'] },
  ],
  ['queues one replica at most', { backlog: 8, replicas: { a: { state: 'pending' } } }, {}],
  [
    'halves a surplus that a trickle keeps in use',
    { peak: 1, replicas: { a: load(1), b: {}, c: {}, d: {} } },
    { stop: ['b', 'c'] },
  ],
  [
    'counts a replica that drains against max',
    { max: 2, backlog: 9, replicas: { a: {}, b: draining } },
    { held: true },
  ],
  ['is not shut by a long call to its last replica', { max: 1, backlog: 1, replicas: { a: draining } }, { start: 1 }],
  [
    'replaces a lost replica beyond max',
    { min: 1, max: 1, replicas: { a: { state: 'lost', load: undefined } } },
    { start: 1 },
  ],
  ['tries with one after failures', { backlog: 8, mayStart: 1 }, { start: 1 }],
  ['proves a version from zero', { proving: true }, { prove: true }],
  ['scales the current version during a proof', { proving: true, backlog: 99 }, { prove: true, start: 4 }],
  [
    'keeps an old replica until its successor is healthy',
    { min: 1, replicas: { a: old, b: { state: 'booting' } } },
    {},
  ],
  [
    'replaces an idle old replica first',
    { min: 2, replicas: { a: { ...old, ...load(1) }, b: old, c: {} } },
    { stop: ['b'], start: 1 },
  ],
  [
    'stops a replica in a forbidden AZ at once',
    { min: 1, replicas: { a: { version: 'barred' } } },
    { stop: ['a'], start: 1 },
  ],
  ['replaces a replica in use before it leaves its host', { max: 1, replicas: { a: { leaving: true } } }, { start: 1 }],
  ['does not replace an idle one', { replicas: { a: { leaving: true, ...idle } } }, { stop: ['a'] }],
])('a pool %s', (_, facts, plan) => {
  expect(planPool(pool(facts))).toMatchObject({ start: 0, stop: [], prove: false, held: false, ...plan });
});

const anyReplica = fc.record({
  az: fc.constantFrom('a', 'b'),
  state: fc.constantFrom('pending', 'booting', 'unhealthy', 'healthy', 'healthy', 'healthy', 'lost', 'stopping'),
  version: fc.constantFrom('current', 'current', 'old'),
  leaving: fc.boolean(),
  load: fc.option(fc.constantFrom(idle.load, load(0).load, load(1).load, load(2).load), { nil: undefined }),
});
const anyPool = fc
  .record({ min: fc.nat(3), extra: fc.nat(3), backlog: fc.nat(12), all: fc.array(anyReplica, { maxLength: 7 }) })
  .map(({ min, extra, backlog, all }) => {
    const replicas = all.map((each) =>
      ['pending', 'booting', 'lost'].includes(each.state) ? { ...each, load: undefined } : each,
    );
    return pool({ min, max: Math.max(1, min + extra), backlog, replicas: { ...replicas } });
  });
const isLive = ({ state }) => state !== 'lost' && state !== 'stopping';

test('a plan never starts a replica beyond max plus one, nor stops a healthy one that is needed', () => {
  fc.assert(
    fc.property(anyPool, (facts) => {
      const { start, stop, want } = planPool(facts);
      const left = facts.replicas.filter(({ name }) => !stop.includes(name));
      const healthy = (replicas) => replicas.filter(({ state }) => state === 'healthy').length;
      if (start > 0) expect(left.filter(isLive).length + start).toBeLessThanOrEqual(facts.scale.max + 1);
      // Above max, an unhealthy replica that has calls outlasts a healthy one that has none.
      if (!facts.replicas.some((each) => each.state === 'unhealthy' && each.load?.inFlight))
        expect(healthy(left)).toBeGreaterThanOrEqual(Math.min(want, healthy(facts.replicas)));
    }),
    { seed: 1, numRuns: 1000 },
  );
});

test('from any state, plans lead to min replicas of the current version once the calls have ended', () => {
  fc.assert(
    fc.property(anyPool, (first) => {
      let facts = first;
      for (let step = 0; step < 12; step++) {
        const { start, stop } = planPool(facts);
        const kept = facts.replicas.filter(({ name, state }) => !stop.includes(name) && state !== 'stopping');
        const started = Array.from({ length: start }, (_, index) => replica(`${step}.${index}`));
        const replicas = [...kept, ...started].map((each) =>
          isLive(each) ? { ...each, state: 'healthy', ...idle } : each,
        );
        facts = { ...facts, backlog: 0, replicas };
      }
      expect(facts.replicas).toMatchObject(
        Array(facts.scale.min).fill({ state: 'healthy', version: 'current', leaving: false }),
      );
    }),
    { seed: 1, numRuns: 300 },
  );
});

test('replicas are spread up to min, and then go where calls lack a slot', () => {
  const azs = [
    { az: 'a', replicas: 1, calls: 9, warm: true },
    { az: 'b', replicas: 0, calls: 0, warm: false },
    { az: 'c', replicas: 0, calls: 0, warm: true },
  ];
  expect(rankAzs(azs, 2, 4)).toEqual(['c', 'b', 'a']);
  expect(rankAzs(azs, 1, 4)).toEqual(['a', 'c', 'b']);
});

test('the wait after failures doubles up to 30 s, and stays short while replicas do get healthy', () => {
  const waits = (between) => {
    let failures;
    return Array.from({ length: 8 }, () => {
      failures = afterFailure(failures && { ...failures, ...between }, 'why', 0, 0);
      return [0, 1, 2, 4, 8, 16, 30].find((seconds) => mayStartAfter(failures, seconds * 1000) > 0);
    });
  };
  expect(waits({})).toEqual([0, 1, 2, 4, 8, 16, 30, 30]);
  expect(waits({ recovered: true })).toEqual([0, 1, 2, 2, 2, 2, 2, 2]);
  expect(afterFailure({ count: 1, at: 10, reason: '' }, 'started with the first', 5, 20).count).toBe(1);
});

test('the peak is given once in each idle time that the pool had more than it needed', () => {
  const clocks = new PoolClocks();
  const peakAt = (now, backlog) => clocks.peak(pool({ backlog, replicas: { a: {}, b: {}, c: {} } }), now);
  expect([
    peakAt(0, 0),
    peakAt(1, 6),
    peakAt(2, 4),
    peakAt(IDLE_MS, 0),
    peakAt(IDLE_MS + 2, 0),
    peakAt(IDLE_MS + 3, 0),
  ]).toEqual([undefined, undefined, undefined, undefined, 2, undefined]);
});

test('a blocked pool rests longer each time, until its obstacle or its project changes', () => {
  const rests = new PoolRests();
  const restAfter = (obstacle) => {
    rests.note('pool', { project: 'acme', obstacle, hasGuests: false }, 0);
    return [0, 1, 2, 4, 8, 16, 30].find((seconds) => !rests.isResting('pool', seconds * 1000));
  };
  expect([...'aaaaaaaabb'].map(restAfter)).toEqual([0, 1, 2, 4, 8, 16, 30, 30, 0, 1]);
  const restsAfterChangeTo = (id) => {
    rests.follow({ changes: [{ table: 'projects', id }] });
    return rests.isResting('pool', 0);
  };
  expect(['other', 'acme'].map(restsAfterChangeTo)).toEqual([true, false]);
  for (const table of ['holds', 'power-budgets']) {
    expect(restAfter('b')).toBeGreaterThan(0);
    rests.follow({ changes: [{ table, id: 'any' }] });
    expect(rests.isResting('pool', 0)).toBe(false);
  }
});
