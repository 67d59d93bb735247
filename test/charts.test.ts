// What becomes of a rendered chart. test/lab/charts.test.ts has helm itself, and chart-guests.test.ts the guests.

import { execFileSync } from 'node:child_process';
import { symlinkSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, it } from 'vitest';
import { translate } from '../src/charts/release.js';
import { packChart } from '../src/cli/chart-folder.js';
import { chartOf } from '../src/cli/commands/charts.js';
import { specToDeploy } from '../src/cli/commands/function-spec.js';
import { readManifests } from '../src/cli/manifests.js';
import { MiB } from '../src/resources/quantity.js';
import { expand } from '../src/vmm/pod-setup.js';
import { chartOf as chartFolder, container, core, deployment, job, rendered, service } from './support/charts.js';
import { tempDir, testScope } from './support/scope.js';

const around = { namespace: 'acme', secrets: new Map([['db', ['password']]]) };
const asTask = (...objects) => translate(rendered(objects), around);
const asFunction = (...objects) => translate(rendered(objects), { ...around, serve: { service: 'web', port: 80 } });
const withPod = (pod) => [deployment('web', pod), service('web')];
const withContainer = (more) => withPod({ containers: [container(more)] });
const POD = 'Deployment/web: spec.template.spec';

it.each([
  [
    [...withPod({}), { apiVersion: 'networking.k8s.io/v1', kind: 'Ingress', metadata: { name: 'in' } }],
    'Ingress/in: kind: there is no Kubernetes API',
  ],
  [
    [{ ...job('up'), metadata: { name: 'up', annotations: { 'helm.sh/hook': 'test,pre-install' } } }],
    'Job/up: metadata.annotations["helm.sh/hook"]',
  ],
  [withPod({ hostNetwork: true }), `${POD}.hostNetwork: Weft can honour only false`],
  [
    withPod({ volumes: [{ name: 'v', hostPath: { path: '/' } }] }),
    `${POD}.volumes[0].hostPath: Weft cannot honour this field`,
  ],
  [
    withPod({ volumes: [{ name: 'v', persistentVolumeClaim: { claimName: 'c' } }] }),
    `${POD}.volumes[0].persistentVolumeClaim`,
  ],
  [
    withPod({ volumes: [{ name: 'v', configMap: { name: 'gone' } }] }),
    `${POD}.volumes[0]: the chart has no ConfigMap gone`,
  ],
  [
    withPod({
      affinity: { podAntiAffinity: { requiredDuringSchedulingIgnoredDuringExecution: [{ topologyKey: 'h' }] } },
    }),
    `${POD}.affinity.podAntiAffinity.required`,
  ],
  [withPod({ containers: [container(), container()] }), `${POD}.containers[1].name: is given twice`],
  [
    withContainer({ resources: { limits: { 'amd.com/gpu': 1 } } }),
    `${POD}.containers[0].resources.limits["amd.com/gpu"]`,
  ],
  [withContainer({ resources: { requests: { memory: '1GB' } } }), 'memory: must be a quantity'],
  [withContainer({ ports: [{ containerPort: 80, hostPort: 80 }] }), 'ports[0].hostPort'],
  [withContainer({ readinessProbe: { grpc: { port: 80 } } }), 'readinessProbe.grpc'],
  [withContainer({ livenessProbe: { tcpSocket: { port: 'nope' } } }), 'livenessProbe: the container has no port nope'],
  [
    withContainer({ volumeMounts: [{ name: 'v', mountPath: '/v', subPath: '../x' }] }),
    'subPath: must be a relative path',
  ],
  [
    withContainer({ env: [{ name: 'N', valueFrom: { fieldRef: { fieldPath: 'spec.nodeName' } } }] }),
    'fieldRef.fieldPath: Weft has no',
  ],
  [
    withContainer({ env: [{ name: 'N', valueFrom: { secretKeyRef: { name: 'db', key: 'pw' } } }] }),
    'db has no key "pw"; its keys are: password',
  ],
  [
    [deployment('web'), service('web', [{ port: 80 }], { type: 'LoadBalancer' })],
    'Service/web: spec.type: Weft can honour only ClusterIP',
  ],
  [[deployment('web'), service('web', [{ port: 81 }])], 'Service/web: spec.ports: has no port 80; its ports are: 81'],
  [
    [
      deployment('web'),
      service('web', [
        { port: 80, targetPort: 81 },
        { port: 81, targetPort: 82 },
      ]),
    ],
    'spec.ports[1].port: pod web-0 uses 81 for something else',
  ],
  [[deployment('web'), service('api')], 'it has no Service web; its Services are: api'],
  [[job('web'), service('web')], 'matches no pod that keeps running'],
  [[...withPod({}), service('web')], 'Service/web: metadata.name: is given twice'],
  [[...withPod({}), deployment('more', {}, { replicas: 12 })], 'it has 13 pods'],
  [[...withPod({}), job('j', {}, { completions: 3 })], 'Job/j: spec.completions'],
  [[{ ...deployment('web'), metadata: { name: 'web', namespace: 'other' } }], 'metadata.namespace'],
  [
    [{ ...deployment('web', {}, { volumeClaimTemplates: [{ metadata: { name: 'c' } }] }), kind: 'StatefulSet' }],
    'StatefulSet/web: spec.volumeClaimTemplates',
  ],
  [Array.from({ length: 301 }, (_, n) => core('ConfigMap', `c${n}`, {})), 'more than 300 objects'],
  [withPod({ volumes: [{ name: 'v', csi: {} }] }), 'volumes[0].csi'],
  [
    withContainer({ resources: { requests: { 'nvidia.com/gpu': 0 }, limits: { 'nvidia.com/gpu': 1 } } }),
    'must be the same',
  ],
  [
    [deployment('web', { containers: [container({ args: ['x'.repeat(300_000)] })] }, { replicas: 12 }), service('web')],
    'more than 3Mi together',
  ],
  [['a: ['], 'is not valid YAML'],
  [['a: 1'], 'no kind'],
])('refuses, by object and field (%#)', (objects, message) => {
  expect(() => asFunction(...objects)).toThrow(message);
});

