import { setMaxListeners } from 'node:events';
import { MaybeApplied } from '../raft-view/group-commit.js';

/** How much earlier than its own deadline a write may be given up. */
const SLACK_MS = 50;

/**
 * How long the writes that go to one leader at about the same time wait for it. They share a signal and a timer, which
 * cost more than deciding a write does.
 */
export class Patience {
  readonly #over = new AbortController();
  readonly signal: AbortSignal = this.#over.signal;
  readonly #waiting = new Set<(error: unknown) => void>();
  readonly #timer: NodeJS.Timeout;
  readonly #stopWatching: (() => void) | undefined;
  #ended = false;

  /** `watch` may give up sooner, and returns the way to stop it. `deadline` is on `performance.now()`'s clock. */
  constructor(
    private readonly deadline: number,
    watch: (giveUp: () => void) => (() => void) | undefined,
  ) {
    setMaxListeners(0, this.signal);
    this.#timer = setTimeout(() => this.#giveUp(), deadline - performance.now());
    this.#stopWatching = watch(() => this.#giveUp());
  }

  suits(deadline: number): boolean {
    return !this.#ended && deadline >= this.deadline && deadline <= this.deadline + SLACK_MS;
  }

  waitFor<Value>(answer: Promise<Value>): Promise<Value> {
    return new Promise((resolve, reject) => {
      const leave = (): void => {
        this.#waiting.delete(reject);
        if (this.#waiting.size === 0) this.#end();
      };
      this.#waiting.add(reject);
      answer.then(resolve, reject).then(leave);
    });
  }

  #giveUp(): void {
    this.#end();
    for (const reject of this.#waiting) reject(new MaybeApplied('the leader did not answer in time'));
    this.#over.abort();
  }

  #end(): void {
    this.#ended = true;
    clearTimeout(this.#timer);
    this.#stopWatching?.();
  }
}
