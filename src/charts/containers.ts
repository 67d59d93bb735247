// From a Kubernetes container to what a guest's init runs.

import type { Container, Probe } from '../resources/pod.js';
import { capabilities, type KubeContainer, type KubeProbe } from './pod-schema.js';
import { type Placed, type Pod, portOf } from './workloads.js';

/** A hook has no time limit of its own. */
const POST_START_SECONDS = 3600;

export function graceMsOf({ spec }: Pod): number {
  return 1000 * (spec.terminationGracePeriodSeconds ?? 30);
}

function requestOf({ path = '/', httpHeaders = [] }: NonNullable<KubeProbe['httpGet']>, host: string): string {
  const headers = new Map([
    ['host', `Host: ${host}`],
    ['user-agent', 'User-Agent: kube-probe/weft'],
    ['accept', 'Accept: */*'],
    ['connection', 'Connection: close'],
    ...httpHeaders.map(({ name, value }) => [name.toLowerCase(), `${name}: ${value}`] as const),
  ]);
  return [`GET /${path.replace(/^\//, '')} HTTP/1.1`, ...headers.values(), '', ''].join('\r\n');
}

function probesOf(pod: Pod, { container, at }: Placed, address: string): Container['probes'] {
  const probeOf = (
    field: string,
    probe: KubeProbe | undefined,
    threshold = probe?.failureThreshold || 3,
  ): Probe | undefined => {
    if (!probe) return undefined;
    const { exec, httpGet, tcpSocket, initialDelaySeconds = 0, periodSeconds, timeoutSeconds } = probe;
    const times = {
      delayMs: 1000 * initialDelaySeconds,
      periodMs: 1000 * (periodSeconds || 10),
      timeoutMs: 1000 * (timeoutSeconds || 1),
      threshold,
    };
    if (exec) return { ...times, command: exec.command };
    const named = (httpGet ?? tcpSocket)?.port ?? '';
    const port = portOf([container], named);
    if (port === undefined) throw pod.refuse(`${at}.${field}`, `the container has no port ${named}`);
    return { ...times, port, request: httpGet && requestOf(httpGet, `${address}:${port}`) };
  };
  const { startupProbe, readinessProbe, livenessProbe, lifecycle: { postStart, preStop } = {} } = container;
  const probes = {
    startup: probeOf('startupProbe', startupProbe),
    readiness: probeOf('readinessProbe', readinessProbe, readinessProbe?.successThreshold || 1),
    liveness: probeOf('livenessProbe', livenessProbe),
    postStart: probeOf('lifecycle.postStart', postStart && { ...postStart, timeoutSeconds: POST_START_SECONDS }),
    preStop: probeOf('lifecycle.preStop', preStop && { ...preStop, timeoutSeconds: graceMsOf(pod) / 1000 }),
  };
  return Object.fromEntries(Object.entries(probes).filter(([, probe]) => probe));
}

function droppedBy({ securityContext }: KubeContainer): number[] {
  const { add = [], drop = [] } = securityContext?.privileged ? {} : (securityContext?.capabilities ?? {});
  const has = (list: readonly string[], name: string): boolean => list.includes(name) || list.includes('ALL');
  return capabilities.flatMap((name, number) => (has(drop, name) && !add.includes(name) ? number : []));
}

export function containerOf(
  pod: Pod,
  placed: Placed,
  own: Pick<Container, 'image' | 'env'>,
  address: string,
): Container {
  const { container, role, at } = placed;
  const { name, command, args, workingDir: workdir, volumeMounts = [], securityContext = {} } = container;
  const {
    runAsUser: user,
    runAsGroup: group,
    runAsNonRoot: notRoot,
  } = { ...pod.spec.securityContext, ...securityContext };
  if (notRoot && user === 0) throw pod.refuse(`${at}.securityContext.runAsUser`, 'is root, against runAsNonRoot');
  const volumes = pod.spec.volumes ?? [];
  const mounts = volumeMounts.map(({ name, mountPath: path, subPath = '', readOnly = false }, index) => {
    const volume = volumes.findIndex((each) => each.name === name);
    if (volume < 0) throw pod.refuse(`${at}.volumeMounts[${index}].name`, `the pod has no volume ${name}`);
    return {
      volume,
      path,
      subPath,
      readOnly: readOnly || (volumes[volume]?.configMap ?? volumes[volume]?.secret) !== undefined,
    };
  });
  const restarts = {
    sidecar: 'always',
    init: pod.restart === 'never' ? 'never' : 'on-failure',
    main: pod.restart,
  } as const;
  return {
    ...{ name, role, command, args, workdir, user, group, notRoot, mounts, ...own },
    restart: restarts[role],
    noNewPrivileges: securityContext.allowPrivilegeEscalation === false,
    readOnlyRoot: securityContext.readOnlyRootFilesystem,
    droppedCapabilities: droppedBy(container),
    probes: probesOf(pod, placed, address),
  };
}

export function containerNotices(pod: Pod, { container, at }: Placed): string[] {
  const { seccompProfile } = { ...pod.spec.securityContext, ...container.securityContext };
  return Object.entries({
    imagePullPolicy:
      ['Always', 'Never'].includes(container.imagePullPolicy ?? '') && 'the image is pinned when the chart is rendered',
    terminationMessagePath: container.terminationMessagePath && 'it is not read: see the log',
    terminationMessagePolicy: container.terminationMessagePolicy && 'no message is kept: see the log',
    'securityContext.seccompProfile':
      seccompProfile?.type === 'RuntimeDefault' && 'no calls are filtered: the microVM is the boundary',
  }).flatMap(([field, what]) => (what ? pod.describe(`${at}.${field}`, what) : []));
}
