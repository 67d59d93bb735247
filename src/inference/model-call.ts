// A call to a model, as the routes hand it to whatever answers or counts it.

import type { Duplex } from 'node:stream';
import type { StoredModel } from '../resources/stored-model.js';
import type { Answer } from '../serving/paths.js';

export const modelRoutes = ['chat/completions', 'completions', 'embeddings', 'images/generations'] as const;
export type ModelRoute = (typeof modelRoutes)[number];

export interface ModelCall {
  id: string;
  /** Under /v1/. */
  route: ModelRoute;
  /** The one that the caller named. A fallback may answer in its place. */
  model: StoredModel;
  /** A user's name, or `api-key/PROJECT/NAME`. */
  caller: string;
  /** The body, parsed. What is passed on comes from `body`, which keeps every number as it was written. */
  fields: Readonly<Record<string, unknown>>;
  /** Of the body. */
  bytes: number;
  /** The caller's own text, with `model` set, and the edits of its meter. */
  body(model: string): Buffer;
  /** From Weft-Tags, sorted. */
  tags: readonly string[];
  /** From Weft-Via: the clusters that it has passed before this one. */
  via: readonly string[];
  /** On the clock of `performance.now`. */
  cameAt: number;
  /** Aborted when the caller leaves, or loses the right to the call. */
  signal: AbortSignal;
}

/** Its body is not compressed, and its first byte has arrived unless it has none. */
export interface Served {
  answer: Answer;
  /** The one that was named, or a fallback. */
  by: StoredModel;
  /** When the attempt that gave this answer got its slot, or set out. On the clock of `performance.now`. */
  sentAt: number;
}

/** A connection to a replica's port. It holds one slot until it is closed. */
export interface EngineLink {
  socket: Duplex;
  /** The value for the Authorization header. */
  authorization: string;
}

/** Of one call. It ends with `watch` or with `giveUp`. */
export interface Meter {
  /** Members to set in the body, so that the engine reports what it used. */
  readonly edits: Readonly<Record<string, unknown>>;
  /** Counts the call against a fallback's limits too, or throws `RateLimited`. */
  turnTo(fallback: StoredModel): void;
  /** The body to give the caller. It fails if the answer's does, and destroying it aborts the call. Its length may differ if it is an event stream. */
  watch(served: Served): Answer['body'];
  /** Nothing was answered. `working` is set if the caller left while a model was at work on the call. */
  giveUp(code: string, working?: Omit<Served, 'answer'>): void;
}

export interface Metering {
  /** Counts the call against its model's limits, or throws `RateLimited`. */
  open(call: Omit<ModelCall, 'body'>): Meter;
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
  /** `model` is the one that was named, or a fallback. Throws `model_unavailable`, `model_failed` or `model_timeout`. */
  send(call: ModelCall, model: StoredModel): Promise<Answer>;
}
