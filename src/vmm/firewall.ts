// A host's whole nftables ruleset, as text. Only addresses and numbers get into it: a project's name merely groups guests.
import { RESERVED_RANGES, rangeOf } from '../resources/ipv4.js';
import type { NetworkConfig } from '../resources/isolation.js';
import type { Endpoint } from '../runtime/listen.js';
import { gatewayOf, type Lease, macOf, tapOf } from './address-lease.js';

/** A guest leaves with its host's address, which much on a private network trusts. */
const PRIVATE = ['10.0.0.0/8', '100.64.0.0/10', '172.16.0.0/12', '192.168.0.0/16', '198.18.0.0/15'];

export interface FirewallPlan {
  config: Pick<NetworkConfig, 'bridge' | 'subnet' | 'allow' | 'deny'>;
  /** Where ports are published. */
  address: string;
  leases: readonly Lease[];
  gateways: readonly Endpoint[];
  appliances: readonly string[];
  /** An appliance may share its address with its host, whose guests publish on these. */
  publishedPorts?: { from: number; to: number } | undefined;
  /** Whether the host forwards packets only because Weft asked it to. */
  forwardsForGuestsOnly: boolean;
}

type Chains = Record<string, { hook?: string; rules: string[] }>;

/** The first range that holds an address decides. The admin's come before the defaults, the narrowest first. */
export function egressOrder({ allow, deny }: Pick<NetworkConfig, 'allow' | 'deny'>): [range: string, open: boolean][] {
  const all = (ranges: readonly string[], open: boolean) => ranges.map((range): [string, boolean] => [range, open]);
  const lists = [...all(deny, false), ...all(allow, true)];
  lists.sort(([a], [b]) => rangeOf(b).prefixLength - rangeOf(a).prefixLength);
  return [...all(RESERVED_RANGES, false), ...lists, ...all(PRIVATE, false), ['0.0.0.0/0', true]];
}

/** nft has no empty set. A rule that would match nothing is left out. */
function over<Item>(items: readonly Item[], element: (item: Item) => string, rule: (set: string) => string): string[] {
  return items.length === 0 ? [] : [rule(`{ ${items.map(element).join(', ')} }`)];
}

function byProject(leases: readonly Lease[]): Lease[][] {
  const groups = new Map<string, Lease[]>();
  for (const lease of leases) groups.set(lease.project, [...(groups.get(lease.project) ?? []), lease]);
  return [...groups.values()];
}

function frameChains({ config: { bridge, subnet }, leases }: FirewallPlan): Chains {
  const taps = `"${bridge}-*"`;
  const tap = ({ address }: Lease): string => `"${tapOf(bridge, address)}"`;
  const sender = (lease: Lease): string => `${tap(lease)} . ${macOf(lease.address)} . ${lease.address}`;
  const receiver = (lease: Lease): string => `${tap(lease)} . ${lease.address}`;
  const arp = `ether type arp arp htype 1 arp ptype ip arp hlen 6 arp plen 4 arp daddr ip ${subnet}`;
  return {
    prerouting: { hook: 'filter hook prerouting priority -300', rules: [`iifname ${taps} goto sender`] },
    // Frames to the addresses that bridges keep for themselves skip prerouting.
    input: {
      hook: 'filter hook input priority -300',
      rules: [`iifname ${taps} ether daddr & ff:ff:ff:ff:ff:00 == 01:80:c2:00:00:00 drop`],
    },
    sender: {
      rules: [
        ...over(leases, sender, (set) => `ether type ip iifname . ether saddr . ip saddr ${set} accept`),
        ...over(
          leases,
          (lease) => `${sender(lease)} . ${macOf(lease.address)}`,
          (set) => `${arp} iifname . ether saddr . arp saddr ip . arp saddr ether ${set} accept`,
        ),
        'drop',
      ],
    },
    forward: {
      hook: 'filter hook forward priority -300',
      rules: [
        ...byProject(leases).flatMap((group) => over(group, tap, (set) => `iifname ${set} oifname ${set} accept`)),
        `iifname ${taps} drop`,
        `oifname ${taps} drop`,
      ],
    },
    // A bridge that has forgotten where a MAC is sends the frame to every port.
    output: {
      hook: 'filter hook output priority -300',
      rules: [
        ...over(leases, receiver, (set) => `ether type ip oifname . ip daddr ${set} accept`),
        ...over(leases, receiver, (set) => `ether type arp oifname . arp daddr ip ${set} accept`),
        `oifname ${taps} drop`,
      ],
    },
  };
}

/**
 * A connection is stamped with its guest's mark when it is made, and each packet must match it. So what the kernel still
 * tracks for an address's last holder is of no use to the next.
 */
