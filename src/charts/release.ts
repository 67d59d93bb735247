// From a rendered chart to the pods of a release. No I/O.

import { listSome, WeftError } from '../resources/errors.js';
import { type Container, type PodSpec, podAddress, podLimits } from '../resources/pod.js';
import { MiB } from '../resources/quantity.js';
import type { Release, ReleasePod } from '../resources/stored-release.js';
import { containerNotices, containerOf, graceMsOf } from './containers.js';
import { type Kube, readObjects, titleOf } from './objects.js';
import { PodData, type Surroundings } from './pod-data.js';
import { requestsOf, sizeNotices } from './pod-size.js';
import { addressOf, entranceOf, forwardsOf, hostsOf, noticesOf } from './services.js';
import { containersOf, type Pod, podsOf, portOf } from './workloads.js';

const MOST_NOTICES = 30;
/** What every host is. */
const PLATFORM = new Map([
  ['kubernetes.io/os', 'linux'],
  ['kubernetes.io/arch', 'amd64'],
]);

export interface Purpose extends Omit<Surroundings, 'objects'> {
  /** Of a function. Without it, the release is a task's. */
  serve?: { service: string; port: number } | undefined;
}

/** Its images are not pinned yet. */
export interface Translation extends Pick<Release, 'serve' | 'notices'> {
  name: string;
  pods: (ReleasePod & { pullSecrets: string[] })[];
  specs: PodSpec[];
}

interface Context extends Surroundings {
  pods: readonly Pod[];
  services: readonly Kube<'Service'>[];
  notices: Set<string>;
}

function givenVariables(pod: Pod, { services, pods }: Context): Container['env'] {
  const links = (pod.spec.enableServiceLinks === false ? [] : services).flatMap((service) => {
    const address = service.spec.clusterIP === 'None' ? undefined : addressOf(service, pods, pod);
    const prefix = service.metadata.name.toUpperCase().replaceAll('-', '_');
    const port = service.spec.ports?.[0]?.port;
    return address && port
      ? [
          { name: `${prefix}_SERVICE_HOST`, value: address },
          { name: `${prefix}_SERVICE_PORT`, value: String(port) },
        ]
      : [];
  });
  const isIndexed = pod.workload.kind === 'Job' && pod.workload.spec.completionMode === 'Indexed';
  return isIndexed ? [...links, { name: 'JOB_COMPLETION_INDEX', value: String(pod.ordinal) }] : links;
}

function checkPod(pod: Pod, images: readonly string[], { objects }: Context): void {
  const all = containersOf(pod);
  const twin = all.find(
    ({ container }, index) => all.findIndex((each) => each.container.name === container.name) < index,
  );
  if (twin) throw pod.refuse(`${twin.at}.name`, 'is given twice');
  for (const {
    container: { resources },
    at,
  } of all) {
    const [request, limit] = [resources?.requests, resources?.limits].map((amounts) => amounts?.['nvidia.com/gpu']);
    if ((request ?? limit) !== (limit ?? request))
      throw pod.refuse(`${at}.resources`, 'the request and the limit of nvidia.com/gpu must be the same');
  }
  if (images.length > podLimits.images)
    throw pod.refuse('containers', `a pod has at most ${podLimits.images} different images`);
  const own =
    pod.spec.imagePullSecrets?.findIndex(({ name }) => objects.some((each) => titleOf(each) === `Secret/${name}`)) ??
    -1;
  if (own >= 0)
    throw pod.refuse(
      `imagePullSecrets[${own}]`,
      "must name one of the project's Secrets, with the keys username and password",
    );
}

/** What is left of `room` after `value`. A small chart can name one long text many times, so this stops as soon as nothing is. */
function roomAfter(value: unknown, room: number): number {
  if (typeof value !== 'object' || value === null) return room - 16 - (typeof value === 'string' ? value.length : 0);
  return Object.values(value).reduce<number>((left, each) => (left < 0 ? left : roomAfter(each, left)), room);
}

