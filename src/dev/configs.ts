import { mkdir } from 'node:fs/promises';
import { join, relative } from 'node:path';
import { stringify } from 'yaml';
import type { z } from 'zod';
import { DEFAULT_ZONE, hostPort } from '../resources/addressing.js';
import type { agentConfigSchema, clientConfigSchema, nodeConfigSchema } from '../resources/config.js';
import { writeAtomic } from '../runtime/files.js';
import { type ClusterKeys, writeAgentPki } from '../runtime/pki.js';
import {
  DEV_DNS_PORT,
  type DevDc,
  type DevSettings,
  dcsOf,
  devPaths,
  issuerOf,
  joinTokenFile,
  keyFolder,
} from './layout.js';

function writeYaml(path: string, config: object): Promise<void> {
  return writeAtomic(path, `# Written by "weft dev" at each start.\n${stringify(config)}`);
}

export function dnsServersOf(dcs: readonly DevDc[]): string[] {
  return dcs.map(({ address }) => hostPort(address, DEV_DNS_PORT));
}

/** Writes the ordinary config files and keys that dev mode's agents, node daemons and CLI run from. */
export async function writeConfigs(dir: string, settings: DevSettings, keys: ClusterKeys): Promise<void> {
  const paths = devPaths(dir);
  const dcs = dcsOf(dir, settings);
  const connection = { dnsServers: dnsServersOf(dcs), caFile: paths.ca };
  await mkdir(keyFolder(dir), { recursive: true, mode: 0o700 });
  await writeAtomic(paths.ca, keys.agentsCa.cert, 0o644);
  const client: z.input<typeof clientConfigSchema> = {
    version: 1,
    ...connection,
    tokenFile: paths.adminToken,
    project: 'default',
  };
  await writeYaml(paths.clientConfig, client);
  for (const dc of dcs) {
    const agent: z.input<typeof agentConfigSchema> = {
      version: 1,
      dc: dc.name,
      dcs: dcs.map(({ name, address }) => ({ name, address })),
      dataDir: '.',
      pkiDir: 'pki',
      keyDir: relative(dc.dir, keyFolder(dir)),
      ports: { dns: DEV_DNS_PORT },
      oidc: { issuer: issuerOf(settings) },
    };
    const node: z.input<typeof nodeConfigSchema> = {
      version: 1,
      name: dc.host,
      address: dc.hostAddress,
      ...connection,
      joinTokenFile: joinTokenFile(dc),
      // Twenty tiny guests. Their RAM and disks are only backed as they are used.
      capacity: { vcpu: 20, ram: '8Gi', scratch: '40Gi' },
      // Dev mode leaves the machine's own network as it is, and runs in a container too.
      network: { mode: 'user', egress: settings.allowEgress ?? false },
      confinement: { required: false },
    };
    await writeAgentPki(join(dc.dir, 'pki'), keys, dc, DEFAULT_ZONE);
    await writeYaml(join(dc.dir, 'agent.yaml'), agent);
    await writeYaml(join(dc.dir, 'node.yaml'), node);
  }
}
