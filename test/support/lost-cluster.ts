import { readdirSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { Readable } from 'node:stream';
import { buffer } from 'node:stream/consumers';

/** Loses all that the appliance has stored. It comes back with the same keys, as an empty cluster. */
export async function loseCluster({ dir, stop, start }) {
  await stop();
  for (const name of readdirSync(dir).filter((each) => !['pki', 'keys.json'].includes(each)))
    rmSync(join(dir, name), { recursive: true });
  await start();
}

export async function takeBackup({ client }, options?) {
  return buffer(await client.backups.take(options));
}

export function restoreFrom({ client }, backup) {
  return client.backups.restore(() => Readable.from([backup]));
}
