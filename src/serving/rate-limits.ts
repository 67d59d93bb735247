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

/** How soon to try again when it is only the tokens set aside for calls under way that fill a limit. */
const UNSETTLED_WAIT_MS = 1000;
/** A stream is stopped at this many times its limit. */
const OVERDRAFT = 2;

interface Slot {
  firstMs: number;
  lastMs: number;
  calls: number;
}

/** The calls, or tokens, of the last period. A slot's all count until its last one is a period old. */
class Window {
  /** The tabs that are open on it, and what they have set aside. */
  tabs = 0;
  setAside = 0;
  /** Oldest first. */
  readonly #slots: Slot[] = [];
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

  add(calls: number, nowMs: number): Slot {
    this.#calls += calls;
    const newest = this.#slots.at(-1);
    if (newest && nowMs - newest.firstMs < this.periodMs / SLOTS) {
      newest.lastMs = nowMs;
      newest.calls += calls;
      return newest;
    }
    const slot = { firstMs: nowMs, lastMs: nowMs, calls };
    this.#slots.push(slot);
    return slot;
  }

  /** Takes back what was added to `slot`, if that still counts. */
  refund(slot: Slot, calls: number): void {
    if (!this.#slots.includes(slot)) return;
    slot.calls -= calls;
    this.#calls -= calls;
  }
}

/** What one call has been charged in one window. */
class Charge {
  /** Oldest first. */
  readonly #parts: { slot: Slot; tokens: number }[] = [];
  readonly #prompt: number;
  readonly #setAside: number;
  #tokens = 0;

  constructor(
    private readonly window: Window,
    private readonly most: number,
    prompt: number,
    output: number,
    nowMs: number,
  ) {
    this.#prompt = Math.min(prompt, most);
    this.#setAside = Math.min(prompt + output, most);
    window.tabs++;
    window.setAside += this.#setAside;
    this.#raise(this.#setAside, nowMs);
  }

  advance(output: number, nowMs: number): boolean {
    return !this.#raise(this.#prompt + output, nowMs) || this.window.waitMs(OVERDRAFT * this.most, nowMs) === 0;
  }

  settle(tokens: number, nowMs: number): void {
    this.window.tabs--;
    this.window.setAside -= this.#setAside;
    this.#raise(tokens, nowMs);
    let excess = this.#tokens - tokens;
    for (const part of this.#parts.toReversed()) {
      const back = Math.min(excess, part.tokens);
      this.window.refund(part.slot, back);
      excess -= back;
    }
  }

  /** Gives whether that was more than it had been charged. */
  #raise(to: number, nowMs: number): boolean {
    const tokens = to - this.#tokens;
    if (tokens <= 0) return false;
    this.#tokens = to;
    const slot = this.window.add(tokens, nowMs);
    const newest = this.#parts.at(-1);
    if (newest?.slot === slot) newest.tokens += tokens;
    else if (this.#parts.push({ slot, tokens }) > SLOTS + 1) this.#parts.shift();
    return true;
  }
}

/** The tokens of one call, which are known only at its end. */
export interface TokenTab {
  /** Charges for `output` tokens so far. False if the call has outrun its estimate, and a limit is far exceeded. */
  advance(output: number, nowMs?: number): boolean;
  /** Puts what the call really used in place of all that it was charged. Call it once. */
  settle(tokens: number, nowMs?: number): void;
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
    const counters = countersOf(limits);
    const waitMs = this.#waitMs(counters, nowMs);
    if (waitMs === 0) for (const counter of counters) this.#windowOf(counter).add(1, nowMs);
    return waitMs;
  }

  /** The milliseconds until none of `limits` is reached. It counts nothing. */
  waitMs(limits: readonly Limit[], nowMs = performance.now()): number {
    return this.#waitMs(countersOf(limits), nowMs);
  }

  /** For a call to which `waitMs` has just said 0. Its estimated tokens count at once, up to the whole of each limit. */
  openTab(limits: readonly Limit[], prompt: number, output: number, nowMs = performance.now()): TokenTab {
    const charges = countersOf(limits).map(
      (counter) => new Charge(this.#windowOf(counter), counter.calls, prompt, output, nowMs),
    );
    return {
      advance: (soFar, atMs = performance.now()) => charges.map((each) => each.advance(soFar, atMs)).every(Boolean),
      settle: (tokens, atMs = performance.now()) => {
        for (const charge of charges) charge.settle(tokens, atMs);
      },
    };
  }

  #waitMs(counters: readonly Counter[], nowMs: number): number {
    if (nowMs >= this.#sweepAtMs) this.#sweep(nowMs);
    let waitMs = 0;
    let added = 0;
    for (const { project, id, calls } of counters) {
      const windows = this.#projects.get(project);
      const window = windows?.get(id);
      if (window) {
        const soonestMs = Math.max(UNSETTLED_WAIT_MS, window.waitMs(calls - 1 + window.setAside, nowMs));
        waitMs = Math.max(waitMs, Math.min(soonestMs, window.waitMs(calls - 1, nowMs)));
      } else if ((windows?.size ?? 0) + ++added > this.mostPerProject)
        waitMs = Math.max(waitMs, this.#sweepAtMs - nowMs);
    }
    return Math.ceil(waitMs);
  }

  #windowOf({ project, id, periodMs }: Counter): Window {
    const windows = this.#projects.get(project) ?? new Map<string, Window>();
    const window = windows.get(id) ?? new Window(periodMs);
    this.#projects.set(project, windows.set(id, window));
    return window;
  }

  #sweep(nowMs: number): void {
    this.#sweepAtMs = nowMs + SWEEP_EVERY_MS;
    for (const [project, windows] of this.#projects) {
      for (const [id, window] of windows) if (window.waitMs(0, nowMs) === 0 && window.tabs === 0) windows.delete(id);
      if (windows.size === 0) this.#projects.delete(project);
    }
  }
}
