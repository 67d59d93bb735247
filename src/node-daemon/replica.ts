// One replica on this host: its health, its slots, and the line of those that wait for one.

import { once } from 'node:events';
import type { IncomingMessage } from 'node:http';
import type { Socket } from 'node:net';
import type { Readable } from 'node:stream';
import { WeftError } from '../resources/errors.js';
import type { ReplicaLoad } from '../resources/guest.js';
import { type Invocation, VERSION_HEADER } from '../resources/invocation.js';
import { valueIn } from '../rpc/header-lists.js';
import { endToEnd } from '../rpc/proxy-wire.js';
import type { Log } from '../runtime/log.js';
import { Notifier, pause } from '../runtime/waiting.js';
import { isForwarded } from '../vmm/user-network.js';
import { DialPace } from './dial-pace.js';
import { asCallError, askGuest, GuestSocket } from './guest-http.js';
import { checkHealth } from './health-check.js';
import type { Slot } from './replica-slots.js';
import type { RunningReplica } from './replica-source.js';

const FAILURES_IN_A_ROW = 3;
const MOST_IN_LINE = 256;
/** What a guest wrote before it ended may still be on its way. */
const LAST_WORDS_MS = 2000;

export type CallSource = 'gateway' | 'buffer';

interface ReplicaOptions {
  log: Log;
  checkEveryMs: number;
  /** Asks the source itself, since its notice of a change comes later than the change. */
  isListed(): boolean;
  beforeFirstCall(): Promise<void>;
  /** Its health changed, or it may stop. */
  onGate(): void;
  onSlots(): void;
  /** The leader should hear of its load now. */
  onLoad(): void;
  onCall(source: CallSource): void;
}

export class ReplicaSlot implements Slot {
  /** Set once it has been used for a call. */
  socket: Socket | undefined;

  constructor(
    readonly replica: Replica,
    readonly source: CallSource,
  ) {}

  /** The call's own connection. It ends with the slot. */
  async connect(): Promise<Socket> {
    const socket = this.replica.dialFor(this);
    this.socket = socket;
    socket.setTimeout(this.replica.listed.serving.timeoutMs, () => socket.destroy(this.silence()));
    await once(socket, 'connect').catch((error) => Promise.reject(asCallError(error)));
    if (socket.destroyed) throw asCallError(socket.errored);
    return socket;
  }

  silence(): WeftError {
    const seconds = this.replica.listed.serving.timeoutMs / 1000;
    return new WeftError('function_timeout', `the call passed no byte for ${seconds} s, the function's timeout`);
  }

  async send(
    call: Pick<Invocation, 'method' | 'path' | 'headers'>,
    body: Readable,
    length: number | undefined,
    signal: AbortSignal,
  ): Promise<IncomingMessage> {
    signal.throwIfAborted();
    const abort = (): void => this.abort('it was called off');
    const answer = this.ask(call, body, length);
    signal.addEventListener('abort', abort);
    this.socket?.once('close', () => signal.removeEventListener('abort', abort));
    return answer;
  }

  async ask(
    { method, path, headers }: Pick<Invocation, 'method' | 'path' | 'headers'>,
    body: Readable | undefined,
    length: number | undefined,
    upgrade?: string,
  ): Promise<IncomingMessage> {
    this.replica.noteCall(headers);
    const socket = await this.connect();
    const { serving } = this.replica.listed;
    const all = [...endToEnd(headers, VERSION_HEADER, 'content-length'), VERSION_HEADER, serving.version];
    if (upgrade) all.push('upgrade', upgrade);
    try {
      const answer = await askGuest(socket, { method, path: path ?? serving.path, headers: all, body, length });
      this.replica.heard(socket);
      return answer;
    } catch (error) {
      throw asCallError(error);
    }
  }

  abort(why: string): void {
    if (this.socket?.destroyed === false)
      this.socket.destroy(new WeftError('function_failed', `the call ended: ${why}`));
  }

