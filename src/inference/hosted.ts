// A call to a model that runs here: it is held for a replica, and goes to another if that one fails before its first byte.

import type { State } from '../raft-view/state.js';
import { codeOf, WeftError } from '../resources/errors.js';
import { modelDefaults } from '../resources/model.js';
import { parseDuration } from '../resources/quantity.js';
import { recordId } from '../resources/stored.js';
import type { StoredModel } from '../resources/stored-model.js';
import { engineKeyOf } from '../runtime/engine-keys.js';
import type { Keyring } from '../runtime/secrets.js';
import { SMALL_BODY_BYTES } from '../serving/bodies.js';
import type { Answer, EnginePath, EngineWish } from '../serving/paths.js';
import type { Target } from '../serving/routes.js';
import { begun, isFailure } from './answers.js';
import { generateImages } from './comfyui.js';
import type { EngineLink, ModelCall } from './model-call.js';
import { RETRY_AFTER_SECONDS } from './openai-errors.js';

/** So that a call which crashes its engine cannot take down every replica. */
const MOST_REPLICAS = 3;
/** How long a start goes on waiting for room after its last caller was turned away: the model's idle time, within these. */
const EXPECTED_MS = { least: 60_000, most: 900_000 };
/** A replica that has just got ready does not give way before its callers have had time to come back. */
const AFTER_READY_MS = 2 * RETRY_AFTER_SECONDS * 1000;

export interface HostedOptions {
  view: State;
  engines: EnginePath;
  keyring: Keyring;
}

/** The warm path's errors speak of functions. */
function restated(error: unknown, model: StoredModel): unknown {
  if (!(error instanceof WeftError)) return error;
  if (error.code === 'function_timeout')
    return new WeftError(
      'model_timeout',
      `it passed no byte for ${model.spec.timeout ?? modelDefaults.timeout}, its timeout`,
    );
  if (error.code === 'not_found')
    return new WeftError('model_unavailable', 'it was changed or removed during the call');
  return ['function_failed', 'host_unreachable'].includes(error.code)
    ? new WeftError('model_failed', error.message)
    : error;
}

export class HostedModels {
  constructor(private readonly options: HostedOptions) {}

  /** `onSent` is called whenever a replica is given the call. With `hurry`, it is not held for one to start. */
  async send(call: ModelCall, model: StoredModel, hurry: boolean, onSent: () => void): Promise<Answer> {
    const { engines } = this.options;
    const { pool = '' } = model.internal;
    const until = performance.now() + (hurry ? 0 : parseDuration(model.spec.wait ?? modelDefaults.wait));
    const avoid = new Set<string>();
    let failure: Answer | WeftError | undefined;
    while (avoid.size < MOST_REPLICAS) {
      const tried: { instance?: string } = {};
      const take = ({ instance }: Target): string => {
        tried.instance = instance;
        onSent();
        return `Bearer ${engineKeyOf(this.options.keyring, instance)}`;
      };
      const wish = {
        pool,
        member: model.name,
        avoid,
        signal: call.signal,
        waitMs: Math.max(0, until - performance.now()),
      };
      try {
        const answer = await (model.spec.comfyui
          ? this.#draw(call, model, wish, take)
          : this.#post(call, model, wish, take));
        if (!answer) break;
        failure = await begun(answer);
        if (!isFailure(failure)) return failure;
      } catch (thrown) {
        const error = restated(thrown, model);
        const turnedAway = ['no_replica', 'queue_full'].includes(String(codeOf(error)));
        if (failure && turnedAway) break;
        if (turnedAway || (call.signal.aborted && !tried.instance)) this.#expectBack(model);
        if (codeOf(error) === 'no_replica') throw this.#notReady(model);
        if (!(error instanceof WeftError) || !['model_failed', 'model_timeout'].includes(error.code)) throw error;
        failure = error;
      }
      call.signal.throwIfAborted();
      if (!tried.instance) break;
      avoid.add(tried.instance);
      engines.suspect(pool, tried.instance);
    }
    if (failure && 'body' in failure) return failure;
    throw failure ?? this.#notReady(model);
  }

  #post(
    call: ModelCall,
    model: StoredModel,
    wish: EngineWish,
    take: (target: Target) => string,
  ): Promise<Answer | undefined> {
    const accept = call.fields.stream === true ? 'text/event-stream' : 'application/json';
    return this.options.engines.post(wish, call.bytes > SMALL_BODY_BYTES, (target) => ({
      path: `/v1/${call.route}`,
      headers: [
        'content-type',
        'application/json',
        'accept',
        accept,
        'x-request-id',
        call.id,
        'authorization',
        take(target),
      ],
      body: call.body(target.profile?.model ?? recordId(model)),
    }));
  }

  #draw(call: ModelCall, model: StoredModel, wish: EngineWish, take: (target: Target) => string): Promise<Answer> {
    return generateImages(call, model, async (): Promise<EngineLink> => {
      let authorization = '';
      const socket = await this.options.engines.connect(wish, (target) => {
        authorization = take(target);
      });
      if (!socket) throw new WeftError('no_replica', 'no other replica is ready');
      return { socket, authorization };
    });
  }

  #expectBack({ spec, internal: { pool = '' } }: StoredModel): void {
    const idleMs = parseDuration(spec.scale?.idle ?? modelDefaults.idle);
    const withinMs = Math.min(Math.max(idleMs, EXPECTED_MS.least), EXPECTED_MS.most);
    this.options.engines.expectBack(pool, withinMs, Math.min(idleMs, AFTER_READY_MS));
  }

  #notReady(model: StoredModel): WeftError {
    const { phase, reason } = (this.options.view.get('models', recordId(model))?.row ?? model).status;
    const state =
      phase === 'Ready' ? 'its replicas are busy' : phase === 'Failing' ? 'it does not come up' : 'it is starting';
    return new WeftError('no_replica', reason && phase !== 'Idle' ? `${state}: ${reason}` : state);
  }
}
