// One archive with all that a host runs: Weft, Node, and the programs that Weft would otherwise fetch.
import { createReadStream, createWriteStream } from 'node:fs';
import { basename, dirname, join, relative } from 'node:path';
import { pipeline } from 'node:stream/promises';
import { createGzip } from 'node:zlib';
import { MiB } from '../resources/quantity.js';
import { hostPackage } from '../runtime/host-package.js';
import { runProgram } from '../runtime/processes.js';
import { PACKAGED_PROGRAMS, writeLaunchers } from '../toolchain/cache.js';
import { hostTools } from '../toolchain/tools.js';
import { type DebianTree, Selection } from './debian-tree.js';
import { BUILD_TIME, type Recipe } from './image-recipe.js';

export const hostBundles = [...new Set(Object.values(hostTools).map(({ bundle }) => bundle))];

export interface GuestKernel {
  image: string;
  /** Those that a guest's init loads. */
  modules: readonly string[];
}

/** Adds the programs to the Weft in `home`. They use the host's own C library. */
export async function addHostPrograms(
  home: string,
  tree: DebianTree,
  recipe: Recipe,
  kernel: GuestKernel,
): Promise<Selection> {
  const root = join(home, PACKAGED_PROGRAMS);
  const selection = await Selection.open(tree, root, { withLibc: false });
  for (const bundle of hostBundles) {
    await writeLaunchers(bundle, root);
    for (const commandLine of Object.values(bundle.programs)) {
      for (const [, program = ''] of commandLine.matchAll(/"\$root\/(?:usr\/)?(s?bin\/[^"]+)"/g))
        await selection.addProgram(program);
    }
  }
  for (const [folder, pattern] of Object.entries(recipe.host.files)) {
    for (const path of await tree.list(folder, new RegExp(pattern))) await selection.addFile(path);
  }
  await selection.addFile('bin/busybox');
  await selection.addFile(kernel.image, kernel.image);
  for (const module of kernel.modules) await selection.addFile(relative(tree.root, module).replace(/^usr\//, ''));
  return selection;
}

export async function packHostPackage(home: string, file: string, signal: AbortSignal): Promise<void> {
  const options = { signal, timeoutMs: 600_000, env: { PATH: process.env.PATH, LC_ALL: 'C' } };
  const sums = `sums=$(find . -type f -print0 | sort -z | xargs -0 sha256sum) && printf '%s\\n' "$sums" >"$0"`;
  await runProgram(['sh', '-c', sums, hostPackage.checksums], { ...options, cwd: home });
  const plain = ['--sort=name', `--mtime=@${BUILD_TIME}`, '--owner=0', '--group=0', '--numeric-owner', '--format=gnu'];
  const tar = `${home}.tar`;
  await runProgram(
    ['tar', ...plain, '--mode=u=rwX,go=rX,a-s', '-cf', tar, '-C', dirname(home), basename(home)],
    options,
  );
  await pipeline(
    createReadStream(tar, { highWaterMark: MiB }),
    // Higher levels cost much time and save little.
    createGzip({ level: 3, chunkSize: MiB }),
    createWriteStream(file),
    { signal },
  );
}
