/** What each host that arrives adds to the time in which the leader passes no judgement, and how far ahead that may reach. */
const ARRIVAL_MS = 200;
const MOST_AHEAD_MS = 5000;
/** A host that comes again and again must not put off the failover of others. */
const COUNTS_AGAIN_MS = 60_000;
const STALL_MS = 2000;
/** Time to read what came meanwhile. */
const AFTER_STALL_MS = 1000;

/**
 * Whether a host's silence says anything about the host. It does not while the leader has a crowd at its door, or has
 * just stalled: to give up on hosts then would add work, and so make more of them silent. Waiting is always safe.
 */
export class Attention {
  readonly #countedAt = new Map<string, number>();
  #busyUntil = 0;
  #askedAt: number;

  constructor(private readonly now = (): number => performance.now()) {
    this.#askedAt = now();
  }

  noteArrival(host: string): void {
    const now = this.now();
    if (now - (this.#countedAt.get(host) ?? Number.NEGATIVE_INFINITY) < COUNTS_AGAIN_MS) return;
    this.#countedAt.set(host, now);
    this.#busyUntil = Math.min(now + MOST_AHEAD_MS, Math.max(this.#busyUntil, now) + ARRIVAL_MS);
  }

  /** Ask several times a second: a long gap is taken for a stall. */
  isFull(): boolean {
    const now = this.now();
    if (now - this.#askedAt > STALL_MS) this.#busyUntil = Math.max(this.#busyUntil, now + AFTER_STALL_MS);
    this.#askedAt = now;
    return now >= this.#busyUntil;
  }
}
