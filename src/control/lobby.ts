import { status } from '@grpc/grpc-js';
import { messageOf } from '../resources/errors.js';
import { pause } from '../runtime/waiting.js';
import { refuse, type SessionCall } from './host-session.js';

/** A host gives up on a leader that is silent for 3 s, and its next handshake would only add to the work. */
const REASSURE_MS = 1000;
/** Enough for the last session's first messages to be read, and for whatever else is due. */
const BETWEEN_MS = 2;
/** Under load a turn of the event loop takes many times that, and one host in each would be too few for their leases. */
const MOST_AT_ONCE = 8;

/**
 * Begins hosts' sessions a few at a time. Each takes milliseconds, so a thousand in one turn of the event loop would cost
 * the leader its office, and the hosts that it serves their leases.
 */
export class Lobby {
  /** Each has the oldest first. */
  readonly #urgent = new Set<SessionCall>();
  readonly #others = new Set<SessionCall>();
  #busy = false;

  constructor(private readonly begin: (call: SessionCall) => void) {}

  /** Those that are `urgent` go ahead of all others. */
  enter(call: SessionCall, urgent: boolean): void {
    const line = urgent ? this.#urgent : this.#others;
    line.add(call);
    call.once('cancelled', () => line.delete(call));
    if (!this.#busy) void this.#letIn();
  }

  async #letIn(): Promise<void> {
    this.#busy = true;
    const timer = setInterval(() => {
      for (const call of [...this.#urgent, ...this.#others]) call.write({});
    }, REASSURE_MS);
    for (let due = 1; this.#urgent.size + this.#others.size > 0; ) {
      for (; due > 0; due--) this.#beginNext();
      const since = performance.now();
      await pause(BETWEEN_MS);
      due = Math.max(1, Math.min(MOST_AT_ONCE, Math.floor((performance.now() - since) / BETWEEN_MS)));
    }
    clearInterval(timer);
    this.#busy = false;
  }

  #beginNext(): void {
    const line = this.#urgent.size > 0 ? this.#urgent : this.#others;
    const [call] = line;
    if (!call) return;
    line.delete(call);
    try {
      this.begin(call);
    } catch (error) {
      // As gRPC does for a handler that throws.
      refuse(call, status.UNKNOWN, messageOf(error));
    }
  }
}
