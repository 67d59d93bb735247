import { randomUUID } from 'node:crypto';
import { rm } from 'node:fs/promises';
import { join } from 'node:path';
import { z } from 'zod';
import { messageOf, WeftError } from '../resources/errors.js';
import type { GpuConfig } from '../resources/gpu.js';
import type { Inventory } from '../resources/host.js';
import { readState, writeState } from '../runtime/files.js';
import { bootId, runProgram } from '../runtime/processes.js';
import { Turns } from '../runtime/turns.js';
import { boardCards, listGpus, needsOvmf, nvSwitches, whyNotIsolated, whyNotWholeBoard } from './gpu-inventory.js';
import { guestsFolder, listGuestUids } from './guest-record.js';
import { findVgpuType } from './mig.js';
import { type Pci, StuckDevice } from './pci.js';
import { type Devices, guestFiles } from './qemu-args.js';

const VFIO = 'vfio-pci';

const holdSchema = z.object({
  /** The inventory's address, or an NVSwitch's. */
  address: z.string(),
  /** For a whole device: its IOMMU group, and the driver that each function is to get back. */
  functions: z.array(z.object({ address: z.string(), driver: z.string().optional(), override: z.string().optional() })),
  /** For a MIG slice. */
  vgpu: z.object({ route: z.enum(['vendor', 'mdev']), id: z.string(), uuid: z.string() }).optional(),
});
type Hold = z.output<typeof holdSchema>;

// A reboot undoes every binding and resets every card, so both files count only for the boot that wrote them.
const journalSchema = z.object({ bootId: z.string(), holds: z.array(holdSchema) });
const faultsSchema = z.object({ bootId: z.string(), faults: z.record(z.string(), z.string()) });

/**
 * Gives devices to guests and takes them back. What it is about to do is on disk, in the guest's folder, before it does
 * it, and undoing is safe to repeat. So a failure or a crash at any point is mended by `release`.
 */
export class Passthrough {
  readonly #turns = new Turns();

  private constructor(
    private readonly nodeDir: string,
    private readonly pci: Pci,
    private readonly config: GpuConfig,
    private readonly faults: Record<string, string>,
  ) {}

  static async open(nodeDir: string, pci: Pci, config: GpuConfig): Promise<Passthrough> {
    const saved = await readState(join(nodeDir, 'gpu-faults.json'), faultsSchema);
    return new Passthrough(nodeDir, pci, config, saved?.bootId === bootId() ? saved.faults : {});
  }

  inventory(): Pick<Inventory, 'gpus' | 'nvSwitches' | 'boardProblem'> {
    const gpus = listGpus(this.pci, this.config).map((gpu) => ({
      ...gpu,
      problem: this.faults[gpu.address] ?? gpu.problem,
    }));
    const switches = gpus.length > 0 ? nvSwitches(this.pci) : [];
    if (switches.length === 0) return { gpus };
    const broken = switches.find((address) => this.faults[address]);
    return {
      gpus,
      nvSwitches: switches.length,
      boardProblem: broken ? `NVSwitch ${broken} is ${this.faults[broken]}` : whyNotWholeBoard(this.pci, gpus),
    };
  }

