import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { Etcd3 } from 'etcd3';
import { Registry } from 'prom-client';
import { describe, expect, it } from 'vitest';
import { startEtcdMember } from '../src/agent/etcd-member.js';
import { GroupCommit, NotApplied } from '../src/raft-view/group-commit.js';
import { CLUSTER_KEY, EPOCH_KEY, keyOf } from '../src/raft-view/keys.js';
import { Office } from '../src/raft-view/office.js';
import { Replica } from '../src/raft-view/replica.js';
import { startUpkeep } from '../src/raft-view/upkeep.js';
import { prepareAppliance } from './support/appliance.js';
import { programs } from './support/programs.js';
import { quietLog, testScope } from './support/scope.js';

async function startStore() {
  const scope = testScope();
  const appliance = await prepareAppliance(scope);
  scope.add(await startEtcdMember((await programs()).etcd, appliance.config, appliance.address, quietLog));
  const etcd = appliance.connectEtcd();
  const follow = (connection = appliance.connectEtcd()) => new Replica(connection, quietLog, scope.signal);
  const replica = follow();
  await expect.poll(() => replica.view.fresh).toBe(true);
  const put = (key, value) =>
    etcd.txn({ success: [{ request_put: { key, value: Buffer.from(JSON.stringify(value)) } }] }, 5000);
  const batches = [];
  const takeEpoch = async () => {
    const { header } = await put(EPOCH_KEY, { dc: 'a' });
    await replica.catchUp();
    return new GroupCommit(replica, header.revision, (jobs) => batches.push(jobs));
  };
  const signalEtcd = (signal) => process.kill(Number(readFileSync(join(appliance.dir, 'etcd.pid'), 'utf8')), signal);
  return { scope, appliance, etcd, replica, view: replica.view, follow, put, takeEpoch, batches, signalEtcd };
}

const write = (id, row) => (draft) => draft.put('replies', id, row);
const increment = (draft) => {
  const count = (draft.get('replies', 'counter')?.row.count ?? 0) + 1;
  draft.put('replies', 'counter', { count });
  return count;
};

describe('group commit', () => {
  it('sends writes that wait together as few transactions, inside the limits of etcd', async () => {
    const { takeEpoch, batches, view } = await startStore();
    const term = await takeEpoch();
    await Promise.all(Array.from({ length: 1500 }, (_, n) => term.submit(write(`small-${n}`, { n }))));
    expect(batches).toEqual([512, 512, 476]);
    await Promise.all(
      Array.from({ length: 20 }, (_, n) => term.submit(write(`big-${n}`, { pad: 'x'.repeat(600_000) }))),
    );
    expect(view.all('replies')).toHaveLength(1520);
    await expect(term.submit(write('huge', { pad: 'x'.repeat(9e6) }))).rejects.toMatchObject({ code: 'too_large' });
    expect(term.signal.aborted).toBe(false);
  });

  it('admits writes in order, and gives each write to one record its own revision', async () => {
    const term = await (await startStore()).takeEpoch();
    const results = await Promise.all(Array.from({ length: 20 }, () => term.submit(increment)));
    expect(results.map(({ value }) => value)).toEqual(Array.from({ length: 20 }, (_, n) => n + 1));
    expect(new Set(results.map(({ revision }) => revision)).size).toBe(20);
  });

  it("lets others pass an owner whose writes take many batches, and keeps that owner's in order", async () => {
    const term = await (await startStore()).takeEpoch();
    const large = (n) => (draft) => {
      for (let row = 0; row < 256; row++) write(`large-${n}-${row}`, {})(draft);
    };
    const floods = [
      ...Array.from({ length: 10 }, () => term.submit(increment, undefined, 'same record')),
      ...Array.from({ length: 10 }, (_, n) => term.submit(large(n), undefined, 'large')),
    ];
    const others = await Promise.all([term.submit(write('quiet', {}), undefined, 'quiet'), term.submit(() => {})]);
    const results = await Promise.all(floods);
    expect(others.map(({ revision }) => revision)).toEqual([results[0].revision, results[0].revision]);
    expect(results.slice(0, 10).map(({ value }) => value)).toEqual([1, 2, 3, 4, 5, 6, 7, 8, 9, 10]);
  });

  it('drops what a refused write had drafted, and commits its neighbours', async () => {
    const { takeEpoch, view } = await startStore();
    const term = await takeEpoch();
    const refused = term.submit((draft) => {
      write('half', {})(draft);
      throw new Error('no');
    });
    await Promise.all([expect(refused).rejects.toThrow('no'), term.submit(write('whole', {}))]);
    expect(view.all('replies').map(({ id }) => id)).toEqual(['whole']);
  });

  it('lets a deposed leader commit nothing, and refuse nothing either', async () => {
    const { takeEpoch, replica, view } = await startStore();
    const [first, second] = [await takeEpoch(), await takeEpoch()];
    await takeEpoch();
    await expect(first.submit(write('late', {}))).rejects.toBeInstanceOf(NotApplied);
    const refuse = () => {
      throw new Error('a refusal from old state');
    };
    await expect(second.submit(refuse)).rejects.toBeInstanceOf(NotApplied);
    await replica.catchUp();
    expect(view.all('replies')).toEqual([]);
  });

  it('treats a commit that timed out as unknown, says the view is stale, and goes on under a new epoch', async () => {
    const { scope, replica, view, signalEtcd } = await startStore();
    const office = new Office({ dc: 'a', replica, log: quietLog, metrics: new Registry(), signal: scope.signal });
    await expect.poll(() => office.term).toBeDefined();
    const first = office.term;
    signalEtcd('SIGSTOP');
    await expect(first.submit(increment)).rejects.toThrow('may or may not have been applied');
    await expect.poll(() => view.fresh).toBe(false);
    signalEtcd('SIGCONT');
    await expect.poll(() => view.fresh && office.term !== undefined).toBe(true);
    expect(office.term).not.toBe(first);
    const landed = view.get('replies', 'counter')?.row.count ?? 0;
    expect((await office.term.submit(increment)).value).toBe(landed + 1);
  });
});

