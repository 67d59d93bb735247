import type { Server } from '@grpc/grpc-js';
import type { Registry } from 'prom-client';
import type { BufferStreams } from '../jetstream/buffer-streams.js';
import { CallStore } from '../jetstream/call-store.js';
import { Notices } from '../jetstream/notices.js';
import type { Demand } from '../resources/invocation.js';
import { gauge } from '../runtime/metrics.js';
import { type Running, Teardown } from '../runtime/teardown.js';
import type { Notifier } from '../runtime/waiting.js';
import { AnswerRelay } from './answer-relay.js';
import { Attempts } from './attempts.js';
import { BufferLimits } from './buffer-limits.js';
import { CallLedger } from './call-ledger.js';
import { Dispatcher } from './dispatcher.js';
import type { StoredPath } from './paths.js';
import { QueueDepths } from './queue-depths.js';
import { StoredCallers } from './stored-callers.js';
import type { StoredMeans } from './stored-means.js';
import { Sweeper } from './sweeper.js';
import { WorkerService } from './worker-service.js';

interface StoredOptions extends Pick<StoredMeans, 'config' | 'view' | 'peers' | 'log'> {
  buffer: BufferStreams;
  metrics: Registry;
}

interface StoredService extends Running {
  path: StoredPath;
  /** The stored calls that have not ended and are not on the warm path, from all gateways. */
  depths(): Demand[];
  /** Fires at once when a call is stored at any gateway, and when `depths` has changed otherwise. */
  changed: Notifier;
  /** For the node port. */
  addWorkerService(server: Server): void;
  /** For the peer port. */
  peerHandlers: Record<string, (body: unknown) => Promise<object>>;
}

/** Starts an agent's part in the stored path. Stop it before the node port, so that running calls are given back. */
export function startStoredPath({ buffer, metrics, ...rest }: StoredOptions): StoredService {
  const teardown = new Teardown();
  const notices = new Notices(buffer.nats, rest.config.dc);
  let warnedUpTo = 0;
  const store = new CallStore(buffer, (seq) => {
    if (seq > warnedUpTo) rest.log.warn({ seq }, 'skipping a queue entry that cannot be read');
    warnedUpTo = Math.max(warnedUpTo, seq);
  });
  const means: StoredMeans = { ...rest, store, notices, signal: teardown.signal };
  const depths = new QueueDepths(means);
  const limits = new BufferLimits(means, depths);
  const ledger = new CallLedger(means, limits, metrics);
  const relay = new AnswerRelay(means);
  const attempts = new Attempts(means, ledger, limits, relay);
  const workers = new WorkerService(means, depths);
  const dispatcher = new Dispatcher(means, depths, workers, ledger, attempts);
  new Sweeper(means, depths, ledger, attempts);
  teardown.defer(async () => {
    await Promise.all([dispatcher.done, attempts.stop()]);
    workers.stop();
    buffer.close();
  });

  gauge(metrics, 'weft_stored_calls', 'Stored calls that have not ended, from all gateways', () =>
    depths.queues().reduce((sum, { calls }) => sum + calls, 0),
  );
  gauge(metrics, 'weft_stored_calls_running', 'Stored calls that this agent is running', () => attempts.size);
  gauge(metrics, 'weft_worker_hosts', 'Hosts that pull stored calls from this agent', () => workers.hosts);
  return {
    path: new StoredCallers(means, ledger, attempts, relay),
    depths: () => depths.demand(),
    changed: depths.changed,
    addWorkerService: (server) => workers.addTo(server),
    peerHandlers: { ...relay.handlers, ...attempts.handlers },
    stop: () => teardown.stop(),
  };
}
