import { jetstreamManager } from '@nats-io/jetstream';
import type { Nats } from './connection.js';
import { BLOB_STREAM } from './streams.js';

/** How many DCs hold every blob. */
export async function countCopies(nats: Nats): Promise<number> {
  const manager = await jetstreamManager(await nats.connection(), { timeout: 2000, checkAPI: false });
  const bucket = await manager.streams.info(BLOB_STREAM);
  if (!bucket.cluster) return 1;
  const { leader, replicas = [] } = bucket.cluster;
  return leader ? 1 + replicas.filter(({ current, offline, lag }) => current && !offline && !lag).length : 0;
}
