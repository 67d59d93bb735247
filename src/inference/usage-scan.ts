// Reads what an answer says of its usage while it passes, without holding it or trusting it.

const [QUOTE, BACKSLASH, COLON, COMMA] = [0x22, 0x5c, 0x3a, 0x2c];
const [OPEN_OBJECT, CLOSE_OBJECT, OPEN_ARRAY, CLOSE_ARRAY] = [0x7b, 0x7d, 0x5b, 0x5d];
const LONGEST_NAME = 32;
const LONGEST_USAGE = 4096;
const GENERATED = new Set(['content', 'text', 'reasoning', 'reasoning_content', 'refusal', 'name', 'arguments']);

/** Of one JSON object, which is fed in pieces of any size, each decoded as Latin-1. */
export class JsonScan {
  /** Its `usage`, if that is an object. */
  usage: object | undefined;
  /** The length of the text that a model wrote. */
  textBytes = 0;
  /** The objects in its `choices` or `data`. */
  items = 0;
  hasError = false;
  isFinalImage = false;
  #depth = 0;
  #inString = false;
  #escaped = false;
  /** The start of the latest string. */
  #string = '';
  /** The member whose value comes next, at any depth. */
  #member = '';
  #topMember = '';
  #usageText: string | undefined;

  feed(text: string): void {
    let usageFrom = 0;
    for (let at = this.#inString ? this.#readString(text, 0) + 1 : 0; at < text.length; at++) {
      const char = text.charCodeAt(at);
      if (char === QUOTE) {
        this.#string = '';
        at = this.#readString(text, at + 1);
      } else if (char === COLON) {
        this.#member = this.#string;
        if (this.#depth === 1) this.#topMember = this.#string;
      } else if (char === COMMA) this.#member = '';
      else if (char === OPEN_OBJECT || char === OPEN_ARRAY) {
        if (this.#open(char === OPEN_OBJECT)) usageFrom = at;
      } else if ((char === CLOSE_OBJECT || char === CLOSE_ARRAY) && --this.#depth === 1)
        this.#closeTopMember(text, usageFrom, at + 1);
    }
    if (this.#usageText !== undefined && this.#usageText.length <= LONGEST_USAGE)
      this.#usageText += text.slice(usageFrom, usageFrom + LONGEST_USAGE + 1);
  }

  /** Gives whether the usage begins here. */
  #open(isObject: boolean): boolean {
    const top = this.#topMember;
    this.#member = '';
    this.#depth++;
    if (!isObject) return false;
    if (this.#depth === 3 && (top === 'choices' || top === 'data')) this.items++;
    if (this.#depth !== 2) return false;
    if (top === 'error') this.hasError = true;
    if (top === 'usage') this.#usageText = '';
    return top === 'usage';
  }

  #closeTopMember(text: string, from: number, to: number): void {
    const start = this.#usageText;
    this.#usageText = undefined;
    if (start === undefined || start.length + to - from > LONGEST_USAGE) return;
    try {
      this.usage = JSON.parse(start + text.slice(from, to));
    } catch {
      this.usage = undefined;
    }
  }

  /** Gives the place of the closing quote, or the end of `text`. */
  #readString(text: string, from: number): number {
    const first = this.#escaped ? from + 1 : from;
    const isEscaped = (at: number): boolean => {
      let start = at;
      while (start > first && text.charCodeAt(start - 1) === BACKSLASH) start--;
      return (at - start) % 2 === 1;
    };
    let end = text.indexOf('"', first);
    while (end >= 0 && isEscaped(end)) end = text.indexOf('"', end + 1);
    this.#inString = end < 0;
    if (end < 0) end = text.length;
    this.#escaped = this.#inString && (first > end || isEscaped(end));
    const member = this.#member;
    if (this.#string.length < LONGEST_NAME) this.#string += text.slice(from, Math.min(end, from + LONGEST_NAME));
    if (member === '') return end;
    if (this.#depth > 1) {
      if (this.#topMember === 'choices' && GENERATED.has(member)) this.textBytes += end - from;
    } else if (member === 'error') this.hasError = true;
    else if (member === 'type') this.isFinalImage = this.#string === 'image_generation.completed';
    return end;
  }
}

/** What an answer has shown so far. */
export interface Seen {
  usage: object | undefined;
  /** The text that came after `usage`, and the events that it came in. */
  textBytes: number;
  pieces: number;
  hasText: boolean;
  images: number;
  hasError: boolean;
  /** Whether a stream has said that it is over. A client may leave as soon as it has read that. */
  done: boolean;
}

export interface AnswerScan {
  readonly seen: Seen;
  /** Gives what to pass on now. */
  feed(chunk: Buffer): Buffer;
  /** Gives what it still held. */
  end(): Buffer;
}

const NOTHING = Buffer.alloc(0);

export function nothingSeen(): Seen {
  return { usage: undefined, textBytes: 0, pieces: 0, hasText: false, images: 0, hasError: false, done: false };
}

export class WholeScan implements AnswerScan {
  readonly #json = new JsonScan();

  get seen(): Seen {
    const { usage, textBytes, items, hasError } = this.#json;
    return { usage, textBytes, pieces: 0, hasText: textBytes > 0, images: items, hasError, done: false };
  }

  feed(chunk: Buffer): Buffer {
    this.#json.feed(chunk.toString('latin1'));
    return chunk;
  }

  end(): Buffer {
    return NOTHING;
  }
}

const DATA = 'data:';
/** Older releases of llama.cpp report a failure in a field of this name, after the status 200. */
const ERROR = 'error:';
/** A longer line is no usage chunk, and is passed on as it comes. */
const LONGEST_HELD = 16 * 1024;

/** Of an event stream. It holds a line until its field is known, and a data line until its end, before which no client can act on it. */
export class EventScan implements AnswerScan {
  readonly seen = nothingSeen();
  /** Whether the latest event had text, and so more is likely to come. */
  isWriting = false;
  #held = '';
  /** Set while the rest of a line is to come whose start was passed on. */
  #passing: { json: JsonScan | undefined } | undefined;
  #inEvent = false;
  #dropsBlank = false;

  constructor(private readonly dropsUsage: boolean) {}

  /** Whether what was passed on ends with a whole line. */
  get isBetweenLines(): boolean {
    return this.#passing === undefined;
  }

  feed(chunk: Buffer): Buffer {
    const heldBefore = this.#held.length;
    const text = this.#held + chunk.toString('latin1');
    this.#held = '';
    let kept = '';
    for (let from = 0; from < text.length; ) {
      const piece = text.slice(from, text.indexOf('\n', from) + 1 || text.length);
      from += piece.length;
      if (this.#keeps(piece)) kept += piece;
    }
    return heldBefore === 0 && kept.length === chunk.length ? chunk : Buffer.from(kept, 'latin1');
  }

  end(): Buffer {
    const line = this.#held;
    this.#held = '';
    return line !== '' && this.#keepsLine(line) ? Buffer.from(line, 'latin1') : NOTHING;
  }

  #keeps(piece: string): boolean {
    const isWhole = piece.endsWith('\n');
    if (!this.#passing) {
      if (piece.startsWith(ERROR)) this.seen.hasError = true;
      if (isWhole) return this.#keepsLine(piece);
      const isData = piece.startsWith(DATA);
      const isUnclear = DATA.startsWith(piece) || ERROR.startsWith(piece) || (piece === '\r' && this.#dropsBlank);
      if (isData ? piece.length <= LONGEST_HELD : isUnclear) {
        this.#held = piece;
        return false;
      }
      this.#passing = { json: isData ? new JsonScan() : undefined };
      this.#inEvent = piece !== '\r';
      this.#dropsBlank = false;
    }
    const { json } = this.#passing;
    json?.feed(piece);
    if (!isWhole) return true;
    if (json) this.#note(json);
    this.#passing = undefined;
    return true;
  }

  #keepsLine(line: string): boolean {
    const dropsBlank = this.#dropsBlank;
    this.#dropsBlank = false;
    if (line === '\n' || line === '\r\n') {
      this.#inEvent = false;
      return !dropsBlank;
    }
    if (line.startsWith(DATA)) {
      const json = new JsonScan();
      json.feed(line);
      this.#note(json);
      if (line.length < 20 && line.includes('[DONE]')) this.seen.done = true;
      if (this.dropsUsage && json.usage && json.items === 0 && !json.hasError) {
        this.#dropsBlank = !this.#inEvent;
        return false;
      }
    }
    this.#inEvent = true;
    return true;
  }

  #note({ usage, textBytes, hasError, isFinalImage }: JsonScan): void {
    const { seen } = this;
    if (textBytes > 0) seen.hasText = true;
    this.isWriting = textBytes > 0;
    if (hasError) seen.hasError = true;
    if (isFinalImage) seen.images++;
    if (usage) Object.assign(seen, { usage, textBytes: 0, pieces: 0 });
    else if (textBytes > 0) {
      seen.textBytes += textBytes;
      seen.pieces++;
    }
  }
}
