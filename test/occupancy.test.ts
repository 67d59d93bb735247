import fc from 'fast-check';
import { describe, expect, it } from 'vitest';
import { fleetOf } from '../src/control/occupancy.js';
import { claimOn, openScheduler } from '../src/control/scheduling.js';
import { tallyOf } from '../src/control/tallies.js';
import { Fleet } from '../src/placement/fleet.js';
import { copyOf } from '../src/placement/room.js';
import { Scheduler } from '../src/placement/scheduler.js';
import { Draft } from '../src/raft-view/draft.js';
import { Rows } from '../src/raft-view/state.js';
import { View } from '../src/raft-view/view.js';

const H200 = 'nvidia-h200';
const TABLES = ['hosts', 'projects', 'microvms', 'remnants', 'volumes'];
const PROJECTS = ['p0', 'p1'];

/** The same rows in a state that is no view, for which everything is counted from scratch. */
function rowsOf(state) {
  const rows = new Rows();
  for (const table of TABLES) for (const entry of state.all(table)) rows.set(table, entry.id, entry);
  return rows;
}

/** Writes with the scheduler's own decisions, on a view and a stack of drafts. `a` and `b` choose the details. */
class World {
  view = new View();
  drafts = [];
  placed = 0;

  get top() {
    if (this.drafts.length === 0) this.drafts.push(new Draft(this.view));
    return this.drafts.at(-1);
  }

  vm(a) {
    const entries = this.top.all('microvms').sort((x, y) => x.id.localeCompare(y.id));
    return entries[a % entries.length];
  }

  steps = {
    host: (a, b) => {
      const gpus = [0, 1, 2].map((n) => ({ type: H200, address: `card-${n}`, numaNode: n >> 1 }));
      const spec = { az: 'a', cordoned: b % 7 === 6, disabledGpus: b % 3 === 2 ? ['card-1'] : [] };
      const status = { phase: 'Ready', vcpu: 3 + (b % 4), ram: '1Gi', publishedPorts: { from: 1, to: 9 } };
      const name = `h${a % 4}`;
      this.top.put('hosts', name, {
        name,
        labels: {},
        spec,
        status: { ...status, gpus: a % 4 ? gpus : [] },
        internal: {},
      });
    },
    // Its claims stay, as when it is removed by force.
    removeHost: (a) => this.top.delete('hosts', `h${a % 8}`),
    project: (a, b) => {
      const name = PROJECTS[a % 2];
      if (b % 4) this.top.put('projects', name, { name, internal: { uid: name } });
      else this.top.delete('projects', name);
    },
    place: (a, b) => {
      const [project, name, gpu] = [PROJECTS[a % 2], `vm${a % 20}`, b % 3];
      if (this.top.get('microvms', `${project}/${name}`)) return;
      const size = { vcpu: 1 + (a % 2), ramBytes: 1 + b, scratchBytes: 5, gpu, gpuType: gpu ? H200 : undefined };
      const owner = b % 2 ? { launch: { weights: { id: `set${a % 3}`, bytes: 10 + (a % 3) } } } : undefined;
      const internal = { uid: (a % 20).toString(16), goal: 'run', size, owner };
      const vm = { project, name, spec: { ports: [80] }, status: {}, internal };
      const group = { members: [{ id: name, demand: { ...size, ports: 1 } }], peers: [] };
      const decision = openScheduler(this.top).place(group);
      expect(decision).toEqual(openScheduler(rowsOf(this.top)).place(group));
      const claim = decision.spots && claimOn(this.top, vm, decision.spots[0]);
      if (claim) this.placed++;
      this.top.put('microvms', `${project}/${name}`, { ...vm, internal: { ...internal, claim } });
    },
    stop: (a) => {
      const { id, row } = this.vm(a) ?? {};
      if (row) this.top.put('microvms', id, stopped(row));
    },
    leave: (a, b) => {
      const { id, row } = this.vm(a) ?? {};
      if (row?.internal.claim && b % 2) this.top.put('remnants', `r${b % 5}`, row.internal.claim);
      if (row) this.top.delete('microvms', id);
    },
    clear: (a) => this.top.delete('remnants', `r${a % 5}`),
    volume: (a, b) => {
      const project = PROJECTS[a % 2];
      const status = { phase: ['Pending', 'Placed', 'Placed', 'Lost'][b % 4], host: `h${b % 3}` };
      const volume = { project, spec: { size: `${1 + b}Mi` }, status, internal: { uid: 'v' } };
      if (b % 5) this.top.put('volumes', `${project}/v${a % 4}`, volume);
      else this.top.delete('volumes', `${project}/v${a % 4}`);
    },
    begin: () => this.drafts.push(new Draft(this.top)),
    accept: () => {
      const child = this.drafts.length > 1 && this.drafts.pop();
      if (child) this.top.absorb(child);
    },
    refuse: () => this.drafts.pop(),
    failCommit: () => this.drafts.splice(0),
    commit: (a) => {
      while (this.drafts.length > 1) this.steps.accept();
      // From the leader's own write come the draft's rows, and from the watch copies of them.
      const arrive = (row) => (a % 2 ? row : structuredClone(row));
      const updates = [...this.top.writes.values()].map(({ table, id, entry }) => ({
        table,
        id,
        row: arrive(entry?.row),
        bytes: 1,
      }));
      this.view.apply(this.view.revision + 1, updates);
      this.drafts = [];
    },
    reload: (a) => {
      const changed = a % 3 > 0;
      this.view.load(rowsOf(changed ? this.top : this.view), this.view.revision + (changed ? 1 + (a % 2) : 0));
      this.drafts = [];
    },
  };
}

