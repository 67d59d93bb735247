import { Counter, Histogram, type Registry } from 'prom-client';
import type { State } from '../raft-view/state.js';
import { recordId } from '../resources/stored.js';
import type { StoredModel } from '../resources/stored-model.js';
import { OTHER } from '../resources/usage-lines.js';
import type { CallOutcome, Reading } from './meter.js';

const MOST_MODELS = 500;
const OUTCOMES = ['ok', 'failed', 'aborted', 'rate_limited'] satisfies (CallOutcome | 'rate_limited')[];

export class ModelMetrics {
  readonly #calls: Counter;
  readonly #tokens: Counter;
  readonly #firstToken: Histogram;
  readonly #named = new Set<string>();

  constructor(registry: Registry) {
    const registers = [registry];
    this.#calls = new Counter({
      name: 'weft_model_calls_total',
      help: 'Calls to models, by how they ended',
      labelNames: ['model', 'outcome'],
      registers,
    });
    this.#tokens = new Counter({
      name: 'weft_model_tokens_total',
      help: 'Tokens of prompts and completions, with those that were estimated',
      labelNames: ['model', 'type'],
      registers,
    });
    this.#firstToken = new Histogram({
      name: 'weft_model_first_token_seconds',
      help: "Time from a streamed call's arrival to its first content, with any wait for a replica",
      labelNames: ['model'],
      buckets: [0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300],
      registers,
    });
  }

  refused(model: StoredModel): void {
    this.#calls.inc({ model: this.#labelOf(model), outcome: 'rate_limited' });
  }

  firstToken(model: StoredModel, seconds: number): void {
    this.#firstToken.observe({ model: this.#labelOf(model) }, seconds);
  }

  ended({ by, outcome, promptTokens, completionTokens }: Reading): void {
    const model = this.#labelOf(by);
    this.#calls.inc({ model, outcome });
    if (promptTokens > 0) this.#tokens.inc({ model, type: 'prompt' }, promptTokens);
    if (completionTokens > 0) this.#tokens.inc({ model, type: 'completion' }, completionTokens);
  }

  forgetDeleted(state: State): void {
    for (const model of this.#named) {
      if (state.get('models', model)) continue;
      this.#named.delete(model);
      this.#firstToken.remove({ model });
      for (const outcome of OUTCOMES) this.#calls.remove({ model, outcome });
      for (const type of ['prompt', 'completion']) this.#tokens.remove({ model, type });
    }
  }

  #labelOf(model: StoredModel): string {
    const id = recordId(model);
    if (this.#named.size < MOST_MODELS) this.#named.add(id);
    return this.#named.has(id) ? id : OTHER;
  }
}
