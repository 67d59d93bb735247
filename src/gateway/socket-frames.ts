// What happens on many connections, between two threads. A message costs far more than a frame, so frames go in batches.

/**
 * `open` starts a connection, and `close` ends it at once. `end` says that no more `data` follows, and `finished` that
 * all before an `end` is with the kernel. A side that has sent `full` sends no `data` until it gets `drained`.
 */
const KINDS = ['data', 'open', 'end', 'finished', 'close', 'full', 'drained'] as const;
export type FrameKind = (typeof KINDS)[number];

/** What a side may send on one connection before it must say `full`. */
export const WINDOW_BYTES = 64 * 1024;

/** Where the fields of a frame are, after its kind. */
const AT = { id: 1, length: 7, payload: 11 };
const ID_BYTES = AT.length - AT.id;
const BATCH_BYTES = 64 * 1024;
/** With larger batches the threads would take turns, and not work side by side. */
const BATCH_FRAMES = 8;

export interface Piece {
  chunk: Uint8Array | string;
  encoding?: BufferEncoding;
}

export class FrameWriter {
  readonly #batch = Buffer.alloc(BATCH_BYTES);
  #bytes = 0;
  #frames = 0;
  #due = false;

  constructor(private readonly port: { postMessage(batch: ArrayBuffer, transfer: ArrayBuffer[]): void }) {}

  /** Gives the length of the payload. The frame leaves within this turn of the event loop. */
  send(kind: FrameKind, id: number, payload: readonly Piece[] = []): number {
    let length = 0;
    for (const { chunk, encoding } of payload) length += Buffer.byteLength(chunk, encoding);
    const size = AT.payload + length;
    if (this.#bytes + size > BATCH_BYTES) this.flush();
    if (size > BATCH_BYTES) {
      const alone = new ArrayBuffer(size);
      writeFrame(Buffer.from(alone), 0, kind, id, payload);
      this.port.postMessage(alone, [alone]);
      return length;
    }
    this.#bytes = writeFrame(this.#batch, this.#bytes, kind, id, payload);
    if (++this.#frames >= BATCH_FRAMES) this.flush();
    else if (!this.#due) {
      this.#due = true;
      setImmediate(this.#endOfTurn);
    }
    return length;
  }

  flush(): void {
    if (this.#bytes === 0) return;
    const batch = this.#batch.buffer.slice(0, this.#bytes);
    this.#bytes = 0;
    this.#frames = 0;
    this.port.postMessage(batch, [batch]);
  }

  readonly #endOfTurn = (): void => {
    this.#due = false;
    this.flush();
  };
}

/** Gives where the frame ends. */
function writeFrame(to: Buffer, start: number, kind: FrameKind, id: number, payload: readonly Piece[]): number {
  let end = start + AT.payload;
  for (const { chunk, encoding } of payload) {
    if (typeof chunk === 'string') end += to.write(chunk, end, encoding);
    else {
      to.set(chunk, end);
      end += chunk.length;
    }
  }
  to[start] = KINDS.indexOf(kind);
  to.writeUIntLE(id, start + AT.id, ID_BYTES);
  to.writeUInt32LE(end - start - AT.payload, start + AT.length);
  return end;
}

/** A payload shares its memory with the whole batch. */
export function readFrames(batch: ArrayBuffer, take: (kind: FrameKind, id: number, payload: Buffer) => void): void {
  const bytes = Buffer.from(batch);
  for (let start = 0; start < bytes.length; ) {
    const end = start + AT.payload + bytes.readUInt32LE(start + AT.length);
    const kind = KINDS[bytes.readUInt8(start)] ?? 'close';
    take(kind, bytes.readUIntLE(start + AT.id, ID_BYTES), bytes.subarray(start + AT.payload, end));
    start = end;
  }
}

/** For a payload that may wait long, and so must not keep other connections' bytes alive. */
export function detached(payload: Buffer): Buffer {
  return 2 * payload.length > payload.buffer.byteLength ? payload : Buffer.from(new Uint8Array(payload).buffer);
}
