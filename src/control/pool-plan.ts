// What a pool should do next. Nothing here reads or changes the cluster's state.

import type { Failures, PoolVersion } from '../resources/stored-pool.js';

export interface ReplicaFacts {
  name: string;
  az: string | undefined;
  /** `unhealthy` also stands for one that runs and is not healthy yet. `lost` is on a silent host. */
  state: 'pending' | 'booting' | 'unhealthy' | 'healthy' | 'lost' | 'stopping';
  /** `old` may serve until it is replaced. `barred` may not: the current version allows another AZ or protocol. */
  version: 'current' | 'next' | 'old' | 'barred';
  /** Whether its host is draining. */
  leaving: boolean;
  /** Undefined until its host has reported it to this leader. */
  load: { inFlight: number; stored: number; idleMs: number } | undefined;
}

export interface PoolFacts {
  scale: PoolVersion['scale'];
  concurrency: number;
  /** Whether a next version is to be proved. */
  proving: boolean;
  replicas: readonly ReplicaFacts[];
  /** The stored calls, running ones too, and the callers that wait. */
  backlog: number;
  /** The most replicas that were needed during a whole quiet period, once one has passed. */
  peak: number | undefined;
  /** Whether one call more than there are slots may just be one that has ended, and is still counted. */
  doubtful?: boolean | undefined;
  /** How many may be on their way to health at once. Failures lower it. */
  mayStart: number;
  /** Of a model: for how long it has needed no more replicas than are healthy. */
  unneededMs?: number;
  /** Of a model: whether calls to another pool of its project wait for room. */
  siblingWaits?: boolean;
}

export interface PoolPlan {
  /** How many healthy replicas it should have. */
  want: number;
  stop: string[];
  /** Whether to start a replica of the next version. */
  prove: boolean;
  /** How many of the current version to start. */
  start: number;
  /** Whether it would start more, if replicas that drain did not count against `max`. */
  held: boolean;
  /** Those that may be stopped if the first replica to come has no room, in order. */
  yielding: string[];
}

const MOST_BACKOFF_MS = 30_000;
/** A failure that comes this long after the last, with a recovery between them, starts a new row. */
const FORGIVEN_MS = 60_000;
/** A download goes on for far longer than a caller waits, so that the next one finds it done. */
const UNNEEDED_BOOT_MS = 6 * 3_600_000;

const callsOf = ({ load }: ReplicaFacts): number => load?.inFlight ?? 0;
const isHealthy = ({ state }: ReplicaFacts): boolean => state === 'healthy';
const isLive = ({ state }: ReplicaFacts): boolean => state !== 'lost' && state !== 'stopping';
const namesOf = (replicas: readonly ReplicaFacts[]): string[] => replicas.map(({ name }) => name);

function demandOf({ replicas, backlog }: PoolFacts): number {
  const stored = replicas.reduce((sum, { load }) => sum + (load?.stored ?? 0), 0);
  // A replica that drains finishes its own calls, and they need no other.
  const running = replicas.filter(isLive).reduce((sum, replica) => sum + callsOf(replica), 0);
  return running + Math.max(0, backlog - stored);
}

/** How many more calls there are than slots, with those of the replicas that are starting. */
export function excessOf(facts: PoolFacts): number {
  return demandOf(facts) - facts.replicas.filter(isLive).length * facts.concurrency;
}

/** How many replicas the calls of this moment fill, within `min` and `max`. */
export function needOf(facts: PoolFacts): number {
  const { scale, concurrency, replicas, doubtful } = facts;
  const calls = demandOf(facts) - (doubtful && replicas.some(isHealthy) && excessOf(facts) === 1 ? 1 : 0);
  return Math.min(scale.max, Math.max(scale.min, Math.ceil(calls / concurrency)));
}

/** Lower goes first. One that has not been heard of may be busy. */
function worthOf(replica: ReplicaFacts): number {
  if (callsOf(replica) > 0) return 4 + callsOf(replica);
  if (!isHealthy(replica)) return replica.state === 'pending' ? 0 : 1;
  return replica.load ? 2 : 3;
}

/** Up to `count` of `candidates`: the least busy, then from the AZ that has the most of `all`, then the longest idle. */
function leastMissed(candidates: readonly ReplicaFacts[], count: number, all = candidates): ReplicaFacts[] {
  const perAz = new Map<string | undefined, number>();
  for (const { az } of all) perAz.set(az, (perAz.get(az) ?? 0) + 1);
  const order = (a: ReplicaFacts, b: ReplicaFacts): number =>
    worthOf(a) - worthOf(b) ||
    (perAz.get(b.az) ?? 0) - (perAz.get(a.az) ?? 0) ||
    (b.load?.idleMs ?? 0) - (a.load?.idleMs ?? 0);
  const left = new Set(candidates);
  const picked: ReplicaFacts[] = [];
  while (picked.length < count && left.size > 0) {
    const next = [...left].reduce((best, each) => (order(each, best) < 0 ? each : best));
    perAz.set(next.az, (perAz.get(next.az) ?? 0) - 1);
    left.delete(next);
    picked.push(next);
  }
  return picked;
}

function hasIdledOut({ scale }: PoolFacts, replica: ReplicaFacts): boolean {
  return isHealthy(replica) && replica.load?.inFlight === 0 && replica.load.idleMs >= scale.idleMs;
}

