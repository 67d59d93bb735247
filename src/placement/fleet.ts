import { isWithin } from '../resources/hold.js';
import type { Level } from '../resources/rule.js';
import type { Demand, HostInfo, Request, Spot } from './model.js';
import { bestOf, Pool } from './pool.js';
import { type Budget, wattsOf } from './power.js';
import { charge, copyOf, emptySite, pickCards, type Site } from './room.js';

/** A rack belongs to its AZ. The hosts of an AZ that name no rack count as one rack. */
export function domainOf({ info }: { info: Pick<HostInfo, 'name' | 'az' | 'rack'> }, level: Level): string {
  return level === 'host' ? info.name : level === 'az' ? info.az : `${info.az}/${info.rack ?? ''}`;
}

function freeShare({ info, room }: Site): number {
  return room.vcpu / (info.capacity.vcpu || 1) + room.ramBytes / (info.capacity.ramBytes || 1);
}

export function byFullness(a: Site, b: Site): number {
  return freeShare(a) - freeShare(b) || (a.info.name < b.info.name ? -1 : 1);
}

function withFeeds(sites: readonly Site[], budgets: readonly Budget[]): Site[] {
  const byAz = new Map<string, (Budget & { left: number })[]>();
  for (const { name, spec } of budgets)
    byAz.set(spec.az, [...(byAz.get(spec.az) ?? []), { name, spec, left: spec.watts }]);
  return sites.map((lent) => {
    const site = copyOf(lent);
    site.feeds = byAz.get(site.info.az)?.filter(({ spec }) => isWithin(site.info, spec)) ?? [];
    for (const feed of site.feeds) feed.left -= site.watts;
    return site;
  });
}

/** The hosts and what is left on them, for one run of decisions. Charge what is held first, then place. */
export class Fleet {
  /** Searches that hit their limit. Pools remember only that they failed. */
  readonly undecided = new Set<string>();
  readonly #domains = new Map<Level, Map<string, Pool>>();
  #all: Pool | undefined;
  #byName: Map<string, Site> | undefined;
  #sites: readonly Site[];
  /** While its sites are still the lender's: its own copy of one, by the original. */
  #copies: Map<Site, Site> | undefined;

  constructor(
    sites: readonly Site[],
    private readonly order: 'fullest first' | 'as given' = 'fullest first',
    private readonly budgets: readonly Budget[] = [],
  ) {
    this.#sites = budgets.length > 0 ? withFeeds(sites, budgets) : sites;
  }

  /** Over sites that are in order, and that neither it nor the lender may change. It copies them only if it has to. */
  static borrowing(sites: readonly Site[], budgets: readonly Budget[]): Fleet {
    const fleet = new Fleet(sites, 'as given', budgets);
    if (budgets.length === 0) fleet.#copies = new Map();
    return fleet;
  }

  /**
   * The first of `all.candidates`, if it can be had without copying and ranking every host. That holds for a borrowing
   * fleet's first request, which is often its only one.
   */
  quickPick(request: Request): Site | undefined {
    if (this.#copies?.size !== 0 || request.demand.gpu > 1) return undefined;
    const best = bestOf(this.#sites, request);
    return best && this.#copies.set(best, copyOf(best)).get(best);
  }

  private get sites(): readonly Site[] {
    const copies = this.#copies;
    if (copies) this.#sites = this.#sites.map((site) => copies.get(site) ?? copyOf(site));
    this.#copies = undefined;
    return this.#sites;
  }

  site(name: string): Site | undefined {
    this.#byName ??= new Map(this.sites.map((site) => [site.info.name, site]));
    return this.#byName.get(name);
  }

  /** Among hosts of one rank the fullest comes first, which keeps others free for big guests. */
  get all(): Pool {
    this.#all ??= new Pool(this.order === 'as given' ? this.sites : this.sites.toSorted(byFullness));
    return this.#all;
  }

  /** A pool for each AZ, rack or host. */
  domains(level: Level): Map<string, Pool> {
    let pools = this.#domains.get(level);
    if (!pools) {
      const members = new Map<string, Site[]>();
      for (const site of this.all.sites)
        members.get(domainOf(site, level))?.push(site) ?? members.set(domainOf(site, level), [site]);
      pools = new Map([...members].map(([domain, sites]) => [domain, new Pool(sites)]));
      this.#domains.set(level, pools);
    }
    return pools;
  }

  /** Counts what a microVM already holds, whether or not it fits. */
  charge(host: string, demand: Demand, gpus: readonly string[]): void {
    const site = this.site(host);
    if (site) this.#charge(site, demand, gpus);
  }

  take(site: Site, demand: Demand): Spot {
    const gpus = pickCards(site, demand).map(({ address }) => address);
    this.#charge(site, demand, gpus);
    return { host: site.info.name, gpus };
  }

  #charge(site: Site, demand: Demand, gpus: readonly string[]): void {
    const before = copyOf(site);
    charge(site, demand, gpus, wattsOf(demand));
    if (gpus.length === 0) return;
    this.#all?.refile(site, before);
    for (const [level, pools] of this.#domains) pools.get(domainOf(site, level))?.refile(site, before);
  }

  /**
   * The same hosts with nothing running, those nearest to empty first. With `ideal`, also with nothing cordoned, held,
   * silent or out of service, and with no budget: what cannot be placed there never can.
   */
  emptied(ideal: boolean): Fleet {
    const taken = ({ info, freeCards }: Site): number => info.cards.length - freeCards.length;
    const sites = this.all.sites.toSorted((a, b) => taken(a) - taken(b) || freeShare(b) - freeShare(a));
    const perfect = (info: HostInfo): HostInfo => ({
      ...info,
      ready: true,
      cordoned: false,
      hold: undefined,
      proxies: true,
      weightCache: info.weightCache ?? Number.POSITIVE_INFINITY,
      cards: info.cards.map((card) => ({ ...card, inService: true })),
    });
    const empty = ({ info, parked }: Site): Site => {
      const site = emptySite(ideal ? perfect(info) : info);
      if (!ideal) charge(site, parked, []);
      return site;
    };
    return new Fleet(sites.map(empty), 'as given', ideal ? [] : this.budgets);
  }
}