it('names every flaw at once, and refuses a task without a Job', () => {
  expect(() => asFunction(core('PersistentVolumeClaim', 'a', {}), core('Namespace', 'b', {}))).toThrow(
    /Claim\/a: .*\n {2}Namespace\/b: /,
  );
  expect(() => asTask(deployment('web'))).toThrow('it has no Job');
});

it('says what it skips, and what has no effect', () => {
  const test = {
    ...core('Pod', 'try', { spec: { hostPID: true } }),
    metadata: { name: 'try', annotations: { 'helm.sh/hook': 'test' } },
  };
  const limited = container({ resources: { requests: { memory: '1Gi' }, limits: { memory: '2Gi' } } });
  const web = deployment(
    'web',
    { containers: [limited], affinity: {}, nodeSelector: null },
    { replicas: 2, strategy: { type: 'Recreate' } },
  );
  expect(asFunction(core('ServiceAccount', 'sa', {}), test, web, service('web')).notices).toEqual([
    'ServiceAccount/sa is skipped: there is no Kubernetes API',
    'Pod/try is skipped: it is a test hook',
    expect.stringContaining('Deployment/web: spec.strategy: no effect'),
    'Service/web: each caller keeps to one of its 2 pods',
    expect.stringContaining(`${POD}.containers[0].resources.limits.memory`),
  ]);
});

it('names the fields of a container and of a Service that it cannot keep to', () => {
  const web = deployment('web', {
    containers: [container({ imagePullPolicy: 'Never', terminationMessagePolicy: 'FallbackToLogsOnError' })],
  });
  const early = service('web');
  Object.assign(early.spec, { publishNotReadyAddresses: true, ports: [{ port: 80, targetPort: 8080 }] });
  expect(asFunction(web, early).notices).toEqual([
    expect.stringContaining('Service/web: spec.publishNotReadyAddresses'),
    expect.stringContaining(`${POD}.containers[0].imagePullPolicy`),
    expect.stringContaining(`${POD}.containers[0].terminationMessagePolicy`),
  ]);
});

it('sizes a pod as Kubernetes counts its requests, with room for its kernel', () => {
  const asking = (name, cpu, memory, more = {}) =>
    container({ name, resources: { requests: { cpu, memory } }, ...more });
  const pod = {
    initContainers: [asking('side', '100m', '100Mi', { restartPolicy: 'Always' }), asking('init', 2, '1Mi')],
    containers: [
      asking('a', '200m', '400Mi'),
      container({ name: 'b', resources: { limits: { memory: '500Mi', 'nvidia.com/gpu': '2' } } }),
    ],
    volumes: [{ name: 'v', emptyDir: { sizeLimit: '10000Mi' } }],
    nodeSelector: { 'kubernetes.io/os': 'linux', fabric: 'ib' },
  };
  expect(asFunction(...withPod(pod)).pods).toMatchObject([
    {
      requests: { vcpu: 3, ramBytes: (1020 + 96) * MiB, gpu: 2, scratchBytes: expect.closeTo(11_000 * MiB, -7) },
      hostSelector: { fabric: 'ib' },
    },
  ]);
  expect(asTask(job('j')).pods[0].requests).toEqual({ gpu: 0, scratchBytes: 0 });
});

it('puts the pod behind the Service last, and gives each pod the names of all', () => {
  const db = { ...deployment('db', {}, { replicas: 2, serviceName: 'db' }), kind: 'StatefulSet' };
  const probed = container({
    ports: [{ name: 'http', containerPort: 8080 }],
    readinessProbe: { httpGet: { path: '/up', port: 'http' } },
  });
  const { pods, specs, serve } = asFunction(
    deployment('web', { containers: [probed] }),
    service('web', [{ port: 80, targetPort: 'http' }]),
    db,
    service('db', [], { clusterIP: 'None' }),
  );
  expect(pods.map(({ name }) => name)).toEqual(['db-0', 'db-1', 'web-0']);
  expect(serve).toEqual({ port: 8080, healthPath: '/up' });
  expect(specs.map(({ forwards }) => forwards)).toEqual([[], [], [{ port: 80, target: 8080 }]]);
  expect(specs[2].hosts.map((line) => line.replace(/ \S*\.acme\S*/g, ''))).toEqual([
    '198.19.255.1 db-0.db',
    '198.19.255.2 db-1.db',
    '198.19.255.3 web-0',
    '198.19.255.3 web',
    '198.19.255.1 db',
    '198.19.255.2 db',
  ]);
});

