import type { Replica } from '../raft-view/replica.js';
import { pause } from '../runtime/waiting.js';

/** However many ask, etcd is asked no more often than this. */
const EVERY_MS = 100;

/** A catch-up for requests that anyone can send. Those who ask at about the same time share one, and the first one's timeout. */
export function sharedCatchUp(replica: Pick<Replica, 'view' | 'catchUp'>): (timeoutMs?: number) => Promise<void> {
  /** One that has not begun. One that has may be older than what is looked for. */
  let next: Promise<void> | undefined;
  let lastAtMs = Number.NEGATIVE_INFINITY;
  const run = async (timeoutMs: number | undefined): Promise<void> => {
    await pause(lastAtMs + EVERY_MS * replica.view.slowness - performance.now());
    lastAtMs = performance.now();
    next = undefined;
    await replica.catchUp(timeoutMs);
  };
  return (timeoutMs) => {
    next ??= run(timeoutMs);
    return next;
  };
}
