// Tries the model that was named, and then its fallbacks, until one begins to answer.

import { codeOf, WeftError } from '../resources/errors.js';
import { recordId } from '../resources/stored.js';
import type { StoredModel } from '../resources/stored-model.js';
import { begun, fitted, isFailure } from './answers.js';
import type { Catalogue } from './catalogue.js';
import { HostedModels, type HostedOptions } from './hosted.js';
import type { ModelAnswer, ModelCall, ModelRoute, Progress, RemoteModels, Served } from './model-call.js';

/** The errors that say something of one model, and nothing of the call. */
const MODELS_OWN = ['no_replica', 'queue_full', 'model_failed', 'model_timeout', 'model_unavailable', 'rate_limited'];

/** A provider says these when its credit is spent, or it has retired the model. */
const NOT_HERE = [402, 404];

export function takesRoute({ spec }: StoredModel, route: ModelRoute): boolean {
  return !spec.comfyui || route === 'images/generations';
}

export class Fallbacks {
  readonly #hosted: HostedModels;

  constructor(
    private readonly options: HostedOptions & { remotes: RemoteModels },
    private readonly catalogue: Catalogue,
  ) {
    this.#hosted = new HostedModels(options);
  }

  /** If all fail, the caller gets the failure of the model that it named. */
  async serve(call: ModelCall, progress: Progress): Promise<Served> {
    const { model } = call.head;
    const tried = [model.name];
    const own = await this.#try(call, model, tried, progress);
    if ('answer' in own && !isFailure(own.answer) && !NOT_HERE.includes(own.answer.status)) return own;
    for (let next = this.#next(call, tried); next; next = this.#next(call, tried)) {
      tried.push(next.name);
      const other = await this.#try(call, next, tried, progress);
      // Even its 400 may be its own: it may have a smaller context.
      if ('answer' in other && other.answer.status < 300) return other;
    }
    if ('answer' in own) return own;
    throw own;
  }

  /** Looked up just before its turn: an older record may name a provider that must not get today's key. */
  #next({ head: { model, route } }: ModelCall, tried: readonly string[]): StoredModel | undefined {
    const names = model.spec.fallbacks;
    if (!names || tried.length > names.length) return undefined;
    return names
      .flatMap((name) => this.catalogue.named(`${model.project}/${name}`))
      .find((each) => !tried.includes(each.name) && takesRoute(each, route));
  }

  /** Ends the attempt at `progress` unless its answer is good. */
  async #try(
    call: ModelCall,
    by: StoredModel,
    tried: readonly string[],
    progress: Progress,
  ): Promise<Served | WeftError> {
    const isFallback = by !== call.head.model;
    call.signal.throwIfAborted();
    try {
      // Otherwise any member could get round an admin's limit on a provider, with a model that falls back on it.
      if (isFallback) progress.turnTo(by);
      const answer = await (by.spec.profiles
        ? this.#hosted.send(call, by, this.#next(call, tried) !== undefined, progress)
        : this.#remote(call, by, progress));
      if (answer.status >= 300) progress.over('failed');
      return { answer, by };
    } catch (error) {
      call.signal.throwIfAborted();
      progress.over(codeOf(error) === 'model_timeout' ? 'timeout' : 'failed');
      if (!(error instanceof WeftError) || !(isFallback || MODELS_OWN.includes(error.code))) throw error;
      return new WeftError({ ...error.toProblem(), detail: `model ${recordId(by)}: ${error.message}` });
    }
  }

  async #remote(call: ModelCall, model: StoredModel, progress: Progress): Promise<ModelAnswer> {
    progress.sent(model);
    const answer = await this.options.remotes.send(call, model);
    return 'bytes' in answer ? fitted(answer) : begun(answer);
  }
}
