import { finished, Readable } from 'node:stream';
import type { StoredModel } from '../resources/stored-model.js';
import type { TokenTab } from '../serving/rate-limits.js';
import type { Meter, ModelCall, Served } from './model-call.js';
import { type AnswerScan, EventScan, nothingSeen, WholeScan } from './usage-scan.js';
import { outputSoFar, type Tokens, tokensOf, writesText } from './usage-tokens.js';

export type MeteredCall = Omit<ModelCall, 'body'>;

export type CallOutcome = 'ok' | 'failed' | 'aborted';

export interface Reading extends Tokens {
  /** The model that answered, or else the one that was named. */
  by: StoredModel;
  outcome: CallOutcome;
  images: number;
  callMs: number;
}

export interface MeterEvents {
  onFirstToken(by: StoredModel, seconds: number): void;
  /** Once for each call. */
  onEnd(meter: CallMeter, reading: Reading): void;
}

const NO_EDITS = {};
const NO_TOKENS: Tokens = { promptTokens: 0, completionTokens: 0, estimated: false };

/** With a blank line first, which ends an event that may be open. */
const OVER_LIMIT = `\ndata: ${JSON.stringify({
  error: {
    message: 'the answer was cut off, since it went far over the token rate limit of the model',
    type: 'rate_limit_error',
    param: null,
    code: 'rate_limited',
  },
})}\n\n`;

function editsFor(call: MeteredCall): Meter['edits'] {
  const { stream, stream_options: given } = call.fields;
  const options = given ?? {};
  // Options of another type are the engine's to refuse.
  if (stream !== true || !writesText(call) || typeof options !== 'object' || Array.isArray(options)) return NO_EDITS;
  if (Reflect.get(options, 'include_usage') === true) return NO_EDITS;
  return { stream_options: { ...options, include_usage: true } };
}

function isEventStream(headers: readonly string[]): boolean {
  const at = headers.findIndex((name, index) => index % 2 === 0 && name === 'content-type');
  return at >= 0 && /^\s*text\/event-stream/i.test(headers[at + 1] ?? '');
}

export class CallMeter implements Meter {
  readonly edits: Meter['edits'];
  readonly #tabs = new Map<StoredModel, TokenTab>();
  #working: Omit<Served, 'answer'> | undefined;
  #scan: AnswerScan | undefined;
  #refused = false;
  #over = false;

  constructor(
    readonly call: MeteredCall,
    private readonly admit: (model: StoredModel) => TokenTab | undefined,
    private readonly events: MeterEvents,
  ) {
    this.edits = editsFor(call);
    this.turnTo(call.model);
  }

  turnTo(model: StoredModel): void {
    const tab = this.admit(model);
    if (tab) this.#tabs.set(model, tab);
  }

  watch(served: Served): Readable {
    const { status, headers, body: source } = served.answer;
    const scan = isEventStream(headers) ? new EventScan(this.edits !== NO_EDITS) : new WholeScan();
    this.#turnFromAllBut(served.by);
    this.#working = served;
    this.#scan = scan;
    this.#refused = status >= 300;
    let open = true;
    const close = (outcome: CallOutcome, last: Buffer | string): void => {
      open = false;
      this.end(outcome);
      if (last.length > 0) body.push(last);
      body.push(null);
    };
    const body = new Readable({
      read: () => void source.resume(),
      destroy: (error, done) => {
        open = false;
        this.end('aborted');
        source.destroy();
        done(error);
      },
    });
    // It may fail before its reader listens, who then finds it failed.
    body.on('error', () => {});
    source.pause().on('data', (chunk: Buffer) => {
      if (!open) return;
      const hadText = scan instanceof EventScan && scan.seen.hasText;
      const kept = scan.feed(chunk);
      const mayGoOn = !(scan instanceof EventScan) || this.#follow(scan, served.by, hadText);
      if (kept.length > 0 && !body.push(kept)) source.pause();
      if (mayGoOn || !open) return;
      close('aborted', OVER_LIMIT);
      source.destroy();
    });
    finished(source, { writable: false }, (error) => {
      if (!open) return;
      if (error) {
        this.end(this.call.signal.aborted ? 'aborted' : 'failed');
        body.destroy(error);
      } else close('ok', scan.end());
    });
    return body;
  }

  giveUp(_code: string, working?: Omit<Served, 'answer'>): void {
    this.#turnFromAllBut(working?.by);
    this.#working = working;
    this.end(working || this.call.signal.aborted ? 'aborted' : 'failed');
  }

  /** Records what the call has used so far. Only the first time counts. */
  end(how: CallOutcome): void {
    if (this.#over) return;
    this.#over = true;
    const { call } = this;
    const working = this.#working;
    const seen = this.#scan?.seen ?? nothingSeen();
    const outcome = this.#refused || seen.hasError ? 'failed' : seen.done ? 'ok' : how;
    const didWork = working && !this.#refused && (!seen.hasError || seen.hasText || seen.usage);
    const tokens = didWork ? tokensOf(call, seen) : NO_TOKENS;
    for (const tab of this.#tabs.values()) tab.settle(tokens.promptTokens + tokens.completionTokens);
    this.events.onEnd(this, {
      ...tokens,
      by: working?.by ?? call.model,
      outcome,
      images: didWork && call.route === 'images/generations' ? seen.images : 0,
      callMs: working ? Math.max(0, Math.round(performance.now() - working.sentAt)) : 0,
    });
  }

  /** A fallback that did not answer is charged nothing. */
  #turnFromAllBut(by: StoredModel | undefined): void {
    if (this.#over) return;
    for (const [model, tab] of this.#tabs)
      if (model !== by && model !== this.call.model && this.#tabs.delete(model)) tab.settle(0);
  }

  /** Gives whether the stream may go on. */
  #follow({ seen, isWriting, isBetweenLines }: EventScan, by: StoredModel, hadText: boolean): boolean {
    if (seen.hasText && !hadText) this.events.onFirstToken(by, (performance.now() - this.call.cameAt) / 1000);
    if (this.#tabs.size === 0 || this.#over) return true;
    const within = [...this.#tabs.values()].map((tab) => tab.advance(outputSoFar(seen)));
    return !within.includes(false) || !isWriting || !isBetweenLines;
  }
}
