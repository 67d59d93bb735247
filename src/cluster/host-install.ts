// Sets the host package up under systemd.

import { existsSync } from 'node:fs';
import { chmod, copyFile, cp, lstat, mkdir, readdir, readFile, stat, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { z } from 'zod';
import { checkOffer } from '../appliance-keeper/releases.js';
import { bootParts, imageFiles, releaseName } from '../resources/appliance-image.js';
import { bundleFiles } from '../resources/bundle.js';
import { nodeConfigSchema } from '../resources/config.js';
import { messageOf, WeftError } from '../resources/errors.js';
import { MiB } from '../resources/quantity.js';
import { readApplianceImage } from '../runtime/appliance-image.js';
import { isApplianceBundle, readBundle } from '../runtime/bundle.js';
import { readConfig } from '../runtime/config-file.js';
import { lockFolder } from '../runtime/file-lock.js';
import { packageFile, readIfPresent, readState, writeAtomic, writeState } from '../runtime/files.js';
import { hostPackage, releaseOf } from '../runtime/host-package.js';
import { runProgram } from '../runtime/processes.js';
import { sha256 } from '../runtime/secrets.js';
import { version } from '../runtime/version.js';
import { findOnPath } from '../toolchain/cache.js';
import { isRoot } from '../vmm/confinement.js';
import { renderUnits, systemctlCalls } from './host-units.js';
import { replaceLink, VersionedFolder } from './versioned-folder.js';

const places = {
  home: '/opt/weft',
  current: '/opt/weft/current',
  appliance: '/opt/weft/appliance',
  config: '/etc/weft',
  bundle: '/etc/weft/bundle',
  record: '/etc/weft/install.json',
  command: '/usr/local/bin/weft',
  units: '/etc/systemd/system',
  state: '/var/lib/weft',
};

const recordSchema = z.object({ dir: z.string(), host: z.string() });

export interface InstallOptions {
  /** These three are as last time, if left out. */
  bundle: string | undefined;
  appliance: string | undefined;
  dir: string | undefined;
  /** An absolute path, put in front of all that is written. */
  root: string;
  start: boolean;
  progress(step: string): void;
}

interface HostBundle {
  host: string;
  files: Map<string, Buffer>;
}

async function readHostBundle(dir: string): Promise<HostBundle> {
  const advice = '"weft cluster init" writes one for each DC, and "weft cluster add-host" one for a host';
  if (!existsSync(join(dir, bundleFiles.node))) throw new WeftError('invalid', `${dir} holds no bundle: ${advice}`);
  const { name: host } = await readConfig(join(dir, bundleFiles.node), nodeConfigSchema);
  // The daemon would refuse a damaged one only after its restart.
  if (isApplianceBundle(dir)) await readBundle(dir);
  const files = new Map<string, Buffer>();
  for (const name of (await readdir(dir)).sort()) {
    const about = await stat(join(dir, name));
    if (!about.isFile() || about.size > MiB)
      throw new WeftError('invalid', `${join(dir, name)} is no part of a bundle, which holds only small files`);
    files.set(name, await readFile(join(dir, name)));
  }
  return { host, files };
}

async function checkMachine(root: string): Promise<void> {
  if (root === '/' && !isRoot()) throw new WeftError('environment', 'only root can install Weft');
  if (!findOnPath('systemctl'))
    throw new WeftError('environment', 'this host has no systemd: run "weft node run" under its own service manager');
  const command = join(root, places.command);
  if ((await lstat(command).catch(() => undefined))?.isSymbolicLink() === false)
    throw new WeftError('environment', `${command} is another program: move it away first`);
}

/** Another folder or name would leave the guests that run with no daemon. */
async function checkSameHost(root: string, before: z.output<typeof recordSchema>, now: typeof before): Promise<void> {
  if ((await readdir(join(root, before.dir)).catch(() => [])).length === 0) return;
  const advice = 'first run "systemctl stop weft-guests", and move that folder';
  if (now.dir !== before.dir)
    throw new WeftError('invalid', `this host keeps its state in ${before.dir}. To use another --dir, ${advice} there`);
  if (now.host !== before.host) {
    const found = `the bundle is for ${now.host}, but ${before.dir} holds the state of ${before.host}`;
    throw new WeftError('invalid', `${found}. To make it another host, ${advice} away`);
  }
}

/** Reads and checks everything, and changes nothing. */
async function planInstall({ root, ...given }: InstallOptions) {
  const checksums = await readIfPresent(packageFile(hostPackage.checksums));
  if (checksums === undefined) {
    const advice = `unpack ${hostPackage.archive} from "weft appliance build", and run ${hostPackage.folder}/bin/weft`;
    throw new WeftError('environment', `only the host package can install itself: ${advice}`);
  }
  await checkMachine(root);
  const installed = (place: string): string | undefined => [join(root, place)].find((path) => existsSync(path));
  const before = await readState(join(root, places.record), recordSchema);
  const bundleDir = given.bundle ?? installed(places.bundle);
  if (bundleDir === undefined) throw new WeftError('invalid', 'the first install needs --bundle');
  const bundle = await readHostBundle(bundleDir);
  const record = { dir: given.dir ?? before?.dir ?? places.state, host: bundle.host };
  if (/\p{Cc}/u.test(record.dir)) throw new WeftError('invalid', '--dir must hold no control character');
  if (before) await checkSameHost(root, before, record);

  const runsAppliance = isApplianceBundle(bundleDir);
  if (runsAppliance) await checkOffer(join(root, record.dir), bundleDir);
  if (!runsAppliance && given.appliance !== undefined)
    throw new WeftError('invalid', `${bundleDir} is the bundle of a plain host: leave out --appliance`);
  const imageDir = runsAppliance ? (given.appliance ?? installed(places.appliance)) : undefined;
  if (runsAppliance && imageDir === undefined)
    throw new WeftError('invalid', `${bundleDir} is the bundle of a DC's appliance: give its image with --appliance`);
  const image =
    imageDir === undefined ? undefined : { dir: imageDir, name: releaseName(await readApplianceImage(imageDir)) };
  return { release: releaseOf(version, checksums), bundle, record, image };
}

async function copyPackage(into: string): Promise<void> {
  await cp(packageFile(''), into, { recursive: true, verbatimSymlinks: true });
  const options = { cwd: into, timeoutMs: 600_000 };
  await runProgram(['sha256sum', '--check', '--quiet', hostPackage.checksums], options).catch((error) => {
    throw new WeftError('invalid', `${packageFile('')} is damaged: unpack it again (${messageOf(error)})`);
  });
  // Each QEMU runs as a user of its own, who must be able to read it.
  await runProgram(['chmod', '-R', 'u=rwX,go=rX', into]);
}

async function copyImage(from: string, into: string): Promise<void> {
  for (const name of [...bootParts.map((part) => imageFiles[part]), imageFiles.description]) {
    await copyFile(join(from, name), join(into, name));
    await chmod(join(into, name), 0o644);
  }
}

async function writeBundle({ files }: HostBundle, into: string): Promise<void> {
  await chmod(into, 0o700);
  for (const [name, bytes] of files) await writeFile(join(into, name), bytes, { mode: 0o600 });
}

/** Gives the release's name. Whatever has been switched when it is cut short works, and a repeat does the rest. */
export async function installHost(options: InstallOptions): Promise<string> {
  const { root, start, progress } = options;
  const { release, bundle, record, image } = await planInstall(options);
  const at = (...parts: string[]): string => join(root, ...parts);
  const releases = new VersionedFolder(at(places.home, 'releases'), at(places.current), at(places.home, 'previous'));
  const images = new VersionedFolder(at(places.home, 'appliances'), at(places.appliance));
  const bundles = new VersionedFolder(at(places.config, 'bundles'), at(places.bundle));
  const bundleName = sha256(JSON.stringify([...bundle.files])).slice(0, 16);
  for (const folder of [places.home, places.units, join(record.dir, '..')])
    await mkdir(at(folder), { recursive: true });
  for (const folder of [places.config, record.dir]) await mkdir(at(folder), { recursive: true, mode: 0o700 });
  const lock = await lockFolder(at(places.home), 'weft node install');
  try {
    progress(`Copying Weft ${release} to ${at(places.home)}`);
    await releases.add(release, copyPackage);
    if (image) await images.add(image.name, (into) => copyImage(image.dir, into));
    await bundles.add(bundleName, (into) => writeBundle(bundle, into));

    progress(`Writing the units to ${at(places.units)}`);
    await releases.use(release);
    if (image) await images.use(image.name);
    await writeState(at(places.record), record);
    await bundles.use(bundleName);
    await replaceLink(at(places.command), `${places.current}/bin/weft`);
    const units = await renderUnits({ bundle: places.bundle, appliance: image && places.appliance, dir: record.dir });
    for (const [name, text] of Object.entries(units)) await writeAtomic(at(places.units, name), text, 0o644);
    for (const args of systemctlCalls(root, start)) {
      progress(`systemctl ${args.join(' ')}`);
      // The package's Node may have libraries of its own on LD_LIBRARY_PATH.
      await runProgram(['systemctl', ...args], { env: { PATH: process.env.PATH }, timeoutMs: 300_000 });
    }
    for (const each of [releases, images, bundles]) await each.prune();
    return release;
  } finally {
    await lock.stop();
  }
}
