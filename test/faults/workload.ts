// Concurrent clients, each of which records what it asked, when, and what it was told.
import { readdirSync, readFileSync, readlinkSync } from 'node:fs';
import { join } from 'node:path';
import { identify } from '../../src/runtime/processes.js';
import { pause } from '../../src/runtime/waiting.js';
import { seededRandom } from '../support/random.js';

/** One that a failover outlasts, and one that a new leader inherits. */
const LOCK_TTLS_MS = { short: 2000, long: 8000 };
const REGISTERS = ['r1', 'r2'];
const now = () => performance.now();

export async function startWorkload(scope, cluster, seed, { onlyLedger = false } = {}) {
  const history = { calls: [], watched: [], holds: [], qemus: [], faults: [], final: {} };
  const stopping = new AbortController();
  const { signal } = stopping;

  /** `refusals` are answers. Any other error is a failed call, whose effect is unknown. */
  async function record(call, work, refusals = []) {
    history.calls.push(Object.assign(call, { start: now() }));
    try {
      Object.assign(call, await work(), { result: 'ok' });
    } catch (error) {
      Object.assign(call, {
        result: refusals.includes(error.code) ? 'refused' : 'unknown',
        error: `${error.code}: ${error.message}`,
      });
    }
    return Object.assign(call, { end: now() });
  }

  const ledger = (client, id) => (n) => {
    const name = `${id}-${n}`;
    const create = async () => ({
      revision: (await client.projects.put(name, { spec: {} }, { createOnly: true })).revision,
    });
    return record({ op: 'create', name }, create, ['precondition_failed']);
  };
  const readRegister = (client, name) =>
    record({ op: 'read', name }, async () => {
      const { record: flavor, etag } = await client.flavors.read(name, { linearizable: true });
      return { value: flavor.labels.value, etag };
    });
  const bodyOf = (value) => ({ spec: { vcpu: 1, ram: '1Gi' }, labels: { value } });
  const register = (client, id, random) => async (n) => {
    const name = REGISTERS[Math.floor(random() * REGISTERS.length)];
    const read = await readRegister(client, name);
    if (read.result !== 'ok') return;
    const value = `${id}-${n}`;
    const swap = async () => void (await client.flavors.put(name, bodyOf(value), { ifMatch: read.etag }));
    await record({ op: 'cas', name, expected: read.value, value }, swap, ['precondition_failed']);
  };
  const locker = (lock) => (client, _, random) => async () => {
    const ttlMs = LOCK_TTLS_MS[lock];
    const locks = client.locks('lab');
    const got = await record({ op: 'acquire' }, () => locks.acquire(lock, { ttl: `${ttlMs}ms` }), ['lock_held']);
    if (got.result !== 'ok') return pause(200);
    // What the holder may rely on: from the answer, until a TTL after it sent its last successful request.
    const hold = { lock, token: got.fencingToken, asked: got.start, from: got.end, until: got.start + ttlMs };
    history.holds.push(hold);
    while (random() < 0.6 && !signal.aborted) {
      await pause(300);
      const renewed = await record({ op: 'renew' }, () => locks.renew(lock, got.lease), ['lease_lost']);
      if (renewed.result !== 'ok') return;
      hold.until = renewed.start + ttlMs;
    }
    // Some holders just vanish.
    if (random() < 0.3) return;
    hold.until = Math.min(hold.until, now());
    await record({ op: 'release' }, () => locks.release(lock, got.lease), ['lease_lost']);
  };

  for (const name of REGISTERS) await cluster.admin.flavors.put(name, bodyOf('initial'));
  const { revision } = await cluster.admin.projects.list();
  const watching = new AbortController();
  const watch = (async () => {
    for await (const { record } of cluster.connect().projects.watch({ after: revision, signal: watching.signal }))
      history.watched.push(record.name);
  })().catch((error) => history.watched.push(`broke: ${error.message}`));

  const roles = onlyLedger
    ? [ledger, ledger, ledger]
    : [ledger, ledger, register, register, register, ...['short', 'short', 'long', 'long'].map(locker)];
  const clients = roles.map(async (role, index) => {
    const random = seededRandom(`${seed} client ${index}`);
    const step = role(cluster.connect(), `c${index}`, random);
    for (let n = 0; !signal.aborted; n++) await step(n).then(() => pause(50 + random() * 100));
  });
  const sampler = setInterval(() => history.qemus.push({ at: now(), guests: runningQemus(cluster.dcs) }), 100);
  const stop = async () => {
    stopping.abort();
    await Promise.all(clients);
    clearInterval(sampler);
  };
  scope.defer(() =>
    stop()
      .then(() => watching.abort())
      .then(() => watch),
  );

  /** Stops the clients, and adds what each DC holds in the end. */
  async function finish() {
    await stop();
    for (const name of REGISTERS) await readRegister(cluster.admin, name);
    await cluster.admin.projects.put('last', { spec: {} });
    for (const { name, appliance } of cluster.dcs) {
      const { items } = await cluster
        .connect({ servers: [`https://${appliance.address}:7443`] })
        .projects.list({ linearizable: true });
      history.final[name] = Object.fromEntries(
        items.filter((item) => item.name !== 'lab').map((item) => [item.name, item.revision]),
      );
    }
    for (const deadline = now() + 30_000; !history.watched.includes('last') && now() < deadline; ) await pause(100);
    return history;
  }
  return { history, finish };
}

/** From the process table, not from what Weft says. All of those returned were alive at one moment. */
export function runningQemus(dcs) {
  const found = readdirSync('/proc').flatMap((pid) => {
    try {
      // Not by its name: the script that launches QEMU has the same, and so has that script's subshell.
      if (!/^\d+$/.test(pid) || !/\/qemu[^/]*$/.test(readlinkSync(`/proc/${pid}/exe`))) return [];
      const cwd = readlinkSync(`/proc/${pid}/cwd`);
      const dc = dcs.find(({ nodeDir }) => cwd.startsWith(nodeDir));
      return dc
        ? [
            {
              pid: Number(pid),
              host: dc.host.name,
              name: JSON.parse(readFileSync(join(cwd, 'guest.json'), 'utf8')).launch.hostname,
            },
          ]
        : [];
    } catch {
      return [];
    }
  });
  return found.filter(({ pid }) => identify(pid));
}
