// A model small enough for an emulated CPU. Its weights are random, so it says printable nonsense, and never stops.

import { seededRandom } from './random.js';

const WIDTH = 32;
const ALIGNMENT = 32;
const TYPES = { uint32: 4, int32: 5, float32: 6, bool: 7, string: 8, array: 9 };
const TOKEN_TYPES = { unknown: 2, control: 3, userDefined: 4, byte: 6 };

/** As `logit_bias`, it makes a call whose `tool_choice` is required begin at once, and end there. */
export const EAGER_FOR_TOOLS = { 2: 100, 259: 80 };

const TEMPLATE = `{% if tools %}[tools]{% for tool in tools %}{{ tool | tojson }}{% endfor %}
{% endif %}{% for message in messages %}[{{ message.role }}]{{ message.content or '' }}
{%- for call in message.tool_calls or [] %}<tool_call>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}</tool_call>{% endfor %}</s>
{%- endfor %}{% if add_generation_prompt %}[assistant]{% endif %}`;

const bytesOf = (numbers) => Buffer.from(numbers.buffer);
const uint64 = (value) => bytesOf(BigUint64Array.of(BigInt(value)));
const encode = {
  uint32: (value) => bytesOf(Uint32Array.of(value)),
  int32: (value) => bytesOf(Int32Array.of(value)),
  float32: (value) => bytesOf(Float32Array.of(value)),
  bool: (value) => Buffer.of(Number(value)),
  string: (value) => Buffer.concat([uint64(Buffer.byteLength(value)), Buffer.from(value)]),
};
const aligned = (bytes) => Buffer.concat([bytes, Buffer.alloc(-bytes.length & (ALIGNMENT - 1))]);

function field([key, type, value]) {
  const head = Array.isArray(value)
    ? [encode.uint32(TYPES.array), encode.uint32(TYPES[type]), uint64(value.length)]
    : [encode.uint32(TYPES[type])];
  return Buffer.concat([encode.string(key), ...head, ...[value].flat().map(encode[type])]);
}

/** A GGUF file, version 3, of the llama architecture. Each byte of a prompt is one token, and each space three. */
export function tinyGguf(seed = 1) {
  const next = seededRandom(seed);
  const random = (scale) => (next() * 2 - 1) * scale;
  const bytes = Array.from({ length: 256 }, (_, byte) => `<0x${byte.toString(16).toUpperCase().padStart(2, '0')}>`);
  const tokens = ['<unk>', '<s>', '</s>', ...bytes, '<tool_call>'];
  const { unknown, control, userDefined, byte } = TOKEN_TYPES;
  const fields = [
    ['general.architecture', 'string', 'llama'],
    ['general.name', 'string', 'tiny'],
    ['llama.context_length', 'uint32', 8192],
    ['llama.embedding_length', 'uint32', WIDTH],
    ['llama.feed_forward_length', 'uint32', WIDTH],
    ['llama.block_count', 'uint32', 1],
    ['llama.attention.head_count', 'uint32', 1],
    ['llama.attention.layer_norm_rms_epsilon', 'float32', 1e-5],
    ['tokenizer.ggml.model', 'string', 'llama'],
    ['tokenizer.ggml.tokens', 'string', tokens],
    ['tokenizer.ggml.scores', 'float32', tokens.map(() => 0)],
    ['tokenizer.ggml.token_type', 'int32', [unknown, control, control, ...bytes.map(() => byte), userDefined]],
    ['tokenizer.ggml.add_space_prefix', 'bool', false],
    ['tokenizer.chat_template', 'string', TEMPLATE],
  ];

  const matrix = (rows, at) => ({
    shape: [WIDTH, rows],
    values: Float32Array.from({ length: WIDTH * rows }, (_, index) => at(Math.floor(index / WIDTH), index % WIDTH)),
  });
  const ones = { shape: [WIDTH], values: new Float32Array(WIDTH).fill(1) };
  const isPrintable = (token) => /[!-~]/.test(String.fromCharCode(token - 3));
  const mixers = ['attn_q', 'attn_k', 'attn_v', 'attn_output', 'ffn_gate', 'ffn_up', 'ffn_down'];
  // The first dimension is large in every token, and lifts the printable ones: llama-server fails on invalid UTF-8.
  const tensors = Object.entries({
    token_embd: matrix(tokens.length, (_, column) => (column === 0 ? 4 : random(1))),
    output: matrix(tokens.length, (token, column) => (isPrintable(token) ? (column === 0 ? 8 : random(0.3)) : 0)),
    output_norm: ones,
    'blk.0.attn_norm': ones,
    'blk.0.ffn_norm': ones,
    ...Object.fromEntries(mixers.map((name) => [`blk.0.${name}`, matrix(WIDTH, () => random(0.1))])),
  });
  const data = tensors.map(([, { values }]) => aligned(bytesOf(values)));
  const FLOAT32_TENSOR = 0;
  const entries = tensors.flatMap(([name, { shape }], index) => [
    encode.string(`${name}.weight`),
    encode.uint32(shape.length),
    ...shape.map(uint64),
    encode.uint32(FLOAT32_TENSOR),
    uint64(Buffer.concat(data.slice(0, index)).length),
  ]);
  const head = [Buffer.from('GGUF'), encode.uint32(3), uint64(tensors.length), uint64(fields.length)];
  return Buffer.concat([aligned(Buffer.concat([...head, ...fields.map(field), ...entries])), ...data]);
}
