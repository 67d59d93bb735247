import { status } from '@grpc/grpc-js';
import { messageOf } from '../resources/errors.js';
import { pause } from '../runtime/waiting.js';
import { refuse, type SessionCall } from './host-session.js';

/** A host gives up on a leader that is silent for 3 s, and its next handshake would only add to the work. */
const REASSURE_MS = 1000;
/** Enough for the last session's first messages to be read, and for whatever else is due. */
const BETWEEN_MS = 2;

/**
 * Begins hosts' sessions one at a time. Each takes milliseconds, so a thousand in one turn of the event loop would cost
 * the leader its office, and the hosts that it serves their leases.
 */
export class Lobby {
  /** Oldest first. */
  readonly #waiting = new Set<SessionCall>();
  #busy = false;

  constructor(private readonly begin: (call: SessionCall) => void) {}

  enter(call: SessionCall): void {
    this.#waiting.add(call);
    call.once('cancelled', () => this.#waiting.delete(call));
    if (!this.#busy) void this.#letIn();
  }

  async #letIn(): Promise<void> {
    this.#busy = true;
    const timer = setInterval(() => {
      for (const call of this.#waiting) call.write({});
    }, REASSURE_MS);
    for (const call of this.#waiting) {
      this.#waiting.delete(call);
      try {
        this.begin(call);
      } catch (error) {
        // As gRPC does for a handler that throws.
        refuse(call, status.UNKNOWN, messageOf(error));
      }
      await pause(BETWEEN_MS);
    }
    clearInterval(timer);
    this.#busy = false;
  }
}
