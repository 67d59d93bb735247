// The folder that a build goes to. It holds a whole image, or what it held before.
import { chmod, mkdir, readdir, realpath, rename, rm } from 'node:fs/promises';
import { basename, dirname, join, resolve } from 'node:path';
import { applianceImageSchema, imageFiles } from '../resources/appliance-image.js';
import { codeOf, messageOf, WeftError } from '../resources/errors.js';
import { readState, syncPath } from '../runtime/files.js';
import { hostPackage } from '../runtime/host-package.js';

/** Refuses a folder whose content a build would destroy. Gives its real path. */
export async function checkImageFolder(given: string): Promise<string> {
  const dir = await realpath(given).catch(() => resolve(given));
  const names = await readdir(dir).catch((error): string[] => {
    if (codeOf(error) === 'ENOENT') return [];
    throw new WeftError('invalid', `cannot build into ${dir}: ${messageOf(error)}`);
  });
  const known = [...Object.values(imageFiles), hostPackage.archive];
  const isImage = names.includes(imageFiles.description);
  const foreign = names.find((name) => !isImage || !known.includes(name));
  if (foreign !== undefined)
    throw new WeftError(
      'invalid',
      `${dir} holds ${foreign}, which is no part of an image: choose a new or empty folder`,
    );
  if (isImage) await readState(join(dir, imageFiles.description), applianceImageSchema);
  return dir;
}

/** Has `fill` write into a folder beside `dir`, which then takes its place. */
export async function replaceImageFolder<Result>(
  dir: string,
  fill: (staged: string) => Promise<Result>,
): Promise<Result> {
  const beside = (suffix: string): string => join(dirname(dir), `.${basename(dir)}.weft-${suffix}`);
  const staged = beside('new');
  const old = beside('old');
  const remove = (path: string): Promise<void> => rm(path, { recursive: true, force: true });
  await remove(staged);
  await mkdir(staged, { recursive: true }).catch((error) => {
    throw new WeftError('environment', `cannot build into ${dir}: ${messageOf(error)}`);
  });
  try {
    const result = await fill(staged);
    for (const name of await readdir(staged)) {
      await chmod(join(staged, name), 0o644);
      await syncPath(join(staged, name));
    }
    await chmod(staged, 0o755);
    await syncPath(staged);
    await checkImageFolder(dir);
    await remove(old);
    await rename(dir, old).catch((error) => (codeOf(error) === 'ENOENT' ? undefined : Promise.reject(error)));
    await rename(staged, dir);
    await syncPath(dirname(dir));
    await remove(old);
    return result;
  } finally {
    await remove(staged);
  }
}
