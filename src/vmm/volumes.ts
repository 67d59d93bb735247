import { existsSync } from 'node:fs';
import { rm } from 'node:fs/promises';
import { join } from 'node:path';
import { WeftError } from '../resources/errors.js';
import type { Launch } from '../resources/guest.js';
import type { GuestRecord } from './guest-record.js';
import type { VmmTools } from './tools.js';
import { prepareDisk } from './writable-disk.js';

function volumeFile(nodeDir: string, uid: string): string {
  return join(nodeDir, 'volumes', `${uid}.img`);
}

/** `before` is the guest's last boot, which the cluster may not have heard of. */
export function withUsedVolumes(launch: Launch, before: GuestRecord | undefined): Launch {
  const wasUsed = (uid: string): boolean =>
    before?.launch.volumes.some((each) => each.uid === uid && (each.used || before.process)) ?? false;
  return { ...launch, volumes: launch.volumes.map((each) => ({ ...each, used: each.used || wasUsed(each.uid) })) };
}

/** Their files, in order. */
export async function prepareVolumes(nodeDir: string, { volumes }: Launch, tools: VmmTools): Promise<string[]> {
  for (const { uid, bytes, path, used } of volumes) {
    const file = volumeFile(nodeDir, uid);
    // An empty one in its place would pass for the real thing, and a database would start afresh on it.
    if (used && !existsSync(file))
      throw new WeftError(
        'environment',
        `the volume for ${path} is missing from its host: an admin must put volumes/${uid}.img back in the node's folder`,
      );
    await prepareDisk(file, bytes, tools);
  }
  return volumes.map(({ uid }) => volumeFile(nodeDir, uid));
}

/** Only when the cluster says so, and never because a volume is not mentioned. */
export function removeVolume(nodeDir: string, uid: string): Promise<void> {
  return rm(volumeFile(nodeDir, uid), { force: true });
}
