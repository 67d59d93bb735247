// NATS drops the streams of a standalone store when it joins a cluster, so the two kinds are kept apart.

import { existsSync } from 'node:fs';
import { rename, rm } from 'node:fs/promises';
import { join } from 'node:path';
import type { AgentConfig } from '../resources/config.js';
import { syncPath } from '../runtime/files.js';

/** The names of a NATS server's folder and files in `dataDir`. */
export const NATS = 'nats';
/** The store from when this was the only DC, until its blobs are copied. */
export const NATS_ALONE = 'nats-alone';
const COPIED = 'nats-copied';

export function hasClusteredStore(dataDir: string): boolean {
  return existsSync(join(dataDir, NATS, 'jetstream', '$SYS', '_js_'));
}

async function move(dataDir: string, from: string, to: string): Promise<void> {
  await rename(join(dataDir, from), join(dataDir, to));
  await syncPath(dataDir);
}

function remove(dataDir: string, name: string): Promise<void> {
  return rm(join(dataDir, name), { recursive: true, force: true });
}

/** Puts the right kind of store in place, while no server runs. Returns whether there are blobs to carry over. */
export async function arrangeStores({ dataDir, dcs }: AgentConfig): Promise<boolean> {
  await remove(dataDir, COPIED);
  const hasAlone = (): boolean => existsSync(join(dataDir, NATS_ALONE));
  if (dcs.length > 1) {
    if (!hasClusteredStore(dataDir) && existsSync(join(dataDir, NATS, 'jetstream', '$G', 'streams')))
      await move(dataDir, NATS, NATS_ALONE);
    return hasAlone();
  }
  if (existsSync(join(dataDir, NATS)) && (hasAlone() || hasClusteredStore(dataDir))) {
    await remove(dataDir, 'nats.removed');
    await move(dataDir, NATS, 'nats.removed');
  }
  if (hasAlone()) await move(dataDir, NATS_ALONE, NATS);
  return false;
}

/** It is renamed first, so that half a store is never taken for a whole one. */
export async function dropAloneStore(dataDir: string): Promise<void> {
  await move(dataDir, NATS_ALONE, COPIED);
  await remove(dataDir, COPIED);
}
