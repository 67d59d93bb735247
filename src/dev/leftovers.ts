import { rm } from 'node:fs/promises';
import { endSupervised } from '../runtime/supervisor.js';
import { type DevSettings, dcsOf, devPaths, holdFile } from './layout.js';

/** Clears what a dev mode that was killed may have left, but for its guests: the next node daemon adopts those. */
export async function clearLeftovers(dir: string, settings: DevSettings): Promise<void> {
  await rm(devPaths(dir).ready, { force: true });
  for (const dc of dcsOf(dir, settings)) {
    for (const name of ['node', 'agent', 'etcd', 'nats']) await endSupervised(dc.dir, name, 0);
    for (const process of ['node', 'agent'] as const) await rm(holdFile(dc, process), { force: true });
  }
}
