import fc from 'fast-check';
import { describe, expect, it } from 'vitest';
import { Fleet } from '../src/placement/fleet.js';
import { hostInfoOf } from '../src/placement/model.js';
import { planRecords } from '../src/placement/plan.js';
import { emptySite } from '../src/placement/room.js';
import { Scheduler } from '../src/placement/scheduler.js';
import { manifestSchema } from '../src/resources/manifest.js';
import { ruleKind } from '../src/resources/rule.js';

const H200 = 'nvidia-h200';
const cards = (numaNodes, type = H200) =>
  numaNodes.map((numaNode, n) => ({ type, address: `0000:1${n}:00.0`, numaNode }));
const host = (name, { az = 'a', rack, cordoned, disabledGpus, labels, ...status } = {}) => ({
  kind: 'Host',
  name,
  labels,
  spec: { az, rack, cordoned, disabledGpus },
  status: { vcpu: 64, ram: '64Gi', ...status },
});

const budget = (n, spec) => ({ kind: 'PowerBudget', name: `b${n}`, spec });

/** Each of `vms` is `{ vcpu, ram, gpu }` with any fields of a spec, and `on` for one that is placed already. */
function plan(hosts, vms, rule?) {
  const records = vms.flatMap(
    ({ vcpu = 1, ram = 1, gpu, gpuType = gpu ? H200 : undefined, watts, on, gpus, ...spec }, n) => [
      { kind: 'Flavor', name: `f${n}`, spec: { vcpu, ram: `${ram}Gi`, gpu, gpuType, watts } },
      {
        kind: 'MicroVM',
        project: 'p',
        name: `vm${n}`,
        spec: { image: 'busybox', flavor: `f${n}`, rule: rule && 'r', ...spec },
        status: on && { host: on, gpus },
      },
    ],
  );
  const all = [...hosts, ...records, ...(rule ? [{ kind: 'Rule', project: 'p', name: 'r', spec: rule }] : [])];
  const { placed, unplaced } = planRecords(all.map((record) => manifestSchema.parse(record)));
  const spots = vms.map((_, n) => placed.find(({ name }) => name === `vm${n}`));
  return {
    hosts: spots.map((spot) => spot?.host),
    gpus: spots.map((spot) => spot?.gpus),
    reasons: unplaced[0]?.reasons,
  };
}

