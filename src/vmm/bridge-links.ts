// The bridge and its taps, through `ip`.
import { existsSync } from 'node:fs';
import { z } from 'zod';
import { WeftError } from '../resources/errors.js';
import { overlaps, rangeOf } from '../resources/ipv4.js';
import type { NetworkConfig } from '../resources/isolation.js';
import { runProgram } from '../runtime/processes.js';
import { gatewayOf, macOf, tapOf } from './address-lease.js';

const linksSchema = z.array(
  z.object({ ifname: z.string(), ifalias: z.string().optional(), address: z.string().optional() }),
);
const routesSchema = z.array(z.object({ dst: z.string(), dev: z.string().optional() }));

export class BridgeLinks {
  constructor(
    private readonly ip: string,
    private readonly config: Pick<NetworkConfig, 'bridge' | 'subnet'>,
    /** The host's name. It is written on the bridge, so that two daemons cannot share one by mistake. */
    private readonly owner: string,
  ) {}

  /** Changes nothing. */
  async refuseClashes(): Promise<void> {
    const { bridge, subnet } = this.config;
    const links = await this.#links();
    const lookalike = links.find(({ ifname }) => ifname.startsWith(`${bridge}-`) && !this.#isTap(ifname));
    if (lookalike)
      throw new WeftError(
        'conflict',
        `the link ${lookalike.ifname} would be taken for a guest's tap: set network.bridge to another name`,
      );
    const existing = links.find(({ ifname }) => ifname === bridge);
    // A crash can come between making the bridge and naming its owner.
    const halfMade = !existing?.ifalias && existing?.address === macOf(gatewayOf(subnet));
    if (existing && existing.ifalias !== this.#alias && !halfMade) {
      const whose = existing.ifalias ? ` ("${existing.ifalias}")` : '';
      throw new WeftError(
        'conflict',
        `the link ${bridge} is not this host's${whose}: set network.bridge to another name`,
      );
    }
    const routes = routesSchema.parse(JSON.parse(await runProgram([this.ip, '-4', '-json', 'route'])));
    // A route to a wider range, such as all of 10.0.0.0/8, does not say that the subnet is in use. An address in it does.
    const ours = rangeOf(subnet);
    const clash = routes
      .filter(({ dst, dev }) => dst !== 'default' && dev !== bridge)
      .find(({ dst }) => overlaps(rangeOf(dst), ours) && rangeOf(dst).prefixLength >= Math.min(16, ours.prefixLength));
    if (clash)
      throw new WeftError(
        'conflict',
        `this host has a route to ${clash.dst}, so it cannot give ${subnet} to guests: set network.subnet`,
      );
  }

  /** Makes the bridge or mends it, keeps the taps of `addresses`, and removes all others. */
  async restore(addresses: readonly string[]): Promise<void> {
    const { bridge, subnet } = this.config;
    const gateway = gatewayOf(subnet);
    const names = (await this.#links()).map(({ ifname }) => ifname);
    const kept = addresses.filter((address) => names.includes(tapOf(bridge, address)));
    const strays = names.filter(
      (name) => this.#isTap(name) && !kept.some((address) => tapOf(bridge, address) === name),
    );
    await this.#batch([
      ...(names.includes(bridge)
        ? []
        : [`link add name ${bridge} address ${macOf(gateway)} type bridge`, ...withoutIpv6(bridge)]),
      `link set dev ${bridge} alias ${this.#alias}`,
      // Otherwise it learns from frames that no rule sees, and a guest could draw another's MAC to its own port.
      `link set dev ${bridge} type bridge no_linklocal_learn 1`,
      ...strays.map((name) => `link del dev ${name}`),
      ...(kept.length === 0 ? [`address flush dev ${bridge}`] : []),
      // Left to itself, a bridge changes its MAC as ports come and go.
      `link set dev ${bridge} address ${macOf(gateway)} up`,
      `address replace ${gateway}/${rangeOf(subnet).prefixLength} dev ${bridge}`,
      ...kept.flatMap((address) => this.#plug(address)),
    ]);
  }

  addTap(address: string): Promise<void> {
    const tap = tapOf(this.config.bridge, address);
    return this.#batch([`tuntap add dev ${tap} mode tap`, ...withoutIpv6(tap), ...this.#plug(address)]);
  }

  /** Either may be gone already. */
  async removeTap(address: string): Promise<void> {
    const { bridge } = this.config;
    const input = `neigh del ${address} dev ${bridge}\nlink del dev ${tapOf(bridge, address)}\n`;
    await runProgram([this.ip, '-force', '-batch', '-'], { input, okCodes: [0, 1] });
    if ((await this.#links()).some(({ ifname }) => ifname === tapOf(bridge, address)))
      throw new WeftError('environment', `cannot remove the tap of ${address}`);
  }

  #isTap(name: string): boolean {
    return new RegExp(`^${this.config.bridge}-[0-9a-f]{4}$`).test(name);
  }

  get #alias(): string {
    return `weft:${this.owner}`;
  }

  #plug(address: string): string[] {
    const { bridge } = this.config;
    const tap = tapOf(bridge, address);
    return [
      `link set dev ${tap} arp off master ${bridge} up`,
      // Where br_netfilter is on, a guest's call to its own published port is bridged back out of the same tap.
      `link set dev ${tap} type bridge_slave hairpin on`,
      // Packets that waited for ARP could outlast their guest, and go to the address's next holder.
      `neigh replace ${address} lladdr ${macOf(address)} dev ${bridge} nud permanent`,
    ];
  }

  async #links(): Promise<z.output<typeof linksSchema>> {
    return linksSchema.parse(JSON.parse(await runProgram([this.ip, '-json', 'link'])));
  }

  async #batch(lines: readonly string[]): Promise<void> {
    await runProgram([this.ip, '-batch', '-'], { input: `${lines.join('\n')}\n` });
  }
}

function withoutIpv6(link: string): string[] {
  return existsSync('/proc/sys/net/ipv6') ? [`link set dev ${link} addrgenmode none`] : [];
}
