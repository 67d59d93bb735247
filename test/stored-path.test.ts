// The stored path of one real appliance, with a host's real worker. The guests are servers here.

import { randomBytes, randomUUID } from 'node:crypto';
import { once } from 'node:events';
import { Readable } from 'node:stream';
import { buffer, text } from 'node:stream/consumers';
import { status as grpcStatus } from '@grpc/grpc-js';
import { describe, expect, test, vi } from 'vitest';
import { BlobStore } from '../src/jetstream/blob-store.js';
import { CallStore } from '../src/jetstream/call-store.js';
import { Turns } from '../src/jetstream/turns.js';
import { dialRpc } from '../src/rpc/transport.js';
import { workerService } from '../src/rpc/worker-contract.js';
import { pause } from '../src/runtime/waiting.js';
import { judge, turnOf } from '../src/serving/call-rules.js';
import { Sweeper } from '../src/serving/sweeper.js';
import { startAppliance } from './support/appliance.js';
import { quietLog, suiteScope } from './support/scope.js';
import { addHost } from './support/scripted-host.js';
import { addServingHost } from './support/serving-host.js';

const started = vi.hoisted(() => ({}));
vi.mock('../src/serving/stored-path.js', async (original) => {
  const { startStoredPath } = await original();
  const start = (options) => Object.assign(started, options, { service: startStoredPath(options) }).service;
  return { startStoredPath: start };
});

const MiB = 1024 * 1024;
const scope = suiteScope();
const appliance = await startAppliance(scope, {
  limits: { invocation: '3Mi', queuedRequests: 12, projectQueue: '8Mi', waitingCalls: 16 },
  etcd: { heartbeat: '100ms', election: '1s' },
});
const { client } = appliance;
const { path } = started.service;
const store = new CallStore(started.buffer);
const handlers = new Map();
const host = await addServingHost(scope, appliance, 'host-a', (guest) => handlers.get(guest.launch.env.NAME)(guest), {
  labels: { runs: 'yes' },
});
const never = scope.signal;
const LONG = 100_000;

/** A project with one function. Its replicas boot when `handler` settles. */
async function deploy(project, handler, spec = {}) {
  await client.projects.put(project, { spec: {} });
  const fn = { seen: [], guest: undefined };
  handlers.set(project, async (guest) => {
    const handle = await handler;
    fn.guest = guest;
    return (request, response) => {
      fn.seen.push(request.headers['x-id']);
      handle(request, response);
    };
  });
  const common = { image: 'busybox', flavor: 'tiny', port: 80, env: { NAME: project }, hostSelector: { runs: 'yes' } };
  const put = (more) => client.functions(project).put('fn', { spec: { ...common, ...spec, ...more } });
  const { id: pool, version } = (await put()).status;
  const { uid } = started.view.get('projects', project).row.internal;
  const call = ({ id = randomUUID(), ...more } = {}) => ({
    id,
    project,
    pool,
    method: 'POST',
    headers: ['x-id', id],
    ...more,
  });
  const depth = () => started.service.depths().find((each) => each.pool === pool)?.calls ?? 0;
  return Object.assign(fn, {
    pool,
    version,
    uid,
    put,
    call,
    depth,
    async submit({ body = 'hello', keep = false, ...more } = {}) {
      const made = call(more);
      const ticket = await path.submit(made, Buffer.from(body), { keep });
      return { id: made.id, cancel: ticket.cancel, answer: (waitMs = LONG) => ticket.answer(waitMs, never) };
    },
    collect: (id, waitMs = LONG) => path.collect(id, (name) => name === project, waitMs, never),
    held: async () => [depth(), (await store.bodies.usage(uid)).bytes, (await store.results.usage(uid)).bytes],
  });
}

function gate() {
  let open;
  const opened = new Promise((resolve) => {
    open = resolve;
  });
  return { open, opened };
}
const echo = (request, response) => request.pipe(response);
const notBooting = new Promise(() => {});
const said = async (found) => text((await found).answer.body);
const codeOf = (work) =>
  work.then(
    () => 'no error',
    ({ code }) => code,
  );

