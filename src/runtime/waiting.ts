import { setTimeout as delay } from 'node:timers/promises';

/** Sleeps, and returns early, without an error, when `signal` aborts. */
export function pause(ms: number, signal?: AbortSignal): Promise<void> {
  return delay(Math.max(0, ms), undefined, { signal }).catch(() => {});
}

/** Polls until `check` holds. False if the time ran out or `signal` aborted first. */
export async function pollUntil(
  check: () => boolean | Promise<boolean>,
  timeoutMs: number,
  signal?: AbortSignal,
): Promise<boolean> {
  const deadline = performance.now() + timeoutMs;
  while (!(await check())) {
    if (signal?.aborted || performance.now() > deadline) return false;
    await pause(25, signal);
  }
  return true;
}

/** Like `Promise.all`, but it throws only once none is under way, so that the caller can clean up. */
export async function finishAll(steps: readonly Promise<unknown>[]): Promise<void> {
  for (const step of await Promise.allSettled(steps)) if (step.status === 'rejected') throw step.reason;
}

/** Tells listeners that something happened. */
export class Notifier<Event = void> {
  readonly #listeners = new Set<(event: Event) => void>();

  /** Returns the way to stop listening. */
  listen(listener: (event: Event) => void): () => void {
    this.#listeners.add(listener);
    return () => this.#listeners.delete(listener);
  }

  notify(event: Event): void {
    for (const listener of [...this.#listeners]) listener(event);
  }

  /** Checks now and after each event. False if the time ran out or `signal` aborted first. */
  async until(check: () => boolean, timeoutMs: number, signal?: AbortSignal): Promise<boolean> {
    if (check()) return true;
    if (signal?.aborted) return false;
    return new Promise((resolve) => {
      const finish = (met: boolean): void => {
        stopListening();
        clearTimeout(timer);
        signal?.removeEventListener('abort', giveUp);
        resolve(met);
      };
      const giveUp = (): void => finish(false);
      const stopListening = this.listen(() => check() && finish(true));
      const timer = setTimeout(giveUp, Math.max(0, timeoutMs));
      signal?.addEventListener('abort', giveUp);
    });
  }
}

export interface Loop {
  /** Asks for a pass now, or right after the one that is running. */
  wake(): void;
  /** Settles when the signal has aborted and the last pass is over. */
  done: Promise<void>;
}

/** Runs `pass` at once, then whenever woken and at least every `everyMs`, one at a time, until `signal` aborts. */
export function startLoop(
  pass: () => void | Promise<void>,
  { everyMs, signal, onError }: { everyMs: number; signal: AbortSignal; onError: (error: unknown) => void },
): Loop {
  const woken = new Notifier();
  let wanted = false;
  const run = async (): Promise<void> => {
    // The caller gets its handle before the first pass, which may use it.
    await Promise.resolve();
    while (!signal.aborted) {
      wanted = false;
      try {
        await pass();
      } catch (error) {
        if (!signal.aborted) onError(error);
      }
      await new Promise(setImmediate);
      await woken.until(() => wanted, everyMs, signal);
    }
  };
  return {
    wake: () => {
      wanted = true;
      woken.notify();
    },
    done: run(),
  };
}