function packetChains({
  config,
  leases,
  gateways,
  appliances,
  publishedPorts,
  forwardsForGuestsOnly,
}: FirewallPlan): Chains {
  const { subnet } = config;
  const bridge = `"${config.bridge}"`;
  const router = gatewayOf(subnet);
  const stamp = (side: string, when = ''): string[] =>
    over(
      leases,
      ({ address, mark }) => `${address} : ${mark}`,
      (map) => `ct state new ct status ! confirmed ${when}ct mark set ip ${side} map ${map}`,
    );
  const ifOwn = (side: string, verdict: string): string[] =>
    over(
      leases,
      ({ address, mark }) => `${address} . ${mark}`,
      (set) => `ip ${side} . ct mark ${set} ${verdict}`,
    );
  // Root alone: the QEMU of a guest with user networking makes that guest's connections as a program on this host.
  const toReplicas = over(
    leases.filter(({ served }) => served !== undefined),
    ({ address, served }) => `${address} . ${served}`,
    (set) => `meta skuid 0 ip daddr . tcp dport ${set} jump to_replica`,
  );
  const toGateways = gateways.map(
    ({ address, port }) => `meta l4proto tcp ct original ip daddr ${address} ct original proto-dst ${port} accept`,
  );
  const withinProjects = byProject(leases).flatMap((group) =>
    over(
      group,
      ({ address }) => address,
      (set) => `ip saddr ${set} ip daddr ${set} accept`,
    ),
  );
  return {
    forward: {
      hook: 'filter hook forward priority -10',
      rules: [
        `iifname ${bridge} oifname ${bridge} goto between_guests`,
        `iifname ${bridge} goto to_outside`,
        `oifname ${bridge} goto to_guest`,
        ...(forwardsForGuestsOnly ? ['meta iifkind "bridge" accept', 'meta oifkind "bridge" accept', 'drop'] : []),
      ],
    },
    input: {
      hook: 'filter hook input priority -10',
      rules: [`iifname ${bridge} goto to_host`, `iifname != "lo" ip daddr ${subnet} drop`],
    },
    // By address: after a DNAT, this hook still shows the link of the first route.
    output: {
      hook: 'filter hook output priority -10',
      rules: [...toReplicas, `ip daddr ${subnet} ip daddr != ${router} goto to_guest`],
    },
    impostors: {
      hook: 'filter hook prerouting priority -310',
      // A frame to LLDP's address skips every hook of the bridge, and arrives from the tap itself.
      rules: [`iifname "${config.bridge}-*" drop`, `ip saddr ${subnet} iifname != { ${bridge}, "lo" } drop`],
    },
    between_guests: { rules: [...withinProjects, 'drop'] },
    to_replica: { rules: stamp('daddr') },
    to_guest: { rules: [...stamp('daddr', 'ct status dnat '), ...ifOwn('daddr', 'accept'), 'drop'] },
    to_host: { rules: [...stamp('saddr'), ...ifOwn('saddr', 'goto host_policy'), 'drop'] },
    to_outside: { rules: [...stamp('saddr'), ...ifOwn('saddr', 'goto outside_policy'), 'drop'] },
    host_policy: {
      rules: [
        'ct direction reply accept',
        // The daemon relays these, on CPU time that is not the guest's.
        ...leases.map(
          ({ address }) => `ip saddr ${address} th dport 53 limit rate over 500/second burst 500 packets drop`,
        ),
        `ip daddr ${router} meta l4proto { tcp, udp } th dport 53 accept`,
        ...toGateways,
        'goto refuse',
      ],
    },
    outside_policy: {
      rules: [
        'ct direction reply accept',
        ...toGateways,
        // A port that the host passes on, to a container or another daemon's guest, is one of the host's services.
        'ct status dnat goto refuse',
        ...over(appliances, String, (set) => `ip daddr ${set} jump to_appliance`),
        ...egressOrder(config).map(([range, open]) => `ip daddr ${range} ${open ? 'accept' : 'goto refuse'}`),
      ],
    },
    to_appliance: {
      rules: [
        ...(publishedPorts ? [`tcp dport ${publishedPorts.from}-${publishedPorts.to} return`] : []),
        'goto refuse',
      ],
    },
    refuse: { rules: ['meta l4proto tcp reject with tcp reset', 'reject with icmpx type admin-prohibited'] },
  };
}

function natChains({ config: { subnet }, address, leases }: FirewallPlan): Chains {
  const published = leases.flatMap((lease) =>
    lease.ports.map(({ guest, host }) => `tcp dport ${host} dnat ip to ${lease.address}:${guest}`),
  );
  const toPublished = [`ip daddr ${address} goto published`];
  const fromGuest = `ip saddr ${subnet} ip saddr != ${gatewayOf(subnet)}`;
  return {
    published: { rules: published },
    nat_prerouting: { hook: 'nat hook prerouting priority -110', rules: toPublished },
    nat_output: { hook: 'nat hook output priority -110', rules: toPublished },
    nat_postrouting: {
      hook: 'nat hook postrouting priority 90',
      rules: [
        `ip daddr ${subnet} ct status ! dnat accept`,
        // A guest must not pick its source port: NFS trusts low ones, and the host's own services answer from others.
        `${fromGuest} meta l4proto { tcp, udp } masquerade to :32768-60999 fully-random`,
        `${fromGuest} masquerade`,
      ],
    },
  };
}

export function tablesOf(bridge: string): [frames: string, packets: string] {
  return [`bridge weft_${bridge}`, `inet weft_${bridge}`];
}

/** One transaction. Chains are refilled, not replaced, so no packet can pass between an old hook and a new one. */
export function firewallRules(plan: FirewallPlan): string {
  const [frames, packets] = tablesOf(plan.config.bridge);
  const table = (name: string, chains: Chains): string[] => [
    `add table ${name}`,
    `flush table ${name}`,
    ...Object.entries(chains).map(
      ([chain, { hook }]) => `add chain ${name} ${chain}${hook ? ` { type ${hook}; }` : ''}`,
    ),
    ...Object.entries(chains).flatMap(([chain, { rules }]) => rules.map((rule) => `add rule ${name} ${chain} ${rule}`)),
  ];
  const lines = [...table(frames, frameChains(plan)), ...table(packets, { ...packetChains(plan), ...natChains(plan) })];
  return `${lines.join('\n')}\n`;
}

/**
 * Of what `nft --handle list table` prints. Tables and chains do not count: refilling a table leaves, empty, any chain
 * that another release has made.
 */
export function countListedRules(listing: string): number {
  return listing.match(/(?<!\{) # handle \d+$/gm)?.length ?? 0;
}
