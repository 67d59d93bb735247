import { existsSync, readdirSync } from 'node:fs';
import { dirname, join, resolve } from 'node:path';
import { WeftError } from '../resources/errors.js';
import { packageFile } from '../runtime/files.js';
import {
  type Bundle,
  busyboxBundle,
  compilerBundle,
  e2fsBundle,
  etcdBundle,
  iprouteBundle,
  kernelBundle,
  natsBundle,
  nftablesBundle,
  qemuBundle,
  skopeoBundle,
  squashfsBundle,
  zstdBundle,
} from './bundles.js';
import {
  bundleFolder,
  canFetch,
  type FetchOptions,
  fetchBundles,
  findOnPath,
  findProgram,
  PACKAGED_PROGRAMS,
} from './cache.js';

/** One program or file that Weft needs. */
export interface Tool {
  bundle: Bundle;
  find(): string | undefined;
}

export function program(bundle: Bundle, name: string): Tool {
  return { bundle, find: () => findProgram(bundle, name) };
}

/** A file that `variable` names, or else the first in the bundle whose path begins with one of `prefixes`. */
function file(bundle: Bundle, variable: string, prefixes: readonly [folder: string, start: string][]): Tool {
  const find = (): string | undefined => {
    const given = process.env[variable];
    if (given && !existsSync(given))
      throw new WeftError('environment', `${variable} names ${given}, which does not exist`);
    if (given) return resolve(given);
    return [packageFile(PACKAGED_PROGRAMS), bundleFolder(bundle)]
      .flatMap((root) => prefixes.map(([folder, start]) => ({ folder: join(root, folder), start })))
      .filter(({ folder }) => existsSync(folder))
      .flatMap(({ folder, start }) =>
        readdirSync(folder).flatMap((name) => (name.startsWith(start) ? [join(folder, name)] : [])),
      )[0];
  };
  return { bundle, find };
}

const kernel = file(kernelBundle, 'WEFT_KERNEL', [['boot', 'vmlinuz-']]);
const modules = file(kernelBundle, 'WEFT_KERNEL_MODULES', [
  ['lib/modules', ''],
  ['usr/lib/modules', ''],
]);

const skopeo = program(skopeoBundle, 'skopeo');

export const agentTools = { etcd: program(etcdBundle, 'etcd'), nats: program(natsBundle, 'nats-server'), skopeo };

export const hostTools = {
  qemu: program(qemuBundle, 'qemu-system-x86_64'),
  kernel,
  modules: {
    bundle: kernelBundle,
    // Modules fit one kernel only, so a kernel given alone must not get the cached ones.
    find: () =>
      process.env.WEFT_KERNEL && !process.env.WEFT_KERNEL_MODULES
        ? dirname(resolve(process.env.WEFT_KERNEL))
        : modules.find(),
  },
  busybox: file(busyboxBundle, 'WEFT_BUSYBOX', [
    ['bin', 'busybox'],
    ['usr/bin', 'busybox'],
  ]),
  mksquashfs: program(squashfsBundle, 'mksquashfs'),
  mke2fs: program(e2fsBundle, 'mke2fs'),
  debugfs: program(e2fsBundle, 'debugfs'),
  skopeo,
  zstd: program(zstdBundle, 'zstd'),
  nft: program(nftablesBundle, 'nft'),
  ip: program(iprouteBundle, 'ip'),
  cc: {
    bundle: compilerBundle,
    // The system's own compiler comes last: many cannot link statically.
    find: () => findProgram(compilerBundle, 'musl-tcc') ?? (canFetch() ? undefined : findOnPath('cc')),
  },
} satisfies Record<string, Tool>;

/** The path of each tool, after fetching those that are missing. With none missing, it uses no network. */
export async function provide<Name extends string>(
  tools: Record<Name, Tool>,
  options: FetchOptions = {},
): Promise<Record<Name, string>> {
  const entries = Object.entries<Tool>(tools);
  await fetchBundles([...new Set(entries.filter(([, tool]) => !tool.find()).map(([, tool]) => tool.bundle))], options);
  const paths = entries.map(([name, { bundle, find }]) => {
    const path = find();
    if (!path)
      throw new WeftError(
        'environment',
        `${name} is not in ${bundleFolder(bundle)}: remove that folder, or ${bundle.elsewhere}`,
      );
    return [name, path];
  });
  return Object.fromEntries(paths);
}
