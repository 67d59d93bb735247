import { finished, Readable } from 'node:stream';
import type { StoredModel } from '../resources/stored-model.js';
import { valueIn } from '../rpc/header-lists.js';
import type { Answer, WholeAnswer } from '../serving/paths.js';
import type { TokenTab } from '../serving/rate-limits.js';
import { type CallHead, type Meter, type Progress, type Served, usageOptionsFor } from './model-call.js';
import { type AnswerScan, EventScan, nothingSeen, WholeScan } from './usage-scan.js';
import { outputSoFar, type Tokens, tokensOf } from './usage-tokens.js';

/** How long one attempt kept a model at work. */
export interface Stint {
  by: StoredModel;
  callMs: number;
}

export type CallOutcome = 'ok' | 'failed' | 'aborted';

export interface Reading extends Tokens, Stint {
  /** The model that answered, or else the one that was named. */
  by: StoredModel;
  outcome: CallOutcome;
  images: number;
}

export interface MeterEvents {
  onFirstToken(by: StoredModel, seconds: number): void;
  onFailedAttempt(meter: CallMeter, stint: Stint): void;
  /** Once for each call. */
  onEnd(meter: CallMeter, reading: Reading): void;
}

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

function isEventStream(headers: readonly string[]): boolean {
  return /^\s*text\/event-stream/i.test(valueIn(headers, 'content-type') ?? '');
}

export class CallMeter implements Meter {
  readonly #tabs = new Map<StoredModel, TokenTab>();
  #working: StoredModel | undefined;
  #sentAt = 0;
  #timedOut: StoredModel[] | undefined;
  #scan: AnswerScan | undefined;
  #refused = false;
  #over = false;

  constructor(
    readonly call: CallHead,
    private readonly admit: (call: CallHead, model: StoredModel) => TokenTab | undefined,
    private readonly events: MeterEvents,
  ) {
    this.turnTo(call.model);
  }

  turnTo(model: StoredModel): void {
    const tab = this.admit(this.call, model);
    if (tab) this.#tabs.set(model, tab);
  }

  sent(by: StoredModel): void {
    this.#working = by;
    this.#sentAt = performance.now();
  }

  over(how: Parameters<Progress['over']>[0]): void {
    const by = this.#working;
    if (by && how !== 'declined' && !this.#over) this.events.onFailedAttempt(this, { by, callMs: this.#callMs() });
    if (by && how === 'timeout') this.#timedOut = [...(this.#timedOut ?? []), by];
    this.#working = undefined;
  }

  watch(served: Served<Answer>): Readable {
    const { status, headers, body: source } = served.answer;
    const scan = isEventStream(headers)
      ? new EventScan(usageOptionsFor(this.call, served.by) !== undefined)
      : new WholeScan();
    this.#begin(status, scan);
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

  count({ status, bytes }: WholeAnswer): void {
    const scan = new WholeScan();
    this.#begin(status, scan);
    scan.feed(bytes);
    this.end(this.call.signal.aborted ? 'aborted' : 'ok');
  }

  giveUp(): void {
    const left = this.call.signal.aborted;
    if (!left) this.over('failed');
    this.#turnFromOthers();
    this.end(left ? 'aborted' : 'failed');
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
    const { promptTokens, completionTokens, estimated } = didWork || this.#timedOut ? tokensOf(call, seen) : NO_TOKENS;
    for (const tab of this.#tabs.values()) tab.settle(promptTokens + completionTokens);
    this.events.onEnd(this, {
      promptTokens,
      completionTokens,
      estimated,
      by: working ?? call.model,
      outcome,
      images: didWork && call.route === 'images/generations' ? seen.images : 0,
      callMs: working ? this.#callMs() : 0,
    });
  }

  #begin(status: number, scan: AnswerScan): void {
    this.#scan = scan;
    this.#refused = status >= 300;
    if (!this.#refused) this.#timedOut = undefined;
    this.#turnFromOthers();
  }

  #callMs(): number {
    return Math.round(performance.now() - this.#sentAt);
  }

  /** A fallback that did no work is charged nothing. */
  #turnFromOthers(): void {
    if (this.#over) return;
    for (const [model, tab] of this.#tabs)
      if (
        model !== this.#working &&
        model !== this.call.model &&
        !this.#timedOut?.includes(model) &&
        this.#tabs.delete(model)
      )
        tab.settle(0);
  }

  /** Gives whether the stream may go on. */
  #follow({ seen, isWriting, isBetweenLines }: EventScan, by: StoredModel, hadText: boolean): boolean {
    if (seen.hasText && !hadText) this.events.onFirstToken(by, (performance.now() - this.call.cameAt) / 1000);
    if (this.#tabs.size === 0 || this.#over) return true;
    const within = [...this.#tabs.values()].map((tab) => tab.advance(outputSoFar(seen)));
    return !within.includes(false) || !isWriting || !isBetweenLines;
  }
}
