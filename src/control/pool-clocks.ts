import { excessOf, needOf, type PoolFacts } from './pool-plan.js';

/** How long a replica that has been healthy may be unhealthy, unless its start time is shorter. */
const MOST_UNHEALTHY_MS = 30_000;
/** Load is reported about once a second, so a shorter period says too little about its peak. */
const LEAST_QUIET_MS = 10_000;

/** How long things have lasted in one pool. A new leader starts them all afresh. */
export class PoolClocks {
  #replicas = new Map<string, { since: number; wasHealthy: boolean }>();
  #quiet: { since: number; peak: number; size: number } | undefined;
  #shortSince: number | undefined;
  #unneededSince: number | undefined;

  noteNeed(facts: PoolFacts, now: number): void {
    const healthy = facts.replicas.filter(({ state }) => state === 'healthy').length;
    this.#unneededSince = needOf(facts) > healthy ? undefined : (this.#unneededSince ?? now);
  }

  /** For how long the pool has needed no more replicas than are healthy. */
  unneededMs(now: number): number {
    return now - (this.#unneededSince ?? now);
  }

  /** For how long the pool has had more calls than slots. */
  shortForMs(facts: PoolFacts, now: number): number {
    this.#shortSince = excessOf(facts) > 0 ? (this.#shortSince ?? now) : undefined;
    return now - (this.#shortSince ?? now);
  }

  /** The replicas that have gone without health for too long, each with the reason. */
  overdue({ replicas }: PoolFacts, startMs: { current: number; next: number }, now: number): Map<string, string> {
    const before = this.#replicas;
    const overdue = new Map<string, string>();
    this.#replicas = new Map();
    for (const { name, state, version, load } of replicas) {
      if (state !== 'healthy' && state !== 'unhealthy') continue;
      const known = before.get(name);
      const wasHealthy = state === 'healthy' || (known?.wasHealthy ?? false);
      // A server that does one thing at a time answers no check while it works.
      const excused = state === 'healthy' || (load?.inFlight ?? 0) > 0;
      const since = excused ? now : (known?.since ?? now);
      this.#replicas.set(name, { since, wasHealthy });
      const allowedMs = version === 'next' ? startMs.next : startMs.current;
      const limitMs = wasHealthy ? Math.min(allowedMs, MOST_UNHEALTHY_MS) : allowedMs;
      if (now - since < limitMs) continue;
      const time = `${limitMs / 1000} s`;
      overdue.set(name, wasHealthy ? `it was unhealthy for ${time}` : `it did not get healthy within ${time}`);
    }
    return overdue;
  }

  /** The most replicas that were needed, at the end of each period in which the pool always had more. */
  peak(facts: PoolFacts, now: number): number | undefined {
    const need = needOf(facts);
    const size = facts.replicas.filter(({ state }) => state === 'healthy').length;
    const quiet = this.#quiet?.size === size && need < size ? this.#quiet : { since: now, peak: 0, size };
    quiet.peak = Math.max(quiet.peak, need);
    const isOver = now - quiet.since >= Math.max(facts.scale.idleMs, LEAST_QUIET_MS);
    this.#quiet = isOver || need >= size ? undefined : quiet;
    return isOver ? quiet.peak : undefined;
  }
}
