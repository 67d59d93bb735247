// From the gateways' counts to one series.

import type { Activity } from '../resources/journal.js';
import { type Counts, latencyOf, STEP_MS } from './call-counts.js';

function percentile(parts: readonly Counts[], share: number): number | undefined {
  const buckets = parts.flatMap(({ latencies }) => Object.entries(latencies)).sort(([a], [b]) => Number(a) - Number(b));
  let left = share * buckets.reduce((sum, [, calls]) => sum + calls, 0);
  for (const [bucket, calls] of buckets) {
    left -= calls;
    if (left <= 0) return Number(latencyOf(Number(bucket)).toPrecision(2));
  }
  return undefined;
}

/** `from` and `to` are the starts of the first step and the last. Replicas are worked out backwards, from `readyNow`. */
export function pointsOf(counts: readonly Counts[], from: number, to: number, readyNow: number): Activity['points'] {
  const byStep = new Map<number, Counts[]>();
  for (const each of counts) byStep.get(each.at)?.push(each) ?? byStep.set(each.at, [each]);
  const points: Activity['points'] = [];
  for (let at = to, ready = readyNow; at >= from; at -= STEP_MS) {
    const parts = byStep.get(at) ?? [];
    const sum = (name: 'calls' | 'failed' | 'waiting' | 'promptTokens' | 'completionTokens'): number =>
      parts.reduce((total, part) => total + part[name], 0);
    // Every gateway sees the same replicas and the same stored calls.
    const changes = parts.flatMap(({ replicas }) => replicas ?? []);
    points.push({
      time: new Date(at).toISOString(),
      replicas: Math.max(ready, ...changes.map(({ most }) => most)),
      queued: sum('waiting') + Math.max(0, ...parts.map(({ stored }) => stored)),
      calls: sum('calls'),
      failed: sum('failed'),
      medianMs: percentile(parts, 0.5),
      p95Ms: percentile(parts, 0.95),
      promptTokens: sum('promptTokens'),
      completionTokens: sum('completionTokens'),
    });
    ready = changes[0]?.before ?? ready;
  }
  return points.reverse();
}
