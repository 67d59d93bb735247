// Three appliances and three hosts, each a real `weft agent` or `weft node run` in a network namespace of its own.
import { cpSync, existsSync, mkdirSync, readFileSync, symlinkSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, vi } from 'vitest';
import { WeftClient } from '../../src/client/index.js';
import { packageFile } from '../../src/runtime/files.js';
import { loadOrCreateClusterKeys, writeAgentPki } from '../../src/runtime/pki.js';
import { signalProcess } from '../../src/runtime/processes.js';
import { supervise, supervisedProcess } from '../../src/runtime/supervisor.js';
import { stopAllGuests } from '../../src/vmm/stop-all.js';
import { httpClient } from '../support/http.js';
import { startIssuer } from '../support/issuer.js';
import { tempDir } from '../support/scope.js';
import { createNetwork } from './network.js';

/** A copy of the build with one safeguard taken out. The product itself has no switch for that. */
export function buildWithout(scope, { file, find, replace }) {
  const root = tempDir(scope);
  for (const part of ['bin', 'dist', 'images', 'proto', 'package.json'])
    cpSync(packageFile(part), join(root, part), { recursive: true });
  symlinkSync(packageFile('node_modules'), join(root, 'node_modules'));
  const text = readFileSync(join(root, file), 'utf8');
  expect(text).toMatch(find);
  writeFileSync(join(root, file), text.replace(find, replace));
  return root;
}

export async function startCluster(scope, { build = packageFile(''), withHosts = true } = {}) {
  const dir = process.env.WEFT_FAULTS_DIR ? join(process.env.WEFT_FAULTS_DIR, String(Date.now())) : tempDir(scope);
  const network = await createNetwork(scope);
  const keys = await loadOrCreateClusterKeys(join(dir, 'keys.json'));
  const ca = keys.agentsCa.cert;
  // The agents cannot reach this loopback. They check tokens throughout with keys from their disks, as in an outage.
  const issuer = await startIssuer(scope, '127.0.0.1');
  const token = await issuer.sign({ sub: 'root', groups: ['weft:admin'] });

  const dcs = [];
  for (const [n, name] of ['a', 'b', 'c'].entries()) {
    const [appliance, host] = [
      await network.addMachine(name, 10 + n),
      await network.addMachine(`host-${name}`, 20 + n),
    ];
    const call = httpClient(scope, `https://${appliance.address}:7443`, ca, token);
    dcs.push({ name, appliance, host, call, dir: join(dir, name), nodeDir: join(dir, name, 'node'), held: new Set() });
  }
  const dnsServers = dcs.map(({ appliance }) => appliance.address);
  const connect = (options?) => {
    const client = new WeftClient({ dnsServers, ca, token, ...options });
    scope.defer(() => client.close());
    return client;
  };
  const start = async (dc, name, machine, config, ...args) => {
    const file = join(dc.dir, `${name}.yaml`);
    writeFileSync(file, JSON.stringify(config));
    const command = [...machine.enter, process.execPath, join(build, 'bin/weft.js'), ...args, '--config', file];
    scope.add(
      await supervise({ name, dir: dc.dir, command, graceMs: 0, isHeld: () => dc.held.has(name), onExit: () => {} }),
    );
  };

  const members = dcs.map(({ name, appliance }) => ({ name, address: appliance.address }));
  for (const [n, dc] of dcs.entries()) {
    mkdirSync(dc.dir, { recursive: true });
    await writeAgentPki(join(dc.dir, 'pki'), keys, members[n], 'weft.internal');
    const keySet = { keys: issuer.keys.map(({ jwk }) => jwk) };
    writeFileSync(
      join(dc.dir, 'jwks.json'),
      JSON.stringify({ format: 1, issuer: issuer.url, fetchedAt: Date.now(), keySet }),
    );
    await start(
      dc,
      'agent',
      dc.appliance,
      { dc: dc.name, dcs: members, dataDir: '.', pkiDir: 'pki', oidc: { issuer: issuer.url } },
      'agent',
    );
  }

  /** Waits until every appliance is healthy and names the same leader, and gives that DC. */
  async function leader() {
    let name;
    const agree = async () => {
      const views = await Promise.all(
        dcs.map(async ({ call }) => (await call('GET', '/cluster', { signal: AbortSignal.timeout(2000) })).body),
      );
      name = views[0].leader;
      return (
        Boolean(name) && views.every((view) => view.leader === name && view.members.every(({ healthy }) => healthy))
      );
    };
    await vi.waitFor(async () => expect(await agree()).toBe(true), { interval: 200, timeout: 90_000 });
    return dcs.find((dc) => dc.name === name);
  }

  await leader();
  const admin = connect();
  await admin.projects.put('lab', { spec: {} });
  await admin.flavors.put('tiny', { spec: { vcpu: 1, ram: '128Mi' } });
  for (const dc of withHosts ? dcs : []) {
    const { name, address } = dc.host;
    await admin.hosts.put(name, { spec: { az: dc.name } });
    writeFileSync(join(dc.dir, 'join.token'), (await admin.hosts.createJoinToken(name)).token);
    scope.defer(() => existsSync(dc.nodeDir) && stopAllGuests(dc.nodeDir, () => {}));
    const config = {
      name,
      address,
      dnsServers,
      caFile: 'pki/ca.pem',
      joinTokenFile: 'join.token',
      capacity: { vcpu: 20, ram: '8Gi', scratch: '40Gi' },
      network: { mode: 'user' },
    };
    await start(dc, 'node', dc.host, config, 'node', 'run', '--dir', dc.nodeDir);
  }

  const frozen = [];
  const signal = async (dc, name, which) => {
    const id = await supervisedProcess(dc.dir, name);
    signalProcess(id, which);
    return id;
  };
  return {
    keys,
    dcs,
    network,
    admin,
    connect,
    leader,
    /** An agent or a node daemon stays down until `heal`. etcd and NATS are started again by their agent. */
    async kill(dc, ...names) {
      for (const name of names) dc.held.add(name);
      await Promise.all(names.map((name) => signal(dc, name, 'SIGKILL')));
    },
    async freeze(dc, ...names) {
      for (const name of names) frozen.push(await signal(dc, name, 'SIGSTOP'));
    },
    async heal() {
      await network.heal();
      for (const id of frozen.splice(0)) signalProcess(id, 'SIGCONT');
      for (const dc of dcs) dc.held.clear();
    },
  };
}
