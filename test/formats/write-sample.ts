// Writes test/formats/VERSION/ with today's code. "npm run formats" runs it, once for a release that stores anything new.

import { copyFileSync, existsSync, mkdirSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, it, vi } from 'vitest';
import { Releases } from '../../src/appliance-keeper/releases.js';
import { clusterFileSchema } from '../../src/resources/cluster-file.js';
import { kinds } from '../../src/resources/kinds.js';
import { readConfig } from '../../src/runtime/config-file.js';
import { packageFile } from '../../src/runtime/files.js';
import { signAdminToken } from '../../src/runtime/pki.js';
import { runProgram } from '../../src/runtime/processes.js';
import { version } from '../../src/runtime/version.js';
import { stopAllGuests } from '../../src/vmm/stop-all.js';
import { startAppliance } from '../support/appliance.js';
import { TINY } from '../support/cli.js';
import { httpClient } from '../support/http.js';
import { archiveOf, layer } from '../support/oci.js';
import { freshAddress, testScope } from '../support/scope.js';
import { imageIn } from '../support/small-image.js';
import { operatorOf, recordsOf } from './site.js';

const COUNT_BOOTS = 'echo $WORD >> /scratch.txt; echo $WORD >> /data/volume.txt; exec httpd -f -p 80 -h /';

const manifest = (peer) => `
- { kind: Flavor, name: tiny, spec: { vcpu: 1, ram: 128Mi, scratch: 16Mi } }
- { kind: Flavor, name: ai-h200, spec: { vcpu: 32, ram: 256Gi, gpu: 1, gpuType: nvidia-h200, watts: 950 } }
- { kind: Host, name: host-a, labels: { disk: fast }, spec: { az: a, rack: r1 } }
- { kind: Registry, name: corp, spec: { host: "registry.corp.example:5000" } }
- { kind: Peer, name: west, spec: { servers: ["https://${peer}:7443"], keySecret: { project: acme, name: db, key: word } } }
- { kind: Rule, name: spread, spec: { host: different, preferred: true } }
- { kind: Secret, name: db, spec: { data: { word: sesame } } }
- { kind: Volume, name: home, spec: { size: 16Mi } }
- kind: MicroVM
  name: web
  labels: { team: ml }
  spec:
    image: busybox
    flavor: tiny
    rule: spread
    ports: [80]
    command: [sh, -c, "${COUNT_BOOTS}"]
    config: { LEVEL: debug }
    secrets: [{ name: db, key: word, env: WORD }]
    volumes: [{ name: home, path: /data }]
- kind: Model
  name: chat
  spec: { aliases: [large], profiles: [{ engine: openai, image: notes, flavor: tiny }] }
`;

it(`writes the sample of ${version}`, async () => {
  const out = packageFile(`test/formats/${version}`);
  if (existsSync(out)) throw new Error(`${out} exists, and a released sample never changes: raise the version`);
  const scope = testScope();
  // Founded long ago, so that a machine whose clock is behind can still trust the CAs and restore the backup.
  vi.useFakeTimers({ toFake: ['Date'], now: new Date('2024-01-01'), shouldAdvanceTime: true });
  const appliance = await startAppliance(scope, { certificateLifetime: '3650d' });
  vi.useRealTimers();
  const token = await signAdminToken(appliance.keys, 'root', 3600);
  const call = httpClient(scope, appliance.origin, appliance.ca, token);
  const { home, nodeDir, startNode, weft } = operatorOf(scope, appliance, token);

  writeFileSync(
    join(home, 'notes.tar'),
    archiveOf(scope, { layers: [layer([{ name: 'a', content: 'b' }])], config: { Cmd: ['/a'] } }),
  );
  await weft('image', 'import', 'notes', 'notes.tar');
  await weft('host', 'set', 'host-a', '--az', 'a');
  writeFileSync(join(home, 'join.token'), await weft('host', 'token', 'host-a'));
  const daemon = startNode({ joinTokenFile: 'join.token' });
  await expect.poll(async () => (await call('GET', '/hosts/host-a')).body.status.phase).toBe('Ready');
  writeFileSync(join(home, 'all.yaml'), manifest(freshAddress()));
  await weft('apply', '-f', 'all.yaml');
  await weft('project', 'quota', 'acme', '--vcpu', '16');
  await weft('project', 'grant', 'acme', '--group', 'ml-team', '--role', 'member');
  await weft('hold', 'set', 'pdu', '--az', 'a', '--rack', 'r1', '--reason', 'new PDU', '--for', '1s');
  await weft('power-budget', 'set', 'hall', '--az', 'a', '--watts', '30000');
  await weft('task', 'run', 'count', ...TINY, '--wait', '--', 'sh', '-c', 'echo counting; seq 3 > $NVCT_RESULTS_DIR/n');
  await weft(
    'function',
    'deploy',
    'shop',
    '--chart',
    packageFile('examples/charts/shop'),
    '--service',
    'front',
    '--port',
    '80',
    '--set',
    'stock=7',
  );
  const apiKey = (await weft('api-key', 'create', 'app', '--role', 'member')).trim();
  const microvms = async () => (await call('GET', '/projects/acme/microvms')).body.items;
  await expect.poll(microvms).toMatchObject([{ name: 'web', status: { ready: true } }]);

  const records = await recordsOf(call);
  for (const plural of Object.keys(kinds))
    expect(Object.keys(records).join(), 'one of each kind').toContain(`/${plural}/`);
  await weft('cluster', 'backup', '--out', 'cluster.backup');
  daemon.child.kill('SIGTERM');
  await daemon.done;
  await stopAllGuests(nodeDir, () => {});

  mkdirSync(out);
  // A daemon makes these anew.
  const pack = [
    '--sparse',
    '--owner=0',
    '--group=0',
    ...['boot', 'jailer', 'log'].map((name) => `--exclude=./${name}`),
    '-C',
    nodeDir,
    '.',
  ];
  await runProgram(['tar', '-czf', join(out, 'node.tar.gz'), ...pack]);
  copyFileSync(join(home, 'cluster.backup'), join(out, 'cluster.backup'));
  copyFileSync(join(appliance.dir, 'keys.json'), join(out, 'cluster-keys.json'));
  copyFileSync(packageFile('examples/cluster.yaml'), join(out, 'cluster.yaml'));

  mkdirSync(join(home, 'prod'));
  copyFileSync(join(out, 'cluster-keys.json'), join(home, 'prod/cluster-keys.json'));
  await weft('cluster', 'init', '-f', join(out, 'cluster.yaml'), '--out', 'prod');
  const releases = await Releases.open(join(home, 'keeper'), {
    bundle: join(home, 'prod/a'),
    image: imageIn(home, '1').dir,
  });
  await releases.stop();
  await runProgram([
    'tar',
    '-czf',
    join(out, 'appliance-host.tar.gz'),
    '--owner=0',
    '--group=0',
    '-C',
    home,
    'prod/a',
    'keeper',
  ]);

  const cluster = await readConfig(join(out, 'cluster.yaml'), clusterFileSchema);
  const expected = { apiKey, records, cluster, release: releases.current };
  writeFileSync(join(out, 'expected.json'), `${JSON.stringify(expected, null, 2)}\n`);
});