  /** All of `addresses`, or none. */
  attach(dir: string, addresses: readonly string[]): Promise<Devices> {
    return this.#turns.take(async () => {
      await this.#undo(dir);
      const holds = this.#plan(addresses);
      await this.#refuseIfHeld(holds);
      await writeState(join(dir, guestFiles.devices), { bootId: bootId(), holds });
      for (const hold of holds) {
        await this.#take(hold).catch(async (error) => {
          if (error instanceof StuckDevice) await this.#retire(hold, error.message);
          await this.#undo(dir);
          throw error;
        });
      }
      return this.#describe(holds);
    });
  }

  /** Call once the guest's process is gone. A device that does not come back clean is taken out of service. */
  async release(dir: string): Promise<void> {
    if (await this.#journalOf(dir)) await this.#turns.take(() => this.#undo(dir));
  }

  async #journalOf(dir: string): Promise<Hold[] | undefined> {
    const journal = await readState(join(dir, guestFiles.devices), journalSchema);
    return journal?.bootId === bootId() ? journal.holds : undefined;
  }

  #plan(addresses: readonly string[]): Hold[] {
    const { pci } = this;
    const { gpus, boardProblem } = this.inventory();
    const refuse = (address: string, why: string): WeftError =>
      new WeftError('environment', `${address} cannot be passed through: ${why}`);
    const whole = (address: string): Hold => {
      const problem = whyNotIsolated(pci, address);
      if (problem) throw refuse(address, problem);
      const functions = pci.endpointsWith(address).map((each) => {
        const override = pci.read(`devices/${each}/driver_override`);
        return { address: each, driver: pci.driverOf(each), override: override === '(null)' ? undefined : override };
      });
      return { address, functions };
    };
    const holds = addresses.map((address): Hold => {
      const gpu = gpus.find((each) => each.address === address);
      if (!gpu || gpu.problem) throw refuse(address, gpu?.problem ?? "this host's config does not hand it to Weft");
      if (!gpu.card) return whole(address);
      const type = findVgpuType(pci, address, gpu.type.replace(/.*-mig-/, ''));
      if (!type) throw refuse(address, 'it already carries a vGPU');
      return { address, functions: [], vgpu: { ...type, uuid: randomUUID() } };
    });
    const board = boardCards(pci);
    const fromBoard = board.filter((card) => addresses.includes(card));
    if (fromBoard.length < 2) return holds;
    if (boardProblem || fromBoard.length < board.length)
      throw refuse('the HGX board', boardProblem ?? 'it goes to a guest whole, or one card does');
    return [...holds, ...nvSwitches(pci).map(whole)];
  }

  async #refuseIfHeld(holds: readonly Hold[]): Promise<void> {
    for (const uid of await listGuestUids(this.nodeDir)) {
      const theirs = (await this.#journalOf(join(guestsFolder(this.nodeDir), uid))) ?? [];
      const clash = theirs.find(({ address }) => holds.some((hold) => hold.address === address));
      if (clash) throw new WeftError('conflict', `${clash.address} is still held by another guest`);
    }
  }

  async #take({ address, functions, vgpu }: Hold): Promise<void> {
    const { pci } = this;
    if (vgpu?.route === 'vendor') return pci.write(`devices/${address}/nvidia/current_vgpu_type`, vgpu.id);
    if (vgpu) return pci.write(`devices/${address}/mdev_supported_types/${vgpu.id}/create`, vgpu.uuid);
    if (!pci.has(`drivers/${VFIO}`)) await runProgram(['modprobe', VFIO]);
    for (const each of functions.filter((one) => pci.driverOf(one.address) !== VFIO)) {
      await pci.write(`devices/${each.address}/driver_override`, VFIO);
      if (pci.driverOf(each.address)) await pci.write(`devices/${each.address}/driver/unbind`, each.address);
      await pci.write(`drivers/${VFIO}/bind`, each.address);
    }
  }

  async #undo(dir: string): Promise<void> {
    const holds = (await this.#journalOf(dir)) ?? [];
    for (const hold of holds.filter(({ address }) => !this.faults[address]).reverse()) {
      const [failure] = await this.#giveBack(hold).catch((error) => [messageOf(error)]);
      if (failure) await this.#retire(hold, failure);
    }
    await rm(join(dir, guestFiles.devices), { force: true });
  }

  async #retire({ address }: Hold, why: string): Promise<void> {
    this.faults[address] = `out of service until the host reboots: ${why}`.replace(/\p{Cc}/gu, ' ').slice(0, 500);
    await writeState(join(this.nodeDir, 'gpu-faults.json'), { bootId: bootId(), faults: this.faults });
  }

  /** Does as much as can be done, and lists what could not. It gives up on a stuck device. */
  async #giveBack({ address, functions, vgpu }: Hold): Promise<string[]> {
    const { pci } = this;
    const failures: string[] = [];
    const attempt = (what: string, path: string, text: string, harmless?: RegExp): Promise<void> =>
      pci.write(path, text).catch((error) => {
        if (error instanceof StuckDevice) throw error;
        if (!harmless?.test(messageOf(error))) failures.push(`${what} (${messageOf(error)})`);
      });
    const device = `devices/${address}`;
    if (vgpu?.route === 'vendor')
      await attempt('its vGPU could not be removed', `${device}/nvidia/current_vgpu_type`, '0');
    if (vgpu && pci.has(`${device}/${vgpu.uuid}`))
      await attempt('its vGPU could not be removed', `${device}/${vgpu.uuid}/remove`, '1');
    if (!vgpu && pci.driverOf(address) === VFIO && pci.has(`${device}/reset`)) {
      // ENOTTY: it can only be reset with its whole bus, which VFIO did when QEMU closed it.
      await attempt('its reset failed', `${device}/reset`, '1', /Inappropriate ioctl|Not a tty/);
    }
    const broken = failures.length > 0;
    for (const { address: each, driver, override } of functions.filter((one) => one.driver !== VFIO)) {
      if (pci.driverOf(each) === VFIO) await attempt('it could not be unbound', `devices/${each}/driver/unbind`, each);
      await attempt('it could not be unbound', `devices/${each}/driver_override`, override ?? '\n');
      // A card in an unknown state is kept away from the host's driver.
      if (driver && !broken && !pci.driverOf(each))
        await attempt(`${driver} did not take it back`, `drivers/${driver}/bind`, each);
    }
    return failures;
  }

  #describe(holds: readonly Hold[]): Devices {
    const { pci } = this;
    const cards = holds.map(({ address, functions, vgpu }) => {
      if (vgpu?.route === 'mdev') return [{ sysfsdev: join(pci.sysfs, 'bus/mdev/devices', vgpu.uuid) }];
      return vgpu ? [{ host: address }] : functions.map((each) => ({ host: each.address }));
    });
    const bars = holds
      .flatMap(({ address, functions, vgpu }) => (vgpu ? [address] : functions.map((each) => each.address)))
      .flatMap((each) => pci.barBytesOf(each));
    return {
      cards,
      barBytes: bars.reduce((sum, bytes) => sum + bytes, 0),
      firmware: needsOvmf(bars) ? this.config.firmware : undefined,
      uuid: randomUUID(),
    };
  }
}
