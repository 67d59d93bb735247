import { createSecureContext, type SecureContext } from 'node:tls';
import { type Commit, changesTo } from '../raft-view/history.js';
import { typed } from '../raft-view/state.js';
import type { View } from '../raft-view/view.js';
import type { AgentConfig } from '../resources/config.js';
import { WeftError } from '../resources/errors.js';
import { parseDuration } from '../resources/quantity.js';
import type { Log } from '../runtime/log.js';
import type { AgentPki } from '../runtime/pki.js';
import { type HostAddress, HostLink } from './host-link.js';
import { PoolRouter, type RouterOptions } from './pool-router.js';
import { reroutes, targetsOf } from './routes.js';

/** A host is avoided for a while before its calls are given up. */
const LEAST_LOST_AFTER_MS = 5000;

export interface RoutingOptions {
  view: View;
  pki: AgentPki;
  config: AgentConfig;
  log: Log;
}

function noSuchPool(): WeftError {
  return new WeftError('not_found', 'the function was deleted');
}

/** A router for each pool that this gateway was asked for, kept up with the view, and the links that they share. */
export class RoutingTable {
  readonly routers = new Map<string, PoolRouter>();
  readonly #links = new Map<string, HostLink>();
  readonly #stopListening: () => void;
  #secure: { cert: string; context: SecureContext } | undefined;
  #closed: WeftError | undefined;

  constructor(
    private readonly options: RoutingOptions,
    private readonly events: Pick<RouterOptions, 'onWait' | 'onRefusal'>,
  ) {
    this.#stopListening = options.view.changed.listen((commit) => this.#follow(commit));
  }

  routerOf(pool: string): PoolRouter {
    const known = this.routers.get(pool);
    if (known) return known;
    if (this.#closed) throw this.#closed;
    const { view, config } = this.options;
    const row = view.get('pools', pool)?.row;
    if (!row) throw noSuchPool();
    const router = new PoolRouter({
      ...this.events,
      dc: config.dc,
      serving: config.serving,
      mostWaiting: config.limits.waitingCalls,
      linkTo: (host) => this.#linkTo(host),
    });
    this.routers.set(pool, router);
    router.update(row, targetsOf(view, pool, row));
    return router;
  }

  close(): void {
    this.#closed = new WeftError('unavailable', 'this gateway is stopping');
    this.#stopListening();
    for (const router of this.routers.values()) router.close(this.#closed);
    this.routers.clear();
    for (const link of this.#links.values()) link.close();
  }

  #follow(commit: Commit | undefined): void {
    if (this.routers.size === 0) return;
    const hostsChanged =
      !commit || changesTo('hosts', commit).some(({ before, after }) => reroutes(before?.row, after?.row));
    const touched = commit?.changes.flatMap(({ table, id, before, after }) => {
      if (table !== 'microvms') return table === 'pools' ? [id] : [];
      const rows = typed<'microvms'>([before, after].filter((entry) => entry !== undefined));
      return rows.flatMap(({ row }) => row.internal.replica?.pool ?? []);
    });
    for (const pool of new Set(hostsChanged ? this.routers.keys() : touched)) {
      const router = this.routers.get(pool);
      const row = this.options.view.get('pools', pool)?.row;
      if (row) router?.update(row, targetsOf(this.options.view, pool, row));
      else if (this.routers.delete(pool)) router?.close(noSuchPool());
    }
    if (hostsChanged || touched?.length) this.#retireLinks();
  }

  #retireLinks(): void {
    const used = new Set<HostLink>();
    for (const { routes } of this.routers.values()) for (const { link } of routes.values()) used.add(link);
    for (const [key, link] of this.#links) if (!used.has(link) && this.#links.delete(key)) link.retire();
  }

  #linkTo(host: HostAddress): HostLink {
    const { view, config, log } = this.options;
    const key = `${host.name} ${host.address} ${host.port} ${host.keyHash}`;
    const link =
      this.#links.get(key) ??
      new HostLink(host, {
        secureContext: () => this.#secureContext(),
        slowness: view.slowness,
        lostAfterMs: Math.max(parseDuration(config.hostTimeout), LEAST_LOST_AFTER_MS * view.slowness),
        log,
        onChange: () => {
          for (const router of this.routers.values()) router.review();
        },
      });
    this.#links.set(key, link);
    return link;
  }

  /** The agent's certificate is renewed in place. */
  #secureContext(): SecureContext {
    const { tls, hostsCa } = this.options.pki;
    const { cert, key } = tls;
    if (this.#secure?.cert !== cert)
      this.#secure = { cert, context: createSecureContext({ ca: hostsCa.cert, cert, key }) };
    return this.#secure.context;
  }
}
