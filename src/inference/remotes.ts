// The models that are external or a peer's: whether they are on offer, and calls to them.

import { isDeepStrictEqual } from 'node:util';
import { type Commit, changesTo } from '../raft-view/history.js';
import type { View } from '../raft-view/view.js';
import { REQUEST_ID_HEADER } from '../resources/call-headers.js';
import type { AgentConfig } from '../resources/config.js';
import { messageOf, WeftError } from '../resources/errors.js';
import { modelDefaults } from '../resources/model.js';
import type { PeerStatus } from '../resources/peer.js';
import { parseDuration } from '../resources/quantity.js';
import { keySecretId } from '../resources/remote.js';
import { recordId } from '../resources/stored.js';
import type { StoredModel } from '../resources/stored-model.js';
import { keyHashOf } from '../runtime/certificates.js';
import type { Log } from '../runtime/log.js';
import { Outbound } from '../runtime/outbound.js';
import type { AgentPki } from '../runtime/pki.js';
import { sha256 } from '../runtime/secrets.js';
import type { Running } from '../runtime/teardown.js';
import { Notifier } from '../runtime/waiting.js';
import { signalOf } from '../serving/life.js';
import type { ModelAnswer, ModelCall, RemoteModels } from './model-call.js';
import { PeerWatch, type WatchMeans } from './peer-watch.js';
import { headersFor, screen } from './remote-answers.js';
import { type RemoteRequest, Unanswered } from './remote-exchange.js';
import { RemoteKeys } from './remote-keys.js';
import { type Endpoint, endpointOf, RemoteLinks } from './remote-links.js';

/** A listing must not hang with a peer that does. */
const LISTING_WAIT_MS = 1000;
const LOG_EVERY_MS = 10_000;
/** Of one project. Each holds two connections, and a small body. */
const MOST_CALLS = 4096;

type Spec = StoredModel['spec'];
type External = NonNullable<Spec['external']>;
type PeerModel = NonNullable<Spec['peer']>;

interface RemotesOptions {
  config: AgentConfig;
  pki: AgentPki;
  view: View;
  log: Log;
}

function withdrawn(trouble: string): WeftError {
  return new WeftError('model_unavailable', trouble);
}

class Remotes implements RemoteModels, Running {
  /** Fires when something new is known of a peer. */
  readonly changed = new Notifier();
  readonly clusterId: string;
  readonly #keys: RemoteKeys;
  readonly #links: RemoteLinks;
  readonly #means: WatchMeans;
  readonly #watches = new Map<string, PeerWatch>();
  readonly #endpoints = new WeakMap<External, Endpoint>();
  readonly #timeouts = new WeakMap<Spec, number>();
  readonly #loggedAt = new WeakMap<Spec, number>();
  /** By project. */
  readonly #underWay = new Map<string, number>();
  readonly #view: View;
  readonly #stopListening: () => void;

  constructor({ config, pki, view, log }: RemotesOptions, outbound: Outbound) {
    // Of the CA's key, which every DC has and no renewal or restore changes.
    this.clusterId = sha256(`weft cluster id ${keyHashOf(pki.tls.ca)}`).slice(0, 16);
    this.#view = view;
    this.#keys = new RemoteKeys(view, pki.keyring, config.keyDir);
    this.#links = new RemoteLinks(outbound, view.slowness);
    const { clusterId, changed } = this;
    this.#means = { links: this.#links, keys: this.#keys, clusterId, slowness: view.slowness, changed, log };
    this.#stopListening = view.changed.listen((commit) => this.#react(commit));
    this.#follow();
  }

  troubleOf({ spec: { external, peer }, project }: StoredModel, via: readonly string[] = []): string | undefined {
    if (external) return this.#keys.of(external, project).trouble;
    if (!peer) return undefined;
    const mayLoop = via.length > 0 && !this.#beyond(peer);
    return (
      this.#troubleAtPeer(peer, via) ?? (mayLoop ? `peer ${peer.name} does not say where its calls go` : undefined)
    );
  }

