import { startControl } from '../control/control.js';
import { startDnsServer } from '../dns-server/server.js';
import { gatewaysIn } from '../dns-server/zone.js';
import { servePeers } from '../gateway/peer-server.js';
import { Peers } from '../gateway/peers.js';
import { startGateway } from '../gateway/server.js';
import { createWritePath } from '../gateway/write-path.js';
import { startRemotes } from '../inference/remotes.js';
import { Journal } from '../journal/journal.js';
import { Etcd } from '../raft-view/etcd.js';
import { Office } from '../raft-view/office.js';
import { Replica } from '../raft-view/replica.js';
import { startRescue } from '../raft-view/rescue.js';
import { startUpkeep } from '../raft-view/upkeep.js';
import { View } from '../raft-view/view.js';
import { applianceName } from '../resources/addressing.js';
import { type AgentConfig, addressesOf } from '../resources/config.js';
import { parseSize } from '../resources/quantity.js';
import { lockFolder } from '../runtime/file-lock.js';
import type { Log } from '../runtime/log.js';
import { createRegistry, serveMetrics } from '../runtime/metrics.js';
import { assemble, type Running } from '../runtime/teardown.js';
import { pause } from '../runtime/waiting.js';
import { addressToReach, listenAddresses } from './addresses.js';
import { startBlobService } from './blob-service.js';
import { Disk } from './disk.js';
import { drain } from './drain.js';
import { clearWayForEtcd, slownessOf } from './etcd-member.js';
import { Membership } from './membership.js';
import { OpenCalls } from './open-calls.js';
import { openAgentPki } from './own-certificate.js';
import { startRequestPath } from './request-path.js';
import { sponsorHandlers } from './sponsor.js';
import { describeState } from './state-metrics.js';
import { startUsage } from './usage-service.js';

export interface Agent extends Running {
  /** Rejects if the appliance cannot go on. */
  failed: Promise<void>;
  /** Leaves the cluster in order, ahead of `stop`. It takes up to `drainTime` and a few seconds. */
  drain(): Promise<void>;
}

/** Starts one appliance. It returns once all its ports are open, which may be long before there is a quorum. */
export function startAgent(
  config: AgentConfig,
  tools: Record<'etcd' | 'nats' | 'skopeo', string> & { findHelm(): Promise<string> },
  log: Log,
): Promise<Agent> {
  const { dc, dcs, zone, ports } = config;
  const addressesIn = (name: string): string[] => dcs.filter((each) => each.name === name).flatMap(addressesOf);
  const addresses = listenAddresses(config);
  const address = addressToReach(config, dc);
  const rank = dcs.findIndex(({ name }) => name === dc);
  return assemble(async (teardown) => {
    const { signal } = teardown;

    // Taking the lock writes a file, and a folder that is refused must stay as it is.
    await Disk.read(config);
    teardown.add(await lockFolder(config.dataDir, 'weft agent'));
    await clearWayForEtcd(config, address);
    const disk = await Disk.read(config);
    const { pki } = teardown.add(await openAgentPki(config, log));
    await disk.save();
    const metrics = createRegistry();
    const { blobs, buffer, serve, copies } = teardown.add(
      await startBlobService({ program: tools.nats, config, disk, tls: pki.tls, log, metrics }),
    );

    const connectTo = (name: string): Etcd =>
      new Etcd({ address: addressToReach(config, name), port: ports.etcdClient }, applianceName(name, zone), pki.tls);
    const etcd = connectTo(dc);
    teardown.defer(() => etcd.close());
    // A client drops its connection on some errors. One for a refused change of members must not take the writes with it.
    const admin = connectTo(dc);
    teardown.defer(() => admin.close());
    const slowness = slownessOf(config);
    const replica = new Replica(etcd, log, signal, new View(slowness));
    replica.done.catch(() => {});
    const { view } = replica;
    const office = new Office({ dc, replica, log, metrics, signal });
    teardown.defer(() => office.done);
    const peers = teardown.add(new Peers(config, pki.tls, view, office));
    const membership = new Membership({
      program: tools.etcd,
      config,
      disk,
      etcd: admin,
      view,
      peers,
      onBelonging: serve,
      log,
      signal,
    });
    const membershipOver = membership.done.catch(() => {});
    teardown.defer(() => membershipOver);
    startUpkeep({
      etcd,
      view,
      quotaBytes: parseSize(config.etcd.quota),
      rank,
      members: dcs.length,
      log,
      metrics,
      signal,
    });
    if (dcs.length > 1)
      startRescue({
        dc,
        rank,
        slowness,
        etcd,
        connectTo,
        anyoneLeads: () => office.term !== undefined || dcs.some(({ name }) => peers.healthOf(name)?.leading),
        troubleOf: (name) => peers.troubleOf(name),
        log,
        signal,
      });

    // So that the first DNS answers already name the peers that are ready, and not this agent.
    await Promise.race([peers.probeAll(), pause(500)]);
    const appliances = () =>
      dcs.map(({ name }) => ({ dc: name, addresses: addressesIn(name), healthy: peers.isHealthy(name) }));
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
    const requests = teardown.add(startRequestPath({ config, pki, view, peers, buffer, log, metrics }));
    const journal = new Journal({ config, view, peers, queues: requests.queues, signal });
    const remotes = teardown.add(await startRemotes({ config, pki, view, log }));
    const control = teardown.add(
      await startControl({
        address,
        config,
        pki,
        office,
        view,
        blobs,
        backlog: requests.backlog,
        remotes,
        nodeServices: [requests.addWorkerService],
        log,
        leaderElsewhere: () => peers.leader,
      }),
    );
    // Before the node port closes, so that the stored calls that run here are given back.
    teardown.add(requests);
    const calls = teardown.add(new OpenCalls([ports.gateway, ports.peer]));
    const sponsor = sponsorHandlers({ config, etcd: admin, view, peers, standing: () => membership.standing(), log });
    teardown.add(
      await servePeers(
        { address, port: ports.peer },
        pki.tls,
        peers,
        control.write,
        {
          ...sponsor,
          ...requests.peerHandlers,
          ...journal.peerHandlers,
        },
        log,
      ),
    );
    const write = createWritePath(dc, view, peers, control.write);
    const metering = teardown.add(await startUsage({ config, view, write, counts: journal.counts, log, metrics }));
    teardown.add(
      await startGateway(
        {
          config,
          pki,
          replica,
          view,
          write,
          blobs,
          journal,
          tools,
          paths: requests.paths,
          models: { remotes, metering },
          cluster: () => ({
            ...peers.describe(),
            srv: gatewaysIn({ name: zone, gatewayPort: ports.gateway, appliances: appliances() }),
            blobCopies: copies(),
          }),
        },
        addresses,
        log,
        metrics,
      ),
    );
    describeState(metrics, { config, view, office, peers, tls: pki.tls });
    teardown.add(await serveMetrics(metrics, { address, port: ports.metrics }));
    peers.phase = 'serving';
    log.info({ addresses }, 'listening');
    const failed = Promise.race([replica.done, membership.done]);
    failed.catch(() => {});
    return { failed, drain: () => drain({ config, etcd: admin, office, peers, calls, log, signal }) };
  });
}
