// One request to a provider or a peer, through undici's dispatcher.

import { Readable } from 'node:stream';
import type { Dispatcher } from 'undici';
import { WeftError } from '../resources/errors.js';
import { valueIn } from '../rpc/header-lists.js';
import type { Cancellation } from '../serving/life.js';
import type { ModelAnswer } from './model-call.js';

const BUFFER_BYTES = 64 * 1024;
/** All else could name the account there, or set a cookie. The encoding is kept only to be refused. */
const KEPT_HEADERS = new Set(['content-type', 'content-length', 'content-encoding', 'retry-after']);
const KEPT_LENGTHS = new Set([...KEPT_HEADERS].map(({ length }) => length));

export interface RemoteRequest {
  method: 'GET' | 'POST';
  path: string;
  headers: string[];
  body: Buffer | null;
  /** How long it may pass no byte. */
  timeoutMs: number;
  signal: Cancellation;
}

/** No answer began. Its message names no address, so a caller may see it. `cause` is for admins. */
export class Unanswered extends WeftError {
  constructor(
    override readonly cause: Error,
    /** False if no connection was made, so that the server cannot have seen the request. */
    readonly sent: boolean,
  ) {
    super('model_failed', `its server ${sent ? 'gave no valid answer' : 'cannot be reached'}`);
  }
}

interface Held {
  status: number;
  headers: string[];
  resume(): void;
  chunks: Buffer[];
  bytes: number;
}

/** Anything else needs a closer look, or is metered as it flows. */
function mayBeWhole({ status, headers }: Held): boolean {
  if (status !== 200 || valueIn(headers, 'content-encoding') !== undefined) return false;
  return valueIn(headers, 'content-type')?.startsWith('application/json') ?? false;
}

function joined(chunks: readonly Buffer[]): Buffer {
  return chunks.length === 1 && chunks[0] ? chunks[0] : Buffer.concat(chunks);
}

class RemoteExchange implements Dispatcher.DispatchHandler {
  #abort: ((error: Error) => void) | undefined;
  #failure: Error | undefined;
  #body: Readable | undefined;
  /** What has come of an answer that may yet turn out whole. */
  #held: Held | undefined;
  #over = false;
  /** undici's own timers stand still while the caller does not read. */
  readonly #stall: NodeJS.Timeout;

  constructor(
    private readonly request: RemoteRequest,
    private readonly resolve: (answer: ModelAnswer) => void,
    private readonly reject: (error: unknown) => void,
  ) {
    this.#stall = setTimeout(this.#onStall, request.timeoutMs);
    request.signal.addEventListener('abort', this.#onSignal);
  }

  onConnect(abort: (error?: Error) => void): void {
    this.#abort = abort;
    if (this.#failure) abort(this.#failure);
  }

  onHeaders(status: number, raw: Buffer[], resume: () => void): boolean {
    if (status < 200) return true;
    const headers: string[] = [];
    for (let at = 0; at < raw.length; at += 2) {
      if (!KEPT_LENGTHS.has(raw[at]?.length ?? 0)) continue;
      const name = raw[at]?.toString('latin1').toLowerCase() ?? '';
      if (KEPT_HEADERS.has(name)) headers.push(name, raw[at + 1]?.toString('latin1') ?? '');
    }
    this.#held = { status, headers, resume, chunks: [], bytes: 0 };
    // It waits only for the bytes that were read with its head, which undici goes on to parse at once.
    if (mayBeWhole(this.#held)) void Promise.resolve().then(() => this.#flow());
    else this.#flow();
    return true;
  }

  onData(chunk: Buffer): boolean {
    if (this.#over || chunk.length === 0) return true;
    const held = this.#held;
    if (held && held.bytes + chunk.length <= BUFFER_BYTES) {
      held.chunks.push(chunk);
      held.bytes += chunk.length;
      return true;
    }
    this.#flow();
    this.#stall.refresh();
    return this.#body?.push(chunk) ?? true;
  }

  onComplete(): void {
    if (this.#over) return;
    const held = this.#held;
    if (held?.bytes) this.resolve({ status: held.status, headers: held.headers, bytes: joined(held.chunks) });
    else this.#flow();
    this.#finish();
    this.#body?.push(null);
  }

  onError(error: Error): void {
    if (this.#over) return;
    this.#flow();
    this.#finish();
    if (this.#body) this.#body.destroy(new WeftError('model_failed', 'its server broke its answer off'));
    else this.reject(new Unanswered(error, this.#abort !== undefined));
  }

  /** Gives what is held, if anything, as an answer that streams. */
  #flow(): void {
    if (!this.#held) return;
    const { status, headers, resume, chunks } = this.#held;
    this.#held = undefined;
    this.#stall.refresh();
    const body = new Readable({
      highWaterMark: BUFFER_BYTES,
      read: () => {
        // The connection may be another call's by now.
        if (!this.#over) resume();
      },
      destroy: (error, done) => {
        if (!this.#over) this.#cancel(error ?? new Error('nobody reads the answer'));
        done(error);
      },
    });
    this.#body = body.on('error', () => {});
    for (const chunk of chunks) body.push(chunk);
    this.resolve({ status, headers, body });
  }

  readonly #onStall = (): void => {
    const seconds = this.request.timeoutMs / 1000;
    this.#cancel(new WeftError('model_timeout', `it passed no byte for ${seconds} s, its timeout`));
  };

  readonly #onSignal = (): void => {
    const reason: unknown = this.request.signal.reason;
    this.#cancel(reason instanceof Error ? reason : new Error('the call was called off'));
  };

  #cancel(error: Error): void {
    this.#failure = error;
    this.#finish();
    this.reject(error);
    this.#abort?.(error);
    this.#body?.destroy(error);
  }

  #finish(): void {
    this.#over = true;
    this.#held = undefined;
    clearTimeout(this.#stall);
    this.request.signal.removeEventListener('abort', this.#onSignal);
  }
}

/** Throws `Unanswered`, `model_timeout`, or the signal's reason. */
export function exchange(dispatcher: Dispatcher, request: RemoteRequest): Promise<ModelAnswer> {
  return new Promise((resolve, reject) => {
    const { method, path, headers, body, signal } = request;
    signal.throwIfAborted();
    dispatcher.dispatch({ method, path, headers, body }, new RemoteExchange(request, resolve, reject));
  });
}
