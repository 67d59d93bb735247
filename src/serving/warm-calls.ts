import type { ClientHttp2Stream } from 'node:http2';
import type { Duplex } from 'node:stream';
import { Counter, type Registry } from 'prom-client';
import { codeOf, messageOf, WeftError } from '../resources/errors.js';
import type { Demand, Invocation } from '../resources/invocation.js';
import { headerTable, valueIn } from '../rpc/header-lists.js';
import { endToEnd, TUNNEL, wire } from '../rpc/proxy-wire.js';
import { gauge } from '../runtime/metrics.js';
import type { Running } from '../runtime/teardown.js';
import { Notifier } from '../runtime/waiting.js';
import { SMALL_BODY_BYTES } from './bodies.js';
import { type ProxyRequest, stalled, type Upgraded, type Word } from './host-exchange.js';
import { detailOf } from './host-link.js';
import type { Cancellation } from './life.js';
import type { Answer, EnginePath, EngineWish, Flowing, WarmPath } from './paths.js';
import type { Lease, Route, SlotRequest } from './pool-router.js';
import type { Target } from './routes.js';
import { type RoutingOptions, RoutingTable } from './routing-table.js';

const SUSPECT_MS = 10_000;
/** A caller who leaves sooner than this says nothing about the replica. */
const PATIENCE_MS = 1000;

/** Sends a call to one replica, and calls `free` when that is over. A `Word` means that no replica has seen it. */
type Attempt<Result> = (route: Route, address: string[], free: () => void) => Promise<Result | Word>;

type SlotWish = Omit<SlotRequest, 'cameAt' | 'version'> & Partial<Pick<EngineWish, 'onDeclined'>>;

function isWord(reply: object): reply is Word {
  return 'outcome' in reply;
}

function plain(reply: Answer | Upgraded | undefined): Answer | undefined {
  if (!reply || 'body' in reply) return reply;
  reply.socket.destroy();
  throw new WeftError('function_failed', 'the replica switched protocols unasked');
}

function slotWishOf({ waitMs, avoid, member, signal, unlessCutOff, onDeclined }: EngineWish): SlotWish {
  const until = performance.now() + waitMs;
  return { protocol: 'http', signal, avoid, member, orCold: avoid.size > 0, until, unlessCutOff, onDeclined };
}

/** The warm path of one gateway. */
export class WarmCalls implements WarmPath, EnginePath, Running {
  /** Fires when a call begins to wait. */
  readonly grew = new Notifier();
  readonly #table: RoutingTable;
  #inFlight = 0;

