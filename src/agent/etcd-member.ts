import { join } from 'node:path';
import { etcdLimits } from '../raft-view/group-commit.js';
import { fileLimitFor } from '../raft-view/upkeep.js';
import { hostPort } from '../resources/addressing.js';
import type { AgentConfig } from '../resources/config.js';
import { parseDuration, parseSize } from '../resources/quantity.js';
import type { Log } from '../runtime/log.js';
import { checkPort } from '../runtime/port-check.js';
import { endSupervised, type Supervision, supervise } from '../runtime/supervisor.js';
import type { Running } from '../runtime/teardown.js';
import { ownDc } from './addresses.js';
import { tlsFiles } from './own-certificate.js';

const GRACE_MS = 5000;

/** How etcd finds its cluster. Once it has data, it goes by that alone. */
export interface EtcdStart extends Partial<Pick<Supervision, 'isHeld' | 'onExit'>> {
  state: 'new' | 'existing';
  /** The peer URL of each member, by name. */
  urls: ReadonlyMap<string, string>;
  token?: string;
}

function url(host: string, port: number): string {
  return `https://${hostPort(host, port)}`;
}

export function peerUrls({ dcs, ports }: AgentConfig): Map<string, string> {
  return new Map(dcs.map(({ name, address }) => [name, url(address, ports.etcdPeer)]));
}

export function initialCluster(urls: EtcdStart['urls']): string {
  return [...urls]
    .map((member) => member.join('='))
    .sort()
    .join(',');
}

/** How many times longer than usual the agent's own waits are. They follow the election timeout. */
export function slownessOf({ etcd }: AgentConfig): number {
  return Math.max(1, parseDuration(etcd.election) / 1000);
}

function asFounder(config: AgentConfig): EtcdStart {
  return { state: 'new', urls: peerUrls(config) };
}

/** bench/failover.js runs a bare etcd with the same. */
export function etcdArgs(config: AgentConfig, address: string, start = asFounder(config)): string[] {
  const { dc, dataDir, ports, etcd } = config;
  const advertised = ownDc(config).address;
  // etcd reads these anew for each connection, so it follows a renewal.
  const files = tlsFiles(config);

  const tls = (prefix: string): Record<string, string | boolean> => ({
    [`${prefix}cert-file`]: files.cert,
    [`${prefix}key-file`]: files.key,
    [`${prefix}trusted-ca-file`]: files.ca,
    [`${prefix}client-cert-auth`]: true,
  });
  const flags = {
    name: dc,
    'data-dir': join(dataDir, 'etcd'),
    'listen-client-urls': url(address, ports.etcdClient),
    'advertise-client-urls': url(advertised, ports.etcdClient),
    'listen-peer-urls': url(address, ports.etcdPeer),
    'initial-advertise-peer-urls': url(advertised, ports.etcdPeer),
    'initial-cluster': initialCluster(start.urls),
    'initial-cluster-state': start.state,
    'initial-cluster-token': start.token ?? 'weft',
    ...tls(''),
    ...tls('peer-'),
    'heartbeat-interval': parseDuration(etcd.heartbeat),
    'election-timeout': parseDuration(etcd.election),
    // A member that comes back from a partition must not unseat a healthy leader.
    'pre-vote': true,
    'quota-backend-bytes': fileLimitFor(parseSize(etcd.quota)),
    'auto-compaction-retention': '10m',
    'max-txn-ops': etcdLimits.operations,
    'max-request-bytes': etcdLimits.requestBytes,
    // The Raft log is in memory until a snapshot, and the default is 100,000 entries.
    'snapshot-count': 5000,
    'enable-grpc-gateway': false,
    logger: 'zap',
    'log-level': 'warn',
  };
  return Object.entries(flags).map(([flag, value]) => `--${flag}=${value}`);
}

/** Ends what a killed agent left running, and throws if etcd's ports are not free. */
export async function clearWayForEtcd({ dataDir, ports }: AgentConfig, address: string): Promise<void> {
  await endSupervised(dataDir, 'etcd', GRACE_MS);
  for (const port of [ports.etcdClient, ports.etcdPeer]) await checkPort('etcd', { address, port });
}

/** Runs this appliance's etcd member, and starts it again whenever it ends. */
export function startEtcdMember(
  program: string,
  config: AgentConfig,
  address: string,
  log: Log,
  start = asFounder(config),
): Promise<Running> {
  const { dataDir: dir } = config;
  return supervise({
    name: 'etcd',
    dir,
    command: [program, ...etcdArgs(config, address, start)],
    // ETCD_* variables would clash with the flags, and proxy variables would divert traffic between members.
    env: { PATH: process.env.PATH },
    graceMs: GRACE_MS,
    isHeld: start.isHeld,
    onExit: (how) => {
      log.error({ logFile: join(dir, 'etcd.log') }, `etcd ${how}; starting it again`);
      start.onExit?.(how);
    },
  });
}