describe.concurrent('a stored call', () => {
  test("goes only to its own replicas' host, costs no attempt if that declines, and one if it freezes", async ({
    expect,
  }) => {
    const [owner, stranger] = [await addHost(scope, appliance, 'owner'), await addHost(scope, appliance, 'stranger')];
    await client.hosts.put('owner', { spec: { az: 'a' }, labels: { runs: 'scripted' } });
    const fn = await deploy('scripted', echo, { hostSelector: { runs: 'scripted' }, scale: { min: 1 } });
    await expect.poll(() => owner.assignments).toHaveLength(1);
    const offers = [{ instance: owner.assignments[0].instance.id, version: fn.version, free: 1 }];
    const connect = ({ credential }, declines, freezesAfter = 100) => {
      const endpoint = { address: appliance.address, port: appliance.config.ports.node };
      const rpc = dialRpc(endpoint, { ca: appliance.ca, ...credential }, { name: 'weft-a.weft.internal' });
      scope.defer(() => rpc.close());
      const open = (method) =>
        rpc
          .makeBidiStreamRequest(method.path, method.requestSerialize, method.responseDeserialize)
          .on('error', () => {});
      const tokens = [];
      const pull = open(workerService.pull).on('data', ({ invitation }) => {
        if (invitation) tokens.push(invitation.token);
        const declined = tokens.slice(0, declines);
        if (tokens.length <= freezesAfter) pull.write({ offers, invitationsSeen: tokens.length, declined });
      });
      return { tokens, run: () => open(workerService.run) };
    };
    const thief = connect(stranger, 0);
    const { id, answer } = await fn.submit({ keep: true });
    const answered = answer();
    const frozen = connect(owner, 5, 5);
    await expect.poll(() => frozen.tokens).toHaveLength(6);
    const begun = frozen.run();
    const stolen = thief.run();
    stolen.write({ token: frozen.tokens[5] });
    expect((await once(stolen, 'error'))[0].code).toBe(grpcStatus.NOT_FOUND);
    begun.write({ token: frozen.tokens[5] });
    await once(begun, 'data');
    const worker = connect(owner, 0);
    await expect.poll(() => worker.tokens).toHaveLength(1);
    expect((await store.read({ scope: fn.uid, id })).record.attempts).toBe(2);

    const run = worker.run();
    const outputs = [{ token: worker.tokens[0] }, { head: { status: 200, headers: [] } }, { data: Buffer.from('ok') }];
    for (const output of [...outputs, { end: true }]) run.write(output);
    expect(await text((await answered).body)).toBe('ok');
    expect(thief.tokens).toEqual([]);
  });

  test('wakes a function, with a body larger than a NATS message, and leaves nothing behind', async ({ expect }) => {
    const fn = await deploy('large', echo);
    const body = randomBytes(3 * MiB);
    const { id, answer } = await fn.submit({ body });
    expect(fn.depth()).toBe(1);
    expect((await buffer((await answer()).body)).equals(body)).toBe(true);
    await expect.poll(fn.held).toEqual([0, 0, 0]);
    await expect.poll(() => store.read({ scope: fn.uid, id })).toBeUndefined();
    expect(await fn.collect(id)).toBeUndefined();
    expect(await codeOf(fn.submit({ body: Buffer.alloc(3 * MiB + 1) }))).toBe('too_large');
  });

  test('streams its answer, at the pace of the caller and past the size limit', async ({ expect }) => {
    const rest = gate();
    let sent = 0;
    const fn = await deploy('stream', async (_, response) => {
      response.write('first');
      await rest.opened;
      for (; sent < 48; sent++) if (!response.write(Buffer.alloc(MiB))) await once(response, 'drain');
      response.end();
    });
    const { body, headers } = await (await fn.submit()).answer();
    expect(headers).not.toContain('transfer-encoding');
    await once(body, 'readable');
    expect(String(body.read())).toBe('first');
    rest.open();
    await pause(1000);
    expect(sent).toBeLessThan(32);
    expect((await buffer(body)).length).toBe(48 * MiB);
  });

  test('never exceeds the concurrency', async ({ expect }) => {
    let [running, most] = [0, 0];
    const count = async (request, response) => {
      most = Math.max(most, ++running);
      await pause(30);
      running--;
      request.pipe(response);
    };
    const fn = await deploy('narrow', count, { scale: { concurrency: 2 } });
    const bodies = Array.from({ length: 12 }, (_, index) => `call ${index}`);
    const answers = bodies.map(async (body) => text((await (await fn.submit({ body })).answer()).body));
    expect(await Promise.all(answers)).toEqual(bodies);
    expect([most <= 2, fn.seen.length]).toEqual([true, 12]);
  });

  test('has its result kept once the caller stops waiting, for its own project only', async ({ expect }) => {
    const boot = gate();
    const [fn, other] = [await deploy('kept', boot.opened), await deploy('nosy', echo)];
    const body = randomBytes(2 * MiB);
    const { id, answer } = await fn.submit({ body });
    expect(await answer(0)).toBeUndefined();
    expect(await fn.collect(id, 0)).toEqual({});
    expect(await other.collect(id)).toBeUndefined();
    const namesake = await other.submit({ id, body: 'mine', keep: true });
    expect(await text((await namesake.answer()).body)).toBe('mine');
    boot.open(echo);
    expect((await buffer((await fn.collect(id)).answer.body)).equals(body)).toBe(true);
    expect(await said(other.collect(id))).toBe('mine');
    for (let index = 0; index < 8; index++) await client.projects.put(`many-${index}`, { spec: {} });
    expect((await buffer((await path.collect(id, () => true, 0, never)).answer.body)).equals(body)).toBe(true);
    expect(await said(path.collect(id, (name) => name !== 'kept', LONG, never))).toBe('mine');
  });

  test('is joined by a repeat with its id, but not from another function', async ({ expect }) => {
    const fn = await deploy('repeat', echo);
    const id = randomUUID();
    const repeat = async () => text((await (await fn.submit({ id, keep: true })).answer()).body);
    expect(await Promise.all([repeat(), repeat(), repeat()])).toEqual(['hello', 'hello', 'hello']);
    expect(await repeat()).toBe('hello');
    expect(fn.seen).toEqual([id]);
    const second = await client
      .functions('repeat')
      .put('second', { spec: { image: 'busybox', flavor: 'tiny', port: 80 } });
    expect(await codeOf(fn.submit({ id, keep: true, pool: second.status.id }))).toBe('conflict');
    await expect.poll(fn.held).toEqual([0, 0, 1024]);
  });

  test('gets a stated error for a result over the limit, which a waiting caller still gets whole', async ({
    expect,
  }) => {
    const fn = await deploy('huge', (_, response) => response.end(Buffer.alloc(4 * MiB)));
    const { id, answer } = await fn.submit({ keep: true });
    expect((await buffer((await answer()).body)).length).toBe(4 * MiB);
    expect(await codeOf(fn.collect(id))).toBe('too_large');
    await expect.poll(fn.held).toEqual([0, 0, 0]);
  });

  test("is refused at its pool's and its project's limit, and ends when its function is deleted", async ({
    expect,
  }) => {
    const [few, small] = [await deploy('few', notBooting), await deploy('small', notBooting)];
    const ids = Array.from({ length: 20 }, () => randomUUID());
    const codes = await Promise.all(ids.map((id) => codeOf(few.submit({ id, keep: true }))));
    expect(codes.toSorted()).toEqual([...Array(12).fill('no error'), ...Array(8).fill('queue_full')]);
    const id = ids[codes.indexOf('no error')];
    const joined = await few.submit({ id, keep: true });

    const body = Buffer.alloc(3 * MiB);
    const first = await small.submit({ body });
    await small.submit({ body });
    expect(await codeOf(small.submit({ body }))).toBe('queue_full');
    first.cancel();
    await expect.poll(() => codeOf(small.submit({ body }))).toBe('no error');

    await client.functions('few').delete('fn');
    expect([await codeOf(joined.answer()), await codeOf(few.collect(id))]).toEqual(['cancelled', 'cancelled']);
    await expect.poll(few.held).toEqual([0, 0, 0]);
  });

  test('ends when the version that it names no longer serves', async ({ expect }) => {
    const fn = await deploy('pinned', notBooting);
    const { answer } = await fn.submit({ version: fn.version });
    handlers.set('pinned-next', () => echo);
    await fn.put({ env: { NAME: 'pinned-next' } });
    expect(await codeOf(answer())).toBe('version_gone');
  });

  test('ends when its function turns to gRPC', async ({ expect }) => {
    const fn = await deploy('turned', notBooting);
    const { answer } = await fn.submit();
    handlers.set('turned-next', () => echo);
    await fn.put({ env: { NAME: 'turned-next' }, protocol: 'grpc' });
    expect(await codeOf(answer())).toBe('cancelled');
  });

  test('runs behind an entry and a record that cannot be read, and keeps the fields of a later release', async ({
    expect,
  }) => {
    const boot = gate();
    const fn = await deploy('later', boot.opened);
    await store.streams.append('queue', `a.${fn.pool}.any`, 'not JSON');
    const broken = await fn.submit({ keep: true });
    await store.streams.append('calls', `${broken.id}.${fn.uid}`, '{}');
    const { id, answer } = await fn.submit({ keep: true });
    await answer(0);
    await store.update({ scope: fn.uid, id }, (record) => ({
      ...record,
      priority: 1,
      entry: { ...record.entry, cost: 2 },
    }));
    boot.open(echo);
    expect(await said(fn.collect(id))).toBe('hello');
    expect((await store.read({ scope: fn.uid, id })).record).toMatchObject({ priority: 1, entry: { cost: 2 } });
  });

  test('starts no second replica for the call after it, nor for itself once it is adopted', async ({ expect }) => {
    const slow = gate();
    const handle = async (request, response) => {
      if (String(await buffer(request)) === 'slow') await slow.opened;
      response.end('done');
    };
    const fn = await deploy('single', handle, { scale: { max: 3, concurrency: 1 } });
    const send = (raw, seconds) =>
      appliance.call('POST', `/v2/nvcf/pexec/functions/${fn.pool}`, { raw, headers: { 'nvcf-poll-seconds': seconds } });
    expect((await send('cold', '60')).status).toBe(200);
    expect((await send('slow', '1')).status).toBe(202);
    await pause(1500);
    expect((await client.functions('single').get('fn')).status.replicas).toBe(1);
    await send('beside it', '0');
    await expect.poll(async () => (await client.functions('single').get('fn')).status.replicas).toBe(2);
    slow.open();
  });

  test('runs again with the same id, and is given up without the call beside it', async ({ expect }) => {
    const running = new Set();
    const [poison, innocent] = [randomUUID(), randomUUID()];
    const fn = await deploy(
      'poison',
      ({ headers: { 'x-id': id }, socket }, response) => {
        running.add(socket);
        const killAll = () => [...running].map((each) => running.delete(each) && each.destroy());
        setTimeout(id === poison ? killAll : () => response.end('fine'), id === poison ? 200 : 600);
      },
      { scale: { concurrency: 2 } },
    );
    const answers = [poison, innocent].map(async (id) => (await fn.submit({ id })).answer());
    expect(await codeOf(answers[0])).toBe('given_up');
    expect(await text((await answers[1]).body)).toBe('fine');
    expect(fn.seen.filter((id) => id === poison)).toHaveLength(3);
    expect(await codeOf(fn.collect(poison))).toBe('given_up');
  });

  test('that breaks off half-way runs again only if somebody can collect it', async ({ expect }) => {
    const half = gate();
    const fn = await deploy(
      'halves',
      async (request, response) => {
        if (fn.seen.filter((id) => id === request.headers['x-id']).length > 1) return response.end('whole');
        response.write('half');
        await half.opened;
        response.destroy();
      },
      { scale: { concurrency: 2 } },
    );
    const start = async (keep) => {
      const { id, answer } = await fn.submit({ keep });
      return { id, ...(await answer()) };
    };
    const [plain, kept] = await Promise.all([start(false), start(true)]);
    half.open();
    for (const { body } of [plain, kept]) expect(await codeOf(text(body))).toBe('function_failed');
    expect(await said(fn.collect(kept.id))).toBe('whole');
    await expect.poll(fn.depth).toBe(0);
    expect(fn.seen.toSorted()).toEqual([plain.id, kept.id, kept.id].sort());
  });

  test('is not repeated after a healthy replica let it time out', async ({ expect }) => {
    const fn = await deploy('mute', () => {}, { timeout: '1s' });
    expect(await codeOf((await fn.submit()).answer())).toBe('function_timeout');
    expect(fn.seen).toHaveLength(1);
  });

  test('frees its slot when it is cancelled with its body unread, or its caller leaves', async ({ expect }) => {
    const fn = await deploy('cancel', (request, response) => request.url === '/stream' && response.write('more'));
    const inFlight = () => host.replicas.find(fn.guest.instance).load.inFlight;
    const unread = await fn.submit({ body: Buffer.alloc(3 * MiB) });
    await expect.poll(() => fn.seen).toHaveLength(1);
    unread.cancel();
    await expect.poll(inFlight).toBe(0);
    (await (await fn.submit({ path: '/stream' })).answer()).body.destroy();
    await expect.poll(inFlight).toBe(0);
    await expect.poll(fn.held).toEqual([0, 0, 0]);
    expect(fn.seen).toHaveLength(2);
  });

  test('that was adopted is left alone while its gateway has it, and runs if that fails', async ({ expect }) => {
    const fn = await deploy('adopted', echo, { scale: { min: 1 } });
    const [good, bad] = [gate(), gate()];
    const [kept, failed] = [fn.call(), fn.call()];
    await path.adopt(kept, Buffer.from('again'), good.opened);
    const failing = bad.opened.then(() => Promise.reject(new Error('the replica died')));
    await path.adopt(failed, Buffer.from('again'), failing);
    bad.open();
    expect(await said(fn.collect(failed.id))).toBe('again');
    expect(await fn.collect(kept.id, 1000)).toEqual({});
    good.open({ status: 201, headers: ['x-own', 'yes'], body: Readable.from([Buffer.from('warm')]) });
    const { answer } = await fn.collect(kept.id);
    expect([answer.status, answer.headers, await text(answer.body)]).toEqual([201, ['x-own', 'yes'], 'warm']);
    expect(fn.seen).toEqual([failed.id]);
  });
});

