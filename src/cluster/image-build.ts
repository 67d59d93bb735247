import { copyFile, mkdir, readdir, realpath, rename, rm, writeFile } from 'node:fs/promises';
import { basename, join } from 'node:path';
import { type ApplianceImage, imageFiles } from '../resources/appliance-image.js';
import { messageOf, WeftError } from '../resources/errors.js';
import { sha256OfFile } from '../runtime/appliance-image.js';
import { tryLock } from '../runtime/file-lock.js';
import { stateText, userFolder } from '../runtime/files.js';
import { hostPackage } from '../runtime/host-package.js';
import { runProgram } from '../runtime/processes.js';
import { version } from '../runtime/version.js';
import { PrivateApt, type Unpacked } from '../toolchain/apt.js';
import { compilerBundle, kernelBundle, squashfsBundle } from '../toolchain/bundles.js';
import { canFetch, launcherPath, writeLaunchers } from '../toolchain/cache.js';
import { provideHelm } from '../toolchain/helm.js';
import { buildInitrd } from '../vmm/boot-files.js';
import { DebianTree, isDynamic } from './debian-tree.js';
import { addHostPrograms, type GuestKernel, hostBundles, packHostPackage } from './host-package.js';
import { checkImageFolder, replaceImageFolder } from './image-folder.js';
import { type Recipe, readRecipe } from './image-recipe.js';
import { fillRoot, packRoot, WEFT_HOME } from './image-root.js';
import { copyNode, type NodeRuntime } from './node-runtime.js';
import { BUNDLE_ENTRY, bundleWeft } from './weft-bundle.js';
import { copyWeft, writeWeftLauncher } from './weft-files.js';

export interface BuildOptions {
  out: string;
  node: NodeRuntime;
  withHostPackage: boolean;
  progress(step: string, detail?: string): void;
  signal: AbortSignal;
}

/** Always the newest, so that a new build has the security fixes. */
async function fetchDebian(work: string, recipe: Recipe, options: BuildOptions): Promise<DebianTree> {
  const { withHostPackage, progress, signal } = options;
  const step = 'Fetching Debian packages through apt (no root; the system is not changed)';
  progress(step);
  try {
    const apt = await PrivateApt.open(join(work, 'apt'), signal);
    const packages = [...recipe.root.packages, 'libstdc++6', 'esbuild'];
    for (const bundle of new Set([
      kernelBundle,
      compilerBundle,
      squashfsBundle,
      ...(withHostPackage ? hostBundles : []),
    ])) {
      for (const name of bundle.packages)
        packages.push(bundle.metapackages ? await apt.resolveMetapackage(name) : name);
    }
    return await DebianTree.unpack(apt, packages, join(work, 'debian'), (detail) => progress(step, detail));
  } catch (error) {
    throw new WeftError(
      'environment',
      `cannot fetch packages: ${messageOf(error)}\nCheck the network and apt's sources`,
    );
  }
}

async function addBootFiles(staged: string, tree: DebianTree): Promise<GuestKernel> {
  const [image = 'boot/vmlinuz'] = await tree.list('boot', /^vmlinuz-/);
  await copyFile(tree.find(image), join(staged, imageFiles.kernel));
  await writeLaunchers(compilerBundle, tree.root);
  const modules = await buildInitrd(staged, {
    cc: launcherPath(tree.root, 'musl-tcc'),
    busybox: tree.find('bin/busybox'),
    modules: tree.find(`lib/modules/${basename(image).replace('vmlinuz-', '')}`),
  });
  return { image, modules };
}

/** Gives its version. An image without it works, but for charts. */
async function addHelm(root: string, { progress, signal }: BuildOptions): Promise<string | undefined> {
  try {
    const helm = await provideHelm(signal);
    if (await isDynamic(helm)) throw new Error(`${helm} is not linked statically`);
    const version = await runProgram([helm, 'version', '--template', '{{.Version}}'], { signal });
    await copyFile(helm, join(root, 'usr/bin/helm'));
    return version;
  } catch (error) {
    signal.throwIfAborted();
    progress(`warning: this image will refuse charts: ${messageOf(error)}`);
    return undefined;
  }
}

