import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { existsSync, mkdirSync, readFileSync, statSync, writeFileSync } from 'node:fs';
import { createServer } from 'node:net';
import { join } from 'node:path';
import { Readable } from 'node:stream';
import { buffer, text } from 'node:stream/consumers';
import { pack } from 'tar-stream';
import { beforeAll, describe, expect, it, onTestFinished, vi } from 'vitest';
import { unpackTo } from '../src/cli/tar-files.js';
import { adoptionSteps } from '../src/control/adoption.js';
import { policiesOf } from '../src/control/commands.js';
import { applyReport, keep } from '../src/control/lifecycle.js';
import { putRecord } from '../src/control/records.js';
import { advanceTasks } from '../src/control/task-controller.js';
import { MOST_UNFINISHED } from '../src/control/tasks.js';
import { serveHost } from '../src/node-daemon/host-service.js';
import { readOutput, saveResults } from '../src/node-daemon/task-results.js';
import { parseProgress, TaskWatch } from '../src/node-daemon/task-watch.js';
import { Draft } from '../src/raft-view/draft.js';
import { Rows } from '../src/raft-view/state.js';
import { isFinished } from '../src/resources/task.js';
import { identify } from '../src/runtime/processes.js';
import { Guest } from '../src/vmm/guest.js';
import { readGuestRecord } from '../src/vmm/guest-record.js';
import { guestFiles } from '../src/vmm/qemu-args.js';
import { startAppliance } from './support/appliance.js';
import { eventually } from './support/eventually.js';
import { freshAddress, suiteScope, tempDir, testScope } from './support/scope.js';
import { addHost, connectHost } from './support/scripted-host.js';

const NEVER = new AbortController().signal;
const HOUR_MS = 3_600_000;
const TINY = { image: 'busybox', flavor: 'tiny' };

/** `expect.poll` loses track of tests that run side by side. */
const until = (check) => vi.waitFor(check, { timeout: 60_000, interval: 50 });

function tarOf(entries) {
  const tar = pack();
  for (const [header, content] of entries) tar.entry(typeof header === 'string' ? { name: header } : header, content);
  tar.finalize();
  return Readable.from(tar);
}

