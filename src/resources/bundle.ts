// A bundle: the flat folder of small files from which one host, and perhaps its DC's appliance, is run.
import { z } from 'zod';
import { applianceImageSchema, sha256Schema } from './appliance-image.js';
import { nameSchema, portSchema } from './names.js';
import { size } from './quantity.js';

export const bundleFiles = {
  /** Only a bundle for an appliance has this and `agent`. */
  appliance: 'bundle.json',
  agent: 'agent.yaml',
  node: 'node.yaml',
  ca: 'ca.pem',
  joinToken: 'join.token',
  trustedCas: 'trusted-cas.pem',
  tlsCert: 'tls.pem',
  tlsKey: 'tls-key.pem',
};

/** A bundle is flat. Its files with this prefix become the agent's key folder, apart from the cluster's own keys. */
export const KEY_FILE_PREFIX = 'key.';
/** In the cluster's folder, and in the appliance's config folder. */
export const KEY_FOLDER = 'keys';

/** Where a bundle's file is in the appliance's config folder. */
export function placeOf(name: string): string {
  return name.startsWith(KEY_FILE_PREFIX) ? `${KEY_FOLDER}/${name.slice(KEY_FILE_PREFIX.length)}` : name;
}

/** Text, by file name. */
export const bundleSchema = z.record(z.string().regex(/^\w[\w.-]{0,63}$/), z.string());
export type Bundle = z.output<typeof bundleSchema>;

export const bridgeSchema = z.strictObject({
  name: z.string().regex(/^\w[\w.-]{0,14}$/, 'must be the name of a bridge on the host, such as br0'),
  prefixLength: z.int().min(8).max(31),
  gateway: z.ipv4({ error: 'must be an IPv4 address' }),
});

/** What appliances must agree on to find and trust each other. */
export const layoutSchema = z.object({
  cluster: nameSchema,
  /** The hash of the agents' CA's key. */
  keys: sha256Schema,
  zone: z.string(),
  ports: z.record(z.string(), portSchema),
  dcs: z.array(z.object({ name: nameSchema, address: z.ipv4() })),
});
export type Layout = z.output<typeof layoutSchema>;

/** Why appliances that were made with `before` cannot go on with `after`. DCs can be added, and one of three can move. */
export function whyNotSameCluster(before: Layout, after: Layout): string | undefined {
  if (before.cluster !== after.cluster) return `the cluster's name was ${before.cluster}`;
  if (before.keys !== after.keys) return 'the keys are those of another "weft cluster init"';
  if (before.zone !== after.zone) return `the zone was ${before.zone}`;
  const port = Object.entries(before.ports).find(([name, number]) => after.ports[name] !== number);
  if (port) return `ports.${port[0]} was ${port[1]}`;
  const addressNow = (dc: string): string | undefined => after.dcs.find(({ name }) => name === dc)?.address;
  const [moved, another] = before.dcs.filter(({ name, address }) => addressNow(name) !== address);
  const isReplaced = moved && !another && before.dcs.length === 3 && addressNow(moved.name);
  return moved && !isReplaced ? `DC ${moved.name} was at ${moved.address}` : undefined;
}

/** bundle.json, beside its format version: how the host runs the appliance. */
export const applianceSpecSchema = z.object({
  layout: layoutSchema,
  dc: nameSchema,
  address: z.ipv4(),
  gatewayPort: portSchema,
  vcpu: z.int().optional(),
  ram: size(),
  disk: size(),
  /** Without one, it answers on its host's address. */
  bridge: bridgeSchema.optional(),
  resolvers: z.array(z.ipv4()),
  timeServers: z.array(z.string()),
});
export type ApplianceSpec = z.output<typeof applianceSpecSchema>;

/** An image, and the id of the bundle that it runs with. */
export const releaseSchema = z.object({ image: applianceImageSchema, bundle: sha256Schema });
export type Release = z.output<typeof releaseSchema>;

export function releaseId({ image: { sha256 }, bundle }: Release): string {
  return [sha256.kernel, sha256.initrd, sha256.root, bundle].map((hash) => hash.slice(0, 16)).join('');
}
