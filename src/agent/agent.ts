import { startControl } from '../control/node-service.js';
import { startDnsServer } from '../dns-server/server.js';
import { startGateway } from '../gateway/server.js';
import { createWritePath } from '../gateway/write-path.js';
import { Etcd } from '../raft-view/etcd.js';
import { Office } from '../raft-view/office.js';
import { Replica } from '../raft-view/replica.js';
import { type AgentConfig, addressesOf } from '../resources/config.js';
import type { Cluster } from '../resources/messages.js';
import { applianceName } from '../resources/names.js';
import { parseDuration } from '../resources/quantity.js';
import { lockFolder } from '../runtime/file-lock.js';
import type { Log } from '../runtime/log.js';
import { census, createRegistry, gauge, serveMetrics } from '../runtime/metrics.js';
import { readAgentPki } from '../runtime/pki.js';
import { assemble, type Running } from '../runtime/teardown.js';
import { startEtcdMember } from './etcd-member.js';

export interface Agent extends Running {
  /** Rejects if the appliance cannot go on. */
  failed: Promise<void>;
}

/** Starts one appliance. It returns once all its ports are open, which may be long before there is a quorum. */
export function startAgent(config: AgentConfig, tools: { etcd: string }, log: Log): Promise<Agent> {
  const { dc, dcs, zone, ports } = config;
  const addresses = dcs.filter(({ name }) => name === dc).flatMap(addressesOf);
  const [address = ''] = addresses;
  return assemble(async (teardown) => {
    const { signal } = teardown;
    const pki = await readAgentPki(config.pkiDir);
    teardown.add(await lockFolder(config.dataDir, 'weft agent'));
    teardown.add(await startEtcdMember(tools.etcd, config, address, log));

    const metrics = createRegistry();
    const etcd = new Etcd({ address, port: ports.etcdClient }, applianceName(dc, zone), pki.tls);
    teardown.defer(() => etcd.close());
    const replica = new Replica(etcd, log, signal);
    replica.done.catch(() => {});
    const { view } = replica;
    const office = new Office({ dc, replica, log, metrics, signal });
    teardown.defer(() => office.done);

    const cluster = (): Cluster => ({
      leader: (view.fresh && office.holder) || null,
      members: dcs.map(({ name }) => ({ name, healthy: name === dc && view.fresh })),
    });
    const appliances = () =>
      dcs.map((each) => ({ dc: each.name, addresses: addressesOf(each), healthy: each.name === dc && view.fresh }));
    teardown.add(
      await startDnsServer({
        addresses,
        port: ports.dns,
        zone,
        gatewayPort: ports.gateway,
        appliances,
        view,
        log,
        metrics,
      }),
    );
    const hostTimeoutMs = parseDuration(config.hostTimeout);
    teardown.add(
      await startControl({ endpoint: { address, port: ports.node }, zone, pki, office, view, log, hostTimeoutMs }),
    );
    const write = createWritePath(office, pki.keyring);
    teardown.add(await startGateway({ config, pki, replica, view, write, cluster }, addresses, log, metrics));

    gauge(metrics, 'weft_leader', '1 while this agent takes the writes', () => (office.term ? 1 : 0));
    gauge(metrics, 'weft_view_age_seconds', 'Time since a quorum confirmed the view', () => view.ageMs / 1000);
    gauge(metrics, 'weft_view_revision', 'The revision of the view', () => view.revision);
    census(metrics, 'weft_microvms', 'MicroVMs by phase', 'phase', () =>
      view.all('microvms').map(({ row }) => row.status.phase),
    );
    census(metrics, 'weft_hosts', 'Hosts by phase', 'phase', () =>
      view.all('hosts').map(({ row }) => row.status.phase),
    );
    teardown.add(await serveMetrics(metrics, { address, port: ports.metrics }));
    log.info({ addresses }, 'listening');
    return { failed: replica.done };
  });
}
