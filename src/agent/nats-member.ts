import { join } from 'node:path';
import type { AgentConfig } from '../resources/config.js';
import { hostPort } from '../resources/names.js';
import { MiB, parseSize } from '../resources/quantity.js';
import { writeAtomic } from '../runtime/files.js';
import type { Log } from '../runtime/log.js';
import { type Supervised, supervise } from '../runtime/supervisor.js';
import { ownDc } from './addresses.js';
import { tlsFiles } from './own-certificate.js';

function natsConfig(config: AgentConfig, address: string): object {
  const { dc, dcs, dataDir, ports, nats } = config;
  const files = tlsFiles(config);
  const tls = {
    cert_file: files.cert,
    key_file: files.key,
    ca_file: files.ca,
    verify: true,
    timeout: 10,
  };
  const routes = dcs.filter(({ name }) => name !== dc).map((peer) => `tls://${hostPort(peer.address, ports.natsPeer)}`);
  return {
    server_name: dc,
    listen: hostPort(address, ports.natsClient),
    tls,
    jetstream: {
      store_dir: join(dataDir, 'nats'),
      max_file_store: parseSize(nats.storage),
      max_memory_store: 16 * MiB,
    },
    cluster:
      routes.length > 0
        ? {
            name: 'weft',
            listen: hostPort(address, ports.natsPeer),
            advertise: hostPort(ownDc(config).address, ports.natsPeer),
            no_advertise: true,
            tls,
            routes,
          }
        : undefined,
  };
}

/** Runs this appliance's NATS server, and starts it again whenever it ends. */
export async function startNatsMember(
  program: string,
  config: AgentConfig,
  address: string,
  log: Log,
): Promise<Supervised> {
  const { dataDir: dir } = config;
  const file = join(dir, 'nats.conf');
  await writeAtomic(file, `${JSON.stringify(natsConfig(config, address), null, 2)}\n`);
  return supervise({
    name: 'nats',
    dir,
    command: [program, '--config', file],
    env: { PATH: process.env.PATH },
    graceMs: 5000,
    onExit: (how) => log.error({ logFile: join(dir, 'nats.log') }, `nats-server ${how}; starting it again`),
  });
}