describe('tasks, on scripted hosts', () => {
  const scope = suiteScope();
  let appliance;
  let client;

  beforeAll(async () => {
    appliance = await startAppliance(scope, { hostTimeout: '4s', limits: { projectBlobs: '1Mi' } });
    client = appliance.client;
  });

  /** A project with a host of its own, both called `name`. The host's guests run until the test ends them. */
  async function site(name, { quota, ...more } = {}) {
    const dir = tempDir(scope);
    const inventory = { address: freshAddress(), vcpu: 1, ...more };
    await client.projects.put(name, { spec: { quota } });
    const first = await addHost(scope, appliance, name, inventory);
    await client.hosts.put(name, { spec: { az: name } });
    const ends = new Map();
    const launches = new Map();
    const script = (host) =>
      Object.assign(host, {
        obey() {
          for (const { instance } of host.assignments) if (instance) launches.set(instance.id, instance.launch);
          const stateOf = ({ uid, instance, remove }) =>
            remove
              ? { phase: 'removed' }
              : (ends.get(uid) ?? { phase: instance?.stop ? 'stopped' : 'running', progress: 7 });
          host.report(
            host.assignments.map((each) => ({ uid: each.uid, instance: each.instance?.id, state: stateOf(each) })),
          );
        },
      });
    let host = script(first);
    const guests = {
      folderOf: (uid) => join(dir, uid),
      isActive: (uid) => !ends.has(uid) && host.assignments.some((each) => each.uid === uid && each.instance),
    };
    scope.add(
      await serveHost({ address: inventory.address, port: 7446 }, { ca: appliance.ca, ...first.credential }, guests),
    );

    const tasks = client.tasks(name);
    const statusOf = async (task) => (await tasks.get(task)).status;
    const reaches = (task, status) => until(async () => expect(await statusOf(task)).toMatchObject(status));
    /** Waits for the task's guest, and gives it a console and results. */
    const work = async (task, { log = '', files = [['./out', 'result']] } = {}) => {
      const find = () =>
        host.assignments.find(({ uid, instance }) => instance?.launch.env.NVCT_TASK_NAME === task && !ends.has(uid));
      await until(() => expect(find()).toBeDefined());
      const { uid } = find();
      mkdirSync(join(dir, uid), { recursive: true });
      writeFileSync(join(dir, uid, guestFiles.console), log);
      await saveResults(join(dir, uid), tarOf(files), 2 ** 30, NEVER);
      return uid;
    };
    const end = async (task, state = { phase: 'exited', exitCode: 0 }, output?) => {
      ends.set(await work(task, output), state);
      host.obey();
    };
    return {
      ...{ tasks, statusOf, reaches, work, end },
      put: (task, spec?, labels?) => tasks.put(task, { spec: { ...TINY, azs: [name], ...spec }, labels }),
      launched: () => [...launches.values()].map(({ env }) => env.NVCT_TASK_NAME + env.WEFT_TASK_ATTEMPT),
      launches,
      assignments: () => host.assignments,
      /** The host has this to say, and says it with its next report. */
      endUnheard: async (task, state = { phase: 'exited', exitCode: 0 }) => ends.set(await work(task), state),
      microvms: async () => (await client.microvms(name).list()).items,
      disconnect: () => host.stop(),
      reconnect() {
        const held = { revision: host.revision, assignments: host.assignments };
        host.stop();
        host = script(connectHost(scope, appliance, first.credential, inventory, { held }));
      },
    };
  }

  it.concurrent('refuses what could never run, and any change but to labels', async () => {
    const { put, tasks, reaches } = await site('admit');
    await client.flavors.put('huge', { spec: { vcpu: 200, ram: '1Gi' } });
    await client.volumes('admit').put('empty', { spec: { size: '1Gi' } });
    for (const [spec, message] of [
      [{ flavor: 'huge' }, 'cannot place "job"'],
      [{ azs: ['nowhere'] }, 'cannot place "job"'],
      [{ flavor: 'none' }, 'there is no flavor'],
      [{ image: 'none' }, 'there is no image'],
      [{ secrets: [{ name: 'none', key: 'k', env: 'K' }] }, 'there is no secret'],
      [{ volumes: [{ name: 'none', path: '/in' }] }, 'there is no volume'],
      [{ volumes: [{ name: 'empty', path: '/in', readOnly: true }] }, 'is empty'],
      [{ maxResultsSize: '2Gi' }, 'the limit is 1Gi'],
    ])
      await expect(put('job', spec)).rejects.toMatchObject({ status: 422, message: expect.stringContaining(message) });
    const { status } = await put('job', { azs: ['nowhere', 'admit'] });
    await reaches('job', { phase: 'Running', progress: 7, host: 'admit' });
    expect(await put('job', { azs: ['nowhere', 'admit'] }, { team: 'ml' })).toMatchObject({
      generation: 1,
      labels: { team: 'ml' },
      status: { id: status.id },
    });
    await expect(put('job', { retries: 1 })).rejects.toMatchObject({ code: 'conflict' });
    await expect(tasks.results('job')).rejects.toThrow('it is Running');
  });

  it.concurrent('runs them in order, and keeps results and log when the microVM is gone', async () => {
    const { put, tasks, end, reaches, launched, launches, microvms } = await site('order');
    for (const name of ['c', 'a', 'b']) await put(name);
    const followed = text(tasks.logs('b', { follow: true }));
    await reaches('a', { phase: 'Queued', reason: expect.stringContaining('hosts fit') });
    expect(await microvms()).toHaveLength(2);
    for (const name of ['c', 'a', 'b']) await end(name, undefined, { log: `one\ntwo of ${name}\n` });
    expect(await followed).toBe('one\ntwo of b\n');
    await eventually(microvms, []);
    expect(launched()).toEqual(['c1', 'a1', 'b1']);
    const { status } = await tasks.cancel('c');
    expect(status).toMatchObject({ phase: 'Completed', exitCode: 0, progress: 100, results: { phase: 'Stored' } });
    expect([...launches.values()][0]).toMatchObject({
      task: { resultsBytes: 2 ** 30 },
      env: { NVCT_TASK_ID: status.id },
    });
    expect(await text(tasks.logs('c', { tail: 1, follow: true }))).toBe('two of c\n');
    const { headers, text: tar } = await appliance.call('GET', '/projects/order/tasks/c/results');
    expect(headers).toMatchObject({
      'content-disposition': 'attachment; filename="c-results.tar"',
      'weft-results': 'whole',
    });
    expect([tar.length, tar.slice(512, 518)]).toEqual([status.results.bytes, 'result']);
    const token = await appliance.issuer.sign({ sub: 'stranger' });
    for (const path of ['results', 'logs'])
      expect([403, 404]).toContain((await appliance.call('GET', `/projects/order/tasks/c/${path}`, { token })).status);
  });

  it.concurrent('waits for quota, where a small task does not pass a large one, and for GPUs', async () => {
    const gpus = [{ address: '0000:01:00.0', type: 'nvidia-h200', pciId: '10de:2335', numaNode: 0 }];
    const { put, end, reaches, launched, launches } = await site('quota', { vcpu: 8, gpus, quota: { vcpu: 3 } });
    await client.flavors.put('triple', { spec: { vcpu: 3, ram: '128Mi' } });
    await client.flavors.put('card', { spec: { vcpu: 1, ram: '128Mi', gpu: 1, gpuType: 'nvidia-h200' } });
    for (const [name, flavor] of Object.entries({ a: 'tiny', b: 'triple', c: 'card', d: 'card' }))
      await put(name, { flavor });
    await reaches('b', { reason: expect.stringContaining('the quota of project quota for vcpu is 3') });
    await reaches('c', { reason: 'it waits for quota, behind earlier tasks' });
    for (const name of ['a', 'b']) await end(name);
    await reaches('d', { phase: 'Queued', reason: expect.stringContaining('nvidia-h200') });
    for (const name of ['c', 'd']) await end(name);
    expect(launched()).toEqual(['a1', 'b1', 'c1', 'd1']);
    expect([...launches.values()].at(-1).gpus).toEqual(['0000:01:00.0']);
  });

  it.concurrent('hands a volume on in order, and keeps it from being deleted', async () => {
    const { put, end, reaches, launched } = await site('volume', { vcpu: 8 });
    await client.volumes('volume').put('data', { spec: { size: '1Gi' } });
    for (const [name, readOnly] of Object.entries({ w: false, r: true, x: false, s: true }))
      await put(name, { volumes: [{ name: 'data', path: '/data', readOnly }] });
    await reaches('s', { reason: 'it waits for volume data' });
    await expect(client.volumes('volume').delete('data')).rejects.toThrow('task volume/s');
    for (const name of ['w', 'r', 'x', 's']) await end(name);
    expect(launched()).toEqual(['w1', 'r1', 'x1', 's1']);
  });

  it.concurrent('counts a failure and a host that shut down as attempts, until the retries are used up', async () => {
    const { put, end, reaches, launched } = await site('retry');
    await put('job', { retries: 1 });
    await end('job', { phase: 'stopped' });
    await end('job', { phase: 'exited', exitCode: 3, console: ['boom'] });
    await reaches('job', {
      phase: 'Errored',
      attempt: 2,
      exitCode: 3,
      console: ['boom'],
      results: { phase: 'Stored' },
    });
    expect(launched()).toEqual(['job1', 'job2']);
  });

  it.concurrent('blocks a drain, and fails the attempt whose microVM is stopped', async () => {
    const { put, reaches, statusOf } = await site('drain');
    await put('job');
    await reaches('job', { phase: 'Running' });
    expect((await client.hosts.drainStatus('drain')).blocking[0].reason).toContain('weft task cancel job');
    await client.microvms('drain').stop((await statusOf('job')).microvm);
    await reaches('job', { phase: 'Errored', reason: 'its microVM was stopped' });
  });

  it.concurrent('completes if it had exited when a stop came', async () => {
    const { put, reaches, statusOf, endUnheard, disconnect, reconnect } = await site('race');
    await put('job', { retries: 1 });
    await reaches('job', { phase: 'Running' });
    disconnect();
    await endUnheard('job');
    await client.microvms('race').stop((await statusOf('job')).microvm);
    reconnect();
    await reaches('job', { phase: 'Completed', attempt: 1 });
  });

  it.concurrent('tells its host of a forced stop', async () => {
    const { put, end, reaches, statusOf, assignments } = await site('forced');
    await put('job');
    await end('job', { phase: 'running' });
    await reaches('job', { phase: 'Running' });
    await client.microvms('forced').stop((await statusOf('job')).microvm, { force: true });
    await until(() => expect(assignments()).toMatchObject([{ forced: true }]));
  });

  it.concurrent('is queued again, for the same attempt, if its command never ran', async () => {
    const { put, end, reaches, launched } = await site('reboot');
    await put('job');
    await reaches('job', { phase: 'Running' });
    await client.hosts.cordon('reboot');
    await end('job', { phase: 'stopped', neverRan: true });
    await reaches('job', { phase: 'Queued', attempt: 0 });
    await client.hosts.uncordon('reboot');
    await end('job');
    await reaches('job', { phase: 'Completed', attempt: 1 });
    expect(launched()).toEqual(['job1', 'job1']);
  });

  it.concurrent('lets a list with its microVM be applied, also once that is gone', async () => {
    const { put, end, reaches, microvms } = await site('listed');
    await put('job');
    await reaches('job', { phase: 'Running' });
    const records = await microvms();
    const left = { results: [{ action: 'unchanged', reason: 'it belongs to Task/job' }] };
    expect(await client.apply(records)).toMatchObject(left);
    await end('job');
    await eventually(microvms, []);
    expect(await client.apply(records)).toMatchObject(left);
    expect(await microvms()).toEqual([]);
  });

  it.concurrent('never runs it twice for a silent host, and fails the attempt once that is removed', async () => {
    const { put, reaches, disconnect, microvms } = await site('silent');
    const spare = await site('spare');
    await put('job', { azs: ['silent', 'spare'] });
    await reaches('job', { phase: 'Running', host: 'silent' });
    disconnect();
    await reaches('job', { phase: 'Running', attempt: 1, reason: 'host silent does not answer' });
    await client.hosts.delete('silent', { force: true });
    await reaches('job', {
      phase: 'Errored',
      reason: expect.stringContaining('was removed'),
      results: { phase: 'Lost' },
    });
    await eventually(microvms, []);
    expect(spare.launched()).toEqual([]);
  });

  it.concurrent('takes whichever of its AZs has room first', async () => {
    const [east, west] = await Promise.all([site('east'), site('west')]);
    for (const each of [east, west]) await each.put('holder');
    for (const each of [east, west]) await each.reaches('holder', { phase: 'Running' });
    await east.put('job', { azs: ['east', 'west'] });
    await east.reaches('job', { reason: expect.stringContaining('hosts fit') });
    await west.end('holder');
    await east.reaches('job', { phase: 'Running', host: 'west' });
  });

  it.concurrent('cancels and deletes, queued or running, and leaves no microVM', async () => {
    const { put, tasks, work, reaches, microvms, launched } = await site('cancel');
    for (const name of ['running', 'waiting', 'deleted']) await put(name);
    await work('running');
    expect((await tasks.cancel('waiting')).status).toMatchObject({ phase: 'Cancelled', attempt: 0 });
    await expect(tasks.results('waiting')).rejects.toThrow('it never ran');
    const { finishedAt } = (await tasks.cancel('running')).status;
    await reaches('running', { phase: 'Cancelled', results: { phase: 'Stored' } });
    expect((await tasks.cancel('running')).status.finishedAt).toBe(finishedAt);
    await reaches('deleted', { phase: 'Running' });
    await tasks.delete('deleted');
    await eventually(microvms, []);
    expect(launched()).toEqual(['running1', 'deleted1']);
  });

  it.concurrent("leaves results on the host while the project's store is full, and serves them from there", async () => {
    const { put, tasks, end, reaches, disconnect } = await site('full');
    await put('job');
    await end('job', undefined, { log: 'said\n', files: [['./big', Buffer.alloc(2 ** 20)]] });
    await reaches('job', {
      phase: 'Completed',
      results: { phase: 'Pending', reason: expect.stringContaining('may store 1Mi') },
    });
    expect(await buffer((await tasks.results('job')).tar)).toHaveLength(2 ** 20 + 1536);
    expect((await client.hosts.drainStatus('full')).blocking).toMatchObject([{ results: true }]);
    disconnect();
    await client.hosts.delete('full', { force: true });
    await reaches('job', { results: { phase: 'Lost' } });
    expect(await text(tasks.logs('job'))).toBe('said\n');
    await tasks.delete('job');
  });

  it('completes with NATS down, and keeps deadlines and outcomes under a new leader', async () => {
    const { put, end, reaches, reconnect, launched, statusOf } = await site('outage');
    await put('done');
    await put('endless', { maxRunTime: '2s', retries: 3 });
    await put('late', { maxQueueTime: '1s' });
    const nats = Number(readFileSync(join(appliance.dir, 'nats.pid'), 'utf8'));
    process.kill(nats, 'SIGSTOP');
    try {
      await reaches('late', { phase: 'QueueTimeExceeded', attempt: 0 });
      await end('done');
      await reaches('endless', { startedAt: expect.any(String) });
      expect(await statusOf('done')).toMatchObject({ phase: 'Completed', results: { phase: 'Pending' } });
    } finally {
      process.kill(nats, 'SIGKILL');
    }
    await appliance.stop();
    await appliance.start();
    reconnect();
    await reaches('endless', { phase: 'RunTimeExceeded', attempt: 1 });
    await reaches('done', { phase: 'Completed', results: { phase: 'Stored' } });
    expect(launched()).toEqual(['done1', 'endless1']);
  });

  describe('on a copy of the state', () => {
    async function copy(count, spec = {}) {
      const rows = new Rows();
      const set = (table, id, row) =>
        rows.set(table, id, row && { id, row, revision: 1, bytes: Buffer.byteLength(JSON.stringify(row)) });
      const host = await client.hosts.get('admit');
      set('hosts', 'admit', { ...host, status: { ...host.status, phase: 'Ready' }, internal: {} });
      set('flavors', 'tiny', { ...(await client.flavors.get('tiny')), internal: {} });
      set('projects', 'acme', { ...(await client.projects.get('acme')), internal: {} });
      const commit = (work) => {
        const draft = new Draft(rows);
        work(draft);
        for (const { table, id, entry } of draft.writes.values()) set(table, id, entry?.row);
        return draft.writes.size;
      };
      const policy = policiesOf(appliance.config, appliance.pki.keyring)({ user: 'root', admin: true });
      const put = (name) =>
        commit((draft) =>
          putRecord(
            draft,
            'tasks',
            { project: 'acme', name, labels: {}, spec: { ...TINY, retries: 5, ...spec } },
            policy,
          ),
        );
      put('t0');
      const { row } = rows.get('tasks', 'acme/t0');
      for (let index = 1; index < count; index++) {
        const internal = { ...row.internal, uid: String(index).padStart(20, '0'), order: row.internal.order + index };
        set('tasks', `acme/t${index}`, { ...row, name: `t${index}`, internal });
      }
      const pass = (laterMs = 0) => commit((draft) => advanceTasks(draft, 30_000, Date.now() + laterMs));
      const vm = () => rows.all('microvms')[0];
      const report = (state) =>
        commit((draft) => {
          const { uid, instance } = vm().row.internal.claim;
          keep(draft, vm().id, applyReport(draft, vm().row, { uid, instance: instance.id, state }));
        });
      return { rows, set, commit, put, pass, report, vm, status: () => rows.get('tasks', 'acme/t0').row.status };
    }

    it('bounds the queue, and writes nothing for those behind the first', async () => {
      const { rows, put, pass } = await copy(MOST_UNFINISHED);
      expect(() => put('more')).toThrow('has 10000 unfinished tasks');
      expect([pass(), pass(), rows.all('microvms').length]).toEqual([4, 0, 2]);
    });

    it.each([
      [{ phase: 'exited', exitCode: 0 }, 'Completed'],
      [{ phase: 'exited', exitCode: 3 }, 'Queued'],
      [{ phase: 'stopped', exitCode: 0 }, 'RunTimeExceeded'],
    ])('waits for its host at the run limit, and after %j is %s', async (end, phase) => {
      const { pass, report, vm, status } = await copy(1, { maxRunTime: '1h' });
      pass();
      report({ phase: 'running' });
      pass();
      pass(2 * HOUR_MS);
      expect(vm().row.internal.claim.instance.stop).toBe(true);
      expect(status()).toMatchObject({ phase: 'Running', reason: 'its run time is over, and it is being stopped' });
      report(end);
      pass(2 * HOUR_MS);
      expect(status().phase).toBe(phase);
    });

    it('gives up one that has a host, and does not start within its queue time', async () => {
      const { pass, report, vm, status } = await copy(1, { maxQueueTime: '1h' });
      pass();
      report({ phase: 'booting', reason: 'no registry' });
      pass(2 * HOUR_MS);
      expect(vm().row.internal.claim.instance.stop).toBe(true);
      report({ phase: 'stopped' });
      pass(2 * HOUR_MS);
      expect(status()).toMatchObject({ phase: 'QueueTimeExceeded', reason: 'it did not start within 1h: no registry' });
    });

    it("holds a retry for the failed attempt's results, but not for ever", async () => {
      const { pass, report, vm, status } = await copy(1);
      pass();
      report({ phase: 'exited', exitCode: 3 });
      pass();
      pass(60_000);
      expect(status()).toMatchObject({ phase: 'Queued', results: { phase: 'Pending' } });
      pass(HOUR_MS);
      expect([vm().row.internal.goal, status().attempt]).toEqual(['delete', 2]);
    });

    it('launches nothing that a backup had queued, or that its host has finished with since', async () => {
      const { rows, set, commit, pass } = await copy(3);
      pass();
      set('restores', 'latest', { backup: 'b', stage: 'loading' });
      expect(pass()).toBe(0);
      set('restores', 'latest', { backup: 'b', stage: 'settling' });
      for (const step of adoptionSteps(rows, 'admit', [])) commit(step);
      expect(rows.find('microvms', 'phase', 'Failed')).toHaveLength(1);
      pass();
      expect(rows.all('tasks').map(({ row }) => isFinished(row) && row.status.phase)).toEqual(Array(3).fill('Errored'));
      expect(rows.all('microvms')).toEqual([]);
    });
  });
});

