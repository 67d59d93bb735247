import type { Amounts, Card, Demand, HostInfo, Request } from './model.js';
import type { Feed } from './power.js';

/** What is left on a host. */
export interface Room extends Amounts {
  /** Free cards, by type. */
  gpus: Readonly<Record<string, number>>;
}

/** A host, as placement fills it. Its parts are replaced and never changed, so copies may share them. */
export interface Site {
  info: HostInfo;
  room: Room;
  freeCards: readonly Card[];
  /** The scratch and ports of microVMs at rest, which waiting will not free. */
  parked: Amounts;
  /** The bytes of each set of weights that its replicas use. */
  weights: ReadonlyMap<string, number>;
  /** Part of it is set aside for a microVM that has waited long. */
  reserved: boolean;
  /** What its microVMs draw. */
  watts: number;
  /** The budgets that it is under. They belong to its fleet, and do change. */
  feeds: readonly Feed[];
}

export const amountNames = ['vcpu', 'ramBytes', 'scratchBytes', 'ports'] as const;

function countCards(cards: readonly Card[]): Record<string, number> {
  const counts: Record<string, number> = Object.create(null);
  for (const { type } of cards) counts[type] = (counts[type] ?? 0) + 1;
  return counts;
}

export function emptySite(info: HostInfo): Site {
  const freeCards = info.cards.filter(({ inService }) => inService);
  const { vcpu, ramBytes, scratchBytes, ports } = info.capacity;
  return {
    info,
    room: { vcpu, ramBytes, scratchBytes, ports, gpus: countCards(freeCards) },
    freeCards,
    parked: { vcpu: 0, ramBytes: 0, scratchBytes: 0, ports: 0 },
    weights: new Map(),
    reserved: false,
    watts: 0,
    feeds: [],
  };
}

export function copyOf({ info, room, freeCards, parked, weights, reserved, watts, feeds }: Site): Site {
  return { info, room, freeCards, parked, weights, reserved, watts, feeds };
}

/** Counts what a microVM holds, whether or not it fits. */
export function charge(
  site: Site,
  { vcpu, ramBytes, scratchBytes, ports }: Amounts,
  gpus: readonly string[],
  watts = 0,
): void {
  const { parked } = site;
  site.watts += watts;
  for (const feed of site.feeds) feed.left -= watts;
  site.room = minus(site.room, { vcpu, ramBytes, scratchBytes, ports, gpu: 0 });
  if (vcpu === 0)
    site.parked = {
      vcpu,
      ramBytes: parked.ramBytes + ramBytes,
      scratchBytes: parked.scratchBytes + scratchBytes,
      ports: parked.ports + ports,
    };
  if (gpus.length === 0) return;
  site.freeCards = site.freeCards.filter(({ address }) => !gpus.includes(address));
  site.room = { ...site.room, gpus: countCards(site.freeCards) };
}

export function holdWeights(site: Site, weights: Request['weights']): void {
  if (weights && site.weights.get(weights.key) !== weights.bytes)
    site.weights = new Map(site.weights).set(weights.key, weights.bytes);
}

/** What a request needs beyond what it already holds. */
export function extraDemand({ demand, home }: Request): Demand {
  if (!home) return demand;
  return {
    ...demand,
    scratchBytes: Math.max(0, demand.scratchBytes - home.scratchBytes),
    ports: Math.max(0, demand.ports - home.ports),
  };
}

/** The first dimension in which `room` is too small. */
export function shortage(room: Room, demand: Demand): keyof Amounts | 'gpu' | undefined {
  if (demand.gpu > 0 && demand.gpu > (room.gpus[demand.gpuType ?? ''] ?? 0)) return 'gpu';
  if (demand.vcpu > 0 && demand.vcpu > room.vcpu) return 'vcpu';
  if (demand.ramBytes > 0 && demand.ramBytes > room.ramBytes) return 'ramBytes';
  if (demand.scratchBytes > 0 && demand.scratchBytes > room.scratchBytes) return 'scratchBytes';
  return demand.ports > 0 && demand.ports > room.ports ? 'ports' : undefined;
}

export function minus(room: Room, { vcpu, ramBytes, scratchBytes, ports, gpu, gpuType = '' }: Demand): Room {
  return {
    vcpu: room.vcpu - vcpu,
    ramBytes: room.ramBytes - ramBytes,
    scratchBytes: room.scratchBytes - scratchBytes,
    ports: room.ports - ports,
    gpus: gpu > 0 ? { ...room.gpus, [gpuType]: Math.max(0, (room.gpus[gpuType] ?? 0) - gpu) } : room.gpus,
  };
}

/** How many times `demand` fits. */
export function timesItFits(room: Room, demand: Demand): number {
  const byGpu = demand.gpu > 0 ? (room.gpus[demand.gpuType ?? ''] ?? 0) / demand.gpu : Number.POSITIVE_INFINITY;
  return Math.max(
    0,
    Math.floor(
      Math.min(byGpu, ...amountNames.filter((name) => demand[name] > 0).map((name) => room[name] / demand[name])),
    ),
  );
}

function byNumaNode({ freeCards }: Site, gpuType: string | undefined): Card[][] {
  const nodes = new Map<number | undefined, Card[]>();
  for (const card of freeCards)
    if (card.type === gpuType) nodes.set(card.numaNode, [...(nodes.get(card.numaNode) ?? []), card]);
  return [...nodes.values()].sort((a, b) => a.length - b.length);
}

export function fitsOneNumaNode(site: Site, { gpu, gpuType }: Demand): boolean {
  return byNumaNode(site, gpuType).some((cards) => cards.length >= gpu);
}

/** From the NUMA node that they fill best, or else from as few nodes as can be. */
export function pickCards(site: Site, { gpu, gpuType }: Demand): Card[] {
  if (gpu === 0) return [];
  const nodes = byNumaNode(site, gpuType);
  return (nodes.find((cards) => cards.length >= gpu) ?? nodes.reverse().flat()).slice(0, gpu);
}
