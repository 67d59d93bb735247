import type { IncomingMessage } from 'node:http';

/** Limits how long each request's body may take to arrive. Node's own limit cannot be lifted for one request. */
export class BodyDeadlines {
  readonly #timers = new WeakMap<IncomingMessage, NodeJS.Timeout>();

  constructor(
    private readonly limitMs: number,
    private readonly onLate: (incoming: IncomingMessage) => void,
  ) {}

  start(incoming: IncomingMessage): void {
    if (!incoming.headers['content-length'] && !incoming.headers['transfer-encoding']) return;
    this.#timers.set(incoming, setTimeout(() => incoming.complete || this.onLate(incoming), this.limitMs).unref());
    incoming.once('close', () => incoming.complete && this.lift(incoming));
  }

  lift(incoming: IncomingMessage): void {
    clearTimeout(this.#timers.get(incoming));
  }
}
