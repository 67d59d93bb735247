// Bodies and results. Each is a line of JSON and then the bytes, cut into parts that fit a NATS message.

import type { z } from 'zod';
import { WeftError } from '../resources/errors.js';
import { pause } from '../runtime/waiting.js';
import { type BufferStreams, SLACK_MS } from './buffer-streams.js';
import { Turns } from './turns.js';

const KiB = 1024;
/** NATS hands a part out in base64, which must fit a message too. */
const PART_BYTES = 512 * KiB;
/** NATS drops a client that has too much waiting to be read. */
const MOST_TRANSFERS = 24;
const TURN_MS = 60_000;

/** What a payload counts for against its project's limit. */
export function chargeOf(head: object, bodyBytes: number): number {
  return Math.ceil((Buffer.byteLength(JSON.stringify(head)) + 1 + bodyBytes) / KiB) * KiB;
}

/** A payload is named by the sequence numbers of its parts. It belongs to a scope, which is a project's uid. */
export class Payloads {
  readonly #turns = new Turns(MOST_TRANSFERS);

  constructor(
    private readonly streams: BufferStreams,
    private readonly stream: 'bodies' | 'results',
  ) {}

  /** A part's subject holds its size, since NATS counts a subject's messages and not its bytes. */
  put(scope: string, part: Uint8Array): Promise<number> {
    return this.#inTurn(scope, () =>
      this.streams.append(this.stream, `${scope}.${Math.ceil(part.length / KiB)}`, part),
    );
  }

  async get(scope: string, seq: number): Promise<Uint8Array> {
    // A new leader answers before it has caught up.
    for (const waitMs of [200, 1000, 0]) {
      const part = await this.#inTurn(scope, () => this.streams.at(this.stream, seq));
      if (part?.subject.startsWith(`${scope}.`)) return part.data;
      await pause(waitMs);
    }
    throw new WeftError('unavailable', 'a part of the stored call is missing');
  }

  /** The first part is read here, and the others as `body` is. */
  async open<Head>(
    scope: string,
    [first = 0, ...rest]: readonly number[],
    schema: z.ZodType<Head>,
  ): Promise<{ head: Head; body: AsyncIterable<Uint8Array> }> {
    const part = await this.get(scope, first);
    const end = part.indexOf(0x0a);
    const get = (seq: number): Promise<Uint8Array> => this.get(scope, seq);
    async function* body(): AsyncGenerator<Uint8Array> {
      if (end + 1 < part.length) yield part.subarray(end + 1);
      for (const seq of rest) yield await get(seq);
    }
    return { head: schema.parse(JSON.parse(Buffer.from(part.subarray(0, end)).toString())), body: body() };
  }

  async remove(parts: readonly number[]): Promise<void> {
    for (const seq of parts) await this.streams.remove(this.stream, seq);
  }

  /** What the scope held when the stream ended at `lastSeq`. */
  async usage(scope: string): Promise<{ bytes: number; lastSeq: number }> {
    const { subjects, lastSeq } = await this.streams.count(this.stream, `${scope}.*`);
    const bytes = [...subjects].reduce((sum, [subject, count]) => sum + Number(subject.split('.')[1]) * KiB * count, 0);
    return { bytes, lastSeq };
  }

  async #inTurn<Result>(scope: string, work: () => Promise<Result>): Promise<Result> {
    if (!(await this.#turns.take(scope, TURN_MS))) throw new WeftError('unavailable', 'the request buffer is too busy');
    try {
      return await work();
    } finally {
      this.#turns.give();
    }
  }
}

/** Writes one payload as its bytes come. Nothing names it until `finish` has given its parts. */
export class PayloadWriter {
  readonly #parts: { seq: number; at: number }[] = [];
  #pending: Uint8Array[];
  #pendingBytes: number;
  #work: Promise<void> = Promise.resolve();

  constructor(
    private readonly payloads: Payloads,
    private readonly scope: string,
    head: object,
    /** Runs before each part is stored, and may refuse it. It gives what to call with the part's number, if it gets one. */
    private readonly admit?: (bytes: number) => Promise<(seq: number | undefined) => void>,
  ) {
    const line = Buffer.from(`${JSON.stringify(head)}\n`);
    if (line.length > PART_BYTES) throw new WeftError('too_large', 'the headers are too long to be stored');
    this.#pending = [line];
    this.#pendingBytes = line.length;
  }

  async write(data: Uint8Array): Promise<void> {
    for (let taken = 0; taken < data.length; ) {
      const piece = data.subarray(taken, taken + PART_BYTES - this.#pendingBytes);
      this.#pending.push(piece);
      this.#pendingBytes += piece.length;
      taken += piece.length;
      if (this.#pendingBytes === PART_BYTES) await this.#flush();
    }
  }

  async finish(): Promise<number[]> {
    if (this.#pendingBytes > 0) await this.#flush();
    await this.#work;
    return this.#parts.map(({ seq }) => seq);
  }

  /** NATS removes parts by age, so those of an answer that takes long are written anew. */
  renew(olderThanMs = SLACK_MS / 2): Promise<void> {
    return this.#then(async () => {
      for (const part of this.#parts.filter(({ at }) => performance.now() - at > olderThanMs)) {
        const old = part.seq;
        part.at = performance.now();
        part.seq = await this.payloads.put(this.scope, await this.payloads.get(this.scope, old));
        await this.payloads.remove([old]);
      }
    });
  }

  /** It never fails: what it cannot remove ages out. */
  async discard(): Promise<void> {
    this.#pending = [];
    await this.#work.catch(() => {});
    await this.payloads.remove(this.#parts.splice(0).map(({ seq }) => seq)).catch(() => {});
  }

  #flush(): Promise<void> {
    const part = Buffer.concat(this.#pending.splice(0));
    this.#pendingBytes = 0;
    return this.#then(async () => {
      const done = await this.admit?.(part.length);
      const at = performance.now();
      let seq: number | undefined;
      try {
        seq = await this.payloads.put(this.scope, part);
        this.#parts.push({ seq, at });
      } finally {
        done?.(seq);
      }
    });
  }

  /** One step at a time, and after a failed one all fail. */
  #then(step: () => Promise<void>): Promise<void> {
    this.#work = this.#work.then(step);
    return this.#work;
  }
}
