/**
 * When each lease was last granted, on the leader's own clock. Renewals are not written to etcd, so a new leader knows
 * of none: it starts every lease afresh when it first sees it, which is later than any grant that it missed.
 */
export class Tenures {
  readonly #grantedAt = new Map<string, number>();

  renew(id: string): void {
    this.#grantedAt.set(id, performance.now());
  }

  /** On `performance.now()`'s clock, unless it is renewed. */
  lapsesAt(id: string, lengthMs: number): number {
    let grantedAt = this.#grantedAt.get(id);
    if (grantedAt === undefined) {
      grantedAt = performance.now();
      this.#grantedAt.set(id, grantedAt);
    }
    return grantedAt + lengthMs;
  }

  hasLapsed(id: string, lengthMs: number): boolean {
    return this.lapsesAt(id, lengthMs) < performance.now();
  }

  /** Forgetting is always safe: it can only make a lease longer. */
  keepOnly(ids: ReadonlySet<string>): void {
    for (const id of this.#grantedAt.keys()) if (!ids.has(id)) this.#grantedAt.delete(id);
  }
}
