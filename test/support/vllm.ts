// Stands in for vLLM's server, with the behaviour of its vllm/entrypoints/openai/. It "generates" the words of the prompt.

import { text } from 'node:stream/consumers';

const wordsOf = (prompt) => prompt.split(/(?= )/);

function send(outgoing, status, body) {
  const json = JSON.stringify(body);
  outgoing
    .writeHead(status, { 'content-type': 'application/json', 'content-length': Buffer.byteLength(json) })
    .end(json);
}

function embed({ input, encoding_format: format }) {
  return [input].flat().map((each, index) => {
    const vector = Float32Array.of(each.length, 0.5);
    const embedding = format === 'base64' ? Buffer.from(vector.buffer).toString('base64') : [...vector];
    return { index, object: 'embedding', embedding };
  });
}

/** The pieces of the answer, each as a chunk's choice has it. */
function deltasOf({ messages, tools }) {
  const prompt = messages.at(-1).content;
  if (!tools || messages.at(-1).role === 'tool') return wordsOf(prompt).map((content) => ({ content }));
  const call = {
    index: 0,
    id: 'chatcmpl-tool-1',
    type: 'function',
    function: { name: tools[0].function.name, arguments: '' },
  };
  const pieces = wordsOf(JSON.stringify({ text: prompt }));
  return [call, ...pieces.map((piece) => ({ index: 0, function: { arguments: piece } }))].map((each) => ({
    tool_calls: [each],
  }));
}

function messageOf(deltas) {
  const [first] = deltas[0].tool_calls ?? [];
  if (!first) return { role: 'assistant', content: deltas.map(({ content }) => content).join(''), tool_calls: [] };
  const whole = deltas.map(({ tool_calls: [call] }) => call.function.arguments).join('');
  return {
    role: 'assistant',
    content: null,
    tool_calls: [{ id: first.id, type: 'function', function: { ...first.function, arguments: whole } }],
  };
}

/**
 * A request handler. `names` are those of --served-model-name, and `key` is VLLM_API_KEY.
 * `onCall({ raw, body, incoming, outgoing })` may wait, or answer by itself and give true. `beforeToken(index)` may wait.
 */
export function vllm({ names, key, onCall = () => {}, beforeToken = () => {} }) {
  return async (incoming, outgoing) => {
    const { url, headers } = incoming;
    if (url === '/health') return outgoing.end();
    if (url.startsWith('/v1') && headers.authorization !== `Bearer ${key}`)
      return send(outgoing, 401, { error: 'Unauthorized' });
    if (!/^\/v1\/(chat\/completions|completions|embeddings)$/.test(url))
      return send(outgoing, 404, { detail: 'Not Found' });
    const raw = await text(incoming);
    const body = JSON.parse(raw);
    if (await onCall({ raw, body, incoming, outgoing })) return;
    const refuse = (code, type, message) => send(outgoing, code, { error: { message, type, param: null, code } });
    if (!names.includes(body.model)) return refuse(404, 'NotFoundError', `no model is served as ${body.model}`);
    if (body.stream_options && !body.stream) return refuse(400, 'BadRequestError', 'stream_options needs stream');
    if (body.max_tokens > 4096) return refuse(400, 'BadRequestError', 'max_tokens is more than the context holds');
    const common = { id: `cmpl-${headers['x-request-id']}`, created: 1, model: names[0] };
    if (url === '/v1/embeddings')
      return send(outgoing, 200, {
        ...common,
        object: 'list',
        data: embed(body),
        usage: { prompt_tokens: 7, total_tokens: 7 },
      });

    const isChat = url.includes('chat');
    const deltas = deltasOf(isChat ? body : { messages: [{ content: body.prompt }] });
    const usage = { prompt_tokens: 7, completion_tokens: deltas.length, total_tokens: 7 + deltas.length };
    const finish_reason = deltas[0].tool_calls ? 'tool_calls' : 'stop';
    if (!body.stream) {
      const choice = isChat ? { message: messageOf(deltas) } : { text: body.prompt };
      const object = isChat ? 'chat.completion' : 'text_completion';
      return send(outgoing, 200, { ...common, object, choices: [{ index: 0, ...choice, finish_reason }], usage });
    }
    const object = isChat ? 'chat.completion.chunk' : 'text_completion';
    const emit = (more) => outgoing.write(`data: ${JSON.stringify({ ...common, object, ...more })}\n\n`);
    outgoing.writeHead(200, { 'content-type': 'text/event-stream; charset=utf-8' }).flushHeaders();
    for (const [index, delta] of deltas.entries()) {
      await beforeToken(index);
      if (outgoing.destroyed) return;
      if (isChat && index === 0)
        emit({ choices: [{ index: 0, delta: { role: 'assistant', content: '' }, finish_reason: null }] });
      const choice = isChat ? { delta } : { text: delta.content };
      emit({ choices: [{ index: 0, ...choice, finish_reason: index === deltas.length - 1 ? finish_reason : null }] });
    }
    if (body.stream_options?.include_usage) emit({ choices: [], usage });
    outgoing.end('data: [DONE]\n\n');
  };
}