  constructor(private readonly options: RoutingOptions & { metrics: Registry }) {
    const { metrics } = options;
    const refusals = new Counter({
      name: 'weft_warm_refusals_total',
      help: 'Times that a host had no slot for this gateway, by the reason',
      labelNames: ['reason'],
      registers: [metrics],
    });
    this.#table = new RoutingTable(options, {
      onWait: () => this.grew.notify(),
      onRefusal: (outcome) =>
        refusals.inc({ reason: outcome === 'full' || outcome === 'gone' ? outcome : 'unreachable' }),
    });
    gauge(metrics, 'weft_warm_calls_in_flight', 'Calls between this gateway and a replica', () => this.#inFlight);
    gauge(metrics, 'weft_warm_calls_waiting', 'Calls that wait at this gateway for a slot', () =>
      [...this.#table.routers.values()].reduce((sum, { waiting }) => sum + waiting, 0),
    );
  }

  /** `demand` also counts a caller who was turned away, and is expected back. */
  waiting(count: 'demand' | 'waiting' = 'demand'): Demand[] {
    const { dc } = this.options.config;
    return [...this.#table.routers].flatMap(([pool, { [count]: calls }]) => (calls > 0 ? { pool, dc, calls } : []));
  }

  isWarm({ pool, version }: Pick<Invocation, 'pool' | 'version'>): boolean {
    const protocol = this.options.view.get('pools', pool)?.row.current.protocol;
    return protocol !== undefined && this.#table.routerOf(pool).isWarm({ protocol, version });
  }

  async request(
    call: Invocation,
    body: Buffer | Flowing,
    signal: Cancellation,
    orCold = false,
  ): Promise<Answer | undefined> {
    // A large body is not sent on the chance that a slot is free.
    const reserve = !Buffer.isBuffer(body) || body.length > SMALL_BODY_BYTES;
    const attempt = this.#overHttp(call, { body, signal });
    return plain(await this.#route(call, { protocol: 'http', signal, orCold }, reserve, attempt));
  }

  async upgrade(call: Invocation, signal: AbortSignal): Promise<Answer | Upgraded> {
    const attempt = this.#overHttp(call, { upgrade: 'websocket', signal });
    return this.#must(await this.#route(call, { protocol: 'http', signal, orCold: false }, false, attempt));
  }

  async openStream(call: Invocation, signal: AbortSignal): Promise<ClientHttp2Stream> {
    const attempt: Attempt<ClientHttp2Stream> = async ({ link, target: { timeoutMs } }, address, free) => {
      const headers = headerTable([...endToEnd(call.headers, 'host'), ...address]);
      const stream = await link
        .openStream({ ...headers, ':method': call.method, ':path': call.path ?? '/' }, signal)
        .catch((error) => {
          throw new WeftError('bad_request', `the call cannot be passed on: ${messageOf(error)}`);
        });
      if (!stream) return { outcome: 'unreachable', headers: [] };
      // The host ends a silent call, but its word would wait behind what the caller does not read.
      stream.setTimeout(timeoutMs);
      return stream
        .on('timeout', () => stream.readableFlowing || stream.destroy(stalled(timeoutMs)))
        .once('close', free);
    };
    return this.#must(await this.#route(call, { protocol: 'grpc', signal, orCold: false }, true, attempt));
  }

  async post(
    wish: EngineWish,
    large: boolean,
    prepare: Parameters<EnginePath['post']>[2],
  ): Promise<Answer | undefined> {
    const attempt: Attempt<Answer | Upgraded> = (route, address, free) => {
      const { path, headers, body } = prepare(route.target);
      return this.#overHttp({ method: 'POST', path, headers }, { body, signal: wish.signal })(route, address, free);
    };
    return plain(await this.#route(wish, slotWishOf(wish), large, attempt));
  }

  async connect(wish: EngineWish, onTry: (target: Target) => void): Promise<Duplex | undefined> {
    const opening = new AbortController();
    const giveUp = (): void => opening.abort(wish.signal.reason);
    wish.signal.throwIfAborted();
    wish.signal.addEventListener('abort', giveUp);
    const open = this.#overHttp({ method: 'GET', path: '/', headers: [] }, { upgrade: TUNNEL, signal: opening.signal });
    const reply = await this.#route(wish, slotWishOf(wish), false, (route, address, free) => {
      onTry(route.target);
      return open(route, address, free);
    }).finally(() => wish.signal.removeEventListener('abort', giveUp));
    if (!reply || 'socket' in reply) return reply?.socket;
    reply.body.destroy();
    throw new WeftError('function_failed', "the replica's host runs an older release");
  }

  isCutOff(pool: string): boolean {
    return this.#table.routers.get(pool)?.isCutOff ?? false;
  }

  suspect(pool: string, instance: string): void {
    const route = this.#table.routers.get(pool)?.routes.get(instance);
    if (route) route.suspectUntil = performance.now() + SUSPECT_MS;
  }

  expectBack(pool: string, withinMs: number, afterReadyMs: number): void {
    this.#table.routers.get(pool)?.expectBack(withinMs, afterReadyMs);
  }

  async stop(): Promise<void> {
    this.#table.close();
  }

  #must<Result>(result: Result | undefined): Result {
    if (result === undefined) throw new WeftError('no_replica', 'no replica took the call');
    return result;
  }

  #overHttp(
    call: Pick<Invocation, 'method' | 'path' | 'headers'>,
    more: Pick<ProxyRequest, 'body' | 'upgrade' | 'signal'>,
  ): Attempt<Answer | Upgraded> {
    const { method, path } = call;
    const headers = endToEnd(call.headers, 'content-length');
    if (path === undefined) headers.push(wire.ownPath, '1');
    const stream = more.body && 'stream' in more.body ? more.body.stream : undefined;
    return async (route, address, free) => {
      const sentAt = performance.now();
      const suspect = (): void => {
        route.suspectUntil = performance.now() + SUSPECT_MS;
      };
      let answered = false;
      // Without an answer the slot is freed by the caller of this, once it has noted why.
      let over = false;
      const onOver = (broken: boolean): void => {
        if (broken || (!answered && more.signal?.aborted && performance.now() - sentAt > PATIENCE_MS)) suspect();
        if (answered) free();
        else over = true;
      };

      const { timeoutMs } = route.target;
      const { body, upgrade, signal } = more;
      const request = { body, upgrade, signal, timeoutMs, method, path: path ?? '/', headers: headers.concat(address) };
      const reply = await route.link.send(request, onOver);
      if (!isWord(reply)) {
        answered = true;
        route.suspectUntil = 0;
        if (over) free();
        return reply;
      }
      if (reply.outcome === 'failed' || reply.outcome === 'timeout') {
        suspect();
        throw new WeftError(reply.outcome === 'failed' ? 'function_failed' : 'function_timeout', detailOf(reply));
      }
      if (stream && reply.outcome !== 'unreachable')
        throw new WeftError('no_replica', 'the slot that was kept for the call was lost before the call arrived');
      return reply;
    };
  }

  async #route<Result extends object>(
    { pool, version }: Pick<Invocation, 'pool' | 'version'>,
    wish: SlotWish,
    reserve: boolean,
    attempt: Attempt<Result>,
  ): Promise<Result | undefined> {
    const router = this.#table.routerOf(pool);
    const caller = { version, cameAt: performance.now(), ...wish };
    for (;;) {
      const lease = await router.acquire(caller);
      if (!lease) return undefined;
      let held = true;
      const free = (): void => {
        if (!held) return;
        held = false;
        this.#inFlight--;
        router.release(lease);
      };
      this.#inFlight++;
      try {
        const reply = await this.#try(lease, reserve, wish.signal, attempt, free);
        if (!isWord(reply)) return reply;
        wish.onDeclined?.();
        router.refused(lease.route, reply);
      } catch (error) {
        free();
        throw error;
      }
      free();
    }
  }

  async #try<Result extends object>(
    { route, token: granted }: Lease,
    reserve: boolean,
    signal: Cancellation,
    attempt: Attempt<Result>,
    free: () => void,
  ): Promise<Result | Word> {
    const address = [wire.instance, route.target.instance];
    let token = granted;
    if (reserve && token === undefined) {
      const word = await route.link.ask('reserve', address);
      token = valueIn(word.headers, wire.token);
      if (token === undefined) return word;
    }
    if (token !== undefined) address.push(wire.token, token);
    try {
      signal.throwIfAborted();
      return await attempt(route, address, free);
    } catch (error) {
      // The call may not have got as far as to use it.
      if (token !== undefined && codeOf(error) !== 'host_unreachable') void route.link.ask('release', address);
      throw error;
    }
  }
}
