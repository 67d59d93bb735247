import type { Instance } from '../resources/guest.js';
import { uptimeMs } from '../vmm/watchdog.js';

/** When the lease of each instance ends. It is never on disk: a daemon that restarts launches nothing on an old one. */
export class Leases {
  #ends = new Map<string, number>();

  /** Takes a grant, which answers the heartbeat that was sent at `sentAtMs`, and forgets all but `instances`. */
  renew(instances: readonly Instance[], sentAtMs: number, granted: readonly string[]): void {
    // Counted from the send, not from the answer: the leader's clock for this lease starts later than ours.
    const endOf = ({ id, leaseMs = 0 }: Instance): number =>
      Math.max(granted.includes(id) ? sentAtMs + leaseMs : 0, this.endOf(id));
    this.#ends = new Map(instances.map((instance) => [instance.id, endOf(instance)]));
  }

  /** On the clock of `uptimeMs`. */
  endOf(instance: string): number {
    return this.#ends.get(instance) ?? 0;
  }

  allows({ id, leaseMs }: Instance): boolean {
    return !leaseMs || this.endOf(id) > uptimeMs();
  }
}
