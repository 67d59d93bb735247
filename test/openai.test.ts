// OpenAI's routes through the official client, a real appliance and a host's real proxy. The engines are stand-ins for vLLM.

import { randomUUID } from 'node:crypto';
import { once } from 'node:events';
import OpenAI from 'openai';
import { beforeAll, describe, it } from 'vitest';
import { engineKeyOf } from '../src/runtime/engine-keys.js';
import { pollUntil } from '../src/runtime/waiting.js';
import { startAppliance } from './support/appliance.js';
import { openAiClient } from './support/openai.js';
import { suiteScope } from './support/scope.js';
import { addServingHost } from './support/serving-host.js';
import { vllm } from './support/vllm.js';

const scope = suiteScope();
/** By the model's name: what gives each of its replicas its hooks. */
const hooks = new Map();
let appliance;
let host;
let key;
let openai;

beforeAll(async () => {
  appliance = await startAppliance(scope, { limits: { invocation: '1Mi' } });
  const boot = async (guest) => {
    const { env, command } = guest.launch;
    const names = command.flatMap((arg) => /^--served-model-name=(.*)/.exec(arg)?.[1] ?? []);
    return vllm({
      names,
      key: engineKeyOf(appliance.pki.keyring, guest.instance),
      ...(await hooks.get(env.NAME)?.(guest)),
    });
  };
  host = await addServingHost(scope, appliance, 'host-a', boot);
  for (const project of ['other', 'third']) await appliance.client.projects.put(project, { spec: {} });
  for (const project of ['acme', 'other', 'third'])
    await appliance.client.volumes(project).put('tuned', { spec: { size: '1Gi' } });
  const tuning = appliance.client.microvms('acme');
  await tuning.put('tuning', {
    spec: { image: 'busybox', flavor: 'tiny', volumes: [{ name: 'tuned', path: '/out' }] },
  });
  await pollUntil(async () => (await tuning.get('tuning')).status.phase === 'Running', 60_000);
  await tuning.delete('tuning');
  key = await newKey('app');
  openai = clientFor(key);
  await deploy('echo', undefined, { aliases: ['gpt-4.1'] });
});

const clientFor = (token, options?) => openAiClient(scope, appliance, token, options);
const newKey = async (name, spec = {}, project = 'acme') =>
  (await appliance.client.apiKeys(project).put(name, { spec })).status.key;
const profileOf = (name, more?) => ({ engine: 'vllm', image: 'busybox', flavor: 'tiny', env: { NAME: name }, ...more });
const statusOf = async (name) => (await appliance.client.models('acme').get(name)).status;
const ready = (expect, name, count) => expect.poll(async () => (await statusOf(name)).ready).toBe(count);

function deploy(name, hook, spec = {}, project = 'acme') {
  hooks.set(name, hook);
  return appliance.client
    .models(project)
    .put(name, { spec: { profiles: [profileOf(name)], weights: [{ volume: 'tuned' }], ...spec } });
}

const asking = (model, content = 'one two three') => ({ model, messages: [{ role: 'user', content }] });
const chat = (model, options?, client = openai) => client.chat.completions.create(asking(model), options);
const failureOf = (promise) =>
  promise.then(
    () => Promise.reject(new Error('it did not fail')),
    (error) => error,
  );
const answerer = async (model) => (await chat(model).withResponse()).response.headers.get('weft-model');
const post = (raw, options?) => appliance.call('POST', '/v1/chat/completions', { token: key, raw, ...options });
const never = () => new Promise(() => {});

function gate() {
  let open;
  const opened = new Promise((resolve) => {
    open = resolve;
  });
  return { open, opened };
}

async function all(stream) {
  const chunks = [];
  for await (const chunk of await stream) chunks.push(chunk);
  return chunks;
}

