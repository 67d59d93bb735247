// Charts in real guests, from the CLI, against `weft dev --dcs 3`: through DC a's gateway, on the host of b.

import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { Readable } from 'node:stream';
import { beforeAll, expect, it } from 'vitest';
import { packageFile } from '../../src/runtime/files.js';
import { runProgram } from '../../src/runtime/processes.js';
import { provideHelm } from '../../src/toolchain/helm.js';
import { chartOf, core, deployment, job, service, sh } from '../support/charts.js';
import { newUser, startDev } from '../support/cli.js';
import { archiveOf, layer, writeLayout } from '../support/oci.js';
import { programs } from '../support/programs.js';
import { startRegistry } from '../support/registry.js';
import { suiteScope, tempDir } from '../support/scope.js';

const scope = suiteScope();
let helm;
let user;
let dev;

async function weft(...args) {
  const result = await user.weft(...args);
  if (result.code !== 0) throw new Error(result.stderr);
  return result;
}

const microVms = async () => (await dev.client.microvms('default').list()).items;
const invoke = async (name) => (await weft('function', 'invoke', name)).stdout;
const runTask = (name, objects, ...more) =>
  user.weft('task', 'run', name, '--chart', chartOf(scope, objects), '--az', 'b', '--wait', ...more);

beforeAll(async () => {
  helm = await provideHelm();
  user = newUser(scope);
  dev = await startDev(scope, user, { args: ['--dcs', '3'] });
  user.env.WEFT_CONFIG = join(user.home, 'client.yaml');
  const config = { servers: [dev.ready.dcs[0].gateway], caFile: dev.ready.ca, tokenFile: join(dev.dir, 'admin.token') };
  writeFileSync(user.env.WEFT_CONFIG, JSON.stringify(config));
}, 400_000);

it('runs the chart that "helm create" writes', async () => {
  const dir = tempDir(scope);
  for (const args of [
    ['create', 'fresh'],
    ['package', 'fresh'],
  ])
    await runProgram([helm, ...args], { cwd: dir, env: { HOME: dir } });
  const registry = await startRegistry(scope);
  const files = [
    { name: 'bin/httpd', content: readFileSync((await programs()).busybox), mode: 0o755 },
    { name: 'www/index.html', content: 'welcome' },
  ];
  await registry.push(
    writeLayout(tempDir(scope), { layers: [layer(files)], config: { Cmd: ['/bin/httpd', '-f', '-h', '/www'] } }),
    'nginx:1.16.0',
  );
  await weft('registry', 'set', 'own', '--host', registry.host, '--plain-http');
  const options = [
    '--service',
    'site-fresh',
    '--port',
    '80',
    '--az',
    'b',
    '--set',
    `image.repository=${registry.host}/nginx`,
  ];
  const { stderr } = await weft('function', 'deploy', 'site', '--chart', join(dir, 'fresh-0.1.0.tgz'), ...options);
  expect(stderr).toMatch(
    /notice: ServiceAccount\/site-fresh is skipped.*\nnotice: Pod\/site-fresh-test-connection is skipped/,
  );
  expect(await invoke('site')).toBe('welcome');
  await weft('microvm', 'rm', (await microVms())[0].name, '--force');
  await weft('function', 'rm', 'site');
  await expect.poll(microVms).toEqual([]);
});

