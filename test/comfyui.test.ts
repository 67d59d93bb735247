// Images through the official client, a real appliance and a host's real proxy. The engines are stand-ins for ComfyUI.

import { Readable } from 'node:stream';
import { beforeAll, describe, it } from 'vitest';
import { defaultWorkflow } from '../src/resources/comfyui-workflow.js';
import { engineKeyOf } from '../src/runtime/engine-keys.js';
import { pause } from '../src/runtime/waiting.js';
import { startAppliance } from './support/appliance.js';
import { ComfyUiStandIn, endedWith } from './support/comfyui.js';
import { openAiClient } from './support/openai.js';
import { suiteScope } from './support/scope.js';
import { addServingHost } from './support/serving-host.js';
import { startWeightsServer } from './support/weights-server.js';

const scope = suiteScope();
let appliance;
let host;
let openai;

beforeAll(async () => {
  appliance = await startAppliance(scope);
  host = await addServingHost(scope, appliance, 'host-a', (guest) => {
    guest.engine = new ComfyUiStandIn(engineKeyOf(appliance.pki.keyring, guest.instance), ['a.ckpt', 'b.ckpt']);
    guest.engine.tricks.set('held', () => new Promise((resolve) => (guest.release = resolve)));
    return guest.engine.handle;
  });
  await appliance.client.flavors.put('large', { spec: { vcpu: 2, ram: '256Mi' } });
  openai = openAiClient(scope, appliance, appliance.adminToken);
});

/** `id` is PROJECT/NAME. */
function modelOf(id, environment, { comfyui, profile, ...spec } = {}) {
  const [project, name] = id.split('/');
  const profiles = [{ engine: 'comfyui', image: 'busybox', flavor: 'tiny', env: { NAME: environment }, ...profile }];
  return { project, name, spec: { profiles, comfyui: { environment, checkpoint: 'a.ckpt', ...comfyui }, ...spec } };
}

function deploy(id, environment, more?) {
  const { project, name, spec } = modelOf(id, environment, more);
  return appliance.client.models(project).put(name, { spec });
}

const guestsOf = (environment) => [...host.guests.all.values()].filter(({ launch }) => launch.env.NAME === environment);
const phasesOf = (environment) => guestsOf(environment).map(({ state }) => state.phase);
const draw = (model, fields = {}, options?) => openai.images.generate({ model, prompt: 'a fox', ...fields }, options);
const decoded = (base64) => JSON.parse(Buffer.from(base64, 'base64').toString());
const drawn = async (model, fields?) => (await draw(model, fields)).data.map(({ b64_json }) => decoded(b64_json));
const never = () => new Promise(() => {});

/** A model in an environment of its own, and its running engine. */
async function started(name, spec?) {
  await deploy(`acme/${name}`, name, spec);
  await draw(`acme/${name}`, { prompt: 'first' });
  return guestsOf(name)[0].engine;
}

/** Starts a call whose job runs until `finish`, which gives the call's images. */
async function holdJob(expect, environment, model) {
  const images = drawn(model, { prompt: 'held' });
  await expect.poll(() => guestsOf(environment)[0]?.engine.running?.prompt).toBe('held');
  return () => {
    guestsOf(environment)[0].release();
    return images;
  };
}

