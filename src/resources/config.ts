// The config files. Relative paths in them are read from the file's own folder.

import { z } from 'zod';
import { DEFAULT_ZONE, isLoopback } from './addressing.js';
import { dnsServerSchema } from './dns-servers.js';
import { gpuConfigSchema } from './gpu.js';
import { portRangeSchema } from './host.js';
import { confinementConfigSchema, networkConfigSchema } from './isolation.js';
import { addressSchema, nameSchema, portSchema, zoneSchema } from './names.js';
import { auditSchema, proxySchema } from './outbound.js';
import { duration, parseDuration, size } from './quantity.js';

export const defaultPorts = {
  dns: 53,
  gateway: 7443,
  node: 7444,
  peer: 7445,
  natsClient: 7422,
  natsPeer: 7423,
  etcdClient: 7479,
  etcdPeer: 7480,
  metrics: 7490,
};
export const defaultHostPorts = { service: 7446, proxy: 7447, nettest: 7448, metrics: 7491 };

export const configVersion = z.literal(1, { error: 'this release reads version 1 only' }).default(1);
export const pathSchema = z.string().min(1);
const logLevel = z.enum(['debug', 'info', 'warn', 'error']).default('info');

export function portsSchema<Name extends string>(defaults: Record<Name, number>) {
  const shape = Object.fromEntries(
    Object.entries<number>(defaults).map(([name, port]) => [name, portSchema.default(port)]),
  );
  return z
    .strictObject(shape)
    .transform((ports): Record<Name, number> => ({ ...defaults, ...ports }))
    .prefault({});
}

/** Keys fetched over plain HTTP could be anyone's, so that is for loopback alone. */
export function isTrustedUrl(text: string): boolean {
  const url = URL.parse(text);
  return url?.protocol === 'https:' || (url?.protocol === 'http:' && isLoopback(url.hostname));
}

export const issuerSchema = z.string().refine(isTrustedUrl, 'must be an https URL (plain http is for loopback only)');

/** What every agent of a cluster has alike, and the cluster file sets. */
export const clusterSettings = {
  oidc: z.strictObject({
    issuer: issuerSchema,
    audience: z.string().min(1).default('weft'),
    clientId: z.string().min(1).default('weft'),
    scopes: z.array(z.string()).default(['openid', 'profile', 'email', 'groups', 'offline_access']),
    groupsClaim: z.string().min(1).default('groups'),
    adminGroups: z.array(z.string().min(1)).default([]),
    keyRefresh: duration('1s', '1d').default('5m'),
    maxKeyAge: duration('1s', '365d').default('7d'),
  }),
  limits: z
    .strictObject({
      body: size('1Ki', '64Mi').default('1Mi'),
      apply: size('1Ki', '256Mi').default('16Mi'),
      token: size('1Ki', '1Mi').default('32Ki'),
      nesting: z.int().min(8).max(1000).default(64),
      requestTime: duration('1s', '1h').default('30s'),
      watches: z.int().min(1).default(10_000),
      archive: size('1Ki').default('2Gi'),
      projectBlobs: size('1Ki').default('8Gi'),
      invocation: size('1Ki', '256Mi').default('32Mi'),
      queuedRequests: z.int().min(1).default(100_000),
      projectQueue: size('1Ki').default('1Gi'),
      waitingCalls: z.int().min(1).default(2000),
      taskResults: size('1Ki').default('1Gi'),
    })
    .prefault({}),
  etcd: z
    .strictObject({
      heartbeat: duration('10ms', '5s').default('100ms'),
      election: duration('100ms', '50s').default('1s'),
      quota: size('1Mi', '2Gi').default('256Mi'),
    })
    // etcd does not start otherwise. A value that is no duration has its own error.
    .refine(({ heartbeat, election }) => !(parseDuration(election) < 5 * parseDuration(heartbeat)), {
      path: ['election'],
      error: 'must be at least five times etcd.heartbeat',
    })
    .prefault({}),
  nats: z.strictObject({ storage: size('16Mi').default('32Gi') }).prefault({}),
  serving: z
    .strictObject({
      wait: duration('1s', '1h').default('5m'),
      queueTime: duration('1s', '1d').default('1h'),
      keepResults: duration('1s', '30d').default('1h'),
      attempts: z.int().min(1).max(100).default(3),
    })
    .prefault({}),
  hostTimeout: duration('2s', '10m').default('10s'),
  reserveAfter: duration('0s', '30d').default('30s'),
  moveLease: duration('3s', '10m').default('10s'),
  proxy: proxySchema.optional(),
  audit: auditSchema.prefault({}),
  certificateLifetime: duration('10s', '3650d').default('90d'),
  logLevel,
};