it('starts a front and its back from zero, keeps them through a restart of the daemon, rolls out new values, and goes to zero', async () => {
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
    '--az',
    'b',
  );
  expect(await microVms()).toEqual([]);
  expect(await invoke('shop')).toBe('hello, we have 3\n');
  const [back, front] = await microVms();
  expect([back, front].map(({ status }) => status.host)).toEqual(['host-b', 'host-b']);
  expect((await weft('microvm', 'logs', back.name)).stdout).toMatch(/response:200/);

  const qemus = dev.qemus('b');
  for (const drill of ['kill', 'revive']) await weft('dev', drill, 'b', '--node');
  await expect.poll(() => invoke('shop').catch(String)).toBe('hello, we have 3\n');
  const inFront = 'hostname; wget -qO- back-0.back.default.svc.cluster.local:9000/stock; ls /www/cgi-bin';
  expect((await weft('microvm', 'exec', front.name, '--', 'sh', '-c', inFront)).stdout).toBe('front-0\n3\nindex.cgi\n');
  expect(dev.qemus('b')).toEqual(qemus);

  await weft('function', 'deploy', 'shop', '--set', 'stock=7', '--wait');
  await expect.poll(() => invoke('shop')).toBe('hello, we have 7\n');
  await weft('function', 'deploy', 'shop', '--idle', '1s');
  await expect.poll(microVms).toEqual([]);
});

it("reaches a server on its pod's own address, with the flavor's driver, and replaces a release that lost a guest unseen", async () => {
  const tool = { name: 'bin/tool', content: '#!/bin/sh\necho driven\n', mode: 0o755 };
  await dev.client.projects.put('weft-system', { spec: {} });
  await dev.client
    .images('weft-system')
    .import('driver', () => Readable.from([archiveOf(scope, { layers: [layer([tool])] })]));
  await dev.client.flavors.put('driven', { spec: { vcpu: 1, ram: '160Mi', driverImage: 'driver' } });
  const web = sh('mkdir /run/sub; /usr/local/bin/tool > /run/index.html; httpd -f -p $(IP):80 -h /run', {
    env: [{ name: 'IP', valueFrom: { fieldRef: { fieldPath: 'status.podIP' } } }],
    readinessProbe: { httpGet: { path: '/sub', port: 80 } },
    volumeMounts: [{ name: 'run', mountPath: '/run' }],
  });
  const bare = core('Pod', 'bare', {
    spec: { restartPolicy: 'Never', terminationGracePeriodSeconds: 1, containers: [sh('sleep 999')] },
  });
  const chart = chartOf(scope, [
    deployment('web', { containers: [web], volumes: [{ name: 'run', emptyDir: {} }] }),
    service('web'),
    bare,
  ]);
  await weft(
    'function',
    'deploy',
    'own',
    '--chart',
    chart,
    '--flavor',
    'driven',
    '--service',
    'web',
    '--port',
    '80',
    '--az',
    'b',
    '--min',
    '1',
  );
  expect(await invoke('own')).toBe('driven\n');

  const before = (await microVms()).map(({ name }) => name);
  const pid = dev.qemus('b')[before[0]];
  await weft('dev', 'kill', 'b', '--node');
  process.kill(pid, 'SIGKILL');
  await weft('dev', 'revive', 'b', '--node');
  await expect.poll(async () => (await microVms()).map(({ name }) => before.includes(name))).toEqual([false, false]);
  await weft('function', 'rm', 'own');
  await expect.poll(microVms).toEqual([]);
});

it('runs a Job as a task, with its log and its results', async () => {
  await weft(
    'task',
    'run',
    'report',
    '--chart',
    packageFile('examples/charts/report'),
    '--set',
    'upTo=3',
    '--az',
    'b',
    '--wait',
  );
  expect((await weft('task', 'logs', 'report')).stdout).toBe('1\n2\n3\n');
  await weft('task', 'results', 'report', join(user.home, 'out'));
  expect(readFileSync(join(user.home, 'out/numbers'), 'utf8')).toBe('1\n2\n3\n');
});

