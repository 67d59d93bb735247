/** What calls a call off. */
export type Cancellation = Life | AbortSignal;

/** An AbortController and its signal in one. Making and listening to a real one is a large part of a short call's cost. */
export class Life {
  #reason: Error | undefined;
  #controller: AbortController | undefined;
  readonly #listeners: (() => void)[] = [];

  get aborted(): boolean {
    return this.#reason !== undefined;
  }

  get reason(): Error | undefined {
    return this.#reason;
  }

  /** For what takes only a real one. It is made at its first use. */
  get signal(): AbortSignal {
    this.#controller ??= new AbortController();
    if (this.#reason) this.#controller.abort(this.#reason);
    return this.#controller.signal;
  }

  abort(reason: Error): void {
    if (this.#reason) return;
    this.#reason = reason;
    this.#controller?.abort(reason);
    while (this.#listeners.length > 0) this.#listeners.shift()?.();
  }

  throwIfAborted(): void {
    if (this.#reason) throw this.#reason;
  }

  addEventListener(_: 'abort', listener: () => void): void {
    if (!this.#reason) this.#listeners.push(listener);
  }

  removeEventListener(_: 'abort', listener: () => void): void {
    const at = this.#listeners.indexOf(listener);
    if (at >= 0) this.#listeners.splice(at, 1);
  }
}

export function signalOf(cancellation: Cancellation): AbortSignal {
  return cancellation instanceof Life ? cancellation.signal : cancellation;
}
