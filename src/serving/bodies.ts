import type { Readable } from 'node:stream';
import type { AgentConfig } from '../resources/config.js';
import { WeftError } from '../resources/errors.js';
import { parseDuration, parseSize } from '../resources/quantity.js';
import { Notifier } from '../runtime/waiting.js';
import { type Cancellation, signalOf } from './life.js';
import type { Flowing } from './paths.js';

/** A socket's own buffers hold this much anyway. */
export const SMALL_BODY_BYTES = 64 * 1024;
/** In largest bodies. */
const ROOM = { all: 8, project: 3 };
/** How long a body may hold room before it is whole, in `limits.requestTime`s. */
const MOST_REQUEST_TIMES = 10;

interface Room {
  project: string;
  bytes: number;
}

/** A small body usually comes with its head, and then needs no listener and no timer. */
function arrived(stream: Readable, length: number | undefined, signal: Cancellation): Buffer | undefined {
  if (length === 0) return Buffer.alloc(0);
  if (stream.readableLength !== length || length > SMALL_BODY_BYTES || stream.destroyed || signal.aborted)
    return undefined;
  const body: Buffer = stream.read(length);
  stream.resume();
  return body;
}

/** Reads bodies whole, so that they can be stored, within a bound on the memory that all of them take. */
export class Bodies {
  readonly mostBytes: number;
  readonly #silenceMs: number;
  readonly #freed = new Notifier();
  readonly #heldBy = new Map<string, number>();
  #held = 0;

  constructor(readonly limits: AgentConfig['limits']) {
    this.mostBytes = parseSize(limits.invocation);
    this.#silenceMs = parseDuration(limits.requestTime);
  }

  /**
   * The room is held until `use` settles. A large body that finds none waits, unread, and only for that is `owner` asked.
   * `use` may move the room to another project. `mayPause` is for a stream whose silence is limited elsewhere.
   */
  async with<Result>(
    owner: string | (() => Promise<string>),
    { stream, length, mayPause = false }: Flowing & { mayPause?: boolean },
    signal: Cancellation,
    use: (body: Buffer, moveTo: (project: string) => Promise<void>) => Promise<Result>,
  ): Promise<Result> {
    if ((length ?? 0) > this.mostBytes) throw this.#tooLarge();
    const room = { project: '', bytes: 0 };
    const makeRoom = async (): Promise<void> =>
      this.#take(room, typeof owner === 'string' ? owner : await owner(), length ?? this.mostBytes, signal);
    try {
      const body = arrived(stream, length, signal) ?? (await this.#read(stream, mayPause, makeRoom, signal));
      if (room.bytes > 0) this.#set(room, room.project, body.length);
      return await use(body, async (project) => {
        if (room.bytes > 0 && project !== room.project) await this.#take(room, project, room.bytes, signal);
      });
    } finally {
      if (room.bytes > 0) this.#set(room, room.project, 0);
    }
  }

  async #take(room: Room, project: string, bytes: number, signal: Cancellation): Promise<void> {
    const take = (): boolean => {
      const [all, own] = [this.#held - room.bytes, this.#heldBy.get(project) ?? 0];
      if (all + bytes > ROOM.all * this.mostBytes || own + bytes > ROOM.project * this.mostBytes) return false;
      this.#set(room, project, bytes);
      return true;
    };
    if (!(await this.#freed.until(take, this.#silenceMs, signalOf(signal))))
      throw new WeftError('queue_full', 'this gateway holds too many large bodies at once');
  }

  #set(room: Room, project: string, bytes: number): void {
    const moves = room.bytes > 0 && project !== room.project;
    const shrinks = bytes < room.bytes;
    this.#count(room.project, -room.bytes);
    this.#count(project, bytes);
    Object.assign(room, { project, bytes });
    // A move may happen while the waiters are being woken.
    if (moves) queueMicrotask(() => this.#freed.notify());
    else if (shrinks) this.#freed.notify();
  }

  #count(project: string, bytes: number): void {
    const own = (this.#heldBy.get(project) ?? 0) + bytes;
    if (own > 0) this.#heldBy.set(project, own);
    else this.#heldBy.delete(project);
    this.#held += bytes;
  }

  #tooLarge(): WeftError {
    return new WeftError('too_large', `the body is larger than the limit of ${this.limits.invocation}`);
  }

  #read(stream: Readable, mayPause: boolean, makeRoom: () => Promise<void>, signal: Cancellation): Promise<Buffer> {
    return new Promise((resolve, reject) => {
      const chunks: Buffer[] = [];
      let size = 0;
      let admitted: Promise<void> | undefined;
      let deadline: NodeJS.Timeout | undefined;
      const finish = (error?: unknown): void => {
        clearTimeout(silence);
        signal.removeEventListener('abort', cutOff);
        stream.off('data', take).off('end', finish).off('close', cutOff);
        // Room that is granted after the caller has given it back would be lost.
        void (admitted ?? Promise.resolve()).then(() => {
          clearTimeout(deadline);
          if (error) reject(error);
          else resolve(Buffer.concat(chunks.splice(0), size));
        }, reject);
      };
      const cutOff = (): void =>
        finish(
          stream.errored instanceof WeftError ? stream.errored : new WeftError('bad_request', 'the body was cut off'),
        );
      const late = (): void => finish(new WeftError('bad_request', 'the body took too long to arrive'));
      const silence = setTimeout(() => (mayPause || stream.isPaused() ? silence.refresh() : late()), this.#silenceMs);
      const take = (chunk: Buffer): void => {
        silence.refresh();
        size += chunk.length;
        if (size > this.mostBytes) finish(this.#tooLarge());
        else chunks.push(chunk);
        if (size <= SMALL_BODY_BYTES || size > this.mostBytes || admitted) return;
        stream.pause();
        admitted = makeRoom();
        admitted.then(() => {
          deadline = setTimeout(late, MOST_REQUEST_TIMES * this.#silenceMs);
          stream.resume();
        }, finish);
      };
      if (stream.destroyed || signal.aborted) return cutOff();
      signal.addEventListener('abort', cutOff);
      stream
        .on('data', take)
        .on('end', finish)
        .on('close', cutOff)
        .on('error', () => {})
        .resume();
    });
  }
}
