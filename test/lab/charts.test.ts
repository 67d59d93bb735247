// The real helm in a real appliance, with scripted hosts.

import { once } from 'node:events';
import { readFileSync, writeFileSync } from 'node:fs';
import { createServer } from 'node:http';
import { join } from 'node:path';
import { gzipSync } from 'node:zlib';
import { beforeAll, expect, it } from 'vitest';
import { packChart } from '../../src/cli/chart-folder.js';
import { runProgram } from '../../src/runtime/processes.js';
import { provideHelm } from '../../src/toolchain/helm.js';
import { startAppliance } from '../support/appliance.js';
import { chartOf, container, core, deployment, job, service } from '../support/charts.js';
import { writeLayout } from '../support/oci.js';
import { startRegistry } from '../support/registry.js';
import { suiteScope, tempDir, testScope } from '../support/scope.js';
import { addHost } from '../support/scripted-host.js';

const scope = suiteScope();
const card = (n) => ({ type: 'h200', address: `0000:0${n}:00.0`, numaNode: 0 });
const asking = (requests) => ({ containers: [container({ resources: { requests } })] });
const web = [deployment('web'), service('web')];
let helm;
let site;
let hosts;
let functions;

const upload = async (objects, files?) =>
  site.client.uploadChart('acme', await packChart(chartOf(testScope(), objects, files)));
const deploy = (name, chart, more = {}) => functions.put(name, { spec: { chart, service: 'web', port: 80, ...more } });
const podsOf = async (name) =>
  (await site.client.microvms('acme').list()).items.filter(({ status }) => status.owner.endsWith(`/${name}`));
const phasesOf = async (name) => (await podsOf(name)).map(({ status }) => status.phase);

function report(stateOf) {
  for (const host of hosts) Object.assign(host, { stateOf }).obey();
}

beforeAll(async () => {
  helm = await provideHelm();
  site = await startAppliance(scope);
  functions = site.client.functions('acme');
  hosts = [
    await addHost(scope, site, 'host-a', { gpus: [card(1), card(2), card(3)] }),
    await addHost(scope, site, 'host-b', { gpus: [card(1)] }),
  ];
  report(() => ({ phase: 'running', ready: true }));
  await site.client.flavors.put('gpu', { spec: { vcpu: 8, ram: '16Gi', gpu: 1, gpuType: 'h200' } });
}, 400_000);

it.each([
  ['{{ fail "no luck" }}', /spec\.chart: helm: .*no luck/],
  ['{{ range until 99999 }}{{ range until 99999 }}{{ end }}{{ end }}', /did not render it within 10 s/],
  ['{{ len (repeat 2000000000 "x") }}', /ran out of its 384Mi of memory/],
  ['# {{ repeat 2000000 "x" }}\na: b', /renders to more than 1Mi/],
  [deployment('other', { hostPID: true }), /Deployment\/other: spec\.template\.spec\.hostPID/],
  [deployment('other', { containers: [container({ image: 'absent' })] }), /there is no image "absent"/],
  [
    deployment('other', asking({ 'nvidia.com/gpu': 4 })),
    /cannot place other-0 \(8 vCPU, 16Gi, 4 GPU\), web-0 .* on one host/,
  ],
])('refuses a bad chart, and changes nothing (%#)', async (object, message) => {
  const chart = await upload([...web, object]);
  await expect(deploy('bad', chart)).rejects.toThrow(message);
  expect([(await functions.list()).items, await podsOf('bad')]).toEqual([[], []]);
});

it("gives helm no network and none of the appliance's files", async () => {
  let calls = 0;
  const server = createServer((_, response) => response.end(`{"x":${++calls}}`)).listen(0, '127.0.0.1');
  await once(server, 'listening');
  testScope().defer(() => server.close());
  const file = join(tempDir(testScope()), 'schema.json');
  writeFileSync(file, '{}');
  const withSchema = async (schema) =>
    deploy('bad', await upload(web, { 'values.schema.json': JSON.stringify(schema) }));
  await expect(withSchema({ $ref: `http://127.0.0.1:${server.address().port}/` })).rejects.toThrow(/unreachable/);
  await expect(withSchema({ $ref: `file://${file}` })).rejects.toThrow(/no such file/);
  await expect(withSchema({ required: ['size'] })).rejects.toThrow(/size/);
  expect(calls).toBe(0);
  await expect(site.client.uploadChart('acme', Buffer.from('text'))).rejects.toThrow('gzipped tar');
  await expect(deploy('bad', await site.client.uploadChart('acme', gzipSync('text')))).rejects.toThrow('helm: ');
  await expect(deploy('bad', `sha256:${'0'.repeat(64)}`)).rejects.toThrow('no such archive');
});