test("one project's long polls leave places for another's", async () => {
  const [greedy, modest] = [await deploy('greedy', notBooting), await deploy('modest', notBooting)];
  const [first, second] = [await greedy.submit({ keep: true }), await modest.submit({ keep: true })];
  const codes = [];
  const polls = Array.from({ length: 16 }, async () => codes.push(await codeOf(greedy.collect(first.id))));
  await expect.poll(() => codes).toEqual(Array(8).fill('queue_full'));
  expect(await modest.collect(second.id, 10)).toEqual({});
  first.cancel();
  await Promise.all(polls);
});

test('a call that no replica takes in time gets a stated error, which is kept for a while', async () => {
  const fn = await deploy('late', notBooting);
  Object.assign(started.buffer.settings, { queueMs: 200, keepMs: 2000 });
  const { id, answer } = await fn.submit();
  expect(await codeOf(answer())).toBe('no_replica');
  await expect.poll(() => fn.collect(id).catch(({ code }) => code)).toBeUndefined();
  expect(await fn.held()).toEqual([0, 0, 0]);
});

describe('the rules', () => {
  const entry = { seq: 7, storedAt: 0, startBy: 100_000, revision: 5, queue: { pool: 'p', dc: 'a' } };
  const record = { entry, attempts: 0 };
  const view = (revision, pool) => ({ revision, get: () => pool });
  const usual = { now: 10, attempts: 3, view: view(5, { row: { current: {} } }) };

  test.each([
    ['an entry whose record is on its way', undefined, {}, 'unborn'],
    ['an entry that never got a record', undefined, { now: 70_000 }, 'void'],
    ["an entry that lost to another's with the same id", { ...record, entry: { seq: 6 } }, { now: 70_000 }, 'void'],
    ['a call to a pool that this view does not know yet', record, { view: view(4) }, 'due'],
    ['a running call past its queue time', { ...record, holder: {} }, { now: 200_000 }, 'held'],
    ['a call that has just failed', { ...record, retry: { at: 11 } }, {}, 'resting'],
  ])('%s', (_, found, circumstances, verdict) => {
    expect(judge(entry, found, { ...usual, ...circumstances }).is).toBe(verdict);
  });

  test('a lost call is freed although one queue has no end and another cannot be read', async () => {
    const peeks = {
      endless: (seq) => ({ seq, is: 'doomed' }),
      failing: () => Promise.reject(new Error('no answer')),
      held: (seq) => seq === 0 && { seq, is: 'held', holder: { dc: 'a', token: 'lost' } },
    };
    const stop = new AbortController();
    const means = {
      config: { dc: 'a', dcs: [{ name: 'a' }] },
      peers: { isHealthy: () => true },
      view: { synced: true, slowness: 1 },
      store: { peek: async ({ pool }, seq) => peeks[pool](seq), read: async () => undefined },
      log: quietLog,
      signal: stop.signal,
    };
    const depths = { queues: () => Object.keys(peeks).map((pool) => ({ queue: { pool, dc: 'a' } })) };
    const freed = gate();
    const ledger = { judge: (entry) => entry, doom: () => pause(1), release: (_, token) => freed.open(token) };
    new Sweeper(means, depths, ledger, { isRunning: () => false, holds: () => false });
    expect(await freed.opened).toBe('lost');
    stop.abort();
  });

  test('projects take turns at transfers', async () => {
    const turns = new Turns(1);
    const order = [];
    await turns.take('a', LONG);
    expect(await turns.take('late', 1)).toBe(false);
    const all = [...'aaab'].map((name) => turns.take(name, LONG).then(() => order.push(name) && turns.give()));
    turns.give();
    await Promise.all(all);
    expect(order.join('')).toBe('abaa');
  });

  test("another DC's call is taken if nobody there can, or it has waited, and after a replica's own", () => {
    expect(turnOf(entry, 'b', true, 100)).toBeUndefined();
    expect(turnOf(entry, 'b', true, 3000)).toBeDefined();
    expect(turnOf(entry, 'b', false, 100)).toBeGreaterThan(turnOf({ ...entry, storedAt: 90 }, 'a', false, 100));
  });
});

