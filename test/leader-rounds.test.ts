// The leader's rounds pass over what cannot have changed. They must still see all that has.
import { EventEmitter } from 'node:events';
import { describe, expect, it, onTestFinished, vi } from 'vitest';
import { HostSession } from '../src/control/host-session.js';
import { reassignedBy } from '../src/control/lifecycle.js';
import { Moves, marginFor } from '../src/control/moves.js';
import { markUnknown } from '../src/control/silence.js';
import { controlUsage } from '../src/control/usage.js';
import { Draft } from '../src/raft-view/draft.js';
import { View } from '../src/raft-view/view.js';

const LEASE_MS = 3000;

/** One Ready host, and a term that commits at once. */
function cluster() {
  const view = new View();
  const commit = (work) => {
    const draft = new Draft(view);
    const value = work(draft);
    const updates = [...draft.writes.values()].map(({ table, id, entry }) => ({
      table,
      id,
      row: entry?.row,
      bytes: entry?.bytes ?? 0,
    }));
    if (updates.length > 0) view.apply(view.revision + 1, updates);
    return { value };
  };
  const host = { name: 'h', spec: { az: 'a' }, status: { phase: 'Ready' }, internal: { keyHash: 'key' } };
  commit((draft) => draft.put('hosts', 'h', host));
  const putVm = (name, goal, leaseMs?) => {
    const instance = { id: name, stop: false, leaseMs, launch: { gpus: [], volumes: [] } };
    const claim = { uid: name, host: 'h', ports: [{ guest: 80, host: 20000 }], instance };
    const status = view.get('microvms', name)?.row.status ?? { phase: 'Starting' };
    commit((draft) => draft.put('microvms', name, { name, spec: {}, status, internal: { goal, claim } }));
  };
  const { signal } = new AbortController();
  const term = { signal, reconcile: async (work) => void commit(work), submit: async (work) => commit(work) };
  return { view, term, putVm, statusOf: (name) => view.get('microvms', name)?.row.status };
}

describe('a report that was recorded', () => {
  it("is recorded again when it, its microVM's row or its host's row has changed", async () => {
    const { view, term, putVm, statusOf } = cluster();
    putVm('vm', 'run');
    const call = Object.assign(new EventEmitter(), { write() {} });
    const nothing = () => {};
    const options = { view, term, log: console, onHeard: nothing, onLoads: nothing, grant: async () => [] };
    new HostSession(call, { host: 'h', keyHash: 'key', ...options });
    onTestFinished(() => void call.emit('cancelled'));
    /** Three times, so that the last finds nothing to do. */
    const report = async (address, state) => {
      for (let time = 0; time < 3; time++) {
        call.emit('data', {
          inventory: { address },
          held: { revision: 0, assignments: [] },
          report: { guests: [{ uid: 'vm', instance: 'vm', state: { ...state } }] },
        });
        for (let turn = 0; turn < 3; turn++) await new Promise(setImmediate);
      }
      return statusOf('vm');
    };
    expect(await report('127.0.0.1', { phase: 'running' })).toMatchObject({ phase: 'Running' });
    expect(await report('127.0.0.1', { phase: 'running', ready: true })).toMatchObject({ ready: true });
    expect((await report('127.0.0.2', { phase: 'running', ready: true })).endpoints).toEqual({ 80: '127.0.0.2:20000' });
    expect(await report('127.0.0.2', { phase: 'removed' })).toBeDefined();
    putVm('vm', 'delete');
    expect(await report('127.0.0.2', { phase: 'removed' })).toBeUndefined();
  });
});

describe('a lease', () => {
  it('is acted on in the first pass after it has lapsed, and in none before', async () => {
    let now = 0;
    const clock = vi.spyOn(performance, 'now').mockImplementation(() => now);
    onTestFinished(() => clock.mockRestore());
    const { view, term, putVm, statusOf } = cluster();
    const moves = new Moves(view, term, LEASE_MS);
    const goneAt = {};
    for (; now < 9000; now += 100) {
      // One that is being deleted just goes when its lease has lapsed.
      if (now === 0) putVm('first', 'delete', LEASE_MS);
      if (now === 300) putVm('second', 'delete', LEASE_MS);
      if (now === 700) expect(await moves.grant('h', 'key')).toEqual(['first', 'second']);
      if (now === 2000) putVm('never-granted', 'delete', LEASE_MS);
      await moves.pass(true);
      for (const name of now > 2000 ? ['first', 'second', 'never-granted'] : [])
        if (!statusOf(name)) goneAt[name] ??= now;
    }
    const after = (ms) => Math.ceil((ms + LEASE_MS + marginFor(LEASE_MS)) / 100) * 100;
    expect(goneAt).toEqual({ first: after(700), second: after(700), 'never-granted': after(2000) });
  });

  it('that has lapsed and stays is tried in every pass, with no look at the others, until it is renewed', async () => {
    let now = 0;
    const clock = vi.spyOn(performance, 'now').mockImplementation(() => now);
    onTestFinished(() => clock.mockRestore());
    const { view, term, putVm, statusOf } = cluster();
    const moves = new Moves(view, term, LEASE_MS);
    for (const name of ['deleted', 'renewed']) putVm(name, 'stop', LEASE_MS);
    for (now of [0, 5000]) await moves.pass(true);
    const find = vi.spyOn(view, 'find');
    now += 200;
    putVm('deleted', 'delete', LEASE_MS);
    await moves.pass(true);
    expect(statusOf('deleted')).toBeUndefined();
    await moves.grant('h', 'key');
    putVm('renewed', 'delete', LEASE_MS);
    await moves.pass(true);
    expect(statusOf('renewed')).toBeDefined();
    expect(find).not.toHaveBeenCalledWith('microvms', 'leased', 'yes');
  });
});

