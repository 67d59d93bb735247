import type { Level } from '../resources/rule.js';
import type { Amounts, Demand, HostInfo, Request, Spot } from './model.js';
import { Pool } from './pool.js';
import { countCards, minus, pickCards, type Site } from './room.js';

/** A rack belongs to its AZ. The hosts of an AZ that name no rack count as one rack. */
export function domainOf({ info }: { info: Pick<HostInfo, 'name' | 'az' | 'rack'> }, level: Level): string {
  return level === 'host' ? info.name : level === 'az' ? info.az : `${info.az}/${info.rack ?? ''}`;
}

function freeShare({ info, room }: Site): number {
  return room.vcpu / (info.capacity.vcpu || 1) + room.ramBytes / (info.capacity.ramBytes || 1);
}

/** The hosts and what is left on them, for one run of decisions. Charge what is held first, then place. */
export class Fleet {
  /** Searches that hit their limit. Pools remember only that they failed. */
  readonly undecided = new Set<string>();
  readonly #sites = new Map<string, Site>();
  readonly #domains = new Map<Level, Map<string, Pool>>();
  #all: Pool | undefined;

  constructor(
    hosts: readonly HostInfo[],
    private readonly order: 'fullest first' | 'as given' = 'fullest first',
  ) {
    for (const info of hosts) {
      const freeCards = info.cards.filter(({ inService }) => inService);
      this.#sites.set(info.name, {
        info,
        freeCards,
        room: { ...info.capacity, gpus: countCards(freeCards) },
        parked: [],
        weights: new Map(),
        reserved: false,
      });
    }
  }

  site(name: string): Site | undefined {
    return this.#sites.get(name);
  }

  /** Among hosts of one rank the fullest comes first, which keeps others free for big guests. */
  get all(): Pool {
    const byFullness = (a: Site, b: Site): number =>
      freeShare(a) - freeShare(b) || (a.info.name < b.info.name ? -1 : 1);
    this.#all ??= new Pool(
      this.order === 'as given' ? [...this.#sites.values()] : [...this.#sites.values()].sort(byFullness),
    );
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
  charge(host: string, amounts: Amounts, gpus: readonly string[]): void {
    const site = this.#sites.get(host);
    if (!site) return;
    site.room = minus(site.room, { ...amounts, gpu: 0 });
    if (amounts.vcpu === 0) site.parked.push(amounts);
    if (gpus.length === 0) return;
    site.freeCards = site.freeCards.filter(({ address }) => !gpus.includes(address));
    site.room.gpus = countCards(site.freeCards);
    this.#all?.refile(site);
    for (const [level, pools] of this.#domains) pools.get(domainOf(site, level))?.refile(site);
  }

  hold(host: string, weights: Request['weights']): void {
    if (weights) this.#sites.get(host)?.weights.set(weights.key, weights.bytes);
  }

  take(site: Site, demand: Demand): Spot {
    const gpus = pickCards(site, demand).map(({ address }) => address);
    this.charge(site.info.name, demand, gpus);
    return { host: site.info.name, gpus };
  }

  /**
   * The same hosts with nothing running, those nearest to empty first. With `ideal`, also with nothing cordoned, silent
   * or out of service: what cannot be placed there never can.
   */
  emptied(ideal: boolean): Fleet {
    const taken = ({ info, freeCards }: Site): number => info.cards.length - freeCards.length;
    const sites = this.all.sites.toSorted((a, b) => taken(a) - taken(b) || freeShare(b) - freeShare(a));
    const perfect = (info: HostInfo): HostInfo => ({
      ...info,
      ready: true,
      cordoned: false,
      proxies: true,
      weightCache: info.weightCache ?? Number.POSITIVE_INFINITY,
      cards: info.cards.map((card) => ({ ...card, inService: true })),
    });
    const fleet = new Fleet(
      sites.map(({ info }) => (ideal ? perfect(info) : info)),
      'as given',
    );
    for (const { info, parked } of ideal ? [] : sites)
      for (const amounts of parked) fleet.charge(info.name, amounts, []);
    return fleet;
  }
}
