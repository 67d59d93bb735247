// Weft itself and its production dependencies, from a checkout or from wherever npm has put them.

import { existsSync } from 'node:fs';
import { copyFile, mkdir, readdir, readFile, realpath, writeFile } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import { z } from 'zod';
import { WeftError } from '../resources/errors.js';
import { packageFile } from '../runtime/files.js';
import type { CopiedNode } from './node-runtime.js';

const OWN_FOLDERS = ['appliance', 'bin', 'dist', 'images', 'proto'];
const LICENCE = /^(licen[sc]e|notice|copying)/i;
const NEVER_LOADED = /^\.|\.([cm]?ts|map|md|markdown|tsbuildinfo|bare)$|^(node_modules|tests|__tests__|prebuilds)$/;

/** At a package's top only. Some hold private keys. */
const SAMPLES = /^(test|examples?|benchmarks?|docs)$/;

const names = z.record(z.string(), z.unknown()).default({});
const manifestSchema = z.object({
  name: z.string(),
  version: z.string(),
  dependencies: names,
  optionalDependencies: names,
  peerDependencies: names,
  peerDependenciesMeta: z.record(z.string(), z.object({ optional: z.boolean().optional() })).default({}),
});

async function copyLoadable(from: string, to: string, skipped?: RegExp): Promise<void> {
  const entries = await readdir(from, { withFileTypes: true });
  await mkdir(to, { recursive: true });
  await Promise.all(
    entries
      .filter(({ name }) => LICENCE.test(name) || !(NEVER_LOADED.test(name) || skipped?.test(name)))
      .map((entry) => (entry.isDirectory() ? copyLoadable : copyFile)(join(from, entry.name), join(to, entry.name))),
  );
}

/** Where Node looks for the package `name` from `folder`, nearest first. */
function placesFor(name: string, folder: string): string[] {
  return [join(folder, 'node_modules', name), ...(dirname(folder) === folder ? [] : placesFor(name, dirname(folder)))];
}

/** Gives the name and version of each package. They are laid out afresh, so the builder's layout leaves no mark. */
async function copyDependencies(home: string, signal: AbortSignal): Promise<string[]> {
  const sources = new Map([[home, await realpath(packageFile(''))]]);
  const copied = new Set<string>();
  // The loop also visits what it adds.
  for (const [target, source] of sources) {
    signal.throwIfAborted();
    const manifest = manifestSchema.parse(JSON.parse(await readFile(join(source, 'package.json'), 'utf8')));
    if (target !== home) {
      await copyLoadable(source, target, SAMPLES);
      copied.add(`${manifest.name} ${manifest.version}`);
    }
    const peers = Object.keys(manifest.peerDependencies).filter(
      (name) => !manifest.peerDependenciesMeta[name]?.optional,
    );
    for (const name of [...Object.keys({ ...manifest.dependencies, ...manifest.optionalDependencies }), ...peers]) {
      const found = placesFor(name, source).find((place) => existsSync(join(place, 'package.json')));
      if (!found && name in manifest.optionalDependencies) continue;
      if (!found) throw new WeftError('environment', `${manifest.name} needs ${name}, which is not installed`);
      const real = await realpath(found);
      const seen = placesFor(name, target).find((place) => sources.has(place));
      if (!seen || sources.get(seen) !== real) sources.set(join(seen ? target : home, 'node_modules', name), real);
    }
  }
  return [...copied].sort();
}

/** Gives the npm packages that it copied. */
export async function copyWeft(home: string, signal: AbortSignal): Promise<string[]> {
  for (const folder of OWN_FOLDERS) await copyLoadable(packageFile(folder), join(home, folder));
  for (const file of ['package.json', 'LICENSE']) await copyFile(packageFile(file), join(home, file));
  return copyDependencies(home, signal);
}

/** Makes `home`/bin/weft, which runs `entry` on the Node in `home`/node. */
export async function writeWeftLauncher(home: string, entry: string, { needsLibraryPath }: CopiedNode): Promise<void> {
  const lines = [
    '#!/bin/sh',
    'home=$(readlink -f "$0")',
    'home=$(dirname "$(dirname "$home")")',
    ...(needsLibraryPath ? ['export LD_LIBRARY_PATH="$home/node/lib"'] : []),
    `exec "$home/node/bin/node" "$home/${entry}" "$@"`,
  ];
  await writeFile(join(home, 'bin/weft'), `${lines.join('\n')}\n`, { mode: 0o755 });
}
