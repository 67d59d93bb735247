import { statfs } from 'node:fs/promises';
import { availableParallelism, totalmem } from 'node:os';
import type { NodeConfig } from '../resources/config.js';
import type { Inventory } from '../resources/host.js';
import { formatSize, GiB, MiB, parseSize } from '../resources/quantity.js';
import { version } from '../runtime/version.js';
import type { Accelerator } from '../vmm/accelerator.js';

function wholeMebibytes(bytes: number): string {
  return formatSize(Math.max(0, Math.floor(bytes / MiB)) * MiB);
}

/** What this host offers. Unless the config says otherwise, it keeps back RAM and disk for itself. */
export async function takeInventory(
  config: NodeConfig,
  dir: string,
  accelerator: Accelerator,
): Promise<Omit<Inventory, 'gpus'>> {
  const { blocks, bsize } = await statfs(dir);
  const { vcpu = availableParallelism(), ram, scratch } = config.capacity;
  return {
    address: config.address,
    servicePort: config.ports.service,
    hypervisor: `qemu-${accelerator.kind}`,
    hypervisorNote: accelerator.note,
    vcpu,
    ram: ram ?? wholeMebibytes(totalmem() - Math.max(GiB, totalmem() * 0.05)),
    scratch:
      scratch ?? wholeMebibytes(blocks * bsize * 0.8 - Math.min(parseSize(config.images.cache), blocks * bsize * 0.2)),
    publishedPorts: config.publishedPorts,
    version,
    startedAt: new Date().toISOString(),
  };
}
