import type { Readable } from 'node:stream';
import type { ServerWritableStream, UntypedServiceImplementation } from '@grpc/grpc-js';
import type { NodeConfig } from '../resources/config.js';
import { messageOf, WeftError } from '../resources/errors.js';
import type { UpgradeState } from '../resources/fleet.js';
import type { Chunk } from '../rpc/contract.js';
import type {
  EvictRequest,
  PackagePart,
  ReadLogRequest,
  RunNetTestRequest,
  UpgradeRequest,
} from '../rpc/fleet-contract.js';
import { answering, answerWith, asChunks } from '../rpc/streams.js';
import type { Log } from '../runtime/log.js';
import { pause, pollUntil, startLoop } from '../runtime/waiting.js';
import { readConsole, trimConsole } from '../vmm/console-log.js';
import { type Caches, cacheItems, evict } from './cache-items.js';
import type { Tenure } from './launcher.js';
import { NetTester } from './net-test.js';
import { logFolder } from './own-log.js';

/** A release that connects and then falls over has not passed. */
const SETTLE_MS = 2000;
const TRIM_EVERY_MS = 60_000;

interface FleetOptions {
  dir: string;
  caches: Caches;
  config: NodeConfig;
  tenure: Tenure;
  log: Log;
  signal: AbortSignal;
}

/** If this daemon is on trial, it passes once it has a session with the leader. */
export async function proveRelease(
  { release, upgrades }: Tenure,
  isConnected: () => boolean,
  log: Log,
  signal: AbortSignal,
): Promise<void> {
  const { trial, failure } = await upgrades.read();
  if (failure) log.warn({ failure }, 'the latest upgrade was rolled back');
  if (trial !== release) return;
  do {
    await pollUntil(isConnected, Number.POSITIVE_INFINITY, signal);
    await pause(SETTLE_MS, signal);
  } while (!isConnected() && !signal.aborted);
  if (signal.aborted) return;
  await upgrades.endTrial();
  log.info({ release }, 'the upgrade is done');
}

/** The host's end of proto/fleet.proto. */
export function fleetHandlers({
  dir,
  caches,
  config,
  tenure,
  log,
  signal,
}: FleetOptions): UntypedServiceImplementation {
  const { upgrades } = tenure;
  const tester = new NetTester({ address: config.address, port: config.ports.nettest }, signal);
  const onError = (error: unknown): void => log.debug({ cause: messageOf(error) }, 'cannot trim the log');
  startLoop(() => trimConsole(logFolder(dir)), { everyMs: TRIM_EVERY_MS, signal, onError });

  const readLog = (call: ServerWritableStream<ReadLogRequest, Chunk>): Promise<void> =>
    answerWith(call, async (left) => {
      const { follow, tail } = call.request;
      return asChunks(readConsole(logFolder(dir), { tail, follow: () => follow }, left));
    });
  const evictSome = async ({ request }: { request: EvictRequest }): Promise<object> => {
    const items = await evict(caches, request);
    log.info({ removed: items.map(({ name }) => name) }, 'an admin has removed images or weights');
    return { items };
  };
  const checkAllowed = (): void => {
    if (!config.remoteUpgrades)
      throw new WeftError('forbidden', 'its remoteUpgrades is false: run "weft node install" on it');
  };
  const storePackage = async (call: Readable): Promise<object> => {
    checkAllowed();
    const parts: AsyncIterableIterator<PackagePart> = call.iterator({ destroyOnReturn: false });
    const { sha256 }: Partial<PackagePart> = (await parts.next()).value ?? {};
    if (!sha256) throw new WeftError('invalid', 'the first message must have the checksum');
    async function* data(): AsyncGenerator<Uint8Array> {
      for await (const part of parts) yield part.data;
    }
    return { release: await upgrades.store(sha256, data()) };
  };
  const upgrade = async ({ request: { release, timeoutMs } }: { request: UpgradeRequest }): Promise<UpgradeState> => {
    checkAllowed();
    if (await upgrades.beginTrial(release, timeoutMs)) {
      log.info({ from: tenure.release, to: release }, 'restarting as another release');
      tenure.makeWay();
    }
    return upgrades.read();
  };
  return {
    readLog,
    listCache: answering<unknown, object>(async () => ({ items: cacheItems(caches) })),
    evict: answering(evictSome),
    awaitNetTest: answering<unknown, object>(() => tester.open()),
    runNetTest: answering(({ request }: { request: RunNetTestRequest }) => tester.run(request)),
    storePackage: answering(storePackage),
    getUpgrade: answering<unknown, UpgradeState>(() => upgrades.read()),
    upgrade: answering(upgrade),
  };
}
