// A real llama-server in a real microVM, called with the official client.
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { beforeAll, describe, expect, it } from 'vitest';
import { newUser, startDev } from '../support/cli.js';
import { EAGER_FOR_TOOLS, tinyGguf } from '../support/gguf.js';
import { writeLlamaImage } from '../support/llama.js';
import { openAiClient } from '../support/openai.js';
import { suiteScope, tempDir } from '../support/scope.js';
import { startWeightsServer } from '../support/weights-server.js';

const ENGINE = ['--engine', 'llama.cpp', '--image', 'llama', '--flavor', 'small'];
const ARGS = ['--', '--threads', '1', '--ubatch-size', '16', '--parallel', '1', '--embeddings', '--pooling', 'mean'];
const question = { model: 'tiny', messages: [{ role: 'user', content: 'Hello' }], max_tokens: 12, temperature: 0 };
const LONGEST_WHOLE_ANSWER = 200;
const slowly = { timeout: 200_000 };

describe('llama-server', () => {
  const scope = suiteScope();
  let user;
  let dev;
  let files;
  let openai;

  const weft = async (...args) => {
    const { code, stdout, stderr } = await user.weft(...args);
    if (code !== 0) throw new Error(stderr);
    return stdout;
  };
  const statusOf = async (name) => (await dev.client.models('default').get(name)).status;
  const replicas = async () =>
    (await dev.client.microvms('default').list()).items
      .map(({ name }) => name)
      .filter((name) => name.startsWith('tiny'));
  const inReplica = async (script) => user.weft('microvm', 'exec', (await replicas())[0], '--', 'sh', '-c', script);
  const change = (fields) =>
    dev.client.models('default').update('tiny', ({ spec }) => ({ spec: { ...spec, ...fields } }));

  const clientWith = (key) => openAiClient(scope, { origin: dev.ready.dcs[0].gateway, ca: dev.ca }, key);
  const newCaller = async (name) => clientWith((await weft('api-key', 'create', name, '--model', 'tiny')).trim());
  const answerOf = async (client, model = 'tiny') =>
    (await client.chat.completions.create({ ...question, model })).choices[0].message.content;

  async function backToZero() {
    await change({ scale: { concurrency: 1, idle: '1s' } });
    await expect.poll(() => statusOf('tiny'), slowly).toMatchObject({ phase: 'Idle', replicas: 0 });
    await expect.poll(dev.qemus, slowly).toEqual({});
    await change({ scale: { concurrency: 1 } });
  }

  beforeAll(async () => {
    user = newUser(scope);
    const starting = startDev(scope, user);
    const image = await writeLlamaImage(tempDir(scope), [{ name: 'tuned.gguf', content: tinyGguf(2) }]);
    files = await startWeightsServer(scope);
    dev = await starting;
    writeFileSync(join(user.home, 'files.pem'), files.registry.ca);
    const { url, sha256 } = files.add('tiny.gguf', tinyGguf());
    await Promise.all([
      weft('image', 'import', 'llama', image),
      weft('registry', 'set', 'files', '--host', files.registry.host, '--ca', 'files.pem'),
    ]);
    const options = ['--weights', url, '--sha256', sha256, '--concurrency', '1', '--call-wait', '5m', '--wait'];
    await weft('model', 'deploy', 'tiny', ...ENGINE, ...options, ...ARGS);
    openai = await newCaller('app');
  }, 600_000);

  it('goes from zero, through a 503 and a held call, to streamed tokens', async () => {
    expect((await openai.models.list()).data).toMatchObject([{ id: 'default/tiny' }]);
    await backToZero();
    await change({ wait: '1s' });
    const refusal = await openai.chat.completions.create(question).catch((error) => error);
    expect(refusal).toMatchObject({ status: 503, code: 'no_replica' });
    expect(Number(refusal.headers.get('retry-after'))).toBeGreaterThan(0);
    await expect.poll(replicas).toHaveLength(1);
    const started = await replicas();

    await change({ wait: '5m' });
    const chunks = [];
    const options = { stream: true, stream_options: { include_usage: true } };
    for await (const chunk of await openai.chat.completions.create({ ...question, ...options })) chunks.push(chunk);
    const pieces = chunks.flatMap(({ choices }) => choices[0]?.delta.content ?? []);
    expect(pieces).toHaveLength(12);
    expect(chunks.at(-1)).toMatchObject({ model: 'default/tiny', usage: { completion_tokens: 12 } });
    expect(await answerOf(openai)).toBe(pieces.join(''));
    expect(await replicas()).toEqual(started);
    expect(await weft('model', 'ls')).toMatch(/^tiny +Ready +1\/1 +llama\.cpp /m);
    expect(await weft('model', 'logs', 'tiny')).toContain("loading model '/weights/tiny.gguf'");
  });

  it("calls tools, completes and embeds, and passes on fields and errors of the engine's own", async () => {
    const parameters = { type: 'object', properties: { city: { enum: ['Oslo'] } }, required: ['city'] };
    const called = await openai.chat.completions.create({
      ...{ ...question, max_tokens: LONGEST_WHOLE_ANSWER, logit_bias: EAGER_FOR_TOOLS, tool_choice: 'required' },
      parallel_tool_calls: false,
      tools: [{ type: 'function', function: { name: 'weather', parameters } }],
    });
    expect(called.choices[0].message.tool_calls).toMatchObject([
      { function: { name: 'weather', arguments: '{"city":"Oslo"}' } },
    ]);
    const completed = await openai.completions.create({
      model: 'tiny',
      prompt: 'a',
      max_tokens: 9,
      grammar: 'root ::= "yes"',
    });
    expect(completed.choices[0].text).toBe('yes');
    const embedded = await openai.embeddings.create({ model: 'default/tiny', input: ['one', 'two'] });
    expect(embedded.data.map(({ embedding }) => embedding.length)).toEqual([32, 32]);

    const tooLong = openai.completions.create({ model: 'tiny', prompt: 'a'.repeat(9000), stream: true });
    await expect(tooLong).rejects.toMatchObject({ status: 400, type: 'exceed_context_size_error' });
  });

  it("counts the engine's own tokens, also of a stream that did not ask for them", async () => {
    const counted = await newCaller('counted');
    const chatted = await counted.chat.completions.create(question);
    for await (const chunk of await counted.chat.completions.create({ ...question, stream: true }))
      expect(chunk.choices).toHaveLength(1);
    const completed = await counted.completions.create({ model: 'tiny', prompt: 'a', max_tokens: 3 });
    const embedded = await counted.embeddings.create({ model: 'tiny', input: ['one', 'two'] });
    const streamed = chatted;
    const sum = (field) =>
      [chatted, streamed, completed, embedded].reduce((total, { usage }) => total + (usage[field] ?? 0), 0);
    const tokens = { promptTokens: sum('prompt_tokens'), completionTokens: sum('completion_tokens'), estimated: 0 };
    const key = 'api-key/default/counted';
    await expect.poll(async () => (await dev.client.usage({ project: 'default', key })).total).toMatchObject(tokens);
    expect((await user.json('usage', '--key', key)).items).toMatchObject([{ key, model: 'tiny', ...tokens }]);
  });

  it('stops the engine at an abort, and frees the only slot', async () => {
    const answer = await answerOf(openai);
    for await (const _ of await openai.chat.completions.create({ ...question, max_tokens: 8000, stream: true })) break;
    expect(await answerOf(openai)).toBe(answer);
    const log = await weft('model', 'logs', 'tiny');
    const finished = [...log.matchAll(/(?<!prompt) eval time = .*? (\d+) tokens/g)].map(([, tokens]) => Number(tokens));
    expect(finished).toContain(question.max_tokens);
    expect(Math.max(...finished)).toBeLessThanOrEqual(LONGEST_WHOLE_ANSWER);
    await expect.poll(async () => (await dev.client.usage({ project: 'default' })).total.aborted).toBe(1);
  });

  it('has its weights read-only', async () => {
    await answerOf(openai);
    expect((await inReplica('touch /weights/tiny.gguf')).stderr).toContain('Read-only file system');
  });

  it('goes back to zero, and starts again from the weights that the host has, with another key', async () => {
    const printKey = `tr '\\0' '\\n' < /proc/$(pidof llama-server)/environ | grep ^LLAMA_API_KEY= | cut -d= -f2-`;
    await answerOf(openai);
    const earlierKey = (await inReplica(printKey)).stdout.trim();
    expect(earlierKey).toMatch(/^.{32,}$/);

    await backToZero();
    expect(await weft('model', 'chat', 'tiny', 'Hello', '--max-tokens', '5')).toMatch(/^[!-~]{5}\n$/);
    expect(files.downloadsOf('tiny.gguf')).toHaveLength(1);

    const ask = (key) => `wget -S -q -O /dev/null --header "Authorization: Bearer ${key}" http://127.0.0.1:8080/props`;
    const { stderr } = await inReplica(['', earlierKey, `$(${printKey})`].map(ask).join('; '));
    expect(stderr.match(/(?<=^ +HTTP\/1.1 )\d+/gm)).toEqual(['401', '401', '200']);
  });

  it('serves what a task wrote to a volume', async () => {
    await dev.client.volumes('default').put('tuned', { spec: { size: '16Mi' } });
    const task = ['--image', 'llama', '--flavor', 'tiny', '--volume', 'tuned:/out', '--entrypoint', 'cp', '--wait'];
    await weft('task', 'run', 'tune', ...task, '--', '/tuned.gguf', '/out/final.gguf');
    await weft(
      'model',
      'deploy',
      'tuned',
      ...ENGINE,
      '--weights',
      'volume:tuned/final.gguf',
      '--call-wait',
      '5m',
      ...ARGS,
    );
    const content = await answerOf(clientWith(dev.token), 'tuned');
    expect(content).toHaveLength(12);
    expect(content).not.toBe(await answerOf(openai));
    await weft('model', 'rm', 'tuned', '--wait');
  });
});
