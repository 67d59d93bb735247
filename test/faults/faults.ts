// Each fault does its harm, and waits until that has had its effect. The caller heals it.
import { Resolver } from 'node:dns/promises';
import { expect } from 'vitest';
import { pause } from '../../src/runtime/waiting.js';

/** Creates a microVM on one host, by cordoning the others meanwhile. */
export async function runOn({ admin, dcs }, dc, name, onHostLoss) {
  const others = dcs.filter((each) => each !== dc).map(({ host }) => host.name);
  for (const host of others) await admin.hosts.cordon(host);
  await admin.microvms('lab').put(name, { spec: { image: 'busybox', flavor: 'tiny', onHostLoss } });
  await expect
    .poll(async () => (await admin.microvms('lab').get(name)).status)
    .toMatchObject({ phase: 'Running', host: dc.host.name });
  for (const host of others) await admin.hosts.uncordon(host);
}

/** Does `harm` to a DC whose host runs a `move` microVM, and waits until that runs elsewhere. */
async function strandGuest({ cluster, number }, dc, harm) {
  const microvms = cluster.admin.microvms('lab');
  const movers = async () => (await microvms.list()).items.filter(({ spec }) => spec.onHostLoss === 'move');
  let name = (await movers()).find(({ status }) => status.az === dc.name)?.name;
  if (!name) {
    for (const spare of (await movers()).slice(1)) await microvms.delete(spare.name);
    name = `move-${number}`;
    await runOn(cluster, dc, name, 'move');
  }
  await harm();
  await expect
    .poll(() => microvms.get(name), { interval: 250 })
    .toSatisfy(({ status }) => status.phase === 'Running' && status.az !== dc.name);
}

async function leavesDns({ cluster }, lost) {
  for (const { appliance } of cluster.dcs.filter((dc) => dc !== lost)) {
    const resolver = new Resolver({ timeout: 1000, tries: 1 });
    resolver.setServers([appliance.address]);
    await expect
      .poll(() => resolver.resolve4('api.weft.internal'), { interval: 200 })
      .not.toContain(lost.appliance.address);
    expect(JSON.stringify(await resolver.resolveSrv('_weft._tcp.weft.internal'))).not.toContain(`weft-${lost.name}.`);
  }
}

const machinesOf = (dcs) => dcs.flatMap(({ appliance, host }) => [appliance, host]);
const appliancesOf = (dcs) => dcs.map(({ appliance }) => appliance);

/** `leader` is the leader's DC, `others` the other two, and `anyone` a DC that the seed picked. */
export const faults = {
  async "kill the leader's appliance"(run) {
    await run.cluster.kill(run.leader, 'agent', 'etcd');
    await leavesDns(run, run.leader);
  },
  "kill the leader's etcd": ({ cluster, leader }) => cluster.kill(leader, 'etcd'),
  "kill a follower's agent": ({ cluster, others }) => cluster.kill(others[0], 'agent'),
  async "freeze the leader's agent"(run) {
    await run.cluster.freeze(run.leader, 'agent');
    await leavesDns(run, run.leader);
  },
  async "freeze the leader's etcd"(run) {
    await run.cluster.freeze(run.leader, 'etcd');
    await leavesDns(run, run.leader);
  },
  async 'cut the leader off from the other appliances'(run) {
    const { cluster, leader, others } = run;
    await cluster.network.separate([leader.appliance], appliancesOf(others));
    await leavesDns(run, leader);
    await expect.poll(async () => (await leader.call('GET', '/flavors/tiny')).headers['weft-stale']).toBeDefined();
    expect((await leader.call('PUT', '/projects/cut-off', { body: { spec: {} } })).status).toBe(503);
  },
  async 'drop what the leader sends'({ cluster, leader, others }) {
    for (const to of [...appliancesOf(others), cluster.network.clients])
      await cluster.network.cut(leader.appliance, to);
  },
  async 'drop what the leader receives'({ cluster, leader, others }) {
    for (const from of appliancesOf(others)) await cluster.network.cut(from, leader.appliance);
  },
  'cut one link, from the leader to a follower': ({ cluster, leader, others }) =>
    cluster.network.cut(leader.appliance, others[0].appliance),
  async 'cut the leader off together with its own host'(run) {
    const { cluster, leader, others } = run;
    await strandGuest(run, leader, () => cluster.network.separate(machinesOf([leader]), machinesOf(others)));
  },
  async 'lose a whole DC'(run) {
    const { cluster, anyone } = run;
    const rest = [...machinesOf(cluster.dcs.filter((dc) => dc !== anyone)), cluster.network.clients];
    await strandGuest(run, anyone, () => cluster.network.separate(machinesOf([anyone]), rest));
  },
  'freeze a node daemon': (run) => strandGuest(run, run.anyone, () => run.cluster.freeze(run.anyone, 'node')),
  'kill a node daemon': (run) => strandGuest(run, run.anyone, () => run.cluster.kill(run.anyone, 'node')),
  async 'drop the grants to a host, and restart its daemon'(run) {
    const { cluster, anyone } = run;
    await strandGuest(run, anyone, async () => {
      for (const from of appliancesOf(cluster.dcs)) await cluster.network.cut(from, anyone.host);
      await cluster.kill(anyone, 'node');
      anyone.held.clear();
    });
  },
  // The leader's commit is held in its kernel, and the agent frozen so that it cannot call the commit off. The commit
  // reaches etcd after another DC has taken office, and after the clients have repeated those writes there.
  async 'let a commit land after its deadline'({ cluster, leader, others, history }) {
    const { network } = cluster;
    await network.cut(leader.appliance, leader.appliance, { port: 7479 });
    await pause(500);
    await cluster.freeze(leader, 'agent');
    const stuck = history.calls.filter(({ end }) => end === undefined);
    await expect
      .poll(async () => (await others[0].call('GET', '/cluster')).body.leader)
      .toBeOneOf(others.map(({ name }) => name));
    await expect.poll(() => stuck.every(({ end }) => end !== undefined)).toBe(true);
    expect(network.unsentBytes(leader.appliance, 7479)).toBeGreaterThan(0);
    await network.heal();
    await expect.poll(() => network.unsentBytes(leader.appliance, 7479)).toBe(0);
  },
  async "cut the leader's agent off from its own etcd"({ cluster, leader, others }) {
    await cluster.network.cut(leader.appliance, leader.appliance, { port: 7479 });
    await expect
      .poll(async () => (await others[0].call('GET', '/cluster')).body.leader)
      .toBeOneOf(others.map(({ name }) => name));
  },
  async 'kill all three appliances and node daemons at once'({ cluster, fault }) {
    fault.losesQuorum = true;
    await Promise.all(cluster.dcs.map((dc) => cluster.kill(dc, 'agent', 'etcd', 'node')));
  },
  async 'cut all three DCs apart, for longer than a lease'({ cluster, fault }) {
    fault.losesQuorum = true;
    const [a, b, c] = cluster.dcs;
    await cluster.network.separate(machinesOf([a]), machinesOf([b, c]));
    await cluster.network.separate(machinesOf([b]), machinesOf([c]));
    await pause(9000);
  },
};
