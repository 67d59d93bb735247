import { describe, expect, it } from 'vitest';
import { nameMembers, planAdmission, planBlank, planMember } from '../src/agent/membership-plan.js';

const member = (name, learner = false, id = `id-${name}`) => ({ id, name, url: `url-${name}`, learner });
const blank = (diskId) => ({ diskId, layout: 'same', blank: true });
const used = (more) => ({ diskId: 'x', layout: 'same', blank: false, clusterId: '1', ...more });
const answers = (b, c) => new Map(Object.entries({ b, c }));
const founders = { a: 'a1', b: 'b1', c: 'c1' };
const all = ['a', 'b', 'c'].map((name) => member(name));
const waits = (words) => ({ do: 'wait', why: expect.stringContaining(words) });

describe('a blank disk', () => {
  it.each([
    ['founds when both others are blank', blank('b1'), blank('c1'), { do: 'found', founders }],
    ['waits for the third', blank('b1'), undefined, waits('needs all three')],
    ['waits when nobody answers', undefined, undefined, waits('b does not answer, c does not answer')],
    ['founds late if a peer names it', used({ founders, members: all }), undefined, { do: 'found', founders }],
    [
      "joins in place of a founder's lost disk",
      used({ founders: { ...founders, a: 'a0' }, members: all }),
      undefined,
      { do: 'join', through: 'b' },
    ],
    [
      'joins through the one with a quorum',
      blank('b1'),
      used({ members: [member('c')] }),
      { do: 'join', through: 'c' },
    ],
    ['founds nothing beside a survivor', blank('b1'), used(), waits('A lost quorum')],
    [
      'founds nothing beside a founder that has not started',
      blank('b1'),
      used({ clusterId: undefined }),
      waits('no quorum'),
    ],
    [
      'does not choose between two clusters',
      used({ members: all }),
      used({ clusterId: '2' }),
      waits('different clusters'),
    ],
    [
      'does not found with another config',
      blank('b1'),
      { ...blank('c1'), layout: 'other' },
      waits('DC c has other dcs'),
    ],
  ])('%s', (_, b, c, step) => {
    expect(planBlank({ dc: 'a', diskId: 'a1', layout: 'same' }, answers(b, c))).toEqual(step);
  });

  it('founds by itself as the only DC', () => {
    expect(planBlank({ dc: 'a', diskId: 'a1', layout: '' }, new Map())).toEqual({ do: 'found', founders: { a: 'a1' } });
  });
});

describe("a member's disk", () => {
  const replaced = [member('a', false, 'newer'), member('b'), member('c')];
  const stranger = used({ clusterId: '2', members: replaced });
  it.each([
    ['runs when nobody answers', undefined, undefined, { do: 'run' }],
    ['runs when listed', used({ members: all }), undefined, { do: 'run' }],
    ['keeps its data when no quorum has spoken', used(), blank('c1'), { do: 'run' }],
    ['asks for its vote as a learner', used(), used({ members: [member('a', true)] }), { do: 'promote', through: 'c' }],
    ['rejoins when a quorum of its cluster does not list it', used({ members: replaced }), undefined, { do: 'rejoin' }],
    ["takes no other cluster's list as proof", stranger, undefined, { do: 'differ', from: ['b'], outvoted: false }],
    ['gives way to two of another cluster', stranger, stranger, { do: 'differ', from: ['b', 'c'], outvoted: true }],
  ])('%s', (_, b, c, step) => {
    expect(planMember({ clusterId: '1', memberId: 'id-a' }, answers(b, c))).toEqual(step);
  });
});

describe('admitting c', () => {
  const moved = { ...member('c'), url: 'elsewhere' };
  it.each([
    ['removes nobody when growing', [member('a')], true, { remove: [] }],
    ['removes its old member', all, true, { remove: [member('c')] }],
    ['removes its old member at another address', [member('a'), moved], true, { remove: [moved] }],
    ['removes the learner of its earlier try', [member('a'), member('c', true)], true, { remove: [member('c', true)] }],
    [
      'waits for another learner',
      [member('a'), member('b', true)],
      true,
      { refusal: expect.stringContaining('b is joining') },
    ],
    ['removes a learner that is gone', [member('a'), member('b', true)], false, { remove: [member('b', true)] }],
    ['keeps a voter that is gone', [member('a'), member('b')], false, { remove: [] }],
  ])('%s', (_, members, heard, plan) => {
    expect(planAdmission({ dc: 'c', url: 'url-c' }, members, () => (heard ? { ready: false } : undefined))).toEqual(
      plan,
    );
  });

  it('keeps a member whose agent is healthy', () => {
    const plan = planAdmission({ dc: 'c', url: 'url-c' }, [member('a'), member('c')], (dc) => ({ ready: dc === 'c' }));
    expect(plan).toEqual({ refusal: expect.stringContaining('c is a healthy member') });
  });

  it('knows a member that has not started by its address', () => {
    expect(nameMembers([{ ...member('b'), name: '' }], new Map([['b', 'url-b']]))).toEqual([member('b')]);
  });
});