describe('the scheduler', () => {
  const eight = { gpus: cards([0, 0, 0, 0, 1, 1, 1, 1]) };

  it('packs GPU work, so that whole hosts stay free for eight-card guests', () => {
    const { hosts } = plan(
      ['x', 'y', 'z'].map((name) => host(name, eight)),
      [{ gpu: 1, on: 'y' }, { gpu: 2 }, { gpu: 1 }, { gpu: 4 }, { gpu: 8 }, { gpu: 8 }],
    );
    expect(hosts).toEqual(['y', 'y', 'y', 'y', 'x', 'z']);
  });

  it('keeps other work off GPU hosts while another has room', () => {
    expect(plan([host('gpu', eight), host('plain', { vcpu: 2 })], [{}, {}, {}]).hosts).toEqual([
      'plain',
      'plain',
      'gpu',
    ]);
  });

  it('prefers cards on one NUMA node, within a host and between hosts', () => {
    expect(
      plan([host('x', eight)], [{ gpu: 1 }, { gpu: 4 }, { gpu: 2 }]).gpus.map((gpus) =>
        gpus.map((address) => address[6]).join(''),
      ),
    ).toEqual(['0', '4567', '12']);
    const hosts = [host('split', { gpus: cards([0, 0, 1]) }), host('local', { gpus: cards([0, 1, 1, 1]) })];
    const taken = { gpu: 1, gpus: ['0000:10:00.0'] };
    expect(plan(hosts, [{ ...taken, on: 'split' }, { ...taken, on: 'local' }, { gpu: 2 }]).hosts[2]).toBe('local');
  });

  it("does not hold a host's refusal of a chart's pod against a microVM of the same size", () => {
    const sites = Array.from({ length: 40 }, (_, n) => emptySite(hostInfoOf(host(`h${n}`))));
    const scheduler = new Scheduler(new Fleet(sites));
    const demand = { vcpu: 1, ramBytes: 1, scratchBytes: 1, ports: 0, gpu: 0 };
    const place = (pod) => scheduler.place({ members: [{ id: 'vm', demand, pod }], peers: [] });
    expect(place(true).reasons).toEqual(['0 of 40 hosts fit: 40 with a release that cannot run charts']);
    expect(place(undefined).spots).toHaveLength(1);
  });

  it('counts the hosts by cause', () => {
    const one = { gpus: cards([0]), labels: { tier: 'fast' } };
    const hosts = [
      host('busy-1', one),
      host('busy-2', one),
      host('mac', { ...one, hypervisor: 'apple-vz' }),
      host('resting', { ...one, cordoned: true }),
      host('far', { ...one, az: 'b' }),
      host('slow', { ...one, labels: {} }),
      host('broken', { ...one, disabledGpus: ['0000:10:00.0'] }),
      host('other', { ...one, gpus: cards([0], 'nvidia-rtx-6000-ada') }),
    ];
    const { reasons } = plan(hosts, [
      { gpu: 1, on: 'busy-1' },
      { gpu: 1, on: 'busy-2' },
      { gpu: 1, az: 'a', hostSelector: { tier: 'fast' } },
    ]);
    expect(reasons[0].split(/: |, (?=\d)/).sort()).toEqual([
      '0 of 8 hosts fit',
      '1 cordoned',
      '1 outside AZ a',
      '1 running apple-vz, which cannot pass a GPU through',
      '1 with no free nvidia-h200 (some are out of service)',
      '1 with no nvidia-h200',
      '1 without the label tier=fast',
      '2 with no free nvidia-h200',
    ]);
  });

  it('gives an HGX board as one card or as all', () => {
    const hgx = [host('hgx', { ...eight, nvSwitches: 4 })];
    expect([1, 2, 8].map((gpu) => plan(hgx, [{ gpu }]).hosts[0])).toEqual(['hgx', undefined, 'hgx']);
  });
});

describe('a rule', () => {
  it('takes r1 in two AZs for two racks', () => {
    const hosts = [host('x', { az: 'a', rack: 'r1', vcpu: 1 }), host('y', { az: 'b', rack: 'r1', vcpu: 1 })];
    expect(plan(hosts, [{}, {}], { rack: 'different' }).hosts).toEqual(['x', 'y']);
    expect(plan(hosts, [{}, {}], { rack: 'same' }).reasons[0]).toContain('all 2 microVMs of its group');
  });

  it('does not put work without GPUs on a GPU host while another domain has room', () => {
    const hosts = [host('tight', { vcpu: 1 }), host('gpu', { gpus: cards([0]) }), host('roomy', { az: 'b' })];
    expect(plan(hosts, [{}, {}], { az: 'same' }).hosts).toEqual(['roomy', 'roomy']);
  });

  it('that is only preferred is kept as far as it can be', () => {
    const hosts = [host('x', { az: 'a' }), host('y', { az: 'b' })];
    expect(plan(hosts, [{}, {}, {}, {}], { az: 'different', preferred: true }).hosts.sort()).toEqual([
      'x',
      'x',
      'y',
      'y',
    ]);
    const small = [host('x', { az: 'a', vcpu: 1 }), host('y', { az: 'b', vcpu: 1 }), host('z', { az: 'b', vcpu: 1 })];
    expect(plan(small, [{}, {}], { host: 'same', preferred: true }).hosts).toEqual(['y', 'z']);
  });

  it.each([
    { host: 'same', rack: 'different' },
    { host: 'same', az: 'different' },
    { rack: 'same', az: 'different' },
    {},
  ])('%j is refused', (spec) => {
    expect(ruleKind.spec.safeParse(spec).success).toBe(false);
  });

  it('places any number of identical members, and says when a large mixed search gives up', () => {
    const hosts = Array.from({ length: 100 }, (_, n) => host(`h${n}`, { vcpu: 2, az: n < 40 ? 'a' : 'b' }));
    expect(plan(hosts, Array(120).fill({}), { az: 'same' }).hosts).not.toContain(undefined);
    // Each host is odd and each member even, so that a vCPU is lost on every host; no bound sees that.
    const odd = Array.from({ length: 8 }, (_, n) => host(`h${n}`, { vcpu: 101 + 2 * n }));
    const even = [...Array.from({ length: 23 }, (_, n) => 14 + 2 * n), 30].map((vcpu) => ({ vcpu }));
    expect(plan(odd, even, { az: 'same' }).reasons[0]).toContain('hit its limit');
  });
});