function stopped(vm) {
  const { claim } = vm.internal;
  return { ...vm, internal: { ...vm.internal, goal: 'stop', claim: claim && { ...claim, instance: undefined } } };
}

function expectNoGpuTwice(state) {
  const claims = [
    ...state.all('microvms').map(({ row }) => row.internal.claim),
    ...state.all('remnants').map(({ row }) => row),
  ];
  const cards = claims.flatMap((claim) => claim?.instance?.launch.gpus.map((gpu) => `${claim.host} ${gpu}`) ?? []);
  expect(new Set(cards).size).toBe(cards.length);
}

describe('what is kept up with the view', () => {
  it('equals a count from scratch, through refused drafts, failed commits and reloads, and gives no GPU twice', () => {
    const names = [...Object.keys(new World().steps), 'place', 'place', 'place', 'host', 'commit', 'project'];
    const step = fc.tuple(fc.constantFrom(...names), fc.nat(999), fc.nat(999), fc.nat(999));
    let placed = 0;
    const property = fc.property(fc.noBias(fc.array(step, { maxLength: 150, size: 'max' })), (steps) => {
      const world = new World();
      let earlier;
      for (const [name, a, b, look] of steps) {
        world.steps[name](a, b);
        expectNoGpuTwice(world.top);
        // Not after every step, so that it also has several commits to catch up with.
        if (look % 3 > 0) continue;
        const states = [world.view, ...world.drafts];
        const state = states[look % states.length];
        const own = look % 5 === 0 ? state.all('microvms').map(({ row }) => stopped(row))[0] : undefined;
        const scratch = rowsOf(state);
        const sites = fleetOf(state, own).all.sites;
        const expected = fleetOf(scratch, own).all.sites;
        expect(sites).toEqual(expected);
        const demand = {
          vcpu: 1 + (a % 3),
          ramBytes: b,
          scratchBytes: 5,
          ports: 0,
          gpu: b % 3,
          gpuType: b % 3 ? H200 : undefined,
        };
        const twice = (scheduler) => [1, 2].map((id) => scheduler.place({ members: [{ id, demand }], peers: [] }));
        expect(twice(openScheduler(state, own))).toEqual(twice(new Scheduler(new Fleet(expected.map(copyOf)))));
        for (const project of PROJECTS) expect(tallyOf(state, project)).toEqual(tallyOf(scratch, project));
        expect(earlier?.sites).toEqual(earlier?.expected);
        earlier = { sites, expected };
      }
      placed += world.placed;
    });
    fc.assert(property, { seed: 9, numRuns: 80 });
    expect(placed).toBeGreaterThan(300);
  });

  it('keeps no rounding error from a refused draft whose sums were too large to be exact', () => {
    const world = new World();
    const put = (name, size) => world.top.put('volumes', `p0/${name}`, { project: 'p0', spec: { size }, status: {} });
    world.steps.project(0, 1);
    put('kept', '1048577B');
    world.steps.commit(1);
    expect(tallyOf(world.view, 'p0').get('storage')).toBe(1048577);
    for (let n = 0; n < 200; n++) put(`huge${n}`, '64Ti');
    tallyOf(world.top, 'p0');
    expect(tallyOf(world.view, 'p0').get('storage')).toBe(1048577);
  });
});