describe.concurrent('the routes', () => {
  it('answers a chat from zero, by any of its names', async ({ expect }) => {
    for (const name of ['echo', 'acme/echo', 'gpt-4.1', 'acme/gpt-4.1']) {
      const { data, request_id } = await chat(name).withResponse();
      expect(data).toMatchObject({
        id: `cmpl-${request_id}`,
        model: 'acme/echo',
        choices: [{ message: { content: 'one two three' } }],
      });
    }
  });

  it('never gives an engine one request id twice, although callers choose the same', async ({ expect }) => {
    const chosen = randomUUID();
    const named = () => chat('echo', { headers: { 'weft-request-id': chosen } }).withResponse();
    const [first, second] = await Promise.all([named(), named()]);
    expect(first.data.id).not.toBe(second.data.id);
    for (const answer of [first, second])
      expect(answer).toMatchObject({ request_id: chosen, data: { id: expect.stringContaining(chosen) } });
  });

  it('streams each token as it comes, with the usage only if it is asked for', async ({ expect }) => {
    const second = gate();
    await deploy('slow', () => ({ beforeToken: (index) => index === 1 && second.opened }));
    const pieces = [];
    for await (const { choices } of await openai.chat.completions.create({ ...asking('slow'), stream: true })) {
      pieces.push(choices[0].delta.content);
      if (pieces.includes('one')) second.open();
    }
    expect(pieces).toEqual(['', 'one', ' two', ' three']);
    const counted = await all(
      openai.chat.completions.create({ ...asking('slow'), stream: true, stream_options: { include_usage: true } }),
    );
    expect(counted.at(-1)).toMatchObject({ choices: [], usage: { completion_tokens: 3 } });
  });

  it.for([false, true])('carries tool calls, streamed: %s', async (stream, { expect }) => {
    const shout = ({ text }) => text.toUpperCase();
    const tools = [
      { type: 'function', function: { name: 'shout', function: shout, parse: JSON.parse, parameters: {} } },
    ];
    expect(await openai.chat.completions.runTools({ ...asking('echo'), tools, stream }).finalContent()).toBe(
      'ONE TWO THREE',
    );
  });

  it('completes texts and embeds them', async ({ expect }) => {
    expect((await openai.completions.create({ model: 'echo', prompt: 'a b' })).choices[0].text).toBe('a b');
    const chunks = await all(openai.completions.create({ model: 'echo', prompt: 'a b', stream: true }));
    expect(chunks.map(({ choices }) => choices[0].text)).toEqual(['a', ' b']);
    const { data } = await openai.embeddings.create({ model: 'echo', input: ['ab', 'abcd'] });
    expect(data.map(({ embedding }) => embedding)).toEqual([
      [2, 0.5],
      [4, 0.5],
    ]);
  });

  it("passes unknown fields on byte for byte, and nothing of the caller's credentials", async ({ expect }) => {
    const calls = [];
    await deploy('mirror', () => ({ onCall: (call) => void calls.push(call) }));
    const rest = `"seed":18446744073709551615, "x" : {"model":"é\\\\","n":1.0},"messages":[{"content":"${'ü'.repeat(100_000)}"}]`;
    const answer = await post(`{"model":"echo","MODEL":"dear",${rest},"model":"mirror"}`, {
      headers: { cookie: 'a=b', 'weft-tags': 'job=7' },
    });
    expect(answer.status).toBe(200);
    expect(calls[0].raw).toBe(`{${rest.replace(', "x"', ',"x"')},"model":"acme/mirror"}`);
    expect(JSON.stringify(calls[0].incoming.headers)).not.toMatch(/weft_|a=b|job=7/);
  });

  it('lists what the caller may use, and asks for the project where a name is in two', async ({ expect }) => {
    await Promise.all([
      deploy('twin'),
      deploy('twin', undefined, {}, 'other'),
      deploy('theirs', undefined, {}, 'other'),
    ]);
    const listed = async (token) => (await clientFor(token).models.list()).data.map(({ id }) => id);
    const user = (...groups) =>
      appliance.issuer.sign({ sub: 'ana', groups: groups.map((each) => `weft:project:${each}`) });
    expect(await listed(await newKey('app', {}, 'other'))).toEqual(['other/theirs', 'other/twin']);
    expect(await listed(await user('other:member', 'acme:viewer'))).toEqual(['other/theirs', 'other/twin']);
    expect(await listed(await newKey('narrow', { models: ['twin'] }))).toEqual(['acme/twin']);
    expect(await listed(await newKey('functions-only', { functions: ['twin'] }))).toEqual([]);
    expect(await openai.models.retrieve('acme/echo')).toMatchObject({
      id: 'acme/echo',
      owned_by: 'acme',
      aliases: ['gpt-4.1'],
    });
    expect((await openai.models.retrieve('twin')).id).toBe('acme/twin');
    const both = clientFor(await user('other:member', 'acme:member'));
    expect(await failureOf(chat('twin', {}, both))).toMatchObject({
      status: 400,
      param: 'model',
      message: expect.stringContaining('acme/twin, other/twin'),
    });
    expect((await both.models.retrieve('theirs')).id).toBe('other/theirs');
  });

  it("refuses with OpenAI's errors", async ({ expect }) => {
    await deploy('hidden', undefined, {}, 'third');
    const refusal = async (promise) => {
      const error = await failureOf(promise);
      return [error.constructor, error.code];
    };
    expect(await refusal(chat('echo', {}, clientFor('nonsense')))).toEqual([
      OpenAI.AuthenticationError,
      'invalid_api_key',
    ]);
    for (const name of ['nothing', 'hidden', 'third/hidden', 'nowhere/echo'])
      expect(await refusal(chat(name))).toEqual([OpenAI.NotFoundError, 'model_not_found']);
    for (const [name, spec] of Object.entries({ viewer: { role: 'viewer' }, elsewhere: { models: ['slow'] } }))
      expect(await refusal(chat('gpt-4.1', {}, clientFor(await newKey(name, spec))))).toEqual([
        OpenAI.PermissionDeniedError,
        'forbidden',
      ]);
    expect(await refusal(openai.responses.create({ model: 'echo' }))).toEqual([OpenAI.NotFoundError, 'not_found']);
    expect(await failureOf(openai.chat.completions.create({ ...asking('echo'), max_tokens: 5000 }))).toMatchObject({
      status: 400,
      type: 'BadRequestError',
    });
    expect(await failureOf(openai.images.generate({ model: 'echo', prompt: 'a cat' }))).toMatchObject({
      status: 404,
      error: { message: 'Not Found' },
    });
  });

  it.for([
    ['{"model":', {}, 400, 'invalid_json'],
    ['[]', {}, 400, 'invalid_json'],
    ['{}', {}, 400, 'invalid'],
    ['{"model":"echo","stream":"yes"}', {}, 400, 'invalid'],
    ['{"model":"echo"}', { 'weft-tags': 'a b' }, 400, 'bad_request'],
    ['{"model":"echo"}', { 'weft-via': 'a,b,c,d,e' }, 508, 'loop_detected'],
  ])('refuses %s with %o', async ([raw, headers, status, code], { expect }) => {
    expect(await post(raw, { headers })).toMatchObject({ status, body: { error: { code } } });
  });

  it('does not read a large body from a caller who may use no model', async ({ expect }) => {
    const token = await appliance.issuer.sign({ sub: 'nobody', groups: [] });
    expect(await post('x'.repeat(100_000), { token })).toMatchObject({
      status: 404,
      body: { error: { code: 'model_not_found' } },
    });
  });

  it('refuses a body over the limit, and reaches no other path of an engine or of its pool', async ({ expect }) => {
    expect((await post(JSON.stringify(asking('echo', 'x'.repeat(2 ** 20))))).status).toBe(413);
    await chat('echo');
    const { pool } = host.guests.running.find(({ launch }) => launch.env.NAME === 'echo').launch.serve;
    for (const path of [
      '/v1/chat/completions%2f..%2f..%2f..%2fpause',
      '/fn/acme/echo/pause',
      `/v2/nvcf/pexec/functions/${pool}`,
    ])
      expect((await appliance.call('POST', path, { token: key, body: asking('echo') })).status).toBe(404);
  });
});

