import { Counter, Histogram, type Registry } from 'prom-client';
import type { State } from '../raft-view/state.js';
import { recordId } from '../resources/stored.js';
import type { StoredModel } from '../resources/stored-model.js';
import { OTHER } from '../resources/usage-lines.js';
import type { CallOutcome, Reading } from './meter.js';

const MOST_MODELS = 500;
const OUTCOMES = ['ok', 'failed', 'aborted', 'rate_limited'] satisfies (CallOutcome | 'rate_limited')[];
const TOKEN_TYPES = ['prompt', 'completion'] as const;

type Counted = (typeof OUTCOMES | typeof TOKEN_TYPES)[number];

export class ModelMetrics {
  readonly #calls: Counter;
  readonly #tokens: Counter;
  readonly #firstToken: Histogram;
  readonly #named = new Set<string>();
  /** By model, since the last scrape. prom-client checks and hashes the labels at every increment. */
  readonly #pending = new Map<string, Record<Counted, number>>();

  constructor(registry: Registry) {
    const registers = [registry];
    const collect = (): void => this.#flush();
    this.#calls = new Counter({
      name: 'weft_model_calls_total',
      help: 'Calls to models, by how they ended',
      labelNames: ['model', 'outcome'],
      registers,
      collect,
    });
    this.#tokens = new Counter({
      name: 'weft_model_tokens_total',
      help: 'Tokens of prompts and completions, with those that were estimated',
      labelNames: ['model', 'type'],
      registers,
      collect,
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
    let sums = this.#pending.get(model);
    if (!sums) {
      sums = { ok: 0, failed: 0, aborted: 0, rate_limited: 0, prompt: 0, completion: 0 };
      this.#pending.set(model, sums);
    }
    sums[outcome]++;
    sums.prompt += promptTokens;
    sums.completion += completionTokens;
  }

  forgetDeleted(state: State): void {
    for (const model of this.#named) {
      if (state.get('models', model)) continue;
      this.#named.delete(model);
      this.#pending.delete(model);
      this.#firstToken.remove({ model });
      for (const outcome of OUTCOMES) this.#calls.remove({ model, outcome });
      for (const type of TOKEN_TYPES) this.#tokens.remove({ model, type });
    }
  }

  #flush(): void {
    for (const [model, sums] of this.#pending) {
      for (const outcome of OUTCOMES) if (sums[outcome] > 0) this.#calls.inc({ model, outcome }, sums[outcome]);
      for (const type of TOKEN_TYPES) if (sums[type] > 0) this.#tokens.inc({ model, type }, sums[type]);
    }
    this.#pending.clear();
  }

  #labelOf(model: StoredModel): string {
    const id = recordId(model);
    if (this.#named.size < MOST_MODELS) this.#named.add(id);
    return this.#named.has(id) ? id : OTHER;
  }
}
