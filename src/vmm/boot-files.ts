import { existsSync } from 'node:fs';
import {
  chmod,
  copyFile,
  mkdir,
  readdir,
  readFile,
  rename,
  rm,
  stat,
  symlink,
  utimes,
  writeFile,
} from 'node:fs/promises';
import { basename, dirname, join } from 'node:path';
import type { ImageConfig } from '../resources/image-source.js';
import { packageFile, syncPath } from '../runtime/files.js';
import { runProgram } from '../runtime/processes.js';
import { sha256 } from '../runtime/secrets.js';
import type { VmmTools } from './tools.js';

/** What every guest of this host boots from. */
export interface BootFiles {
  kernel: string;
  initrd: string;
  /** The built-in images. */
  images: Map<string, { disk: string; config: ImageConfig }>;
}

const WANTED_MODULES = [
  'virtio_mmio',
  'virtio_pci',
  'virtio_blk',
  'virtio_net',
  'virtio_console',
  'virtio-rng',
  'ext4',
  'squashfs',
  'overlay',
];

const BUSYBOX_CONFIG: ImageConfig = { entrypoint: [], cmd: ['sleep', '2147483647'], env: [], user: '', workdir: '' };

/** Builds the initrd and the built-in images under `dir`, unless they are there from the same inputs. */
export async function prepareBootFiles(dir: string, tools: VmmTools): Promise<BootFiles> {
  const sources = await initSources();
  const init = await Promise.all([...sources, packageFile('images/driver.sh')].map((file) => readFile(file, 'utf8')));
  const stamps = await Promise.all(
    [tools.kernel, tools.modules, tools.busybox].map(async (path) => [path, (await stat(path)).mtimeMs]),
  );
  const home = join(dir, sha256(JSON.stringify([init, WANTED_MODULES, stamps])).slice(0, 16));
  if (!existsSync(home)) {
    // Running guests hold their files open, so older builds can go.
    await rm(dir, { recursive: true, force: true });
    const work = join(dir, 'work');
    await buildInitrd(work, tools);
    await buildBusyboxImage(work, tools);
    for (const file of await readdir(work)) await syncPath(join(work, file));
    await rename(work, home);
  }
  return {
    kernel: tools.kernel,
    initrd: join(home, 'initrd.cpio'),
    images: new Map([['busybox', { disk: join(home, 'busybox.squashfs'), config: BUSYBOX_CONFIG }]]),
  };
}

async function makeTree(root: string, folders: readonly string[]): Promise<void> {
  for (const folder of ['.', ...folders]) {
    await mkdir(join(root, folder), { recursive: true });
    await chmod(join(root, folder), folder === 'tmp' ? 0o1777 : 0o755);
  }
}

async function initSources(): Promise<string[]> {
  return (await readdir(packageFile('images/init'))).sort().map((file) => packageFile(`images/init/${file}`));
}

type InitrdTools = Pick<VmmTools, 'cc' | 'busybox' | 'modules'>;

/** Writes `work`/initrd.cpio, which the same inputs always make the same. Gives the modules that went into it. */
export async function buildInitrd(work: string, tools: InitrdTools): Promise<string[]> {
  const sources = await initSources();
  const root = join(work, 'initrd');
  await makeTree(root, ['sys', 'dev', 'modules', 'image', 'scratch', 'root']);
  await runProgram([
    tools.cc,
    '-static',
    '-O2',
    '-o',
    join(root, 'init'),
    ...sources.filter((file) => file.endsWith('.c')),
  ]);
  await copyFile(packageFile('images/driver.sh'), join(root, 'driver.sh'));
  await copyFile(tools.busybox, join(root, 'busybox'));
  const modules = await copyModules(tools, join(root, 'modules'));
  await writeFile(join(root, 'modules/order'), modules.map(({ name }) => `${name}\n`).join(''));
  const paths = (await readdir(root, { recursive: true })).sort();
  for (const path of paths) {
    await chmod(join(root, path), 0o755);
    await utimes(join(root, path), 0, 0);
  }
  const plain = ['-R', '0:0', '--ignore-devno', '--renumber-inodes'];
  await runProgram([tools.busybox, 'cpio', '-o', '-H', 'newc', ...plain, '-F', '../initrd.cpio'], {
    cwd: root,
    input: paths.join('\n'),
  });
  await rm(root, { recursive: true });
  return modules.map(({ source }) => source);
}

/** Copies the wanted modules and what they depend on, and gives their load order. One that is absent is built in. */
async function copyModules(tools: InitrdTools, into: string): Promise<{ name: string; source: string }[]> {
  const moduleName = (path: string): string =>
    basename(path)
      .replace(/\.ko.*/, '')
      .replaceAll('-', '_');
  const files = (await readdir(tools.modules, { recursive: true })).filter((path) =>
    /\.ko(\.(xz|gz|zst))?$/.test(path),
  );
  const available = new Map(files.map((path) => [moduleName(path), join(tools.modules, path)]));
  const order: { name: string; source: string }[] = [];
  const add = async (name: string): Promise<void> => {
    const source = available.get(name);
    if (!source) return;
    available.delete(name);
    const copy = join(into, basename(source));
    await copyFile(source, copy);
    if (copy.endsWith('.xz')) await runProgram([tools.busybox, 'unxz', copy]);
    if (copy.endsWith('.gz')) await runProgram([tools.busybox, 'gunzip', copy]);
    if (copy.endsWith('.zst')) await runProgram(['zstd', '--decompress', '--rm', copy]);
    const plain = copy.replace(/\.(xz|gz|zst)$/, '');
    // An unpacked kernel package has no modules.dep, but each module names its own needs.
    const needs = /\0depends=([^\0]*)/.exec(await readFile(plain, 'latin1'))?.[1] ?? '';
    for (const need of needs.split(',')) await add(moduleName(need));
    order.push({ name: basename(plain), source });
  };
  for (const name of WANTED_MODULES) await add(moduleName(name));
  return order;
}

async function buildBusyboxImage(work: string, tools: VmmTools): Promise<void> {
  const root = join(work, 'busybox');
  await makeTree(root, ['bin', 'sbin', 'usr', 'usr/bin', 'usr/sbin', 'etc', 'home', 'root', 'tmp', 'var']);
  await copyFile(tools.busybox, join(root, 'bin/busybox'));
  for (const applet of (await runProgram([tools.busybox, '--list-full'])).split('\n')) {
    if (dirname(applet) !== '.' && basename(applet) !== 'busybox') await symlink('/bin/busybox', join(root, applet));
  }
  await writeFile(
    join(root, 'etc/passwd'),
    'root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/:/bin/false\n',
  );
  await writeFile(join(root, 'etc/group'), 'root:x:0:\nnogroup:x:65534:\n');
  await Promise.all(['etc/passwd', 'etc/group'].map((file) => chmod(join(root, file), 0o644)));
  // Uncompressed: an emulated CPU takes longer to inflate it than to read it.
  const options = ['-all-root', '-no-xattrs', '-noI', '-noD', '-noF', '-quiet', '-no-progress'];
  await runProgram([tools.mksquashfs, root, join(work, 'busybox.squashfs'), ...options]);
  await rm(root, { recursive: true });
}
