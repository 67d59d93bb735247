// A call to a model that runs here: it is held for a replica, and goes to another if that one fails before its first byte.

import type { State } from '../raft-view/state.js';
import { codeOf, WeftError } from '../resources/errors.js';
import { modelDefaults } from '../resources/model.js';
import { parseDuration } from '../resources/quantity.js';
import { recordId } from '../resources/stored.js';
import type { StoredModel } from '../resources/stored-model.js';
import { engineKeyOf } from '../runtime/engine-keys.js';
import { type Keyring, randomId } from '../runtime/secrets.js';
import { SMALL_BODY_BYTES } from '../serving/bodies.js';
import type { Answer, EnginePath, EngineWish } from '../serving/paths.js';
import { CUT_OFF } from '../serving/pool-router.js';
import type { Target } from '../serving/routes.js';
import { begun, isFailure } from './answers.js';
import { generateImages } from './comfyui.js';
import type { EngineLink, ModelCall, Progress } from './model-call.js';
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
  readonly #authorizations = new WeakMap<Target, string>();

  constructor(private readonly options: HostedOptions) {}

  /** With `hasNext`, a fallback is to come, and the call is not held for replicas that fail or cannot be reached. */
  async send(call: ModelCall, model: StoredModel, hasNext: boolean, progress: Progress): Promise<Answer> {
    const { engines } = this.options;
    const { pool = '' } = model.internal;
    const hurry = hasNext && model.status.phase === 'Failing';
    const until = performance.now() + (hurry ? 0 : parseDuration(model.spec.wait ?? modelDefaults.wait));
    const avoid = new Set<string>();
    let failure: Answer | WeftError | undefined;
    while (avoid.size < MOST_REPLICAS) {
      const tried: { instance?: string | undefined } = {};
      const take = (target: Target): string => {
        tried.instance = target.instance;
        progress.sent(model);
        return this.#authorizationFor(target);
      };
      const wish: EngineWish = {
        pool,
        member: model.name,
        avoid,
        signal: call.signal,
        waitMs: Math.max(0, until - performance.now()),
        unlessCutOff: hasNext && !failure,
        onDeclined: () => {
          tried.instance = undefined;
          progress.over('declined');
        },
      };
      try {
        const reply = await (model.spec.comfyui
          ? this.#draw(call, model, wish, take)
          : this.#post(call, model, wish, take));
        if (!reply) break;
        const answer = await begun(reply);
        // llama-server answers 500 to some mistakes of the caller's, so only another's success shows the fault.
        if (answer.status < 300) for (const instance of avoid) engines.suspect(pool, instance);
        if (!isFailure(answer)) return answer;
        failure = answer;
        progress.over('failed');
      } catch (thrown) {
        const error = restated(thrown, model);
        const turnedAway = ['no_replica', 'queue_full'].includes(String(codeOf(error)));
        if (failure && turnedAway) break;
        if (turnedAway || (call.signal.aborted && !tried.instance)) this.#expectBack(model);
        if (codeOf(error) === 'no_replica') throw this.#notReady(model);
        if (!(error instanceof WeftError) || !['model_failed', 'model_timeout'].includes(error.code)) throw error;
        failure = error;
        progress.over(error.code === 'model_timeout' ? 'timeout' : 'failed');
        if (tried.instance) engines.suspect(pool, tried.instance);
      }
      call.signal.throwIfAborted();
      if (!tried.instance) break;
      avoid.add(tried.instance);
    }
    if (failure && 'body' in failure) return failure;
    throw failure ?? this.#notReady(model);
  }

  #authorizationFor(target: Target): string {
    const known = this.#authorizations.get(target);
    if (known) return known;
    const authorization = `Bearer ${engineKeyOf(this.options.keyring, target.instance)}`;
    this.#authorizations.set(target, authorization);
    return authorization;
  }

  #post(
    call: ModelCall,
    model: StoredModel,
    wish: EngineWish,
    take: (target: Target) => string,
  ): Promise<Answer | undefined> {
    const { id, named, route, asked } = call.head;
    // vLLM tells its requests apart by this header. Many releases refuse an id that is still in use, and some crash on it.
    const engineId = named ? `${id}-${randomId()}` : id;
    const accept = asked.stream ? 'text/event-stream' : 'application/json';
    return this.options.engines.post(wish, call.bytes > SMALL_BODY_BYTES, (target) => ({
      path: `/v1/${route}`,
      headers: [
        'content-type',
        'application/json',
        'accept',
        accept,
        'x-request-id',
        engineId,
        'authorization',
        take(target),
      ],
      body: call.body(model, target.profile?.model ?? recordId(model)),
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
    if (this.options.engines.isCutOff(model.internal.pool ?? '')) return new WeftError('no_replica', CUT_OFF);
    const { phase, reason } = (this.options.view.get('models', recordId(model))?.row ?? model).status;
    const state =
      phase === 'Ready' ? 'its replicas are busy' : phase === 'Failing' ? 'it does not come up' : 'it is starting';
    return new WeftError('no_replica', reason && phase !== 'Idle' ? `${state}: ${reason}` : state);
  }
}
