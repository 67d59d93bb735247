// The `weft dev` commands that act on a folder, from outside the running process.

import { resolve } from 'node:path';
import { kill, revive } from '../../dev/drills.js';
import { signDevToken } from '../../dev/issuer-key.js';
import { configuredDevDir, defaultDevDir } from '../../dev/layout.js';
import { resetDev } from '../../dev/reset.js';
import { WeftError } from '../../resources/errors.js';
import { parseDuration } from '../../resources/quantity.js';
import type { Globals } from '../context.js';
import { print } from '../output.js';
import { tell } from '../terminal.js';

export function devDirOf({ dir }: { dir?: string }): string {
  return resolve(dir ?? defaultDevDir());
}

/** For commands that delete nothing, WEFT_CONFIG names the folder too. */
function dirInUse({ dir }: { dir?: string }): string {
  return resolve(dir ?? configuredDevDir() ?? defaultDevDir());
}

export async function token(
  options: Globals & { dir?: string; sub: string; group?: string[]; ttl: string },
): Promise<void> {
  const ttlMs = parseDuration(options.ttl);
  const token = await signDevToken(dirInUse(options), options.sub, options.group ?? [], ttlMs);
  print(options.output, { token, expiresAt: new Date(Date.now() + ttlMs).toISOString() }, () => console.log(token));
}

export async function reset(options: { dir?: string }): Promise<void> {
  const dir = devDirOf(options);
  if (dirInUse(options) !== dir)
    throw new WeftError(
      'invalid',
      `WEFT_CONFIG names another dev cluster than the one in ${dir}: say with --dir which to delete`,
    );
  tell((await resetDev(dir)) ? `Deleted the dev cluster in ${dir}` : `There is no dev cluster in ${dir}`);
}

export async function drill(
  what: 'kill' | 'revive',
  options: { dir?: string; node?: boolean },
  dc: string,
): Promise<void> {
  const changed = await { kill, revive }[what](dirInUse(options), dc, options.node ? 'node' : 'agent');
  const target = `${options.node ? 'node daemon' : 'appliance'} of DC ${dc}`;
  if (changed) tell(`${what === 'kill' ? 'Killed' : 'Revived'} the ${target}`);
  else tell(`The ${target} is ${what === 'kill' ? 'down' : 'up'} already`);
}
