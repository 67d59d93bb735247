// What the proxy and the worker know of this host's replicas. Both take their slots here, so concurrency holds for both.

import type { IncomingMessage } from 'node:http';
import type { Readable } from 'node:stream';
import type { Serve, Serving } from '../resources/guest.js';
import type { Invocation } from '../resources/invocation.js';
import type { Notifier } from '../runtime/waiting.js';

/** The right to run one call on one replica. */
export interface Slot {
  /**
   * Sends the call over HTTP/1.1, with the version header, and the replica's own path if it names none. It throws
   * `function_failed` or `function_timeout`; later the answer's body fails instead. `signal` aborts the call.
   */
  send(
    call: Pick<Invocation, 'method' | 'path' | 'headers'>,
    body: Readable,
    length: number | undefined,
    signal: AbortSignal,
  ): Promise<IncomingMessage>;
  /** Safe to repeat. */
  release(): void;
}

export interface ReplicaSlots {
  /** Fires when `open` may have changed. */
  readonly changed: Notifier;
  /** The replicas that are healthy and not about to stop. `free` may count a slot that can be taken only as its call ends. */
  open(): { instance: string; serve: Serve; serving: Serving; free: number }[];
  /** Undefined if it is full, or takes no calls. */
  take(instance: string, source: 'gateway' | 'buffer'): Slot | undefined;
}
