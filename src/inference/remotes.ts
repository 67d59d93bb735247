import type { View } from '../raft-view/view.js';
import type { AgentConfig } from '../resources/config.js';
import { WeftError } from '../resources/errors.js';
import type { Log } from '../runtime/log.js';
import type { AgentPki } from '../runtime/pki.js';
import type { Running } from '../runtime/teardown.js';
import { Notifier } from '../runtime/waiting.js';
import type { RemoteModels } from './model-call.js';

export interface RemotesOptions {
  config: AgentConfig;
  pki: AgentPki;
  view: View;
  log: Log;
}

// PLACEHOLDER
export async function startRemotes(_options: RemotesOptions): Promise<RemoteModels & Running & { changed: Notifier }> {
  return {
    clusterId: '0',
    changed: new Notifier(),
    troubleOf: () => undefined,
    send: () => Promise.reject(new WeftError('internal', 'PLACEHOLDER')),
    stop: async () => {},
  };
}
