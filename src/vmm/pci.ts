import { constants, existsSync, readdirSync, readFileSync, readlinkSync } from 'node:fs';
import { open } from 'node:fs/promises';
import { basename, join } from 'node:path';
import { messageOf, WeftError } from '../resources/errors.js';

const MEMORY_RESOURCE = 0x200n;

/** The PCI bus, as sysfs shows it. Paths are under `bus/pci`. */
export class Pci {
  constructor(readonly sysfs = '/sys') {}

  pathOf(path: string): string {
    return join(this.sysfs, 'bus/pci', path);
  }

  has(path: string): boolean {
    return existsSync(this.pathOf(path));
  }

  read(path: string): string | undefined {
    try {
      return readFileSync(this.pathOf(path), 'latin1').trim();
    } catch {
      return undefined;
    }
  }

  list(path: string): string[] {
    return this.has(path) ? readdirSync(this.pathOf(path)).sort() : [];
  }

  /** The name that a symbolic link points at. */
  follow(path: string): string | undefined {
    return this.has(path) ? basename(readlinkSync(this.pathOf(path))) : undefined;
  }

  /** The only way that anything is changed. It can take seconds: a driver may be letting go of a card. */
  async write(path: string, text: string): Promise<void> {
    try {
      const file = await open(this.pathOf(path), constants.O_WRONLY);
      await file.write(text).finally(() => file.close());
    } catch (error) {
      throw new WeftError('environment', `cannot write ${this.pathOf(path)}: ${messageOf(error)}`);
    }
  }

  /** VENDOR:DEVICE, such as 10de:2335. */
  idOf(address: string): string {
    return ['vendor', 'device'].map((file) => this.read(`devices/${address}/${file}`)?.slice(2)).join(':');
  }

  /** Class and subclass, such as 0302. */
  classOf(address: string): string {
    return this.read(`devices/${address}/class`)?.slice(2, 6) ?? '';
  }

  driverOf(address: string): string | undefined {
    return this.follow(`devices/${address}/driver`);
  }

  groupOf(address: string): string | undefined {
    return this.follow(`devices/${address}/iommu_group`);
  }

  /** Everything that must go to a guest with this device. Bridges stay with the host. */
  endpointsWith(address: string): string[] {
    return this.list(`devices/${address}/iommu_group/devices`).filter((each) => this.classOf(each) !== '0604');
  }

  barBytesOf(address: string): number[] {
    const bars = (this.read(`devices/${address}/resource`) ?? '').split('\n').slice(0, 6);
    return bars.flatMap((line) => {
      const [start = 0n, end = 0n, flags = 0n] = line.split(/\s+/).map(BigInt);
      return flags & MEMORY_RESOURCE ? [Number(end - start + 1n)] : [];
    });
  }
}

/** The functions of one card differ only in their last digit. */
export function slotOf(address: string): string {
  return address.slice(0, -2);
}
