// How many tokens a call used: the engine's word where that is plausible, and else an estimate.

import type { CallHead, ModelRoute } from './model-call.js';
import type { Seen } from './usage-scan.js';

type Fields = Readonly<Record<string, unknown>>;

const BYTES_PER_TOKEN = 4;
const MOST_TOKENS = 50_000_000;
const USUAL_OUTPUT = 1024;
/** Many clients always ask for the most that a model can write, and must not lock others out by that. */
const MOST_EXPECTED_OUTPUT = 4096;
/** The size of a picture, a sound or a file says little of its tokens. */
const NOT_TEXT = new Set(['role', 'type', 'image_url', 'audio_url', 'video_url', 'input_audio', 'file']);

export interface Tokens {
  promptTokens: number;
  completionTokens: number;
  estimated: boolean;
}

function plausible(value: unknown): number | undefined {
  return typeof value === 'number' && Number.isInteger(value) && value >= 0 && value <= MOST_TOKENS ? value : undefined;
}

function reported(usage: object | undefined, name: string): number | undefined {
  return usage && plausible(Reflect.get(usage, name));
}

export function writesText(route: ModelRoute): boolean {
  return route === 'chat/completions' || route === 'completions';
}

export function estimatePrompt(route: ModelRoute, fields: Fields): number {
  if (route === 'images/generations') return 0;
  const left = [fields.messages, fields.prompt, fields.input, fields.tools];
  let bytes = 0;
  while (left.length > 0) {
    const value = left.pop();
    if (typeof value === 'string') bytes += Buffer.byteLength(value);
    // A prompt may be a list of token ids.
    else if (typeof value === 'number') bytes += BYTES_PER_TOKEN;
    else if (Array.isArray(value)) for (const item of value) left.push(item);
    else if (typeof value === 'object' && value !== null)
      for (const name of Object.keys(value)) if (!NOT_TEXT.has(name)) left.push(Reflect.get(value, name));
  }
  return Math.ceil(bytes / BYTES_PER_TOKEN);
}

/** What to set aside for its answer. */
export function expectedOutput(route: ModelRoute, fields: Fields): number {
  if (!writesText(route)) return 0;
  const { max_completion_tokens: newer, max_tokens: older, n, prompt } = fields;
  const each = Math.min(plausible(newer) || plausible(older) || USUAL_OUTPUT, MOST_EXPECTED_OUTPUT);
  const prompts = Array.isArray(prompt) && typeof prompt[0] !== 'number' ? prompt.length : 1;
  return each * (plausible(n) || 1) * prompts;
}

/** Engines mostly send one token an event, and providers often several. */
function estimateText({ pieces, textBytes }: Seen): number {
  return Math.min(MOST_TOKENS, Math.max(pieces, Math.ceil(textBytes / BYTES_PER_TOKEN)));
}

/** Of a stream that is under way. */
export function outputSoFar(seen: Seen): number {
  return (reported(seen.usage, 'completion_tokens') ?? 0) + estimateText(seen);
}

/** Of a call that a model has worked on. */
export function tokensOf(call: CallHead, seen: Seen): Tokens {
  const { usage } = seen;
  if (call.route === 'images/generations') {
    const [promptTokens = 0, completionTokens = 0] = [
      reported(usage, 'input_tokens'),
      reported(usage, 'output_tokens'),
    ];
    return { promptTokens, completionTokens, estimated: false };
  }
  // No prompt has 0 tokens: that is what a server says that does not count.
  const prompt = reported(usage, 'prompt_tokens') || undefined;
  const promptTokens = prompt ?? call.asked.promptTokens;
  if (!writesText(call.route)) return { promptTokens, completionTokens: 0, estimated: prompt === undefined };
  const output = reported(usage, 'completion_tokens');
  const isWhole = output !== undefined && seen.pieces === 0 && (output > 0 || !seen.hasText);
  if (isWhole) return { promptTokens, completionTokens: output, estimated: prompt === undefined };
  return { promptTokens, completionTokens: outputSoFar(seen), estimated: true };
}
