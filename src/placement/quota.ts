import type { Quota, Usage } from '../resources/project.js';
import { formatSize, parseSize } from '../resources/quantity.js';
import type { Size } from '../resources/stored.js';

/** What a project uses, by the name of each limit: `microvms`, `vcpu`, `ram`, `gpus.TYPE`, `volumes`, `storage` and `weights`. */
export type Tally = Map<string, number>;

/** What comes to nothing is not listed. */
export function add(tally: Tally, name: string, amount: number): void {
  const sum = (tally.get(name) ?? 0) + amount;
  if (sum === 0) tally.delete(name);
  else tally.set(name, sum);
}

/** Adds one microVM, or takes it off. While it changes size it counts for the larger in each dimension, and at rest for none. */
export function addTo(tally: Tally, sizes: readonly Size[], sign: 1 | -1 = 1): void {
  const most: Tally = new Map([['microvms', 1]]);
  for (const { vcpu, ramBytes, gpu, gpuType } of sizes) {
    const amounts: [string, number][] = [
      ['vcpu', vcpu],
      ['ram', ramBytes],
      [`gpus.${gpuType}`, gpu],
    ];
    for (const [name, amount] of amounts) if (amount > (most.get(name) ?? 0)) most.set(name, amount);
  }
  for (const [name, amount] of most) add(tally, name, sign * amount);
}

function limitsOf({
  microvms,
  vcpu,
  ram,
  volumes,
  storage,
  weights,
  gpus = {},
}: Quota): [name: string, limit: number][] {
  const all = {
    microvms,
    vcpu,
    ram: ram === undefined ? undefined : parseSize(ram),
    volumes,
    storage: storage === undefined ? undefined : parseSize(storage),
    weights: weights === undefined ? undefined : parseSize(weights),
    ...Object.fromEntries(Object.entries(gpus).map(([type, count]) => [`gpus.${type}`, count])),
  };
  return Object.entries(all).flatMap(([name, limit]) => (limit === undefined ? [] : [[name, limit]]));
}

/** The limit that going from `before` to `after` passes. A project that is over a lowered quota may still shrink. */
export function whyOverQuota(project: string, quota: Quota, before: Tally, after: Tally): string | undefined {
  const passed = limitsOf(quota).find(
    ([name, limit]) => (after.get(name) ?? 0) > Math.max(limit, before.get(name) ?? 0),
  );
  if (!passed) return undefined;
  const [name, limit] = passed;
  const show = (amount = 0): string =>
    ['ram', 'storage', 'weights'].includes(name) ? formatSize(amount) : String(amount);
  return `the quota of project ${project} for ${name} is ${show(limit)}: it uses ${show(before.get(name))}, and would use ${show(after.get(name))}`;
}

/** How many more of `size` the quota allows. Undefined if no limit bears on it. */
export function howManyWithin(quota: Quota, used: Tally, size: Size): number | undefined {
  const one: Tally = new Map();
  addTo(one, [size]);
  const counts = limitsOf(quota).flatMap(([name, limit]) =>
    one.has(name) ? [(limit - (used.get(name) ?? 0)) / (one.get(name) ?? 1)] : [],
  );
  return counts.length > 0 ? Math.max(0, Math.floor(Math.min(...counts))) : undefined;
}

export function usageOf(tally: Tally): Usage {
  const gpus = [...tally].flatMap(([name, count]) => (name.startsWith('gpus.') ? [[name.slice(5), count]] : []));
  return {
    microvms: tally.get('microvms') ?? 0,
    vcpu: tally.get('vcpu') ?? 0,
    ram: formatSize(tally.get('ram') ?? 0),
    gpus: Object.fromEntries(gpus),
    volumes: tally.get('volumes') ?? 0,
    storage: formatSize(tally.get('storage') ?? 0),
    ...(tally.get('weights') ? { weights: formatSize(tally.get('weights') ?? 0) } : {}),
  };
}