describe.concurrent('a call for images', () => {
  it("fills in the workflow, answers in each of OpenAI's forms, and leaves nothing behind", async ({ expect }) => {
    const engine = await started('forms');
    const fields = { prompt: 'a "fox" 🦊\n', negative_prompt: 'blur', size: '512x768', n: 2, seed: 5, steps: 4 };
    const image = { checkpoint: 'a.ckpt', prompt: fields.prompt, negative: 'blur', size: '512x768', seed: 5, steps: 4 };
    // The second would come from ComfyUI's cache, which names files that are gone.
    for (const _ of ['first', 'second'])
      expect(await drawn('acme/forms', { ...fields, quality: 'hd', user: 'u' })).toMatchObject([
        { ...image, index: 0 },
        { ...image, index: 1 },
      ]);

    const { data, output_format } = await draw('acme/forms', {
      response_format: 'url',
      output_format: 'webp',
      output_compression: 80,
    });
    expect([output_format, data[0].url.split(',')[0]]).toEqual(['webp', 'data:image/webp;base64']);
    expect(await (await fetch(data[0].url)).json()).toMatchObject({ size: '1024x1024', preview: 'webp;80' });

    const events = [];
    for await (const { type, b64_json } of await draw('acme/forms', { stream: true, n: 2 }))
      events.push([type, decoded(b64_json).index]);
    expect(events).toEqual([0, 1].map((index) => ['image_generation.completed', index]));
    await expect.poll(() => [engine.files.size, engine.history.size]).toEqual([0, 0]);

    const large = Buffer.alloc(3_000_001, 'any bytes ÿ');
    engine.overrides.set('GET /view', (response) => response.end(large));
    expect((await draw('acme/forms')).data[0].b64_json === large.toString('base64')).toBe(true);
  });

  it("is refused for the caller's mistakes before any replica starts", async ({ expect }) => {
    await deploy('acme/unstarted', 'unstarted');
    for (const [param, ...values] of [
      ['prompt', undefined, '', ['sampler', 0], 'x'.repeat(32_001)],
      ['n', 0, 11, '2'],
      ['size', '100x100', '8192x8192', 'large', 512],
      ['seed', -1, 1e30],
      ['output_format', 'gif'],
    ])
      for (const value of values)
        await expect(draw('acme/unstarted', { [param]: value })).rejects.toMatchObject({ status: 400, param });
    expect(guestsOf('unstarted')).toEqual([]);
  });

  it('says what ComfyUI refused, or how its run failed', async ({ expect }) => {
    const workflow = { ...defaultWorkflow, extra: { class_type: 'NotInstalled', inputs: {} } };
    await deploy('acme/no-file', 'faults', { comfyui: { checkpoint: 'gone.ckpt' } });
    await deploy('acme/no-node', 'faults', { comfyui: { workflow } });
    const engine = await started('faults');
    const fails = (words, fields?, model = 'acme/faults') =>
      expect(draw(model, fields)).rejects.toMatchObject({
        status: 502,
        code: 'model_failed',
        message: expect.stringContaining(words),
      });
    await fails('refused node "checkpoint" ("CheckpointLoaderSimple"): "Value not in list', {}, 'acme/no-file');
    await fails("Node 'NotInstalled' not found", {}, 'acme/no-node');
    await expect(draw('acme/faults', { steps: 101 })).rejects.toMatchObject({ status: 400, param: 'steps' });

    const saved = (count) => ({
      save: { images: Array(count).fill({ filename: 'old.png', subfolder: '', type: 'output' }) },
    });
    const crash = { node_id: 'sampler', node_type: 'KSampler', exception_message: 'out of\u001b memory\n' };
    for (const [words, entry] of [
      ['failed in node "sampler" ("KSampler"): "out of\\u001b memory"', endedWith('execution_error', crash)],
      ['was interrupted', endedWith('execution_interrupted', {})],
      ['saved no image', endedWith('execution_success', {})],
      ['perhaps from a cached run', endedWith('execution_success', {}, saved(1))],
      ['saved 41 images', endedWith('execution_success', {}, saved(41))],
    ]) {
      engine.tricks.set(words, () => entry);
      await fails(words, { prompt: words });
    }

    const endless = (response) =>
      new Readable({
        read() {
          this.push(Buffer.alloc(65_536, ' '));
        },
      }).pipe(response);
    for (const [words, route, answer] of [
      ['an answer of more than 4Mi', 'GET /history/ID', endless],
      ['a history that cannot be read', 'GET /history/ID', (response) => response.end('<html>')],
      ['broke the connection off', 'GET /history/ID', (response) => response.destroy()],
      ["refused the replica's key", 'POST /prompt', (response) => response.writeHead(401).end()],
      ['answered 500 to the workflow', 'POST /prompt', (response) => response.writeHead(500).end()],
      [
        '"Bearer …"',
        'POST /prompt',
        (response, { headers }) => response.end(JSON.stringify({ error: { message: headers.authorization } })),
      ],
      [
        'an image of more than 64Mi',
        'HEAD /view',
        (response) => response.writeHead(200, { 'content-length': 2 ** 30 }).end(),
      ],
    ]) {
      engine.overrides = new Map([[route, answer]]);
      await fails(words);
    }
    engine.overrides = new Map([['GET /view', endless]]);
    await expect(draw('acme/faults')).rejects.toThrow();
    engine.overrides.clear();
    expect(await drawn('acme/faults')).toHaveLength(1);
  });

  it("cancels its job at the model's timeout", async ({ expect }) => {
    await deploy('acme/hasty', 'patient', { timeout: '1s' });
    const engine = await started('patient');
    engine.tricks.set('endless', never);
    await expect(draw('acme/hasty', { prompt: 'endless' })).rejects.toMatchObject({
      status: 504,
      code: 'model_timeout',
    });
    await expect.poll(() => engine.ended.at(-1)).toEqual(['endless', 'execution_interrupted']);
  });

  it('cancels its own job and no other when the caller leaves, and frees its slot', async ({ expect }) => {
    const engine = await started('left', { scale: { concurrency: 2 } });
    engine.tricks.set('running', never);
    const leaveOnce = async (prompt, hasCome) => {
      const caller = new AbortController();
      const call = draw('acme/left', { prompt }, { signal: caller.signal });
      await expect.poll(hasCome).toBe(true);
      caller.abort();
      await expect(call).rejects.toThrow('aborted');
      await expect.poll(hasCome).toBe(false);
    };
    const finish = await holdJob(expect, 'left', 'acme/left');
    for (const _ of ['first', 'second']) await leaveOnce('queued', () => engine.queue.length === 1);
    expect(await finish()).toMatchObject([{ prompt: 'held' }]);
    await leaveOnce('running', () => engine.running?.prompt === 'running');
    expect(engine.ended.slice(1)).toEqual([
      ['held', 'execution_success'],
      ['running', 'execution_interrupted'],
    ]);
  });
});

