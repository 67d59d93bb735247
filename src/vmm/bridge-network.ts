import { randomInt } from 'node:crypto';
import { readFile, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { isDeepStrictEqual } from 'node:util';
import { z } from 'zod';
import { WeftError } from '../resources/errors.js';
import type { Launch } from '../resources/guest.js';
import { rangeOf } from '../resources/ipv4.js';
import type { NetworkConfig } from '../resources/isolation.js';
import { portSchema } from '../resources/names.js';
import { readState, writeState } from '../runtime/files.js';
import type { Endpoint } from '../runtime/listen.js';
import { bootId, isAlive, runProgram } from '../runtime/processes.js';
import {
  freeAddress,
  gatewayOf,
  type Lease,
  macOf,
  readLease,
  removeLease,
  tapOf,
  writeLease,
} from './address-lease.js';
import { BridgeLinks } from './bridge-links.js';
import { firewallRules, tablesOf } from './firewall.js';
import type { GuestNetwork, Link } from './guest-network.js';
import { guestsFolder, listGuestUids, readGuestRecord } from './guest-record.js';

const FORWARDING = '/proc/sys/net/ipv4/ip_forward';
const MOST_APPLIANCES = 32;

const memorySchema = z.object({
  gateways: z.array(z.object({ address: z.ipv4(), port: portSchema })),
  /** SRV lists only the healthy ones, and the others' ports must stay closed too. */
  appliances: z.array(z.ipv4()),
  /** The boot in which Weft turned forwarding on. */
  forwardingBoot: z.string().optional(),
});
type Memory = z.output<typeof memorySchema>;

export interface BridgeOptions {
  nodeDir: string;
  host: string;
  /** Where ports are published. */
  address: string;
  config: NetworkConfig;
  tools: { nft: string; ip: string };
}

/** Taps on a bridge, behind nftables. All of it is in the kernel, so it holds while the daemon is away. */
export class BridgeNetwork implements GuestNetwork {
  readonly #links: BridgeLinks;
  /** By the guest's folder. */
  readonly #leases = new Map<string, Lease>();
  #memory: Memory = { gateways: [], appliances: [] };
  #queue: Promise<unknown> = Promise.resolve();

  private constructor(private readonly options: BridgeOptions) {
    this.#links = new BridgeLinks(options.tools.ip, options.config, options.host);
  }

  /** Takes over the guests that are running, without a break in their traffic. */
  static async open(options: BridgeOptions): Promise<BridgeNetwork> {
    const network = new BridgeNetwork(options);
    await network.#links.refuseClashes();
    await network.#adoptLeases();
    network.#memory = (await readState(network.#memoryFile, memorySchema)) ?? network.#memory;
    const forwards = (await readFile(FORWARDING, 'latin1')).trim() === '1';
    if (!forwards) await network.#remember({ forwardingBoot: bootId() });
    // The rules come first, so that nothing is ever connected without them.
    await network.#applyRules();
    await network.#links.restore([...network.#leases.values()].map(({ address }) => address));
    if (!forwards) await writeFile(FORWARDING, '1');
    return network;
  }

  get appliances(): readonly string[] {
    return this.#memory.gateways.map(({ address }) => address);
  }

  attach(dir: string, { project, ports }: Pick<Launch, 'project' | 'ports'>): Promise<Link> {
    return this.#inTurn(async () => {
      await this.#undo(dir);
      const { bridge, subnet } = this.options.config;
      const address = freeAddress(
        subnet,
        new Set([...this.#leases.values()].map((each) => each.address)),
        Math.random(),
      );
      if (!address)
        throw new WeftError('environment', `every address of ${subnet} is in use: an admin can widen network.subnet`);
      const lease = { bridge, subnet, address, project, ports, mark: randomInt(1, 2 ** 31) };
      this.#leases.set(dir, lease);
      // In any order: a tap that the rules do not name is closed, and one without a lease is removed at the next start.
      const steps = [writeLease(dir, lease), this.#applyRules(), this.#links.addTap(address)];
      const failure = (await Promise.allSettled(steps)).find((step) => step.status === 'rejected');
      if (failure) {
        await this.#undo(dir).catch(() => {});
        throw failure.reason;
      }
      const tap = tapOf(bridge, address);
      const gateway = gatewayOf(subnet);
      return {
        netdev: `tap,id=net,ifname=${tap},script=no,downscript=no`,
        tap,
        mac: macOf(address),
        address,
        prefixLength: rangeOf(subnet).prefixLength,
        gateway,
        nameservers: [gateway],
      };
    });
  }

  async release(dir: string): Promise<void> {
    if (this.#leases.has(dir)) await this.#inTurn(() => this.#undo(dir));
  }

  /** Opens the way to these, and closes every other port of their addresses. */
  setGateways(endpoints: readonly Endpoint[]): Promise<void> {
    return this.#inTurn(async () => {
      const byName = new Map(endpoints.map(({ address, port }) => [`${address}:${port}`, { address, port }]));
      const gateways = [...byName.keys()].sort().flatMap((name) => byName.get(name) ?? []);
      const before = this.#memory;
      if (isDeepStrictEqual(gateways, before.gateways)) return;
      const appliances = [...new Set([...gateways.map(({ address }) => address), ...before.appliances])];
      try {
        await this.#remember({ gateways, appliances: appliances.slice(0, MOST_APPLIANCES) });
        await this.#applyRules();
      } catch (error) {
        this.#memory = before;
        throw error;
      }
    });
  }

  /** Puts the rules back if another program has flushed them. True if it had. */
  mend(): Promise<boolean> {
    return this.#inTurn(async () => {
      const { tools, config } = this.options;
      const isFilled = async (table: string): Promise<boolean> =>
        (await runProgram([tools.nft, `list chain ${table} forward`]).catch(() => '')).includes('iifname');
      if ((await Promise.all(tablesOf(config.bridge).map(isFilled))).every(Boolean)) return false;
      await this.#applyRules();
      return true;
    });
  }

  get #memoryFile(): string {
    return join(this.options.nodeDir, 'bridge.json');
  }

  async #remember(change: Partial<Memory>): Promise<void> {
    this.#memory = memorySchema.parse({ ...this.#memory, ...change });
    await writeState(this.#memoryFile, this.#memory);
  }

  async #adoptLeases(): Promise<void> {
    const { nodeDir, config } = this.options;
    for (const uid of await listGuestUids(nodeDir)) {
      const dir = join(guestsFolder(nodeDir), uid);
      const [lease, record] = await Promise.all([readLease(dir), readGuestRecord(dir)]);
      if (!lease) continue;
      if (!record?.process || !isAlive(record.process)) await removeLease(dir);
      else if (lease.bridge === config.bridge && lease.subnet === config.subnet) this.#leases.set(dir, lease);
      else {
        const advice = 'drain this host before you change network.bridge or network.subnet';
        throw new WeftError('conflict', `guests are running on ${lease.bridge}, in ${lease.subnet}: ${advice}`);
      }
    }
  }

  #inTurn<Result>(work: () => Promise<Result>): Promise<Result> {
    const result = this.#queue.then(work);
    this.#queue = result.catch(() => {});
    return result;
  }

  /** The address stays taken unless all of this works. */
  async #undo(dir: string): Promise<void> {
    const lease = this.#leases.get(dir);
    if (!lease) return;
    await this.#links.removeTap(lease.address);
    await this.#applyRules([...this.#leases.values()].filter((each) => each !== lease));
    await removeLease(dir);
    this.#leases.delete(dir);
  }

  async #applyRules(leases = [...this.#leases.values()]): Promise<void> {
    const { tools, config, address, nodeDir } = this.options;
    const { gateways, appliances, forwardingBoot } = this.#memory;
    const forwardsForGuestsOnly = forwardingBoot === bootId();
    // From a file: nft opens /dev/stdin by name, which fails on the socket that Node gives a child.
    const file = join(nodeDir, 'firewall.nft');
    await writeFile(file, firewallRules({ config, address, leases, gateways, appliances, forwardsForGuestsOnly }), {
      mode: 0o600,
    });
    await runProgram([tools.nft, '--file', file]);
  }
}