function translatePod(
  pod: Pod,
  index: number,
  context: Context,
): { summary: Translation['pods'][number]; spec: PodSpec } {
  const {
    securityContext: { fsGroup, supplementalGroups = [] } = {},
    volumes = [],
    nodeSelector = {},
    imagePullSecrets = [],
  } = pod.spec;
  const all = containersOf(pod);
  const images = [
    ...new Set([...pod.spec.containers, ...all.map(({ container }) => container)].map(({ image }) => image)),
  ];
  checkPod(pod, images, context);
  const address = podAddress(index);
  const data = new PodData(pod, address, context);
  const given = givenVariables(pod, context);
  const spec: PodSpec = {
    hostname: pod.hostname,
    hosts: hostsOf(context.services, context.pods, pod, context.namespace),
    forwards: forwardsOf(context.services, context.pods, pod),
    fsGroup,
    groups: [...supplementalGroups, ...(fsGroup === undefined ? [] : [fsGroup])],
    graceMs: graceMsOf(pod),
    deadlineMs: pod.deadlineSeconds && 1000 * pod.deadlineSeconds,
    retries: pod.retries,
    volumes: volumes.map((volume, at) => data.volume(volume, at)),
    containers: all.map((each) =>
      containerOf(
        pod,
        each,
        { image: images.indexOf(each.container.image), env: [...given, ...data.variables(each)] },
        address,
      ),
    ),
  };
  const notices = [
    ...sizeNotices(pod),
    ...all.flatMap((each) => containerNotices(pod, each)),
    ...(pod.spec.affinity ? [pod.describe('affinity', 'no effect, since all pods share a host')] : []),
    ...(pod.spec.automountServiceAccountToken
      ? [pod.describe('automountServiceAccountToken', 'there is no Kubernetes API')]
      : []),
  ];
  for (const notice of notices) context.notices.add(notice);
  const summary = {
    name: pod.name,
    finite: pod.restart !== 'always',
    job: pod.workload.kind === 'Job',
    requests: requestsOf(pod),
    hostSelector: Object.fromEntries(
      Object.entries(nodeSelector).filter(([key, value]) => PLATFORM.get(key) !== value),
    ),
    graceMs: spec.graceMs,
    images: images.map((name) => ({ name })),
    secrets: data.secrets,
    pullSecrets: imagePullSecrets.map(({ name }) => name),
  };
  return { summary, spec };
}

/** The path of a plain readiness probe on `port`. */
function healthPathOf({ spec: { containers } }: Pod, port: number): string | undefined {
  const probe = containers
    .flatMap((each) => each.readinessProbe?.httpGet ?? [])
    .find((get) => portOf(containers, get.port) === port && !get.httpHeaders);
  return probe && `/${(probe.path ?? '').replace(/^\//, '')}`;
}

export function translate(rendered: string, { serve, ...around }: Purpose): Translation {
  const notices = new Set<string>();
  const objects = readObjects(rendered, around.namespace, notices);
  const services = objects.filter((object) => object.kind === 'Service');
  const found = podsOf(objects);
  if (found.length > podLimits.pods)
    throw new WeftError(
      'invalid',
      `it has ${found.length} pods, and a release has at most ${podLimits.pods}: ${listSome(found.map(({ name }) => name))}`,
    );
  const entrance = serve && entranceOf(services, found, serve.service, serve.port);
  const jobs = found.filter(({ workload }) => workload.kind === 'Job');
  const lead = entrance?.pod ?? jobs[0];
  if (!lead) throw new WeftError('invalid', 'it has no Job, and a task ends when its Jobs do');
  if (!serve && jobs.length > 1)
    notices.add(`the task's log, progress and results are those of pod ${lead.name} alone`);
  const pods = [...found.filter((pod) => pod !== lead), lead];
  for (const notice of services.flatMap((service) => noticesOf(service, pods))) notices.add(notice);
  const translated = pods.map((pod, index) =>
    translatePod(pod, index, { ...around, objects, services, pods, notices }),
  );
  if (roomAfter(translated, 3 * MiB) < 0)
    throw new WeftError('invalid', "its pods' commands, variables and files take more than 3Mi together");
  const more = notices.size - MOST_NOTICES;
  return {
    name: /^# Source: ([\w.-]{1,100})\//m.exec(rendered)?.[1] ?? 'chart',
    pods: translated.map(({ summary }) => summary),
    specs: translated.map(({ spec }) => spec),
    serve: entrance && { port: entrance.port, healthPath: healthPathOf(lead, entrance.port) },
    notices: [...[...notices].slice(0, MOST_NOTICES), ...(more > 0 ? [`and ${more} more`] : [])],
  };
}
