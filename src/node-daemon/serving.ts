import type { Transport } from '../client/transport.js';
import { codeOf, messageOf } from '../resources/errors.js';
import type { Endpoint } from '../runtime/listen.js';
import type { MutualTls } from '../runtime/pki.js';
import { assemble, type Running } from '../runtime/teardown.js';
import { serveProxy } from './proxy.js';
import { Replicas, type ReplicasOptions } from './replicas.js';
import { startWorker } from './worker.js';

interface ServingOptions extends ReplicasOptions {
  /** Of the proxy. */
  endpoint: Endpoint;
  tls: MutualTls;
  transport: Transport;
}

/** Lets calls reach this host's replicas. Without `proxyPort` no gateway can, and the host is to get none. */
export function startServing(
  options: ServingOptions,
): Promise<Running & { replicas: Replicas; proxyPort: number | undefined }> {
  return assemble(async (teardown) => {
    const replicas = teardown.add(new Replicas(options));
    const { endpoint, tls, transport, source, log } = options;
    let proxyPort: number | undefined;
    try {
      teardown.add(await serveProxy(endpoint, tls, replicas));
      proxyPort = endpoint.port;
    } catch (error) {
      // Its microVMs, and an appliance, do not need the port.
      if (codeOf(error) !== 'environment') throw error;
      log.error(
        { cause: messageOf(error) },
        'this host gets no replicas or tasks: free the port or set ports.proxy, and restart the daemon',
      );
    }
    teardown.add(startWorker({ transport, tls, slots: replicas, replicas: source, log }));
    return { replicas, proxyPort };
  });
}
