// Gives the slots of one pool's replicas to this gateway's callers, first come first served.

import { WeftError } from '../resources/errors.js';
import type { StoredPool } from '../resources/stored-pool.js';
import { valueIn } from '../rpc/header-lists.js';
import { wire } from '../rpc/proxy-wire.js';
import type { Word } from './host-exchange.js';
import { detailOf, type HostAddress, type HostLink } from './host-link.js';
import type { Cancellation } from './life.js';
import { choose, isContended, type Standing, seemsFree, serves, type Target, type Wish } from './routes.js';
import { WaitClock, type WaitSettings } from './wait-clock.js';

const FULL_MS = 250;
const GONE_MS = 500;
const MOST_IN_LINE = 8;

export const CUT_OFF = 'the hosts of its replicas cannot be reached';

export interface Route extends Standing {
  link: HostLink;
}

/** One of a route's `inFlight`, until it is given to `release`. With a token, the host keeps the slot. */
export interface Lease {
  route: Route;
  token?: string | undefined;
}

export interface SlotRequest extends Wish {
  /** On the clock of `performance.now`. A call that was refused keeps its place. */
  cameAt: number;
  signal: Cancellation;
  orCold: boolean;
  /** In place of `serving.wait`, on the same clock. */
  until?: number | undefined;
  /** It does not wait while no replica's host answers. */
  unlessCutOff?: boolean | undefined;
}

interface Waiter {
  caller: SlotRequest;
  settle(result: Lease | undefined | Error): void;
}

export interface RouterOptions {
  dc: string;
  serving: WaitSettings;
  mostWaiting: number;
  linkTo(host: HostAddress): HostLink;
  onWait(): void;
  onRefusal(outcome: string): void;
}

export class PoolRouter {
  /** By instance. */
  routes = new Map<string, Route>();
  #waiters: Waiter[] = [];
  #closed: WeftError | undefined;
  readonly #clock: WaitClock;
  #version: string | undefined;
  #wanted: { until: number; afterReadyMs: number } | undefined;

  constructor(private readonly options: RouterOptions) {
    this.#clock = new WaitClock(options.serving);
  }

  get waiting(): number {
    return this.#waiters.length;
  }

  get isCutOff(): boolean {
    for (const { link } of this.routes.values()) if (link.answers) return false;
    return this.routes.size > 0;
  }

  /** Those who wait, or else one for a caller who is expected back. */
  get demand(): number {
    const wanted = this.#wanted;
    if (!wanted) return this.waiting;
    const now = performance.now();
    if (this.isWarm({ protocol: 'http' })) wanted.until = Math.min(wanted.until, now + wanted.afterReadyMs);
    return Math.max(this.waiting, wanted.until > now ? 1 : 0);
  }

  /** It ends early when a call gets a slot. */
  expectBack(withinMs: number, afterReadyMs: number): void {
    this.#wanted = { until: performance.now() + withinMs, afterReadyMs };
    this.options.onWait();
  }

  update(pool: StoredPool, targets: readonly Target[]): void {
    this.#version = pool.current.version;
    this.#clock.note(pool);
    const fresh = { inFlight: 0, inLine: 0, fullUntil: 0, goneUntil: 0, suspectUntil: 0 };
    const routeTo = (target: Target): Route =>
      Object.assign(this.routes.get(target.instance) ?? { ...fresh }, {
        target,
        link: this.options.linkTo(target.host),
      });
    this.routes = new Map(targets.map((target) => [target.instance, routeTo(target)]));
    this.review();
  }

