// One gateway's counts of the last hour's calls, in memory. What is idle takes no room.

import { z } from 'zod';

export const STEP_MS = 10_000;
export const KEPT_MS = 3_600_000;
/** Beyond this the oldest steps go. It is an hour of 140 busy functions, or ten minutes of 830. */
const MOST_COUNTS = 50_000;
/** So the middle of a bucket is within a tenth of all that is in it. */
const BUCKETS_PER_DOUBLING = 4;
const SHORTEST_MS = 0.1;

export const countsSchema = z.object({
  /** When the step began. */
  at: z.number(),
  calls: z.int(),
  failed: z.int(),
  promptTokens: z.number(),
  completionTokens: z.number(),
  /** The most that waited at this gateway. */
  waiting: z.int(),
  /** The most that were stored, by all gateways. */
  stored: z.int(),
  /** Calls by the bucket of their latency. */
  latencies: z.record(z.string(), z.int()),
  /** Set if the number of ready replicas changed. */
  replicas: z.object({ before: z.int(), most: z.int() }).optional(),
});
export type Counts = z.output<typeof countsSchema>;

export function latencyOf(bucket: number): number {
  return SHORTEST_MS * 2 ** (bucket / BUCKETS_PER_DOUBLING);
}

export function stepOf(time: number): number {
  return time - (time % STEP_MS);
}

/** An id is a pool's, or a model's uid. */
export class CallCounts {
  /** By step, oldest first, and then by id. */
  readonly #steps = new Map<number, Map<string, Counts>>();
  #size = 0;

  constructor(private readonly now: () => number = Date.now) {}

  noteCall(id: string, latencyMs: number, failed: boolean): void {
    const counts = this.#current(id);
    const bucket = Math.max(0, Math.round(BUCKETS_PER_DOUBLING * Math.log2(latencyMs / SHORTEST_MS)));
    counts.calls++;
    if (failed) counts.failed++;
    counts.latencies[bucket] = (counts.latencies[bucket] ?? 0) + 1;
  }

  noteTokens(id: string, promptTokens: number, completionTokens: number): void {
    const counts = this.#current(id);
    counts.promptTokens += promptTokens;
    counts.completionTokens += completionTokens;
  }

  noteQueue(id: string, where: 'waiting' | 'stored', calls: number): void {
    const counts = this.#current(id);
    counts[where] = Math.max(counts[where], calls);
  }

  noteReplicas(id: string, before: number, after: number): void {
    const counts = this.#current(id);
    const earlier = counts.replicas ?? { before, most: before };
    counts.replicas = { before: earlier.before, most: Math.max(earlier.most, after) };
  }

  read(ids: readonly string[], since: number): Counts[] {
    return [...this.#steps].flatMap(([at, byId]) => (at < since ? [] : ids.flatMap((id) => byId.get(id) ?? [])));
  }

  #current(id: string): Counts {
    const at = stepOf(this.now());
    const byId = this.#steps.get(at) ?? this.#begin(at);
    let counts = byId.get(id);
    if (!counts) {
      counts = { at, calls: 0, failed: 0, promptTokens: 0, completionTokens: 0, waiting: 0, stored: 0, latencies: {} };
      byId.set(id, counts);
      this.#size++;
    }
    return counts;
  }

  #begin(at: number): Map<string, Counts> {
    for (const [oldAt, byId] of this.#steps) {
      if (oldAt > at - KEPT_MS && this.#size <= MOST_COUNTS) break;
      this.#steps.delete(oldAt);
      this.#size -= byId.size;
    }
    const byId = new Map<string, Counts>();
    this.#steps.set(at, byId);
    return byId;
  }
}
