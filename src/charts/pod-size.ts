import { MiB } from '../resources/quantity.js';
import type { ReleasePod } from '../resources/stored-release.js';
import { containersOf, type Placed, type Pod } from './workloads.js';

/** For the kernel and the init, and the kernel's own tables of the rest. */
const GUEST_RAM = { bytes: 96 * MiB, share: 1 / 50 };
/** For a container that requests none, beside others that do. */
const USUAL_RAM = 160 * MiB;

type Resource = 'cpu' | 'memory' | 'ephemeral-storage' | 'nvidia.com/gpu';

function requestOf({ container: { resources } }: Placed, resource: Resource): number | undefined {
  return resources?.requests?.[resource] ?? resources?.limits?.[resource];
}

/** As Kubernetes counts: all that run together, or the largest init container with the sidecars. Undefined if no container says. */
function totalOf(pod: Pod, resource: Resource, otherwise = 0): number | undefined {
  const all = containersOf(pod);
  if (all.every((each) => requestOf(each, resource) === undefined)) return undefined;
  const amounts = (role: Placed['role']): number[] =>
    all.filter((each) => each.role === role).map((each) => requestOf(each, resource) ?? otherwise);
  const sum = (role: Placed['role']): number => amounts(role).reduce((total, each) => total + each, 0);
  return sum('sidecar') + Math.max(sum('main'), ...amounts('init'));
}

export function requestsOf(pod: Pod): ReleasePod['requests'] {
  const [cpu, memory] = [totalOf(pod, 'cpu'), totalOf(pod, 'memory', USUAL_RAM)];
  const onDisk = (pod.spec.volumes ?? []).map(({ emptyDir }) =>
    emptyDir?.medium === 'Memory' ? 0 : (emptyDir?.sizeLimit ?? 0),
  );
  const scratch = Math.max(
    totalOf(pod, 'ephemeral-storage') ?? 0,
    onDisk.reduce((sum, bytes) => sum + bytes, 0),
  );
  const inMebibytes = (bytes: number): number => Math.ceil(bytes / MiB) * MiB;
  return {
    vcpu: cpu === undefined ? undefined : Math.max(1, Math.ceil(Number(cpu.toFixed(3)))),
    ramBytes:
      memory === undefined
        ? undefined
        : inMebibytes(Math.max(128 * MiB, memory * (1 + GUEST_RAM.share) + GUEST_RAM.bytes)),
    // The file system takes some for itself.
    scratchBytes: inMebibytes(1.1 * scratch),
    gpu: totalOf(pod, 'nvidia.com/gpu') ?? 0,
  };
}

export function sizeNotices(pod: Pod): string[] {
  return containersOf(pod).flatMap((each) =>
    (['cpu', 'memory'] as const)
      .filter((resource) => (each.container.resources?.limits?.[resource] ?? 0) > (requestOf(each, resource) ?? 0))
      .map((resource) =>
        pod.describe(
          `${each.at}.resources.limits.${resource}`,
          'a microVM is sized from the requests, and cannot grow',
        ),
      ),
  );
}
