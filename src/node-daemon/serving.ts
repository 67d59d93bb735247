import type { Transport } from '../client/transport.js';
import type { Endpoint } from '../runtime/listen.js';
import type { MutualTls } from '../runtime/pki.js';
import { assemble, type Running } from '../runtime/teardown.js';
import { serveProxy } from './proxy.js';
import { Replicas, type ReplicasOptions } from './replicas.js';
import { startWorker } from './worker.js';

export interface ServingOptions extends ReplicasOptions {
  /** Of the proxy. */
  endpoint: Endpoint;
  tls: MutualTls;
  transport: Transport;
}

/** Lets calls reach this host's replicas. */
export function startServing(options: ServingOptions): Promise<Running & { replicas: Replicas }> {
  return assemble(async (teardown) => {
    const replicas = teardown.add(new Replicas(options));
    const { endpoint, tls, transport, source, log } = options;
    teardown.add(await serveProxy(endpoint, tls, replicas));
    teardown.add(startWorker({ transport, tls, slots: replicas, replicas: source, log }));
    return { replicas };
  });
}
