import type { Registry } from 'prom-client';
import type { WritePath } from '../gateway/write-path.js';
import type { Metering } from '../inference/model-call.js';
import type { View } from '../raft-view/view.js';
import type { AgentConfig } from '../resources/config.js';
import type { Log } from '../runtime/log.js';
import type { Running } from '../runtime/teardown.js';

interface UsageOptions {
  config: AgentConfig;
  view: View;
  write: WritePath;
  log: Log;
  metrics: Registry;
}

// PLACEHOLDER
export async function startUsage(_options: UsageOptions): Promise<Metering & Running> {
  return { open: () => ({ edits: {}, watch: ({ answer }) => answer.body, giveUp: () => {} }), stop: async () => {} };
}
