import { createHash } from 'node:crypto';
import { existsSync, mkdirSync, readdirSync, readFileSync, rmSync, statSync } from 'node:fs';
import { join } from 'node:path';
import { packageFile, userFolder } from '../../src/runtime/files.js';
import { runProgram } from '../../src/runtime/processes.js';
import { WEFT } from './cli.js';

const KEPT_MS = 2 * 3_600_000;

function inputsHash() {
  const hash = createHash('sha256').update(process.version);
  const below = (folder) =>
    readdirSync(packageFile(folder), { recursive: true, encoding: 'utf8' }).map((name) => join(folder, name));
  const paths = [
    'package.json',
    'package-lock.json',
    ...['appliance', 'bin', 'dist', 'images', 'proto'].flatMap(below),
  ];
  for (const path of paths.sort()) {
    if (statSync(packageFile(path)).isFile()) hash.update(path).update(readFileSync(packageFile(path)));
  }
  return hash.digest('hex').slice(0, 16);
}

/** The folder of an image of this checkout, with its host package. Tests share it, so they must not change it. */
export async function builtImage(): Promise<string> {
  const home = join(userFolder('CACHE'), 'test-images');
  const dir = join(home, inputsHash());
  mkdirSync(home, { recursive: true });
  // Not at once, since a run in another checkout may be using one.
  for (const other of readdirSync(home).map((name) => join(home, name))) {
    if (other !== dir && Date.now() - statSync(other).mtimeMs > KEPT_MS)
      rmSync(other, { recursive: true, force: true });
  }
  if (!existsSync(dir)) await runProgram([...WEFT, 'appliance', 'build', '--out', dir], { timeoutMs: 580_000 });
  return dir;
}
