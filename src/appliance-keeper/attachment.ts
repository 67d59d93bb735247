// The appliance's way onto the network. Like the guests', it is in the kernel or in QEMU, and holds without the daemon.
import { Resolver } from 'node:dns/promises';
import { writeFile } from 'node:fs/promises';
import { isIPv4 } from 'node:net';
import { join } from 'node:path';
import { isLoopback } from '../resources/addressing.js';
import type { ApplianceSpec } from '../resources/bundle.js';
import { messageOf, WeftError } from '../resources/errors.js';
import { addressNumber, addressText } from '../resources/ipv4.js';
import { readIfPresent } from '../runtime/files.js';
import { checkPort } from '../runtime/port-check.js';
import { runProgram } from '../runtime/processes.js';
import { macOf } from '../vmm/address-lease.js';
import type { GuestNetwork, Link } from '../vmm/guest-network.js';
import type { VmmTools } from '../vmm/tools.js';
import { USER_LINK } from '../vmm/user-network.js';

export interface Attachment extends GuestNetwork {
  /** The guest's own address, which the agent binds. */
  address: string;
  /** Whether QEMU itself holds the ports, and so cannot be jailed as a user who may not bind port 53. */
  bindsPorts: boolean;
  /** Puts back what another program has removed. True if it had. */
  mend?(): Promise<boolean>;
}

type Tools = Pick<VmmTools, 'ip' | 'nft'>;

/** From the address, so that several appliances can share a machine. */
function namesOf({ address }: ApplianceSpec): { bridge: string; tap: string; table: string } {
  const id = addressNumber(address).toString(16).padStart(8, '0');
  return { bridge: `weft.b${id}`, tap: `weft.t${id}`, table: `inet weft_appliance_${id}` };
}

function portsOf({ layout }: ApplianceSpec): { tcp: number[]; udp: number[] } {
  return { tcp: Object.values(layout.ports), udp: layout.ports.dns ? [layout.ports.dns] : [] };
}

async function requireFreePorts(spec: ApplianceSpec): Promise<void> {
  for (const protocol of ['tcp', 'udp'] as const)
    for (const port of portsOf(spec)[protocol])
      await checkPort('the appliance', { address: spec.address, port }, protocol);
}

/** A stub on the host's loopback is out of a guest's reach, so systemd-resolved's own servers stand in for it. */
export async function resolversOf({ resolvers }: ApplianceSpec): Promise<string[]> {
  if (resolvers.length > 0) return resolvers;
  const usable = (addresses: string[]): string[] =>
    addresses.filter((each) => isIPv4(each) && !isLoopback(each)).slice(0, 3);
  const own = usable(new Resolver().getServers());
  if (own.length > 0) return own;
  return usable((await readIfPresent('/run/systemd/resolve/resolv.conf'))?.match(/(?<=^nameserver +)\S+/gm) ?? []);
}

async function plugInto(
  bridge: string,
  spec: ApplianceSpec,
  { ip }: Tools,
): Promise<Pick<Link, 'netdev' | 'tap' | 'mac' | 'nameservers'>> {
  const { tap } = namesOf(spec);
  const shown = await runProgram([ip, '-oneline', 'link', 'show', 'dev', bridge]).catch((error) => {
    throw new WeftError('environment', `the bridge ${bridge} must exist on this host: ${messageOf(error)}`);
  });
  await runProgram([ip, 'link', 'del', 'dev', tap], { okCodes: [0, 1] });
  // A bridge may take the lowest MAC and MTU of its ports, which would cut the host off.
  const harmless = `address ${macOf(spec.address).replace('02', 'fe')} mtu ${/ mtu (\d+)/.exec(shown)?.[1] ?? 1500}`;
  const input = `tuntap add dev ${tap} mode tap\nlink set dev ${tap} ${harmless}\nlink set dev ${tap} master ${bridge} up\n`;
  await runProgram([ip, '-batch', '-'], { input });
  return {
    netdev: `tap,id=net,ifname=${tap},script=no,downscript=no`,
    tap,
    mac: macOf(spec.address),
    nameservers: await resolversOf(spec),
  };
}