it('places a release all or none on one host, and replaces it whole when a pod fails', async () => {
  const gpu = asking({ 'nvidia.com/gpu': 1, cpu: 2, memory: '1000Mi' });
  const secret = core('Secret', 'made', { stringData: { key: '{{ randAlphaNum 9 }}-hush' } });
  const back = deployment('back', { ...gpu, volumes: [{ name: 'v', secret: { secretName: 'made' } }] });
  const chart = await upload([deployment('web', gpu), service('web'), back, secret]);
  const { status } = await deploy('pair', chart, { scale: { min: 2 } });
  expect(status.chart.pods).toEqual(['back-0', 'web-0'].map((name) => ({ name, vcpu: 2, ram: '1116Mi', gpu: 1 })));
  await expect.poll(async () => (await phasesOf('pair')).sort()).toEqual(['Pending', 'Pending', 'Running', 'Running']);
  expect(hosts.map(({ assignments }) => assignments.flatMap(({ instance }) => instance.launch.gpus).length)).toEqual([
    2, 0,
  ]);
  expect(JSON.stringify([hosts[0].assignments, await functions.get('pair')])).not.toMatch(/hush|aHVzaA/);

  const running = async () =>
    (await podsOf('pair')).flatMap(({ name, status }) => (status.phase === 'Running' ? name : []));
  const before = await running();
  await deploy('pair', chart, { scale: { min: 1 } });
  await expect.poll(() => phasesOf('pair')).toEqual(['Running', 'Running']);
  expect(await running()).toEqual(before);

  const doomed = hosts[0].assignments.find(({ instance }) => instance.launch.pod.index === 0).uid;
  report(({ uid }) =>
    uid === doomed ? { phase: 'failed', reason: 'kernel panic' } : { phase: 'running', ready: true },
  );
  await expect.poll(async () => (await running()).filter((name) => !before.includes(name)).length).toBe(2);
  await expect.poll(() => phasesOf('pair')).toEqual(['Running', 'Running']);

  await site.client.hosts.drain('host-a');
  await expect.poll(() => hosts[0].assignments).toEqual([]);
  await site.client.hosts.uncordon('host-a');
  await functions.delete('pair');
  await expect.poll(() => podsOf('pair')).toEqual([]);
});

it("counts a task's pods in its quota, and retries all of them when one fails", async () => {
  const tasks = site.client.tasks('acme');
  await site.client.projects.put('acme', { spec: { quota: { microvms: 2 } } });
  await tasks.put('jobs', { spec: { chart: await upload([job('a'), job('b'), deployment('db')]), retries: 1 } });
  await expect.poll(async () => (await tasks.get('jobs')).status.reason).toMatch(/quota .* would use 3/);
  report(({ instance }) =>
    instance.launch.hostname.startsWith('b-0')
      ? { phase: 'exited', exitCode: 3, console: ['oops'] }
      : { phase: 'running' },
  );
  await site.client.projects.put('acme', { spec: {} });
  await expect
    .poll(async () => (await tasks.get('jobs')).status)
    .toMatchObject({
      phase: 'Errored',
      attempt: 2,
      chart: { name: 'made' },
      exitCode: 3,
      console: ['oops'],
      reason: 'pod b-0: the command exited with code 3',
    });
  await tasks.delete('jobs');
  await expect.poll(() => podsOf('jobs')).toEqual([]);
});

it('takes a chart and its images from a registry, with a password, and keeps to what it has pinned', async () => {
  const own = testScope();
  const registry = await startRegistry(own, { users: { ci: 'letmein' } });
  const digest = await registry.push(writeLayout(tempDir(own), { layers: [] }), 'app:1');
  const [home, url] = [tempDir(own), `oci://${registry.host}/charts`];
  const push = async (objects) => {
    const run = (...args) => runProgram([helm, ...args], { cwd: home, env: { HOME: home } });
    await run('package', chartOf(own, objects));
    await run('push', 'made-1.0.0.tgz', url, '--plain-http', '--username', 'ci', '--password', 'letmein');
    return readFileSync(join(home, 'made-1.0.0.tgz'));
  };
  await push([deployment('web', { containers: [container({ image: `${registry.host}/app:1` })] }), service('web')]);
  const chart = `${url}/made:1.0.0`;
  await site.client.registries.put('own', { spec: { host: registry.host, plainHttp: true } });
  await expect(deploy('far', chart)).rejects.toThrow(/spec\.chart: /);
  await site.client.secrets('acme').put('login', { spec: { data: { username: 'ci', password: 'letmein' } } });
  await expect(deploy('far', `oci://${registry.host}/app:1`, { pullSecret: 'login' })).rejects.toThrow('no Helm chart');
  report(() => ({ phase: 'running', ready: true }));
  const first = await deploy('far', chart, { pullSecret: 'login', scale: { min: 1 } });
  await expect
    .poll(() =>
      hosts.flatMap(({ assignments }) =>
        assignments.map(({ instance }) => instance.launch.pod.images[0].source.digest),
      ),
    )
    .toEqual([digest]);
  await expect(site.client.secrets('acme').delete('login')).rejects.toThrow('function acme/far');

  await push(['{{ fail "replaced" }}']);
  expect((await deploy('far', chart, { pullSecret: 'login', values: { a: 1 } })).status.chart).toEqual(
    first.status.chart,
  );
  expect((await functions.rollback('far')).spec).toEqual(first.spec);
});
