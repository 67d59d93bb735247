import type { BlobStore } from '../jetstream/blob-store.js';
import type { View } from '../raft-view/view.js';
import type { AgentConfig } from '../resources/config.js';
import type { Demand } from '../resources/invocation.js';
import type { Log } from '../runtime/log.js';
import type { AgentPki } from '../runtime/pki.js';
import type { Notifier } from '../runtime/waiting.js';

/** The calls that no replica has finished and that are stored, or that wait at any gateway. */
export interface Backlog {
  /** Fires at once when it grows. */
  readonly changed: Notifier;
  read(): Demand[];
}

export interface LeaderOptions {
  config: AgentConfig;
  pki: AgentPki;
  view: View;
  blobs: BlobStore;
  backlog: Backlog;
  log: Log;
}