describe('holds and power budgets', () => {
  const hosts = [host('x', { rack: 'r1' }), host('y', { rack: 'r2' }), host('z', { az: 'b', rack: 'r1' })];
  const hold = (spec) => ({ kind: 'Hold', name: 'work', spec: { reason: 'a secret', ...spec } });

  it.each([
    [{ host: 'x' }, 'y'],
    [{ az: 'a', rack: 'r1' }, 'y'],
    [{ az: 'b', rack: 'r1' }, 'x'],
    [{ az: 'a' }, 'z'],
    [{ az: 'a', until: '2999-01-01T00:00:00Z' }, 'z'],
    [{ az: 'a', until: '2000-01-01T00:00:00+01:00' }, 'x'],
  ])('a hold on %j leaves %s', (spec, expected) => {
    expect(plan([...hosts, hold(spec)], [{}]).hosts).toEqual([expected]);
  });

  it('count what runs, by an estimate where its flavor is silent, and name the cause', () => {
    const slices = [{ type: `${H200}-mig-2g.35gb`, address: '0000:20:00.4' }];
    const fleet = [host('x', { gpus: [...cards([0, 0]), ...slices] }), host('z', { az: 'b' })];
    const running = [
      { gpu: 1, vcpu: 10, on: 'x' },
      { gpu: 1, gpuType: slices[0].type, on: 'x' },
    ];
    const place = (watts) =>
      plan([...fleet, hold({ az: 'b' }), budget(0, { az: 'a', watts: 1000 })], [...running, { watts }]);
    expect(place(45).hosts[2]).toBe('x');
    expect(place(46).reasons).toEqual([
      expect.stringMatching(
        /^0 of 2 hosts fit: (?=.*1 under hold work)(?=.*1 with less than 46 W left in power budget b0)/,
      ),
    ]);
  });
});

