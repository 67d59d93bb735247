import { Metadata, type Server, status } from '@grpc/grpc-js';
import { NotApplied } from '../raft-view/group-commit.js';
import type { Office } from '../raft-view/office.js';
import { applianceName } from '../resources/addressing.js';
import { archiveMethod, LEADER_TRAILER, sessionMethod, suppliesMethod } from '../rpc/contract.js';
import { callerOf, serveRpc } from '../rpc/transport.js';
import type { Running } from '../runtime/teardown.js';
import { refuse, type SessionCall } from './host-session.js';
import { Leader } from './leader.js';
import type { LeaderOptions } from './leader-options.js';
import { Lobby } from './lobby.js';
import { isRestoring, RESTORING } from './restore.js';
import { supplyHandlers } from './supplies.js';

export interface ControlOptions extends LeaderOptions {
  address: string;
  office: Office;
  /** The DC to send hosts to, while this agent does not lead. */
  leaderElsewhere(): string | undefined;
  /** Each adds a service for hosts to the node port. */
  nodeServices?: ((server: Server) => void)[];
}

export interface Control extends Running {
  /** Admits a write here, or fails as not applied if this agent does not lead. */
  write: Leader['write'];
}

/** Runs a Leader whenever this agent is in office, and hands it the writes and the hosts that call. */
export async function startControl(options: ControlOptions): Promise<Control> {
  const { address, config, pki, office, view, leaderElsewhere } = options;
  let latest = office.term && new Leader(office.term, options);
  office.taken.listen((term) => {
    latest = new Leader(term, options);
  });
  const inOffice = (): Leader | undefined => (latest?.term.signal.aborted ? undefined : latest);

  const begin = (call: SessionCall): void => {
    const leader = inOffice();
    const caller = leader && callerOf(call);
    if (!leader) {
      const hint = new Metadata();
      const dc = leaderElsewhere();
      if (dc) hint.set(LEADER_TRAILER, applianceName(dc, config.zone));
      refuse(call, status.UNAVAILABLE, 'this appliance does not lead', hint);
    } else if (isRestoring(view)) {
      refuse(call, status.UNAVAILABLE, RESTORING);
    } else if (caller && view.get('hosts', caller.name)?.row.internal.keyHash === caller.keyHash) {
      leader.attach(call, caller.name, caller.keyHash);
    } else {
      refuse(
        call,
        status.PERMISSION_DENIED,
        'the cluster does not know this certificate: the host was removed, or joined anew',
      );
    }
  };
  const lobby = new Lobby(begin);
  const hasLeases = (call: SessionCall): boolean =>
    view.bytesOf('microvms', 'leasedOn', String(call.getAuthContext()?.sslPeerCertificate?.subject.CN)) > 0;
  const session = (call: SessionCall): void => (inOffice() ? lobby.enter(call, hasLeases(call)) : begin(call));
  const endpoint = { address, port: config.ports.node };
  const tls = {
    ...pki.tls,
    ca: pki.hostsCa.cert,
    get cert() {
      return pki.tls.cert;
    },
  };
  const { stop } = await serveRpc('the node service', endpoint, tls, (server) => {
    server.addService(
      { session: sessionMethod, supplies: suppliesMethod, archive: archiveMethod },
      { session, ...supplyHandlers(view, pki.keyring, options.blobs) },
    );
    for (const add of options.nodeServices ?? []) add(server);
  });
  return {
    stop,
    write: (request, signal) =>
      inOffice()?.write(request, signal) ?? Promise.reject(new NotApplied('this appliance does not lead')),
  };
}
