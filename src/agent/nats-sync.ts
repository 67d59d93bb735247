import { open, readdir } from 'node:fs/promises';
import { join } from 'node:path';

/** NATS does not sync the files that describe a new stream, and a member that loses them to a power cut does not mend them. */
export async function syncNatsStore(dir: string): Promise<void> {
  for (const name of await readdir(dir, { recursive: true }).catch(() => [])) {
    // NATS removes files all the time.
    const file = await open(join(dir, name), 'r').catch(() => undefined);
    await file?.sync().finally(() => file.close());
  }
}
