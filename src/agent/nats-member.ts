import { join } from 'node:path';
import { hostPort } from '../resources/addressing.js';
import type { AgentConfig } from '../resources/config.js';
import { MiB, parseSize } from '../resources/quantity.js';
import { writeAtomic } from '../runtime/files.js';
import type { Endpoint } from '../runtime/listen.js';
import type { Log } from '../runtime/log.js';
import type { MutualTls } from '../runtime/pki.js';
import { supervise } from '../runtime/supervisor.js';
import type { Running } from '../runtime/teardown.js';
import { ownDc } from './addresses.js';
import { tlsFiles } from './own-certificate.js';

interface NatsServer extends Endpoint {
  /** Of its folder and files in `dataDir`. */
  name: string;
  clustered: boolean;
}

function natsConfig(config: AgentConfig, { name, address, port, clustered }: NatsServer): object {
  const { dc, dcs, dataDir, ports, nats } = config;
  const files = tlsFiles(config);
  const tls = { cert_file: files.cert, key_file: files.key, ca_file: files.ca, verify: true, timeout: 10 };
  const cluster = {
    name: 'weft',
    listen: hostPort(address, ports.natsPeer),
    advertise: hostPort(ownDc(config).address, ports.natsPeer),
    no_advertise: true,
    tls,
    routes: dcs.filter((peer) => peer.name !== dc).map((peer) => `tls://${hostPort(peer.address, ports.natsPeer)}`),
  };
  return {
    server_name: dc,
    listen: hostPort(address, port),
    tls,
    jetstream: { store_dir: join(dataDir, name), max_file_store: parseSize(nats.storage), max_memory_store: 16 * MiB },
    cluster: clustered ? cluster : undefined,
  };
}

/** Runs a NATS server, and starts it again whenever it ends. */
export async function startNatsServer(
  program: string,
  config: AgentConfig,
  server: NatsServer,
  { renewed }: MutualTls,
  log: Log,
): Promise<Running> {
  const { dataDir: dir } = config;
  const { name } = server;
  const file = join(dir, `${name}.conf`);
  await writeAtomic(file, `${JSON.stringify(natsConfig(config, server), null, 2)}\n`);
  const supervised = await supervise({
    name,
    dir,
    command: [program, '--config', file],
    env: { PATH: process.env.PATH },
    graceMs: 5000,
    onExit: (how) => log.error({ logFile: join(dir, `${name}.log`) }, `nats-server ${how}; starting it again`),
  });
  const stopFollowing = renewed?.listen(() => supervised.signal('SIGHUP'));
  return {
    stop: () => {
      stopFollowing?.();
      return supervised.stop();
    },
  };
}