it("reads YAML as Kubernetes does, and leaves the project's secrets to be read at boot", () => {
  const map =
    'apiVersion: v1\nkind: ConfigMap\nmetadata: {name: c}\ndata:\n  day: 2026-01-02\n  at: 12:30\n  none:\n  y: "1"';
  const env = [{ name: 'PW', valueFrom: { secretKeyRef: { name: 'db', key: 'password' } } }];
  const { pods, specs } = asTask(
    map,
    job('j', { containers: [container({ envFrom: [{ configMapRef: { name: 'c' } }], env })] }),
  );
  expect(specs[0].containers[0].env).toEqual([
    { name: 'day', value: '2026-01-02' },
    { name: 'at', value: '12:30' },
    { name: 'none', value: '' },
    { name: 'y', value: '1' },
    { name: 'PW', secret: 0 },
  ]);
  expect(pods[0].secrets).toEqual([{ name: 'db', key: 'password' }]);
  expect(expand('$(A) $$(A) $(B) $A $(date +$(A))', new Map([['A', '$(A)!']]))).toBe(
    '$(A)! $(A) $(B) $A $(date +$(A)!)',
  );
});

it("takes what templates leave empty, and keeps a Job with a Service's labels from behind it", () => {
  const named = container({ workingDir: '', ports: [{ name: 'http', containerPort: 8080 }] });
  const migrate = `kind: Job
apiVersion: batch/v1
metadata: {name: m}
spec: {template: {metadata: {labels: {app: web}}, spec: {restartPolicy: Never, priorityClassName: "", containers: [{name: m, image: busybox, args: [., e1, null]}]}}}`;
  const { specs } = asFunction(migrate, {
    kind: 'List',
    items: [deployment('web', { containers: [named] }), service('web', [{ port: 80, targetPort: 'http' }])],
  });
  expect(specs[0]).toMatchObject({ forwards: [], containers: [{ args: ['.', 'e1', ''] }] });
  expect(specs[0].hosts.at(-1)).toMatch(/^198\.19\.255\.2 web\./);
});

it('packs a folder as helm does', async () => {
  const files = {
    '.helmignore': '# not these\n*.bak\n/top\nbuild/\n',
    'a/x.bak': '',
    top: '',
    'a/top': '',
    'a/build/x': '',
    build: '',
    'templates/.swp': '',
  };
  const dir = chartFolder(testScope(), [], files);
  symlinkSync('../build', join(dir, 'templates/linked.yaml'));
  const listing = execFileSync('tar', ['-tzv'], { input: await packChart(dir), encoding: 'utf8' });
  expect(listing.match(/(?<=^-.* chart\/).*/gm)).toEqual([
    '.helmignore',
    'Chart.yaml',
    'a/top',
    'build',
    'templates/all.yaml',
    'templates/linked.yaml',
  ]);
});

describe('values', () => {
  const written = (name, text) => {
    const path = join(tempDir(testScope()), name);
    writeFileSync(path, text);
    return path;
  };

  it('are merged and typed as by helm, over those that a function has', async () => {
    const options = {
      values: [written('v.yaml', 'a: {b: no, c: [1]}')],
      set: { 'a.d\\.e': '7', f: 'null', g: '1.10' },
      setString: { h: 'true' },
    };
    const old = specToDeploy(undefined, { service: 's', port: 80 }, [], {
      chart: 'oci://r.example/c:1',
      values: { a: { z: 1 } },
    });
    expect(specToDeploy(old, {}, [], await chartOf(options)).values).toEqual({
      a: { z: 1, b: false, c: [1], 'd.e': 7 },
      f: null,
      g: '1.10',
      h: 'true',
    });
    expect(specToDeploy(old, { image: 'busybox', flavor: 'tiny' }, [])).not.toHaveProperty('chart');
    expect(() => specToDeploy(old, { env: { A: 'b' } }, [])).toThrow('env: does not go with a chart');
  });

  it.each([
    [
      'm.yaml',
      'kind: Task\nname: t\nspec:\n  chart: oci://r.example/c:1\n  values: {n: 2, up: false, off: no, text: "2", gone: null, list: [1.5, a]}',
    ],
    [
      'm.json',
      '[{"kind":"Task","name":"t","spec":{"chart":"oci://r.example/c:1","values":{"n":2,"up":false,"off":false,"text":"2","gone":null,"list":[1.5,"a"]}}}]',
    ],
  ])('keep their types in the manifest %s', async (name, text) => {
    const [{ spec }] = await readManifests([written(name, text)], 'acme', MiB);
    expect(spec.values).toEqual({ n: 2, up: false, off: false, text: '2', gone: null, list: [1.5, 'a'] });
  });
});
