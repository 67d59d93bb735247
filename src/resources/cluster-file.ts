// cluster.yaml: the one file from which `weft cluster init` and `apply` write every other.
import { z } from 'zod';
import { DEFAULT_ZONE, isLoopback } from './addressing.js';
import { bridgeSchema } from './bundle.js';
import {
  clusterSettings,
  configVersion,
  dcsSchema,
  defaultHostPorts,
  defaultPorts,
  hostSettings,
  pathSchema,
  portsSchema,
} from './config.js';
import { gpuConfigSchema } from './gpu.js';
import { isReserved, overlaps, rangeOf } from './ipv4.js';
import { networkConfigSchema } from './isolation.js';
import { nameSchema, zoneSchema } from './names.js';
import { formatSize, parseDuration, parseSize, size } from './quantity.js';

const ipv4 = z
  .ipv4({ error: 'must be an IPv4 address', abort: true })
  .refine((address) => isLoopback(address) || !isReserved(`${address}/32`), 'must not be 0.x, link-local or multicast');
const resolvers = z.array(ipv4).min(1).max(3);
const { nats: _fromTheDisk, ...agentSettings } = clusterSettings;

const dcSchema = z.strictObject({
  name: nameSchema.max(53),
  address: ipv4.describe("The appliance's address. Without `bridge`, it is its host's."),
  bridge: bridgeSchema.optional(),
  resolvers: resolvers.optional(),
  host: z
    .strictObject({
      name: nameSchema.optional(),
      address: ipv4.optional(),
      rack: nameSchema.optional(),
      capacity: hostSettings.capacity.unwrap().optional(),
      gpus: gpuConfigSchema.optional(),
      network: networkConfigSchema.optional(),
    })
    .default({}),
});

const fields = z.strictObject({
  version: configVersion,
  name: nameSchema,
  zone: zoneSchema.default(DEFAULT_ZONE),
  dcs: dcsSchema(dcSchema),
  tls: z.strictObject({ certFile: pathSchema, keyFile: pathSchema, caFile: pathSchema.optional() }).optional(),
  trustedCaFile: pathSchema.optional(),
  resolvers: resolvers.optional(),
  timeServers: z
    .array(z.union([z.ipv4(), z.hostname()], { error: 'must be a name or an IPv4 address' }))
    .max(8)
    .default([]),
  appliance: z
    .strictObject({
      vcpu: z.int().min(1).max(64).optional(),
      ram: size('768Mi', '256Gi').default('1Gi'),
      disk: size('4Gi', '8Ti').default('64Gi'),
    })
    .prefault({}),
  ports: portsSchema(defaultPorts),
  hosts: z.strictObject({ ...hostSettings, ports: portsSchema(defaultHostPorts) }).prefault({}),
  ...agentSettings,
});

export type ClusterFile = z.output<typeof fields>;
export type ClusterDc = ClusterFile['dcs'][number];

export function hostOf({ name, address, host }: ClusterDc): { name: string; address: string } {
  return { name: host.name ?? `host-${name}`, address: host.address ?? address };
}

/** A restore holds the backup beside the blobs from it, and etcd and the logs need the rest. */
export function blobStorageOf({ appliance }: ClusterFile): string {
  return `${Math.floor((parseSize(appliance.disk) * 0.4) / 2 ** 20)}Mi`;
}

type Flaw = [path: (string | number)[], message: string];

function flawsOfDc(dc: ClusterDc, index: number, { dcs, hosts }: ClusterFile): Flaw[] {
  const { address, bridge } = dc;
  const host = hostOf(dc);
  const others = dcs.filter((each) => each !== dc);
  const subnet = (dc.host.network ?? hosts.network).subnet;
  const inside = (range: string, other: string): boolean => overlaps(rangeOf(range), rangeOf(other));
  const clash = dcs.flatMap((each) => [each.address, hostOf(each).address]).find((each) => inside(subnet, each));
  const checks: [unknown, ...Flaw][] = [
    [
      bridge && host.address === address,
      ['host', 'address'],
      'a bridged appliance has an address of its own, so give the host another here',
    ],
    [
      !bridge && host.address !== address,
      ['host', 'address'],
      "must be the DC's address, unless the appliance has a bridge",
    ],
    [bridge && isLoopback(address), ['bridge'], 'cannot carry a loopback address'],
    [
      bridge && (bridge.gateway === address || !inside(`${address}/${bridge.prefixLength}`, bridge.gateway)),
      ['bridge', 'gateway'],
      `must be another address in the network of ${address}/${bridge?.prefixLength}`,
    ],
    [
      address === '127.0.0.1',
      ['address'],
      'is the appliance itself when seen from inside it: for a trial use 127.0.0.2 or above',
    ],
    [
      others.some((each) => isLoopback(each.address)) && !isLoopback(address),
      ['address'],
      'cannot reach the DCs that are on loopback',
    ],
    [others.some((each) => hostOf(each).name === host.name), ['host', 'name'], `${host.name} is another DC's host too`],
    [
      others.some((each) => [each.address, hostOf(each).address].includes(host.address)),
      ['host', 'address'],
      `${host.address} is another DC's too`,
    ],
    [clash, ['address'], `the guests' subnet ${subnet} holds ${clash}: set hosts.network.subnet`],
  ];
  return checks.flatMap(([wrong, path, message]): Flaw[] => (wrong ? [[['dcs', index, ...path], message]] : []));
}

function flawsOf(file: ClusterFile): Flaw[] {
  const { ports, hosts, etcd, appliance, dcs, moveLease } = file;
  const numbers = [...Object.values(ports), ...Object.values(hosts.ports)];
  const twice = numbers.find((port, index) => numbers.indexOf(port) !== index);
  const published = numbers.find((port) => port >= hosts.publishedPorts.from && port <= hosts.publishedPorts.to);
  const electionMs = parseDuration(etcd.election);
  const quotaBytes = parseSize(etcd.quota);
  const checks: [unknown, ...Flaw][] = [
    [twice, ['ports'], `port ${twice} is used twice`],
    [published, ['hosts', 'publishedPorts'], `holds Weft's own port ${published}`],
    [
      dcs.length > 1 && parseDuration(moveLease) < 3 * electionMs,
      ['moveLease'],
      'must be at least three times etcd.election, or each election stops the microVMs that may move',
    ],
    [
      parseSize(appliance.ram) < 3 * quotaBytes,
      ['appliance', 'ram'],
      `must be at least ${formatSize(3 * quotaBytes)} for this etcd.quota`,
    ],
    [
      parseSize(appliance.disk) < 16 * quotaBytes,
      ['appliance', 'disk'],
      `must be at least ${formatSize(16 * quotaBytes)} for this etcd.quota`,
    ],
  ];
  return [
    ...dcs.flatMap((dc, index) => flawsOfDc(dc, index, file)),
    ...checks.flatMap(([wrong, ...flaw]) => (wrong ? [flaw] : [])),
  ];
}

export const clusterFileSchema = fields.check(({ value, issues }) => {
  if (issues.length > 0) return;
  for (const [path, message] of flawsOf(value)) issues.push({ code: 'custom', input: value, path, message });
});