  close(why: WeftError): void {
    this.#closed = why;
    this.routes.clear();
    for (const { settle } of [...this.#waiters]) settle(why);
  }

  isWarm(wish: Wish): boolean {
    const now = performance.now();
    for (const route of this.routes.values()) if (serves(route, wish, now)) return true;
    return false;
  }

  /** Undefined only with `orCold`. */
  acquire(caller: SlotRequest): Lease | undefined | Promise<Lease | undefined> {
    const { mostWaiting } = this.options;
    const { signal, cameAt, until } = caller;
    signal.throwIfAborted();
    if (this.#closed) throw this.#closed;
    const gone = this.#goneFor(caller);
    if (gone) throw gone;
    const timeLeft = (): number => (until === undefined ? this.#clock.leftMs(cameAt) : until - performance.now());
    const leftMs = timeLeft();
    const late = (): WeftError =>
      new WeftError(
        'no_replica',
        `no replica had a free slot within ${Math.round(until === undefined ? this.#clock.waitMs : until - cameAt) / 1000} s`,
      );
    // A caller who will not wait at all still takes a slot that is free.
    if (leftMs <= 0 && until === undefined) throw late();
    const lease = this.#lease(caller);
    if (lease || (caller.orCold && !this.isWarm(caller))) return lease;
    if (leftMs <= 0) throw late();
    if (this.#waiters.length >= mostWaiting)
      throw new WeftError('queue_full', `${mostWaiting} calls already wait for these replicas at this gateway`);

    return new Promise((resolve, reject) => {
      const leave = (): void => {
        clearTimeout(timer);
        signal.removeEventListener('abort', onAbort);
        this.#waiters.splice(this.#waiters.indexOf(waiter), 1);
      };
      const onAbort = (): void => {
        leave();
        reject(signal.reason);
      };
      const settle: Waiter['settle'] = (result) => {
        leave();
        if (result instanceof Error) reject(result);
        else resolve(result);
      };
      const waiter = { caller, settle };
      const check = (): void => {
        const moreMs = timeLeft();
        if (moreMs > 0) timer = setTimeout(check, moreMs);
        else settle(late());
      };
      let timer = setTimeout(check, leftMs);
      signal.addEventListener('abort', onAbort);
      this.#waiters.splice(this.#waiters.findLastIndex((each) => each.caller.cameAt <= cameAt) + 1, 0, waiter);
      this.#serve();
      this.options.onWait();
    });
  }

  release({ route }: Lease): void {
    route.inFlight--;
    this.#serve();
  }

  /** Takes note of why a host did not take a call. */
  refused(route: Route, word: Word): void {
    this.options.onRefusal(word.outcome);
    if (word.outcome === 'full') route.fullUntil = performance.now() + FULL_MS;
    else if (word.outcome !== 'gone') route.link.avoid(detailOf(word));
    else {
      route.goneUntil = performance.now() + GONE_MS;
      setTimeout(() => this.#serve(), GONE_MS + 5).unref();
      this.review();
    }
  }

  /** After a change in which replicas can be reached. */
  review(): void {
    for (const { caller, settle } of [...this.#waiters]) {
      const gone = this.#goneFor(caller);
      if (gone || (caller.orCold && !this.isWarm(caller))) settle(gone);
    }
    this.#serve();
  }

  #goneFor({ version, unlessCutOff }: SlotRequest): WeftError | undefined {
    if (unlessCutOff && this.isCutOff) return new WeftError('host_unreachable', CUT_OFF);
    if (version === undefined || version === this.#version) return undefined;
    for (const { target } of this.routes.values()) if (target.version === version) return undefined;
    return new WeftError('version_gone', `version ${version} no longer serves`);
  }

  #lease(wish: Wish): Lease | undefined {
    const route = choose(this.routes.values(), wish, this.options.dc, performance.now());
    if (!route) return undefined;
    route.inFlight++;
    this.#wanted = undefined;
    return { route };
  }

  #serve(): void {
    if (this.#waiters.length === 0) return;
    const now = performance.now();
    for (let at = 0; at < this.#waiters.length && this.#anyFree(now); ) {
      const waiter = this.#waiters[at];
      const lease = waiter && this.#lease(waiter.caller);
      if (lease) waiter.settle(lease);
      else at++;
    }
    for (const route of this.routes.values()) {
      if (!isContended(route, now)) continue;
      const places = Math.min(MOST_IN_LINE, route.target.concurrency - route.inFlight, this.#waiters.length);
      while (route.inLine < places && this.#firstFor(route)) void this.#standInLine(route);
    }
  }

  #anyFree(now: number): boolean {
    for (const route of this.routes.values()) if (route.link.answers && seemsFree(route, now)) return true;
    return false;
  }

  #firstFor(route: Route): Waiter | undefined {
    const now = performance.now();
    const listed = this.routes.get(route.target.instance) === route;
    return listed ? this.#waiters.find(({ caller }) => serves(route, caller, now)) : undefined;
  }

  /** Only the host knows when another gateway's call ends. The slot goes to whoever is first by then. */
  async #standInLine(route: Route): Promise<void> {
    const instance = [wire.instance, route.target.instance];
    route.inLine++;
    const word = await route.link.ask('reserve', [...instance, wire.queued, '1']);
    route.inLine--;
    const token = valueIn(word.headers, wire.token);
    const waiter = this.#firstFor(route);
    if (token === undefined) this.refused(route, word);
    else {
      route.fullUntil = valueIn(word.headers, wire.queued) ? performance.now() + FULL_MS : 0;
      if (waiter) route.inFlight++;
      if (waiter) waiter.settle({ route, token });
      else void route.link.ask('release', [...instance, wire.token, token]);
    }
    this.#serve();
  }
}