describe.concurrent('an environment', () => {
  it("starts for any member at the largest's size, and idles out only when no member has load", async ({ expect }) => {
    await deploy('acme/small', 'studio', { scale: { idle: '2s' } });
    await deploy('acme/big', 'studio', {
      scale: { idle: '1s' },
      profile: { flavor: 'large' },
      comfyui: { checkpoint: 'b.ckpt' },
    });
    const finish = await holdJob(expect, 'studio', 'acme/small');
    const [{ engine, launch }] = guestsOf('studio');
    expect(launch).toMatchObject({ vcpu: 2, serve: { healthPath: '/weft/health', keyVariable: 'WEFT_ENGINE_KEY' } });
    await pause(3500);
    expect((await appliance.client.models('acme').get('big')).status).toMatchObject({ phase: 'Ready', replicas: 1 });
    const sibling = drawn('acme/big');
    await expect.poll(() => engine.queue.length).toBe(1);
    expect([...(await finish()), ...(await sibling)]).toMatchObject([
      { checkpoint: 'a.ckpt' },
      { checkpoint: 'b.ckpt' },
    ]);
    await expect.poll(() => phasesOf('studio')).toEqual(['stopped']);
    expect((await openai.models.list()).data.map(({ id }) => id)).not.toContain('acme/studio');
  });

  it("has all its members' weights and custom nodes, and refuses two different ones of one name", async ({
    expect,
  }) => {
    const server = await startWeightsServer(scope, { plainHttp: true });
    await appliance.client.registries.put('weights', { spec: server.registry });
    const [a, b, tools] = [server.add('a.ckpt', 'a'), server.add('b.ckpt', 'bb'), server.add('tools.zip', 'tool')];
    const join = (name, weights, ...customNodes) =>
      deploy(`acme/${name}`, 'files', { weights, comfyui: { checkpoint: undefined, customNodes } });
    await join('ink', [a], { name: 'tools', ...tools });
    await join('oil', [{ ...b, to: 'checkpoints/b.ckpt' }], { name: 'tools', ...tools });
    await expect(join('wax', [{ ...b, to: 'checkpoints/a.ckpt' }])).rejects.toThrow(
      'ink and wax share a replica, but have two different files named "a.ckpt"',
    );
    await expect(join('wax', [a], { name: 'tools', ...b })).rejects.toThrow(
      'ink and wax share a replica, but have two different custom nodes named "tools"',
    );
    expect([...(await drawn('acme/oil')), ...(await drawn('acme/ink'))]).toMatchObject([
      { checkpoint: 'b.ckpt' },
      { checkpoint: 'a.ckpt' },
    ]);
    expect(guestsOf('files').map(({ launch }) => launch.weights.bytes)).toEqual([1 + 2 + 4]);
  });

  it('is never evicted by a sibling, and by another model only once no member has load', async ({ expect }) => {
    await appliance.client.projects.put('tight', { spec: { quota: { vcpu: 1 } } });
    await deploy('tight/one', 'pair');
    await deploy('tight/two', 'pair');
    await deploy('tight/rival', 'rival');
    const finish = await holdJob(expect, 'pair', 'tight/two');
    const rival = drawn('tight/rival');
    // Longer than a replica must be idle to give way.
    await pause(3000);
    expect([phasesOf('pair'), phasesOf('rival')]).toEqual([['running'], []]);
    const sibling = drawn('tight/one');
    await expect.poll(() => guestsOf('pair')[0].engine.queue.length).toBe(1);
    expect((await Promise.all([finish(), sibling, rival])).flat()).toHaveLength(3);
    expect(phasesOf('pair')).toEqual(['stopped']);
  });

  it('keeps its replica while members come, change their workflow and go, and refuses one that does not fit', async ({
    expect,
  }) => {
    const engine = await started('steady');
    await deploy('acme/guest', 'steady', { comfyui: { workflow: defaultWorkflow, checkpoint: 'b.ckpt' } });
    expect(await drawn('acme/guest')).toMatchObject([{ checkpoint: 'b.ckpt' }]);
    await expect(deploy('acme/odd', 'steady', { profile: { args: ['--cpu'] } })).rejects.toThrow('differ in args');
    await appliance.client.models('acme').delete('steady');
    await draw('acme/guest');
    expect([phasesOf('steady'), engine.ended.length]).toEqual([['running'], 3]);

    await deploy('acme/steady', 'steady');
    const finish = await holdJob(expect, 'steady', 'acme/guest');
    const changed = ['guest', 'steady'].map((name) => ({
      kind: 'Model',
      ...modelOf(`acme/${name}`, 'steady', { profile: { args: ['--cpu'] } }),
    }));
    await appliance.client.apply(changed);
    expect(await finish()).toHaveLength(1);
    await expect
      .poll(async () => (await draw('acme/guest')) && guestsOf('steady').at(-1).launch.command)
      .toContain('--cpu');
  });
});
