/** What each host that arrives adds to the time in which the leader passes no judgement, and how far ahead that may reach. */
const ARRIVAL_MS = 200;
const MOST_AHEAD_MS = 5000;
/** A host that comes again and again must not put off the failover of others, so it counts once in this time. */
const ROUND_MS = 60_000;
const STALL_MS = 2000;
/** Time to read what came meanwhile. */
const AFTER_STALL_MS = 1000;
/** However many hosts keep arriving, after this long it judges for a second. */
const LONGEST_MS = 60_000;
const JUDGING_MS = 1000;

/**
 * Whether a host's silence says anything about the host. It does not while the leader has a crowd at its door, or has
 * just stalled: to give up on hosts then would add work, and so make more of them silent. Waiting is always safe.
 */
export class Attention {
  #round = { endsAt: 0, counted: new Set<string>() };
  #busyUntil = 0;
  #judgesUntil = 0;
  #judgedAt: number;
  #askedAt: number;

  constructor(private readonly now = (): number => performance.now()) {
    this.#askedAt = now();
    this.#judgedAt = now();
  }

  noteArrival(host: string): void {
    const now = this.now();
    if (now >= this.#round.endsAt) this.#round = { endsAt: now + ROUND_MS, counted: new Set() };
    if (this.#round.counted.has(host)) return;
    this.#round.counted.add(host);
    this.#busyUntil = Math.min(now + MOST_AHEAD_MS, Math.max(this.#busyUntil, now) + ARRIVAL_MS);
  }

  /** Ask several times a second: a long gap is taken for a stall. */
  mayJudge(): boolean {
    const now = this.now();
    const stalled = now - this.#askedAt > STALL_MS;
    this.#askedAt = now;
    if (stalled) this.#busyUntil = Math.max(this.#busyUntil, now + AFTER_STALL_MS);
    else if (now - this.#judgedAt >= LONGEST_MS) this.#judgesUntil = now + JUDGING_MS;
    if (now < this.#busyUntil && now >= this.#judgesUntil) return false;
    this.#judgedAt = now;
    return true;
  }
}
