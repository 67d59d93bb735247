// A Service is a name in /etc/hosts for one of its pods. Where its port is not the pod's, the pod's guest passes it on.

import { listSome, WeftError } from '../resources/errors.js';
import { type PodSpec, podAddress } from '../resources/pod.js';
import { type Kube, refusal, titleOf } from './objects.js';
import { containersOf, type Pod, portOf } from './workloads.js';

type Service = Kube<'Service'>;
type ServicePort = NonNullable<Service['spec']['ports']>[number];

/** A Job often has its chart's common labels. It is left out beside pods that can take the calls, as is a pod that lacks a named port. */
function podsBehind({ spec: { selector, clusterIP, ports = [] } }: Service, pods: readonly Pod[]): Pod[] {
  const matching = pods.filter(({ labels }) => Object.entries(selector).every(([key, value]) => labels[key] === value));
  const hasPorts = (pod: Pod): boolean =>
    ports.every(
      ({ targetPort = 0 }) =>
        portOf(
          containersOf(pod).map(({ container }) => container),
          targetPort,
        ) !== undefined,
    );
  const lasting = matching.filter((pod) => pod.restart === 'always' && hasPorts(pod));
  return lasting.length > 0 && clusterIP !== 'None' ? lasting : matching;
}

function targetOf(service: Service, port: ServicePort, pod: Pod): number {
  const target = portOf(
    containersOf(pod).map(({ container }) => container),
    port.targetPort ?? port.port,
  );
  if (target !== undefined) return target;
  throw refusal(
    service,
    `spec.ports[${service.spec.ports?.indexOf(port)}].targetPort`,
    `pod ${pod.name} has no port ${port.targetPort}`,
  );
}

/** The pod that takes a function's calls, and its port for them. */
export function entranceOf(
  services: readonly Service[],
  pods: readonly Pod[],
  name: string,
  port: number,
): { pod: Pod; port: number } {
  const service = services.find(({ metadata }) => metadata.name === name);
  const names =
    listSome(
      services.map(({ metadata }) => metadata.name),
      10,
    ) || 'none';
  if (!service) throw new WeftError('invalid', `it has no Service ${name}; its Services are: ${names}`);
  const ports = (service.spec.ports ?? []).filter(({ protocol }) => protocol !== 'UDP');
  const chosen = ports.find((each) => each.port === port);
  if (!chosen)
    throw refusal(
      service,
      'spec.ports',
      `has no port ${port}; its ports are: ${ports.map((each) => each.port).join(', ') || 'none'}`,
    );
  const pod = podsBehind(service, pods).find(({ restart }) => restart === 'always');
  if (!pod) throw refusal(service, 'spec.selector', 'matches no pod that keeps running');
  return { pod, port: targetOf(service, chosen, pod) };
}

export function forwardsOf(services: readonly Service[], pods: readonly Pod[], pod: Pod): PodSpec['forwards'] {
  const uses = services
    .filter((service) => service.spec.clusterIP !== 'None' && podsBehind(service, pods).includes(pod))
    .flatMap((service) =>
      (service.spec.ports ?? []).map((port, index) => ({
        ...port,
        service,
        index,
        target: targetOf(service, port, pod),
      })),
    );
  const own = [
    ...uses.map(({ target }) => target),
    ...containersOf(pod).flatMap(({ container }) => (container.ports ?? []).map((each) => each.containerPort)),
  ];
  const forwards = new Map<number, number>();
  for (const { service, index, port, target, protocol } of uses.filter((use) => use.port !== use.target)) {
    const refuse = (why: string): WeftError => refusal(service, `spec.ports[${index}].port`, why);
    if (protocol === 'UDP') throw refuse('over UDP it must be the same as its targetPort');
    if (own.includes(port) || (forwards.get(port) ?? target) !== target)
      throw refuse(`pod ${pod.name} uses ${port} for something else: choose another, or the same as targetPort`);
    forwards.set(port, target);
  }
  return [...forwards].map(([port, target]) => ({ port, target }));
}

/** Callers are spread over a Service's pods. A pod that is one of them calls itself. */
export function addressOf(service: Service, pods: readonly Pod[], caller: Pod): string | undefined {
  const behind = podsBehind(service, pods);
  const chosen = behind.includes(caller) ? caller : behind[pods.indexOf(caller) % behind.length];
  return chosen && podAddress(pods.indexOf(chosen));
}

/** The lines of `caller`'s /etc/hosts. */
export function hostsOf(services: readonly Service[], pods: readonly Pod[], caller: Pod, namespace: string): string[] {
  const namesOf = (name: string): string =>
    ['.NS.svc.cluster.local', '.NS.svc', '.NS', ''].map((end) => name + end.replace('NS', namespace)).join(' ');
  const own = pods.flatMap((pod, index) => {
    const names = [pod.subdomain && namesOf(`${pod.hostname}.${pod.subdomain}`), pod === caller && pod.hostname].filter(
      Boolean,
    );
    return names.length > 0 ? `${podAddress(index)} ${names.join(' ')}` : [];
  });
  const named = services.flatMap((service) => {
    const addresses =
      service.spec.clusterIP === 'None'
        ? podsBehind(service, pods).map((pod) => podAddress(pods.indexOf(pod)))
        : [addressOf(service, pods, caller) ?? []].flat();
    return addresses.map((address) => `${address} ${namesOf(service.metadata.name)}`);
  });
  return [
    ...own,
    ...named,
    ...(caller.spec.hostAliases ?? []).map(({ ip, hostnames }) => `${ip} ${hostnames.join(' ')}`),
  ];
}

export function noticesOf(service: Service, pods: readonly Pod[]): string[] {
  const { length } = podsBehind(service, pods);
  if (length === 0) return [`${titleOf(service)}: spec.selector: matches no pod, so its name does not resolve`];
  if (service.spec.clusterIP === 'None') return [];
  const opensLate =
    service.spec.publishNotReadyAddresses &&
    podsBehind(service, pods).some((pod) => forwardsOf([service], pods, pod).length > 0);
  return [
    ...(length > 1 ? [`each caller keeps to one of its ${length} pods`] : []),
    ...(opensLate
      ? ['spec.publishNotReadyAddresses: a port that differs from its targetPort opens only once the pod is ready']
      : []),
  ].map((notice) => `${titleOf(service)}: ${notice}`);
}
