import { Metadata, status } from '@grpc/grpc-js';
import type { Office } from '../raft-view/office.js';
import { applianceName } from '../resources/names.js';
import { LEADER_TRAILER, sessionMethod } from '../rpc/contract.js';
import { callerOf, serveRpc } from '../rpc/transport.js';
import type { Endpoint } from '../runtime/listen.js';
import type { AgentPki } from '../runtime/pki.js';
import type { Running } from '../runtime/teardown.js';
import { refuse, type SessionCall } from './host-session.js';
import { Leader, type LeaderOptions } from './leader.js';

export interface NodeServiceOptions extends LeaderOptions {
  endpoint: Endpoint;
  zone: string;
  pki: AgentPki;
  office: Office;
}

/** Runs the controllers whenever this agent is in office, and hands them the hosts that call. */
export async function startControl(options: NodeServiceOptions): Promise<Running> {
  const { endpoint, pki, office, view, zone } = options;
  let leader = office.term && new Leader(office.term, options);
  office.taken.listen((term) => {
    leader = new Leader(term, options);
  });

  const session = (call: SessionCall): void => {
    const caller = callerOf(call);
    if (!leader || leader.term.signal.aborted) {
      const hint = new Metadata();
      if (office.holder && view.fresh) hint.set(LEADER_TRAILER, applianceName(office.holder, zone));
      refuse(call, status.UNAVAILABLE, 'this appliance does not lead', hint);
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
  const tls = { ...pki.tls, ca: pki.hostsCa.cert };
  return serveRpc('the node service', endpoint, tls, (server) =>
    server.addService({ session: sessionMethod }, { session }),
  );
}
