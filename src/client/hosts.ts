import { type CacheItem, type NetTestResult, netTestLimits, type UpgradeState } from '../resources/fleet.js';
import { type Host, hostKind } from '../resources/host.js';
import type { Drain, JoinToken, StrayGuest } from '../resources/messages.js';
import { Collection, type WriteOptions } from './collection.js';
import { type LogOptions, readLogs } from './logs.js';
import type { CallOptions, Transport } from './transport.js';

/** How long a gateway waits for a host. */
const HOST_WORK_MS = 20_000;

export class Hosts extends Collection<typeof hostKind> {
  constructor(transport: Transport) {
    super(transport, hostKind);
  }

  /** With `force`, even one that has microVMs: for a machine that is gone for good. */
  override async delete(name: string, { force, ...options }: WriteOptions & { force?: boolean } = {}): Promise<void> {
    await this.write('DELETE', this.pathOf(name) + (force ? '?force=true' : ''), undefined, options);
  }

  async cordon(name: string, options: WriteOptions = {}): Promise<Host> {
    return this.write('POST', `${this.pathOf(name)}/cordon`, {}, options);
  }

  async uncordon(name: string, options: WriteOptions = {}): Promise<Host> {
    return this.write('POST', `${this.pathOf(name)}/uncordon`, {}, options);
  }

  /** Starts a drain. `drainStatus` tells how far it is. */
  async drain(name: string, options: WriteOptions = {}): Promise<Host> {
    return this.write('POST', `${this.pathOf(name)}/drain`, {}, options);
  }

  async drainStatus(name: string, { signal }: CallOptions = {}): Promise<Drain> {
    return this.transport.json({ method: 'GET', path: `${this.pathOf(name)}/drain`, signal });
  }

  /** The guests on it that a new or restored cluster has no record of. */
  async strays(name: string, { signal }: CallOptions = {}): Promise<StrayGuest[]> {
    const path = `${this.pathOf(name)}/strays`;
    return (await this.transport.json<{ items: StrayGuest[] }>({ method: 'GET', path, signal })).items;
  }

  /** Stops a stray, and deletes its scratch disk. */
  async discardStray(name: string, id: string, options: WriteOptions = {}): Promise<void> {
    await this.write('POST', `${this.pathOf(name)}/discard`, { id }, options);
  }

  /** The daemon's own, one JSON object to a line. */
  async *logs(name: string, { follow, tail, signal }: LogOptions = {}): AsyncGenerator<Uint8Array> {
    yield* readLogs(this.transport, { path: `${this.pathOf(name)}/logs`, query: { follow, tail }, signal });
  }

  /** Its images and weights, the largest first. */
  async cache(name: string, { signal }: CallOptions = {}): Promise<CacheItem[]> {
    const path = `${this.pathOf(name)}/cache`;
    return (await this.transport.json<{ items: CacheItem[] }>({ method: 'GET', path, signal })).items;
  }

  /** Gives what was removed. If one of `ids` is in use, nothing is. */
  async evict(name: string, ids: readonly string[] | 'unused', { signal }: CallOptions = {}): Promise<CacheItem[]> {
    const body = ids === 'unused' ? { unused: true } : { ids };
    return (await this.#tell<{ items: CacheItem[] }>(name, 'evict', body, signal)).items;
  }

  netTest(
    from: string,
    to: string,
    options: CallOptions & { seconds?: number; maxMbps?: number } = {},
  ): Promise<NetTestResult> {
    const { seconds, maxMbps, signal } = options;
    return this.#tell(
      from,
      'nettest',
      { to, seconds, maxMbps },
      signal,
      HOST_WORK_MS + 1000 * netTestLimits.seconds.most,
    );
  }

  /** `open` gives weft-host.tar.gz, and is called again for each retry. The answer is the release to upgrade to. */
  async storePackage(
    name: string,
    sha256: string,
    open: () => AsyncIterable<Uint8Array>,
    { signal }: CallOptions = {},
  ): Promise<string> {
    const request = {
      path: `${this.pathOf(name)}/package`,
      query: { sha256 },
      upload: { type: 'application/gzip', open },
    };
    return (await this.transport.json<{ release: string }>({ method: 'PUT', ...request, repeatable: true, signal }))
      .release;
  }

  /** Begins a trial. `upgradeStatus` tells how it ends, and fails while the daemon restarts. */
  upgrade(
    name: string,
    release: string,
    { timeout, signal }: CallOptions & { timeout?: string } = {},
  ): Promise<UpgradeState> {
    return this.#tell(name, 'upgrade', { release, timeout }, signal);
  }

  upgradeStatus(name: string, { signal }: CallOptions = {}): Promise<UpgradeState> {
    return this.transport.json({ method: 'GET', path: `${this.pathOf(name)}/upgrade`, signal });
  }

  /** `ttl` is a duration such as "1h", which is the default. */
  async createJoinToken(name: string, { ttl, ...options }: WriteOptions & { ttl?: string } = {}): Promise<JoinToken> {
    return this.write('POST', `${this.pathOf(name)}/token`, { ttl }, options);
  }

  #tell<Answer>(
    name: string,
    step: string,
    body: object,
    signal: AbortSignal | undefined,
    extraMs = HOST_WORK_MS,
  ): Promise<Answer> {
    return this.transport.json({
      method: 'POST',
      path: `${this.pathOf(name)}/${step}`,
      body,
      // A second try would say that what the first removed is not there.
      repeatable: step !== 'evict',
      extraMs,
      signal,
    });
  }
}
