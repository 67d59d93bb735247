import { join } from 'node:path';
import { guestsFolder } from '../vmm/guest-record.js';

/** The agent hands over and lets calls finish before it stops. */
export const STOP_GRACE_MS = 45_000;
export const APPLIANCE_UID = '0'.repeat(20);

/** The appliance lives apart from the tenants' guests, where no desired state reaches. */
export function appliancePaths(nodeDir: string) {
  const home = join(nodeDir, 'appliance');
  return {
    home,
    state: join(home, 'releases.json'),
    dataDisk: join(home, 'data.img'),
    /** The files of images, each named by its SHA-256. */
    files: join(home, 'files'),
    bundles: join(home, 'bundles'),
    guest: join(guestsFolder(home), APPLIANCE_UID),
  };
}
