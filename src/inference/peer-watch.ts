import { isDeepStrictEqual } from 'node:util';
import { messageOf } from '../resources/errors.js';
import { MOST_MODELS_SHOWN, type Peer, type PeerStatus } from '../resources/peer.js';
import type { Log } from '../runtime/log.js';
import { Teardown } from '../runtime/teardown.js';
import { type Loop, Notifier, pause, startLoop } from '../runtime/waiting.js';
import { askForListing, type Listing } from './peer-listing.js';
import { headersFor } from './remote-answers.js';
import type { RemoteKeys } from './remote-keys.js';
import { type Endpoint, endpointOf, type RemoteLinks } from './remote-links.js';

const EVERY_MS = 3000;
/** However many calls fail. */
const LEAST_GAP_MS = 200;
const ANSWER_MS = 5000;

export interface WatchMeans {
  links: RemoteLinks;
  keys: RemoteKeys;
  clusterId: string;
  slowness: number;
  changed: Notifier;
  log: Log;
}

/** What this gateway knows of one peer, for as long as its spec stays the same. */
export class PeerWatch {
  /** The one that last answered comes first, so that one that hangs delays nothing twice. */
  servers: readonly Endpoint[];
  /** Undefined unless it answers. */
  listing: Listing | undefined;
  status: PeerStatus | undefined;
  readonly #life = new Teardown();
  readonly #loop: Loop;
  readonly #roundOver = new Notifier();
  readonly #rounds = { begun: 0, over: 0, needed: 1 };
  #begunAt = Number.NEGATIVE_INFINITY;

  constructor(
    readonly name: string,
    readonly spec: Peer['spec'],
    private readonly means: WatchMeans,
  ) {
    this.servers = spec.servers.map((url) => endpointOf(url, spec.ca));
    this.#loop = startLoop(() => this.#round(), {
      everyMs: EVERY_MS,
      signal: this.#life.signal,
      onError: (error) => means.log.warn({ peer: name, cause: messageOf(error) }, 'cannot ask a peer'),
    });
    this.#life.defer(() => this.#roundOver.notify());
    this.#life.defer(() => this.#loop.done);
  }

  /** Whether it has been asked since the last `doubt`. */
  get isSettled(): boolean {
    return this.#rounds.over >= this.#rounds.needed;
  }

  /** Asks again soon. */
  hurry(): void {
    this.#loop.wake();
  }

  /** Also has `settled` wait for that answer. */
  doubt(): void {
    this.#rounds.needed = this.#rounds.begun + 1;
    this.hurry();
  }

  async settled(signal: AbortSignal, mostMs = ANSWER_MS * (this.servers.length + 1)): Promise<void> {
    const { needed } = this.#rounds;
    const isOver = (): boolean => this.#rounds.over >= needed || this.#life.signal.aborted;
    await this.#roundOver.until(isOver, mostMs * this.means.slowness, signal);
  }

  stop(): Promise<void> {
    return this.#life.stop();
  }

  async #round(): Promise<void> {
    const { signal } = this.#life;
    const { changed, log } = this.means;
    const restMs = this.#begunAt + LEAST_GAP_MS - performance.now();
    if (restMs > 0) await pause(restMs, signal);
    this.#begunAt = performance.now();
    const round = ++this.#rounds.begun;
    const { listing, reason, detail } = await this.#ask();
    if (signal.aborted) return;
    const status: PeerStatus = listing
      ? { phase: 'Ready', models: [...listing.keys()].sort().slice(0, MOST_MODELS_SHOWN) }
      : { phase: 'Unavailable', reason };
    if (reason && reason !== this.status?.reason) log.warn({ peer: this.name, reason, detail }, 'peer is unavailable');
    else if (listing && !this.listing) log.info({ peer: this.name }, 'peer answers');
    const isNews = !this.isSettled || reason !== this.status?.reason || !isDeepStrictEqual(listing, this.listing);
    this.listing = listing;
    this.status = status;
    this.#rounds.over = round;
    this.#roundOver.notify();
    if (isNews) changed.notify();
  }

  async #ask(): Promise<{ listing?: Listing; reason?: string; detail?: string }> {
    const { links, keys, clusterId, slowness } = this.means;
    const { key, trouble } = keys.of(this.spec);
    if (trouble) return { reason: trouble };
    const headers = headersFor(key, [], clusterId);
    const [reasons, details]: [string[], string[]] = [[], []];
    for (const [at, server] of this.servers.entries()) {
      const reply = await askForListing(links, server, headers, ANSWER_MS * slowness, this.#life.signal);
      if ('listing' in reply) {
        this.servers = [...this.servers.slice(at), ...this.servers.slice(0, at)];
        return reply;
      }
      reasons.push(`${server.origin} ${reply.trouble}`);
      if (reply.detail) details.push(reply.detail);
    }
    return { reason: reasons.sort().join('; '), detail: details.join('; ') };
  }
}
