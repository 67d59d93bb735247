// Weft as one file. Finding and reading a thousand modules is most of an appliance's time to ready.

import { copyFile, readdir, readFile, rm, writeFile } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import { pathToFileURL } from 'node:url';
import { packageFile } from '../runtime/files.js';
import { runProgram } from '../runtime/processes.js';

/** What Node is given to run the bundle. */
export const BUNDLE_ENTRY = 'bin/start.cjs';

const CODE = /\.[cm]?js$/;

/** A module finds its data files by its own path, which it would lose in the bundle. */
async function pinPath(file: string, path: string): Promise<void> {
  const source = await readFile(file, 'utf8');
  const pinned = source
    .replace(/(?<!(?:const|let|var) |[.'"])\b__dirname\b/g, () => JSON.stringify(dirname(path)))
    .replace(/(?<!['"])\bimport\.meta\.url\b/g, () => JSON.stringify(pathToFileURL(path)));
  if (pinned !== source) await writeFile(file, pinned);
}

/** Turns the modules of the Weft in `root`/`home` into one, which works once `root` is the root. Data files stay. */
export async function bundleWeft(esbuild: string, root: string, home: string, signal: AbortSignal): Promise<void> {
  const cwd = join(root, home);
  const modules = (await readdir(cwd, { recursive: true, withFileTypes: true }))
    .filter((entry) => entry.isFile() && CODE.test(entry.name))
    .map((entry) => join(entry.parentPath, entry.name));
  for (const file of modules) await pinPath(file, file.slice(root.length));
  const options = [
    ...['--bundle', '--platform=node', '--format=cjs', '--target=node20', '--log-level=error'],
    // Names stay, for stack traces. Licences stay beside the data files.
    ...['--minify-whitespace', '--legal-comments=none'],
    // Only dev mode uses it.
    '--external:oidc-provider',
    // A script that is run from compiled code cannot call import().
    '--supported:dynamic-import=false',
  ];
  const input = "import { main } from './dist/cli/main.js'; main(process.argv);";
  await runProgram([esbuild, ...options, '--outfile=bin/weft.cjs'], { cwd, input, signal, timeoutMs: 600_000 });
  await Promise.all(modules.map((file) => rm(file)));
  await copyFile(packageFile('appliance/start.cjs'), join(cwd, BUNDLE_ENTRY));
  // The seed makes each build's bytes the same.
  const env = { WEFT_COMPILE: '1', LD_LIBRARY_PATH: 'node/lib' };
  await runProgram(['node/bin/node', '--random-seed=1', BUNDLE_ENTRY], { cwd, env, signal, timeoutMs: 600_000 });
}