it('gives containers their users, files, secrets, probes and restarts', async () => {
  await dev.client.secrets('default').put('db', { spec: { data: { password: 'from the project' } } });
  const shared = { name: 'shared', mountPath: '/shared' };
  const facts = [
    'echo pid $$$$; id; echo "$URL $EARLY"; od -An -tx1 /keys/blob; cat /etc/one; echo; stat -c %a:%g /keys/blob',
    'touch /new /keys/new 2>&1; grep -E "CapBnd|NoNewPrivs" /proc/self/status; cat /shared/order',
    'until [ $(wc -l < /shared/lives) -ge 2 ]; do sleep 0.2; done',
  ];
  const pod = {
    securityContext: { fsGroup: 50 },
    initContainers: [
      sh('echo first >> /shared/order; [ ! -e /mine ] && touch /mine && [ $(wc -l < /shared/order) = 2 ]', {
        name: 'flaky',
        volumeMounts: [shared],
      }),
      sh('echo >> /shared/lives; echo side >> /shared/side; sleep 999', {
        name: 'side',
        restartPolicy: 'Always',
        volumeMounts: [shared],
        startupProbe: { exec: { command: ['test', '-e', '/shared/side'] }, timeoutSeconds: 30 },
        livenessProbe: { tcpSocket: { port: 1 }, periodSeconds: 1, failureThreshold: 1 },
        lifecycle: { postStart: { exec: { command: ['sh', '-c', 'touch /shared/lives'] } } },
      }),
    ],
    containers: [
      sh(facts.join('\n'), {
        envFrom: [{ configMapRef: { name: 'settings' } }],
        env: [
          { name: 'PW', valueFrom: { secretKeyRef: { name: 'db', key: 'password' } } },
          { name: 'URL', value: 'db://$(PW)' },
        ],
        securityContext: {
          runAsUser: 7,
          runAsGroup: 8,
          readOnlyRootFilesystem: true,
          allowPrivilegeEscalation: false,
          capabilities: { drop: ['ALL'], add: ['KILL'] },
        },
        volumeMounts: [
          shared,
          { name: 'keys', mountPath: '/keys' },
          { name: 'keys', mountPath: '/etc/one', subPath: 'text' },
        ],
      }),
    ],
    volumes: [
      { name: 'shared', emptyDir: {} },
      { name: 'keys', secret: { secretName: 'keys', defaultMode: 0o400 } },
    ],
  };
  const data = [
    core('ConfigMap', 'settings', { data: { EARLY: 'set' } }),
    core('Secret', 'keys', { data: { blob: 'AP8K' }, stringData: { text: 'one' } }),
  ];
  expect(await runTask('facts', [job('facts', pod, { backoffLimit: 1 }), ...data])).toMatchObject({ code: 0 });
  const lines = (await weft('task', 'logs', 'facts')).stdout.trimEnd().split('\n');
  expect(lines.filter((line) => !line.startsWith('weft: '))).toEqual([
    ...['pid 1', 'uid=7 gid=8 groups=8,50', 'db://from the project set', ' 00 ff 0a', 'one', '440:50'],
    ...['touch: /new: Read-only file system', 'touch: /keys/new: Read-only file system'],
    ...['CapBnd:\t0000000000000020', 'NoNewPrivs:\t1', 'first', 'first'],
  ]);
  expect(lines).toContain('weft: container flaky exited with code 1; restarting after 1 s');
  expect(lines).toContain('weft: container side: its livenessProbe has failed');
});

it('ends a task when all its Jobs have, and fails it with any of them', async () => {
  const db = [deployment('db', { containers: [sh('httpd -f -p 80 -h /etc')] }), service('db')];
  const late = job('late', {
    containers: [
      sh(
        'until wget -q db/hostname; do sleep 0.2; done; sleep 3; echo "saw $(cat hostname)"; exit {{ int .Values.code }}',
      ),
    ],
  });
  const quick = job('a', { containers: [sh('true')] });
  const failed = await runTask('fails', [quick, late, ...db], '--set', 'code=5');
  expect(failed.stderr).toMatch(/Errored: pod late-0: the command exited with code 5.*saw db-0/s);
  expect(await runTask('passes', [quick, late], '--set', 'code=0', '--max-run-time', '3s')).toMatchObject({
    code: 1,
    stderr: expect.stringContaining('RunTimeExceeded'),
  });
  expect(await runTask('all', [quick, late, ...db], '--set', 'code=0')).toMatchObject({ code: 0 });
  await expect.poll(microVms).toEqual([]);
});
