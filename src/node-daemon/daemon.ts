import { join } from 'node:path';
import { ApplianceKeeper } from '../appliance-keeper/keeper.js';
import type { Releases } from '../appliance-keeper/releases.js';
import { applianceHandlers } from '../appliance-keeper/service.js';
import { Transport } from '../client/transport.js';
import { ImageCache } from '../oci/image-cache.js';
import type { NodeConfig } from '../resources/config.js';
import { messageOf } from '../resources/errors.js';
import { parseDuration, parseSize } from '../resources/quantity.js';
import { expiryOf } from '../runtime/certificates.js';
import { lockFolder } from '../runtime/file-lock.js';
import { readRequired } from '../runtime/files.js';
import type { Log } from '../runtime/log.js';
import { census, createRegistry, gauge, serveMetrics } from '../runtime/metrics.js';
import { Outbound } from '../runtime/outbound.js';
import type { MutualTls } from '../runtime/pki.js';
import { assemble, type Running, type Teardown } from '../runtime/teardown.js';
import { startLoop } from '../runtime/waiting.js';
import { chooseAccelerator } from '../vmm/accelerator.js';
import { prepareBootFiles } from '../vmm/boot-files.js';
import { Confinement, isRoot } from '../vmm/confinement.js';
import type { Machine } from '../vmm/launch.js';
import { Passthrough } from '../vmm/passthrough.js';
import { Pci } from '../vmm/pci.js';
import type { VmmTools } from '../vmm/tools.js';
import { WeightCache } from '../weights/weight-cache.js';
import { fleetHandlers, proveRelease } from './fleet-service.js';
import { Guests } from './guests.js';
import { serveHost } from './host-service.js';
import { loadIdentity } from './identity.js';
import { inventoryReader, shareDisk, takeInventory } from './inventory.js';
import { joinFirst, rejoiner } from './joining.js';
import type { Tenure } from './launcher.js';
import { chooseNetworkMode, startNetwork } from './network.js';
import { startRenewal } from './renewal.js';
import { startServing } from './serving.js';
import { Supplier } from './supplier.js';
import { Uplink } from './uplink.js';

const EVICT_EVERY_MS = 60_000;
const FINISH_CALLS_MS = 5000;

type Tools = VmmTools & { skopeo: string; zstd: string; debugfs: string };

async function openMachine(
  config: NodeConfig,
  dir: string,
  tools: Tools,
  log: Log,
  teardown: Teardown,
): Promise<Machine> {
  const accelerator = await chooseAccelerator(config.accelerator, tools);
  log.info(
    { accelerator: accelerator.kind, why: accelerator.note },
    `guests run under ${accelerator.kind.toUpperCase()}`,
  );
  return {
    tools,
    accelerator,
    passthrough: await Passthrough.open(dir, new Pci(), config.gpus),
    confinement: await Confinement.open({ nodeDir: dir, config: config.confinement, tools, accelerator, log }),
    network: await startNetwork(config, dir, tools, log, teardown),
    address: config.address,
    dir,
    boot: await prepareBootFiles(join(dir, 'boot'), tools),
  };
}

/** Guests boot from the caches, which in turn keep whatever guests use. */
async function openGuests(
  config: NodeConfig,
  machine: Machine,
  tools: Tools,
  supplier: Supplier,
  log: Log,
  teardown: Teardown,
): Promise<{ guests: Guests; caches: { image: ImageCache; weights: WeightCache } }> {
  const { dir } = machine;
  let guests: Guests | undefined;
  const outbound = await Outbound.read(config);
  const share = await shareDisk(config, dir);
  const weights = teardown.add(
    await WeightCache.open(join(dir, 'weights'), {
      tools,
      outbound,
      maxBytes: share.weightBytes,
      inUse: () => guests?.weightsInUse() ?? [],
    }),
  );
  const cache = teardown.add(
    await ImageCache.open(join(dir, 'images'), {
      tools,
      outbound,
      maxBytes: parseSize(config.images.cache),
      limitBytes: share.imageBytes,
      lentBytes: () => Math.min(weights.bytes, share.imageBytes - share.leastImageBytes),
      maxImageBytes: parseSize(config.images.largest),
      inUse: () => guests?.imagesInUse() ?? [],
    }),
  );
  const sources = { builtIn: machine.boot.images, cache, weights, supplier };
  guests = teardown.add(await Guests.open({ machine, sources, bootTimeoutMs: parseDuration(config.bootTimeout), log }));
  const evict = (): Promise<void> => cache.evict().then(() => weights.evict());
  const onError = (error: unknown): void => log.warn({ cause: messageOf(error) }, 'cannot evict images or weights');
  startLoop(evict, { everyMs: EVICT_EVERY_MS, signal: teardown.signal, onError });
  return { guests, caches: { image: cache, weights } };
}

