import type { AgentConfig } from '../resources/config.js';
import { parseDuration } from '../resources/quantity.js';
import type { StoredPool } from '../resources/stored-pool.js';

export type WaitSettings = Pick<AgentConfig['serving'], 'wait' | 'queueTime'>;

/**
 * Counts `serving.wait` for a pool's callers. A rollout stops the count, and starts it anew at its end: the only replica
 * may have given way to a version that fails, and must then start again.
 */
export class WaitClock {
  readonly waitMs: number;
  /** When the latest rollout was seen to have ended. Infinite while one is under way. */
  #rolledOutAt = Number.NEGATIVE_INFINITY;

  constructor(private readonly settings: WaitSettings) {
    this.waitMs = parseDuration(settings.wait);
  }

  note(pool: StoredPool | undefined): void {
    this.#rolledOutAt = pool?.next ? Number.POSITIVE_INFINITY : Math.min(this.#rolledOutAt, performance.now());
  }

  /** Ask again after it: it may have grown. `cameAt` is on the clock of `performance.now`. */
  leftMs(cameAt: number): number {
    const now = performance.now();
    const plain = cameAt + this.waitMs - now;
    if (this.#rolledOutAt <= cameAt) return plain;
    const prolonged = Math.min(this.#rolledOutAt, now) + this.waitMs - now;
    return Math.max(plain, Math.min(prolonged, cameAt + parseDuration(this.settings.queueTime) - now));
  }
}
