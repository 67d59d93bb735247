import { rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { beforeAll, expect, test } from 'vitest';
import { newUser, startDev } from '../support/cli.js';
import { eventually } from '../support/eventually.js';
import { httpClient } from '../support/http.js';
import { openAiClient } from '../support/openai.js';
import { answerChat, chatEvent, startProvider } from '../support/provider.js';
import { suiteScope } from '../support/scope.js';

const scope = suiteScope();
const messages = [{ role: 'user', content: 'Who are you?' }];
let near;
let far;
let provider;

async function startCluster() {
  const user = newUser(scope);
  const dev = await startDev(scope, user);
  const origin = dev.ready.dcs[0].gateway;
  const call = httpClient(scope, origin, dev.ca, dev.token);
  const put = async (path, spec) => {
    const { status, text, body } = await call('PUT', path, { body: { spec } });
    if (status >= 300) throw new Error(text);
    return body;
  };
  const { status } = await put('/projects/default/api-keys/calls', { role: 'invoker' });
  const openai = openAiClient(scope, { origin, ca: dev.ca }, status.key);
  return {
    ...dev,
    user,
    origin,
    put,
    openai,
    key: status.key,
    putModel: (name, spec) => put(`/projects/default/models/${name}`, spec),
    stateOf: async (name) => {
      const { phase, reason } = (await call('GET', `/projects/default/models/${name}`)).body.status;
      return reason ?? phase;
    },
    offers: async (name) => (await openai.models.list()).data.some(({ id }) => id === `default/${name}`),
    say: async (model) => (await openai.chat.completions.create({ model, messages })).choices[0].message.content,
  };
}

function befriend(cluster, name, other) {
  writeFileSync(join(cluster.dir, 'keys', `${name}.key`), `${other.key}\n`);
  return cluster.put(`/peers/${name}`, { servers: [other.origin], ca: other.ca, keyFile: `${name}.key` });
}

beforeAll(async () => {
  [near, far, provider] = await Promise.all([startCluster(), startCluster(), startProvider(scope)]);
  writeFileSync(join(far.dir, 'keys/big.key'), 'sk-of-the-provider\n');
  await far.putModel('big', { external: { url: `${provider.origin}/v1`, model: 'big-2', keyFile: 'big.key' } });
  await Promise.all([befriend(near, 'far', far), befriend(far, 'near', near)]);
  await near.putModel('borrowed', { peer: { name: 'far', model: 'default/big' } });
});

test("a peer's model answers, streams, is aborted and stands in, through both clusters", async () => {
  expect(await near.say('borrowed')).toBe('I am big-2');
  expect(await near.offers('borrowed')).toBe(true);
  expect(provider.calls[0].headers.authorization).toBe('Bearer sk-of-the-provider');
  expect(new Set(provider.calls[0].headers['weft-via'].split(', ')).size).toBe(2);
  await eventually(async () => (await near.user.json('peer', 'get', 'far')).status.models, ['default/big']);

  provider.answer = (_, response) =>
    response.writeHead(200, { 'content-type': 'text/event-stream' }).write(chatEvent('first'));
  for await (const event of await near.openai.chat.completions.create({ model: 'borrowed', messages, stream: true })) {
    expect(event.choices[0].delta.content).toBe('first');
    break;
  }
  await eventually(() => provider.calls[1].closed, true);
  provider.answer = answerChat;

  await near.putModel('own', { external: { url: provider.origin, keyFile: 'absent.key' }, fallbacks: ['borrowed'] });
  const { response } = await near.openai.chat.completions.create({ model: 'own', messages }).withResponse();
  expect(response.headers.get('weft-model')).toBe('default/borrowed');
});

test('a model that the peer withdraws is withdrawn here, and returns with it', async () => {
  rmSync(join(far.dir, 'keys/big.key'));
  await eventually(() => near.stateOf('borrowed'), 'peer far does not list it');
  expect(await near.offers('borrowed')).toBe(false);
  await expect(near.say('borrowed')).rejects.toMatchObject({ status: 503, code: 'model_unavailable' });
  writeFileSync(join(far.dir, 'keys/big.key'), 'sk-rotated');
  await eventually(() => near.stateOf('borrowed'), 'Ready');
  await near.say('borrowed');
  expect(provider.calls.at(-1).headers.authorization).toBe('Bearer sk-rotated');
});

test('two clusters neither pass a call round nor keep a model listed that neither runs', async () => {
  await far.putModel('ring', { external: { url: provider.origin } });
  await near.putModel('ring', { peer: { name: 'far', model: 'default/ring' } });
  expect(await near.say('ring')).toBe('I am ring');
  await far.putModel('ring', { peer: { name: 'near', model: 'default/ring' } });
  await eventually(() => Promise.all([near.offers('ring'), far.offers('ring')]), [false, false]);

  await far.putModel('ring', { external: { url: `${near.origin}/v1`, ca: near.ca, keyFile: 'near.key' } });
  await eventually(() => near.offers('ring'), true);
  await expect(near.say('ring')).rejects.toMatchObject({ status: 508, code: 'loop_detected' });
});

test("a peer's models go while it is down, and it comes back as the same cluster", async () => {
  await far.user.weft('dev', 'kill', 'a');
  await expect(near.say('borrowed')).rejects.toMatchObject({ code: expect.stringMatching(/^model_/) });
  await eventually(() => near.stateOf('borrowed'), 'peer far is unavailable');
  expect(await near.offers('borrowed')).toBe(false);
  await far.user.weft('dev', 'revive', 'a');
  await eventually(() => near.say('borrowed').catch(String), 'I am big-2');
  expect(provider.calls.at(-1).headers['weft-via']).toBe(provider.calls[0].headers['weft-via']);
});
