import { jetstreamManager, type PeerInfo, type StreamInfo } from '@nats-io/jetstream';
import { millis } from '@nats-io/transport-node';
import type { Nats } from './connection.js';

/** A member of a stream that is written all the time is hardly ever quite current. */
const BUSY_LAG = 1000;
const BUSY_SILENCE_MS = 3000;

function copiesOf({ config, cluster }: StreamInfo): number {
  if (!cluster) return 1;
  const keepsUp = ({ current, offline, lag = 0, active }: PeerInfo): boolean =>
    !offline &&
    (config.name.startsWith('OBJ_')
      ? current && !lag
      : current || (lag > 0 && lag < BUSY_LAG && millis(active) < BUSY_SILENCE_MS));
  return cluster.leader ? 1 + (cluster.replicas ?? []).filter(keepsUp).length : 0;
}

/** How many DCs hold every blob and every stored call. */
export async function countCopies(nats: Nats): Promise<number> {
  const manager = await jetstreamManager(await nats.connection(), { timeout: 2000, checkAPI: false });
  const streams = await manager.streams.list().next();
  return streams.some(({ config }) => config.name.startsWith('OBJ_')) ? Math.min(...streams.map(copiesOf)) : 0;
}
