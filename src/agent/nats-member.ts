import { join } from 'node:path';
import type { AgentConfig } from '../resources/config.js';
import { hostPort } from '../resources/names.js';
import { MiB, parseSize } from '../resources/quantity.js';
import { writeAtomic } from '../runtime/files.js';
import type { Log } from '../runtime/log.js';
import { pkiFiles } from '../runtime/pki.js';
import { supervise } from '../runtime/supervisor.js';
import type { Running } from '../runtime/teardown.js';

function natsConfig({ dc, dcs, dataDir, pkiDir, ports, nats }: AgentConfig, address: string): object {
  const tls = {
    cert_file: join(pkiDir, pkiFiles.cert),
    key_file: join(pkiDir, pkiFiles.key),
    ca_file: join(pkiDir, pkiFiles.ca),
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
        ? { name: 'weft', listen: hostPort(address, ports.natsPeer), no_advertise: true, tls, routes }
        : undefined,
  };
}

/** Runs this appliance's NATS server, and starts it again whenever it ends. */
export async function startNatsMember(
  program: string,
  config: AgentConfig,
  address: string,
  log: Log,
): Promise<Running> {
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
