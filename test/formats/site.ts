// One appliance and one host, for writing a sample of a release's data and for opening it.
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { kinds } from '../../src/resources/kinds.js';
import { stopAllGuests } from '../../src/vmm/stop-all.js';
import { newUser } from '../support/cli.js';
import { freshAddress, tempDir } from '../support/scope.js';

export function operatorOf(scope, { dir, origin }, token) {
  const connection = { servers: [origin], caFile: join(dir, 'pki/ca.pem') };
  const user = newUser(scope, { env: { WEFT_CONFIG: 'client.yaml', WEFT_TOKEN: token, WEFT_PROJECT: 'acme' } });
  writeFileSync(join(user.home, 'client.yaml'), JSON.stringify(connection));
  const nodeDir = join(tempDir(scope), 'node');
  scope.defer(() => stopAllGuests(nodeDir, () => {}, 0));

  function startNode(more = {}) {
    const node = {
      ...connection,
      name: 'host-a',
      address: freshAddress(),
      capacity: { vcpu: 20, ram: '8Gi', scratch: '8Gi' },
      network: { mode: 'user' },
      confinement: { required: false },
      bootTimeout: '5m',
      ...more,
    };
    writeFileSync(join(user.home, 'node.yaml'), JSON.stringify(node));
    return user.start(['node', 'run', '--config', 'node.yaml', '--dir', nodeDir]);
  }

  async function weft(...args) {
    const { code, stdout, stderr } = await user.weft(...args);
    if (code !== 0) throw new Error(`weft ${args.join(' ')}: ${stderr}`);
    return stdout;
  }
  return { home: user.home, nodeDir, startNode, weft };
}

/** What people wrote of each record, by its route. */
export async function recordsOf(call) {
  const records = {};
  for (const [plural, { inProject }] of Object.entries(kinds)) {
    const path = inProject ? `/projects/acme/${plural}` : `/${plural}`;
    for (const { name, labels, spec, generation } of (await call('GET', path)).body.items)
      records[`${path}/${name}`] = { labels, spec, generation };
  }
  return records;
}
