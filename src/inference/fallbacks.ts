// Tries the model that was named, and then its fallbacks, until one begins to answer.

import { WeftError } from '../resources/errors.js';
import { recordId } from '../resources/stored.js';
import type { StoredModel } from '../resources/stored-model.js';
import type { Answer } from '../serving/paths.js';
import { begun, isFailure } from './answers.js';
import { HostedModels, type HostedOptions } from './hosted.js';
import type { Meter, ModelCall, ModelRoute, RemoteModels, Served } from './model-call.js';

/** The errors that say something of one model, and nothing of the call. */
const MODELS_OWN = ['no_replica', 'queue_full', 'model_failed', 'model_timeout', 'model_unavailable', 'rate_limited'];

/** What a call's meter must learn on the way. */
export interface Progress extends Pick<Meter, 'turnTo'> {
  /** Who has the call just now. */
  working?: Omit<Served, 'answer'> | undefined;
}

export function takesRoute({ spec }: StoredModel, route: ModelRoute): boolean {
  return !spec.comfyui || route === 'images/generations';
}

export class Fallbacks {
  readonly #hosted: HostedModels;

  constructor(private readonly options: HostedOptions & { remotes: RemoteModels }) {
    this.#hosted = new HostedModels(options);
  }

  /** If all fail, the caller gets the failure of the model that it named. */
  async serve(call: ModelCall, progress: Progress): Promise<Served> {
    const { project, spec } = call.model;
    const fallbacks = (spec.fallbacks ?? [])
      .flatMap((name) => this.options.view.get('models', `${project}/${name}`)?.row ?? [])
      .filter((model) => takesRoute(model, call.route));
    const own = await this.#try(call, call.model, fallbacks.length > 0, progress);
    if ('answer' in own && !isFailure(own.answer)) return own;
    for (const model of fallbacks) {
      const other = await this.#try(call, model, model !== fallbacks.at(-1), progress);
      // A provider's 404 is about the name that the fallback has there.
      if ('answer' in other && !isFailure(other.answer) && other.answer.status !== 404) return other;
    }
    if ('answer' in own) return own;
    throw own;
  }

  async #try(call: ModelCall, by: StoredModel, hasNext: boolean, progress: Progress): Promise<Served | WeftError> {
    let sentAt = performance.now();
    const onSent = (): void => {
      sentAt = performance.now();
      progress.working = { by, sentAt };
    };
    call.signal.throwIfAborted();
    progress.working = undefined;
    try {
      // Otherwise any member could get round an admin's limit on a provider, with a model that falls back on it.
      if (by !== call.model) progress.turnTo(by);
      const answer = await (by.spec.profiles
        ? this.#hosted.send(call, by, hasNext && by.status.phase === 'Failing', onSent)
        : this.#remote(call, by, onSent));
      return { answer, by, sentAt };
    } catch (error) {
      call.signal.throwIfAborted();
      if (!(error instanceof WeftError) || !MODELS_OWN.includes(error.code)) throw error;
      return new WeftError({ ...error.toProblem(), detail: `model ${recordId(by)}: ${error.message}` });
    }
  }

  async #remote(call: ModelCall, model: StoredModel, onSent: () => void): Promise<Answer> {
    onSent();
    return begun(await this.options.remotes.send(call, model));
  }
}
