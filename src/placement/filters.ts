import { formatSize, MiB } from '../resources/quantity.js';
import type { Amounts, Demand, Request } from './model.js';
import { wattsOf } from './power.js';
import { amountNames, extraDemand, type Site, shortage } from './room.js';

/** Why a host is ruled out, worded to follow a count of hosts. */
type Filter = (site: Site, request: Request) => string | undefined;

function amount(name: keyof Amounts, demand: Demand): string {
  if (name === 'vcpu') return `${demand.vcpu} vCPU`;
  if (name === 'ports') return `${demand.ports} port${demand.ports === 1 ? '' : 's'}`;
  return `${formatSize(demand[name])} of ${name === 'ramBytes' ? 'RAM' : 'scratch'}`;
}

const wrongHardware: Filter = ({ info }, { demand: { gpu, gpuType } }) => {
  if (gpu === 0) return undefined;
  if (info.hypervisor === 'apple-vz') return 'running apple-vz, which cannot pass a GPU through';
  const count = info.cards.filter(({ type }) => type === gpuType).length;
  if (count < gpu) return count === 0 ? `with no ${gpuType}` : `with fewer than ${gpu} ${gpuType} in all`;
  // Two or more cards of an HGX board work only with its NVSwitches, which cannot be shared.
  if (!info.board || gpu === 1 || gpuType?.includes('-mig-')) return undefined;
  if (info.board === 'incomplete') return 'whose HGX board cannot be given whole';
  return gpu < count ? `whose HGX board is given as one card or as all ${count}` : undefined;
};

const tooSmall: Filter = ({ info }, { demand }) => {
  const short = amountNames.find((name) => info.capacity[name] < demand[name]);
  return short && `with less than ${amount(short, demand)} in all`;
};

const noRoomForWeights: Filter = ({ info: { weightCache = 0 }, weights: held }, { weights }) => {
  if (!weights || held.has(weights.key)) return undefined;
  const free = [...held.values()].reduce((left, bytes) => left - bytes, weightCache);
  if (free >= weights.bytes) return undefined;
  const size = formatSize(Math.ceil(weights.bytes / MiB) * MiB);
  return `with less than ${size} of weights.cache ${weightCache < weights.bytes ? 'in all' : 'free'}`;
};

const tooFull: Filter = ({ room, reserved, info }, request) => {
  const { demand } = request;
  const short = shortage(room, extraDemand(request));
  if (!short) return undefined;
  if (reserved) return 'kept for a microVM that has waited longer';
  if (short !== 'gpu') return `with less than ${amount(short, demand)} free`;
  const broken = info.cards.some(({ type, inService }) => type === demand.gpuType && !inService);
  return `with ${demand.gpu === 1 ? 'no' : `fewer than ${demand.gpu}`} free ${demand.gpuType}${broken ? ' (some are out of service)' : ''}`;
};

const overBudget: Filter = ({ feeds }, { demand }) => {
  const watts = feeds.length > 0 ? wattsOf(demand) : 0;
  const short = watts > 0 ? feeds.find(({ left }) => left < watts) : undefined;
  return short && `with less than ${watts} W left in power budget ${short.name}`;
};

// A host is counted under the first filter that rules it out, so the causes that last longest come first.
const filters: Filter[] = [
  ({ info }, { home }) => (home && info.name !== home.host ? 'without its scratch disk' : undefined),
  ({ info }, { volumeHost }) => (volumeHost && info.name !== volumeHost ? 'without its volume' : undefined),
  ({ info }, { leaving }) => (info.name === leaving ? 'that it is leaving' : undefined),
  ({ info }, { az }) => (az !== undefined && info.az !== az ? `outside AZ ${az}` : undefined),
  ({ info }, { azs }) => (azs && !azs.includes(info.az) ? `outside AZ ${azs.join(', ')}` : undefined),
  ({ info }, { among }) => (among && !among.includes(info.name) ? 'not preferred' : undefined),
  ({ info }, { hostSelector }) => {
    const missing = hostSelector && Object.entries(hostSelector).find(([key, value]) => info.labels[key] !== value);
    return missing && `without the label ${missing.join('=')}`;
  },
  ({ info: { capacity } }) =>
    capacity.vcpu > 0 && capacity.ramBytes > 0 ? undefined : 'with no vcpu or ram in its status',
  ({ info }, { plainHostsOnly }) => (plainHostsOnly && info.cards.length > 0 ? 'with GPUs' : undefined),
  wrongHardware,
  tooSmall,
  ({ info }, { replica }) =>
    replica && !info.proxies ? 'with no proxy for replicas or tasks (an old release, or its port is taken)' : undefined,
  ({ info }, { engine, weights }) =>
    (engine || weights) && info.weightCache === undefined ? 'with a release that cannot run models' : undefined,
  ({ info }, { pod }) => (pod && !info.pods ? 'with a release that cannot run charts' : undefined),
  ({ info }, { build }) => (build && !info.builds?.includes(build) ? `with no build of ${build}` : undefined),
  ({ info }, { home }) => (info.cordoned && !home ? 'cordoned' : undefined),
  ({ info }, { home }) => (info.hold && !home ? `under hold ${info.hold}` : undefined),
  ({ info }) => (info.ready ? undefined : 'not ready'),
  noRoomForWeights,
  tooFull,
  overBudget,
];

export function whyNot(site: Site, request: Request): string | undefined {
  for (const filter of filters) {
    const cause = filter(site, request);
    if (cause) return cause;
  }
  return undefined;
}

/** Whether no filter rules a host out. The fullest hosts are asked first, so most fail for room, which is quick to see. */
export function accepting(request: Request): (site: Site) => boolean {
  const demand = extraDemand(request);
  return (site) => !shortage(site.room, demand) && !whyNot(site, request);
}

/** Requests of one shape pass and fail the same filters. */
export function shapeOf({
  demand,
  az,
  azs,
  among,
  hostSelector,
  home,
  leaving,
  plainHostsOnly,
  replica,
  pod,
  engine,
  build,
  weights,
  volumeHost,
}: Request): string {
  return JSON.stringify([
    demand.vcpu,
    demand.ramBytes,
    demand.scratchBytes,
    demand.ports,
    demand.gpu,
    demand.gpuType,
    demand.watts,
    az,
    azs,
    among,
    hostSelector,
    home,
    leaving,
    plainHostsOnly,
    replica,
    pod,
    engine,
    build,
    weights?.key,
    volumeHost,
  ]);
}
