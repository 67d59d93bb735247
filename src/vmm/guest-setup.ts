// What a guest's init is told to do. It all travels over the channel, so none of it is in a process's arguments.

import { randomBytes } from 'node:crypto';
import { WeftError } from '../resources/errors.js';
import { type Launch, taskFolders } from '../resources/guest.js';
import type { ImageConfig } from '../resources/image-source.js';
import { weightFolders } from '../resources/weights.js';
import type { Fields } from './channel.js';
import type { Link } from './guest-network.js';
import { type PodMaterials, podSteps } from './pod-setup.js';

const DEFAULT_PATH = '/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin';
const DRIVER = '/run/weft/driver';
/** What QEMU gives a guest whose link names none. */
const QEMU_MAC = '52:54:00:12:34:56';

/** What one boot takes beside its `Launch`. */
export interface Materials {
  rootDisk: string;
  imageConfig: ImageConfig;
  driverDisk?: string | undefined;
  weightsDisk?: string | undefined;
  engineKey?: string | undefined;
  /** In place of the node's own files for the launch's `volumes`. */
  volumeDisks?: string[];
  /** In the order of the launch's `secrets`. */
  secrets: string[];
  pod?: PodMaterials | undefined;
}

/** As under Docker, a new entrypoint drops the image's cmd. */
export function commandOf({ entrypoint, command }: Launch, image: ImageConfig): string[] {
  const args = [...(entrypoint?.args ?? image.entrypoint), ...(command.length > 0 || entrypoint ? command : image.cmd)];
  if (args.length === 0)
    throw new WeftError('invalid', 'the image has no entrypoint or cmd: give the microVM a command');
  return args;
}

function environmentOf(launch: Launch, { imageConfig, secrets, engineKey }: Materials): string[] {
  const env = new Map([
    ['PATH', DEFAULT_PATH],
    ['HOSTNAME', launch.hostname],
  ]);
  for (const pair of imageConfig.env.filter((each) => each.indexOf('=') > 0))
    env.set(pair.slice(0, pair.indexOf('=')), pair.slice(pair.indexOf('=') + 1));
  for (const [name, value] of Object.entries(launch.env)) env.set(name, value);
  for (const [index, use] of launch.secrets.entries()) if (use.env) env.set(use.env, secrets[index] ?? '');
  if (launch.driver) {
    env.set('PATH', `${env.get('PATH')}:${DRIVER}/bin`);
    env.set('LD_LIBRARY_PATH', [env.get('LD_LIBRARY_PATH'), `${DRIVER}/lib`].filter(Boolean).join(':'));
  }
  if (launch.serve?.keyVariable && engineKey) env.set(launch.serve.keyVariable, engineKey);
  return [...env].map((pair) => pair.join('='));
}

/** Disks come in the order of QEMU's arguments: the root, the scratch disk, the volumes, the driver, and the weights or a pod's images. */
function deviceAfterScratch(index: number): string {
  return `/dev/vd${'cdefghijkl'[index]}`;
}

function nameFiles(hostname: string, link: Link, lines = [`${link.address} ${hostname}`]): Fields {
  const hosts = `127.0.0.1 localhost\n::1 localhost ip6-localhost ip6-loopback\n${lines.join('\n')}\n`;
  return [
    ...['file', '/etc/hostname', `${hostname}\n`],
    ...['file', '/etc/hosts', hosts],
    ...['file', '/etc/resolv.conf', link.nameservers.map((address) => `nameserver ${address}\n`).join('')],
  ];
}

function commandSteps(launch: Launch, materials: Materials): Fields {
  const { pod, secrets, imageConfig } = materials;
  if (!pod || !launch.pod)
    return [
      ...environmentOf(launch, materials).flatMap((pair) => ['env', pair]),
      ...commandOf(launch, imageConfig).flatMap((arg) => ['arg', arg]),
    ];
  return podSteps({
    role: launch.pod,
    pod,
    secrets,
    deviceOfImage: (index) => deviceAfterScratch(index + (launch.driver ? 1 : 0)),
    folders: [...(launch.driver ? [DRIVER] : []), ...(launch.task ? [taskFolders.progress] : [])],
    environment: (image, own) =>
      environmentOf(
        { ...launch, hostname: pod.spec.hostname, secrets: [], env: { ...launch.env, ...Object.fromEntries(own) } },
        { ...materials, imageConfig: image },
      ),
  });
}

export function setupSteps(launch: Launch, materials: Materials, link: Link): Fields {
  const { volumes, shmBytes } = launch;
  const { imageConfig, secrets, pod } = materials;
  const { hostname } = pod?.spec ?? launch;
  const mounts = volumes
    .map(({ path, readOnly }, index) => ({
      path,
      step: ['volume', deviceAfterScratch(index), path, readOnly ? 'ro' : 'rw'],
    }))
    // One that lies inside another must come after it.
    .sort((a, b) => a.path.length - b.path.length);
  return [
    ...['user', launch.user ?? imageConfig.user],
    ...['workdir', launch.workdir ?? (imageConfig.workdir || '/')],
    ...['hostname', hostname],
    ...['network', link.address, link.prefixLength, link.gateway],
    ...nameFiles(hostname, link, pod?.spec.hosts),
    ...(shmBytes ? ['shm', `size=${shmBytes}`] : []),
    ...(launch.driver ? ['driver', deviceAfterScratch(volumes.length)] : []),
    ...(materials.weightsDisk
      ? ['volume', deviceAfterScratch(volumes.length + (launch.driver ? 1 : 0)), weightFolders.fetched, 'ro']
      : []),
    ...mounts.flatMap(({ step }) => step),
    ...launch.secrets.flatMap(({ file }, index) => (file ? ['secret', file, secrets[index] ?? ''] : [])),
    ...(launch.task ? Object.values(taskFolders).flatMap((path) => ['folder', path]) : []),
    ...launch.ports.flatMap(({ guest }) => ['port', guest]),
    ...(launch.serve ? ['port', launch.serve.port] : []),
    ...commandSteps(launch, materials),
  ];
}

/** What sets a clone apart from the guest whose snapshot it is. It holds the time, so send it at once. */
export function resumeSteps({ hostname, serve }: Launch, link: Link): Fields {
  return [
    ...['entropy', randomBytes(32).toString('hex')],
    ...['clock', Date.now()],
    ...['hostname', hostname],
    ...nameFiles(hostname, link),
    ...['network', link.address, link.prefixLength, link.gateway, link.mac ?? QEMU_MAC, serve?.port ?? 0],
  ];
}
