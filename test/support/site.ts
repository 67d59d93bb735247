// Two network namespaces joined by one link: a machine for node daemons, and the world, with a real appliance in it.
import { spawn } from 'node:child_process';
import { rmSync, writeFileSync } from 'node:fs';
import { createServer } from 'node:net';
import { join } from 'node:path';
import { WeftClient } from '../../src/client/index.js';
import { packageFile } from '../../src/runtime/files.js';
import { listen } from '../../src/runtime/listen.js';
import { loadOrCreateClusterKeys, signAdminToken, writeAgentPki } from '../../src/runtime/pki.js';
import { runProgram } from '../../src/runtime/processes.js';
import { stopAllGuests } from '../../src/vmm/stop-all.js';
import { launch, WEFT } from './cli.js';
import { eventually } from './eventually.js';
import { programs } from './programs.js';
import { freshAddress, tempDir } from './scope.js';

export const APPLIANCE = '10.99.0.10';

/** A shell on the published port 23, and something to reach on 80, which is published, and on 81, which is not. */
const GUEST = 'for port in 80 81; do nc -ll -p $port -e echo hello & done; exec nc -ll -p 23 -e sh';

async function addNamespace(scope, tools, resolvConf) {
  const hold = `mount --bind ${resolvConf} /etc/resolv.conf && ip link set lo up && echo ready && exec sleep infinity`;
  const holder = launch(scope, ['setpriv', '--pdeathsig', 'KILL', 'unshare', '--net', '--mount', 'sh', '-c', hold]);
  await eventually(() => holder.stdout + holder.stderr, 'ready\n');
  const { pid } = holder.child;
  const enter = ['nsenter', '--target', String(pid), '--net', '--mount'];
  return {
    pid,
    enter,
    sh: (script) => runProgram([...enter, 'sh', '-ec', `nft() { ${tools.nft} "$@"; }; ${script}`]),
    /** What the other end says first, or nothing. */
    call: (address, port) =>
      runProgram([...enter, tools.busybox, 'nc', '-w', '1', address, String(port)], { okCodes: [0, 1] }),
    async serve(...specs) {
      const run = launch(scope, [...enter, process.execPath, packageFile('test/support/listeners.js'), ...specs]);
      await eventually(() => run.stdout + run.stderr, 'ready\n');
    },
  };
}

/** The test's own process stays outside, and reaches the gateway through a pipe. */
async function startAppliance(scope, dir, world, tools) {
  const keys = await loadOrCreateClusterKeys(join(dir, 'keys.json'));
  const door = freshAddress();
  await writeAgentPki(join(dir, 'pki'), keys, { name: 'a', address: APPLIANCE, otherAddress: door }, 'weft.internal');
  // Without it the agent keeps this certificate, which names the pipe's address too.
  rmSync(join(dir, 'pki/ca-key.pem'));
  const config = {
    dc: 'a',
    dcs: [{ name: 'a', address: APPLIANCE }],
    dataDir: 'agent',
    pkiDir: 'pki',
    oidc: { issuer: 'http://127.0.0.1:7457' },
    hostTimeout: '5m',
  };
  writeFileSync(join(dir, 'agent.yaml'), JSON.stringify(config));
  launch(scope, [...world.enter, ...WEFT, 'agent', '--config', join(dir, 'agent.yaml')]);
  const pipe = createServer((socket) => {
    const [program, ...args] = [...world.enter, tools.busybox, 'nc', APPLIANCE, '7443'];
    const nc = spawn(program, args, { stdio: ['pipe', 'pipe', 'ignore'] });
    socket.on('error', () => {}).on('close', () => nc.kill());
    socket.pipe(nc.stdin.on('error', () => {}));
    nc.stdout.pipe(socket);
  });
  scope.add(await listen(pipe, 'the pipe', { address: door, port: 7443 }));
  const token = await signAdminToken(keys, 'root', 3600);
  const client = new WeftClient({ servers: [`https://${door}:7443`], ca: keys.agentsCa.cert, token });
  scope.defer(() => client.close());
  for (const project of ['acme', 'rival']) await client.projects.put(project, { spec: {} });
  await client.flavors.put('tiny', { spec: { vcpu: 1, ram: '128Mi', scratch: '32Mi' } });
  return client;
}

