// Finds hosts for a whole group. Nothing here changes the fleet.
import type { Level } from '../resources/rule.js';
import { shapeOf, whyNot } from './filters.js';
import { domainOf, type Fleet } from './fleet.js';
import type { Demand, Request } from './model.js';
import { type Pool, rankOf } from './pool.js';
import { Draw, wattsOf } from './power.js';
import { amountNames, extraDemand, minus, type Room, type Site, shortage, timesItFits } from './room.js';

/** Mixed groups up to this size are searched to the end, unless they are under a power budget. */
const EXACT_UP_TO = 8;
const STEP_LIMIT = 200_000;

/** All in one domain at `same`, and no two in one domain at `different`, which is the finer level. */
export interface Constraint {
  same?: Level | undefined;
  different?: Level | undefined;
}

interface Apart {
  level: Level;
  /** Whether no peer is in its domain. */
  isFree(site: Site): boolean;
}

/** The host of each member, in their order. */
type Found = Site[] | undefined;

/** Of some members: how many they are, the least that any needs, and what all need together. */
function needsOf(demands: readonly Demand[]): { count: number; least: Demand; total: Demand } {
  const oneType = new Set(demands.map(({ gpuType }) => gpuType)).size === 1;
  const combine = (how: (a: number, b: number) => number): Demand =>
    demands.reduce((a, b) => ({
      vcpu: how(a.vcpu, b.vcpu),
      ramBytes: how(a.ramBytes, b.ramBytes),
      scratchBytes: how(a.scratchBytes, b.scratchBytes),
      ports: how(a.ports, b.ports),
      gpu: oneType ? how(a.gpu, b.gpu) : 0,
      gpuType: a.gpuType,
    }));
  return { count: demands.length, least: combine(Math.min), total: combine((a, b) => a + b) };
}

/** Two bounds that cut off most hopeless searches at once: there must be enough seats, and enough of everything. */
function couldHold(rooms: readonly Room[], needs: ReturnType<typeof needsOf> | undefined): boolean {
  if (!needs) return true;
  const usable = rooms.filter((room) => !shortage(room, needs.least));
  const sum = (of: (room: Room) => number): number => usable.reduce((total, room) => total + Math.max(0, of(room)), 0);
  return (
    sum((room) => timesItFits(room, needs.least)) >= needs.count &&
    amountNames.every((name) => sum((room) => room[name]) >= needs.total[name])
  );
}

export class Search {
  /** Whether a failure may be only for lack of time. */
  gaveUp = false;
  #steps = 0;
  readonly #shapes: string[];
  readonly #watts: number[];

  constructor(
    private readonly fleet: Fleet,
    private readonly members: readonly Request[],
    private readonly peers: readonly Site[],
  ) {
    this.#shapes = members.map(shapeOf);
    this.#watts = members.map(({ demand }) => wattsOf(demand));
  }

  find({ same, different }: Constraint): Found {
    const { fleet, members, peers } = this;
    const within = (pool: Pool | undefined): Found =>
      pool && (different ? this.#apart(pool, different) : this.#pack(pool));
    if (!same) return within(fleet.all);
    if (peers[0]) return within(fleet.domains(same).get(domainOf(peers[0], same)));

    // Domains are tried in the order that the member with the most GPUs would choose hosts.
    const lead = members.reduce((most, member) => (member.demand.gpu > most.demand.gpu ? member : most));
    const tried = new Map<string, Found>();
    const solves = (site: Site): boolean => {
      if (whyNot(site, lead)) return false;
      const domain = domainOf(site, same);
      if (!tried.has(domain)) tried.set(domain, within(fleet.domains(same).get(domain)));
      return tried.get(domain) !== undefined;
    };
    const key = `${same} ${different} ${this.#shapes}`;
    const [site] = fleet.all.scan(lead.demand.gpuType, key, solves);
    if (this.gaveUp) fleet.undecided.add(key);
    this.gaveUp ||= !site && fleet.undecided.has(key);
    return site && tried.get(domainOf(site, same));
  }

  /** For a preferred rule that cannot be kept: each member in turn goes where the fewest are. */
  spread(level: Level): Found {
    const counts = new Map<string, number>();
    const countOf = (site: Site): number => counts.get(domainOf(site, level)) ?? 0;
    const rooms = new Map<Site, Room>();
    const draw = new Draw();
    const found: Site[] = [];
    for (const peer of this.peers) counts.set(domainOf(peer, level), countOf(peer) + 1);
    for (const member of this.members) {
      const watts = wattsOf(member.demand);
      const hasRoom = (site: Site): boolean =>
        !shortage(rooms.get(site) ?? site.room, extraDemand(member)) && draw.seats(site, watts) > 0;
      const [site] = this.#bestPerDomain(this.fleet.all, member, level, counts.size + 1, hasRoom).sort(
        (a, b) => countOf(a) - countOf(b),
      );
      if (!site) return undefined;
      counts.set(domainOf(site, level), countOf(site) + 1);
      rooms.set(site, minus(rooms.get(site) ?? site.room, extraDemand(member)));
      draw.add(site, watts);
      found.push(site);
    }
    return found;
  }

