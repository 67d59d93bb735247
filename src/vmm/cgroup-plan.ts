// Which cgroups a guest gets, and what is written in them.
import { join, relative } from 'node:path';
import { MiB } from '../resources/quantity.js';

export const CONTROLLERS = ['memory', 'cpu', 'pids'] as const;
type Controller = (typeof CONTROLLERS)[number];

const DEFAULT_PARENT = '/weft';
const CPU_PERIOD_US = 100_000;

/** One mounted tree of cgroups that guests join. */
export interface Hierarchy {
  version: 1 | 2;
  mount: string;
  /** The folder that guests' cgroups are made in. */
  parent: string;
  controllers: Controller[];
  /** Whether systemd finds a service's processes by this tree, to kill them when the service stops. */
  tracksServices: boolean;
}

/**
 * From /proc/self/mountinfo and /proc/self/cgroup. Under v1, guests go below the daemon's own cgroup, and so stay within
 * its limits. Under v2 a cgroup that holds processes can have no children with limits, so they go in a tree of their own.
 */
export function findHierarchies(mountinfo: string, membership: string, configured: string | undefined): Hierarchy[] {
  const mounts = mountinfo.split('\n').map((line) => {
    const [before = '', after = ''] = line.split(' - ');
    const [, , , root = '', mount = ''] = before.split(' ');
    const [type, , options = ''] = after.split(' ');
    return { root, mount, type, options: options.split(',') };
  });
  const groups = [...membership.matchAll(/^\d+:([^:]*):(.*)$/gm)].map(([, names = '', path = '']) => ({
    names: names.split(',').filter(Boolean),
    path,
  }));
  const underV1 = groups.flatMap(({ names }) => names);
  return groups.flatMap(({ names, path }): Hierarchy[] => {
    const version = names.length === 0 ? 2 : 1;
    const found = mounts.findLast(({ type, options }) =>
      version === 2 ? type === 'cgroup2' : type === 'cgroup' && names.every((name) => options.includes(name)),
    );
    if (!found) return [];
    const controllers = CONTROLLERS.filter((each) => (version === 2 ? !underV1.includes(each) : names.includes(each)));
    const tracksServices = version === 2 || names.includes('name=systemd');
    if (controllers.length === 0 && !(tracksServices && /\.service(\/|$)/.test(path))) return [];
    const parent = configured ?? (tracksServices ? DEFAULT_PARENT : relative(found.root, path));
    return [{ version, mount: found.mount, parent: join(found.mount, parent), controllers, tracksServices }];
  });
}

export interface Limits {
  memoryBytes: number;
  cpus: number;
  tasks: number;
}

export function limitsFor({ vcpu, ramBytes }: { vcpu: number; ramBytes: number }, overheadBytes: number): Limits {
  return {
    // Page tables grow with RAM, and each vCPU has a thread and its state.
    memoryBytes: Math.ceil((ramBytes + ramBytes / 128 + overheadBytes) / MiB + 4 * vcpu) * MiB,
    // The half is for the threads that serve disks and the network.
    cpus: vcpu + 0.5,
    // QEMU aborts if it cannot start a thread, and its pool for disks alone takes 64.
    tasks: vcpu + 256,
  };
}

interface Setting {
  file: string;
  value: string;
  /** An error that leaves the guest no less bounded. */
  harmless?: 'ENOENT' | 'EINVAL';
}

export function settingsFor({ version, controllers }: Hierarchy, { memoryBytes, cpus, tasks }: Limits): Setting[] {
  const quota = Math.round(cpus * CPU_PERIOD_US);
  // The swap files are missing where swap is not accounted for.
  const memory: Setting[] =
    version === 2
      ? [
          { file: 'memory.max', value: `${memoryBytes}` },
          { file: 'memory.swap.max', value: '0', harmless: 'ENOENT' },
        ]
      : [
          { file: 'memory.limit_in_bytes', value: `${memoryBytes}` },
          { file: 'memory.memsw.limit_in_bytes', value: `${memoryBytes}`, harmless: 'ENOENT' },
        ];
  const cpu: Setting[] =
    version === 2
      ? [{ file: 'cpu.max', value: `${quota} ${CPU_PERIOD_US}` }]
      : [
          { file: 'cpu.cfs_period_us', value: `${CPU_PERIOD_US}` },
          // v1 refuses a quota above the parent's, which then is the limit.
          { file: 'cpu.cfs_quota_us', value: `${quota}`, harmless: 'EINVAL' },
        ];
  const settings = { memory, cpu, pids: [{ file: 'pids.max', value: `${tasks}` }] };
  return controllers.flatMap((controller) => settings[controller]);
}
