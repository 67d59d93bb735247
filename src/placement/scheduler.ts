import { constraintOf, describeRule, levels } from '../resources/rule.js';
import { accepting, shapeOf, whyNot } from './filters.js';
import { domainOf, type Fleet } from './fleet.js';
import type { Group, Request, Spot } from './model.js';
import { Draw, wattsOf } from './power.js';
import { extraDemand, holdWeights, type Site, timesItFits } from './room.js';
import { Search } from './search.js';

/** A spot for each member, in their order; or why there is none, counting the hosts by cause. */
export type Decision = { spots: Spot[] } | { spots?: undefined; reasons: string[] };

function peersOf(fleet: Fleet, { rule, peers }: Group): Site[] {
  return rule ? peers.flatMap((host) => fleet.site(host) ?? []) : [];
}

/** A preferred rule is kept if it can be, and otherwise given up a step at a time. */
function search(fleet: Fleet, group: Group): { sites: Site[] | undefined; gaveUp: boolean } {
  const lone = group.members.length === 1 && !group.rule ? group.members[0] : undefined;
  const picked = lone && fleet.quickPick(lone);
  if (picked) return { sites: [picked], gaveUp: false };
  const attempt = new Search(fleet, group.members, peersOf(fleet, group));
  const { same, different } = group.rule ? constraintOf(group.rule.spec) : {};
  // The best host's domain may have room for the rest only on GPU hosts, while another domain has plain ones.
  const plain = same && group.members.length > 1 && group.members.every(({ demand }) => demand.gpu === 0);
  const modest = plain
    ? new Search(
        fleet,
        group.members.map((member) => ({ ...member, plainHostsOnly: true })),
        peersOf(fleet, group),
      )
    : undefined;
  let sites = modest?.find({ same, different }) ?? attempt.find({ same, different });
  if (!sites && group.rule?.spec.preferred) {
    const wider = same ? [...levels.slice(0, levels.indexOf(same)).reverse(), undefined] : [];
    for (const level of wider) sites ??= attempt.find({ same: level, different });
    if (different) sites ??= attempt.spread(different) ?? attempt.find({});
  }
  return { sites, gaveUp: attempt.gaveUp };
}

interface Count {
  text: string;
  fitting: number;
}

function countCauses(fleet: Fleet, group: Group, member: Request): Count {
  const { sites } = fleet.all;
  if (sites.length === 0) return { text: 'no host has joined the cluster', fitting: 0 };
  const { rule } = group;
  const { same, different } = rule && !rule.spec.preferred ? constraintOf(rule.spec) : {};
  const peers = peersOf(fleet, group);
  const taken = new Set(different && peers.map((peer) => domainOf(peer, different)));
  const byRule = (site: Site): string | undefined => {
    if (same && peers[0] && domainOf(site, same) !== domainOf(peers[0], same))
      return `outside the ${same} of the others under rule ${rule?.name}`;
    return different && taken.has(domainOf(site, different))
      ? `whose ${different} already has a microVM of rule ${rule?.name}`
      : undefined;
  };
  const causes = new Map<string, number>();
  let fitting = 0;
  for (const site of sites) {
    const cause = whyNot(site, member) ?? byRule(site);
    if (cause) causes.set(cause, (causes.get(cause) ?? 0) + 1);
    else fitting++;
  }
  const counts = [...causes].sort((a, b) => b[1] - a[1]).map(([cause, count]) => `${count} ${cause}`);
  const scope = member.home ? ` (its scratch disk is on ${member.home.host})` : '';
  return {
    fitting,
    text: `${fitting} of ${sites.length} hosts fit${scope}${counts.length > 0 ? `: ${counts.join(', ')}` : ''}`,
  };
}

/** For a group, it speaks of the member that the fewest hosts could take. */
function explain(fleet: Fleet, group: Group, gaveUp: boolean, counted = new Map<string, Count>()): string[] {
  const { members, rule } = group;
  const distinct = new Map(members.map((member) => [shapeOf(member), member]));
  const count = ([shape, member]: [string, Request]): Count => {
    if (group.peers.length > 0) return countCauses(fleet, group, member);
    const known = counted.get(shape) ?? countCauses(fleet, group, member);
    counted.set(shape, known);
    return known;
  };
  const [hardest] = [...distinct].map(count).sort((a, b) => a.fitting - b.fitting);
  if (members.length === 1) return [hardest?.text ?? ''];
  const under = rule && !rule.spec.preferred ? ` under rule ${rule.name} (${describeRule(rule.spec)})` : '';
  const verdict = gaveUp
    ? `the search for a place for all ${members.length} microVMs${under} hit its limit, so one may exist: use smaller groups`
    : `all ${members.length} microVMs of its group must be placed at once${under}, and there is no such place`;
  return [verdict, `for ${distinct.size > 1 ? 'the hardest one' : 'one'} alone, ${hardest?.text}`];
}

/** Makes decisions one after another on a fleet, each seeing those before. */
export class Scheduler {
  /** Counting takes a pass over all hosts, so a count is used again until a twentieth as many placements have followed. */
  readonly #counted = new Map<string, Count>();
  #placedSinceCount = 0;
  #ideal: Fleet | undefined;
  #drained: Fleet | undefined;

  constructor(readonly fleet: Fleet) {}

  place(group: Group): Decision {
    const { sites, gaveUp } = search(this.fleet, group);
    if (!sites) {
      if (this.#placedSinceCount > Math.max(0, this.fleet.all.sites.length / 20 - 5)) {
        this.#counted.clear();
        this.#placedSinceCount = 0;
      }
      return { reasons: explain(this.fleet, group, gaveUp, this.#counted) };
    }
    this.#placedSinceCount++;
    // The biggest picks its cards first, while a whole NUMA node is still to be had.
    const turns = group.members
      .map((member, index) => ({ index, demand: extraDemand(member) }))
      .sort((a, b) => b.demand.gpu - a.demand.gpu);
    const spots: Spot[] = [];
    for (const { index, demand } of turns) {
      const site = sites[index];
      if (!site) continue;
      spots[index] = this.fleet.take(site, demand);
      holdWeights(site, group.members[index]?.weights);
    }
    return { spots };
  }

  /** Why `group` could not be placed even if every host were empty and well. Undefined if it only has to wait. */
  whyNever(group: Group): string[] | undefined {
    this.#ideal ??= this.fleet.emptied(true);
    const { sites, gaveUp } = search(this.#ideal, group);
    return sites || gaveUp ? undefined : explain(this.#ideal, group, false);
  }

  /** Sets aside what `group` needs on the hosts that are nearest to having it, so that later requests cannot take it. False if waiting would not help. */
  reserve(group: Group): boolean {
    this.#drained ??= this.fleet.emptied(false);
    const { sites } = search(this.#drained, group);
    if (!sites) return false;
    this.#drained = undefined;
    for (const [index, member] of group.members.entries()) {
      const site = this.fleet.site(sites[index]?.info.name ?? '');
      if (!site) continue;
      this.fleet.take(site, extraDemand(member));
      holdWeights(site, member.weights);
      site.reserved = true;
      this.#counted.clear();
    }
    return true;
  }

  fits(request: Request): boolean {
    return this.fleet.all.sites.some(accepting(request));
  }

  /** How many more like `request` would fit. */
  howMany(request: Request): number {
    const [draw, watts] = [new Draw(), wattsOf(request.demand)];
    let total = 0;
    for (const site of this.fleet.all.sites.filter(accepting(request))) {
      const count = Math.min(timesItFits(site.room, request.demand), draw.seats(site, watts));
      draw.add(site, count * watts);
      total += count;
    }
    return total;
  }
}
