// Between the guests of a host and the code that serves calls with them.

import type { Serve, Serving } from '../resources/guest.js';
import type { Endpoint } from '../runtime/listen.js';
import type { Notifier } from '../runtime/waiting.js';

/** A replica whose command runs. */
export interface RunningReplica {
  instance: string;
  serve: Serve;
  serving: Serving;
  /** Where this host reaches `serve.port`. It is good only while the replica is listed. */
  reach: Endpoint;
  /** Whether its init has seen the port open. */
  listening: boolean;
  /** It is to stop, and waits for `ReplicaGate.mayStop`. */
  stopping: boolean;
}

export interface ReplicaGate {
  /** Fires when either answer may have changed. */
  readonly changed: Notifier;
  /** `reason` says why not. */
  healthOf(instance: string): { ready: boolean; reason?: string | undefined };
  /** Whether it has finished its calls, or has had its drain time. It takes none after this was asked. */
  mayStop(instance: string): boolean;
}

export interface ReplicaSource {
  readonly changed: Notifier;
  replicas(): RunningReplica[];
  /** To be awaited once a replica is first healthy, with no connection to it open, before its first call. It never fails. */
  beforeFirstCall(instance: string): Promise<void>;
  setGate(gate: ReplicaGate): void;
}
