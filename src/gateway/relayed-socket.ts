import { Duplex } from 'node:stream';
import { detached, type FrameKind, type FrameWriter, type Piece, WINDOW_BYTES } from './socket-frames.js';

export interface SocketFacts {
  remoteAddress?: string | undefined;
  localPort?: number | undefined;
  alpnProtocol: string | false | null;
}

/** A connection that the TLS thread holds, with as much of a socket as Node's HTTP servers and the routes use. */
export class RelayedSocket extends Duplex implements SocketFacts {
  readonly remoteAddress: SocketFacts['remoteAddress'];
  readonly localPort: SocketFacts['localPort'];
  readonly alpnProtocol: SocketFacts['alpnProtocol'];
  #sentBytes = 0;
  #onDrained: (() => void) | undefined;
  #onFinished: (() => void) | undefined;
  #wantsMore = true;
  #owesDrained = false;
  #gone = false;
  #idle: { timer: NodeJS.Timeout; ms: number } | undefined;
  #timesOut = false;

  constructor(
    private readonly frames: FrameWriter,
    private readonly id: number,
    facts: SocketFacts,
  ) {
    super({ allowHalfOpen: false, decodeStrings: false });
    this.remoteAddress = facts.remoteAddress;
    this.localPort = facts.localPort;
    this.alpnProtocol = facts.alpnProtocol;
  }

  hear(kind: FrameKind, payload: Buffer): void {
    switch (kind) {
      case 'data':
        if (this.#timesOut) this.#idle?.timer.refresh();
        // Taking it may call `_read` at once.
        this.#wantsMore = false;
        if (this.push(this.readableFlowing ? payload : detached(payload))) this.#wantsMore = true;
        return;
      case 'full':
        this.#owesDrained = true;
        if (this.#wantsMore) this._read();
        return;
      case 'drained': {
        const done = this.#onDrained;
        this.#onDrained = undefined;
        done?.();
        return;
      }
      case 'end':
        this.push(null);
        return;
      case 'finished':
        this.#onFinished?.();
        this.#onFinished = undefined;
        return;
      default:
        this.#gone = true;
        this.destroy();
    }
  }

  /** Node sets and clears this around every request, so the timer is kept. */
  setTimeout(ms: number): this {
    this.#timesOut = ms > 0 && !this.destroyed;
    if (!this.#timesOut) return this;
    if (this.#idle?.ms === ms) this.#idle.timer.refresh();
    else {
      clearTimeout(this.#idle?.timer);
      this.#idle = { ms, timer: setTimeout(() => this.#timesOut && this.emit('timeout'), ms).unref() };
    }
    return this;
  }

  destroySoon(): void {
    this.end(() => this.destroy());
  }

  override _read(): void {
    this.#wantsMore = true;
    if (this.#owesDrained) this.frames.send('drained', this.id);
    this.#owesDrained = false;
  }

  override _writev(pieces: Piece[], done: () => void): void {
    this.#sentBytes += this.frames.send('data', this.id, pieces);
    if (this.#sentBytes < WINDOW_BYTES) {
      done();
      return;
    }
    this.#sentBytes = 0;
    this.#onDrained = done;
    this.frames.send('full', this.id);
  }

  override _final(done: () => void): void {
    this.#onFinished = done;
    this.frames.send('end', this.id);
  }

  override _destroy(error: Error | null, done: (error: Error | null) => void): void {
    clearTimeout(this.#idle?.timer);
    this.#timesOut = false;
    if (!this.#gone) this.frames.send('close', this.id);
    // As on a real socket, a write that is under way is called back. HTTP/2 waits for that to let go of its session.
    this.#onDrained?.();
    this.#onFinished?.();
    done(error);
  }
}
