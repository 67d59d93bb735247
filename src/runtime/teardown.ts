import { setMaxListeners } from 'node:events';

export interface Running {
  stop(): Promise<void>;
}

/** Collects the ways to stop the parts of something, and runs them in reverse. */
export class Teardown implements Running {
  readonly #steps: (() => unknown)[] = [];
  readonly #abort = new AbortController();
  #stopped: Promise<void> | undefined;
  /** Aborts as stopping begins. */
  readonly signal: AbortSignal = this.#abort.signal;

  constructor() {
    setMaxListeners(0, this.signal);
  }

  defer(step: () => unknown): void {
    this.#steps.push(step);
  }

  add<Part extends Running>(part: Part): Part {
    this.defer(() => part.stop());
    return part;
  }

  /** One step's failure does not hold up the others; the first is thrown at the end. */
  stop(): Promise<void> {
    this.#stopped ??= (async () => {
      this.#abort.abort();
      const failures: unknown[] = [];
      for (const step of this.#steps.toReversed()) {
        try {
          await step();
        } catch (error) {
          failures.push(error);
        }
      }
      if (failures.length > 0) throw failures[0];
    })();
    return this.#stopped;
  }
}

/** Starts something of many parts. If that fails half-way, the parts that did start are stopped. */
export async function assemble<Result>(start: (teardown: Teardown) => Promise<Result>): Promise<Result & Running> {
  const teardown = new Teardown();
  try {
    return { ...(await start(teardown)), stop: () => teardown.stop() };
  } catch (error) {
    await teardown.stop().catch(() => {});
    throw error;
  }
}
