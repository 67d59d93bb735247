// The archive with all that a host runs.

import { packageFile, readIfPresent } from './files.js';
import { sha256 } from './secrets.js';
import { version } from './version.js';

export const hostPackage = {
  archive: 'weft-host.tar.gz',
  folder: 'weft-host',
  /** In that folder. It tells one build from another. */
  checksums: 'SHA256SUMS',
};

export function releaseOf(ofVersion: string, checksums: string): string {
  return `${ofVersion}+${sha256(checksums).slice(0, 8)}`;
}

/** Of this very program. One that is not from a host package has only its version. */
export async function ownRelease(): Promise<string> {
  const checksums = await readIfPresent(packageFile(hostPackage.checksums));
  return checksums === undefined ? version : releaseOf(version, checksums);
}
