import type { Server } from '@grpc/grpc-js';
import type { Registry } from 'prom-client';
import type { Backlog } from '../control/leader-options.js';
import type { PeerHandlers } from '../gateway/peer-server.js';
import type { Peers } from '../gateway/peers.js';
import type { BufferStreams } from '../jetstream/buffer-streams.js';
import type { JournalOptions } from '../journal/journal.js';
import type { View } from '../raft-view/view.js';
import type { AgentConfig } from '../resources/config.js';
import type { Log } from '../runtime/log.js';
import type { AgentPki } from '../runtime/pki.js';
import { type Running, Teardown } from '../runtime/teardown.js';
import { ClusterBacklog, WAITING_ROUTE } from '../serving/backlog.js';
import type { EnginePath, StoredPath, WarmPath } from '../serving/paths.js';
import { startStoredPath } from '../serving/stored-path.js';
import { WarmCalls } from '../serving/warm-calls.js';

interface RequestPathOptions {
  config: AgentConfig;
  pki: AgentPki;
  view: View;
  peers: Peers;
  buffer: BufferStreams;
  log: Log;
  metrics: Registry;
}

interface RequestPath extends Running {
  paths: { warm: WarmPath & EnginePath; stored: StoredPath };
  backlog: Backlog;
  queues: JournalOptions['queues'];
  addWorkerService(server: Server): void;
  peerHandlers: PeerHandlers;
}

/** Both ways to a replica, and what the leader's autoscaler is told of them. */
export function startRequestPath(options: RequestPathOptions): RequestPath {
  const { config, view, peers } = options;
  const { dc } = config;
  const teardown = new Teardown();
  const { signal } = teardown;
  const warm = teardown.add(new WarmCalls(options));
  const stored = teardown.add(startStoredPath(options));
  const backlog = new ClusterBacklog({
    dc,
    stored: { changed: stored.changed, read: stored.depths },
    waiting: { changed: warm.grew, read: () => warm.waiting() },
    slowness: view.slowness,
    tellLeader: async (news, timeoutMs) => {
      const { leader = dc } = peers;
      if (leader !== dc) await peers.ask(leader, WAITING_ROUTE, news, timeoutMs, signal);
    },
    signal,
  });
  return {
    paths: { warm, stored: stored.path },
    backlog,
    queues: { waiting: () => warm.waiting('waiting'), stored: stored.depths },
    addWorkerService: stored.addWorkerService,
    peerHandlers: { ...stored.peerHandlers, [WAITING_ROUTE]: backlog.hear },
    stop: () => teardown.stop(),
  };
}
