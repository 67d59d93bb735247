// The two ways from a gateway to a replica. The protocol adapters know nothing else of them.

import type { ClientHttp2Stream } from 'node:http2';
import type { Duplex, Readable } from 'node:stream';
import type { Invocation } from '../resources/invocation.js';
import type { Cancellation } from './life.js';
import type { Target } from './routes.js';

/** What a replica answered. Its headers are a tenant's word. Whoever gets one must read or destroy its body. */
export interface Answer {
  status: number;
  /** Names, in lower case, and values in turn. None is hop-by-hop. */
  headers: string[];
  /** It fails, and never just ends, if the replica broke off. Destroying it aborts the call. */
  body: Readable;
}

/** An answer that had all arrived before any of it was passed on. It holds nothing open. */
export interface WholeAnswer extends Omit<Answer, 'body'> {
  bytes: Buffer;
}

/** A body that can be read only once. `length` is set if the caller announced it. */
export interface Flowing {
  stream: Readable;
  length: number | undefined;
}

/**
 * Straight to a ready replica, touching neither etcd nor NATS. Each method waits for a slot, counts as demand meanwhile,
 * and throws `no_replica` after `serving.wait`, or `queue_full`. `signal` aborts the wait and the call.
 */
export interface WarmPath {
  /** Whether a replica is ready, full or not. */
  isWarm(call: Pick<Invocation, 'pool' | 'version'>): boolean;
  /** With `orCold`, it gives undefined as soon as no replica is left to wait for. No replica has then seen the call. */
  request(
    call: Invocation,
    body: Buffer | Flowing,
    signal: Cancellation,
    orCold?: boolean,
  ): Promise<Answer | undefined>;
  /** A WebSocket handshake. The slot is held until the socket closes. */
  upgrade(call: Invocation, signal: AbortSignal): Promise<Answer | { headers: string[]; socket: Duplex }>;
  /** A gRPC call, with a slot taken and its headers sent. The slot is held until the stream closes. */
  openStream(call: Invocation, signal: AbortSignal): Promise<ClientHttp2Stream>;
}

/** What a call to a model asks of its pool. */
export interface EngineWish {
  pool: string;
  /** The model's name. */
  member: string;
  /** How long it may wait for a slot. Then it gets `no_replica`. */
  waitMs: number;
  /** Instances that have failed it. With any, it does not wait for a replica to start, and gets undefined. */
  avoid: ReadonlySet<string>;
  signal: Cancellation;
  /** It gets `host_unreachable` as soon as the pool `isCutOff`. */
  unlessCutOff: boolean;
  /** A host did not take it, so no replica has seen it, and it waits again. */
  onDeclined(): void;
}

/** The warm path, for callers whose request depends on the replica that takes it. */
export interface EnginePath {
  /** `prepare` is called for each replica that is tried. Only the last can have seen its request. */
  post(
    wish: EngineWish,
    large: boolean,
    prepare: (target: Target) => { path: string; headers: string[]; body: Buffer },
  ): Promise<Answer | undefined>;
  /** A connection to a replica's port, which holds a slot until it is closed. The signal only aborts the wait for it. */
  connect(wish: EngineWish, onTry: (target: Target) => void): Promise<Duplex | undefined>;
  /** Whether it has replicas, and the host of none answers. */
  isCutOff(pool: string): boolean;
  /** Makes a replica the last choice for a while. */
  suspect(pool: string, instance: string): void;
  /** Keeps a replica wanted for a caller who was turned away: for `withinMs`, but only `afterReadyMs` once there is one. */
  expectBack(pool: string, withinMs: number, afterReadyMs: number): void;
}

/** A stored call, as the gateway that holds its caller sees it. */
export interface Ticket {
  /**
   * The answer, as it streams in; or undefined after `waitMs` or once `signal` aborts, and then the result is kept
   * for `collect`. A call that ended without an answer throws its stated error.
   */
  answer(waitMs: number, signal: AbortSignal): Promise<Answer | undefined>;
  /** For a call that nobody can collect: it is not started, or is aborted. */
  cancel(): void;
}

/** Through the replicated request buffer. While NATS is away, each method throws `unavailable`. */
export interface StoredPath {
  /**
   * Settles once the call is replicated. Throws `queue_full` at a limit. With `keep`, its result is kept although a
   * caller gets it; and if its project has a call of that id already, that one is joined and nothing new is stored.
   */
  submit(call: Invocation, body: Buffer, options: { keep: boolean }): Promise<Ticket>;
  /**
   * Stores a call that this gateway has on the warm path, so that it can be answered with 202. Its result is kept. It is
   * run again only if `running` fails or gives undefined, or this gateway is lost. If this throws, `running` is untouched.
   */
  adopt(call: Invocation, body: Buffer, running: Promise<Answer | undefined>): Promise<void>;
  /**
   * Undefined unless `mayRead` holds for a project with such a call, and its pool. Otherwise it waits up to `waitMs` for the result,
   * and has no `answer` if the call is still under way. A call that ended without an answer throws its stated error.
   */
  collect(
    id: string,
    mayRead: (project: string, pool?: string) => boolean,
    waitMs: number,
    signal: AbortSignal,
  ): Promise<{ answer?: Answer } | undefined>;
}
