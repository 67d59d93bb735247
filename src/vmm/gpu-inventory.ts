import { existsSync } from 'node:fs';
import type { Gpu, GpuConfig } from '../resources/gpu.js';
import { formatSize, GiB } from '../resources/quantity.js';
import { carriesVgpu, findVgpuType, whyNotSliceable } from './mig.js';
import { type Pci, slotOf } from './pci.js';

const KNOWN_TYPES: Record<string, string> = {
  '10de:2335': 'nvidia-h200',
  '10de:233b': 'nvidia-h200',
  '10de:2330': 'nvidia-h100',
  '10de:2331': 'nvidia-h100',
  '10de:2321': 'nvidia-h100',
  '10de:26b1': 'nvidia-rtx-6000-ada',
};

export const NO_IOMMU =
  'the host has no IOMMU: turn on VT-d or AMD-Vi in the firmware, and boot with "intel_iommu=on iommu=pt"';

/** SeaBIOS is quick, and cannot be told to make room for BARs of this size. */
export function needsOvmf(barBytes: readonly number[]): boolean {
  return barBytes.some((bytes) => bytes >= GiB);
}

function isNvidia(pci: Pci, address: string, classes: readonly string[]): boolean {
  return (
    pci.idOf(address).startsWith('10de:') &&
    classes.includes(pci.classOf(address)) &&
    !pci.has(`devices/${address}/physfn`)
  );
}

/** From the PCI bus, because a card that is bound to vfio-pci is not in nvidia-smi. */
export function nvidiaCards(pci: Pci): string[] {
  return pci.list('devices').filter((address) => isNvidia(pci, address, ['0300', '0302']));
}

export function nvSwitches(pci: Pci): string[] {
  return pci.list('devices').filter((address) => isNvidia(pci, address, ['0680']));
}

/** Why the device cannot go to a guest without taking something of the host's, or another guest's, with it. */
export function whyNotIsolated(pci: Pci, address: string): string | undefined {
  const group = pci.groupOf(address);
  if (group === undefined) return NO_IOMMU;
  const stranger = pci.endpointsWith(address).find((other) => slotOf(other) !== slotOf(address));
  if (!stranger) return undefined;
  const driver = pci.driverOf(stranger) ?? 'no driver';
  return `its IOMMU group ${group} also holds ${stranger} (${driver}): move the card to another slot, or turn on ACS in the firmware`;
}

function locate(pci: Pci, address: string): Pick<Gpu, 'address' | 'numaNode' | 'iommuGroup' | 'bars'> {
  const [numaNode = -1, iommuGroup = -1] = [pci.read(`devices/${address}/numa_node`), pci.groupOf(address)].map(
    (text) => Number(text ?? -1),
  );
  return {
    address,
    numaNode: numaNode < 0 ? undefined : numaNode,
    iommuGroup: iommuGroup < 0 ? undefined : iommuGroup,
    bars: pci.barBytesOf(address).map(formatSize),
  };
}

function whyNoFirmware(pci: Pci, address: string, { firmware }: GpuConfig): string | undefined {
  return needsOvmf(pci.barBytesOf(address)) && !existsSync(firmware)
    ? `its BARs need OVMF, and ${firmware} does not exist: install ovmf, or set gpus.firmware`
    : undefined;
}

function describeCard(pci: Pci, card: string, config: GpuConfig): Gpu[] {
  const id = pci.idOf(card);
  const type = config.types[id] ?? KNOWN_TYPES[id];
  const whole = (problem: string | undefined): Gpu[] => [{ type: type ?? 'unknown', ...locate(pci, card), problem }];
  if (!pci.has(`devices/${card}`)) return whole('there is no such PCI device: check gpus.cards');
  if (!type) return whole(`Weft does not know the PCI id ${id}: name it in gpus.types`);
  const profiles = config.mig[card];
  if (!profiles) {
    const sliced = Number(pci.read(`devices/${card}/sriov_numvfs`) ?? 0) > 0;
    if (sliced) return whole('it is set up for vGPUs, so it cannot be given whole: list its slices in gpus.mig');
    return whole(whyNotIsolated(pci, card) ?? whyNoFirmware(pci, card, config));
  }
  const functions = profiles.flatMap((_, index) => pci.follow(`devices/${card}/virtfn${index}`) ?? []);
  const problem =
    whyNotSliceable(type, profiles) ??
    (functions.length < profiles.length
      ? "it has too few virtual functions for its slices: run NVIDIA's sriov-manage -e"
      : undefined);
  if (problem) return whole(problem);
  return functions.map((address, index) => {
    const profile = profiles[index] ?? '';
    const offered = carriesVgpu(pci, address) || findVgpuType(pci, address, profile);
    const missing = offered
      ? undefined
      : `the vGPU manager offers no type for ${profile}: create that GPU instance with nvidia-smi mig`;
    const unusable = pci.groupOf(address) === undefined ? NO_IOMMU : (missing ?? whyNoFirmware(pci, address, config));
    return { type: `${type}-mig-${profile}`, ...locate(pci, address), card, problem: unusable };
  });
}

/** The cards that the config hands to Weft. A sliced one appears only as its slices. This only reads. */
export function listGpus(pci: Pci, config: GpuConfig): Gpu[] {
  const handed = [...new Set([...config.cards, ...Object.keys(config.mig)])].sort();
  // A card's other functions go with its first.
  const cards = handed.filter(
    (address, index) => !handed.slice(0, index).some((earlier) => slotOf(earlier) === slotOf(address)),
  );
  return cards.flatMap((card) => describeCard(pci, card, config));
}

/** The cards of an HGX board are 3D controllers. A display card beside them is not one of them. */
export function boardCards(pci: Pci): string[] {
  return nvSwitches(pci).length > 0 ? nvidiaCards(pci).filter((card) => pci.classOf(card) === '0302') : [];
}

/** Why one guest cannot have all the cards of this host's HGX board, and its NVSwitches. */
export function whyNotWholeBoard(pci: Pci, gpus: readonly Gpu[]): string | undefined {
  const missing = boardCards(pci).find((card) => !gpus.some(({ address }) => address === card));
  if (missing) return `card ${missing} is sliced, or is not in gpus.cards`;
  const shared = nvSwitches(pci).find((address) => whyNotIsolated(pci, address));
  return shared && `for NVSwitch ${shared}, ${whyNotIsolated(pci, shared)}`;
}
