// What a guest's init is told about a pod: the host's half of images/init/pod.c.

import { WeftError } from '../resources/errors.js';
import type { Launch } from '../resources/guest.js';
import type { ImageConfig } from '../resources/image-source.js';
import { type Container, type PodSpec, podAddress, probeNames } from '../resources/pod.js';
import { isLead } from '../resources/stored-release.js';
import type { Fields } from './channel.js';

/** The scratch disk, on which containers' roots and most emptyDirs are. */
const HOME = '/pod';
const NAME_FILES = ['/etc/hosts', '/etc/hostname', '/etc/resolv.conf'];
/** In hex, and with the commands, they must fit in the init's buffer of 8Mi. */
const MOST_FILE_BYTES = 1.5 * 2 ** 20;

export interface PodMaterials {
  spec: PodSpec;
  /** In the order of the launch's `pod.images`. */
  images: { disk: string; config: ImageConfig }[];
  /** The folders of the pods before it, by their index, as seen from its own. */
  earlier?: string[];
}

interface PodBoot {
  role: NonNullable<Launch['pod']>;
  pod: PodMaterials;
  secrets: readonly string[];
  deviceOfImage(index: number): string;
  /** What a container gets of the guest's own folders, and what that and its image make of its environment. */
  folders: readonly string[];
  environment(image: ImageConfig, own: ReadonlyMap<string, string>): string[];
}

/** The indexes of the other pods, in the order of the links to them. */
export function peersOf({ index, count }: PodBoot['role']): number[] {
  return Array.from({ length: count }, (_, other) => other).filter((other) => other !== index);
}

/** As Kubernetes does it: $$ is a dollar, and a name that is not known stays as it is. */
export function expand(text: string, known: ReadonlyMap<string, string>): string {
  return text.replace(/\$(?:\$|\(([^$()]*)\))/g, (whole, name) =>
    name === undefined ? '$' : (known.get(name) ?? whole),
  );
}

function variablesOf({ name: container, env }: Container, secrets: readonly string[]): Map<string, string> {
  const known = new Map<string, string>();
  let length = 0;
  for (const { name, value = '', secret, expands } of env) {
    const text = secret === undefined ? value : (secrets[secret] ?? '');
    // Each may repeat those before it many times over, so its size is checked before it is made.
    length += expands ? expandedLength(text, known) : text.length;
    checkLength(container, length);
    known.set(name, expands ? expand(text, known) : text);
  }
  return known;
}

function expandedLength(text: string, known: ReadonlyMap<string, string>): number {
  return [...text.matchAll(/\$\(([^$()]*)\)/g)].reduce(
    (sum, [, name = '']) => sum + (known.get(name)?.length ?? 0),
    text.length,
  );
}

function checkLength(container: string, length: number): void {
  if (length > 128 * 1024)
    throw new WeftError('invalid', `the command or the environment of container ${container} is longer than 128Ki`);
}

function argumentsOf(
  { name, command, args }: Container,
  image: ImageConfig,
  known: ReadonlyMap<string, string>,
): string[] {
  checkLength(name, expandedLength([command, args].flat().join(' '), known));
  const expanded = (words: string[] | undefined): string[] | undefined => words?.map((word) => expand(word, known));
  const all = [...(expanded(command) ?? image.entrypoint), ...(expanded(args) ?? (command ? [] : image.cmd))];
  if (all.length === 0) throw new WeftError('invalid', `container ${name} has no command, and nor has its image`);
  return all;
}

function volumeFolder(index: number): string {
  return `${HOME}/volumes/${index}`;
}

