import { setTimeout as delay } from 'node:timers/promises';
import { createParser } from 'eventsource-parser';
import type { Dispatcher } from 'undici';
import { z } from 'zod';
import { ERROR_HEADER } from '../resources/call-headers.js';
import { messageOf, WeftError } from '../resources/errors.js';
import { modelKind } from '../resources/model.js';
import { MiB } from '../resources/quantity.js';
import { Collection } from './collection.js';
import { type LogOptions, readLogs } from './logs.js';
import { problemOf } from './problems.js';
import type { CallOptions, Transport } from './transport.js';

export interface ChatOptions extends CallOptions {
  system?: string | undefined;
  maxTokens?: number | undefined;
  /** Told why, each time that the model is not up yet. */
  onWait?: ((reason: string) => void) | undefined;
  /** Called for each piece of a model's reasoning, which is no part of the answer's text. */
  onThinking?: (() => void) | undefined;
  /** Told the engine's `finish_reason`: `length` means that the answer was cut short. */
  onFinish?: ((reason: string) => void) | undefined;
}

type Body = Dispatcher.ResponseData['body'];

/** Of an event, and of an error's body. */
const MOST_BYTES = MiB;
/** Shorter than Retry-After: the gateway holds the next call until a replica is ready, so to ask early costs little. */
const PAUSE_MS = 2000;

/** Engines differ in what they call the reasoning. */
const deltaSchema = z.object({
  content: z.string().nullish(),
  reasoning: z.unknown().optional(),
  reasoning_content: z.unknown().optional(),
});

const chunkSchema = z.object({
  choices: z.array(z.object({ delta: deltaSchema.optional(), finish_reason: z.string().nullish() })).nullish(),
  error: z.union([z.string(), z.object({ message: z.string() }).transform(({ message }) => message)]).nullish(),
});

async function refusalOf({ statusCode: status, body }: Dispatcher.ResponseData): Promise<WeftError> {
  const chunks: Buffer[] = [];
  let bytes = 0;
  for await (const chunk of body) {
    chunks.push(chunk);
    bytes += chunk.length;
    if (bytes > MOST_BYTES) break;
  }
  return problemOf({ status, text: Buffer.concat(chunks).toString() });
}

async function* textOf(body: Body, { onThinking, onFinish }: ChatOptions): AsyncGenerator<string> {
  const events: string[] = [];
  const parser = createParser({ onEvent: ({ data }) => events.push(data) });
  const decoder = new TextDecoder();
  let pending = 0;
  for await (const bytes of body) {
    parser.feed(decoder.decode(bytes, { stream: true }));
    pending = events.length > 0 ? 0 : pending + bytes.length;
    if (pending > MOST_BYTES) throw new Error('an event is larger than 1Mi');
    for (const data of events.splice(0)) {
      if (data === '[DONE]') return;
      const chunk = chunkSchema.safeParse(JSON.parse(data)).data;
      if (!chunk || chunk.error) throw new Error(chunk?.error ?? 'an event is not a part of a chat completion');
      const { delta, finish_reason: finishReason } = chunk.choices?.[0] ?? {};
      if (delta?.reasoning || delta?.reasoning_content) onThinking?.();
      if (delta?.content) yield delta.content;
      if (finishReason) onFinish?.(finishReason);
    }
  }
  throw new Error('it ended without [DONE]');
}

export class Models extends Collection<typeof modelKind> {
  constructor(
    transport: Transport,
    private readonly project: string,
  ) {
    super(transport, modelKind, project);
  }

  /** The engines' output. The bytes are a tenant's: do not hand them to a terminal as they are. */
  async *logs(
    name: string,
    { follow, tail, replica, signal }: LogOptions & { replica?: string | undefined } = {},
  ): AsyncGenerator<Uint8Array> {
    yield* readLogs(this.transport, { path: `${this.pathOf(name)}/logs`, query: { follow, tail, replica }, signal });
  }

  /** The base URL for an OpenAI client. */
  async url(): Promise<string> {
    return `${await this.transport.discovery.origin()}/v1`;
  }

  /**
   * Asks one question, and yields the answer's text as it comes. It waits for as long as the model takes to start, or
   * until `signal` aborts. `name` may be an alias, or PROJECT/NAME. For anything more, use an OpenAI client.
   */
  async *chat(name: string, prompt: string, options: ChatOptions = {}): AsyncGenerator<string> {
    const [, project, rest] = /^([^/]+)\/([^/]+)$/.exec(name) ?? [];
    if (project && rest) return yield* new Models(this.transport, project).chat(rest, prompt, options);
    const { system, maxTokens, signal } = options;
    const messages = [...(system ? [{ role: 'system', content: system }] : []), { role: 'user', content: prompt }];
    const model = `${this.project}/${name}`;
    const body = JSON.stringify({ model, messages, max_tokens: maxTokens, stream: true });
    const answer = await this.#ask(name, body, options);
    try {
      yield* textOf(answer, options);
    } catch (error) {
      signal?.throwIfAborted();
      throw new WeftError('model_failed', `the answer broke off: ${messageOf(error)}`);
    }
  }

  async #ask(name: string, body: string, { onWait, signal }: ChatOptions): Promise<Body> {
    const path = '/v1/chat/completions';
    const headers = { 'content-type': 'application/json' };
    for (;;) {
      const answer = await this.transport.deliver({ method: 'POST', path, headers, body, signal, withErrors: true });
      if (answer.statusCode === 200) return answer.body;
      const refusal = await refusalOf(answer);
      if (answer.headers[ERROR_HEADER] !== 'no_replica') throw refusal;
      // An invoker's key cannot read the record, and an alias does not name it.
      const record = await this.get(name, { signal }).catch(() => undefined);
      if (record?.status.phase === 'Failing') throw refusal;
      onWait?.(refusal.message);
      await delay(PAUSE_MS, undefined, { signal });
    }
  }
}
