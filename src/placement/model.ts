import type { Flavor } from '../resources/flavor.js';
import { type Hold, isWithin } from '../resources/hold.js';
import type { Host } from '../resources/host.js';
import type { MicroVM } from '../resources/microvm.js';
import { parseSize } from '../resources/quantity.js';
import type { Rule } from '../resources/rule.js';
import type { Size } from '../resources/stored.js';

export interface Amounts {
  vcpu: number;
  ramBytes: number;
  scratchBytes: number;
  ports: number;
}

export type Demand = Size & Amounts;

export interface Card {
  type: string;
  address: string;
  numaNode?: number | undefined;
  inService: boolean;
}

export interface HostInfo {
  name: string;
  az: string;
  rack: string | undefined;
  labels: Record<string, string>;
  ready: boolean;
  cordoned: boolean;
  /** The name of a hold that it is under. */
  hold?: string | undefined;
  /** The engines that it has a build of. */
  builds?: string[] | undefined;
  hypervisor: string | undefined;
  /** Whether its release can run replicas. */
  proxies?: boolean;
  /** Whether its release can run the pods of a chart. */
  pods?: boolean;
  /** Its room for weights, in bytes. Undefined if its release cannot run models. */
  weightCache?: number | undefined;
  /** If it is an HGX board: whether all its cards and NVSwitches can go to one guest. */
  board: 'whole' | 'incomplete' | undefined;
  capacity: Amounts;
  cards: Card[];
}

export interface Request {
  id: string;
  demand: Demand;
  az?: string | undefined;
  /** Only hosts of these AZs. */
  azs?: string[] | undefined;
  /** Only these hosts. */
  among?: string[] | undefined;
  hostSelector?: Record<string, string> | undefined;
  /** The host that holds its disk, where it must start, and what it holds there already. */
  home?: { host: string; scratchBytes: number; ports: number } | undefined;
  /** The host that it is moving away from. */
  leaving?: string | undefined;
  plainHostsOnly?: boolean;
  replica?: boolean;
  pod?: boolean | undefined;
  /** Whether it needs an engine key. A host of an older release would start it with none. */
  engine?: boolean | undefined;
  /** The engine that its host must have a build of. */
  build?: string | undefined;
  /** Replicas that have the same `key` share the room for them. */
  weights?: { key: string; bytes: number } | undefined;
  /** The host of its volumes. */
  volumeHost?: string | undefined;
}

/** MicroVMs that are placed all or none. */
export interface Group {
  members: Request[];
  rule?: { name: string; spec: Rule['spec'] } | undefined;
  /** The hosts of those that the rule binds and that are placed already. */
  peers: string[];
}

export interface Spot {
  host: string;
  /** PCI addresses. */
  gpus: string[];
}

export function sizeOf({ vcpu, ram, scratch, gpu = 0, gpuType, watts }: Flavor['spec']): Size {
  return { vcpu, ramBytes: parseSize(ram), scratchBytes: parseSize(scratch), gpu, gpuType, watts };
}

export interface VolumeInfo {
  spec: { size: string };
  status?: { host?: string | undefined } | undefined;
}

/** A volume that has no host yet goes where its microVM does, and takes its room from the same disk. */
export function requestOf(
  id: string,
  { ports = [], az, hostSelector }: Pick<MicroVM['spec'], 'ports' | 'az' | 'hostSelector'>,
  size: Size,
  volumes: readonly VolumeInfo[] = [],
): Request {
  const scratchBytes = volumes.reduce(
    (sum, { spec, status }) => sum + (status?.host ? 0 : parseSize(spec.size)),
    size.scratchBytes,
  );
  const volumeHost = volumes.find(({ status }) => status?.host)?.status?.host;
  return { id, demand: { ...size, scratchBytes, ports: ports.length }, az, hostSelector, volumeHost };
}

/** Of several, the first by name. */
export function holdOn(
  { name, spec: { az, rack } }: Pick<Host, 'name' | 'spec'>,
  holds: readonly Pick<Hold, 'name' | 'spec'>[],
): string | undefined {
  return holds.flatMap((hold) => (isWithin({ name, az, rack }, hold.spec) ? hold.name : [])).sort()[0];
}

/** A host that has never reported has no vCPU. */
export function hostInfoOf(
  { name, labels, spec, status }: Pick<Host, 'name' | 'labels' | 'spec'> & { status: Partial<Host['status']> },
  holds: readonly Pick<Hold, 'name' | 'spec'>[] = [],
): HostInfo {
  const {
    vcpu = 0,
    ram = '0B',
    scratch = '1Pi',
    publishedPorts = { from: 20000, to: 29999 },
    gpus = [],
    phase = 'Ready',
  } = status;

  return {
    name,
    az: spec.az,
    rack: spec.rack,
    labels,
    ready: phase === 'Ready',
    cordoned: spec.cordoned,
    hold: holdOn({ name, spec }, holds),
    builds: spec.engineBuilds && Object.keys(spec.engineBuilds),
    hypervisor: status.hypervisor,
    pods: status.release !== undefined,
    proxies: status.proxyPort !== undefined,
    weightCache: status.weightCache === undefined ? undefined : parseSize(status.weightCache),
    board: !status.nvSwitches ? undefined : status.boardProblem ? 'incomplete' : 'whole',
    capacity: {
      vcpu,
      ramBytes: parseSize(ram),
      scratchBytes: parseSize(scratch),
      ports: publishedPorts.to - publishedPorts.from + 1,
    },
    cards: gpus.map(({ type, address, numaNode, problem, card = address }) => ({
      type,
      address,
      numaNode,
      inService: !problem && !spec.disabledGpus?.some((disabled) => disabled === address || disabled === card),
    })),
  };
}
