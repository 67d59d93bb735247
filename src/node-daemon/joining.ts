// When a host asks to join, and how often it asks again.

import type { ApplianceKeeper } from '../appliance-keeper/keeper.js';
import type { ClientOptions } from '../client/transport.js';
import type { NodeConfig } from '../resources/config.js';
import { messageOf, WeftError } from '../resources/errors.js';
import type { Credential } from '../runtime/certificates.js';
import type { Log } from '../runtime/log.js';
import { pause, pollUntil } from '../runtime/waiting.js';
import { joinCluster } from './identity.js';

const REJOIN_EVERY_MS = 2000;

export interface JoinOptions {
  dir: string;
  config: NodeConfig;
  connection: ClientOptions;
  log: Log;
}

/** For a host that has no certificate yet. One that runs an appliance waits for that first. */
export async function joinFirst(
  { dir, config, connection, log }: JoinOptions,
  keeper: ApplianceKeeper | undefined,
  signal: AbortSignal,
): Promise<Credential> {
  if (keeper) {
    log.info('waiting for the appliance to reach a quorum; "weft appliance logs" shows how it fares');
    await pollUntil(() => keeper.ready, Number.POSITIVE_INFINITY, signal);
  }
  for (;;) {
    try {
      return await joinCluster(dir, config, connection, signal);
    } catch (error) {
      // An appliance needs its keeper whatever the cluster says of its host.
      if (!(keeper || (error instanceof WeftError && error.status === 503)) || signal.aborted) throw error;
      log.warn({ cause: messageOf(error) }, 'cannot join yet');
      await pause(REJOIN_EVERY_MS, signal);
    }
  }
}

/** What to call each time that the cluster refuses this host: an admin may have given it a new token. */
export function rejoiner(
  { dir, config, connection, log }: JoinOptions,
  signal: AbortSignal,
): (why: string) => Promise<void> {
  let refusal = '';
  return async (why) => {
    await joinCluster(dir, config, connection, signal).catch((error) => {
      if (refusal !== messageOf(error))
        log.error({ cause: why, rejoin: messageOf(error) }, 'the cluster refuses this host');
      refusal = messageOf(error);
      return pause(REJOIN_EVERY_MS, signal);
    });
  };
}
