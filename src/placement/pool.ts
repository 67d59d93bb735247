import { accepting, shapeOf } from './filters.js';
import type { Request } from './model.js';
import { fitsOneNumaNode, type Site } from './room.js';

/** A host whose cards are all free ranks from here up, behind every host that is partly taken. */
const WHOLE = 1000;
const SMALL_POOL = 32;

/**
 * Lower is better. GPU work takes the host with the fewest free cards, so that whole hosts stay whole. Other work takes
 * a host without GPUs, and failing that the one whose free cards it strands the fewest of.
 */
export function rankOf({ info, room, freeCards }: Site, gpuType: string | undefined): number {
  if (gpuType === undefined) return info.cards.length === 0 ? 0 : 1 + freeCards.length;
  const free = room.gpus[gpuType] ?? 0;
  return free > 0 && freeCards.length === info.cards.length ? WHOLE + free : free;
}

/** The first host of the lowest rank that takes `request`. */
export function bestOf(sites: readonly Site[], request: Request): Site | undefined {
  const fits = accepting(request);
  let best: Site | undefined;
  let bestRank = Number.POSITIVE_INFINITY;
  for (const site of sites) {
    const rank = rankOf(site, request.demand.gpuType);
    if (rank >= bestRank || !fits(site)) continue;
    if (rank === 0) return site;
    best = site;
    bestRank = rank;
  }
  return best;
}

/** The hosts by rank. One that changes rank is added anew, and never returns to a rank that it has left. */
interface Lane {
  ranks: number[];
  lists: Map<number, Site[]>;
}

function file(lane: Lane, site: Site, rank: number): void {
  const list = lane.lists.get(rank);
  if (list) list.push(site);
  else {
    lane.lists.set(rank, [site]);
    lane.ranks = [...lane.ranks, rank].sort((a, b) => a - b);
  }
}

/**
 * Hosts in the order to try them. Room only shrinks while a pool lives, so a host that has refused one kind of request
 * is never asked again, and placing many microVMs takes time in proportion to their number.
 */
export class Pool {
  /** One for each GPU type that was asked for. */
  readonly #lanes = new Map<string | undefined, Lane>();
  readonly #cursors = new Map<string, Map<number, number>>();

  constructor(readonly sites: readonly Site[]) {}

  /** Call after a host has lost cards. */
  refile(site: Site, before: Site): void {
    for (const [gpuType, lane] of this.#lanes) {
      const rank = rankOf(site, gpuType);
      if (rank !== rankOf(before, gpuType)) file(lane, site, rank);
    }
  }

  /** The hosts that `accepts`, best first. `key` must name that test, which may never turn from false to true. */
  *scan(
    gpuType: string | undefined,
    key: string,
    accepts: (site: Site) => boolean,
    belowRank = Number.POSITIVE_INFINITY,
  ): Generator<Site> {
    if (this.sites.length <= SMALL_POOL) {
      const ranked = this.sites.map((site) => ({ site, rank: rankOf(site, gpuType) })).sort((a, b) => a.rank - b.rank);
      for (const { site, rank } of ranked) if (rank < belowRank && accepts(site)) yield site;
      return;
    }
    const lane = this.#laneOf(gpuType);
    const cursors = this.#cursors.get(key) ?? new Map<number, number>();
    this.#cursors.set(key, cursors);
    for (const rank of lane.ranks.filter((each) => each < belowRank)) {
      const list = lane.lists.get(rank) ?? [];
      const next = (from: number): number => {
        let at = from;
        for (let site = list[at]; site && !(rankOf(site, gpuType) === rank && accepts(site)); ) site = list[++at];
        return at;
      };
      let at = next(cursors.get(rank) ?? 0);
      cursors.set(rank, at);
      for (let site = list[at]; site; site = list[at]) {
        yield site;
        at = next(at + 1);
      }
    }
  }

  /** The hosts that could take `request` alone, best first. */
  *candidates(request: Request): Generator<Site> {
    const { demand } = request;
    const shape = shapeOf(request);
    const fits = accepting(request);
    // One NUMA node counts for more than a tight fit, but is not worth breaking into a whole host for.
    const local = (site: Site): boolean =>
      demand.gpu > 1 && rankOf(site, demand.gpuType) < WHOLE && fitsOneNumaNode(site, demand);
    if (demand.gpu > 1) yield* this.scan(demand.gpuType, `numa ${shape}`, (site) => fits(site) && local(site), WHOLE);
    for (const site of this.scan(demand.gpuType, shape, fits)) if (!local(site)) yield site;
  }

  #laneOf(gpuType: string | undefined): Lane {
    const known = this.#lanes.get(gpuType);
    if (known) return known;
    const lane: Lane = { ranks: [], lists: new Map() };
    for (const site of this.sites) file(lane, site, rankOf(site, gpuType));
    this.#lanes.set(gpuType, lane);
    return lane;
  }
}
