import type { Peers } from '../gateway/peers.js';
import type { Etcd } from '../raft-view/etcd.js';
import type { Office } from '../raft-view/office.js';
import type { AgentConfig } from '../resources/config.js';
import { messageOf } from '../resources/errors.js';
import { parseDuration } from '../resources/quantity.js';
import type { Log } from '../runtime/log.js';
import { pause, pollUntil } from '../runtime/waiting.js';
import type { OpenCalls } from './open-calls.js';

/** Peers probe more than twice in this time. */
const NOTICE_MS = 1000;
const LAST_CALLS_MS = 5000;

interface DrainOptions {
  config: AgentConfig;
  etcd: Etcd;
  office: Office;
  peers: Peers;
  calls: OpenCalls;
  log: Log;
  signal: AbortSignal;
}

/** While no peer is fit to lead, this agent stays in office. */
async function handOver({ etcd, office, peers, log }: DrainOptions, attempt: number): Promise<void> {
  const { id, leader } = await etcd.status(1000);
  if (leader !== id) return;
  const heirs = (await etcd.members()).filter(({ name, learner }) => !learner && peers.isHealthy(name));
  const heir = heirs[attempt % heirs.length];
  if (!heir) return;
  await office.resign();
  await etcd.moveLeadershipTo(heir.id);
  log.info({ to: heir.name }, 'handed Raft leadership over');
}

/** Sends callers and leadership elsewhere for `drainTime`, serving all the while, and lets the last calls finish. */
export async function drain(options: DrainOptions): Promise<void> {
  const { config, peers, calls, log, signal } = options;
  const drainMs = parseDuration(config.drainTime);
  if (drainMs === 0) return;
  // Nobody is sent to an agent that is not ready, and one that is alone has nowhere to send them.
  const worthWaiting = peers.isHealthy(config.dc) && config.dcs.length > 1;
  peers.phase = 'leaving';
  calls.closeConnections();
  if (worthWaiting) {
    log.info({ drainTime: config.drainTime }, 'leaving');
    const deadline = performance.now() + drainMs;
    await pause(Math.min(NOTICE_MS, drainMs / 2), signal);
    let attempt = 0;
    do {
      await handOver(options, attempt++).catch((error) => log.warn({ cause: messageOf(error) }, 'cannot hand over'));
      await pause(100, signal);
    } while (performance.now() < deadline && !signal.aborted);
  }
  await pollUntil(() => calls.idle, LAST_CALLS_MS, signal);
}
