import type { BlobStore } from '../jetstream/blob-store.js';
import type { View } from '../raft-view/view.js';
import type { AgentConfig } from '../resources/config.js';
import type { Demand } from '../resources/invocation.js';
import type { PeerStatus } from '../resources/peer.js';
import type { StoredModel } from '../resources/stored-model.js';
import type { Log } from '../runtime/log.js';
import type { AgentPki } from '../runtime/pki.js';
import type { Notifier } from '../runtime/waiting.js';

/** The calls that no replica has finished and that are stored, or that wait at any gateway. */
export interface Backlog {
  /** Fires at once when it grows. */
  readonly changed: Notifier;
  read(): Demand[];
}

/** What this agent knows of the servers outside that models name. */
interface RemoteHealth {
  readonly changed: Notifier;
  /** Why a model that is external or a peer's is withdrawn, if it is. */
  troubleOf(model: StoredModel): string | undefined;
  /** False while its peer has yet to be asked about it. */
  isKnown(model: StoredModel): boolean;
  /** Undefined while it has yet to be asked. */
  statusOfPeer(name: string): PeerStatus | undefined;
}

export interface LeaderOptions {
  config: AgentConfig;
  pki: AgentPki;
  view: View;
  blobs: BlobStore;
  backlog: Backlog;
  remotes: RemoteHealth;
  log: Log;
}