/** One DC or three. */
export function dcsSchema<Dc extends z.ZodType<{ name: string; address: string }>>(dc: Dc): z.ZodArray<Dc> {
  return z
    .array(dc)
    .refine((dcs) => dcs.length === 1 || dcs.length === 3, 'must list one DC or three')
    .refine((dcs) => new Set(dcs.map(({ name }) => name)).size === dcs.length, 'lists a name twice')
    .refine((dcs) => new Set(dcs.map(({ address }) => address)).size === dcs.length, 'lists an address twice');
}

/** The host that runs a DC's appliance. It joins with its bundle's token, and needs no record beforehand. */
const applianceHostSchema = z.strictObject({
  name: nameSchema,
  rack: nameSchema.optional(),
  tokenHash: z.string().regex(/^[0-9a-f]{64}$/, 'must be a SHA-256 in hex'),
});

export const agentConfigSchema = z
  .strictObject({
    version: configVersion,
    dc: nameSchema,
    dcs: dcsSchema(
      z.strictObject({
        name: nameSchema.max(58),
        address: addressSchema,
        otherAddress: addressSchema.optional(),
        host: applianceHostSchema.optional(),
      }),
    ),
    listenAddress: addressSchema.optional(),
    zone: zoneSchema.default(DEFAULT_ZONE),
    dataDir: pathSchema,
    pkiDir: pathSchema,
    keyDir: pathSchema.optional(),
    ports: portsSchema(defaultPorts),
    tlsCertFile: pathSchema.optional(),
    tlsKeyFile: pathSchema.optional(),
    trustedCaFile: pathSchema.optional(),
    drainTime: duration('0s', '1m').default('0s'),
    ...clusterSettings,
  })
  .refine(({ dc, dcs }) => dcs.some(({ name }) => name === dc), { path: ['dc'], error: 'must be one of dcs' });

export type AgentConfig = z.output<typeof agentConfigSchema>;

/** How to find the gateways: by URL, or else by SRV. */
const connection = {
  servers: z
    .array(z.url({ protocol: /^https$/, error: 'must be an https URL' }))
    .min(1)
    .optional(),
  zone: zoneSchema.optional(),
  dnsServers: z.array(dnsServerSchema).min(1).optional(),
};

export const clientConfigSchema = z.strictObject({
  version: configVersion,
  ...connection,
  caFile: pathSchema.optional(),
  tokenFile: pathSchema.optional(),
  project: nameSchema.optional(),
});

export type ClientConfig = z.output<typeof clientConfigSchema>;

/** What the cluster file can set for hosts. */
export const hostSettings = {
  remoteUpgrades: z.boolean().default(true),
  publishedPorts: portRangeSchema.default({ from: 20000, to: 29999 }),
  capacity: z
    .strictObject({ vcpu: z.int().min(0), ram: size(), scratch: size() })
    .partial()
    .default({}),
  images: z.strictObject({ cache: size().default('100Gi'), largest: size('1Mi').default('64Gi') }).prefault({}),
  weights: z.strictObject({ cache: size() }).optional(),
  gpus: gpuConfigSchema.prefault({}),
  network: networkConfigSchema.prefault({}),
  confinement: confinementConfigSchema.prefault({}),
  accelerator: z.enum(['auto', 'kvm', 'tcg']).default('auto'),
  bootTimeout: duration('1s', '1h').default('60s'),
  logLevel,
};

export const nodeConfigSchema = z.strictObject({
  version: configVersion,
  name: nameSchema,
  address: z.ipv4({ error: 'must be an IPv4 address of this host' }),
  ...connection,
  caFile: pathSchema,
  joinTokenFile: pathSchema.optional(),
  ports: portsSchema(defaultHostPorts),
  trustedCaFile: pathSchema.optional(),
  proxy: proxySchema.optional(),
  ...hostSettings,
});

export type NodeConfig = z.output<typeof nodeConfigSchema>;

export function addressesOf({ address, otherAddress }: AgentConfig['dcs'][number]): string[] {
  return otherAddress === undefined ? [address] : [address, otherAddress];
}