describe('upkeep', () => {
  it('clears the space alarm of a member that was removed', async () => {
    const { scope, appliance, etcd, view, put } = await startStore();
    const { ca, cert, key } = appliance.pki.tls;
    const raw = new Etcd3({
      hosts: `https://${appliance.address}:${appliance.config.ports.etcdClient}`,
      credentials: { rootCertificate: Buffer.from(ca), certChain: Buffer.from(cert), privateKey: Buffer.from(key) },
      grpcOptions: { 'grpc.ssl_target_name_override': 'weft-a.weft.internal', 'grpc.enable_http_proxy': 0 },
    });
    scope.defer(() => raw.close());
    await raw.maintenance.alarm({ action: 'Activate', alarm: 'Nospace', memberID: '18000000000000000001' });
    const add = () => put(keyOf('replies', 'new'), {}).then(({ succeeded }) => succeeded, String);
    expect(await add()).toContain('database space exceeded');
    const [metrics, { signal }] = [new Registry(), scope];
    startUpkeep({ etcd, view, quotaBytes: 2 ** 30, rank: 0, members: 1, log: quietLog, metrics, signal });
    await expect.poll(add).toBe(true);
  });
});

describe('the view', () => {
  it('loads more rows than a page, and misses no event across a crash of etcd', async () => {
    const { takeEpoch, follow, put, signalEtcd } = await startStore();
    const term = await takeEpoch();
    await Promise.all(Array.from({ length: 2500 }, (_, n) => term.submit(write(`row-${n}`, { n }))));
    for (let n = 0; n < 1001; n++) await term.submit(increment);
    const { view } = follow();
    await expect.poll(() => view.synced).toBe(true);
    expect(view.all('replies')).toHaveLength(2501);
    const seen = [];
    view.changed.listen((commit) => seen.push(commit.revision));
    const before = view.revision;
    signalEtcd('SIGKILL');
    await expect.poll(() => put(keyOf('replies', 'after'), {}).catch(() => undefined)).toBeDefined();
    await expect.poll(() => view.get('replies', 'after')).toBeDefined();
    expect(seen).toEqual(seen.map((_, n) => before + n + 1));
  });

  it('reopens a watch that has gone silent', async () => {
    const { appliance, follow, put } = await startStore();
    const connection = appliance.connectEtcd();
    const watch = connection.watch.bind(connection);
    let opened = 0;
    let silent = false;
    connection.watch = (revision, onEvents, signal) => {
      const isFirst = ++opened === 1;
      return watch(revision, (events) => (isFirst && silent) || onEvents(events), signal);
    };
    const { view } = follow(connection);
    await expect.poll(() => view.fresh).toBe(true);
    silent = true;
    await put(keyOf('replies', 'unheard'), {});
    await expect.poll(() => view.get('replies', 'unheard')).toBeDefined();
    expect(opened).toBeGreaterThan(1);
  });

  it('gives a new watch time to bring its backlog', async () => {
    const { appliance, follow, put } = await startStore();
    await put(keyOf('replies', 'old'), {});
    const connection = appliance.connectEtcd();
    const watch = connection.watch.bind(connection);
    const opened = [];
    connection.watch = async (...options) => {
      await new Promise((resolve) => opened.push({ resolve, signal: options[2] }));
      return watch(...options);
    };
    const replica = follow(connection);
    await expect.poll(() => opened).toHaveLength(1);
    await expect(replica.catchUp(500)).rejects.toThrow('behind the cluster');
    expect(opened[0].signal.aborted).toBe(false);
    opened[0].resolve();
    await expect.poll(() => replica.view.get('replies', 'old')).toBeDefined();
  });

  it('misses no delete at the very revision that etcd was compacted to', async () => {
    const { appliance, etcd, follow, takeEpoch, view: leaders } = await startStore();
    const term = await takeEpoch();
    await term.submit(write('doomed', {}));
    const connection = appliance.connectEtcd();
    const watch = connection.watch.bind(connection);
    const broken = new AbortController();
    let compacted;
    connection.watch = async (revision, onEvents, signal) => {
      await compacted;
      return watch(revision, onEvents, compacted ? signal : broken.signal);
    };
    const { view } = follow(connection);
    await expect.poll(() => view.get('replies', 'doomed')).toBeDefined();
    const deleted = term.submit((draft) => draft.delete('replies', 'doomed'));
    compacted = deleted.then(({ revision }) => etcd.compact(revision - leaders.foundedAt));
    broken.abort();
    await compacted;
    await expect.poll(() => view.revision).toBe(leaders.revision);
    expect(view.all('replies')).toEqual([]);
  });

  it('gives revisions a base from the clock', async () => {
    const before = Date.now() * 1000;
    expect((await startStore()).view.revision).toBeGreaterThan(before);
  });

  it('refuses data in a newer format, and a cluster key that it cannot read', async () => {
    const { put, follow } = await startStore();
    await put(CLUSTER_KEY, { format: 2 });
    await expect(follow().done).rejects.toThrow('format 2, from a newer release');
    await put(CLUSTER_KEY, 'nonsense');
    await expect(follow().done).rejects.toThrow('damaged record at /weft/cluster');
  });
});