test('a full store refuses blobs and new calls, and lets the calls that it has accepted end', async () => {
  const small = await startAppliance(scope, { nats: { storage: '16Mi' } });
  const boot = gate();
  await addServingHost(scope, small, 'host-small', ({ launch }) => (launch.env.BOOTS ? boot.opened : notBooting));
  const {
    service: { path },
    buffer: { nats },
  } = started;
  const submitter = async (name, env) => {
    const { status } = await small.client
      .functions('acme')
      .put(name, { spec: { image: 'busybox', flavor: 'tiny', port: 80, env } });
    const call = { project: 'acme', pool: status.id, method: 'POST', headers: [] };
    return (body) => path.submit({ ...call, id: randomUUID() }, body, { keep: true });
  };
  const [victim, hog] = [await submitter('victim', { BOOTS: 'yes' }), await submitter('hog', {})];
  const accepted = await victim(Buffer.from('hello'));
  const blobs = new BlobStore(nats);
  const putBlob = (id) => codeOf(blobs.put({ project: 'acme', id, bytes: 4 * MiB }, [Buffer.alloc(4 * MiB)]));
  expect([await putBlob('a'), await putBlob('b'), await putBlob('c')]).toEqual(['no error', 'no error', 'store_full']);
  for (const bytes of [MiB, 100_000, 10_000, 1]) {
    let code = 'no error';
    while (code === 'no error') code = await codeOf(hog(Buffer.alloc(bytes)));
    expect(code).toBe('unavailable');
  }
  boot.open(echo);
  expect(await text((await accepted.answer(LONG, never)).body)).toBe('hello');
});