  /** The best host of each of the best `most` domains. */
  #bestPerDomain(pool: Pool, member: Request, level: Level, most: number, allowed: (site: Site) => boolean): Site[] {
    const best = new Map<string, Site>();
    // There are few AZs, each with many hosts, so asking each is quicker than scanning past all of one.
    for (const part of level === 'az' ? this.fleet.domains('az').values() : [pool]) {
      for (const site of part.candidates(member)) {
        if (best.has(domainOf(site, level)) || !allowed(site)) continue;
        best.set(domainOf(site, level), site);
        if (level === 'az' || best.size === most) break;
      }
    }
    const { gpuType } = member.demand;
    return level === 'az'
      ? [...best.values()].sort((a, b) => rankOf(a, gpuType) - rankOf(b, gpuType))
      : [...best.values()];
  }

  /** One list for each member, made once for each shape. */
  #options(list: (member: Request) => Site[]): Site[][] {
    const byShape = new Map<string | undefined, Site[]>();
    return this.members.map((member, index) => {
      const options = byShape.get(this.#shapes[index]) ?? list(member);
      byShape.set(this.#shapes[index], options);
      return options;
    });
  }

  /** One member to a domain. */
  #apart(pool: Pool, level: Level): Found {
    const taken = new Set(this.peers.map((peer) => domainOf(peer, level)));
    if (level === 'az' && taken.size === this.fleet.domains('az').size) return undefined;
    const isFree = (site: Site): boolean => !taken.has(domainOf(site, level));
    const { length } = this.members;
    const found = this.#match(
      this.#options((member) => this.#bestPerDomain(pool, member, level, length, isFree)),
      level,
    );
    const draw = new Draw();
    if (!found || found.every((site, member) => draw.take(site, this.#watts[member] ?? 0))) return found;
    return this.#backtrack(pool, { level, isFree });
  }

  /** Bipartite matching, which is exact at any size. It knows nothing of power. */
  #match(options: Site[][], level: Level): Found {
    const holders = new Map<string, number>();
    const found: Site[] = [];
    const seat = (member: number, asked: Set<string>): boolean => {
      const own = options[member] ?? [];
      const makesWay = (site: Site): boolean => {
        const domain = domainOf(site, level);
        return !asked.has(domain) && seat(holders.get(domain) ?? -1, asked.add(domain));
      };
      const site = own.find((each) => !holders.has(domainOf(each, level))) ?? own.find(makesWay);
      if (!site) return false;
      holders.set(domainOf(site, level), member);
      found[member] = site;
      return true;
    };
    return this.members.every((_, member) => seat(member, new Set())) ? found : undefined;
  }

  /** Members may share hosts. Identical ones need no search, since each host's count is its own. */
  #pack(pool: Pool): Found {
    const { members } = this;
    const [first] = members;
    if (!first || new Set(this.#shapes).size > 1) return this.#backtrack(pool);
    const found: Site[] = [];
    const [draw, watts] = [new Draw(), wattsOf(first.demand)];
    for (const site of pool.candidates(first)) {
      const count = Math.min(
        members.length - found.length,
        timesItFits(site.room, extraDemand(first)),
        draw.seats(site, watts),
      );
      draw.add(site, count * watts);
      found.push(...Array<Site>(count).fill(site));
      if (found.length === members.length) return found;
    }
    return undefined;
  }

  /**
   * Of a member's best N hosts, the other N - 1 members leave one untouched, so no further host can ever be needed. A
   * host counts towards N only if it is in a domain of its own, and its feeds could carry the heaviest member too.
   */
  #shortlist(pool: Pool, member: Request, apart: Apart | undefined): Site[] {
    const [draw, heaviest] = [new Draw(), Math.max(...this.#watts)];
    const safe = new Set<string>();
    const some: Site[] = [];
    for (const site of pool.candidates(member)) {
      const domain = domainOf(site, apart?.level ?? 'host');
      if (apart?.isFree(site) === false) continue;
      some.push(site);
      if (!safe.has(domain) && draw.take(site, heaviest) && safe.add(domain).size === this.members.length) break;
    }
    return some;
  }

  /** Identical members, one to a domain. Feeds nest within each other, so the first hosts that will do are as good as any. */
  #oneEach(sites: readonly Site[], level: Level): Found {
    const draw = new Draw();
    const found = new Map<string, Site>();
    for (const site of sites) {
      if (!found.has(domainOf(site, level)) && draw.take(site, this.#watts[0] ?? 0))
        found.set(domainOf(site, level), site);
      if (found.size === this.members.length) return [...found.values()];
    }
    return undefined;
  }

  #backtrack(pool: Pool, apart?: Apart): Found {
    const { members } = this;
    const options = this.#options((member) => this.#shortlist(pool, member, apart));
    if (apart && new Set(this.#shapes).size === 1) return this.#oneEach(options[0] ?? [], apart.level);
    const draw = new Draw();
    const used = new Set<string>();
    const isFed = options.some((sites) => sites.some(({ feeds }) => feeds.length > 0));
    const turns = members
      .map((member, index) => ({ index, demand: extraDemand(member), sites: options[index] ?? [] }))
      .sort(
        (a, b) =>
          a.sites.length - b.sites.length ||
          b.demand.gpu - a.demand.gpu ||
          b.demand.ramBytes - a.demand.ramBytes ||
          b.demand.vcpu - a.demand.vcpu,
      );
    const rooms = new Map<Site, Room>();
    const found: Site[] = [];
    const lists = [...new Set(options)];
    const takers = new Map(
      options.flat().map((site) => [site, lists.map((sites) => Number(sites.includes(site))).join('')]),
    );
    const needs = turns.map((_, depth) => needsOf(turns.slice(depth).map(({ demand }) => demand)));
    const fill = (depth: number): boolean => {
      const turn = turns[depth];
      if (!turn) return true;
      if (
        !couldHold(
          [...takers.keys()].map((site) => rooms.get(site) ?? site.room),
          needs[depth],
        )
      )
        return false;
      const failed = new Set<string>();
      for (const site of turn.sites) {
        this.gaveUp ||= (isFed || members.length > EXACT_UP_TO) && ++this.#steps > STEP_LIMIT;
        if (this.gaveUp) return false;
        const room = rooms.get(site) ?? site.room;
        const [watts = 0, domain] = [this.#watts[turn.index], apart ? domainOf(site, apart.level) : ''];
        if (shortage(room, turn.demand) || used.has(domain) || draw.seats(site, watts) === 0) continue;
        // A host with the same room, takers, feeds and domain as one that failed would fail too.
        const likeness = (): string =>
          `${amountNames.map((name) => room[name])} ${Object.entries(room.gpus)} ${takers.get(site)} ${site.feeds.map(({ name }) => name)} ${apart?.level === 'host' ? '' : domain}`;
        if (failed.size > 0 && failed.has(likeness())) continue;
        rooms.set(site, minus(room, turn.demand));
        found[turn.index] = site;
        draw.add(site, watts);
        if (apart) used.add(domain);
        if (fill(depth + 1)) return true;
        used.delete(domain);
        draw.add(site, -watts);
        rooms.set(site, room);
        failed.add(likeness());
      }
      return false;
    };
    return fill(0) ? found : undefined;
  }
}
