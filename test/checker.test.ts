import { describe, expect, it } from 'vitest';
import { check } from './faults/checker.js';

const call = (op, start, end, result, more) => ({ op, name: 'r', start, end, result, ...more });
const read = (start, end, value) => call('read', start, end, 'ok', { value });
const cas = (start, end, expected, value, result = 'ok') => call('cas', start, end, result, { expected, value });
const outage = [{ losesQuorum: true, start: 0, end: 99 }];
const guest = (name, pid) => ({ name, pid, host: `host-${pid}` });

describe("the fault suite's checker", () => {
  it.each([
    [
      'a read beside a write may see either value',
      { calls: [cas(0, 9, 'initial', 'x'), read(1, 2, 'initial'), read(3, 4, 'x')] },
      [],
    ],
    [
      'a write that failed may land later',
      { calls: [cas(0, 1, 'initial', 'x', 'unknown'), read(2, 3, 'initial'), read(4, 5, 'x')], faults: outage },
      [],
    ],
    ['a stale read', { calls: [cas(0, 1, 'initial', 'x'), read(2, 3, 'initial')] }, ['linearizable']],
    [
      'a read that goes back',
      { calls: [cas(0, 9, 'initial', 'x'), read(1, 2, 'x'), read(3, 4, 'initial')] },
      ['linearizable'],
    ],
    [
      'two winners',
      { calls: [cas(0, 2, 'initial', 'x'), cas(1, 3, 'initial', 'y'), read(4, 5, 'y')] },
      ['linearizable'],
    ],
    [
      'a refused write that was applied',
      { calls: [cas(0, 1, 'initial', 'x', 'refused'), read(2, 3, 'x')] },
      ['linearizable'],
    ],
    [
      'a refusal before its cause',
      { calls: [cas(0, 1, 'initial', 'y', 'refused'), cas(2, 3, 'initial', 'x'), read(4, 5, 'x')] },
      ['linearizable'],
    ],
    ['a lost write', { calls: [call('create', 0, 1, 'ok', { revision: '1' })], final: { a: {} } }, ['durable']],
    ['a gap in a watch', { final: { a: { r: '1' } } }, ['watch']],
    [
      'leases that overlap',
      {
        holds: [
          { token: '1', from: 0, until: 5 },
          { token: '2', from: 4, until: 9 },
        ],
      },
      ['lock'],
    ],
    [
      'a token that shrinks',
      {
        holds: [
          { token: '2', from: 0, until: 1 },
          { token: '1', from: 4, until: 9 },
        ],
      },
      ['lock'],
    ],
    ['a guest on two hosts', { qemus: [{ guests: [guest('move', 1), guest('move', 2)] }] }, ['twice']],
    [
      'a stay guest that restarted',
      { qemus: [{ guests: [guest('stay', 1)] }, { guests: [guest('stay', 2)] }] },
      ['stay'],
    ],
    ['a failed call while there was a quorum', { calls: [call('acquire', 0, 1, 'unknown')] }, ['available']],
  ])('judges %s', (_, history, broken) => {
    const problems = check({ calls: [], watched: [], holds: [], qemus: [], faults: [], final: {}, ...history });
    expect(problems.map((problem) => problem.split(':')[0])).toEqual(broken);
  });
});
