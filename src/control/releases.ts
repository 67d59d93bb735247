// A rendered chart in the cluster: its admission, and the microVMs that it makes.

import { isDeepStrictEqual } from 'node:util';
import type { State } from '../raft-view/state.js';
import type { ChartStatus } from '../resources/chart.js';
import { invalidField, listSome, WeftError } from '../resources/errors.js';
import { formatSize, GiB, MiB } from '../resources/quantity.js';
import type { Fittings, Size } from '../resources/stored.js';
import type { Release, ReleasePod } from '../resources/stored-release.js';
import type { Template } from '../resources/template.js';
import { randomId } from '../runtime/secrets.js';
import type { Policy, Target } from './commands.js';
import { currentSize } from './flavors.js';
import { pinKey, sourceOf } from './images.js';
import type { Owned } from './owned.js';
import { podTemplate } from './templates.js';

const WITHOUT_FLAVOR: Size & Fittings = { vcpu: 1, ramBytes: 256 * MiB, scratchBytes: GiB, gpu: 0 };

interface ChartSpec extends Pick<Template, 'pullSecret' | 'hostSelector'> {
  chart?: string | undefined;
  values?: object | undefined;
  service?: string | undefined;
  port?: number;
  flavor?: string | undefined;
}

/** Whether the chart need not be rendered again. Its random values then stay as they are. */
export function rendersAlike(spec: ChartSpec, other: ChartSpec | undefined): boolean {
  return (['chart', 'values', 'service', 'port', 'pullSecret'] as const).every((field) =>
    isDeepStrictEqual(spec[field], other?.[field]),
  );
}

export function sizeOfPod(state: State, { requests, flavor }: ReleasePod): Size & Fittings {
  const base = flavor === undefined ? WITHOUT_FLAVOR : currentSize(state, flavor);
  const { vcpu = base.vcpu, ramBytes = base.ramBytes, scratchBytes, gpu } = requests;
  if (gpu > 0 && base.gpu === 0) throw invalidField('spec.flavor', `flavor ${flavor} no longer has a GPU`);
  return {
    vcpu,
    ramBytes,
    scratchBytes: Math.max(scratchBytes, base.scratchBytes),
    gpu,
    driver: base.driver,
    shmBytes: base.shmBytes,
    ...(gpu > 0 && {
      gpuType: base.gpuType,
      watts: base.watts && Math.ceil((base.watts * gpu) / base.gpu),
    }),
  };
}

/** A flavor with GPUs is for the pods that request some, and one without for the others. */
function flavorFor(state: State, { name, requests }: ReleasePod, given: string | undefined): string | undefined {
  if (given !== undefined && currentSize(state, given).gpu > 0 === requests.gpu > 0) return given;
  if (requests.gpu === 0) return undefined;
  const offered = state
    .all('flavors')
    .flatMap(({ row }) => (row.spec.gpu ? row : []))
    .sort((a, b) => (a.spec.gpu ?? 0) - (b.spec.gpu ?? 0) || a.name.localeCompare(b.name));
  if (new Set(offered.map(({ spec }) => spec.gpuType)).size === 1) return offered[0]?.name;
  const names = listSome(
    offered.map((flavor) => flavor.name),
    10,
  );
  throw invalidField(
    'spec.flavor',
    `pod ${name} requests nvidia.com/gpu, so name a flavor with that type of GPU: ${names || 'there is none'}`,
  );
}

/** `kept` is the release of an earlier spec that `rendersAlike`. */
export function admitRelease(
  state: State,
  record: Target & { kind: string; spec: ChartSpec },
  policy: Policy,
  kept?: Release,
): Release {
  const pin = kept ? { release: kept } : policy.pins[pinKey(record)];
  if (pin && 'problem' in pin)
    throw pin.problem.code === 'invalid' ? invalidField('spec.chart', pin.problem.detail) : new WeftError(pin.problem);
  if (!pin || !('release' in pin))
    throw new WeftError('unavailable', 'the record changed while its chart was rendered: try again');
  const { flavor } = record.spec;
  const pods = pin.release.pods.map((pod) => ({
    ...pod,
    flavor: flavorFor(state, pod, flavor),
    images: pod.images.map((image) =>
      kept || image.source
        ? image
        : { ...image, source: sourceOf(state, record, 'spec.chart', image.name, record.project ?? '', policy) },
    ),
  }));
  if (flavor !== undefined && currentSize(state, flavor).gpu > 0 && !pods.some(({ requests }) => requests.gpu > 0))
    throw invalidField('spec.flavor', `flavor ${flavor} has a GPU, but no pod of the chart requests nvidia.com/gpu`);
  return { ...pin.release, pods };
}

export function chartStatusOf(state: State, { chart: { name, digest }, pods, notices }: Release): ChartStatus {
  const sized = pods.map((pod) => {
    const { vcpu, ramBytes, gpu } = sizeOfPod(state, pod);
    return { name: pod.name, vcpu, ram: formatSize(ramBytes), ...(gpu > 0 && { gpu }) };
  });
  return { name, digest, pods: sized, notices };
}

/** The microVMs of one replica or attempt. Without a release, that is `lead` alone. */
export function membersOf(state: State, lead: Owned, release: Release | undefined): Owned[] {
  if (!release) return [lead];
  const { pods, specs } = release;
  const {
    project,
    owner,
    replica,
    spec: { env, hostSelector },
  } = lead;
  const id = randomId();
  return pods.map((pod, index): Owned => {
    const { name, finite, job, images } = pod;
    const own = {
      spec: podTemplate(pod, hostSelector),
      size: sizeOfPod(state, pod),
      source: undefined,
      pod: { release: id, index, count: pods.length, name, finite, job, images, specs },
    };
    if (index === pods.length - 1) return { ...lead, ...own, spec: { ...own.spec, env } };
    // As a task's, it is never launched twice. Only the lead's results are kept.
    const launch = owner?.launch.task ? { task: { resultsBytes: 0 } } : {};
    return {
      ...own,
      project,
      name: `${name.slice(0, 48).replaceAll('.', '-')}-${id.slice(0, 8)}-${index}`,
      owner: owner && { ...owner, launch, azs: owner.azs ?? replica?.azs },
    };
  });
}
