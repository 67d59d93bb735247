import { existsSync } from 'node:fs';
import { readdir, rm, rmdir } from 'node:fs/promises';
import { basename } from 'node:path';
import { WeftError } from '../resources/errors.js';
import { lockFolder } from '../runtime/file-lock.js';
import { stopAllGuests } from '../vmm/stop-all.js';
import { dcsOf, devPaths, keyFolder, readSettings } from './layout.js';
import { clearLeftovers } from './leftovers.js';

/** Deletes what dev mode stored in `dir`, and nothing else. Returns whether there was anything. */
export async function resetDev(dir: string): Promise<boolean> {
  const settings = await readSettings(dir);
  if (!settings) {
    if (
      !existsSync(dir) ||
      (await readdir(dir)).every((name) => name.endsWith('.lock') || name === basename(keyFolder(dir)))
    )
      return false;
    throw new WeftError('environment', `${dir} is not a folder of "weft dev", so nothing was deleted`);
  }
  const lock = await lockFolder(dir, 'weft dev');
  try {
    await clearLeftovers(dir, settings);
    const { settings: marker, ...files } = devPaths(dir);
    const dcs = dcsOf(dir, settings);
    const failures: unknown[] = [];
    await Promise.all(dcs.map((dc) => stopAllGuests(dc.nodeDir, (error) => failures.push(error))));
    if (failures.length > 0) throw failures[0];
    // Only if it is empty: the user's keys stay.
    await rmdir(keyFolder(dir)).catch(() => {});
    // The marker goes last, so that an interrupted reset can be repeated.
    for (const path of [...dcs.map((dc) => dc.dir), ...Object.values(files), marker])
      await rm(path, { recursive: true, force: true });
    return true;
  } finally {
    await lock.stop();
  }
}
