// Chooses the guests' network, and keeps a bridge in step with the cluster.

import { lookup, Resolver } from 'node:dns/promises';
import { isIPv4 } from 'node:net';
import { Discovery } from '../client/discovery.js';
import { DEFAULT_ZONE, isLoopback } from '../resources/addressing.js';
import { defaultPorts, type NodeConfig } from '../resources/config.js';
import { splitDnsServer } from '../resources/dns-servers.js';
import { codeOf, messageOf, WeftError } from '../resources/errors.js';
import { isReserved } from '../resources/ipv4.js';
import type { Endpoint } from '../runtime/listen.js';
import type { Log } from '../runtime/log.js';
import type { Teardown } from '../runtime/teardown.js';
import { startLoop } from '../runtime/waiting.js';
import { gatewayOf, liveLeases } from '../vmm/address-lease.js';
import { BridgeNetwork } from '../vmm/bridge-network.js';
import { isRoot } from '../vmm/confinement.js';
import { startDnsRelay } from '../vmm/dns-relay.js';
import type { GuestNetwork } from '../vmm/guest-network.js';
import type { VmmTools } from '../vmm/tools.js';
import { userNetwork } from '../vmm/user-network.js';

const UPKEEP_EVERY_MS = 5000;
const GATEWAYS_EVERY_MS = 2000;

export function chooseNetworkMode(
  { network, address }: Pick<NodeConfig, 'network' | 'address'>,
  root: boolean,
): 'bridge' | 'user' {
  let obstacle: string | undefined;
  if (!root) obstacle = 'the node daemon is not root';
  else if (isLoopback(address)) obstacle = `a bridge cannot publish ports on the loopback address ${address}`;
  if (network.mode === 'bridge' && obstacle)
    throw new WeftError('environment', `network.mode is bridge, but ${obstacle}: set it to user`);
  const mode = network.mode === 'user' || obstacle ? 'user' : 'bridge';
  if (mode === 'bridge' && network.egress === false)
    throw new WeftError(
      'invalid',
      'network.egress is for user mode, and this host uses a bridge: deny 0.0.0.0/0 instead',
    );
  const unmet = (['allow', 'deny', 'dnsServers'] as const).find((field) => network[field]?.length);
  if (mode === 'user' && unmet)
    throw new WeftError(
      'invalid',
      `network.${unmet} needs a bridge, and this host uses user mode${obstacle ? `, because ${obstacle}` : ''}`,
    );
  return mode;
}

/** Who answers a guest's question. The cluster's zone is asked where the node itself finds it. */
export function dnsServersFor(
  name: string,
  config: Pick<NodeConfig, 'network' | 'zone' | 'dnsServers' | 'servers'>,
  found: { resolvers: readonly string[]; appliances: readonly string[] },
): Endpoint[] {
  const inZone = `.${name}`.endsWith(`.${config.zone ?? DEFAULT_ZONE}`);
  if (!inZone) return (config.network.dnsServers ?? found.resolvers).map(splitDnsServer);
  if (config.dnsServers || !config.servers) return (config.dnsServers ?? found.resolvers).map(splitDnsServer);
  return found.appliances.map((address) => ({ address, port: defaultPorts.dns }));
}

/** Guests have no IPv6, and a DNS answer must not open a link-local address to them. */
async function findGateways(discovery: Discovery): Promise<Endpoint[]> {
  const each = (await discovery.targets()).map(async ({ address, port }) => {
    const answers = await lookup(address, { all: true }).catch((error) =>
      codeOf(error) === 'ENOTFOUND' ? [] : Promise.reject(error),
    );
    return answers.map((answer) => ({ address: answer.address, port }));
  });
  return (await Promise.all(each)).flat().filter(({ address }) => isIPv4(address) && !isReserved(`${address}/32`));
}

export async function startNetwork(
  config: NodeConfig,
  nodeDir: string,
  tools: VmmTools,
  log: Log,
  teardown: Teardown,
): Promise<GuestNetwork> {
  const { name: host, address, network, servers, zone, dnsServers } = config;
  const mode = chooseNetworkMode(config, isRoot());
  log.info({ mode }, `guests use ${mode} networking`);
  if (mode === 'user') {
    await liveLeases(nodeDir, undefined);
    return userNetwork(address, network.egress);
  }

  const bridge = await BridgeNetwork.open({
    nodeDir,
    host,
    address,
    config: network,
    publishedPorts: config.publishedPorts,
    tools,
  });
  // A new resolver reads resolv.conf anew.
  let resolvers = new Resolver().getServers();
  teardown.add(
    await startDnsRelay(
      { address: gatewayOf(network.subnet), port: defaultPorts.dns },
      (name) => dnsServersFor(name, config, { resolvers, appliances: bridge.appliances }),
      (guest) => bridge.projectOf(guest),
    ),
  );
  const discovery = new Discovery({ servers, zone, dnsServers });
  const every = (what: string, pass: () => Promise<void>, everyMs = UPKEEP_EVERY_MS): void => {
    const onError = (error: unknown): void => log.error({ cause: messageOf(error) }, `cannot ${what}`);
    const loop = startLoop(pass, { everyMs, signal: teardown.signal, onError });
    teardown.defer(() => loop.done);
  };
  every("keep up the guests' firewall", async () => {
    resolvers = new Resolver().getServers();
    if (await bridge.mend()) log.warn("another program removed the guests' firewall, which is now back");
  });
  const refresh = async (): Promise<void> => {
    // The uplink says so when the cluster cannot be found. Until then the last gateways stand.
    const gateways = await findGateways(discovery).catch(() => []);
    if (gateways.length > 0) await bridge.setGateways(gateways);
  };
  every('open the way to the gateways', refresh, GATEWAYS_EVERY_MS);
  return bridge;
}