describe.concurrent('a caller who leaves', () => {
  it.for([false, true])('ends the work and frees the slot, streamed: %s', async (stream, { expect }) => {
    const name = `left-${stream}`;
    const begun = gate();
    let first;
    const onCall = ({ outgoing }) => {
      first ??= once(outgoing, 'close');
      begun.open();
      return !stream && hanging && never();
    };
    let hanging = true;
    await deploy(name, () => ({ onCall, beforeToken: (index) => index === 1 && never() }), {
      scale: { concurrency: 1 },
    });
    const leaving = new AbortController();
    const call = openai.chat.completions.create({ ...asking(name), stream }, { signal: leaving.signal });
    await (stream ? call : Promise.race([begun.opened, call]));
    leaving.abort();
    await first;
    hanging = false;
    expect((await chat(name)).choices).toHaveLength(1);
  });

  it('is cut off when its key is revoked', async ({ expect }) => {
    await deploy('endless', () => ({ beforeToken: (index) => index === 1 && never() }));
    const stream = await clientFor(await newKey('brief')).chat.completions.create({
      ...asking('endless'),
      stream: true,
    });
    await appliance.client.apiKeys('acme').delete('brief');
    await expect(all(stream)).rejects.toThrow();
  });
});

describe.concurrent('retries and fallbacks', () => {
  const faults = {
    reset: ({ outgoing }) => outgoing.destroy(),
    error: ({ outgoing }) => outgoing.writeHead(500).end('out of memory'),
    'only-headers': ({ outgoing }) =>
      outgoing.writeHead(200, { 'content-type': 'text/event-stream' }).write('', () => outgoing.socket.end()),
    'wrong-key': ({ outgoing }) => outgoing.writeHead(401).end('{"error":"Unauthorized"}'),
  };

  it.for(Object.keys(faults))('tries another replica, and then the fallbacks, after: %s', async (fault, { expect }) => {
    const seen = [];
    let failing = 1;
    const hook = ({ instance }) => ({
      onCall(call) {
        const fails = seen.push(instance) <= failing;
        if (fails) faults[fault](call);
        return fails;
      },
    });
    await deploy(fault, hook, { scale: { min: 2 }, fallbacks: ['echo'] });
    await ready(expect, fault, 2);
    expect(await answerer(fault)).toBe(`acme/${fault}`);
    expect(new Set(seen).size).toBe(2);
    failing = 99;
    expect(await answerer(fault)).toBe('acme/echo');
    expect(seen).toHaveLength(4);
  });

  it("never does after the first byte, nor for the caller's own mistake", async ({ expect }) => {
    let calls = 0;
    const heard = gate();
    const hook = () => {
      let answer;
      const onCall = ({ outgoing }) => {
        answer = outgoing;
        calls++;
      };
      return { onCall, beforeToken: (index) => index === 1 && heard.opened.then(() => answer.destroy()) };
    };
    await deploy('brittle', hook, { scale: { min: 2 }, fallbacks: ['echo'] });
    await ready(expect, 'brittle', 2);
    const stream = await openai.chat.completions.create({ ...asking('brittle'), stream: true });
    heard.open();
    await expect(all(stream)).rejects.toThrow();
    expect((await failureOf(openai.chat.completions.create({ ...asking('brittle'), max_tokens: 5000 }))).status).toBe(
      400,
    );
    expect(calls).toBe(2);
  });

  it('keeps the priorities after an error answer, until another replica does better', async ({ expect }) => {
    const seen = [];
    let fails = (_) => false;
    const hook = ({ instance }) => ({
      onCall(call) {
        seen.push(instance);
        return fails(instance) && faults.error(call);
      },
    });
    await deploy('picky', hook, { scale: { min: 2 } });
    await ready(expect, 'picky', 2);
    await chat('picky');
    const [first] = seen;
    // The second replica's refusal is not a failure, so a mark would be on the first alone.
    fails = (instance) => instance === first;
    await failureOf(openai.chat.completions.create({ ...asking('picky'), max_tokens: 5000 }));
    await chat('picky');
    await chat('picky');
    expect(seen.map((each) => each === first)).toEqual([true, true, false, true, false, false]);
  });

  it('gives the failure of the model that was named when all fail, and follows no circle', async ({ expect }) => {
    const failing = (status) => () => ({
      onCall: ({ outgoing }) => outgoing.writeHead(status).end(`trouble ${status}`),
    });
    await deploy('ping', failing(500));
    await deploy('pong', failing(502), { fallbacks: ['ping'] });
    await deploy('ping', failing(500), { fallbacks: ['pong'] });
    expect(await failureOf(chat('ping'))).toMatchObject({
      status: 500,
      error: { message: 'trouble 500', type: 'server_error' },
    });
  });

  it("keeps to a fallback's own limits", async ({ expect }) => {
    await deploy('dear', undefined, { tokenRateLimit: '10-H' });
    await deploy('cheap', () => ({ onCall: faults.error }), { fallbacks: ['dear', 'echo'] });
    expect([await answerer('cheap'), await answerer('cheap')]).toEqual(['acme/dear', 'acme/echo']);
    expect(await failureOf(chat('dear'))).toMatchObject({ status: 429, code: 'rate_limit_exceeded' });
  });

  it('counts a large body against the room for as long as its stream lasts', async ({ expect }) => {
    const end = gate();
    await deploy('roomy', () => ({ beforeToken: (index) => index === 1 && end.opened }));
    const { completions } = openai.chat;
    const open = () => completions.create({ ...asking('roomy'), stream: true, padding: 'x'.repeat(1e6) });
    const streams = await Promise.all([open(), open(), open()]);
    let ending = false;
    const late = open().then((stream) => [ending, stream]);
    await completions.create({ ...asking('roomy', 'one') });
    ending = true;
    end.open();
    await Promise.all(streams.map(all));
    const [waited, stream] = await late;
    expect([waited, (await all(stream)).length]).toEqual([true, 4]);
  });

  it('gives up on an engine that is silent for its timeout', async ({ expect }) => {
    await deploy('mute', () => ({ onCall: never }), { timeout: '1s' });
    expect(await failureOf(chat('mute'))).toMatchObject({ status: 504, code: 'model_timeout' });
  });
});

