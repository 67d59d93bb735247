import { stat, statfs } from 'node:fs/promises';
import { availableParallelism, totalmem } from 'node:os';
import { join } from 'node:path';
import type { NodeConfig } from '../resources/config.js';
import { WeftError } from '../resources/errors.js';
import type { Inventory } from '../resources/host.js';
import { formatSize, GiB, MiB, parseSize } from '../resources/quantity.js';
import type { Log } from '../runtime/log.js';
import { version } from '../runtime/version.js';
import type { Accelerator } from '../vmm/accelerator.js';
import type { Passthrough } from '../vmm/passthrough.js';

function wholeMebibytes(bytes: number): string {
  return formatSize(Math.max(0, Math.floor(bytes / MiB)) * MiB);
}

/** The size of the file system at the weights' folder, if that has one of its own. */
async function ownDiskOfWeights(dir: string): Promise<number | undefined> {
  const folder = join(dir, 'weights');
  const found = await stat(folder).catch(() => undefined);
  if (!found || found.dev === (await stat(dir)).dev) return undefined;
  const { blocks, bsize } = await statfs(folder);
  return blocks * bsize;
}

/** How the node's file system is shared out. Guests' disks are sparse, so images and weights must keep out of
 * what looks free. What weights do not use is lent to images.
 */
export async function shareDisk(
  { capacity, images, weights }: NodeConfig,
  dir: string,
): Promise<{ scratchBytes: number; imageBytes: number; leastImageBytes: number; weightBytes: number }> {
  const { blocks, bsize } = await statfs(dir);
  const total = blocks * bsize;
  const least = Math.min(parseSize(images.cache), total * 0.2);
  const asked = weights && parseSize(weights.cache);
  const own = await ownDiskOfWeights(dir);
  const most = own ?? total * 0.9 - least;
  if (weights && parseSize(weights.cache) > most)
    throw new WeftError(
      'invalid',
      `weights.cache: ${weights.cache} is more than the ${wholeMebibytes(most)} that fit in ${join(dir, 'weights')}`,
    );
  const usual = Math.max(0, total * 0.9 - least - Math.max(own ? 0 : (asked ?? 0), total * 0.1));
  const scratchBytes = capacity.scratch === undefined ? usual : parseSize(capacity.scratch);
  const imageBytes = Math.max(least, total * 0.9 - scratchBytes);
  const weightBytes = asked ?? Math.floor(Math.max(total * 0.1, imageBytes - least) / MiB) * MiB;
  return { scratchBytes, imageBytes, leastImageBytes: least, weightBytes };
}

/** What this host offers. Unless the config says otherwise, it keeps back RAM and disk for itself. */
export async function takeInventory(
  config: NodeConfig,
  dir: string,
  accelerator: Accelerator,
): Promise<Omit<Inventory, 'gpus'>> {
  const { vcpu = availableParallelism(), ram, scratch } = config.capacity;
  const { scratchBytes, weightBytes } = await shareDisk(config, dir);
  return {
    address: config.address,
    servicePort: config.ports.service,
    hypervisor: `qemu-${accelerator.kind}`,
    hypervisorNote: accelerator.note,
    vcpu,
    ram: ram ?? wholeMebibytes(totalmem() - Math.max(GiB, totalmem() * 0.05)),
    scratch: scratch ?? wholeMebibytes(scratchBytes),
    weightCache: formatSize(weightBytes),
    publishedPorts: config.publishedPorts,
    version,
    startedAt: new Date().toISOString(),
  };
}

/** What is left to allocate beside the appliance, if this host runs one. */
function lessAppliance(whole: Omit<Inventory, 'gpus'>, appliance: Inventory['appliance']): Omit<Inventory, 'gpus'> {
  if (!appliance) return whole;
  return {
    ...whole,
    appliance,
    vcpu: Math.max(0, whole.vcpu - appliance.vcpu),
    ram: wholeMebibytes(parseSize(whole.ram) - parseSize(appliance.ram)),
    scratch: wholeMebibytes(parseSize(whole.scratch) - parseSize(appliance.disk)),
  };
}

/** Adds what may change to `fixed`, anew with each call. What an admin should mend is logged once. */
export function inventoryReader(
  fixed: Omit<Inventory, 'gpus'>,
  passthrough: Passthrough,
  appliance: () => Inventory['appliance'],
  log: Log,
): () => Inventory {
  const { vcpu, ram, scratch } = lessAppliance(fixed, appliance());
  if (appliance() && [vcpu, parseSize(ram), parseSize(scratch)].includes(0))
    log.warn({ vcpu, ram, scratch }, 'the appliance leaves no room for tenants on this host');
  const logged = new Set<string>();
  return () => {
    const devices = passthrough.inventory();
    for (const { address: gpu, problem } of devices.gpus) {
      if (problem && !logged.has(gpu + problem)) log.warn({ gpu, problem }, 'a GPU cannot be used');
      logged.add(gpu + problem);
    }
    return { ...lessAppliance(fixed, appliance()), ...devices };
  };
}
