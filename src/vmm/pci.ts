import { existsSync, readdirSync, readFileSync, readlinkSync } from 'node:fs';
import { basename, join } from 'node:path';
import { messageOf, WeftError } from '../resources/errors.js';
import { runProgram } from '../runtime/processes.js';
import { pause } from '../runtime/waiting.js';

const MEMORY_RESOURCE = 0x200n;

/** The kernel still holds the device's lock, so any other write to it would hang too. */
export class StuckDevice extends WeftError {}

/** The PCI bus, as sysfs shows it. Paths are under `bus/pci`. */
export class Pci {
  constructor(
    readonly sysfs = '/sys',
    private readonly patienceMs = 120_000,
  ) {}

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

  /**
   * The only way that anything is changed. It can take seconds, or never end: a driver does not let go of a card that
   * a program has open. Such a write cannot be called off, so a child makes it, and takes no thread of the daemon's.
   */
  async write(path: string, text: string): Promise<void> {
    const file = this.pathOf(path);
    const written = runProgram(['dd', `of=${file}`, 'status=none'], {
      input: text,
      env: { PATH: process.env.PATH, LC_ALL: 'C' },
      timeoutMs: 2 * this.patienceMs,
    }).catch((error) => {
      throw new WeftError('environment', `cannot write ${file}: ${messageOf(error)}`);
    });
    const over = new AbortController();
    const late = pause(this.patienceMs, over.signal).then(() => {
      throw new StuckDevice(
        'environment',
        `a write to ${file} does not end; a program on the host may have the card open`,
      );
    });
    await Promise.race([written, late]).finally(() => over.abort());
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