describe('the loss of many microVMs at once', () => {
  const names = Array.from({ length: 300 }, (_, number) => `vm-${number}`);

  it('is recorded over several passes, the host first, and past those that stay as they are', async () => {
    const { view, term, putVm, statusOf } = cluster();
    for (const name of names) putVm(`leaving-${name}`, 'delete');
    for (const name of names) putVm(name, 'run');
    const counts = [];
    for (let pass = 0; pass < 3; pass++) {
      await term.reconcile((draft) => markUnknown(draft, ['h']));
      expect(view.get('hosts', 'h').row.status.phase).toBe('Unknown');
      counts.push(names.filter((name) => statusOf(name).phase === 'Unknown').length);
    }
    expect(counts[0]).toBe(0);
    expect(counts[1]).toBeLessThan(300);
    expect(counts[2]).toBe(300);
  });

  it('lets the event loop turn between moves, and spares a lease that is renewed meanwhile', async () => {
    let now = 0;
    const clock = vi.spyOn(performance, 'now').mockImplementation(() => now);
    onTestFinished(() => clock.mockRestore());
    const { view, term, putVm } = cluster();
    for (const name of names) putVm(name, 'delete', LEASE_MS);
    const moves = new Moves(view, term, LEASE_MS);
    await moves.pass(true);
    now = 2 * LEASE_MS;
    const pass = moves.pass(true);
    await new Promise(setImmediate);
    expect(view.all('microvms').length).toBeGreaterThan(200);
    const granted = await moves.grant('h', 'key');
    await pass;
    expect(
      view
        .all('microvms')
        .map(({ id }) => id)
        .sort(),
    ).toEqual(granted.sort());
  });
});

describe('a change to a microVM', () => {
  it('concerns its hosts unless it is only to its status', () => {
    const on = (host, more = {}) => ({ row: { spec: {}, status: {}, internal: { claim: { host } }, ...more } });
    const hostsFor = (before, after) => [...new Set(reassignedBy({ table: 'microvms', id: 'vm', before, after }))];
    expect(hostsFor(on('a'), on('a', { status: { phase: 'Running' } }))).toEqual([]);
    expect(hostsFor(on('a'), on('a', { spec: { stopGrace: '1s' } }))).toEqual(['a']);
    expect(hostsFor(on('a'), on('b'))).toEqual(['a', 'b']);
    expect(hostsFor(undefined, on('b'))).toEqual(['b']);
    expect(hostsFor(on('a'), undefined)).toEqual(['a']);
  });

  it("updates the GPUs that its project holds, with no walk over the cluster's microVMs", async () => {
    const { view, term } = cluster();
    const ended = new AbortController();
    onTestFinished(() => ended.abort());
    await term.reconcile((draft) => draft.put('projects', 'p', { name: 'p', internal: { uid: 'u' } }));
    controlUsage({ ...term, signal: ended.signal }, { view, log: console });
    await new Promise(setImmediate);
    const all = vi.spyOn(view, 'all');
    const held = () => view.get('usage', 'u/holding')?.row.held ?? [];
    const claim = { host: 'h', instance: { launch: { gpus: ['card'], gpuType: 'h200', volumes: [] } } };
    const internal = { owner: { kind: 'Model', name: 'm' }, claim };
    await term.reconcile((draft) => draft.put('microvms', 'p/r', { project: 'p', spec: {}, status: {}, internal }));
    await expect.poll(held, { interval: 1 }).toEqual([{ pool: 'm', replicas: 1, gpus: [['h200', 1]] }]);
    await term.reconcile((draft) => draft.delete('microvms', 'p/r'));
    await expect.poll(held, { interval: 1 }).toEqual([]);
    expect(all).not.toHaveBeenCalledWith('microvms');
  });
});
