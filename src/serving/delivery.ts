// Which way a call takes: straight to a replica, or through the request buffer.

import type { State } from '../raft-view/state.js';
import { codeOf, WeftError } from '../resources/errors.js';
import type { Invocation } from '../resources/invocation.js';
import { pause } from '../runtime/waiting.js';
import { type Bodies, SMALL_BODY_BYTES } from './bodies.js';
import type { Admitted } from './entrance.js';
import type { Cancellation } from './life.js';
import type { Answer, Flowing, StoredPath, Ticket, WarmPath } from './paths.js';
import { WaitClock, type WaitSettings } from './wait-clock.js';

/** The longest that a timer can wait. A stored call ends by itself long before. */
const FOR_GOOD_MS = 2 ** 31 - 1;
/** How often a held caller looks whether its pool has a rollout. */
const LOOK_EVERY_MS = 1000;

interface DeliveryOptions {
  warm: WarmPath;
  stored: StoredPath;
  bodies: Bodies;
  /** How long a caller who cannot poll is held while no replica is ready. */
  serving: WaitSettings;
  view: State;
}

/** A body's room in memory is given back once the call is stored, so the wait for its answer comes after that. */
type Sent = { answer: Answer } | { ticket: Ticket } | { adopted: true };

export class Delivery {
  constructor(private readonly options: DeliveryOptions) {}

  /** Holds the caller until there is an answer. */
  async held(admitted: Admitted, body: Flowing, signal: Cancellation): Promise<Answer> {
    const { warm, bodies } = this.options;
    const { call, named } = admitted;
    const { length = Number.POSITIVE_INFINITY } = body;
    if (!named && length > SMALL_BODY_BYTES) {
      // The caller of a chunked body may wait for the answer to begin before it sends the rest.
      const storable = length <= bodies.mostBytes;
      const answer = !storable || warm.isWarm(call) ? await warm.request(call, body, signal, storable) : undefined;
      if (answer) return answer;
    }
    const sent = await bodies.with(call.project, body, signal, (whole) => this.#send(admitted, whole, signal));
    return 'ticket' in sent ? this.#outwait(admitted, sent.ticket, signal) : sent.answer;
  }

  /** Undefined if there is no answer within `pollMs`. The call is then stored, and its result can be collected. */
  async polled(
    admitted: Admitted,
    body: Flowing,
    signal: AbortSignal,
    read: (whole: Buffer) => { body: Buffer; pollMs: number | undefined },
  ): Promise<Answer | undefined> {
    let deadline: number | undefined;
    const sent = await this.options.bodies.with(admitted.call.project, body, signal, (whole) => {
      const { body, pollMs } = read(whole);
      if (pollMs === undefined) return this.#send(admitted, body, signal);
      deadline = performance.now() + pollMs;
      return pollMs > 0 && !admitted.named && this.options.warm.isWarm(admitted.call)
        ? this.#sendUntil(admitted, body, pollMs, signal)
        : this.#store(admitted, body, signal);
    });
    if (!('ticket' in sent)) return 'answer' in sent ? sent.answer : undefined;
    if (deadline === undefined) return this.#outwait(admitted, sent.ticket, signal);
    const answer = await sent.ticket.answer(Math.max(0, deadline - performance.now()), signal);
    if (!answer && signal.aborted && !admitted.named) sent.ticket.cancel();
    return answer;
  }

  async #send(admitted: Admitted, body: Buffer, signal: Cancellation): Promise<Exclude<Sent, { adopted: true }>> {
    const { warm } = this.options;
    const { call, named } = admitted;
    const answer = !named && warm.isWarm(call) ? await warm.request(call, body, signal, true) : undefined;
    return answer ? { answer } : this.#store(admitted, body, signal);
  }

  /** Without NATS the caller waits here instead, unless it was promised a result that it can collect. */
  async #store(
    { call, named }: Admitted,
    body: Buffer,
    signal: Cancellation,
  ): Promise<Exclude<Sent, { adopted: true }>> {
    signal.throwIfAborted();
    try {
      return { ticket: await this.options.stored.submit(call, body, { keep: named }) };
    } catch (error) {
      const answer = !named && codeOf(error) === 'unavailable' && (await this.options.warm.request(call, body, signal));
      if (!answer) throw error;
      return { answer };
    }
  }

  async #sendUntil(admitted: Admitted, body: Buffer, pollMs: number, signal: AbortSignal): Promise<Sent> {
    const { call } = admitted;
    // Once the call is stored it outlives its caller.
    const [attempt, decided] = [new AbortController(), new AbortController()];
    const abort = (): void => attempt.abort(signal.reason);
    signal.throwIfAborted();
    signal.addEventListener('abort', abort);
    const running = this.options.warm.request(call, body, attempt.signal, true);
    const late = pause(pollMs, decided.signal).then(() => 'late' as const);
    let first = await Promise.race([running, late]).finally(() => decided.abort());
    if (first === 'late') {
      if (await this.#adopt(call, body, running)) {
        signal.removeEventListener('abort', abort);
        return { adopted: true };
      }
      first = await running;
    }
    return first ? { answer: first } : this.#store(admitted, body, signal);
  }

  /** False if it cannot be stored. A 202 would then promise too much, so the caller is held. */
  #adopt(call: Invocation, body: Buffer, running: Promise<Answer | undefined>): Promise<boolean> {
    return this.options.stored.adopt(call, body, running).then(
      () => true,
      () => false,
    );
  }

  async #outwait({ call, named }: Admitted, ticket: Ticket, signal: Cancellation): Promise<Answer> {
    const [over, settled] = [new AbortController(), new AbortController()];
    const abort = (): void => over.abort(signal.reason);
    signal.addEventListener('abort', abort);
    if (signal.aborted) abort();
    const clock = new WaitClock(this.options.serving);
    const kept = named ? ', and the call stays stored' : '';
    const late = (): WeftError =>
      new WeftError('no_replica', `no replica became ready within ${clock.waitMs / 1000} s${kept}`);
    this.#runOut(call, clock, settled.signal).then(
      () => settled.signal.aborted || over.abort(late()),
      (error) => over.abort(error),
    );
    const answer = await ticket.answer(FOR_GOOD_MS, over.signal).finally(() => settled.abort());
    if (answer) return answer;
    if (!named) ticket.cancel();
    over.signal.throwIfAborted();
    throw new WeftError('unavailable', `this gateway is stopping${kept}`);
  }

  async #runOut(call: Invocation, clock: WaitClock, signal: AbortSignal): Promise<void> {
    const { warm, view } = this.options;
    for (let since = performance.now(); !signal.aborted; ) {
      clock.note(view.get('pools', call.pool)?.row);
      const leftMs = clock.leftMs(since);
      if (leftMs > 0) await pause(Math.min(leftMs, LOOK_EVERY_MS), signal);
      // A call that a replica may be running is not given up.
      else if (warm.isWarm(call)) since = performance.now();
      else return;
    }
  }
}
