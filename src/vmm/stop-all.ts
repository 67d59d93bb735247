import { join } from 'node:path';
import { isAlive } from '../runtime/processes.js';
import { removeCgroups } from './cgroups.js';
import { Guest } from './guest.js';
import { guestsFolder, listGuestUids, readGuestRecord } from './guest-record.js';

/** Shuts down the guests of a node whose daemon is not running. The next daemon frees their devices and taps, and boots again those that are wanted. */
export async function stopAllGuests(
  nodeDir: string,
  onError: (error: unknown) => void,
  graceMs?: number,
): Promise<void> {
  const stopOne = async (uid: string): Promise<void> => {
    const dir = join(guestsFolder(nodeDir), uid);
    const record = await readGuestRecord(dir);
    if (!record?.process || !isAlive(record.process)) return removeCgroups(dir);
    const guest = new Guest(dir, record, {
      adopted: true,
      bootTimeoutMs: 0,
      release: () => removeCgroups(dir),
      onChange: () => {},
      onError,
    });
    guest.stop(graceMs);
    await guest.done;
  };
  await Promise.all((await listGuestUids(nodeDir)).map((uid) => stopOne(uid).catch(onError)));
}
