// The agent's end of one host's WorkerService streams. Nothing that the host says is believed beyond its own replicas.

import { type ServerDuplexStream, status } from '@grpc/grpc-js';
import { WeftError } from '../resources/errors.js';
import { endToEnd } from '../rpc/proxy-wire.js';
import { writeAll } from '../rpc/streams.js';
import {
  type AnswerHead,
  type Invitation,
  type RunInput,
  type RunOutput,
  WORKER_HEARTBEAT_MS,
  type WorkerNews,
  type WorkerOffers,
} from '../rpc/worker-contract.js';
import { Notifier } from '../runtime/waiting.js';
import type { Reply } from './attempts.js';

export type PullCall = ServerDuplexStream<WorkerOffers, WorkerNews>;
export type RunCall = ServerDuplexStream<RunOutput, RunInput>;

/** A Run stream whose token has been read. */
interface Accepted {
  call: RunCall;
  outputs: AsyncIterator<RunOutput>;
}

/** A replica that has just broken a call off has most likely died, and its host will soon say so. */
const COOL_MS = 1000;
const MOST_UNREAD_NEWS = 20_000;

interface SessionOptions {
  host: string;
  keyHash: string;
  /** Of the host's certificate. */
  fingerprint: string | undefined;
  silenceMs: number;
  news(): Pick<WorkerNews, 'backlog' | 'better'>;
  /** Called when a slot may have come free, or the session has ended. */
  onChange(): void;
}

/** An answer's headers without those of its hop, and the length that its body must have, if they settle that. */
function framingOf({ status, headers }: AnswerHead, method: string): { headers: string[]; length: number | undefined } {
  const announced = headers.filter((_, index) => index % 2 === 1 && headers[index - 1] === 'content-length').join();
  const length = /^\d{1,15}$/.test(announced) ? Number(announced) : undefined;
  return {
    headers: length === undefined ? endToEnd(headers, 'content-length') : endToEnd(headers),
    length: method === 'HEAD' || status === 204 || status === 304 ? 0 : length,
  };
}

export class WorkerSession {
  offers: WorkerOffers['offers'] = [];
  readonly #over = new AbortController();
  /** By instance: slots that are spoken for, though the offers still show them. */
  readonly #taken = new Map<string, number>();
  /** The instances of the invitations that the host has not seen yet, in order. */
  readonly #unseen: string[] = [];
  readonly #invited = new Map<string, (accepted: Accepted | undefined) => void>();
  readonly #coolUntil = new Map<string, number>();
  readonly #ended = new Notifier();
  readonly #heartbeat: NodeJS.Timeout;
  #invitations = 0;
  #backlog = false;
  #silentMs = 0;

  constructor(
    private readonly call: PullCall,
    readonly options: SessionOptions,
  ) {
    // Counted in beats, so that a stall of this process is not taken for the host's silence.
    this.#heartbeat = setInterval(() => {
      this.#silentMs += WORKER_HEARTBEAT_MS;
      if (this.#silentMs > options.silenceMs || call.writableLength > MOST_UNREAD_NEWS) this.end('it is silent');
      else this.#tell();
    }, WORKER_HEARTBEAT_MS);
    call.on('data', (message: WorkerOffers) => this.#hear(message));
    for (const event of ['cancelled', 'end', 'error']) call.on(event, () => this.end('its connection ended'));
    this.#tell();
  }

  get isOver(): boolean {
    return this.#over.signal.aborted;
  }

