import type { Launch } from '../resources/guest.js';
import { GiB, MiB } from '../resources/quantity.js';
import type { Accelerator } from './accelerator.js';
import type { BootFiles } from './boot-files.js';
import type { Link } from './guest-network.js';
import { byPath, type Handover, optionValue } from './handover.js';
import { type PodMaterials, peersOf } from './pod-setup.js';

/** Files in a guest's folder. QEMU runs there, so that long folder names cannot overflow a socket's path. */
export const guestFiles = {
  record: 'guest.json',
  devices: 'devices.json',
  scratch: 'scratch.img',
  console: 'console.log',
  qemuLog: 'qemu.log',
  monitor: 'qmp.sock',
  channel: 'channel.sock',
  state: 'state.sock',
};

/** Where QEMU has the RAM and the device state of a guest that leaves a snapshot, or starts from one. */
export const snapshotDescriptors = { ram: 18, state: 19 };

/** The files of one snapshot. */
export type SnapshotFiles = Record<'ram' | 'state' | 'scratch', string>;

/** A guest boots so that a snapshot can be taken of it, or starts from one. */
export type SnapshotRole = { as: 'source' } | { as: 'clone'; of: SnapshotFiles };

export function ramMebibytes({ ramBytes }: Launch): number {
  return Math.ceil(ramBytes / MiB);
}

/** What a guest gets of the host's PCI devices. */
export interface Devices {
  /** The functions of each card. */
  cards: ({ host: string } | { sysfsdev: string })[][];
  barBytes: number;
  /** OVMF, where the BARs need it. */
  firmware: string | undefined;
  /** NVIDIA's vGPU manager refuses a guest that has none. */
  uuid: string;
}

/** The kernel's tests of its own ciphers take a sixth of an emulated boot. */
export const BOOT_WORDS = 'quiet loglevel=2 cryptomgr.notests';

/** Room for the code that TCG has translated. With 64Mi, a guest that runs Node and etcd takes half as long again to boot. */
export function translationCacheBytes({ kind }: Pick<Accelerator, 'kind'>, ramBytes: number): number {
  return kind === 'kvm' ? 0 : ramBytes < 768 * MiB ? 64 * MiB : 256 * MiB;
}

export function machineArgs(
  { kind, tscKhz }: Pick<Accelerator, 'kind' | 'tscKhz'>,
  kernel: string,
  bootWords: string,
  { withPci = false, ramBytes = 0 } = {},
): string[] {
  // Under emulation the kernel's own timing of the TSC hangs about four boots in ten.
  const clock = kind === 'tcg' ? ` tsc_early_khz=${tscKhz} tsc=reliable` : '';
  // Big BARs lie above what a guest's default 40 address bits reach.
  const cpu = kind === 'kvm' ? `host${withPci ? ',host-phys-bits=on' : ''}` : 'qemu64';
  return [
    ...['-nodefaults', '-no-user-config', '-no-reboot', '-display', 'none'],
    ...['-sandbox', 'on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny'],
    // Without ACPI a microvm guest finds no virtio device.
    ...['-machine', withPci ? 'q35,sata=off,smbus=off,usb=off' : 'microvm,acpi=on,rtc=on'],
    ...[
      '-accel',
      kind === 'kvm' ? 'kvm' : `tcg,tb-size=${translationCacheBytes({ kind }, ramBytes) / MiB}`,
      '-cpu',
      cpu,
    ],
    ...['-kernel', kernel, '-append', `console=ttyS0 panic=-1 reboot=t${clock} ${bootWords}`],
  ];
}

/** CUDA wants each card behind a root port of its own. */
function deviceArgs({ cards, barBytes, firmware, uuid }: Devices, files: Handover): string[] {
  // Twice the BARs, since each must be aligned to its own size.
  const windowMiB = 2 ** Math.ceil(Math.log2(Math.max(2 * barBytes, 32 * GiB) / MiB));
  const window = [
    '-fw_cfg',
    `name=opt/ovmf/X-PciMmio64Mb,string=${windowMiB}`,
    '-global',
    `q35-pcihost.pci-hole64-size=${windowMiB}M`,
  ];
  const ports = cards.flatMap((functions, card) => {
    // Eight ports share a slot, and none takes I/O space: there is only enough for about ten.
    const port = `pcie-root-port,id=port${card},chassis=${card + 1},addr=${(16 + (card >> 3)).toString(16)}.${card & 7},multifunction=on,io-reserve=0`;
    const devices = functions.map((each, index) => {
      const source = 'host' in each ? `host=${each.host}` : `sysfsdev=${optionValue(each.sysfsdev)}`;
      return `vfio-pci,${source},bus=port${card},addr=0.${index},rombar=0${index === 0 && functions.length > 1 ? ',multifunction=on' : ''}`;
    });
    return [port, ...devices].flatMap((device) => ['-device', device]);
  });
  return ['-uuid', uuid, ...(firmware ? ['-bios', files.image(firmware), ...window] : []), ...ports];
}

