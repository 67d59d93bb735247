// Power is the one thing that hosts share: what a microVM draws on one is missing on the others of its rack and its AZ.

import type { PowerBudget } from '../resources/power-budget.js';
import type { Size } from '../resources/stored.js';

export type Budget = Pick<PowerBudget, 'name' | 'spec'>;

/** A budget, as one fleet uses it up. */
export interface Feed {
  name: string;
  left: number;
}

interface Fed {
  feeds: readonly Feed[];
}

/** For a flavor that does not say. A card counts as an H100 or H200 SXM at its limit, and a MIG slice by its sevenths. */
const ESTIMATE = { vcpu: 5, card: 700 };

/** A microVM at rest has no vCPU. */
export function wattsOf({ vcpu, gpu, gpuType = '', watts }: Omit<Size, 'ramBytes' | 'scratchBytes'>): number {
  if (vcpu === 0) return 0;
  const sevenths = gpu > 0 ? Number(/-mig-(\d)g/.exec(gpuType)?.[1] ?? 7) : 0;
  return watts ?? vcpu * ESTIMATE.vcpu + (gpu * sevenths * ESTIMATE.card) / 7;
}

/** What a search would take from each feed, beyond what the fleet has. */
export class Draw {
  readonly #taken = new Map<Feed, number>();

  leftIn(feed: Feed): number {
    return feed.left - (this.#taken.get(feed) ?? 0);
  }

  /** How many more microVMs of `watts` each the host's feeds can carry. */
  seats({ feeds }: Fed, watts: number): number {
    if (watts === 0 || feeds.length === 0) return Number.POSITIVE_INFINITY;
    return Math.max(0, Math.min(...feeds.map((feed) => Math.floor(this.leftIn(feed) / watts))));
  }

  add({ feeds }: Fed, watts: number): void {
    for (const feed of feeds) this.#taken.set(feed, (this.#taken.get(feed) ?? 0) + watts);
  }

  /** Adds one microVM, if it can be carried. */
  take(site: Fed, watts: number): boolean {
    if (this.seats(site, watts) === 0) return false;
    this.add(site, watts);
    return true;
  }
}