describe("a task's guest that is adopted while it boots", () => {
  it.each([
    ['', { phase: 'stopped', neverRan: true }],
    ['weft1 running 0 0 \n', { phase: 'stopped', exitCode: 143 }],
  ])('says %j before it confirms the stop, and ends as %j', async (said, end) => {
    const scope = testScope();
    const dir = tempDir(scope);
    const qemu = spawn('sleep', ['100']);
    const init = createServer((socket) =>
      socket.on('data', (data) => {
        if (data.includes('hello')) socket.write('weft1 waiting 0 0 \n');
        if (data.includes('stop')) socket.write(`${said}weft1 exited 0 3 143\n`);
        if (data.includes('poweroff')) qemu.kill();
      }),
    ).listen(join(dir, guestFiles.channel));
    onTestFinished(() => void [qemu.kill(), init.close()]);
    const size = { vcpu: 1, ramBytes: 1, scratchBytes: 1 };
    const launch = { project: 'p', hostname: 'h', image: 'i', command: [], env: {}, ports: [], ...size };
    const record = { instance: '0'.repeat(20), process: identify(qemu.pid), consoleOffset: 0 };
    const guest = new Guest(
      dir,
      { ...record, launch: { ...launch, task: { resultsBytes: 1 } } },
      { adopted: true, bootTimeoutMs: 60_000, release: async () => {}, onChange() {}, onError() {} },
    );
    await guest.done;
    expect([guest.state, (await readGuestRecord(dir)).outcome]).toEqual([end, end]);
  });
});

