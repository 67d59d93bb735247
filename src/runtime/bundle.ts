import { existsSync } from 'node:fs';
import { readdir, rm } from 'node:fs/promises';
import { join } from 'node:path';
import { type Bundle, bundleFiles, bundleSchema, KEY_FILE_PREFIX } from '../resources/bundle.js';
import { WeftError } from '../resources/errors.js';
import { readIfPresent, readRequired, writeIfChanged } from './files.js';
import { pkiFiles } from './pki.js';
import { sha256 } from './secrets.js';

const CHECKSUMS = 'SHA256SUMS';

function checksumsOf(bundle: Bundle): string {
  return Object.keys(bundle)
    .sort()
    .map((name) => `${sha256(bundle[name] ?? '')}  ${name}\n`)
    .join('');
}

export function bundleId(bundle: Bundle): string {
  return sha256(checksumsOf(bundle));
}

export function isApplianceBundle(dir: string): boolean {
  return [bundleFiles.appliance, bundleFiles.agent].some((file) => existsSync(join(dir, file)));
}

/** Refuses a folder that has files, unless `writeBundle` made it. */
export async function requireBundleFolder(dir: string): Promise<void> {
  const [name] = (await readdir(dir).catch(() => [])).filter((each) => !each.endsWith('.tmp'));
  if (name && !(await readIfPresent(join(dir, CHECKSUMS)))?.includes(bundleFiles.joinToken))
    throw new WeftError('conflict', `${dir} holds ${name}, and is no bundle: choose a new or empty folder`);
}

/** Touches only the files that differ. True if any did. */
export async function writeBundle(dir: string, bundle: Bundle): Promise<boolean> {
  const ours = [...Object.values(bundleFiles), ...Object.values(pkiFiles)];
  const outdated = (await readdir(dir).catch(() => [])).filter(
    (name) => (ours.includes(name) || name.startsWith(KEY_FILE_PREFIX)) && !(name in bundle),
  );
  for (const name of outdated) await rm(join(dir, name));
  const changed = await writeIfChanged(join(dir, CHECKSUMS), checksumsOf(bundle));
  const written = await Promise.all(
    Object.entries(bundle).map(([name, text]) => writeIfChanged(join(dir, name), text)),
  );
  return changed || written.includes(true);
}

/** Refuses one that was copied in part, or edited: the next `weft cluster apply` would undo the edit unseen. */
export async function readBundle(dir: string): Promise<Bundle> {
  const checksums = await readIfPresent(join(dir, CHECKSUMS));
  if (!checksums) throw new WeftError('invalid', `${dir} is no whole bundle: it lacks ${CHECKSUMS}`);
  const bundle: Bundle = {};
  for (const line of checksums.trim().split(/\r?\n/)) {
    const [hash, name = ''] = line.split('  ');
    if (!bundleSchema.keyType.safeParse(name).success)
      throw new WeftError('invalid', `${join(dir, CHECKSUMS)} is damaged`);
    const text = await readRequired(join(dir, name), 'a file of the bundle');
    if (sha256(text) !== hash)
      throw new WeftError(
        'invalid',
        `${join(dir, name)} is not as "weft cluster init" wrote it: copy it again, and make changes in the cluster file`,
      );
    bundle[name] = text;
  }
  return bundle;
}