  pathOf({ spec: { peer } }: StoredModel): readonly string[] {
    return [this.clusterId, ...((peer && this.#beyond(peer)) ?? [])];
  }

  async settled(signal: AbortSignal): Promise<void> {
    const due = [...this.#watches.values()].filter(({ isSettled }) => !isSettled);
    await Promise.all(due.map((watch) => watch.settled(signal, LISTING_WAIT_MS)));
  }

  isKnown({ spec: { peer } }: StoredModel): boolean {
    return !peer || (this.#watches.get(peer.name)?.isSettled ?? true);
  }

  statusOfPeer(name: string): PeerStatus | undefined {
    return this.#watches.get(name)?.status;
  }

  async send(call: ModelCall, model: StoredModel): Promise<ModelAnswer> {
    const { project = '' } = model;
    if ((this.#underWay.get(project) ?? 0) >= MOST_CALLS)
      throw new WeftError('queue_full', `its project has ${MOST_CALLS} calls to providers and peers at this gateway`);
    this.#count(project, 1);
    try {
      const answer = await this.#toServer(call, model);
      if ('bytes' in answer || answer.body.closed) this.#count(project, -1);
      else answer.body.once('close', () => this.#count(project, -1));
      return answer;
    } catch (error) {
      this.#count(project, -1);
      if (error instanceof WeftError && error.code === 'model_failed') this.#log(model, error);
      throw error;
    }
  }

  async stop(): Promise<void> {
    this.#stopListening();
    await Promise.all([...this.#watches.values()].map((watch) => watch.stop()));
    await this.#links.stop();
  }

  #count(project: string, change: number): void {
    const calls = (this.#underWay.get(project) ?? 0) + change;
    if (calls > 0) this.#underWay.set(project, calls);
    else this.#underWay.delete(project);
  }

  #toServer(call: ModelCall, model: StoredModel): Promise<ModelAnswer> {
    const { external, peer } = model.spec;
    if (external) return this.#toProvider(call, model, external);
    if (peer) return this.#toPeer(call, model, peer);
    throw new WeftError('internal', `model ${recordId(model)} runs here`);
  }

  #beyond({ name, model }: PeerModel): readonly string[] | undefined {
    return this.#watches.get(name)?.listing?.get(model);
  }

  /** A project's viewers read these. Why a peer does not answer is in its own status, for admins. */
  #troubleAtPeer({ name, model }: PeerModel, via: readonly string[]): string | undefined {
    const watch = this.#watches.get(name);
    if (watch && !watch.status) return `peer ${name} has not answered yet`;
    if (!watch?.listing || this.#keys.of(watch.spec).trouble) return `peer ${name} is unavailable`;
    if (!watch.listing.has(model)) return `peer ${name} does not list it`;
    // Without this, clusters that offer each other's model would go on listing it when none runs it.
    const loops = watch.listing.get(model)?.some((id) => id === this.clusterId || via.includes(id));
    return loops ? `peer ${name} would pass its calls back` : undefined;
  }

  async #toProvider(call: ModelCall, model: StoredModel, external: External): Promise<ModelAnswer> {
    const { key, trouble } = this.#keys.of(external, model.project);
    if (trouble) throw withdrawn(trouble);
    const endpoint = this.#endpointOf(external);
    const path = `${endpoint.base}/${call.head.route}${endpoint.search}`;
    const request = this.#requestOf(call, model, external.model ?? model.name, path, key);
    return screen(await this.#links.request(endpoint, request), key);
  }

  async #toPeer(call: ModelCall, model: StoredModel, peer: PeerModel): Promise<ModelAnswer> {
    if (!this.isKnown(model) && this.#troubleAtPeer(peer, call.head.via))
      await this.#watches.get(peer.name)?.settled(signalOf(call.signal));
    call.signal.throwIfAborted();
    const [watch, trouble] = [this.#watches.get(peer.name), this.#troubleAtPeer(peer, call.head.via)];
    if (trouble || !watch) throw withdrawn(trouble ?? 'its peer is gone');
    const { key } = this.#keys.of(watch.spec);
    const request = this.#requestOf(call, model, peer.model, `/v1/${call.head.route}`, key);
    request.headers.push(REQUEST_ID_HEADER, call.head.id);
    if (watch.spec.forwardTags && call.head.tags.length > 0)
      request.headers.push('weft-tags', call.head.tags.join(','));
    try {
      const answer = await screen(await this.#toAny(watch, request), key);
      if (answer.status >= 500) watch.hurry();
      if ('bytes' in answer || answer.status !== 404) return answer;
      // It may have dropped the model since it was last asked, and then a fallback should get the call.
      watch.doubt();
      await watch.settled(signalOf(call.signal));
      const dropped = this.#troubleAtPeer(peer, call.head.via);
      if (!dropped) return answer;
      answer.body.destroy();
      throw withdrawn(dropped);
    } catch (error) {
      if (!call.signal.aborted) watch.hurry();
      throw error;
    }
  }

  /** The next server gets a call only if the last cannot have seen it. */
  async #toAny(watch: PeerWatch, request: RemoteRequest): Promise<ModelAnswer> {
    let failure: unknown;
    for (const server of watch.servers) {
      try {
        return await this.#links.request(server, request);
      } catch (error) {
        if (!(error instanceof Unanswered) || error.sent) throw error;
        failure = error;
        watch.hurry();
      }
    }
    throw failure;
  }

  #requestOf(call: ModelCall, model: StoredModel, name: string, path: string, key?: string): RemoteRequest {
    const { spec } = model;
    let timeoutMs = this.#timeouts.get(spec);
    if (timeoutMs === undefined) {
      timeoutMs = parseDuration(spec.timeout ?? modelDefaults.timeout);
      this.#timeouts.set(spec, timeoutMs);
    }
    const headers = headersFor(key, call.head.via, this.clusterId);
    headers.push('content-type', 'application/json');
    return { method: 'POST', path, headers, body: call.body(model, name), timeoutMs, signal: call.signal };
  }

  #endpointOf(external: External): Endpoint {
    const known = this.#endpoints.get(external);
    if (known) return known;
    const endpoint = endpointOf(external.url, external.ca);
    this.#endpoints.set(external, endpoint);
    return endpoint;
  }

  /** The caller is not told the cause, which may name an address. */
  #log(model: StoredModel, error: WeftError): void {
    const now = performance.now();
    if (now - (this.#loggedAt.get(model.spec) ?? Number.NEGATIVE_INFINITY) < LOG_EVERY_MS) return;
    this.#loggedAt.set(model.spec, now);
    const cause = messageOf(error.cause ?? error);
    this.#means.log.warn({ model: recordId(model), cause }, "a call to a model's server failed");
  }

  #react(commit: Commit | undefined): void {
    if (!commit) {
      this.#follow();
      for (const watch of this.#watches.values()) watch.doubt();
      return;
    }
    if (!commit.changes.some(({ table }) => table === 'models' || table === 'peers' || table === 'secrets')) return;
    const models = changesTo('models', commit).filter(
      ({ before, after }) => before?.row.internal.tag !== after?.row.internal.tag,
    );
    const secrets = changesTo('secrets', commit);
    for (const watch of this.#watches.values())
      if (
        models.some(({ after }) => after?.row.spec.peer?.name === watch.name) ||
        secrets.some(({ id }) => id === keySecretId(watch.spec))
      )
        watch.doubt();
    if (models.length > 0 || changesTo('peers', commit).length > 0) this.#follow();
  }

  /** Keeps a watch for each peer, and nothing for what no record names. */
  #follow(): void {
    const view = this.#view;
    for (const [name, watch] of this.#watches) {
      if (isDeepStrictEqual(watch.spec, view.get('peers', name)?.row.spec)) continue;
      this.#watches.delete(name);
      void watch.stop();
    }
    for (const { id, row } of view.all('peers'))
      if (!this.#watches.has(id)) this.#watches.set(id, new PeerWatch(id, row.spec, this.#means));
    const externals = view.find('models', 'remote', 'yes').flatMap(({ row }) => row.spec.external ?? []);
    const watches = [...this.#watches.values()];
    this.#keys.keepOnly([...externals, ...watches.map(({ spec }) => spec)]);
    this.#links.keepOnly([
      ...externals.map((external) => this.#endpointOf(external)),
      ...watches.flatMap(({ servers }) => servers),
    ]);
  }
}

export async function startRemotes(options: RemotesOptions): Promise<Remotes> {
  return new Remotes(options, await Outbound.read(options.config));
}
