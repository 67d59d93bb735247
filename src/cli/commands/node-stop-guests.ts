import { existsSync } from 'node:fs';
import { resolve } from 'node:path';
import { appliancePaths, STOP_GRACE_MS } from '../../appliance-keeper/layout.js';
import { handOver } from '../../node-daemon/launcher.js';
import { messageOf, WeftError } from '../../resources/errors.js';
import { lockFolder } from '../../runtime/file-lock.js';
import { stopAllGuests } from '../../vmm/stop-all.js';
import { tell } from '../terminal.js';

export async function stopGuests(options: { dir: string }): Promise<void> {
  const dir = resolve(options.dir);
  if (!existsSync(dir)) throw new WeftError('invalid', `${dir} does not exist: give the --dir of "weft node run"`);
  if (await handOver(dir, new AbortController().signal)) return;
  // A daemon would boot them again.
  const lock = await lockFolder(dir, 'weft node', 'stop it first');
  const problems: string[] = [];
  const note = (error: unknown): void => void problems.push(messageOf(error));
  tell('Stopping the guests');
  await stopAllGuests(dir, note);
  // Last, since guests may use its DNS and its API until they end.
  const appliance = appliancePaths(dir).home;
  if (existsSync(appliance)) tell('Stopping the appliance');
  await stopAllGuests(appliance, note, STOP_GRACE_MS);
  await lock.stop();
  if (problems.length > 0) throw new WeftError('environment', `not every guest ended in order: ${problems.join('; ')}`);
}
