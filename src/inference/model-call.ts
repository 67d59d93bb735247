// A call to a model, as the routes hand it to whatever answers or counts it.

import type { Duplex } from 'node:stream';
import type { StoredModel } from '../resources/stored-model.js';
import { withMembers } from '../serving/json-source.js';
import type { Cancellation } from '../serving/life.js';
import type { Answer, WholeAnswer } from '../serving/paths.js';

export const modelRoutes = ['chat/completions', 'completions', 'embeddings', 'images/generations'] as const;
export type ModelRoute = (typeof modelRoutes)[number];

/** What the gateway keeps of a parsed body, which may be many times as large as its text. */
export interface Asked {
  /** Of the model, as the caller wrote it. */
  name: string;
  stream: boolean;
  /** The `stream_options` that make an engine report its usage, if the caller's own do not. */
  usageOptions: object | undefined;
  /** Estimates. */
  promptTokens: number;
  outputTokens: number;
}

export interface CallHead {
  id: string;
  /** Whether the caller chose the id, which another call may then have too. */
  named: boolean;
  /** Under /v1/. */
  route: ModelRoute;
  /** The one that the caller named. A fallback may answer in its place. */
  model: StoredModel;
  /** A user's name, or `api-key/PROJECT/NAME`. */
  caller: string;
  asked: Asked;
  /** From Weft-Tags, sorted. */
  tags: readonly string[];
  /** From Weft-Via: the clusters that it has passed before this one. */
  via: readonly string[];
  /** On the clock of `performance.now`. */
  cameAt: number;
  /** Aborted when the caller leaves, or loses the right to the call. */
  signal: Cancellation;
}

export class ModelCall {
  constructor(
    readonly head: CallHead,
    private readonly text: Buffer,
  ) {}

  get signal(): Cancellation {
    return this.head.signal;
  }

  get bytes(): number {
    return this.text.length;
  }

  /** Parsed anew at each use. */
  get fields(): unknown {
    return JSON.parse(this.text.toString());
  }

  /** The caller's own text for `model`, whose server knows it as `name`. */
  body(model: StoredModel, name: string): Buffer {
    const stream_options = usageOptionsFor(this.head, model);
    return withMembers(this.text, stream_options ? { stream_options, model: name } : { model: name });
  }
}

export function usageOptionsFor({ asked }: CallHead, { spec }: StoredModel): object | undefined {
  return spec.streamUsage === false ? undefined : asked.usageOptions;
}

export type ModelAnswer = Answer | WholeAnswer;

/** Its body is not compressed, and its first byte has arrived unless it has none. */
export interface Served<Kind = ModelAnswer> {
  answer: Kind;
  /** The one that was named, or a fallback. */
  by: StoredModel;
}

/** A connection to a replica's port. It holds one slot until it is closed. */
export interface EngineLink {
  socket: Duplex;
  /** The value for the Authorization header. */
  authorization: string;
}

/** What a call's meter is told of its attempts. */
export interface Progress {
  /** Counts the call against a fallback's limits too, or throws `RateLimited`. */
  turnTo(fallback: StoredModel): void;
  /** An attempt has got its slot, or sets out. */
  sent(by: StoredModel): void;
  /** The attempt that is under way, if any, will not answer the caller. No replica has seen one that was `declined`. */
  over(how: 'declined' | 'failed' | 'timeout'): void;
}

/** Of one call. It ends with `watch`, `count` or `giveUp`. */
export interface Meter extends Progress {
  /** The body to give the caller. It fails if the answer's does, and destroying it aborts the call. Its length may differ if it is an event stream. */
  watch(served: Served<Answer>): Answer['body'];
  /** For an answer that goes to the caller as it is. */
  count(answer: WholeAnswer): void;
  /** Nothing was answered. */
  giveUp(): void;
}

export interface Metering {
  /** Counts the call against its model's limits, or throws `RateLimited`. */
  open(call: CallHead): Meter;
}

/** The models that are external or a peer's. */
export interface RemoteModels {
  /** What this cluster adds to Weft-Via. */
  readonly clusterId: string;
  /** Why it is withdrawn, if it is, from a caller who came through `via`. */
  troubleOf(model: StoredModel, via?: readonly string[]): string | undefined;
  /** The clusters that a call to it passes, from this one on. A peer needs them to see a loop. */
  pathOf(model: StoredModel): readonly string[];
  /** Waits, briefly, for the peers that have yet to be asked about a record that was just written. */
  settled(signal: AbortSignal): Promise<void>;
  /** `model` is the one that was named, or a fallback. Throws `queue_full`, `model_unavailable`, `model_failed` or `model_timeout`. */
  send(call: ModelCall, model: StoredModel): Promise<ModelAnswer>;
}
