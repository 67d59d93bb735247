import { existsSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { PassThrough, Readable } from 'node:stream';
import { buffer, json } from 'node:stream/consumers';
import fc from 'fast-check';
import { describe, expect, it } from 'vitest';
import { recordUsage } from '../src/control/usage.js';
import { UsageLedger } from '../src/control/usage-ledger.js';
import { reportUsage } from '../src/control/usage-reports.js';
import { askedIn } from '../src/inference/call-input.js';
import { CallMeter } from '../src/inference/meter.js';
import { ModelCall } from '../src/inference/model-call.js';
import { UsageOutbox } from '../src/inference/usage-outbox.js';
import { JsonScan } from '../src/inference/usage-scan.js';
import { Draft } from '../src/raft-view/draft.js';
import { View } from '../src/raft-view/view.js';
import { startAppliance } from './support/appliance.js';
import { newUser } from './support/cli.js';
import { openAiClient } from './support/openai.js';
import { seededRandom } from './support/random.js';
import { quietLog, suiteScope, tempDir, testScope } from './support/scope.js';
import { addServingHost } from './support/serving-host.js';

const [HOUR, DAY] = [3_600_000, 86_400_000];
const event = (data) => `data: ${JSON.stringify(data)}\n\n`;
const delta = (content, more = {}) => event({ choices: [{ index: 0, delta: { content } }], ...more });
const used = (prompt_tokens, completion_tokens) => ({ prompt_tokens, completion_tokens });
const ROLE = event({ choices: [{ index: 0, delta: { role: 'assistant', content: '' } }] });
const USAGE = event({ choices: [], usage: used(7, 3) });
const DONE = 'data: [DONE]\n\n';
/** An estimate makes 10 tokens of them. */
const messages = [{ role: 'user', content: 'x'.repeat(40) }];

function inPieces(bytes, size) {
  return Array.from({ length: Math.ceil(bytes.length / size) }, (_, n) => bytes.subarray(n * size, (n + 1) * size));
}

describe('a meter', () => {
  function meterOf(fields = {}, route = 'chat/completions') {
    const seen = { readings: [], stints: [], firstTokens: 0 };
    const [model, life] = [{ spec: {} }, new AbortController()];
    const text = Buffer.from(JSON.stringify({ model: 'm', messages, ...fields }));
    const call = { route, model, asked: askedIn(text, route, 64), cameAt: 0, signal: life.signal };
    const sent = (spec) => JSON.parse(new ModelCall(call, text).body({ spec }, 'm'));
    const meter = new CallMeter(call, () => undefined, {
      onFirstToken: () => seen.firstTokens++,
      onFailedAttempt: (_, stint) => seen.stints.push(stint),
      onEnd: (_, reading) => seen.readings.push(reading),
    });
    const headers = ['content-type', fields.stream ? 'text/event-stream' : 'application/json'];
    meter.sent(model);
    const watch = (body, status = 200) => meter.watch({ answer: { status, headers, body }, by: model });
    const pass = async (text, size = 65_536, status = 200) =>
      String(await buffer(watch(Readable.from(inPieces(Buffer.from(text), size)), status)));
    return Object.assign(seen, { meter, watch, pass, sent, life });
  }

  it('finds the usage of any JSON, however it is cut', () => {
    const text = fc.string({ unit: fc.constantFrom('"', '\\', '{', '}', ':', ',', 'é', 'usage') });
    fc.assert(
      fc.property(fc.jsonValue(), text, fc.integer({ min: 1, max: 40 }), (noise, content, size) => {
        const choices = [
          { noise: [noise].flat().map((each) => JSON.stringify(each)), usage: used(1, 1), message: { content } },
        ];
        const scan = new JsonScan();
        const answer = { [`x${content}`]: noise, choices, usage: { ...used(7, 3), content }, last: content };
        for (const piece of inPieces(Buffer.from(JSON.stringify(answer)), size)) scan.feed(piece.toString('latin1'));
        expect(scan).toMatchObject({ usage: used(7, 3), items: 1, hasError: false });
        expect(scan.textBytes).toBe(Buffer.byteLength(JSON.stringify(content)) - 2);
      }),
      { seed: 1 },
    );
  });

  it.each([
    [{ stream: true }, { stream_options: { include_usage: true } }],
    [
      { stream: true, stream_options: { include_usage: false, include_obfuscation: false } },
      { stream_options: { include_usage: true, include_obfuscation: false } },
    ],
    [{ stream: true, stream_options: { include_usage: true } }, {}],
    [{ stream: true, stream_options: 'wrong' }, {}],
    [{}, {}],
  ])('asks for the usage of %j with %j', (fields, edits) => {
    const { sent } = meterOf(fields);
    expect(sent({})).toEqual({ model: 'm', messages, ...fields, ...edits });
    expect(sent({ streamUsage: false })).toEqual({ model: 'm', messages, ...fields });
  });

  it.each([
    ['declined', 0, 0],
    ['failed', 1, 0],
    ['timeout', 1, 10],
  ])('ends the time of an attempt there and then: %s', (how, stints, promptTokens) => {
    const seen = meterOf();
    seen.meter.over(how);
    expect(seen.stints).toHaveLength(stints);
    seen.life.abort();
    seen.meter.giveUp();
    expect(seen.readings).toMatchObject([{ promptTokens, callMs: 0 }]);
  });

  it.each([1, 7, 65_536])('takes out only the chunk that it asked for, in pieces of %i bytes', async (size) => {
    const filters = event({ choices: [], prompt_filter_results: [], usage: null });
    const start = `: ping\n\n${filters}${ROLE}${delta('é"usage":{}', { usage: null })}${delta('y'.repeat(17_000))}`;
    for (const newline of ['\n', '\r\n']) {
      const [whole, less] = [start + USAGE + DONE, start + DONE].map((text) => text.replaceAll('\n', newline));
      const [unasked, asked] = [{}, { include_usage: true }].map((each) =>
        meterOf({ stream: true, stream_options: each }),
      );
      expect(await unasked.pass(whole, size)).toBe(less);
      expect(await asked.pass(whole, size)).toBe(whole);
      expect(unasked).toMatchObject({
        firstTokens: 1,
        readings: [{ outcome: 'ok', promptTokens: 7, completionTokens: 3, estimated: false }],
      });
    }
  });

  const answer = (usage) => JSON.stringify({ choices: [{ message: { content: '12345678' } }], usage });
  it.each([
    ['usage', {}, answer(used(7, 3)), ['ok', 7, 3, false]],
    ['no usage', {}, answer(), ['ok', 10, 2, true]],
    ['zeros', {}, answer(used(0, 0)), ['ok', 10, 2, true]],
    ['negative and huge numbers', {}, answer(used(-7, 1e15)), ['ok', 10, 2, true]],
    ['text and fractions', {}, answer(used('7', 0.5)), ['ok', 10, 2, true]],
    ['an endless usage', {}, answer({ ...used(7, 3), more: 'x'.repeat(99_999) }), ['ok', 10, 2, true]],
    ['no JSON', {}, '}}"{usage', ['ok', 10, 0, true]],
    ['a stream without usage', { stream: true }, `${ROLE}${delta('a').repeat(5)}data: {"cut`, ['ok', 10, 5, true]],
    ['usage beside content', { stream: true }, delta('a', { usage: used(7, 3) }) + DONE, ['ok', 7, 3, false]],
    ['content after usage', { stream: true }, delta('a', { usage: used(7, 1) }) + delta('b'), ['ok', 7, 2, true]],
    ['an error event', { stream: true }, delta('a') + event({ error: {} }) + DONE, ['failed', 10, 1, true]],
    ['nothing but an error', { stream: true }, event({ error: 'no' }), ['failed', 0, 0, false]],
  ])('passes on, and counts, an answer with %s', async (_, fields, text, expected) => {
    const { pass, readings } = meterOf(fields);
    expect(await pass(text)).toBe(text);
    expect(readings.map((each) => [each.outcome, each.promptTokens, each.completionTokens, each.estimated])).toEqual([
      expected,
    ]);
  });

  it.each([1, 65_536])("takes llama.cpp's error field for a failure, in pieces of %i bytes", async (size) => {
    const { pass, readings } = meterOf({ stream: true });
    const text = `error: {"code":400,"message":"the prompt is too long"}\n\n${DONE}`;
    expect(await pass(text, size)).toBe(text);
    expect(readings).toMatchObject([{ outcome: 'failed', promptTokens: 0 }]);
  });

  it('counts images and embeddings, and no tokens for a refusal or a picture in the prompt', async () => {
    const [images, vectors, refused] = [meterOf({}, 'images/generations'), meterOf({}, 'embeddings'), meterOf()];
    await images.pass(JSON.stringify({ data: [{ b64_json: 'A'.repeat(5e6) }, { b64_json: 'A' }] }));
    await vectors.pass(JSON.stringify({ data: [{ embedding: Array(1e5).fill(0.25) }], usage: { prompt_tokens: 9 } }));
    await refused.pass('{}', 1, 400);
    const picture = { type: 'image_url', image_url: { url: 'A'.repeat(1e6) } };
    const left = meterOf({ messages: [{ role: 'user', content: [picture, { type: 'text', text: 'what' }] }] });
    left.life.abort();
    left.meter.giveUp();
    expect([images, vectors, refused, left].flatMap(({ readings }) => readings)).toMatchObject([
      { images: 2, promptTokens: 0, estimated: false },
      { images: 0, promptTokens: 9, completionTokens: 0, estimated: false },
      { outcome: 'failed', promptTokens: 0, estimated: false },
      { outcome: 'aborted', promptTokens: 1, estimated: true },
    ]);
  });

  it('reads no faster than its caller, and breaks when the answer does', async () => {
    const seen = meterOf({ stream: true });
    const source = new PassThrough();
    const body = seen.watch(source);
    source.write(ROLE);
    await expect.poll(() => String(body.read())).toBe(ROLE);
    expect(seen.firstTokens).toBe(0);
    let written = 0;
    while (source.write(delta('word')) && ++written < 20_000) await new Promise(setImmediate);
    expect(written).toBeLessThan(20_000);
    source.destroy(new Error('broke off'));
    await expect(buffer(body)).rejects.toThrow('broke off');
    expect(seen).toMatchObject({ firstTokens: 1, readings: [{ outcome: 'failed', estimated: true }] });
  });
});

describe('the roll-up', () => {
  const START = Date.parse('2026-03-10T08:00:00Z');
  const acme = { project: 'acme', uid: 'u1' };

  function newStore(quotaBytes = 2 ** 28) {
    const view = new View();
    const write = (work) => {
      const draft = new Draft(view);
      work(draft);
      const rows = [...draft.writes.values()].map(({ table, id, entry }) => ({ table, id, bytes: 0, ...entry }));
      view.apply(view.revision + 1, rows);
      return rows.length;
    };
    write((draft) => draft.put('projects', 'acme', { name: 'acme', internal: { uid: 'u1' } }));
    const take = (batch, now = Date.now()) =>
      write((draft) => recordUsage(draft, 'a', batch, { view, quotaBytes }, now));
    return {
      view,
      take,
      report: (now, filters = {}) => reportUsage(view, 'acme', { since: '3000d', ...filters }, now),
      add: (start, lines, owner = acme) =>
        take({ sender: 's', serial: view.revision, sums: [{ ...owner, start, lines }] }, start),
      change: (now, act) =>
        write((draft) => {
          const ledger = new UsageLedger(draft, acme, now);
          act(ledger);
          ledger.commit(draft);
        }),
    };
  }
  const twoCards = [{ pool: 'shared', replicas: 1, gpus: [['h200', 2]] }];
  const call = (key, model, callMs) => ({ key, model, pool: 'shared', requests: 1, callMs });

  it('shares what was held by the time of the calls, and keeps the shares as hours become days and months', () => {
    const { add, change, report, view } = newStore();
    change(START, (ledger) => ledger.hold(twoCards));
    add(START, [call('ana', 'flux', HOUR / 4)]);
    add(START + HOUR, [call('ana', 'flux', 3 * HOUR), call('bo', 'sdxl', HOUR)]);
    const periodsAfter = (days) => {
      const now = START + days * DAY;
      change(now, (ledger) => ledger.age());
      expect(report(now).items.map(({ key, model, gpuSeconds }) => [key, model, gpuSeconds.h200])).toEqual([
        [undefined, 'shared', days * 172_800 - 9000],
        ['ana', 'flux', 1800 + 5400],
        ['bo', 'sdxl', 1800],
      ]);
      expect(change(now + HOUR, (ledger) => ledger.age())).toBe(0);
      return report(now, { by: 'hour', key: 'ana' }).items.map(({ period }) => period);
    };
    expect([1, 5, 100].map(periodsAfter)).toEqual([
      ['2026-03-10T08:00Z', '2026-03-10T09:00Z'],
      ['2026-03-10'],
      ['2026-03'],
    ]);
    expect(report(START + 100 * DAY, { since: '2026-03-20', until: '2026-03-21' })).toMatchObject({
      since: '2026-03-01T00:00:00.000Z',
      until: '2026-04-01T00:00:00.000Z',
      total: { requests: 3 },
    });
    change(START + 101 * DAY, (ledger) => ledger.hold([]));
    expect(report(START + 200 * DAY).total.gpuSeconds).toEqual({ h200: 101 * 172_800 });
    change(START + 600 * DAY, (ledger) => ledger.age());
    expect(view.find('usage', 'uid', 'u1')).toEqual([]);
  });

  it('gives calls their share although no leader ran for months', () => {
    const { add, change, report } = newStore();
    change(START - 3 * DAY, (ledger) => ledger.hold(twoCards));
    add(START, [call('ana', 'flux', HOUR / 2)]);
    change(START + 200 * DAY, (ledger) => ledger.hold([]));
    change(START + 200 * DAY, (ledger) => ledger.age());
    expect(report(START + 201 * DAY).items.map(({ gpuSeconds }) => gpuSeconds.h200)).toEqual([
      203 * 172_800 - 3600,
      3600,
    ]);
  });

  it('loses detail and never a count when a tenant makes up tags, keys and models, and spares its neighbour', () => {
    const quota = 2 ** 23;
    const { add, report, view } = newStore(quota);
    const lines = Array.from({ length: 1000 }, (_, n) => ({
      key: `k${n}`,
      model: `m${n}`,
      tags: [`t${n}`],
      requests: 1,
    }));
    for (let hour = 0; hour < 24; hour++) add(START + hour * HOUR, lines);
    const now = START + DAY;
    expect(report(now).total.requests).toBe(24_000);
    expect(view.bytes).toBeLessThan(quota / 32 + 128 * 1024);
    const rows = report(now, { by: 'key,model,tags' }).items.map(({ key, model, tags }) => `${key} ${model} ${tags}`);
    expect(rows).toEqual(
      expect.arrayContaining(['k0 m0 t0', 'k300 m300 (other)', '(other) m500 (other)', '(other) (other) (other)']),
    );
    add(START, lines.slice(0, 50), { project: 'quiet', uid: 'u2' });
    expect(view.find('usage', 'uid', 'u2')[0].row.lines).toEqual(lines.slice(0, 50));
  });

  it('starts without a file that is damaged, and keeps it', async () => {
    const file = join(tempDir(testScope()), 'usage.json');
    writeFileSync(file, '');
    expect((await UsageOutbox.open(file, quietLog)).isEmpty).toBe(true);
    expect([existsSync(file), existsSync(`${file}.damaged`)]).toEqual([false, true]);
  });

  it.each([1, 2])('counts once through lost, doubtful and late sends, and crashes (seed %i)', async (seed) => {
    const random = seededRandom(seed);
    const { take, report } = newStore();
    const file = join(tempDir(testScope()), 'usage.json');
    let outbox = await UsageOutbox.open(file, quietLog);
    const sent = [];
    const flaky = async (batch) => {
      const luck = random();
      sent.push(structuredClone(batch));
      if (luck > 0.3) take(batch);
      if (luck < 0.6) throw new Error('no answer');
    };
    for (let step = 0; step < 30; step++) {
      outbox.add(acme, Date.now() - Math.floor(random() * 5) * HOUR, { key: 'ana', model: 'm', requests: 1 });
      await outbox.flush(flaky).catch(() => {});
      if (random() < 0.3) take(sent.at(random() < 0.5 ? -1 : -2) ?? sent[0]);
      if (random() < 0.2) outbox = await UsageOutbox.open(file, quietLog);
    }
    await outbox.flush(async (batch) => take(batch));
    expect([report(Date.now() + 1).total.requests, existsSync(file)]).toEqual([30, false]);
  });
});

describe('usage in an appliance', async () => {
  const scope = suiteScope();
  const appliance = await startAppliance(scope);
  const { client, call, address, config } = appliance;
  const hanging = new Set();

  /** `user` says what it does. */
  async function engine(request, response) {
    if (request.method === 'GET') return response.end('{}');
    const { user, stream, stream_options } = await json(request);
    if (user === 'mute') return;
    if (user === 'refuse') return response.writeHead(400).end('{"error":{"message":"no"}}');
    if (user === 'hang') {
      hanging.add(response);
      response.on('close', () => hanging.delete(response));
    }
    response.setHeader('content-type', stream ? 'text/event-stream' : 'application/json');
    if (!stream) return user === 'hang' || response.end(JSON.stringify({ choices: [], usage: used(7, 3) }));
    response.write(ROLE + delta('one') + delta('two'));
    if (user === 'endless') while (!response.destroyed) await new Promise((go) => response.write(delta('on'), go));
    else if (user !== 'hang') response.end((stream_options?.include_usage ? USAGE : '') + DONE);
  }
  const gpus = ['1b', '1c'].map((bus) => ({ type: 'nvidia-h200', address: `0000:${bus}:00.0`, numaNode: 0 }));
  await addServingHost(scope, appliance, 'h1', () => engine, { inventory: { gpus } });
  await client.flavors.put('gpu', { spec: { vcpu: 1, ram: '128Mi', gpu: 2, gpuType: 'nvidia-h200' } });

  const profiles = (flavor) => [{ engine: 'openai', image: 'busybox', flavor, port: 80, args: ['serve'] }];
  async function tenant(project, spec = {}, flavor = 'tiny') {
    await client.projects.put(project, { spec: {} });
    await client.models(project).put('m', { spec: { profiles: profiles(flavor), scale: { min: 1 }, ...spec } });
    const newKey = async (name) => {
      const { key } = (await client.apiKeys(project).put(name, { spec: { role: 'invoker' } })).status;
      const { completions } = openAiClient(scope, appliance, key).chat;
      return (fields = {}, options = {}) => completions.create({ model: 'm', messages, ...fields }, options);
    };
    const total = async () => (await client.usage({ project })).total;
    return { chat: await newKey('shop'), newKey, total };
  }
  const chunksOf = async (stream) => {
    const chunks = [];
    for await (const chunk of await stream) chunks.push(chunk);
    return chunks;
  };
  const metrics = async () => (await fetch(`http://${address}:${config.ports.metrics}/metrics`)).text();

  it.concurrent('is counted by key, model and tags, and shown by the API, the CLI and the metrics', async ({
    expect,
  }) => {
    const { chat, total } = await tenant('shown');
    await chat({}, { headers: { 'weft-tags': 'team=a,batch' } });
    expect((await chunksOf(chat({ stream: true }))).map(({ choices }) => choices.length)).toEqual([1, 1, 1]);
    const asked = await chunksOf(chat({ stream: true, stream_options: { include_usage: true } }));
    expect(asked.at(-1).usage).toEqual(used(7, 3));
    await expect(chat({ user: 'refuse' })).rejects.toMatchObject({ status: 400 });
    await expect.poll(total).toMatchObject({ requests: 4, failed: 1, promptTokens: 21, completionTokens: 9 });
    expect(
      (await client.usage({ project: 'shown', by: ['key', 'tags'], tag: 'batch', key: 'shop' })).items,
    ).toMatchObject([{ key: 'api-key/shown/shop', tags: ['batch', 'team=a'], requests: 1, estimated: 0 }]);
    const text = await metrics();
    expect(text).toContain('weft_model_first_token_seconds_count{model="shown/m"} 2');
    expect(text).toContain('weft_model_calls_total{model="shown/m",outcome="failed"} 1');
    expect(text).toContain('weft_model_tokens_total{model="shown/m",type="prompt"} 21');

    const dir = tempDir(scope);
    const WEFT_CONFIG = join(dir, 'client.yaml');
    writeFileSync(join(dir, 'ca.pem'), appliance.ca);
    writeFileSync(
      WEFT_CONFIG,
      JSON.stringify({ version: 1, servers: [appliance.origin], caFile: join(dir, 'ca.pem') }),
    );
    const { weft } = newUser(scope, { env: { WEFT_CONFIG, WEFT_TOKEN: appliance.adminToken } });
    const [table, wrong] = await Promise.all([
      weft('usage', '--project', 'shown', '--by', 'model,tags'),
      weft('usage', '--by', 'colour'),
    ]);
    expect(table.stdout.replace(/ +/g, ' ').trim().split('\n')).toEqual([
      'MODEL TAGS REQUESTS FAILED PROMPT TOKENS COMPLETION TOKENS',
      'm - 3 1 14 6',
      'm batch,team=a 1 - 7 3',
      '(total) - 4 1 21 9',
    ]);
    expect(wrong).toMatchObject({ code: 2, stderr: expect.stringContaining('--by') });
  });

  it.concurrent('is recorded once for a caller who leaves, streaming or not', async ({ expect }) => {
    const { chat, total } = await tenant('leaving');
    for await (const { choices } of await chat({ user: 'hang', stream: true }))
      if (choices[0].delta.content === 'two') break;
    await expect.poll(() => hanging.size).toBe(0);
    const leave = new AbortController();
    const waiting = chat({ user: 'hang' }, { signal: leave.signal }).catch(() => {});
    await expect.poll(() => hanging.size).toBe(1);
    leave.abort();
    await waiting;
    await expect.poll(() => hanging.size).toBe(0);
    await chat();
    await expect
      .poll(total)
      .toMatchObject({ requests: 3, aborted: 2, estimated: 2, failed: 0, promptTokens: 27, completionTokens: 5 });
  });

  it.concurrent('has the time and the prompt of a call that timed out', async ({ expect }) => {
    const { chat, total } = await tenant('mute', { timeout: '1s', tokenRateLimit: '10-H' });
    for (const status of [504, 429]) await expect(chat({ user: 'mute' })).rejects.toMatchObject({ status });
    await expect.poll(total).toMatchObject({ requests: 1, failed: 1, estimated: 1, promptTokens: 10 });
    expect((await total()).callSeconds).toBeGreaterThan(0.9);
  });

  it.concurrent('is limited in calls and tokens, for each caller and for all, and a runaway stream is cut off', async ({
    expect,
  }) => {
    const { chat, newKey, total } = await tenant('limited', {
      callerTokenRateLimit: '20-H',
      tokenRateLimit: '60-H',
      callerRateLimit: '3-H',
    });
    await chat();
    await chat();
    const refusal = await chat().catch((error) => error);
    expect(refusal).toMatchObject({ status: 429, message: expect.stringContaining('token rate limit') });
    expect(Number(refusal.headers.get('retry-after'))).toBeGreaterThan(3000);
    const other = await newKey('other');
    for (const status of [400, 400, 400, 429])
      await expect(other({ user: 'refuse' })).rejects.toMatchObject({ status });
    const runaway = await newKey('runaway');
    await expect(chunksOf(runaway({ user: 'endless', stream: true }))).rejects.toMatchObject({ code: 'rate_limited' });
    await expect((await newKey('late'))()).rejects.toMatchObject({ status: 429 });
    await expect.poll(total).toMatchObject({ requests: 6, failed: 3, aborted: 1 });
    expect(await metrics()).toContain('weft_model_calls_total{model="limited/m",outcome="rate_limited"} 3');
  });

  it.concurrent('goes to the fallback that answered, and outlives its project, whose namesake does not see it', async ({
    expect,
  }) => {
    const { chat, total } = await tenant('gone');
    const never = { profiles: profiles('gpu'), wait: '0s', fallbacks: ['m'] };
    await client.projects.put('gone', { spec: { quota: { gpus: { 'nvidia-h200': 0 } } } });
    await client.models('gone').put('big', { spec: never });
    await chat({ model: 'big' });
    for (const model of ['big', 'm']) await client.models('gone').delete(model);
    await client.apiKeys('gone').delete('shop');
    await expect.poll(async () => (await call('DELETE', '/projects/gone')).status).toBe(204);
    await client.projects.put('gone', { spec: {} });
    await expect
      .poll(async () => (await client.usage()).items.filter(({ project }) => project === 'gone'))
      .toMatchObject([{ deleted: true, key: 'api-key/gone/shop', model: 'm', requests: 1 }]);
    expect((await total()).requests).toBe(0);
  });

  it.each([
    ['since=yesterday', 'since'],
    ['since=1h&until=2h', 'since'],
    ['until=2026-02-30', 'until'],
    ['by=day,hour', 'by'],
    ['by=key,colour', 'by'],
  ])('refuses %s', async (query, field) => {
    expect((await call('GET', `/projects/acme/usage?${query}`)).body).toMatchObject({ errors: [{ field }] });
  });

  it('keeps unsent sums and GPU time through a restart, and stops counting with the replica', async () => {
    const startedAt = Date.now();
    const { chat, total } = await tenant('cards', {}, 'gpu');
    await chat();
    const runningAt = Date.now();
    await chat({ user: 'hang', stream: true });
    await appliance.stop();
    expect(JSON.parse(readFileSync(join(appliance.dir, 'usage.json'), 'utf8')).format).toBe(1);
    await appliance.start();
    await expect.poll(total).toMatchObject({ requests: 2 });
    const deletedAt = Date.now();
    await client.models('cards').delete('m');
    const seconds = async () => (await total()).gpuSeconds['nvidia-h200'];
    await expect.poll(async () => new Set([await seconds(), await seconds()]).size).toBe(1);
    expect(await seconds()).toBeGreaterThanOrEqual((2 * (deletedAt - runningAt)) / 1000);
    expect(await seconds()).toBeLessThanOrEqual((2 * (Date.now() - startedAt)) / 1000);
    const { items } = await client.usage({ project: 'cards' });
    expect(items.map(({ key, model, gpuSeconds }) => [key, model, gpuSeconds['nvidia-h200'] > 0])).toEqual([
      [undefined, 'm', true],
      ['api-key/cards/shop', 'm', true],
    ]);
    expect(readFileSync(join(appliance.dir, 'audit.log'), 'utf8')).not.toMatch(/usage/i);
  });
});