function containerSteps(container: Container, { pod, secrets, folders, environment }: PodBoot): Fields {
  const { name, image: index, role, restart, user, group, workdir, probes } = container;
  const image = pod.images[index]?.config;
  if (!image) throw new WeftError('invalid', `container ${name} has no image`);
  const known = variablesOf(container, secrets);
  const account = user === undefined ? image.user : String(user);
  const fromGuest = (path: string) => ({ source: path, path, readOnly: false });
  const given = [...NAME_FILES, ...folders];
  const isCovered = (path: string): boolean =>
    container.mounts.some((mount) => `${mount.path}/`.startsWith(`${path}/`));
  const mounts = [
    ...['/dev', '/sys', ...given.filter(isCovered)].map(fromGuest),
    ...container.mounts
      .map(({ volume, subPath, ...mount }) => ({
        source: [volumeFolder(volume), subPath].filter(Boolean).join('/'),
        ...mount,
      }))
      // One that lies inside another must come after it.
      .sort((a, b) => a.path.length - b.path.length),
    // An emptyDir at /run or /var must not hide them.
    ...given.filter((path) => !isCovered(path)).map(fromGuest),
  ];
  const flags = {
    'not-root': container.notRoot,
    'no-new-privileges': container.noNewPrivileges,
    'read-only': container.readOnlyRoot,
  };
  return [
    ...['container', name, `${HOME}/images/${index}`, `${HOME}/containers/${name}`, role, restart],
    ...['user', group === undefined ? account : `${account.split(':')[0]}:${group}`],
    ...['workdir', workdir ?? (image.workdir || '/')],
    ...Object.entries(flags).flatMap(([flag, isSet]) => (isSet ? flag : [])),
    ...pod.spec.groups.flatMap((each) => ['group', each]),
    ...container.droppedCapabilities.flatMap((each) => ['drop', each]),
    ...mounts.flatMap(({ source, path, readOnly }) => ['mount', source, path, readOnly ? 'ro' : 'rw']),
    ...probeNames.flatMap((which, number) => {
      const probe = probes[which];
      if (!probe) return [];
      const { delayMs, periodMs, timeoutMs, threshold, port = 0, request = '', command: words = [] } = probe;
      checkLength(name, expandedLength(words.join(' '), known));
      const isHook = which === 'postStart' || which === 'preStop';
      const command = isHook ? words : words.map((word) => expand(word, known));
      return ['probe', number, delayMs, periodMs, timeoutMs, threshold, port, request, command.length, ...command];
    }),
    ...environment(image, known).flatMap((pair) => ['env', pair]),
    ...argumentsOf(container, image, known).flatMap((arg) => ['arg', arg]),
  ];
}

function volumeSteps({ pod: { spec }, secrets }: PodBoot): Fields {
  const { fsGroup = 0 } = spec;
  let bytes = 0;
  return spec.volumes.flatMap(({ memory, files }, index) => {
    const folder = volumeFolder(index);
    return [
      // So that no secret reaches a disk.
      ...(files || memory !== undefined ? ['disk', 'tmpfs', folder, `size=${memory || '50%'}`] : []),
      ...['folder', folder, fsGroup],
      ...(files ?? []).flatMap(({ path, mode, base64 = '', secret }) => {
        const content = secret === undefined ? Buffer.from(base64, 'base64') : Buffer.from(secrets[secret] ?? '');
        bytes += content.length;
        if (bytes > MOST_FILE_BYTES)
          throw new WeftError('invalid', "the pod's files, with the project's secrets in them, are too large");
        return ['data', `${folder}/${path}`, content.toString('hex'), fsGroup ? mode | 0o440 : mode, fsGroup];
      }),
    ];
  });
}

/** They come last, in place of the command. */
export function podSteps(boot: PodBoot): Fields {
  const steps = allSteps(boot);
  if (steps.reduce<number>((bytes, step) => bytes + Buffer.byteLength(String(step)), 0) > 2.5 * MOST_FILE_BYTES)
    throw new WeftError('invalid', "the pod's commands, variables and files are too large");
  return steps;
}

function allSteps(boot: PodBoot): Fields {
  const { role, pod, deviceOfImage } = boot;
  const { graceMs, deadlineMs = 0, retries = 2 ** 31 - 1, forwards, containers } = pod.spec;
  return [
    ...['pod', podAddress(role.index), graceMs, deadlineMs, retries, isLead(role) && role.count > 1 ? 'waits' : 'free'],
    ...peersOf(role).flatMap((other, link) => ['peer', `eth${link + 1}`, podAddress(other)]),
    ...forwards.flatMap(({ port, target }) => ['forward', port, target]),
    ...['disk', '/dev/vdb', HOME, 'scratch'],
    ...pod.images.flatMap((_, index) => ['disk', deviceOfImage(index), `${HOME}/images/${index}`, 'image']),
    ...volumeSteps(boot),
    ...containers.flatMap((container) => containerSteps(container, boot)),
  ];
}