describe.concurrent('on demand', () => {
  it('holds a call for its wait, answers 503 with Retry-After, and goes on starting', async ({ expect }) => {
    const loaded = gate();
    await deploy('big', () => loaded.opened, { wait: '1s' });
    const error = await failureOf(chat('big'));
    expect(error).toMatchObject({
      status: 503,
      code: 'no_replica',
      message: expect.stringContaining('acme/big: it is starting'),
    });
    expect(error.headers.get('retry-after')).toBe('10');
    loaded.open();
    await ready(expect, 'big', 1);
    expect(await answerer('big')).toBe('acme/big');
  });

  it('lets a fallback answer while the model starts, and goes back to zero', async ({ expect }) => {
    await deploy('lazy', undefined, { wait: '0s', fallbacks: ['echo'], scale: { idle: '2s' } });
    expect(await answerer('lazy')).toBe('acme/echo');
    await expect.poll(() => answerer('lazy')).toBe('acme/lazy');
    await expect.poll(() => statusOf('lazy')).toMatchObject({ phase: 'Idle', replicas: 0 });
  });

  it('takes a removed model out of routing at once, and lets its stream finish', async ({ expect }) => {
    const removed = gate();
    await deploy('doomed', () => ({ beforeToken: (index) => index === 1 && removed.opened }));
    const stream = await openai.chat.completions.create({ ...asking('doomed'), stream: true });
    await appliance.client.models('acme').delete('doomed');
    expect((await failureOf(chat('doomed'))).code).toBe('model_not_found');
    const guest = host.guests.running.find(({ launch }) => launch.env.NAME === 'doomed');
    await expect.poll(() => guest.stopping).toBe(true);
    removed.open();
    expect(await all(stream)).toHaveLength(4);
    await expect.poll(() => guest.state.phase).toBe('stopped');
  });
});
