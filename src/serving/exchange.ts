import { type IncomingMessage, type ServerResponse, STATUS_CODES } from 'node:http';
import { REQUEST_ID_HEADER } from '../resources/call-headers.js';
import { type Problem, WeftError } from '../resources/errors.js';
import { flushHead, lengthLast, lengthOf } from '../rpc/header-lists.js';
import type { Admitted, Callee, Entrance } from './entrance.js';
import { forCaller, SANDBOX } from './headers.js';
import { Life } from './life.js';
import type { Answer, Flowing, WholeAnswer } from './paths.js';
import { refusalHeaders } from './refusals.js';

/** Limits how long the rest of a body may take to arrive. */
export interface Deadlines {
  start(incoming: IncomingMessage): void;
}

/** One HTTP call, from its arrival to the end of its answer. */
export class Exchange {
  /** Aborted when the caller leaves early, or loses the right to the call. */
  readonly life = new Life();
  /** Weft's own, for whatever the answer is. */
  readonly headers: string[] = [...SANDBOX];
  admitted: Admitted | undefined;

  constructor(
    readonly incoming: IncomingMessage,
    readonly outgoing: ServerResponse,
    readonly entrance: Entrance,
    deadlines: Deadlines,
  ) {
    const { socket } = incoming;
    const close = (): void => {
      socket.off('close', close);
      entrance.leave(this.life);
      // A body may flow for as long as its call runs, but no longer.
      if (outgoing.writableFinished && !incoming.complete) deadlines.start(incoming);
      if (!outgoing.writableFinished || !incoming.complete)
        this.life.abort(new WeftError('cancelled', 'the caller has left'));
    };
    outgoing.on('close', close);
    // The answer to a pipelined call has no socket before its turn, and is not told when that closes.
    if (!outgoing.socket) socket.setMaxListeners(0).on('close', close);
  }

  get body(): Flowing {
    return { stream: this.incoming, length: lengthOf(this.incoming) };
  }

  requireMethod(method: string): void {
    if (this.incoming.method === method) return;
    this.headers.push('allow', method);
    throw new WeftError('method_not_allowed', `${this.incoming.method} is not allowed here; use ${method}`);
  }

  async admit(target: Callee, path: string | undefined): Promise<Admitted> {
    const { method = 'GET', headers, rawHeaders, socket } = this.incoming;
    const arrival = { method, path, headers, rawHeaders, from: socket.remoteAddress, protocol: 'http' } as const;
    this.admitted = await this.entrance.admit(arrival, target, this.life);
    this.identifyAs(this.admitted.call.id);
    return this.admitted;
  }

  identifyAs(id: string): void {
    this.headers.push(REQUEST_ID_HEADER, id, 'nvcf-reqid', id);
  }

  /** Streams a function's answer, as fast as the caller reads. */
  relay({ status, headers, body }: Answer, extra: string[] = []): void {
    const { outgoing, life } = this;
    // A broken connection is the only way left to say that the answer is not whole.
    body.on('error', () => outgoing.destroy());
    const abandon = (): void => {
      body.destroy();
      outgoing.destroy();
    };
    life.addEventListener('abort', abandon);
    if (life.aborted) abandon();
    if (body.errored) throw body.errored;
    life.throwIfAborted();
    try {
      this.#begin(status, [...this.headers, ...extra, ...lengthLast(forCaller(headers))]);
    } catch (error) {
      body.destroy();
      throw error;
    }
    const pass = (step: () => unknown): void => {
      try {
        step();
      } catch {
        abandon();
      }
    };
    // Events may be long in coming, but a short answer should leave in one packet.
    const flush = setImmediate(() => flushHead(outgoing));
    body.once('data', () => clearImmediate(flush));
    body.on('data', (chunk: Buffer) => pass(() => outgoing.write(chunk) || body.pause()));
    body.on('end', () => {
      clearImmediate(flush);
      pass(() => outgoing.end());
    });
    outgoing.on('drain', () => body.resume());
    body.resume();
  }

  /** Its headers must be fit for the caller already, and state its length. */
  relayWhole({ status, headers, bytes }: WholeAnswer, extra: string[]): void {
    this.life.throwIfAborted();
    this.#begin(status, this.headers.concat(extra, headers));
    this.outgoing.end(bytes);
  }

  send(status: number, json: string | undefined, extra: string[] = [], isProblem = status >= 400): void {
    const type =
      json === undefined ? [] : ['content-type', isProblem ? 'application/problem+json' : 'application/json'];
    const length = ['content-length', `${Buffer.byteLength(json ?? '')}`];
    this.outgoing.strictContentLength = false;
    // A `writeHead` that failed has left its own text.
    this.outgoing.statusMessage = STATUS_CODES[status] ?? '';
    this.outgoing
      .writeHead(status, [...this.headers, ...extra, ...type, ...length, 'cache-control', 'no-store'])
      .end(json);
  }

  refuse(error: WeftError, extra: string[] = []): void {
    const { incoming, outgoing, admitted } = this;
    if (outgoing.headersSent) {
      outgoing.destroy();
      return;
    }
    const problem: Problem = error.toProblem();
    const trouble = error.code === 'no_replica' && admitted && this.entrance.troubleOf(admitted.call);
    if (trouble) problem.detail += `: ${trouble}`;
    this.send(error.status, `${JSON.stringify(problem)}\n`, [...extra, ...refusalHeaders(error)]);
    // Closing with input unread would reset the connection, and lose the answer.
    incoming.unpipe().resume();
  }

  #begin(status: number, headers: string[]): void {
    try {
      if (status < 200) throw new RangeError('an interim status');
      // Node checks a length against the body only on request. A longer body would pass for the next answer.
      this.outgoing.strictContentLength = true;
      this.outgoing.writeHead(status, headers);
    } catch {
      throw new WeftError('function_failed', 'the function answered with a status or a header that is not valid');
    }
  }
}