  freeOf({ instance, free }: WorkerOffers['offers'][number]): number {
    if (this.isOver || performance.now() < (this.#coolUntil.get(instance) ?? 0)) return 0;
    return free - (this.#taken.get(instance) ?? 0);
  }

  /** Returns the way to give the slot back, which is safe to repeat. */
  reserve(instance: string): () => void {
    let held = true;
    this.#count(instance, 1);
    return () => {
      if (!held) return;
      held = false;
      this.#count(instance, -1);
      this.options.onChange();
    };
  }

  /** Tells the host at once if calls have begun to wait for it. */
  noteBacklog(): void {
    if (!this.#backlog && this.options.news().backlog) this.#tell();
  }

  /** False if this session has no such invitation open. */
  accept(token: string, accepted: Accepted): boolean {
    const resolve = this.#invited.get(token);
    resolve?.(accepted);
    return resolve !== undefined;
  }

  /** Undefined if the host does not take the call. `signal` must abort in the end. */
  async run(
    invitation: Invitation,
    method: string,
    inputs: AsyncIterable<RunInput>,
    signal: AbortSignal,
  ): Promise<Reply | undefined> {
    const accepted = await this.#invite(invitation, signal);
    if (!accepted) return undefined;
    const { call, outputs } = accepted;
    const { host } = this.options;
    let broken: Error | undefined;
    let interrupt: ((error: Error) => void) | undefined;
    const stop = (error: Error): void => {
      if (broken) return;
      broken = error;
      stopListening();
      interrupt?.(error);
      this.#tell({ over: invitation.token });
      call.emit('error', { code: status.ABORTED, details: error.message });
    };
    const lost = (why: unknown): Error => new Error(`host ${host} was lost while it ran the call: ${why}`);
    const stopListening = this.#ended.listen(() => stop(lost(this.#over.signal.reason)));
    const abort = (): void => stop(new Error('the call is over'));
    signal.addEventListener('abort', abort, { once: true });
    if (signal.aborted || this.isOver) abort();
    writeAll(call, inputs, signal).catch(stop);

    const next = async (): Promise<RunOutput> => {
      if (broken) throw broken;
      const { done, value } = await new Promise<IteratorResult<RunOutput>>((resolve, reject) => {
        interrupt = reject;
        outputs.next().then(resolve, () => reject(lost('its stream broke')));
      });
      if (done) throw lost('its stream ended');
      if (!value.failure) return value;
      const { message, timedOut } = value.failure;
      if (!timedOut) this.#coolUntil.set(invitation.instance, performance.now() + COOL_MS);
      throw new WeftError(timedOut ? 'function_timeout' : 'function_failed', message);
    };
    const { head } = await next();
    if (!head) throw lost('it sent no status');
    const { headers, length } = framingOf(head, method);
    async function* body(): AsyncGenerator<Uint8Array> {
      let bytes = 0;
      for (let output = await next(); !output.end; output = await next()) {
        bytes += output.data?.length ?? 0;
        if (bytes > (length ?? bytes)) break;
        if (output.data?.length) yield output.data;
      }
      if (bytes !== (length ?? bytes)) throw new Error('the answer does not have the length that it announced');
    }
    return { status: head.status, headers, body: body() };
  }

  end(why: string): void {
    if (this.isOver) return;
    this.#over.abort(why);
    clearInterval(this.#heartbeat);
    this.offers = [];
    for (const resolve of [...this.#invited.values()]) resolve(undefined);
    this.#ended.notify();
    this.call.emit('error', { code: status.UNAVAILABLE, details: why });
    this.options.onChange();
  }

  #invite(invitation: Invitation, signal: AbortSignal): Promise<Accepted | undefined> {
    if (this.isOver || signal.aborted) return Promise.resolve(undefined);
    const { token, instance } = invitation;
    return new Promise((resolve) => {
      const settle = (accepted: Accepted | undefined): void => {
        this.#invited.delete(token);
        clearTimeout(timer);
        signal.removeEventListener('abort', giveUp);
        resolve(accepted);
      };
      const giveUp = (): void => settle(undefined);
      const timer = setTimeout(giveUp, 2 * this.options.silenceMs);
      signal.addEventListener('abort', giveUp);
      this.#invited.set(token, settle);
      this.#invitations++;
      this.#unseen.push(instance);
      this.#count(instance, 1);
      this.#tell({ invitation });
    });
  }

  #hear({ offers, invitationsSeen, declined }: WorkerOffers): void {
    if (this.isOver) return;
    this.#silentMs = 0;
    this.offers = offers;
    const seen = this.#unseen.length - (this.#invitations - invitationsSeen);
    for (const instance of this.#unseen.splice(0, Math.max(0, seen))) this.#count(instance, -1);
    for (const token of declined) this.#invited.get(token)?.(undefined);
    for (const [instance, until] of this.#coolUntil) if (until < performance.now()) this.#coolUntil.delete(instance);
    this.options.onChange();
  }

  #count(instance: string, change: number): void {
    const taken = (this.#taken.get(instance) ?? 0) + change;
    if (taken > 0) this.#taken.set(instance, taken);
    else this.#taken.delete(instance);
  }

  #tell(about?: Pick<WorkerNews, 'invitation' | 'over'>): void {
    if (this.isOver) return;
    const news = about ? { backlog: true, better: [] } : this.options.news();
    this.#backlog = news.backlog;
    this.call.write({ ...news, ...about, silenceMs: this.options.silenceMs });
  }
}
