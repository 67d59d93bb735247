import { unlessAborted } from './deadline.js';
import { Notifier } from './waiting.js';

export interface Waiter {
  onProgress(text: string): void;
  signal: AbortSignal;
}

/** One piece of work that many wait for. It is stopped when the last of them has left. */
export class SharedBuild {
  /** Settles when the work is over and has cleared up. Never rejects. */
  readonly over: Promise<void>;
  readonly #result: Promise<void>;
  readonly #abort = new AbortController();
  readonly #progress = new Notifier<string>();
  #latest = '';
  #waiters = 0;
  #ended = false;

  constructor(work: (signal: AbortSignal, onProgress: (text: string) => void) => Promise<void>) {
    const report = (text: string): void => {
      if (text === this.#latest) return;
      this.#latest = text;
      this.#progress.notify(text);
    };
    this.#result = work(this.#abort.signal, report).finally(() => {
      this.#ended = true;
    });
    this.over = this.#result.catch(() => {});
  }

  get joinable(): boolean {
    return !this.#ended && !this.#abort.signal.aborted;
  }

  async wait(waiter: Waiter): Promise<void> {
    const tell = (text: string): void => {
      try {
        waiter.onProgress(text);
      } catch {
        // One waiter's fault must not fail the build for the others.
      }
    };
    this.#waiters++;
    const stopListening = this.#progress.listen(tell);
    try {
      if (this.#latest) tell(this.#latest);
      await unlessAborted(this.#result, waiter.signal);
    } finally {
      stopListening();
      if (--this.#waiters === 0) this.stop(waiter.signal.reason);
    }
  }

  stop(reason: unknown): void {
    this.#abort.abort(reason);
  }
}
