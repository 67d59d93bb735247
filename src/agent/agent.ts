import type { Registry } from 'prom-client';
import { startControl } from '../control/control.js';
import { startDnsServer } from '../dns-server/server.js';
import { servePeers } from '../gateway/peer-server.js';
import { Peers } from '../gateway/peers.js';
import { startGateway } from '../gateway/server.js';
import { createWritePath } from '../gateway/write-path.js';
import { BlobStore } from '../jetstream/blob-store.js';
import { Nats } from '../jetstream/connection.js';
import { Etcd } from '../raft-view/etcd.js';
import { Office } from '../raft-view/office.js';
import { Replica } from '../raft-view/replica.js';
import { startRescue } from '../raft-view/rescue.js';
import { startUpkeep } from '../raft-view/upkeep.js';
import type { View } from '../raft-view/view.js';
import { type AgentConfig, addressesOf } from '../resources/config.js';
import { applianceName } from '../resources/names.js';
import { parseSize } from '../resources/quantity.js';
import { expiryOf } from '../runtime/certificates.js';
import { lockFolder } from '../runtime/file-lock.js';
import type { Log } from '../runtime/log.js';
import { census, createRegistry, gauge, serveMetrics } from '../runtime/metrics.js';
import { assemble, type Running } from '../runtime/teardown.js';
import { startLoop } from '../runtime/waiting.js';
import { addressToReach, listenAddresses } from './addresses.js';
import { startEtcdMember } from './etcd-member.js';
import { startNatsMember } from './nats-member.js';
import { openAgentPki } from './own-certificate.js';

export interface Agent extends Running {
  /** Rejects if the appliance cannot go on. */
  failed: Promise<void>;
}

function describeState(metrics: Registry, view: View, office: Office, peers: Peers): void {
  gauge(metrics, 'weft_leader', '1 while this agent takes the writes', () => (office.term ? 1 : 0));
  gauge(metrics, 'weft_view_age_seconds', 'Time since a quorum confirmed the view', () => view.ageMs / 1000);
  gauge(metrics, 'weft_view_revision', 'The revision of the view', () => view.revision);
  gauge(metrics, 'weft_store_bytes', 'What counts against etcd.quota', () => view.bytes);
  gauge(
    metrics,
    'weft_healthy_appliances',
    'As this agent sees them',
    () => peers.describe().members.filter(({ healthy }) => healthy).length,
  );
  census(metrics, 'weft_microvms', 'MicroVMs by phase', 'phase', () =>
    view.all('microvms').map(({ row }) => row.status.phase),
  );
  census(metrics, 'weft_hosts', 'Hosts by phase', 'phase', () => view.all('hosts').map(({ row }) => row.status.phase));
}

/** Starts one appliance. It returns once all its ports are open, which may be long before there is a quorum. */
export function startAgent(
  config: AgentConfig,
  tools: Record<'etcd' | 'nats' | 'skopeo', string>,
  log: Log,
): Promise<Agent> {
  const { dc, dcs, zone, ports } = config;
  const addressesIn = (name: string): string[] => dcs.filter((each) => each.name === name).flatMap(addressesOf);
  const addresses = listenAddresses(config);
  const address = addressToReach(config, dc);
  const rank = dcs.findIndex(({ name }) => name === dc);
  return assemble(async (teardown) => {
    const { signal } = teardown;

    teardown.add(await lockFolder(config.dataDir, 'weft agent'));
    const { pki } = teardown.add(await openAgentPki(config, log));
    teardown.add(await startEtcdMember(tools.etcd, config, address, log));
    const natsServer = teardown.add(await startNatsMember(tools.nats, config, address, log));
    pki.tls.renewed?.listen(() => natsServer.signal('SIGHUP'));
    const ownFirst = [address, ...dcs.filter(({ name }) => name !== dc).map((peer) => peer.address)];
    const blobs = new BlobStore(
      teardown.add(
        new Nats(
          ownFirst.map((each) => ({ address: each, port: ports.natsClient })),
          {
            ...pki.tls,
            get cert() {
              return pki.tls.cert;
            },
            servername: `api.${zone}`,
          },
        ),
      ),
    );
    // Early, while all DCs are there. It does nothing once the bucket exists.
    startLoop(() => blobs.prepare(), { everyMs: 1000, signal, onError: () => {} });

    const metrics = createRegistry();
    const connectTo = (name: string): Etcd =>
      new Etcd({ address: addressToReach(config, name), port: ports.etcdClient }, applianceName(name, zone), pki.tls);
    const etcd = connectTo(dc);
    teardown.defer(() => etcd.close());
    const replica = new Replica(etcd, log, signal);
    replica.done.catch(() => {});
    const { view } = replica;
    const office = new Office({ dc, replica, log, metrics, signal });
    teardown.defer(() => office.done);
    const peers = teardown.add(new Peers(config, pki.tls, view, office));
    startUpkeep({ etcd, quotaBytes: parseSize(config.etcd.quota), rank, members: dcs.length, log, signal });
    if (dcs.length > 1)
      startRescue({
        dc,
        rank,
        etcd,
        connectTo,
        troubleOf: (name) => peers.troubleOf(name),
        log,
        signal,
      });

    // Without a quorum this agent cannot tell whether it or the others are lost, so it vouches for none.
    const appliances = () =>
      dcs.map(({ name }) => ({ dc: name, addresses: addressesIn(name), healthy: view.fresh && peers.isHealthy(name) }));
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
    const control = teardown.add(
      await startControl({ address, config, pki, office, view, blobs, log, leaderElsewhere: () => peers.leader }),
    );
    teardown.add(await servePeers({ address, port: ports.peer }, pki.tls, peers, control.write));
    const write = createWritePath(dc, view, peers, control.write);
    teardown.add(
      await startGateway(
        { config, pki, replica, view, write, blobs, tools, cluster: () => peers.describe() },
        addresses,
        log,
        metrics,
      ),
    );
    describeState(metrics, view, office, peers);
    gauge(
      metrics,
      'weft_certificate_expiry_timestamp_seconds',
      "When the agent's certificate ends",
      () => expiryOf(pki.tls.cert) / 1000,
    );
    teardown.add(await serveMetrics(metrics, { address, port: ports.metrics }));
    log.info({ addresses }, 'listening');
    return { failed: replica.done };
  });
}
