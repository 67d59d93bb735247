// Three bare hosts in network namespaces, an issuer behind a company's CA, and an operator with a cluster file.
import { appendFileSync, copyFileSync, existsSync, mkdirSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { stringify } from 'yaml';
import { appliancePaths } from '../../src/appliance-keeper/layout.js';
import { WeftClient } from '../../src/client/index.js';
import { bootParts, imageFiles } from '../../src/resources/appliance-image.js';
import { sha256OfFile } from '../../src/runtime/appliance-image.js';
import { createAuthority, createKey, issueCertificate } from '../../src/runtime/certificates.js';
import { endProcess, isAlive, runProgram } from '../../src/runtime/processes.js';
import { removeCgroups } from '../../src/vmm/cgroups.js';
import { stopAllGuests } from '../../src/vmm/stop-all.js';
import { createNetwork } from '../faults/network.js';
import { launch, newUser, WEFT } from '../support/cli.js';
import { startIssuer } from '../support/issuer.js';

export const DCS = ['a', 'b', 'c'];

/** One bare host. `daemon` is its `weft node run`. */
function hostOn(scope, user, enter, dc, image) {
  const dir = join(user.home, `state-${dc}`);
  const { guest } = appliancePaths(dir);
  const record = () =>
    existsSync(join(guest, 'guest.json')) ? JSON.parse(readFileSync(join(guest, 'guest.json'), 'utf8')) : {};
  const host = {
    dir,
    daemon: undefined,
    qemu: () => (record().process && isAlive(record().process) ? record().process : undefined),
    start() {
      const args = ['node', 'run', '--bundle', `prod/${dc}`, '--appliance', image, '--dir', dir];
      host.daemon = launch(scope, [...enter, ...WEFT, ...args], { cwd: user.home, env: user.env });
    },
    async stop() {
      host.daemon?.child.kill('SIGTERM');
      await host.daemon?.done;
    },
  };
  scope.defer(async () => {
    await stopAllGuests(dir, () => {}, 0);
    if (host.qemu()) await endProcess(host.qemu(), 0);
    await removeCgroups(guest);
  });
  return host;
}

/** DCs a and b answer on their hosts' addresses, and c on a bridge. */
export async function prepareSite(scope, image) {
  const network = await createNetwork(scope);
  const user = newUser(scope);
  const { address } = network.clients;
  const company = await createAuthority('Example Corp CA');
  const key = createKey();
  const issuer = await startIssuer(scope, address, {
    key,
    cert: await issueCertificate(company, { name: 'dex', altNames: [address], publicKey: key }),
  });
  writeFileSync(join(user.home, 'company.pem'), company.cert);
  Object.assign(user.env, { WEFT_CONFIG: 'prod/client.yaml', NODE_EXTRA_CA_CERTS: join(user.home, 'company.pem') });

  const machines = [];
  for (const [index, dc] of DCS.entries()) machines.push(await network.addMachine(dc, 11 + index));
  await runProgram([
    ...machines[2].enter,
    'sh',
    '-ec',
    'ip link add br0 type bridge; ip address flush dev eth0; ip link set eth0 master br0; ip address add 10.99.0.13/24 dev br0; ip link set br0 up',
  ]);
  const file = {
    name: 'prod',
    oidc: { issuer: issuer.url, adminGroups: ['platform'] },
    dcs: [
      { name: 'a', address: '10.99.0.11' },
      { name: 'b', address: '10.99.0.12' },
      {
        name: 'c',
        address: '10.99.0.23',
        bridge: { name: 'br0', prefixLength: 24, gateway: address },
        host: { address: '10.99.0.13' },
      },
    ],
    trustedCaFile: 'company.pem',
    resolvers: [address],
    appliance: { vcpu: 1, disk: '4Gi' },
    // Three emulated appliances share two cores.
    etcd: { heartbeat: '300ms', election: '3s' },
    hostTimeout: '1m',
    hosts: { capacity: { vcpu: 4, ram: '3Gi', scratch: '10Gi' } },
  };
  const writeFile = () => writeFileSync(join(user.home, 'cluster.yaml'), stringify(file));
  writeFile();
  const hosts = Object.fromEntries(DCS.map((dc, index) => [dc, hostOn(scope, user, machines[index].enter, dc, image)]));
  return { user, issuer, file, writeFile, hosts, addresses: file.dcs.map((dc) => dc.address) };
}

export async function adminClient(scope, user, options) {
  const { token } = await user.json('cluster', 'token', '--dir', 'prod');
  const client = new WeftClient({ ca: readFileSync(join(user.home, 'prod/ca.pem'), 'utf8'), token, ...options });
  scope.defer(() => client.close());
  return { client, token };
}

/** Another release of `image`, whose root is padded, or with `broken` is no file system. */
export async function nextImage(image, dir, version, { broken = false } = {}) {
  mkdirSync(dir);
  for (const part of bootParts) copyFileSync(join(image, imageFiles[part]), join(dir, imageFiles[part]));
  (broken ? writeFileSync : appendFileSync)(join(dir, imageFiles.root), Buffer.alloc(4096));
  const description = JSON.parse(readFileSync(join(image, imageFiles.description), 'utf8'));
  description.sha256.root = await sha256OfFile(join(dir, imageFiles.root));
  writeFileSync(join(dir, imageFiles.description), JSON.stringify({ ...description, version }));
  return dir;
}
