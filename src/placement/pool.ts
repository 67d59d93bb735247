import { shapeOf, whyNot } from './filters.js';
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

/**
 * Hosts in the order to try them. Room only shrinks while a pool lives, so a host that has refused one kind of request
 * is never asked again, and placing many microVMs takes time in proportion to their number.
 */
export class Pool {
  /** For each GPU type that was asked for, the hosts by rank. A host that changes rank is added anew. */
  readonly #lanes = new Map<
    string | undefined,
    { ranks: number[]; lists: Map<number, Site[]>; rankNow: Map<Site, number> }
  >();
  readonly #cursors = new Map<string, Map<number, number>>();

  constructor(readonly sites: readonly Site[]) {}

  /** Call after a host has lost cards. */
  refile(site: Site): void {
    for (const gpuType of this.#lanes.keys()) this.#file(site, gpuType);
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
    if (!this.#lanes.has(gpuType)) for (const site of this.sites) this.#file(site, gpuType);
    const lane = this.#lanes.get(gpuType);
    const cursors = this.#cursors.get(key) ?? new Map<number, number>();
    this.#cursors.set(key, cursors);
    for (const rank of lane?.ranks.filter((each) => each < belowRank) ?? []) {
      const list = lane?.lists.get(rank) ?? [];
      let cursor = cursors.get(rank) ?? 0;
      for (let at = cursor, site = list[at]; site; site = list[++at]) {
        if (lane?.rankNow.get(site) === rank && accepts(site)) yield site;
        else if (at === cursor) cursors.set(rank, ++cursor);
      }
    }
  }

  /** The hosts that could take `request` alone, best first. */
  *candidates(request: Request): Generator<Site> {
    const { demand } = request;
    const shape = shapeOf(request);
    const fits = (site: Site): boolean => whyNot(site, request) === undefined;
    // One NUMA node counts for more than a tight fit, but is not worth breaking into a whole host for.
    const local = (site: Site): boolean =>
      demand.gpu > 1 && rankOf(site, demand.gpuType) < WHOLE && fitsOneNumaNode(site, demand);
    if (demand.gpu > 1) yield* this.scan(demand.gpuType, `numa ${shape}`, (site) => fits(site) && local(site), WHOLE);
    for (const site of this.scan(demand.gpuType, shape, fits)) if (!local(site)) yield site;
  }

  #file(site: Site, gpuType: string | undefined): void {
    const lane = this.#lanes.get(gpuType) ?? {
      ranks: [],
      lists: new Map<number, Site[]>(),
      rankNow: new Map<Site, number>(),
    };
    this.#lanes.set(gpuType, lane);
    const rank = rankOf(site, gpuType);
    if (lane.rankNow.get(site) === rank) return;
    lane.rankNow.set(site, rank);
    if (!lane.lists.has(rank)) {
      lane.lists.set(rank, []);
      lane.ranks = [...lane.ranks, rank].sort((a, b) => a - b);
    }
    lane.lists.get(rank)?.push(site);
  }
}