function onBridge(
  spec: ApplianceSpec,
  { name, prefixLength, gateway }: NonNullable<ApplianceSpec['bridge']>,
  tools: Tools,
): Attachment {
  const { address } = spec;
  return {
    address,
    bindsPorts: false,
    attach: async () => ({ ...(await plugInto(name, spec, tools)), address, prefixLength, gateway }),
    release: async () =>
      void (await runProgram([tools.ip, 'link', 'del', 'dev', namesOf(spec).tap], { okCodes: [0, 1] })),
  };
}

/** Callers keep their source addresses, and what the appliance sends comes from the DC's address, as etcd checks. */
function natRules(spec: ApplianceSpec, guest: string): string {
  const { address } = spec;
  const { table } = namesOf(spec);
  const inward = Object.entries(portsOf(spec))
    .map(([protocol, ports]) => `ip daddr ${address} ${protocol} dport { ${ports.join(', ')} } dnat ip to ${guest};`)
    .join(' ');
  return `add table ${table}
flush table ${table}
table ${table} {
  chain inward { type nat hook prerouting priority -120; ${inward} }
  chain from_host { type nat hook output priority -120; ${inward} }
  chain outward { type nat hook postrouting priority 80; ip saddr ${guest} snat ip to ${address}; }
}
`;
}

function behindHost(spec: ApplianceSpec, home: string, tools: Tools): Attachment {
  const { bridge, tap, table } = namesOf(spec);
  // Link-local, which tenants' guests can never reach, and well below the metadata address.
  const network = addressNumber('169.254.16.0') + 4 * (addressNumber(spec.address) % 8192);
  const [gateway, address] = [addressText(network + 1), addressText(network + 2)];
  const applyRules = async (): Promise<void> => {
    await writeFile(join(home, 'nat.nft'), natRules(spec, address), { mode: 0o600 });
    await runProgram([tools.nft, '--file', join(home, 'nat.nft')]);
  };
  return {
    address,
    bindsPorts: false,
    attach: async () => {
      await requireFreePorts(spec);
      // A bridge of its own, because the guests' firewall lets only bridges forward where Weft turned forwarding on.
      const input = `link add name ${bridge} address ${macOf(gateway)} type bridge\naddress replace ${gateway}/30 dev ${bridge}\nlink set dev ${bridge} up\n`;
      await runProgram([tools.ip, '-force', '-batch', '-'], { input, okCodes: [0, 1] });
      const link = await plugInto(bridge, spec, tools);
      await runProgram([tools.ip, 'link', 'set', 'dev', tap, 'type', 'bridge_slave', 'hairpin', 'on']);
      await applyRules();
      return { ...link, address, prefixLength: 30, gateway };
    },
    // Callers are then refused at once, and move on. The bridge stays, to swallow what old connections still send.
    release: async () => void (await runProgram([tools.nft, `add table ${table}; delete table ${table}`])),
    mend: async () => {
      const listing = await runProgram([tools.nft, `list table ${table}`]).catch(() => '');
      if (listing.includes('snat')) return false;
      await applyRules();
      return true;
    },
  };
}

function inUserMode(spec: ApplianceSpec): Attachment {
  const forwards = Object.entries(portsOf(spec)).flatMap(([protocol, ports]) =>
    ports.map((port) => `,hostfwd=${protocol}:${spec.address}:${port}-:${port}`),
  );
  return {
    address: USER_LINK.address,
    bindsPorts: true,
    attach: async () => {
      await requireFreePorts(spec);
      const nameservers = spec.resolvers.length > 0 ? spec.resolvers : USER_LINK.nameservers;
      return { ...USER_LINK, nameservers, netdev: `user,id=net,ipv6=off${forwards.join('')}` };
    },
    release: async () => {},
  };
}

/** `mode` is that of the tenants' guests on this host. */
export function attachmentOf(spec: ApplianceSpec, mode: 'bridge' | 'user', home: string, tools: Tools): Attachment {
  if (spec.bridge) return onBridge(spec, spec.bridge, tools);
  return mode === 'bridge' ? behindHost(spec, home, tools) : inUserMode(spec);
}
