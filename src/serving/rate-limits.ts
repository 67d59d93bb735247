import { parseRates } from '../resources/rate.js';

export interface Limit {
  /** What is counted, as `PROJECT/ANYTHING`. Each project has its own room for counters. */
  key: string;
  /** As `rateSchema` takes it. When it changes, the calls counted for a period still count. */
  rate: string;
}

/** Calls within this part of a period share a slot. That bounds a window's size, whatever its rate. */
const SLOTS = 32;
const SWEEP_EVERY_MS = 10_000;

/** The calls of the last period. A slot's calls all count until its last one is a period old. */
class Window {
  /** Oldest first. */
  readonly #slots: { firstMs: number; lastMs: number; calls: number }[] = [];
  #calls = 0;

  constructor(private readonly periodMs: number) {}

  /** How long until it holds at most `most` calls. */
  waitMs(most: number, nowMs: number): number {
    while (this.#slots[0] && this.#slots[0].lastMs + this.periodMs <= nowMs)
      this.#calls -= this.#slots.shift()?.calls ?? 0;
    let excess = this.#calls - most;
    if (excess <= 0) return 0;
    for (const { lastMs, calls } of this.#slots) {
      excess -= calls;
      if (excess <= 0) return lastMs + this.periodMs - nowMs;
    }
    return this.periodMs;
  }

  add(calls: number, nowMs: number): void {
    this.#calls += calls;
    const newest = this.#slots.at(-1);
    if (newest && nowMs - newest.firstMs < this.periodMs / SLOTS) {
      newest.lastMs = nowMs;
      newest.calls += calls;
    } else this.#slots.push({ firstMs: nowMs, lastMs: nowMs, calls });
  }
}

interface Counter {
  project: string;
  id: string;
  periodMs: number;
  calls: number;
}

/** One for each key and period, with the strictest of its rates. */
function countersOf(limits: readonly Limit[]): Counter[] {
  const counters: Counter[] = [];
  for (const { key, rate } of limits) {
    const project = key.split('/', 1)[0] ?? '';
    for (const { calls, periodMs } of parseRates(rate)) {
      const id = `${periodMs} ${key}`;
      const same = counters.find((counter) => counter.id === id);
      if (same) same.calls = Math.min(same.calls, calls);
      else counters.push({ project, id, periodMs, calls });
    }
  }
  return counters;
}

/**
 * One gateway's counts. At N calls a period, a burst of N passes, no stretch of one period ever holds more than N,
 * and a call is refused only if N passed in the last 33/32 of a period.
 */
export class RateLimits {
  readonly #projects = new Map<string, Map<string, Window>>();
  #sweepAtMs = Number.NEGATIVE_INFINITY;

  /** A project that has `mostPerProject` counters in use gets no more: to drop one would lift its limit. */
  constructor(private readonly mostPerProject = 20_000) {}

  /** How many counters it holds. */
  get size(): number {
    return [...this.#projects.values()].reduce((sum, windows) => sum + windows.size, 0);
  }

  /** Counts a call against all `limits` and gives 0, or counts nothing and gives the milliseconds to wait. */
  take(limits: readonly Limit[], nowMs = performance.now()): number {
    if (nowMs >= this.#sweepAtMs) this.#sweep(nowMs);
    const counters = countersOf(limits);
    let waitMs = 0;
    let added = 0;
    for (const { project, id, calls } of counters) {
      const windows = this.#projects.get(project);
      const window = windows?.get(id);
      if (window) waitMs = Math.max(waitMs, window.waitMs(calls - 1, nowMs));
      else if ((windows?.size ?? 0) + ++added > this.mostPerProject) waitMs = Math.max(waitMs, this.#sweepAtMs - nowMs);
    }
    if (waitMs > 0) return Math.ceil(waitMs);
    for (const { project, id, periodMs } of counters) {
      const windows = this.#projects.get(project) ?? new Map<string, Window>();
      const window = windows.get(id) ?? new Window(periodMs);
      this.#projects.set(project, windows.set(id, window));
      window.add(1, nowMs);
    }
    return 0;
  }

  #sweep(nowMs: number): void {
    this.#sweepAtMs = nowMs + SWEEP_EVERY_MS;
    for (const [project, windows] of this.#projects) {
      for (const [id, window] of windows) if (window.waitMs(0, nowMs) === 0) windows.delete(id);
      if (windows.size === 0) this.#projects.delete(project);
    }
  }
}