/** The machine has 10.99.0.2 to 10.99.0.5, and its resolv.conf says 127.0.0.53. The world has `addresses` too. */
export async function startSite(scope, addresses) {
  const dir = tempDir(scope);
  const tools = await programs();
  writeFileSync(join(dir, 'resolv.conf'), 'nameserver 127.0.0.53\n');
  const machine = await addNamespace(scope, tools, join(dir, 'resolv.conf'));
  const world = await addNamespace(scope, tools, join(dir, 'resolv.conf'));
  await world.sh(`ip link add eth0 type veth peer name eth0 netns ${machine.pid}
    ip address add 10.99.0.1/24 dev eth0; ip link set eth0 up
    for each in ${APPLIANCE} ${addresses.join(' ')}; do ip address add $each dev eth0; done`);
  await machine.sh(`for n in 2 3 4 5; do ip address add 10.99.0.$n/24 dev eth0; done
    ip link set eth0 up; ip route add default via 10.99.0.1; echo 0 > /proc/sys/net/ipv4/ip_forward`);
  const client = await startAppliance(scope, dir, world, tools);

  async function addHost(name, address, settings) {
    const nodeDir = join(dir, name);
    await client.hosts.put(name, { spec: { az: 'a', cordoned: true } });
    writeFileSync(join(dir, `${name}.token`), (await client.hosts.createJoinToken(name)).token);
    scope.defer(() => stopAllGuests(nodeDir, () => {}));
    const host = { name, address, nodeDir, daemon: undefined };
    host.start = (more = {}) => {
      const config = {
        name,
        address,
        dnsServers: [APPLIANCE],
        caFile: 'pki/ca.pem',
        joinTokenFile: `${name}.token`,
        capacity: { vcpu: 20, ram: '8Gi', scratch: '8Gi' },
        ...settings,
        ...more,
      };
      const file = join(dir, `${name}.yaml`);
      writeFileSync(file, JSON.stringify(config));
      host.daemon = launch(scope, [...machine.enter, ...WEFT, 'node', 'run', '--config', file, '--dir', nodeDir]);
      return host.daemon;
    };
    host.start();
    const phase = async () =>
      host.daemon.code === undefined ? (await client.hosts.get(name)).status.phase : host.daemon.stderr;
    await eventually(phase, 'Ready');
    return host;
  }

  async function follow(host, project, name) {
    const status = async () => (await client.microvms(project).get(name)).status;
    await eventually(async () => (await status()).reason ?? (await status()).phase, 'Running');
    const { endpoints } = await status();
    const published = (port) => endpoints[port].split(':')[1];
    const shell = [...machine.enter, tools.busybox, 'nc', host.address, published(23)];
    const sh = (script) => runProgram(shell, { input: `exec 2>&1\n${script}\nexit\n`, okCodes: [0, 1] });
    await eventually(() => sh('echo up'), 'up\n');
    const [, address] = /inet ([\d.]+)/.exec(await sh('ip -4 address show eth0'));
    const call = (to, port) => sh(`nc -w 1 ${to} ${port} </dev/null 2>/dev/null`);
    return { address, published, sh, call };
  }

  /** Each is `PROJECT/NAME`. */
  async function runGuests(host, ...names) {
    const guests = names.map((each) => each.split('/'));
    await client.hosts.put(host.name, { spec: { az: 'a' } });
    const spec = { image: 'busybox', flavor: 'tiny', ports: [23, 80], command: ['sh', '-c', GUEST] };
    for (const [project, name] of guests) await client.microvms(project).put(name, { spec });
    await client.hosts.put(host.name, { spec: { az: 'a', cordoned: true } });
    return Promise.all(guests.map(([project, name]) => follow(host, project, name)));
  }

  return { tools, machine, world, client, addHost, runGuests };
}
