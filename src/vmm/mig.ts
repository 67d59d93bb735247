// MIG slices reach a guest through NVIDIA's vGPU manager, each on one SR-IOV function of its card.
import type { Pci } from './pci.js';

/** The most of each profile that an H200 holds, and how many of its eight memory slices each takes. */
const H200_PROFILES: Record<string, { most: number; memory: number }> = {
  '1g.18gb': { most: 7, memory: 1 },
  '1g.35gb': { most: 4, memory: 2 },
  '2g.35gb': { most: 3, memory: 2 },
  '3g.71gb': { most: 2, memory: 4 },
  '4g.71gb': { most: 1, memory: 4 },
  '7g.141gb': { most: 1, memory: 8 },
};

/** Why one card cannot be cut into `profiles`. For other models than the H200, the vGPU manager is the judge. */
export function whyNotSliceable(type: string, profiles: readonly string[]): string | undefined {
  if (type === 'nvidia-rtx-6000-ada') return 'the RTX 6000 Ada has no MIG';
  if (profiles.reduce((sum, profile) => sum + Number.parseInt(profile, 10), 0) > 7)
    return 'its MIG profiles need more than seven compute slices';
  if (type !== 'nvidia-h200') return undefined;
  const unknown = profiles.find((profile) => !H200_PROFILES[profile]);
  if (unknown) return `an H200 has no MIG profile ${unknown}; it has ${Object.keys(H200_PROFILES).join(', ')}`;
  const memory = profiles.reduce((sum, profile) => sum + (H200_PROFILES[profile]?.memory ?? 0), 0);
  const tooMany = profiles.some(
    (profile) => profiles.filter((each) => each === profile).length > (H200_PROFILES[profile]?.most ?? 0),
  );
  return memory > 8 || tooMany ? 'its MIG profiles do not fit on one H200' : undefined;
}

/** `vendor` is the route of kernel 6.8 and later, and `mdev` the one before. */
interface VgpuType {
  route: 'vendor' | 'mdev';
  id: string;
}

/** The vGPU type of a profile on one function. NVIDIA names the type of 1g.18gb like "NVIDIA H200X-1-18C". */
export function findVgpuType(pci: Pci, address: string, profile: string): VgpuType | undefined {
  const suffix = profile.replace(/^(\d)g\.(\d+)gb$/, '-$1-$2C');
  const device = `devices/${address}`;
  const line = pci
    .read(`${device}/nvidia/creatable_vgpu_types`)
    ?.split('\n')
    .find((each) => each.trim().endsWith(suffix));
  if (line) return { route: 'vendor', id: String(Number.parseInt(line, 10)) };
  const id = pci
    .list(`${device}/mdev_supported_types`)
    .find((type) => pci.read(`${device}/mdev_supported_types/${type}/name`)?.endsWith(suffix));
  return id === undefined ? undefined : { route: 'mdev', id };
}

/** A function that carries a vGPU lists no type as creatable. */
export function carriesVgpu(pci: Pci, address: string): boolean {
  return Number(pci.read(`devices/${address}/nvidia/current_vgpu_type`) ?? 0) !== 0;
}