/** Those of `fresh` that the pool can do without. */
function surplusOf(facts: PoolFacts, fresh: readonly ReplicaFacts[], want: number): ReplicaFacts[] {
  const { scale, peak, proving } = facts;
  let kept = fresh;
  const drop = (candidates: readonly ReplicaFacts[], count: number): void => {
    const dropped = new Set(leastMissed(candidates, count, kept));
    kept = kept.filter((replica) => !dropped.has(replica));
  };
  drop(kept, kept.length - scale.max);
  const pending = kept.filter(({ state }) => state === 'pending');
  // In the queue for room it would take what an old replica gives up for the next version.
  drop(pending, proving ? pending.length : kept.length - want);
  const booting = kept.filter(({ state }) => state === 'booting');
  if ((facts.unneededMs ?? 0) >= Math.max(scale.idleMs, UNNEEDED_BOOT_MS)) drop(booting, kept.length - want);
  const idle = kept.filter((replica) => hasIdledOut(facts, replica));
  drop(idle, kept.filter(isHealthy).length - want);
  // A trickle of calls that is shared out lets no replica go idle.
  if (peak !== undefined && kept.length === fresh.length && kept.every((each) => isHealthy(each) && each.load))
    drop(kept, Math.ceil((kept.length - Math.max(1, want, peak)) / 2));
  const keptSet = new Set(kept);
  return fresh.filter((replica) => !keptSet.has(replica));
}

export function planPool(facts: PoolFacts): PoolPlan {
  const { scale, proving, replicas, mayStart } = facts;
  const live = replicas.filter(isLive);
  const provers = live.filter(({ version, leaving }) => version === 'next' && !leaving);
  const fresh = live.filter(({ version, leaving }) => version === 'current' && !leaving);
  const outdated = live.filter(({ version, leaving }) => leaving || version === 'old' || version === 'barred');
  const standIns = outdated.filter((each) => isHealthy(each) && each.version !== 'barred');
  // Short calls fall between two reports, so a replica that is in use is replaced even if it has no call just now.
  const want = Math.max(needOf(facts), standIns.some((each) => !hasIdledOut(facts, each)) ? 1 : 0);

  const stop = new Set([...surplusOf(facts, fresh, want), ...provers.slice(1)]);
  // A proof that no call waits for would take back the room that it has given up.
  const defers = facts.siblingWaits === true && needOf(facts) === 0;
  for (const replica of provers) if (defers && replica.state === 'pending') stop.add(replica);
  const kept = fresh.filter((replica) => !stop.has(replica));
  const lacking = Math.max(0, want - kept.filter(isHealthy).length);
  const needed = new Set(standIns);
  for (const replica of leastMissed(standIns, standIns.length - lacking)) needed.delete(replica);
  for (const replica of outdated) if (!needed.has(replica)) stop.add(replica);
  // Until it is replaced, the return of its host may still be the quickest way to a healthy replica.
  for (const replica of replicas) if (replica.state === 'lost' && lacking === 0) stop.add(replica);

  const counted = replicas.filter((each) => (isLive(each) && !stop.has(each)) || callsOf(each) > 0);
  const replacing = counted.some(({ version, leaving }) => version !== 'current' || leaving);
  // A long call that reached the last replica as it was stopped must not keep out all others.
  const room = scale.max + (proving || replacing || kept.length === 0 ? 1 : 0) - counted.length;
  const unproved = proving && provers.length === 0 && !defers;
  const coming = kept.filter((replica) => !isHealthy(replica));
  const wished = coming.some(({ state }) => state === 'pending')
    ? 0
    : Math.min(want - kept.length, mayStart - coming.length);
  const allowed = room - Number(unproved);
  const draining = counted.some((each) => !isLive(each) || stop.has(each));
  const yielding = proving ? [...needed, ...kept] : [...needed];
  return {
    want,
    stop: namesOf([...stop]),
    prove: unproved && room > 0,
    start: Math.max(0, Math.min(wished, allowed)),
    held: draining && allowed < Math.max(0, wished) && (unproved || wished > 0),
    yielding: namesOf(yielding.toSorted((a, b) => worthOf(a) - worthOf(b))),
  };
}

export interface AzFacts {
  az: string;
  replicas: number;
  calls: number;
  /** Whether one of its hosts has run the pool. */
  warm: boolean;
}

/** Where the next replica should go, best first: up to `min` where there are fewest, and then where calls lack a slot. */
export function rankAzs(azs: readonly AzFacts[], min: number, concurrency: number): string[] {
  const spreading = azs.reduce((sum, { replicas }) => sum + replicas, 0) < min;
  const unserved = ({ calls, replicas }: AzFacts): number => Math.max(0, calls - replicas * concurrency);
  return azs
    .toSorted(
      (a, b) =>
        (spreading ? a.replicas - b.replicas : 0) ||
        unserved(b) - unserved(a) ||
        a.replicas - b.replicas ||
        Number(b.warm) - Number(a.warm),
    )
    .map(({ az }) => az);
}

/** Replicas that were started together and fail together count once. */
export function afterFailure(before: Failures | undefined, reason: string, startedAt: number, now: number): Failures {
  if (!before || (before.recovered && now - before.at > FORGIVEN_MS)) return { count: 1, at: now, reason };
  if (startedAt < before.at) return { count: before.count, at: before.at, reason };
  // A replica that did get healthy may have been killed by a call, which must not keep the others waiting for long.
  return { count: (before.recovered ? Math.min(before.count, 2) : before.count) + 1, at: now, reason };
}

/** A first failure is made good at once. After more, the pool waits, and then tries with one replica. */
export function mayStartAfter(failures: Failures | undefined, now: number): number {
  if (!failures || failures.recovered || failures.count < 2) return Number.POSITIVE_INFINITY;
  // The time may be another leader's, whose clock was ahead.
  return Math.abs(now - failures.at) < Math.min(MOST_BACKOFF_MS, 250 * 2 ** failures.count) ? 0 : 1;
}
