// Where things are in a dev folder, and on which addresses.
import { existsSync } from 'node:fs';
import { isIPv4 } from 'node:net';
import { dirname, join, resolve } from 'node:path';
import { z } from 'zod';
import { hostPort } from '../resources/addressing.js';
import { WeftError } from '../resources/errors.js';
import { readState, userFolder } from '../runtime/files.js';

export const DEV_DNS_PORT = 7053;
export const DEV_ISSUER_PORT = 7456;
const DC_NAMES = ['a', 'b', 'c'];

export function defaultDevDir(): string {
  return join(userFolder('STATE'), 'dev');
}

export function devPaths(dir: string) {
  return {
    settings: join(dir, 'dev-settings.json'),
    ready: join(dir, 'dev.json'),
    ca: join(dir, 'ca.pem'),
    clientConfig: join(dir, 'client.yaml'),
    adminToken: join(dir, 'admin.token'),
    clusterKeys: join(dir, 'cluster-keys.json'),
    issuer: join(dir, 'issuer'),
  };
}

/** The dev folder that WEFT_CONFIG lies in, if it does. */
export function configuredDevDir(): string | undefined {
  const config = resolve(process.env.WEFT_CONFIG ?? '');
  const { clientConfig, settings } = devPaths(dirname(config));
  return config === clientConfig && existsSync(settings) ? dirname(config) : undefined;
}

/** The key files of external models and peers. They are the user's, so it is not among `devPaths`. */
export function keyFolder(dir: string): string {
  return join(dir, 'keys');
}

const settingsSchema = z.object({
  address: z.string(),
  dcs: z.int(),
  oidcIssuer: z.string().optional(),
  allowEgress: z.boolean().optional(),
});

/** What the folder was last started with. Its presence also marks the folder as dev mode's. */
export type DevSettings = z.output<typeof settingsSchema>;

export function readSettings(dir: string): Promise<DevSettings | undefined> {
  return readState(devPaths(dir).settings, settingsSchema);
}

export async function requireSettings(dir: string): Promise<DevSettings> {
  const settings = await readSettings(dir);
  if (!settings)
    throw new WeftError('environment', `"weft dev" has not run in ${dir}: start it, or name its folder with --dir`);
  return settings;
}

export function issuerOf({ address, oidcIssuer }: DevSettings): string {
  return oidcIssuer ?? `http://${hostPort(address, DEV_ISSUER_PORT)}`;
}

export interface DevDc {
  name: string;
  address: string;
  host: string;
  hostAddress: string;
  /** Holds the appliance's data, and the logs and process ids of all three processes. */
  dir: string;
  nodeDir: string;
}

function nthAddress(first: string, offset: number): string {
  if (offset === 0) return first;
  const bytes = Buffer.from(first.split('.').map(Number));
  bytes.writeUInt32BE(bytes.readUInt32BE() + offset);
  return bytes.join('.');
}

export function dcsOf(dir: string, settings: DevSettings): DevDc[] {
  return DC_NAMES.slice(0, settings.dcs).map((name, index) => {
    const address = nthAddress(settings.address, index);
    // QEMU publishes ports on IPv4 only.
    const hostAddress = isIPv4(address) ? address : '127.0.6.1';
    return { name, address, host: `host-${name}`, hostAddress, dir: join(dir, name), nodeDir: join(dir, name, 'node') };
  });
}

export type DevProcess = 'agent' | 'node';

/** While this file exists, dev mode does not start that process again. */
export function holdFile(dc: DevDc, process: DevProcess): string {
  return join(dc.dir, `${process}.held`);
}

export function joinTokenFile(dc: DevDc): string {
  return join(dc.dir, 'join.token');
}