describe('what a guest hands over', () => {
  it.each([
    ['{"percentComplete": 42.9, "name": "x"}', 42],
    ['{"percentComplete": 101}', undefined],
    ['{"percentComplete": "5"}', undefined],
    ['{"percentCom', undefined],
    ['null', undefined],
  ])('reads the progress %s', (content, percent) => expect(parseProgress(content)).toBe(percent));

  it('is cut after the last whole file, with the reason', async () => {
    const dir = tempDir(testScope());
    await saveResults(
      dir,
      tarOf([
        ['a', 'one'],
        ['b', Buffer.alloc(5000)],
      ]),
      4096,
      NEVER,
    );
    const parts = await Readable.from(readOutput(dir, NEVER)).toArray();
    expect(parts[0].summary).toMatchObject({ bytes: 2048, problem: 'the folder is larger than the limit of 4Ki' });
    await unpackTo(Readable.from(parts.slice(1).map(({ data }) => data)), '.', dir);
    expect([readFileSync(join(dir, 'a'), 'utf8'), existsSync(join(dir, 'b'))]).toEqual(['one', false]);
  });

  /** Collects from a guest whose tar never ends. Returns the summary. */
  async function collectFrom(scratchBytes, afterFirstPart) {
    const dir = tempDir(testScope());
    const over = new AbortController();
    async function* outputs(signal) {
      yield { stdout: Buffer.alloc(8192) };
      afterFirstPart?.(watch);
      if (!signal.aborted) await once(signal, 'abort');
    }
    const guest = {
      record: { launch: { scratchBytes, task: { resultsBytes: 2 ** 30 } } },
      link: { openSession: async (_request, _inputs, signal) => outputs(signal) },
    };
    const watch = new TaskWatch(dir, guest, { signal: over.signal });
    await watch.collect().finally(() => over.abort());
    return (await readOutput(dir, NEVER).next()).value.summary;
  }

  it('is no larger than its scratch disk', async () => {
    expect((await collectFrom(4096)).problem).toBe('the folder is larger than the limit of 4Ki');
  });

  it('is not waited for after a forced stop', async () => {
    expect((await collectFrom(2 ** 30, (watch) => watch.abandon())).problem).toBe('the guest was stopped by force');
  });

  it('takes no more room for hard links', async () => {
    const dir = tempDir(testScope());
    const links = ['b', 'c', 'c'].map((name) => [{ name, type: 'link', linkname: 'a' }]);
    await unpackTo(tarOf([['a', 'one'], ...links]), '.', dir);
    expect(statSync(join(dir, 'a')).nlink).toBe(3);
  });

  it.each([
    ['a path that climbs', [['../secret', 'x']]],
    ['a link to a folder', [[{ name: 'up', type: 'symlink', linkname: '..' }], ['up/secret', 'x']]],
    ['a hard link', [[{ name: 'copy', type: 'link', linkname: '../secret' }]]],
    ['a link in place of the folder', [[{ name: './', type: 'symlink', linkname: '..' }], ['secret', 'x']]],
  ])('does not get out of the folder by %s', async (_, entries) => {
    const dir = tempDir(testScope());
    mkdirSync(join(dir, 'out'));
    writeFileSync(join(dir, 'secret'), 'mine');
    await expect(unpackTo(tarOf(entries), '.', join(dir, 'out'))).rejects.toThrow();
    expect(readFileSync(join(dir, 'secret'), 'utf8')).toBe('mine');
  });
});