export interface GuestPlan {
  instance: string;
  launch: Launch;
  link: Link;
  rootDisk: string;
  /** In the order of the launch's `volumes`. */
  volumeDisks: string[];
  driverDisk?: string | undefined;
  weightsDisk?: string | undefined;
  pod?: PodMaterials | undefined;
  devices?: Devices | undefined;
  snapshot?: SnapshotRole | undefined;
}

/** What the jailer must do for a guest with a part in a snapshot. */
export function snapshotSteps({ launch, snapshot }: GuestPlan): string[] {
  if (!snapshot) return [];
  const { ram, state } = snapshotDescriptors;
  const rest =
    snapshot.as === 'source'
      ? ['point', state, guestFiles.state]
      : ['fill', ram, snapshot.of.ram, 'dial', state, guestFiles.state];
  return ['memory', ram, ramMebibytes(launch) * MiB, ...rest].map(String);
}

function snapshotArgs(launch: Launch, { as }: SnapshotRole): string[] {
  const file = `/proc/self/fd/${snapshotDescriptors.ram}`;
  return [
    ...['-object', `memory-backend-file,id=ram,size=${ramMebibytes(launch)}M,mem-path=${file},share=on`],
    ...['-machine', 'memory-backend=ram'],
    ...(as === 'clone' ? ['-incoming', 'defer'] : []),
  ];
}

/** Of what a tenant chose, only numbers get here. The command and environment travel over the channel. */
export function qemuArgs(
  { instance, launch, link, rootDisk, volumeDisks, driverDisk, weightsDisk, pod, devices, snapshot }: GuestPlan,
  boot: BootFiles,
  accelerator: Accelerator,
  files: Handover = byPath,
): string[] {
  const virtio = (kind: string, options = ''): string[] => [
    '-device',
    `virtio-${kind}-${devices ? 'pci' : 'device'}${options}`,
  ];
  const disk = (id: string, file: string, readOnly: boolean): string[] => [
    '-drive',
    `id=${id},if=none,format=raw,${readOnly ? 'readonly=on' : 'cache=writeback,werror=report'},${files.disk(file, readOnly)}`,
    ...virtio('blk', `,drive=${id}`),
  ];
  // A cable to each other pod of its release. It needs no daemon and no root, and nobody else can get onto it.
  const cable = (own: number, other: number): string[] => {
    const listens = own < other;
    const socket = listens ? `pod${other}.sock` : `${pod?.earlier?.[other]}/pod${own}.sock`;
    const mac = `02:57:00:00:${[own, other].map((each) => each.toString(16).padStart(2, '0')).join(':')}`;
    return [
      ...['-netdev', `stream,id=pod${other},server=${listens ? 'on' : 'off'},${files.stream(socket, listens)}`],
      ...virtio('net', `,netdev=pod${other},mac=${mac}${devices ? ',romfile=' : ''}`),
    ];
  };
  const role = launch.pod;
  const args = [
    ...['-name', `weft-${instance}`],
    ...machineArgs(accelerator, files.image(boot.kernel), BOOT_WORDS, {
      withPci: devices !== undefined,
      ramBytes: launch.ramBytes,
    }),
    ...['-initrd', files.image(boot.initrd)],
    ...['-smp', String(launch.vcpu), '-m', `${ramMebibytes(launch)}M`],
    ...(snapshot ? snapshotArgs(launch, snapshot) : []),
    ...['-chardev', `file,id=console,${files.log(guestFiles.console)},append=on`, '-serial', 'chardev:console'],
    ...[
      '-chardev',
      `socket,id=monitor,${files.socket(guestFiles.monitor)},server=on,wait=off`,
      '-mon',
      'chardev=monitor,mode=control',
    ],
    ...disk('root', rootDisk, true),
    ...disk('scratch', guestFiles.scratch, false),
    ...volumeDisks.flatMap((file, index) => disk(`volume${index}`, file, launch.volumes[index]?.readOnly ?? true)),
    ...(driverDisk ? disk('driver', driverDisk, true) : []),
    ...(weightsDisk ? disk('weights', weightsDisk, true) : []),
    ...(pod?.images ?? []).flatMap((image, index) => disk(`image${index}`, image.disk, true)),
    ...['-netdev', files.netdev(link)],
    ...virtio('net', `,netdev=net${link.mac ? `,mac=${link.mac}` : ''}${devices ? ',romfile=' : ''}`),
    ...virtio('rng'),
    ...['-chardev', `socket,id=channel,${files.socket(guestFiles.channel)},server=on,wait=off`],
    ...[...virtio('serial', ',max_ports=2'), '-device', 'virtserialport,chardev=channel,name=weft'],
    ...(devices ? deviceArgs(devices, files) : []),
    ...(role ? peersOf(role).flatMap((other) => cable(role.index, other)) : []),
  ];
  return [...args, ...files.args()];
}

/** What goes in front of QEMU. VFIO pins all of a guest's RAM. */
export function memlockCommand({ launch, devices }: GuestPlan): string[] {
  return devices ? ['prlimit', `--memlock=${launch.ramBytes + GiB}`] : [];
}

/** QEMU as the caller's own user. */
export function qemuCommand(qemu: string, plan: GuestPlan, boot: BootFiles, accelerator: Accelerator): string[] {
  return [...memlockCommand(plan), qemu, ...qemuArgs(plan, boot, accelerator)];
}