/** Starts the node daemon. A host that has joined before needs no control plane for this. `signal` gives up a first join. */
export function startNodeDaemon(
  config: NodeConfig,
  dir: string,
  tools: Tools,
  log: Log,
  signal: AbortSignal,
  tenure: Tenure,
  releases?: Releases,
): Promise<Running> {
  const { name, address, ports, servers, zone, dnsServers } = config;
  return assemble(async (teardown) => {
    const ca = await readRequired(config.caFile, 'caFile');
    const connection = { servers, zone, dnsServers, ca };
    teardown.add(await lockFolder(dir, 'weft node'));
    const { key, cert } = await loadIdentity(dir, name);

    const machine = await openMachine(config, dir, tools, log, teardown);
    const networkMode = chooseNetworkMode(config, isRoot());
    const keeper =
      releases &&
      teardown.add(
        await ApplianceKeeper.start({ releases, machine, networkMode, ca, joined: cert !== undefined, log }),
      );
    const transport = new Transport(connection, { withoutSni: true });
    teardown.defer(() => transport.close());
    let tls: MutualTls | undefined = cert ? { ca, key, cert } : undefined;
    const supplier = new Supplier(transport, () => tls);
    const { guests, caches } = await openGuests(config, machine, tools, supplier, log, teardown);

    const joining = { dir, config, connection, log };
    tls ??= { ca, ...(await joinFirst(joining, keeper, signal)) };
    teardown.add(startRenewal(tls, joining));
    const appliance = releases && keeper && applianceHandlers(releases, keeper, log);
    const fleet = fleetHandlers({ dir, config, caches, tenure, log, signal: teardown.signal });
    teardown.add(await serveHost({ address, port: ports.service }, tls, guests, { appliance, fleet }));

    const metrics = createRegistry();
    const endpoint = { address, port: ports.proxy };
    const { replicas, proxyPort } = teardown.add(
      await startServing({ source: guests, endpoint, tls, transport, log, metrics }),
    );

    const fixed = { ...(await takeInventory(config, dir, machine.accelerator)), proxyPort, release: tenure.release };
    const onAppliances = (addresses: string[]): void =>
      void machine.network
        .closeAppliances?.(addresses)
        .catch((error) => log.error({ cause: messageOf(error) }, "cannot close the appliances' ports"));
    const leaving = new AbortController();
    const uplink = new Uplink({
      transport,
      tls,
      inventory: inventoryReader(fixed, machine.passthrough, () => keeper?.describe(), log),
      appliance: () => keeper?.describe(),
      guests,
      replicas,
      weights: () => caches.weights.held(),
      log,
      signal: leaving.signal,
      onRefused: rejoiner(joining, teardown.signal),
      onAppliances,
    });
    teardown.defer(() => uplink.done);
    teardown.defer(() => leaving.abort());
    // Leases are renewed meanwhile, so that the next daemon has all of their time.
    teardown.defer(() => replicas.finishCalls(FINISH_CALLS_MS));

    gauge(metrics, 'weft_node_connected', '1 while this host has a session with the leader', () =>
      uplink.connected ? 1 : 0,
    );
    gauge(
      metrics,
      'weft_node_certificate_expiry_timestamp_seconds',
      "When this host's certificate ends, in Unix time",
      () => expiryOf(tls.cert) / 1000,
    );
    census(metrics, 'weft_node_guests', 'Guests by phase', 'phase', () =>
      guests.holdings().map(({ state }) => [state?.phase ?? 'stopped', 1]),
    );
    teardown.add(await serveMetrics(metrics, { address, port: ports.metrics }));
    const proof = proveRelease(tenure, () => uplink.connected, log, teardown.signal).catch((error) =>
      log.error({ cause: messageOf(error) }, 'cannot record the upgrade'),
    );
    teardown.defer(() => proof);
    return {};
  });
}
