import { join } from 'node:path';
import type { Registry } from 'prom-client';
import { BlobStore } from '../jetstream/blob-store.js';
import { BufferStreams } from '../jetstream/buffer-streams.js';
import { Nats } from '../jetstream/connection.js';
import { countCopies } from '../jetstream/copies.js';
import type { AgentConfig } from '../resources/config.js';
import { messageOf } from '../resources/errors.js';
import { parseDuration, parseSize } from '../resources/quantity.js';
import type { Endpoint } from '../runtime/listen.js';
import type { Log } from '../runtime/log.js';
import { gauge } from '../runtime/metrics.js';
import type { MutualTls } from '../runtime/pki.js';
import { freeLoopbackPort } from '../runtime/port-check.js';
import { endSupervised } from '../runtime/supervisor.js';
import { assemble, type Running, Teardown } from '../runtime/teardown.js';
import { pause, startLoop } from '../runtime/waiting.js';
import { addressToReach } from './addresses.js';
import type { Disk } from './disk.js';
import { slownessOf } from './etcd-member.js';
import { GrowingBlobStore } from './growing-blob-store.js';
import { startNatsServer } from './nats-member.js';
import { arrangeStores, dropAloneStore, NATS, NATS_ALONE } from './nats-store.js';
import { syncNatsStore } from './nats-sync.js';

interface BlobOptions {
  program: string;
  config: AgentConfig;
  disk: Disk;
  tls: MutualTls;
  log: Log;
  metrics: Registry;
}

interface BlobService extends Running {
  blobs: BlobStore;
  buffer: BufferStreams;
  /**
   * Starts this DC's NATS server, if it has not been. That waits until the disk is known to belong: NATS would let
   * two blank servers, or one from another cluster, overrule the one that has the blobs.
   */
  serve(): void;
  /** How many DCs hold every blob. */
  copies(): number;
}

function connect({ config, tls }: BlobOptions, servers: Endpoint[]): Nats {
  return new Nats(
    servers,
    {
      ...tls,
      get cert() {
        return tls.cert;
      },
      servername: `api.${config.zone}`,
    },
    parseSize(config.nats.storage),
    servers.length === 1 || config.dc === config.dcs[0]?.name,
  );
}

/** Serves the store from the time of one DC on loopback, and removes it once its blobs are in the replicated one. */
async function startCarryOver(options: BlobOptions, replicated: Nats, teardown: Teardown): Promise<BlobStore> {
  const { program, config, disk, tls, log } = options;
  const old = teardown.add(new Teardown());
  const endpoint = await freeLoopbackPort();
  old.add(await startNatsServer(program, config, { ...endpoint, name: NATS_ALONE, clustered: false }, tls, log));
  const hasGrown = (): boolean => disk.state.voters.length === config.dcs.length;
  const blobs = new GrowingBlobStore(replicated, new BlobStore(old.add(connect(options, [endpoint]))), hasGrown);
  const pass = async (): Promise<void> => {
    if (!(await blobs.carryOver(old.signal))) return;
    await old.stop();
    await dropAloneStore(config.dataDir).catch((error) =>
      log.error({ cause: messageOf(error) }, 'cannot remove the old blobs'),
    );
    log.info('carried the blobs over to all three DCs');
  };
  const onError = (error: unknown): void => log.warn({ cause: messageOf(error) }, 'cannot carry the blobs over yet');
  startLoop(pass, { everyMs: 500, signal: old.signal, onError });
  return blobs;
}

export function startBlobService(options: BlobOptions): Promise<BlobService> {
  const { program, config, tls, log, metrics } = options;
  const { dc, dcs, dataDir, ports } = config;
  const endpointOf = (name: string): Endpoint => ({ address: addressToReach(config, name), port: ports.natsClient });
  return assemble(async (teardown) => {
    const { signal } = teardown;
    for (const name of [NATS, NATS_ALONE]) await endSupervised(dataDir, name, 5000);
    const growing = await arrangeStores(config);
    let server: Promise<Running | undefined> | undefined;
    teardown.defer(async () => (await server)?.stop());
    const serve = (): void => {
      if (signal.aborted) return;
      const own = { ...endpointOf(dc), name: NATS, clustered: dcs.length > 1 };
      server ??= startNatsServer(program, config, own, tls, log).catch((error) => {
        log.error({ cause: messageOf(error) }, 'cannot start nats-server');
        server = undefined;
        return undefined;
      });
    };
    if (dcs.length === 1) serve();
    const ownFirst = [dc, ...dcs.map(({ name }) => name).filter((name) => name !== dc)];
    const nats = teardown.add(connect(options, ownFirst.map(endpointOf)));
    const blobs = growing ? await startCarryOver(options, nats, teardown) : new BlobStore(nats);

    const buffer = new BufferStreams(nats, {
      queueMs: parseDuration(config.serving.queueTime),
      keepMs: parseDuration(config.serving.keepResults),
      slowness: slownessOf(config),
    });
    teardown.defer(() => buffer.close());

    let copies = 0;
    let synced = 0;
    gauge(metrics, 'weft_blob_copies', 'How many DCs hold every blob', () => copies);
    const pass = async (): Promise<void> => {
      if (!server) return;
      // Early, while all DCs are there. They do nothing once the streams exist.
      await buffer.prepare();
      await blobs.prepare();
      const counted = await countCopies(nats);
      if (counted > synced) await syncNatsStore(join(dataDir, NATS));
      synced = counted;
      copies = blobs instanceof GrowingBlobStore && !blobs.copied ? 1 : counted;
      if (copies === dcs.length) await pause(4000, signal);
    };
    const onError = (): void => {
      copies = 0;
    };
    startLoop(pass, { everyMs: 1000, signal, onError });
    return { blobs, buffer, serve, copies: () => copies };
  });
}
