import { lookup } from 'node:dns';
import { isIP, type LookupFunction } from 'node:net';
import { Agent, type Dispatcher } from 'undici';
import { WeftError } from '../resources/errors.js';
import type { RegistryAccess } from '../resources/image-source.js';
import type { Outbound } from '../runtime/outbound.js';
import { isInternal, isInternalName, isListed, ownAddresses } from './addresses.js';
import { tame } from './messages.js';

/** Behind a proxy, the resolver may never answer for outside names. */
const LOOKUP_MS = 3000;
const IDLE_MS = 60_000;
const MAX_REDIRECTS = 8;

interface UpstreamRequest {
  url: URL;
  method: 'GET' | 'HEAD';
  headers: Record<string, string>;
  signal: AbortSignal;
  /** Told where each redirect leads, before that is asked. */
  onRedirect?(url: URL): void;
}

/** The only way out to a server that a tenant names, and to where it points. It checks the address of every connection. */
export class Upstream {
  readonly base: URL;
  readonly #host: string;
  readonly #allowed: RegistryAccess['allowed'];
  readonly #guarded: Agent;
  readonly #trusted: Agent;

  constructor(host: string, allowed: RegistryAccess['allowed'], outbound: Outbound, idleMs = IDLE_MS) {
    const scheme = allowed?.plainHttp ? 'http' : 'https';
    this.base = new URL(`${scheme}://${host === 'docker.io' ? 'registry-1.docker.io' : host}`);
    this.#host = host;
    this.#allowed = allowed;
    const ca = allowed?.ca;
    const guards = { lookup: this.#lookup, beforeProxy: (name: string) => this.#checkForProxy(name) };
    const limits = { headersTimeout: idleMs, bodyTimeout: idleMs, connections: 8 };
    this.#trusted = new Agent({ ...limits, connect: outbound.connector({ ca }) });
    this.#guarded = new Agent({ ...limits, connect: outbound.connector({ ca, ...guards }) });
  }

  /** Follows redirects. `url` in the answer is where they ended. */
  async fetch(request: UpstreamRequest): Promise<Dispatcher.ResponseData & { url: URL }> {
    const { method, signal } = request;
    const headers = { ...request.headers };
    let { url } = request;
    let from = this.base;
    for (let hops = 0; hops <= MAX_REDIRECTS; hops++) {
      if (url.protocol !== 'https:' && !(url.protocol === 'http:' && from.protocol === 'http:')) {
        throw new WeftError('invalid', `${this.#host} points to ${tame(url.host)} without HTTPS, which is refused`);
      }
      const path = url.pathname + url.search;
      const response = await this.#agentFor(url).request({ origin: url.origin, path, method, headers, signal });
      const { location } = response.headers;
      if (![301, 302, 303, 307, 308].includes(response.statusCode)) return { ...response, url };
      await response.body.dump();
      if (typeof location !== 'string' || !URL.canParse(location, url.href)) break;
      from = url;
      url = new URL(location, url);
      if (url.origin !== from.origin) delete headers.authorization;
      request.onRedirect?.(url);
    }
    throw new WeftError('invalid', `${this.#host} redirects without end, or to nowhere`);
  }

  async stop(): Promise<void> {
    await Promise.all([this.#guarded.destroy(), this.#trusted.destroy()]);
  }

  #agentFor(url: URL): Agent {
    if (this.#allowed && isListed(url, this.base, this.#allowed.otherHosts)) return this.#trusted;
    // A literal address never reaches the lookup.
    const literal = url.hostname.replace(/^\[|\]$/g, '');
    if (isIP(literal) && isInternal(literal, ownAddresses()))
      throw this.#refusal(url.host, url.host === this.base.host);
    return this.#guarded;
  }

  // The socket connects to the very addresses that were checked, so a second DNS answer cannot change them.
  readonly #lookup: LookupFunction = (hostname, options, done) => {
    lookup(hostname, { ...options, all: true }, (error, found) => {
      const first = error ? undefined : found[0];
      if (!first) return done(error ?? new Error(`${hostname} has no address`), '');
      const own = ownAddresses();
      if (found.some(({ address }) => isInternal(address, own))) {
        return done(this.#refusalOfName(hostname), '');
      }
      return options.all ? done(null, found) : done(null, first.address, first.family);
    });
  };

  /** The proxy resolves the name again, so this refuses what is known here to be internal, and the rest is the proxy's. */
  async #checkForProxy(hostname: string): Promise<void> {
    if (isIP(hostname)) return;
    if (isInternalName(hostname)) throw this.#refusalOfName(hostname);
    const failure = await new Promise((resolve) => {
      setTimeout(resolve, LOOKUP_MS).unref();
      this.#lookup(hostname, { all: true }, resolve);
    });
    if (failure instanceof WeftError) throw failure;
  }

  #refusalOfName(hostname: string): WeftError {
    return this.#refusal(hostname, !this.#allowed && hostname === this.base.hostname);
  }

  #refusal(target: string, isRegistry: boolean): WeftError {
    const command = `weft registry set NAME --host ${this.#host}`;
    return new WeftError(
      'invalid',
      isRegistry
        ? `${this.#host} is on an internal address. An admin can allow it with: ${command}`
        : `${this.#host} points to ${tame(target)}, which is on an internal address. ` +
            `An admin can allow that as one of the registry's other hosts, with: ${command}`,
    );
  }
}
