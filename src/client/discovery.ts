import { setTimeout as delay } from 'node:timers/promises';
import { DEFAULT_ZONE, hostPort, serviceName } from '../resources/addressing.js';
import { messageOf, WeftError } from '../resources/errors.js';
import { orderByWeight, resolveAppliances, type Target } from './srv.js';

export interface DiscoveryOptions {
  /** Gateways by URL, tried in this order. Left out, they are found by SRV. */
  servers?: readonly string[] | undefined;
  /** Default: weft.internal. */
  zone?: string | undefined;
  /** ADDRESS or ADDRESS:PORT. Default: the system's resolver. */
  dnsServers?: readonly string[] | undefined;
}

const FAILURE_MEMORY_MS = 30_000;
/** With a last answer at hand, a call waits this long for a new one. */
const REFRESH_WAIT_MS = 300;
const DNS_RETRY_MS = 2000;

export function describeTarget({ address, port }: Target): string {
  return hostPort(address, port);
}

function targetOf(server: string): Target {
  const url = URL.parse(server);
  if (url?.protocol !== 'https:')
    throw new WeftError('invalid', `servers: ${JSON.stringify(server)} is not an https URL`);
  const name = url.hostname.replace(/^\[|\]$/g, '');
  return { name, address: name, port: Number(url.port || 443) };
}

/** Knows the appliances, and which of them failed lately. */
export class Discovery {
  #known: Target[];
  #validUntil: number;
  #refreshing: Promise<void> | undefined;
  #failure: unknown;
  readonly #failedAt = new Map<string, number>();
  readonly #options: DiscoveryOptions & { zone: string };

  constructor({ servers, zone = DEFAULT_ZONE, dnsServers }: DiscoveryOptions) {
    const unlessEmpty = (list: readonly string[] | undefined) => (list?.length ? list : undefined);
    this.#options = { servers: unlessEmpty(servers), zone, dnsServers: unlessEmpty(dnsServers) };
    this.#known = servers?.map(targetOf) ?? [];
    this.#validUntil = this.#known.length > 0 ? Number.POSITIVE_INFINITY : 0;
  }

  /** All appliances, in the order to try them. Those that failed come last, the latest failure at the end. */
  async targets(): Promise<Target[]> {
    if (performance.now() >= this.#validUntil || this.#known.length === 0) {
      const waited = this.#refreshing !== undefined;
      this.#refreshing ??= this.#refresh();
      if (this.#known.length === 0) await this.#refreshing;
      else if (!waited) await Promise.race([this.#refreshing, delay(REFRESH_WAIT_MS, undefined, { ref: false })]);
    }
    if (this.#known.length === 0) {
      const { zone, dnsServers } = this.#options;
      const through = dnsServers?.join(', ') ?? "the system's resolver";
      throw new WeftError(
        'unavailable',
        `cannot look up SRV ${serviceName(zone)} through ${through}: ${messageOf(this.#failure)}`,
      );
    }
    for (const [target, at] of this.#failedAt)
      if (performance.now() - at > FAILURE_MEMORY_MS) this.#failedAt.delete(target);
    const failedAt = (target: Target): number => this.#failedAt.get(describeTarget(target)) ?? 0;
    return this.#known.toSorted((a, b) => failedAt(a) - failedAt(b));
  }

  /** A URL for programs that know no SRV: the name of all healthy appliances, or else one of them. */
  async origin(): Promise<string> {
    const { servers, zone, dnsServers } = this.#options;
    const [first] = await this.targets();
    if (!first) throw new WeftError('unavailable', 'there is no gateway');
    // The system's resolver may not know the zone, if the client had to be given servers for it.
    return `https://${servers || dnsServers ? describeTarget(first) : hostPort(`api.${zone}`, first.port)}`;
  }

  failed(target: Target): void {
    this.#failedAt.set(describeTarget(target), performance.now());
  }

  succeeded(target: Target): void {
    this.#failedAt.delete(describeTarget(target));
  }

  async #refresh(): Promise<void> {
    const askedAt = performance.now();
    try {
      const { records, ttlSeconds } = await resolveAppliances(this.#options.zone, this.#options.dnsServers);
      this.#known = orderByWeight(records).flatMap(({ targets }) => targets);
      this.#validUntil = askedAt + ttlSeconds * 1000;
    } catch (error) {
      this.#failure = error;
      this.#validUntil = performance.now() + DNS_RETRY_MS;
    } finally {
      this.#refreshing = undefined;
    }
  }
}