  release(): void {
    this.abort('it was called off');
    this.replica.giveBack(this);
  }
}

export class Replica {
  health: { ready: boolean; reason?: string | undefined } = { ready: false };
  readonly #slots = new Set<ReplicaSlot>();
  readonly #line = new Set<(slot: ReplicaSlot | undefined) => void>();
  readonly #relisted = new Notifier();
  readonly #pace = new DialPace();
  readonly #ended = new AbortController();
  #check: Socket | undefined;
  #lastTaker: CallSource = 'buffer';
  #idleSince = performance.now();
  #heardAt = performance.now();
  #drain: { timer: NodeJS.Timeout; over: boolean } | undefined;

  constructor(
    public listed: RunningReplica,
    private readonly options: ReplicaOptions,
  ) {
    void this.#watchHealth();
  }

  noteCall(headers: readonly string[]): void {
    const { log } = this.options;
    if (!log.isLevelEnabled('debug')) return;
    const requestId = valueIn(headers, 'nvcf-reqid') ?? valueIn(headers, 'x-request-id');
    log.debug({ requestId, instance: this.listed.instance }, 'passing a call to a replica');
  }

  get open(): boolean {
    return this.health.ready && !this.listed.stopping && !this.#drain && !this.#ended.signal.aborted;
  }

