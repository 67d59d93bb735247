import { readdir } from 'node:fs/promises';
import { join } from 'node:path';
import { messageOf } from '../resources/errors.js';
import { type GpuConfig, gpuConfigSchema } from '../resources/gpu.js';
import { checkPort } from '../runtime/port-check.js';
import { isAlive, runProgram } from '../runtime/processes.js';
import { supervisedProcess } from '../runtime/supervisor.js';
import { canFetch, findOnPath } from '../toolchain/cache.js';
import { agentTools, hostTools, type Tool } from '../toolchain/tools.js';
import { chooseAccelerator } from '../vmm/accelerator.js';
import { listGpus, NO_IOMMU, nvidiaCards, whyNotWholeBoard } from '../vmm/gpu-inventory.js';
import { Pci } from '../vmm/pci.js';
import { type DevSettings, dcsOf, readSettings } from './layout.js';
import { devPorts } from './ports.js';

export interface Finding {
  check: string;
  /** "fail" stops something from working. "warn" does not. */
  state: 'ok' | 'warn' | 'fail';
  detail: string;
  fix?: string;
}

const LEAST_VERSIONS: Record<string, string> = { etcd: '3.4', nats: '2.9', qemu: '7.2' };

async function checkTool(check: string, { bundle, find }: Tool): Promise<Finding> {
  try {
    const path = find();
    if (!path && canFetch())
      return {
        check,
        state: 'warn',
        detail: 'not here yet',
        fix: 'run "weft dev" once with a network, and it is fetched',
      };
    if (!path) return { check, state: 'fail', detail: 'not found', fix: bundle.elsewhere };
    const least = LEAST_VERSIONS[check];
    if (!least) return { check, state: 'ok', detail: path };
    const version = /\d+\.\d+\.\d+/.exec(await runProgram([path, '--version']))?.[0] ?? '0';
    if (version.localeCompare(least, 'en', { numeric: true }) < 0) throw new Error(`${path} is version ${version}`);
    return { check, state: 'ok', detail: `${version}, ${path}` };
  } catch (error) {
    return { check, state: 'fail', detail: messageOf(error), fix: bundle.elsewhere };
  }
}

function checkUtilLinux(): Finding {
  const missing = ['flock', 'setpriv', 'fallocate', 'bash'].filter((program) => !findOnPath(program));
  if (missing.length === 0)
    return { check: 'util-linux', state: 'ok', detail: 'flock, setpriv, fallocate and bash are on PATH' };
  return {
    check: 'util-linux',
    state: 'fail',
    detail: `${missing.join(', ')} not found`,
    fix: 'install util-linux and bash',
  };
}

async function checkPorts(dir: string, address: string | undefined): Promise<Finding[]> {
  const last = await readSettings(dir);
  const settings: DevSettings = { dcs: 1, ...last, address: address ?? last?.address ?? '127.0.0.1' };
  const agents = await Promise.all(dcsOf(dir, settings).map((dc) => supervisedProcess(dc.dir, 'agent')));
  if (last?.address === settings.address && agents.some((agent) => agent && isAlive(agent))) {
    return [{ check: 'ports', state: 'ok', detail: `in use by the "weft dev" that is running on ${settings.address}` }];
  }
  const findings: Finding[] = [];
  for (const { what, protocol, ...endpoint } of devPorts(settings)) {
    await checkPort(what, endpoint, protocol).catch((error) => {
      findings.push({
        check: 'ports',
        state: 'fail',
        detail: messageOf(error),
        fix: 'free it, or run "weft dev --address 127.0.1.1"',
      });
    });
  }
  return findings.length > 0
    ? findings
    : [{ check: 'ports', state: 'ok', detail: `all are free on ${settings.address}` }];
}

async function checkKvm(): Promise<Finding> {
  const { note } = await chooseAccelerator('auto', { qemu: hostTools.qemu.find(), kernel: hostTools.kernel.find() });
  if (!note) return { check: 'KVM', state: 'ok', detail: 'a trial guest booted' };
  const [cause, ...fix] = note.split(': ');
  return {
    check: 'KVM',
    state: 'warn',
    detail: `guests are emulated (TCG), because ${cause}`,
    fix: fix.join(': ') || undefined,
  };
}

/** A card that the config hands to Weft must work. Without a config, every NVIDIA card is looked at. */
export async function checkGpus(pci: Pci, config: GpuConfig, handed: boolean): Promise<Finding[]> {
  const advise = (check: string, state: Finding['state'], what: string, problem: string): Finding => {
    const [cause, ...fix] = problem.split(': ');
    return { check, state, detail: `${what}: ${cause}`, fix: fix.join(': ') || undefined };
  };
  const groups = await readdir(join(pci.sysfs, 'kernel/iommu_groups')).catch(() => []);
  const iommu: Finding =
    groups.length > 0
      ? { check: 'IOMMU', state: 'ok', detail: `${groups.length} groups` }
      : advise('IOMMU', 'warn', 'GPUs cannot be passed through', NO_IOMMU);
  const gpus = listGpus(pci, handed ? config : { ...config, cards: nvidiaCards(pci) });
  const cards = gpus.map(
    ({ address, type, problem }): Finding =>
      problem
        ? advise('GPU', handed ? 'fail' : 'warn', `${address} (${type})`, problem)
        : { check: 'GPU', state: 'ok', detail: `${address} (${type})` },
  );
  const board = gpus.length > 0 && whyNotWholeBoard(pci, gpus);
  return [iommu, ...cards, ...(board ? [advise('GPU', 'warn', 'the HGX board cannot be given whole', board)] : [])];
}

async function checkClock(): Promise<Finding> {
  const byKernel = async (): Promise<boolean> => {
    // With no options this only reads. 5 is the kernel's TIME_ERROR.
    const state = /return value:\s+(\d+)/.exec(
      await runProgram([hostTools.busybox.find() ?? 'busybox', 'adjtimex']),
    )?.[1];
    return state !== undefined && state !== '5';
  };
  const bySystemd = async (): Promise<boolean> =>
    (await runProgram(['timedatectl', 'show', '--value', '-p', 'NTPSynchronized'])).trim() === 'yes';
  const synced = await byKernel()
    .catch(bySystemd)
    .catch(() => undefined);
  const now = new Date().toISOString();
  if (synced) return { check: 'clock', state: 'ok', detail: `synchronized; it says ${now}` };
  const detail = `${synced === false ? 'not synchronized' : 'not known to be synchronized'}; it says ${now}, and tokens are checked against it`;
  return { check: 'clock', state: 'warn', detail, fix: 'run an NTP client, such as chrony or systemd-timesyncd' };
}

/** Looks at this machine, and changes nothing. With `gpus` it is looked at as a host, and otherwise for dev mode. */
export async function examine(
  dir: string,
  address: string | undefined,
  gpus: GpuConfig | undefined,
): Promise<Finding[]> {
  const tools = await Promise.all(
    Object.entries<Tool>({ ...agentTools, ...hostTools }).map(([name, tool]) => checkTool(name, tool)),
  );
  const kvm = await checkKvm().catch(
    (error): Finding => ({ check: 'KVM', state: 'warn', detail: `not checked: ${messageOf(error)}` }),
  );
  return [
    ...tools,
    checkUtilLinux(),
    ...(gpus ? [] : await checkPorts(dir, address)),
    kvm,
    ...(await checkGpus(new Pci(), gpus ?? gpuConfigSchema.parse({}), gpus !== undefined)),
    await checkClock(),
  ];
}
