import { randomInt } from 'node:crypto';
import { readFile, writeFile } from 'node:fs/promises';
import { isIPv4 } from 'node:net';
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
import { bootId, runProgram } from '../runtime/processes.js';
import { Turns } from '../runtime/turns.js';
import { finishAll } from '../runtime/waiting.js';
import {
  freeAddress,
  gatewayOf,
  type Lease,
  liveLeases,
  macOf,
  removeLease,
  tapOf,
  writeLease,
} from './address-lease.js';
import { BridgeLinks } from './bridge-links.js';
import { countListedRules, type FirewallPlan, firewallRules, tablesOf } from './firewall.js';
import type { GuestNetwork, Link } from './guest-network.js';

const FORWARDING = '/proc/sys/net/ipv4/ip_forward';

const memorySchema = z.object({
  gateways: z.array(z.object({ address: z.ipv4(), port: portSchema })),
  /** From the leader: SRV lists only the healthy ones, and the others' ports must stay closed too. */
  appliances: z.array(z.ipv4()),
  /** The boot in which Weft turned forwarding on. */
  forwardingBoot: z.string().optional(),
});
type Memory = z.output<typeof memorySchema>;

interface BridgeOptions {
  nodeDir: string;
  host: string;
  /** Where ports are published. */
  address: string;
  config: NetworkConfig;
  publishedPorts?: FirewallPlan['publishedPorts'];
  tools: { nft: string; ip: string };
}

/** Taps on a bridge, behind nftables. All of it is in the kernel, so it holds while the daemon is away. */
export class BridgeNetwork implements GuestNetwork {
  readonly #links: BridgeLinks;
  /** By the guest's folder. */
  readonly #leases = new Map<string, Lease>();
  #memory: Memory = { gateways: [], appliances: [] };
  readonly #turns = new Turns();
  /** How many rules the kernel should have. */
  #ruleCount = 0;

  private constructor(private readonly options: BridgeOptions) {
    this.#links = new BridgeLinks(options.tools.ip, options.config, options.host);
  }

  /** Takes over the guests that are running, without a break in their traffic. */
  static async open(options: BridgeOptions): Promise<BridgeNetwork> {
    const network = new BridgeNetwork(options);
    await network.#links.refuseClashes();
    for (const [dir, lease] of await liveLeases(options.nodeDir, options.config)) network.#leases.set(dir, lease);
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

  attach(dir: string, { project, ports, serve }: Pick<Launch, 'project' | 'ports' | 'serve'>): Promise<Link> {
    return this.#turns.take(async () => {
      await this.#undo(dir);
      const { bridge, subnet } = this.options.config;
      const address = freeAddress(
        subnet,
        new Set([...this.#leases.values()].map((each) => each.address)),
        Math.random(),
      );
      if (!address)
        throw new WeftError('environment', `every address of ${subnet} is in use: an admin can widen network.subnet`);
      const lease = { bridge, subnet, address, project, ports, served: serve?.port, mark: randomInt(1, 2 ** 31) };
      this.#leases.set(dir, lease);
      // In any order: a tap that the rules do not name is closed, and one without a lease is removed at the next start.
      await finishAll([writeLease(dir, lease), this.#applyRules(), this.#links.addTap(address)]).catch(
        async (error) => {
          await this.#undo(dir).catch(() => {});
          throw error;
        },
      );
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
        reach: serve && { address, port: serve.port },
      };
    });
  }

  async release(dir: string): Promise<void> {
    if (this.#leases.has(dir)) await this.#turns.take(() => this.#undo(dir));
  }

  projectOf(address: string): string | undefined {
    return [...this.#leases.values()].find((lease) => lease.address === address)?.project;
  }

  /** Opens the way to these, and closes every other port of their addresses. */
  setGateways(endpoints: readonly Endpoint[]): Promise<void> {
    const byName = new Map(endpoints.map(({ address, port }) => [`${address}:${port}`, { address, port }]));
    return this.#learn({ gateways: [...byName.keys()].sort().flatMap((name) => byName.get(name) ?? []) });
  }

  closeAppliances(addresses: readonly string[]): Promise<void> {
    return this.#learn({ appliances: addresses.filter((address) => isIPv4(address)) });
  }

  /** Puts the rules back if another program has removed any. True if it had. */
  mend(): Promise<boolean> {
    return this.#turns.take(async () => {
      const { tools, config } = this.options;
      const list = (table: string): Promise<string> =>
        runProgram([tools.nft, '--handle', `list table ${table}`]).catch(() => '');
      const listings = await Promise.all(tablesOf(config.bridge).map(list));
      if (countListedRules(listings.join('')) === this.#ruleCount) return false;
      await this.#applyRules();
      return true;
    });
  }

  #learn(change: Partial<Memory>): Promise<void> {
    return this.#turns.take(async () => {
      const before = this.#memory;
      if (isDeepStrictEqual({ ...before, ...change }, before)) return;
      try {
        await this.#remember(change);
        await this.#applyRules();
      } catch (error) {
        this.#memory = before;
        throw error;
      }
    });
  }

  get #memoryFile(): string {
    return join(this.options.nodeDir, 'bridge.json');
  }

  async #remember(change: Partial<Memory>): Promise<void> {
    this.#memory = memorySchema.parse({ ...this.#memory, ...change });
    await writeState(this.#memoryFile, this.#memory);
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
    const { tools, config, address, nodeDir, publishedPorts } = this.options;
    const { gateways, forwardingBoot } = this.#memory;
    const appliances = [...new Set([...this.#memory.appliances, ...this.appliances])];
    const forwardsForGuestsOnly = forwardingBoot === bootId();
    // From a file: nft opens /dev/stdin by name, which fails on the socket that Node gives a child.
    const file = join(nodeDir, 'firewall.nft');
    const rules = firewallRules({
      config,
      address,
      leases,
      gateways,
      appliances,
      publishedPorts,
      forwardsForGuestsOnly,
    });
    await writeFile(file, rules, { mode: 0o600 });
    await runProgram([tools.nft, '--file', file]);
    this.#ruleCount = rules.match(/^add rule /gm)?.length ?? 0;
  }
}