  get free(): number {
    return this.open ? Math.max(0, this.listed.serving.concurrency - this.#slots.size) : 0;
  }

  /** While gateways stand in line no slot is ever free, so the buffer is offered the next one when it is its turn. */
  get freeForBuffer(): number {
    return this.#line.size > 0 && this.#lastTaker === 'gateway' ? 1 : this.free;
  }

  get load(): ReplicaLoad {
    const inFlight = this.#slots.size;
    const stored = [...this.#slots].filter(({ source }) => source === 'buffer').length;
    const idleMs = inFlight > 0 ? 0 : Math.floor(performance.now() - this.#idleSince);
    return { instance: this.listed.instance, inFlight, stored, idleMs };
  }

  relist(listed: RunningReplica): void {
    this.listed = listed;
    this.#relisted.notify();
    this.#serveLine();
  }

  take(source: CallSource): ReplicaSlot | undefined {
    if (this.free === 0) return undefined;
    const slot = new ReplicaSlot(this, source);
    this.#slots.add(slot);
    this.#lastTaker = source;
    if (this.free === 0) this.options.onLoad();
    this.options.onSlots();
    return slot;
  }

  /** For a replica that is full. `done` is called once, unless the function that this returns is called first. */
  standInLine(holdMs: number, done: (slot: ReplicaSlot | undefined) => void): () => void {
    const leave = (): void => {
      clearTimeout(timer);
      this.#line.delete(finish);
    };
    const finish = (slot: ReplicaSlot | undefined): void => {
      leave();
      done(slot);
    };
    const timer = setTimeout(() => finish(undefined), holdMs);
    if (this.#line.size < MOST_IN_LINE) this.#line.add(finish);
    this.options.onSlots();
    return leave;
  }

  giveBack(slot: ReplicaSlot): void {
    if (!this.#slots.delete(slot)) return;
    if (slot.socket) this.#idleSince = performance.now();
    // Gateways and the buffer take turns: whoever hears of the slot first takes it.
    if (this.#lastTaker === 'buffer') this.#serveLine();
    this.options.onSlots();
    this.#serveLine();
    if (this.#drain && this.#slots.size === 0) this.options.onGate();
  }

  heard(over?: Socket): void {
    if (over) this.#pace.passed(over);
    this.#heardAt = performance.now();
  }

  dialFor(slot: ReplicaSlot): Socket {
    if (!this.#slots.has(slot) || slot.socket) throw new WeftError('function_failed', 'the call has no slot');
    this.options.onCall(slot.source);
    return this.#dial();
  }

  mayStop(): boolean {
    if (!this.#drain) {
      const expire = (): void => {
        drain.over = true;
        this.options.onGate();
      };
      const drain = { timer: setTimeout(expire, this.listed.serving.drainMs), over: false };
      this.#drain = drain;
      this.#serveLine();
      this.options.onSlots();
    }
    return this.#drain.over || this.#slots.size === 0;
  }

  /** Its command has ended, or this daemon does. Behind a bridge, nothing else would end its calls. */
  end(): void {
    this.#ended.abort();
    clearTimeout(this.#drain?.timer);
    this.#check?.destroy(new Error('the replica has ended'));
    this.#serveLine();
    const abortAll = (): void => {
      for (const slot of this.#slots) slot.abort('its replica has stopped');
    };
    setTimeout(abortAll, LAST_WORDS_MS).unref();
  }

  /** By the time that it connects, the address may be another guest's. Nothing has been written then. */
  #dial(): Socket {
    const { reach } = this.listed;
    const socket = new GuestSocket();
    const dial = (): void => void socket.connect(reach.port, reach.address);
    if (isForwarded(reach)) this.#pace.inTurn(socket, dial);
    else dial();
    const verify = (): void => {
      if (this.#ended.signal.aborted || !this.options.isListed())
        socket.destroy(new WeftError('function_failed', 'the replica has stopped'));
    };
    return socket.once('connect', verify);
  }

  #serveLine(): void {
    for (const finish of this.#line) {
      if (this.open && this.free === 0) return;
      this.#line.delete(finish);
      finish(this.take('gateway'));
    }
  }

  #setHealth(health: Replica['health']): void {
    if (this.#ended.signal.aborted || (health.ready === this.health.ready && health.reason === this.health.reason))
      return;
    this.health = health;
    this.#serveLine();
    this.options.onGate();
    this.options.onSlots();
  }

  async #watchHealth(): Promise<void> {
    const { signal } = this.#ended;
    const { checkEveryMs, beforeFirstCall } = this.options;
    const { healthPath, port } = this.listed.serve;
    // With QEMU's user networking, a connection that is made too early hangs for seconds.
    if (!this.listed.listening) this.health = { ready: false, reason: `nothing listens on port ${port} yet` };
    while (!(this.listed.listening || signal.aborted))
      await this.#relisted.until(() => this.listed.listening, 60_000, signal);

    const check = () => {
      if (healthPath === undefined) return undefined;
      this.#check = this.#dial();
      return checkHealth(this.#check, healthPath, this.listed.serve);
    };
    for (const since = performance.now(); !signal.aborted; ) {
      const failure = await check();
      if (!failure) break;
      this.#setHealth({ ready: false, reason: failure.reason });
      await pause(Math.min(500, 10 + (performance.now() - since) / 20), signal);
    }
    if (signal.aborted) return;
    await beforeFirstCall();
    this.#idleSince = this.#heardAt = performance.now();
    this.#setHealth({ ready: true });

    for (let failures = 0; healthPath !== undefined; ) {
      await pause(failures > 0 ? checkEveryMs / 3 : checkEveryMs, signal);
      if (signal.aborted) return;
      const startedAt = performance.now();
      const failure = await check();
      if (!failure) {
        failures = 0;
        this.heard();
        this.#setHealth({ ready: true });
      } else if (!(failure.silent && this.#wasBusy(startedAt)) && ++failures >= FAILURES_IN_A_ROW)
        this.#setHealth({ ready: false, reason: failure.reason });
    }
  }

  /** Callers who give up and are followed by others must not hide for ever that it hangs. */
  #wasBusy(since: number): boolean {
    const calls = [...this.#slots].flatMap(({ socket }) => socket ?? []);
    if (calls.some(({ bytesRead }) => bytesRead > 0)) this.heard();
    const hadCalls = calls.length > 0 || this.#idleSince >= since;
    return hadCalls && since - this.#heardAt < this.listed.serving.timeoutMs + this.options.checkEveryMs;
  }
}
