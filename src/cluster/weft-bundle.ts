// Weft as one file. Finding and reading a thousand modules is most of an appliance's time to ready.

import { copyFile, readdir, readFile, rename, rm, writeFile } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import { pathToFileURL } from 'node:url';
import { CONSOLE_FOLDER, packageFile } from '../runtime/files.js';
import { runProgram } from '../runtime/processes.js';
import { THREAD_FILES } from '../runtime/threads.js';

/** What Node is given to run the bundle. */
export const BUNDLE_ENTRY = 'bin/start.cjs';

const CODE = /\.[cm]?js$/;
/** CommonJS packages need it for the modules built into Node, and a bundle that is an ES module has none. */
const REQUIRE = "import { createRequire } from 'node:module'; const require = createRequire(process.execPath);";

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
    .filter((entry) => entry.isFile() && CODE.test(entry.name) && entry.parentPath !== join(cwd, CONSOLE_FOLDER))
    .map((entry) => join(entry.parentPath, entry.name));
  for (const file of modules) await pinPath(file, file.slice(root.length));
  const options = [
    ...['--bundle', '--platform=node', '--target=node20', '--log-level=error'],
    // Names stay, for stack traces. Licences stay beside the data files.
    ...['--minify-whitespace', '--legal-comments=none'],
    // Only dev mode uses it.
    '--external:oidc-provider',
    // A script that is run from compiled code cannot call import().
    '--supported:dynamic-import=false',
  ];
  const input = "import { main } from './dist/cli/main.js'; main(process.argv);";
  const running = { cwd, signal, timeoutMs: 600_000 };
  await runProgram([esbuild, ...options, '--format=cjs', '--outfile=bin/weft.cjs'], { ...running, input });
  // A thread starts from a file, and should not have to read all of Weft.
  const threads = Object.entries(THREAD_FILES).map(([name, file]) => ({ file, bundle: `bin/${name}-thread.js` }));
  for (const { file, bundle } of threads)
    await runProgram(
      [esbuild, ...options, file, '--format=esm', `--banner:js=${REQUIRE}`, `--outfile=${bundle}`],
      running,
    );
  await Promise.all(modules.map((file) => rm(file)));
  await copyFile(packageFile('appliance/start.cjs'), join(cwd, BUNDLE_ENTRY));
  const env = { WEFT_COMPILE: '1', LD_LIBRARY_PATH: 'node/lib' };
  for (const { file, bundle } of threads) {
    await rename(join(cwd, bundle), join(cwd, file));
    // Outside a thread it only loads. An emulated appliance never starts it, so booting one would not show a fault.
    await runProgram(['node/bin/node', file], { ...running, env });
  }
  // The seed makes each build's bytes the same.
  await runProgram(['node/bin/node', '--random-seed=1', BUNDLE_ENTRY], { ...running, env });
}
