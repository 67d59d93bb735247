import type { StoredModel } from '../resources/stored-model.js';
import { type Limit, RateLimits, type TokenTab } from '../serving/rate-limits.js';
import { RateLimited } from '../serving/refusals.js';
import type { CallHead } from './model-call.js';

function limitsOf(
  model: StoredModel,
  caller: string,
  forAll: string | undefined,
  forEach: string | undefined,
): Limit[] {
  const key = `${model.project}/${model.internal.uid}`;
  return [...(forAll ? [{ key, rate: forAll }] : []), ...(forEach ? [{ key: `${key}/${caller}`, rate: forEach }] : [])];
}

/** One gateway's counts of calls and tokens, by model. */
export class ModelLimits {
  readonly #calls = new RateLimits();
  readonly #tokens = new RateLimits();

  /** Throws `RateLimited`, and has then counted nothing. A model with a limit on tokens gives a tab, which must be settled. */
  admit({ caller, asked }: CallHead, model: StoredModel): TokenTab | undefined {
    const { name, spec } = model;
    const { rateLimit, callerRateLimit, tokenRateLimit, callerTokenRateLimit } = spec;
    if (!rateLimit && !callerRateLimit && !tokenRateLimit && !callerTokenRateLimit) return undefined;
    const onTokens = limitsOf(model, caller, tokenRateLimit, callerTokenRateLimit);
    const forTokensMs = this.#tokens.waitMs(onTokens);
    if (forTokensMs > 0) throw new RateLimited(`model ${name} has reached its token rate limit`, forTokensMs);
    const forCallMs = this.#calls.take(limitsOf(model, caller, rateLimit, callerRateLimit));
    if (forCallMs > 0)
      throw new RateLimited(`model ${name} is called more often than its rate limit allows`, forCallMs);
    return onTokens.length > 0 ? this.#tokens.openTab(onTokens, asked.promptTokens, asked.outputTokens) : undefined;
  }
}
