// The daemon's half of images/jailer.c.
import { existsSync, realpathSync, statSync } from 'node:fs';
import { mkdir, readFile, rename, rm } from 'node:fs/promises';
import { basename, dirname, join, relative } from 'node:path';
import { packageFile, syncPath } from '../runtime/files.js';
import { runProgram } from '../runtime/processes.js';
import { sha256 } from '../runtime/secrets.js';
import { ByDescriptor, type Handover } from './handover.js';

/** What QEMU sees of the host, where the host has it. */
const SYSTEM = ['/usr', '/bin', '/lib', '/lib64', '/etc/ld.so.cache', '/etc/alternatives', '/etc/resolv.conf'];
const DEVICES = ['/dev/null', '/dev/urandom'];

/** Compiles the jailer under `dir`, unless it is there from the same source. */
export async function prepareJailer(dir: string, cc: string): Promise<string> {
  const source = packageFile('images/jailer.c');
  const program = join(dir, sha256(await readFile(source, 'utf8')).slice(0, 16));
  if (existsSync(program)) return program;
  await rm(dir, { recursive: true, force: true });
  await mkdir(dir, { recursive: true, mode: 0o700 });
  await runProgram([cc, '-static', '-O2', '-o', `${program}.new`, source]);
  await syncPath(`${program}.new`);
  await rename(`${program}.new`, program);
  return program;
}

export interface Jail {
  jailer: string;
  qemu: string;
  firstUid: number;
  /** Without them QEMU has its own user, and no more. */
  namespaces: boolean;
}

/** What one QEMU needs beside its files. */
export interface Cell {
  /** The guest's folder. */
  dir: string;
  /** Nodes in /dev. */
  devices: readonly string[];
  /** Folders of the host, to read. */
  folders: readonly string[];
  /** Whether it needs no sockets of the host's. */
  offline: boolean;
}

/** The command that runs QEMU, with the arguments that `argsFor` gives, in `cell`. `first` are more steps, taken outside it. */
export function jailedCommand(
  jail: Jail,
  cell: Cell,
  argsFor: (files: Handover) => string[],
  first: readonly string[] = [],
): string[] {
  const files = new ByDescriptor();
  const args = argsFor(files);
  // QEMU's libraries and firmware lie beside its folder, perhaps below one that only root may enter.
  const qemu = realpathSync(jail.qemu);
  const home = dirname(dirname(qemu));
  const start = (steps: readonly string[], program: string): string[] => [
    ...[jail.jailer, ...first, ...files.steps, 'user', String(jail.firstUid), ...steps],
    ...['--', program, ...args],
  ];
  if (!jail.namespaces) {
    const group = cell.devices.map((device) => statSync(device).gid).find((gid) => gid !== 0);
    return start(group ? ['group', String(group)] : [], join(files.image(home), relative(home, qemu)));
  }
  const isSeen = home === '/' || SYSTEM.includes(home);
  const binds = [...SYSTEM.filter((path) => existsSync(path)), ...(isSeen ? [] : [home]), ...cell.folders];
  return start(
    [
      ...['root', cell.dir, ...binds.flatMap((path) => ['bind', path])],
      ...[...DEVICES, ...cell.devices].flatMap((path) => ['device', path]),
      ...['enter', cell.dir, ...(cell.offline ? ['offline'] : [])],
    ],
    qemu,
  );
}

/** The nodes that QEMU opens for the devices at these places in sysfs. */
export function vfioNodes(sysfsPaths: readonly string[]): string[] {
  const groups = new Set(sysfsPaths.map((path) => basename(realpathSync(join(path, 'iommu_group')))));
  return ['vfio', ...groups].map((name) => `/dev/vfio/${name}`);
}
