import type { Readable } from 'node:stream';
import type { CallStore } from '../jetstream/call-store.js';
import type { Notices } from '../jetstream/notices.js';
import type { View } from '../raft-view/view.js';
import type { AgentConfig } from '../resources/config.js';
import type { Log } from '../runtime/log.js';

export const STORED_ROUTES = {
  held: '/v1/calls/held',
  offer: '/v1/calls/offer',
  answer: '/v1/calls/answer',
};

/** The other agents. */
interface Neighbours {
  ask(dc: string, path: string, question: object, timeoutMs: number, signal: AbortSignal): Promise<unknown>;
  open(dc: string, path: string, question: object, timeoutMs: number): Promise<Readable>;
  isHealthy(dc: string): boolean;
  /** Undefined for one that this agent does not hear. */
  healthOf(dc: string): object | undefined;
  /** `silent` only if no other agent hears it either. */
  troubleOf(dc: string): string | undefined;
}

/** What every part of the stored path works with. */
export interface StoredMeans {
  config: AgentConfig;
  view: View;
  peers: Neighbours;
  store: CallStore;
  notices: Notices;
  log: Log;
  signal: AbortSignal;
}
