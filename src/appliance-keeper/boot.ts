// One boot of the appliance, as an ordinary guest.
import { rm } from 'node:fs/promises';
import { availableParallelism } from 'node:os';
import { join } from 'node:path';
import { parse, stringify } from 'yaml';
import { isLoopback } from '../resources/addressing.js';
import { applianceGuest } from '../resources/appliance-image.js';
import { type ApplianceSpec, bundleFiles, placeOf, type Release, releaseId } from '../resources/bundle.js';
import type { Launch } from '../resources/guest.js';
import { SYSTEM_PROJECT } from '../resources/image.js';
import { MiB, parseSize } from '../resources/quantity.js';
import { readBundle } from '../runtime/bundle.js';
import { randomId } from '../runtime/secrets.js';
import type { GuestRecord } from '../vmm/guest-record.js';
import { launchGuest, type Machine } from '../vmm/launch.js';
import { guestFiles } from '../vmm/qemu-args.js';
import { prepareDisk } from '../vmm/writable-disk.js';
import type { Attachment } from './attachment.js';
import { APPLIANCE_UID } from './layout.js';
import type { Releases } from './releases.js';

/** What it takes of its host. */
export function sizeOf({ vcpu, ram, disk }: ApplianceSpec): { vcpu: number; ram: string; disk: string } {
  return { vcpu: vcpu ?? (availableParallelism() < 4 ? 1 : 2), ram, disk };
}

function launchOf(release: Release, spec: ApplianceSpec, files: readonly string[], emulated: boolean): Launch {
  const { command, configDir, dataDir, env } = applianceGuest;
  return {
    project: SYSTEM_PROJECT,
    hostname: `weft-${spec.dc}`,
    image: releaseId(release),
    command: [command],
    env: {
      NO_COLOR: '1',
      ...(emulated && { [env.emulated]: '1' }),
      ...(spec.timeServers.length > 0 && { [env.timeServers]: spec.timeServers.join(' ') }),
      ...(isLoopback(spec.address) && { [env.hostLoopback]: '1' }),
    },
    secrets: files.map((name) => ({ name: 'bundle', key: name, file: `${configDir}/${placeOf(name)}` })),
    volumes: [{ uid: APPLIANCE_UID, bytes: parseSize(spec.disk), path: dataDir, readOnly: false, used: false }],
    vcpu: sizeOf(spec).vcpu,
    ramBytes: parseSize(spec.ram),
    scratchBytes: 256 * MiB,
    ports: [],
    gpus: [],
  };
}

export async function bootAppliance(
  releases: Releases,
  release: Release,
  host: Machine,
  attachment: Attachment,
  restarts: GuestRecord['restarts'],
): ReturnType<typeof launchGuest> {
  const { paths } = releases;
  const spec = await releases.specOf(release);
  const files = await readBundle(releases.bundleFolder(release.bundle));
  for (const name of [bundleFiles.node, bundleFiles.joinToken, bundleFiles.appliance]) delete files[name];
  if (attachment.address !== spec.address)
    files[bundleFiles.agent] = stringify({
      ...parse(files[bundleFiles.agent] ?? ''),
      listenAddress: attachment.address,
    });
  // Nothing outlives a boot but the data disk, so no old file can shadow one of a new image.
  await rm(join(paths.guest, guestFiles.scratch), { force: true });
  await prepareDisk(paths.dataDisk, parseSize(spec.disk), host.tools);
  const { kernel, initrd, root } = release.image.sha256;
  const materials = {
    rootDisk: join(paths.files, root),
    volumeDisks: [paths.dataDisk],
    imageConfig: { entrypoint: [], cmd: [], env: [], user: '', workdir: '' },
    secrets: Object.values(files),
  };
  const instance = {
    id: randomId(),
    stop: false,
    launch: launchOf(release, spec, Object.keys(files), host.accelerator.kind === 'tcg'),
  };
  return launchGuest(
    paths.guest,
    { instance, materials, restarts, leaseEndsAt: () => Number.POSITIVE_INFINITY },
    {
      ...host,
      boot: { ...host.boot, kernel: join(paths.files, kernel), initrd: join(paths.files, initrd) },
      network: attachment,
      confinement: attachment.bindsPorts ? host.confinement.withoutJail() : host.confinement,
    },
  );
}
