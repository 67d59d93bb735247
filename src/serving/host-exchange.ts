// One request to a host's proxy, through undici's dispatcher.

import { Socket } from 'node:net';
import { type Duplex, PassThrough, Readable } from 'node:stream';
import type { Dispatcher } from 'undici';
import { codeOf, messageOf, WeftError } from '../resources/errors.js';
import { valueIn } from '../rpc/header-lists.js';
import { endToEnd, MOST_DECLINE_BYTES, wire } from '../rpc/proxy-wire.js';
import type { Cancellation } from './life.js';
import type { Answer, Flowing } from './paths.js';

/** Above MOST_DECLINE_BYTES: a host closes after those, and undici takes a close while it is paused for a failure. */
const BUFFER_BYTES = 2 * MOST_DECLINE_BYTES;

export interface ProxyRequest {
  method: string;
  path: string;
  headers: string[];
  /** A stream is not read until the request is on its way. */
  body?: Buffer | Flowing | undefined;
  upgrade?: string | undefined;
  signal?: Cancellation | undefined;
  /** How long the answer may lie unread while nothing is sent. The host's own close would wait behind it. */
  timeoutMs?: number | undefined;
}

/** The host's own answer. `unreachable` means that nothing was sent. */
export interface Word {
  outcome: string;
  headers: string[];
}

export interface Upgraded {
  headers: string[];
  socket: Duplex;
}

interface Witness {
  onHeard(): void;
  /** Called once, when the host has nothing more to do for it. `broken` if it failed after it began to answer. */
  onOver(broken: boolean): void;
}

export function stalled(timeoutMs: number): WeftError {
  return new WeftError('function_timeout', `the call passed no byte for ${timeoutMs / 1000} s, the function's timeout`);
}

function textOf(raw: readonly (Buffer | string)[] | null): string[] {
  return (raw ?? []).map((each, at) => {
    const text = typeof each === 'string' ? each : each.toString('latin1');
    return at % 2 === 0 ? text.toLowerCase() : text;
  });
}

export class HostExchange implements Dispatcher.DispatchHandler {
  #abort: ((error: Error) => void) | undefined;
  #failure: Error | undefined;
  #body: Readable | undefined;
  #word: Word | undefined;
  #upload: { from: Readable; to: PassThrough } | undefined;
  #over = false;
  #stall: NodeJS.Timeout | undefined;

  constructor(
    private readonly request: ProxyRequest,
    private readonly witness: Witness,
    private readonly resolve: (reply: Answer | Upgraded | Word) => void,
    private readonly reject: (error: unknown) => void,
  ) {}

  start(dispatcher: Dispatcher): void {
    const { method, path, body, upgrade = null, signal } = this.request;
    let { headers } = this.request;
    if (body && 'stream' in body) {
      this.#upload = { from: body.stream, to: new PassThrough().on('error', () => {}) };
      this.#upload.to.write('-');
      headers = [...headers, wire.padded, '1'];
      if (body.length !== undefined) headers.push('content-length', String(body.length + 1));
    }
    signal?.addEventListener('abort', this.#onSignal);
    const sent = Buffer.isBuffer(body) ? body : (this.#upload?.to ?? null);
    dispatcher.dispatch({ method, path, headers, body: sent, upgrade, reset: false }, this);
  }

  onConnect(abort: (error?: Error) => void): void {
    this.#abort = abort;
    if (this.#failure) abort(this.#failure);
    else if (this.#upload?.from.readableAborted) this.#onUploadClosed();
    else
      this.#upload?.from
        .on('error', () => {})
        .once('close', this.#onUploadClosed)
        .on('data', this.#onUpload)
        .pipe(this.#upload.to);
  }

  onHeaders(status: number, raw: Buffer[], resume: () => void): boolean {
    this.witness.onHeard();
    if (status < 200) return true;
    const headers = textOf(raw);
    const outcome = valueIn(headers, wire.outcome);
    if (outcome !== undefined) {
      this.#word = { outcome, headers };
      return true;
    }
    const body = new Readable({
      highWaterMark: BUFFER_BYTES,
      read: () => {
        clearTimeout(this.#stall);
        this.#stall = undefined;
        // The connection may be another call's by now.
        if (!this.#over) resume();
      },
      destroy: (error, done) => {
        if (!this.#over) this.#cancel(error ?? new Error('nobody reads the answer'));
        done(error);
      },
    });
    this.#body = body.on('error', () => {});
    this.resolve({ status, headers: endToEnd(headers), body });
    return true;
  }

  onData(chunk: Buffer): boolean {
    this.witness.onHeard();
    if (this.#body?.push(chunk) ?? true) return true;
    const { timeoutMs } = this.request;
    if (timeoutMs && !this.#over) this.#stall ??= setTimeout(() => this.#cancel(stalled(timeoutMs)), timeoutMs).unref();
    return false;
  }

  onComplete(): void {
    if (this.#word) this.resolve(this.#word);
    this.#finish(false);
    this.#body?.push(null);
  }

  onUpgrade(_: number, raw: Buffer[] | string[] | null, socket: Duplex): void {
    this.witness.onHeard();
    this.#abort = () => socket.destroy();
    socket.on('error', () => {}).once('close', () => this.#finish(false));
    const { timeoutMs } = this.request;
    if (timeoutMs && socket instanceof Socket)
      socket.setTimeout(timeoutMs).on('timeout', () => socket.readableFlowing || socket.destroy(stalled(timeoutMs)));
    this.resolve({ headers: endToEnd(textOf(raw)), socket });
  }

  onError(error: Error): void {
    if (this.#over) return;
    const cause = messageOf(error);
    if (this.#body) this.#body.destroy(this.#finished(true, 'function_failed', `the answer broke off (${cause})`));
    else if (['UND_ERR_INVALID_ARG', 'UND_ERR_NOT_SUPPORTED'].includes(String(codeOf(error))))
      this.reject(this.#finished(false, 'bad_request', `the call cannot be passed on: ${cause}`));
    else if (this.#abort)
      this.reject(this.#finished(false, 'host_unreachable', `the replica's host was lost during the call (${cause})`));
    else {
      this.resolve({ outcome: 'unreachable', headers: [wire.detail, encodeURIComponent(cause)] });
      this.#finish(false);
    }
  }

  #finished(broken: boolean, ...error: ConstructorParameters<typeof WeftError>): WeftError {
    this.#finish(broken);
    return new WeftError(...error);
  }

  readonly #onSignal = (): void => {
    const reason: unknown = this.request.signal?.reason;
    this.#cancel(reason instanceof Error ? reason : new Error('the call was called off'));
  };

  readonly #onUpload = (): void => void this.#stall?.refresh();

  readonly #onUploadClosed = (): void => {
    if (!this.#upload?.from.readableEnded) this.#cancel(new WeftError('bad_request', "the call's body broke off"));
  };

  #cancel(error: Error): void {
    this.#failure = error;
    this.reject(error);
    this.#finish(false);
    this.#abort?.(error);
    this.#body?.destroy(error);
  }

  #finish(broken: boolean): void {
    if (this.#over) return;
    this.#over = true;
    clearTimeout(this.#stall);
    this.request.signal?.removeEventListener('abort', this.#onSignal);
    this.#upload?.from.off('close', this.#onUploadClosed).off('data', this.#onUpload).unpipe(this.#upload.to);
    // After an early answer, the rest of the body would stand before the caller's next request.
    if (this.#abort) this.#upload?.from.resume();
    this.witness.onOver(broken);
  }
}