function debianLines(part: string, packages: Iterable<Unpacked>): string[] {
  return [...new Set(packages)].map(({ name, version }) => `${part} deb ${name} ${version}`).sort();
}

async function describe(staged: string, node: NodeRuntime, contents: readonly string[]): Promise<ApplianceImage> {
  const sum = (name: string): Promise<string> => sha256OfFile(join(staged, name));
  const { kernel, initrd, root } = imageFiles;
  const sha256 = { kernel: await sum(kernel), initrd: await sum(initrd), root: await sum(root) };
  const image = { version, node: node.version, sha256 };
  await writeFile(join(staged, imageFiles.description), stateText(image));
  await writeFile(join(staged, imageFiles.contents), `# where kind name version\n${contents.join('\n')}\n`);
  const names = (await readdir(staged)).sort();
  const lines = await Promise.all(names.map(async (name) => `${await sum(name)}  ${name}\n`));
  await writeFile(join(staged, imageFiles.checksums), lines.join(''));
  return image;
}

async function build(work: string, staged: string, options: BuildOptions): Promise<ApplianceImage> {
  const { node, progress, signal } = options;
  const recipe = await readRecipe();
  const tree = await fetchDebian(work, recipe, options);

  progress('Building the initrd');
  const kernel = await addBootFiles(staged, tree);
  const inInitrd = [kernel.image, 'bin/busybox', 'lib/x86_64-linux-musl/libc.a'];

  progress(`Building the root, with Weft ${version} and Node ${node.version}`);
  const root = join(work, 'root');
  const home = join(root, WEFT_HOME);
  const copied = await copyNode(node, join(home, 'node'), tree);
  const npm = await copyWeft(home, signal);
  await bundleWeft(tree.find('bin/esbuild'), root, WEFT_HOME, signal);
  await writeWeftLauncher(home, BUNDLE_ENTRY, copied);
  const { packages } = await fillRoot(root, tree, recipe, copied);
  const helm = await addHelm(root, options);
  await packRoot(root, join(staged, imageFiles.root), tree, signal);
  const contents = [
    `all program weft ${version}`,
    `all program node ${node.version}`,
    `all program kernel ${basename(kernel.image).replace('vmlinuz-', '')}`,
    ...(helm ? [`appliance program helm ${helm}`] : []),
    ...[...node.libraries.keys()].sort().map((name) => `all node-library ${name} -`),
    ...npm.map((each) => `all npm ${each}`),
    ...debianLines('appliance', [
      ...packages,
      ...(await Promise.all(inInitrd.map((path) => tree.ownerOf(tree.find(path))))),
    ]),
  ];

  if (options.withHostPackage) {
    progress('Building the host package');
    const hostHome = join(work, hostPackage.folder);
    await copyWeft(hostHome, signal);
    await rename(join(home, 'node'), join(hostHome, 'node'));
    await writeWeftLauncher(hostHome, 'bin/weft.js', copied);
    contents.push(...debianLines('host', (await addHostPrograms(hostHome, tree, recipe, kernel)).packages));
    await packHostPackage(hostHome, join(staged, hostPackage.archive), signal);
  }

  progress('Writing checksums');
  const image = await describe(staged, node, contents);
  signal.throwIfAborted();
  return image;
}

/** Builds the image into `out`, in place of any that is there. One user's builds take turns. */
export async function buildImage(options: BuildOptions): Promise<ApplianceImage> {
  const { progress, signal } = options;
  const out = await checkImageFolder(options.out);
  if (!canFetch()) throw new WeftError('environment', 'an image can be built only on x86-64 Debian, with apt');
  const lockFile = join(userFolder('CACHE'), 'image-build.lock');
  let lock = await tryLock(lockFile);
  if (!lock) progress('Waiting for another build');
  lock ??= await tryLock(lockFile, 1800, signal);
  if (!lock) throw new WeftError('environment', `another build has held ${lockFile} for 30 minutes`);
  const work = join(await realpath(userFolder('CACHE')), 'image-build');
  const clear = (): Promise<void> => rm(work, { recursive: true, force: true, maxRetries: 5 });
  try {
    await clear();
    await mkdir(work, { mode: 0o700 });
    return await replaceImageFolder(out, (staged) => build(work, staged, options));
  } finally {
    await clear().finally(() => lock.stop());
  }
}
