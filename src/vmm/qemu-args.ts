import type { Launch } from '../resources/guest.js';
import { MiB } from '../resources/quantity.js';
import type { Accelerator } from './accelerator.js';
import type { BootFiles } from './boot-files.js';

/** Files in a guest's folder. QEMU runs there, so that long folder names cannot overflow a socket's path. */
export const guestFiles = {
  record: 'guest.json',
  scratch: 'scratch.img',
  console: 'console.log',
  qemuLog: 'qemu.log',
  monitor: 'qmp.sock',
  channel: 'channel.sock',
};

/** In a QEMU option, a comma ends the value unless it is doubled. */
function optionValue(text: string): string {
  return text.replaceAll(',', ',,');
}

export function machineArgs(
  { kind, tscKhz }: Pick<Accelerator, 'kind' | 'tscKhz'>,
  kernel: string,
  bootWords: string,
): string[] {
  // Under emulation the kernel's own timing of the TSC hangs about four boots in ten.
  const clock = kind === 'tcg' ? ` tsc_early_khz=${tscKhz} tsc=reliable` : '';
  return [
    ...['-nodefaults', '-no-user-config', '-no-reboot', '-display', 'none'],
    ...['-sandbox', 'on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny'],
    // Without ACPI the guest finds no virtio device.
    ...['-machine', 'microvm,acpi=on,rtc=on'],
    ...(kind === 'kvm' ? ['-accel', 'kvm', '-cpu', 'host'] : ['-accel', 'tcg,tb-size=64', '-cpu', 'qemu64']),
    ...['-kernel', kernel, '-append', `console=ttyS0 panic=-1 reboot=t${clock} ${bootWords}`],
  ];
}

export interface GuestPlan {
  instance: string;
  launch: Launch;
  /** Where ports are published. */
  address: string;
  rootDisk: string;
}

/** Of what a tenant chose, only numbers get here. The command and environment travel over the channel. */
export function qemuArgs(
  { instance, launch, address, rootDisk }: GuestPlan,
  boot: BootFiles,
  accelerator: Accelerator,
): string[] {
  const forwards = launch.ports.map(({ guest, host }) => `,hostfwd=tcp:${address}:${host}-:${guest}`).join('');
  return [
    ...['-name', `weft-${instance}`],
    ...machineArgs(accelerator, boot.kernel, 'quiet loglevel=2'),
    ...['-initrd', boot.initrd],
    ...['-smp', String(launch.vcpu), '-m', `${Math.ceil(launch.ramBytes / MiB)}M`],
    ...['-chardev', `file,id=console,path=${guestFiles.console},append=on`, '-serial', 'chardev:console'],
    ...['-qmp', `unix:${guestFiles.monitor},server=on,wait=off`],
    ...['-drive', `id=root,if=none,format=raw,readonly=on,file=${optionValue(rootDisk)}`],
    ...['-device', 'virtio-blk-device,drive=root'],
    ...['-drive', `id=scratch,if=none,format=raw,cache=writeback,werror=report,file=${guestFiles.scratch}`],
    ...['-device', 'virtio-blk-device,drive=scratch'],
    // restrict=on keeps the guest off the host's loopback and every other address. Forwarded ports still work.
    ...['-netdev', `user,id=net,restrict=on,ipv6=off${forwards}`, '-device', 'virtio-net-device,netdev=net'],
    ...['-device', 'virtio-rng-device'],
    ...['-chardev', `socket,id=channel,path=${guestFiles.channel},server=on,wait=off`],
    ...['-device', 'virtio-serial-device,max_ports=2', '-device', 'virtserialport,chardev=channel,name=weft'],
  ];
}
