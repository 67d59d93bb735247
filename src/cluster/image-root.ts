// The appliance's read-only root.
import { existsSync } from 'node:fs';
import { chmod, cp, mkdir, readFile, symlink, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { applianceGuest } from '../resources/appliance-image.js';
import { packageFile } from '../runtime/files.js';
import { runProgram } from '../runtime/processes.js';
import { squashfsBundle } from '../toolchain/bundles.js';
import { launcherPath, writeLaunchers } from '../toolchain/cache.js';
import { type DebianTree, LIBRARIES, Selection } from './debian-tree.js';
import { BUILD_TIME, type Recipe } from './image-recipe.js';
import type { CopiedNode } from './node-runtime.js';
import { LOADER } from './shared-libraries.js';

/** Where the root has Weft and Node. */
export const WEFT_HOME = 'opt/weft';

const FOLDERS = ['dev', 'proc', 'sys', 'run', 'tmp', 'root', 'etc/ssl/certs', 'usr/local/bin'];

/** Puts all but Weft and Node under `root`. */
export async function fillRoot(root: string, tree: DebianTree, recipe: Recipe, node: CopiedNode): Promise<Selection> {
  const selection = await Selection.open(tree, root, { withLibc: true });
  for (const folder of [...FOLDERS, applianceGuest.configDir, applianceGuest.dataDir])
    await mkdir(join(root, folder), { recursive: true });
  await selection.addFile(`${LIBRARIES}/${LOADER}`, `lib64/${LOADER}`);
  await selection.addLibraries(node.debianLibraries);
  for (const program of recipe.root.programs) await selection.addProgram(program);
  for (const applet of (await runProgram([tree.find('bin/busybox'), '--list'])).trim().split('\n')) {
    if (!existsSync(join(root, 'usr/bin', applet))) await symlink('busybox', join(root, 'usr/bin', applet));
  }

  const authorities = (await tree.list('share/ca-certificates', /\.crt$/)).map((path) => tree.find(path));
  for (const file of authorities.slice(0, 1)) await selection.credit(file);
  const certificates = await Promise.all(authorities.map((file) => readFile(file, 'utf8')));
  await writeFile(
    join(root, 'etc/ssl/certs/ca-certificates.crt'),
    certificates.map((pem) => `${pem.trim()}\n`).join(''),
  );

  await cp(packageFile('appliance/root'), root, { recursive: true });
  for (const script of [applianceGuest.command, 'usr/libexec/weft-member']) await chmod(join(root, script), 0o755);
  for (const member of ['etcd', 'nats-server'])
    await symlink('../../libexec/weft-member', join(root, 'usr/local/bin', member));
  await symlink(`../../../${WEFT_HOME}/bin/weft`, join(root, 'usr/local/bin/weft'));
  return selection;
}

export async function packRoot(root: string, file: string, tree: DebianTree, signal: AbortSignal): Promise<void> {
  // The builder's umask must not show.
  await runProgram(['chmod', '-R', 'u=rwX,go=rX,a-s', root], { signal });
  await chmod(join(root, 'tmp'), 0o1777);
  await chmod(join(root, applianceGuest.dataDir), 0o700);
  await writeLaunchers(squashfsBundle, tree.root);
  const options = [
    ...['-all-root', '-no-xattrs', '-mkfs-time', `${BUILD_TIME}`, '-all-time', `${BUILD_TIME}`],
    // The cheapest to unpack, which counts on an emulated CPU.
    ...['-comp', 'lz4', '-quiet', '-no-progress'],
  ];
  // mksquashfs refuses SOURCE_DATE_EPOCH beside the times above.
  const env = { PATH: process.env.PATH };
  await runProgram([launcherPath(tree.root, 'mksquashfs'), root, file, ...options], {
    env,
    signal,
    timeoutMs: 600_000,
  });
}