describe('against a brute-force oracle', () => {
  const small = (max) => fc.integer({ min: 1, max });
  const hostsArbitrary = (maxLength) =>
    fc.array(
      fc.record({
        az: fc.constantFrom('a', 'b'),
        rack: fc.constantFrom('r1', 'r2'),
        vcpu: small(8),
        ram: small(8),
        gpu: fc.nat(3),
        cordoned: fc.nat(9).map((n) => n === 9),
      }),
      { minLength: 1, maxLength, size: 'max' },
    );
  const member = fc.record({
    vcpu: small(4),
    ram: small(4),
    gpu: fc.constantFrom(0, 0, 0, 1, 2),
    watts: fc.nat(4),
    az: fc.constantFrom(undefined, undefined, undefined, undefined, 'a'),
  });
  const budgetsArbitrary = fc.array(
    fc.record({ az: fc.constantFrom('a', 'b'), rack: fc.constantFrom(undefined, 'r1', 'r2'), watts: fc.nat(9) }),
    { maxLength: 3 },
  );
  const relation = fc.constantFrom(undefined, 'same', 'different');
  const rules = fc
    .record({ az: relation, rack: relation, host: relation })
    .filter((spec) => ruleKind.spec.safeParse(spec).success);

  /** Whether the first members may be on these hosts. It shares no code with the scheduler. */
  function allowed(hosts, members, rule, seats) {
    const domains = { az: (n) => hosts[n].az, rack: (n) => hosts[n].az + hosts[n].rack, host: (n) => n };
    const obeys = Object.entries(domains).every(
      ([level, of]) => !rule[level] || new Set(seats.map(of)).size === (rule[level] === 'same' ? 1 : seats.length),
    );
    const load = (n, dimension) => seats.reduce((sum, seat, at) => sum + (seat === n ? members[at][dimension] : 0), 0);
    const fits = (n, at) =>
      !hosts[n].cordoned &&
      (members[at].az ?? hosts[n].az) === hosts[n].az &&
      ['vcpu', 'ram', 'gpu'].every((each) => load(n, each) <= hosts[n][each]);
    const isUnder = ({ az, rack }, n) => az === hosts[n].az && (rack ?? hosts[n].rack) === hosts[n].rack;
    const isKept = (budget) =>
      seats.reduce((sum, n, at) => sum + (isUnder(budget, n) ? members[at].watts : 0), 0) <= budget.watts;
    return obeys && seats.every(fits) && (hosts.budgets ?? []).every(isKept);
  }
  const exists = (hosts, members, rule, seats = []) =>
    seats.length === members.length ||
    hosts.some((_, n) => allowed(hosts, members, rule, [...seats, n]) && exists(hosts, members, rule, [...seats, n]));

  it.each([
    ['mixed groups of up to eight', 6, fc.array(member, { minLength: 1, maxLength: 8, size: 'max' }), 0],
    ['identical members', 5, fc.tuple(member, small(10)).map(([one, count]) => Array(count).fill(one)), 0],
    ['groups among many hosts that are of no use', 6, fc.array(member, { minLength: 1, maxLength: 5 }), 70],
  ])('places %s exactly when that is possible', (_, mostHosts, groups, padding) => {
    const outcomes = { placed: 0, refused: 0 };
    const property = fc.property(
      hostsArbitrary(mostHosts),
      groups,
      rules,
      fc.boolean(),
      budgetsArbitrary,
      (bare, members, rule, preferred, budgets) => {
        const hosts = Object.assign([...bare], { budgets });
        const records = hosts.map(({ ram, gpu, ...rest }, n) =>
          host(`h${n}`, { ...rest, ram: `${ram}Gi`, gpus: cards(Array(gpu).fill(n % 2)) }),
        );
        const useless = Array.from({ length: padding }, (_, n) =>
          host(`idle${n}`, { az: 'ab'[n % 2], rack: 'r1', ram: '1Mi' }),
        );
        const result = plan([...useless, ...records, ...budgets.map((spec, n) => budget(n, spec))], members, {
          ...rule,
          preferred,
        });
        const binding = preferred && !exists(hosts, members, rule) ? {} : rule;
        const possible = exists(hosts, members, binding);
        outcomes[possible ? 'placed' : 'refused']++;
        if (!possible) return void expect(result.hosts).toEqual(members.map(() => undefined));
        expect(result.reasons).toBeUndefined();
        expect(
          allowed(
            hosts,
            members,
            binding,
            result.hosts.map((name) => Number(name.slice(1))),
          ),
        ).toBe(true);
        expect(new Set(result.gpus.flatMap((gpus, n) => gpus.map((address) => result.hosts[n] + address))).size).toBe(
          members.reduce((sum, { gpu }) => sum + gpu, 0),
        );
      },
    );
    fc.assert(property, { seed: 4, numRuns: padding ? 500 : 1500 });
    expect(Math.min(outcomes.placed, outcomes.refused)).toBeGreaterThan(100);
  });

  it('never refuses a lone microVM that some host of a large fleet still has room for', () => {
    const property = fc.property(
      hostsArbitrary(90),
      fc.array(member, { maxLength: 200, size: 'max' }),
      (hosts, members) => {
        const result = plan(
          hosts.map(({ ram, gpu, ...rest }, n) =>
            host(`h${n}`, { ...rest, ram: `${ram}Gi`, gpus: cards([0, 0, 1].slice(0, gpu)) }),
          ),
          members,
        );
        const left = hosts.map((each) => ({ ...each }));
        for (const [at, one] of members.entries()) {
          const seat = result.hosts[at] && Number(result.hosts[at].slice(1));
          expect(seat === undefined ? !exists(left, [one], {}) : allowed(left, [one], {}, [seat])).toBe(true);
          if (seat !== undefined) for (const each of ['vcpu', 'ram', 'gpu']) left[seat][each] -= one[each];
        }
      },
    );
    fc.assert(property, { seed: 5, numRuns: 60 });
  });
});
