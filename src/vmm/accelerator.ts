import { access, constants, readFile } from 'node:fs/promises';
import { messageOf, WeftError } from '../resources/errors.js';
import { runProgram } from '../runtime/processes.js';
import { machineArgs } from './qemu-args.js';
import type { VmmTools } from './tools.js';

export interface Accelerator {
  kind: 'kvm' | 'tcg';
  /** Why KVM is not used, and how to mend that. */
  note?: string;
  tscKhz: number;
}

const PROBE_TIMEOUT_MS = 10_000;

interface KvmHost {
  cpuinfo: string;
  device: string;
}

/** KVM where a kernel really boots under it: /dev/kvm can open on a machine where no guest makes progress. */
export async function chooseAccelerator(
  wanted: 'auto' | 'kvm' | 'tcg',
  tools: Partial<Pick<VmmTools, 'qemu' | 'kernel'>>,
  host?: KvmHost,
): Promise<Accelerator> {
  const { cpuinfo, device } = host ?? { cpuinfo: await readFile('/proc/cpuinfo', 'utf8'), device: '/dev/kvm' };
  // "cpu MHz" follows frequency scaling. BogoMIPS is twice the TSC's rate, which does not.
  const tscKhz = Math.round(Number(/^bogomips\s*:\s*([\d.]+)/im.exec(cpuinfo)?.[1] ?? 4000) * 500);
  const note = wanted === 'tcg' ? 'the config asks for TCG' : await kvmObstacle({ cpuinfo, device }, tools);
  if (note === undefined) return { kind: 'kvm', tscKhz };
  if (wanted === 'kvm') throw new WeftError('environment', `the config asks for KVM, but ${note}`);
  return { kind: 'tcg', note, tscKhz };
}

async function kvmObstacle(
  { cpuinfo, device }: KvmHost,
  { qemu, kernel }: Partial<VmmTools>,
): Promise<string | undefined> {
  if (!/^flags\s*:.*\b(vmx|svm)\b/m.test(cpuinfo)) {
    return 'the CPU shows no vmx or svm flag: turn on virtualization in the firmware, or nested virtualization for this VM';
  }
  try {
    await access(device, constants.R_OK | constants.W_OK);
  } catch {
    return `${device} cannot be opened: load kvm_intel or kvm_amd, and add this user to the group "kvm"`;
  }
  if (!qemu || !kernel) return 'it cannot be tried until QEMU and the guest kernel are fetched';
  try {
    // With no root disk the kernel boots to its very end, panics, and QEMU exits.
    const args = [...machineArgs({ kind: 'kvm', tscKhz: 0 }, kernel, 'quiet'), '-m', '128M', '-serial', 'stdio'];
    const output = await runProgram([qemu, ...args], { timeoutMs: PROBE_TIMEOUT_MS });
    if (!output.includes('Unable to mount root fs')) throw new Error('the kernel stopped early');
    return undefined;
  } catch (error) {
    return `a trial guest did not boot under KVM (${messageOf(error)
      .replace(/\p{Cc}+/gu, ' ')
      .slice(0, 300)})`;
  }
}
