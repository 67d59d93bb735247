// The pods that a chart's workloads stand for.

import type { WeftError } from '../resources/errors.js';
import { type Kube, refusal, titleOf } from './objects.js';
import type { KubeContainer, KubePod } from './pod-schema.js';

type Workload = Kube<'Deployment' | 'StatefulSet' | 'Job' | 'Pod'>;

const DEFAULT_BACKOFF_LIMIT = 6;

export interface Pod {
  name: string;
  hostname: string;
  subdomain: string | undefined;
  labels: Record<string, string>;
  annotations: Record<string, string>;
  spec: KubePod;
  workload: Workload;
  /** Its place among the pods of its workload. */
  ordinal: number;
  restart: 'never' | 'on-failure' | 'always';
  retries?: number | undefined;
  deadlineSeconds: number | undefined;
  /** These take a field of the pod's own spec. */
  refuse(field: string, why: string): WeftError;
  describe(field: string, what: string): string;
}

const RESTARTS = { Always: 'always', OnFailure: 'on-failure', Never: 'never' } as const;

function countOf(workload: Workload): number {
  if (workload.kind === 'Pod') return 1;
  return workload.kind === 'Job'
    ? (workload.spec.completions ?? workload.spec.parallelism ?? 1)
    : (workload.spec.replicas ?? 1);
}

function podOf(workload: Workload, ordinal: number): Pod {
  const { metadata, spec } = workload.kind === 'Pod' ? workload : workload.spec.template;
  const at = workload.kind === 'Pod' ? 'spec' : 'spec.template.spec';
  const name = workload.kind === 'Pod' ? workload.metadata.name : `${workload.metadata.name}-${ordinal}`;
  const pod: Pod = {
    ...{ name, spec, workload, ordinal },
    hostname: spec.hostname ?? name.slice(-63).replace(/^[.-]+/, ''),
    subdomain: spec.subdomain,
    labels: { ...metadata?.labels },
    annotations: { ...metadata?.annotations },
    restart: RESTARTS[spec.restartPolicy ?? 'Always'],
    deadlineSeconds: spec.activeDeadlineSeconds,
    refuse: (field, why) => refusal(workload, `${at}.${field}`, why),
    describe: (field, what) => `${titleOf(workload)}: ${at}.${field}: ${what}`,
  };
  if (workload.kind === 'Pod') return pod;
  if ((workload.kind === 'Job') === (pod.restart === 'always'))
    throw pod.refuse('restartPolicy', workload.kind === 'Job' ? 'must be Never or OnFailure' : 'must be Always');
  if (workload.kind === 'Deployment') return pod;
  if (workload.kind === 'StatefulSet') {
    const labels = {
      ...pod.labels,
      'statefulset.kubernetes.io/pod-name': name,
      'apps.kubernetes.io/pod-index': String(ordinal),
    };
    return { ...pod, labels, subdomain: workload.spec.serviceName };
  }
  const {
    completionMode,
    backoffLimit = DEFAULT_BACKOFF_LIMIT,
    activeDeadlineSeconds = spec.activeDeadlineSeconds,
  } = workload.spec;
  const index = completionMode === 'Indexed' && { 'batch.kubernetes.io/job-completion-index': String(ordinal) };
  const job = workload.metadata.name;
  return {
    ...pod,
    labels: { ...pod.labels, ...index, 'job-name': job, 'batch.kubernetes.io/job-name': job },
    annotations: { ...pod.annotations, ...index },
    restart: 'on-failure',
    retries: backoffLimit,
    deadlineSeconds:
      activeDeadlineSeconds && Math.min(activeDeadlineSeconds, spec.activeDeadlineSeconds ?? activeDeadlineSeconds),
  };
}

export function podsOf(objects: readonly Kube[]): Pod[] {
  return objects.flatMap((object) =>
    object.kind === 'Service' || object.kind === 'ConfigMap' || object.kind === 'Secret'
      ? []
      : Array.from({ length: countOf(object) }, (_, ordinal) => podOf(object, ordinal)),
  );
}

export interface Placed {
  container: KubeContainer;
  role: 'init' | 'sidecar' | 'main';
  /** Its field in the pod's spec. */
  at: string;
}

/** In the order in which they start. */
export function containersOf({ spec: { initContainers = [], containers } }: Pod): Placed[] {
  return [
    ...initContainers.map(
      (container, index): Placed => ({
        container,
        role: container.restartPolicy ? 'sidecar' : 'init',
        at: `initContainers[${index}]`,
      }),
    ),
    ...containers.map((container, index): Placed => ({ container, role: 'main', at: `containers[${index}]` })),
  ];
}

export function portOf(containers: readonly KubeContainer[], port: number | string): number | undefined {
  if (typeof port === 'number') return port;
  return containers.flatMap(({ ports = [] }) => ports).find(({ name }) => name === port)?.containerPort;
}
