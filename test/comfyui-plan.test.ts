// What is decided about ComfyUI models without a cluster: their workflows, and the replica that they share.

import { readFileSync } from 'node:fs';
import { describe, expect, it } from 'vitest';
import { parse } from 'yaml';
import { environmentHosting } from '../src/control/comfyui.js';
import { jobOf, readImageRequest } from '../src/inference/comfyui-request.js';
import { comfyUiSchema } from '../src/resources/comfyui.js';
import { defaultWorkflow } from '../src/resources/comfyui-workflow.js';
import { modelKind } from '../src/resources/model.js';
import { packageFile } from '../src/runtime/files.js';

const node = (class_type, inputs) => ({ class_type, inputs });
const without = (...ids) => Object.fromEntries(Object.entries(defaultWorkflow).filter(([id]) => !ids.includes(id)));
const sampling = (inputs) => node('KSampler', { ...defaultWorkflow.sampler.inputs, ...inputs });

describe('a workflow', () => {
  const filled = (workflow, fields = {}, checkpoint = undefined) => {
    const model = { name: 'sd', spec: { comfyui: comfyUiSchema.parse({ workflow, checkpoint }) }, internal: {} };
    const job = jobOf(model, readImageRequest({ prompt: 'a fox', ...fields }), { id: 'job', seed: 7 });
    return Object.fromEntries(Object.entries(job.workflow).map(([id, { inputs }]) => [id, inputs]));
  };

  it('gets the prompt on the positive side, whatever its nodes are called and whatever lies between', () => {
    const workflow = {
      ...defaultWorkflow,
      negative: node('CLIPTextEncodeSDXL', { text_g: 'old', text_l: 'old', width: 4096 }),
      positive: node('CLIPTextEncode', { text: 'blurry' }),
      area: node('ConditioningSetArea', { conditioning: ['negative', 0] }),
      net: node('ControlNetApplyAdvanced', { positive: ['area', 0], negative: ['positive', 0] }),
      sampler: sampling({ positive: ['net', 0], negative: ['net', 1] }),
    };
    expect(filled(workflow, { size: '512x768' })).toMatchObject({
      negative: { text_g: 'a fox', text_l: 'a fox', width: 4096 },
      positive: { text: 'blurry' },
      latent: { width: 512, height: 768 },
    });
    expect(filled(workflow, { negative_prompt: 'dogs' }).positive.text).toBe('dogs');
  });

  it('is filled in as the example means it', () => {
    const specs = parse(readFileSync(packageFile('examples/comfyui.yaml'), 'utf8')).map(({ spec }) =>
      modelKind.spec.parse(spec),
    );
    expect(filled(specs[1].comfyui.workflow)).toMatchObject({
      3: { text: 'pixel art, a fox' },
      4: { text: 'photo, blurry' },
    });
  });

  it('may have a guider, a diffusion model and only a preview', () => {
    const workflow = {
      unet: node('UNETLoader', { unet_name: 'old' }),
      text: node('CLIPTextEncode', { text: '' }),
      guidance: node('FluxGuidance', { conditioning: ['text', 0] }),
      guider: node('BasicGuider', { conditioning: ['guidance', 0] }),
      noise: node('RandomNoise', { noise_seed: 1 }),
      latent: node('EmptySD3LatentImage', { width: 64, height: 64, batch_size: 4 }),
      preview: node('PreviewImage', { images: ['latent', 0] }),
    };
    expect(filled(workflow, {}, 'flux.sft')).toMatchObject({
      unet: { unet_name: 'flux.sft' },
      text: { text: 'a fox' },
      noise: { noise_seed: 7 },
      latent: { batch_size: 1 },
      preview: { filename_prefix: 'job' },
    });
    expect(() => filled(workflow, { steps: 4 })).toThrow('steps: the workflow of sd has no input for it');
  });

  it('never gets the negative prompt in an encoder that the positive side uses', () => {
    const zero = node('ConditioningZeroOut', { conditioning: ['positive', 0] });
    for (const negative of ['positive', 'zero']) {
      const workflow = { ...without('negative'), zero, sampler: sampling({ negative: [negative, 0] }) };
      expect(filled(workflow).positive.text).toBe('a fox');
      expect(() => filled(workflow, { negative_prompt: 'dogs' })).toThrow('negative_prompt: ');
    }
  });

  it('takes the prompt at its marks, as text, and within a bound', () => {
    const prompt = '$& {{prompt}} ", "x": ["checkpoint", 0]';
    const marked = (text) => ({ ...defaultWorkflow, positive: node('CLIPTextEncode', { text }) });
    expect(filled(marked('pixel art, {{prompt}}'), { prompt }).positive).toEqual({ text: `pixel art, ${prompt}` });
    expect(() => filled(marked('{{prompt}}'.repeat(5000)), { prompt: 'x'.repeat(32_000) })).toThrow(
      'prompt: is too long',
    );
  });

  it.for([
    [{ workflow: { last_node_id: 9, nodes: [] } }, 'API format'],
    [{ workflow: without('latent') }, 'to node "latent", which it does not have'],
    [{ workflow: without('save') }, 'saves no image'],
    [{ workflow: { loop: node('Loop', { positive: ['loop', 0], conditioning: ['loop', 0] }) } }, 'has no text encoder'],
    [{ workflow: { ...defaultWorkflow, checkpoint: node('Other', {}) }, checkpoint: 'a.ckpt' }, 'has no place'],
    [
      { workflow: { ...defaultWorkflow, refiner: node('Loader', { ckpt_name: 'b' }) }, checkpoint: 'a.ckpt' },
      'loads several',
    ],
  ])('is refused at the write: %#', ([comfyui, message]) => {
    expect(comfyUiSchema.safeParse(comfyui).error.issues[0].message).toContain(message);
  });
});

describe('an environment', () => {
  const flavors = {
    small: { vcpu: 2, ram: '8Gi', scratch: '1Gi' },
    wide: { vcpu: 16, ram: '4Gi', scratch: '1Gi' },
    l40: { vcpu: 16, ram: '64Gi', scratch: '1Gi', gpu: 1, gpuType: 'nvidia-l40' },
    h200: { vcpu: 32, ram: '256Gi', scratch: '1Gi', gpu: 1, gpuType: 'nvidia-h200' },
  };
  const state = { get: (_, name) => flavors[name] && { row: { spec: flavors[name] } } };
  const file = (path, checksum = path) => ({
    source: { url: `https://models.example/${path}`, to: path },
    files: [{ path, checksum }],
  });
  const volume = (name, path) => ({ source: { volume: name, path }, files: [] });

  function member(
    name,
    { weights = [file(`${name}.ckpt`)], profile = {}, source, comfyui = {}, scale, ...hosting } = {},
  ) {
    const profiles = [{ profile: { engine: 'comfyui', image: 'comfy', flavor: 'small', ...profile }, source, weights }];
    const usual = { concurrency: 16, timeoutMs: 10, drainMs: 10, startMs: 10 };
    return {
      model: { name, spec: { comfyui }, internal: { weights } },
      hosting: { profiles, scale: { min: 0, max: 4, idleMs: 10, ...scale }, ...usual, ...hosting },
    };
  }

  it('is one replica for the largest member, with the longest times and all files, in whatever order they joined', () => {
    const shared = file('custom_nodes/tools');
    const members = [
      member('c', { weights: [file('c.ckpt'), shared], scale: { min: 1 }, azs: ['c', 'b', 'a'], timeoutMs: 30 }),
      member('b', { profile: { flavor: 'l40' }, scale: { idleMs: 99 }, azs: ['b', 'c'] }),
      member('a', {
        weights: [shared, volume('tuned', 'a.ckpt')],
        profile: { flavor: 'wide', stopGrace: '1m' },
        startMs: 20,
      }),
    ];
    const hosting = environmentHosting(state, members);
    expect(hosting).toMatchObject({
      azs: ['b', 'c'],
      scale: { min: 1, max: 1, idleMs: 99 },
      timeoutMs: 30,
      startMs: 20,
    });
    expect(hosting.profiles).toMatchObject([
      {
        profile: { flavor: 'l40', stopGrace: '1m' },
        weights: [volume('tuned', 'a.ckpt'), file('b.ckpt'), file('c.ckpt'), shared],
      },
    ]);
    expect(environmentHosting(state, members.toReversed())).toEqual(hosting);
  });

  const having = (...weights) => ({ weights: [file('base.ckpt'), ...weights], comfyui: { checkpoint: 'base.ckpt' } });

  it.for([
    [
      having(file('loras/x.pt', '1')),
      having(file('loras/x.pt', '2')),
      'a and b share a replica, but have two different files named "x.pt" in loras',
    ],
    [having(file('x.pt')), having(file('checkpoints/x.pt')), 'two different files named "x.pt" in checkpoints'],
    [
      having(file('clip/x.pt')),
      having(file('text_encoders/x.pt')),
      'two different files named "x.pt" in text_encoders',
    ],
    [
      having(file('custom_nodes/n', '1')),
      having(file('custom_nodes/n', '2')),
      'a and b share a replica, but have two different custom nodes',
    ],
    [having(file('loras/tuned/x.pt')), having(volume('tuned')), 'of a could be taken for one in the volume tuned of b'],
    [{}, { profile: { flavor: 'wide' } }, 'a (small), b (wide) share a replica, but no flavor'],
    [{ profile: { flavor: 'l40' } }, { profile: { flavor: 'h200' } }, 'no flavor'],
    [{ source: { digest: 'sha256:1' } }, { source: { digest: 'sha256:2' } }, 'run sha256:1 and sha256:2'],
    [{}, { profile: { args: ['--cpu'] } }, 'spec.profiles[0].args: a and b share a replica, but differ'],
    [{ azs: ['a'] }, { azs: ['b'] }, 'no AZ in common'],
    [{}, { scale: { min: 2 } }, 'spec.scale.min'],
    [{}, { profile: { healthPath: '/' } }, 'healthPath: cannot be set'],
    [{}, { profile: { args: ['--port=1'] } }, 'cannot have "--port=1"'],
    [{}, { weights: [] }, 'spec.comfyui.checkpoint: is required'],
    [{}, { comfyui: { checkpoint: 'a.ckpt' } }, '"a.ckpt" is not among the weights of b: "b.ckpt"'],
    [{}, { weights: [volume('tuned', 'out/x.ckpt')], comfyui: { checkpoint: 'x.ckpt' } }, '"tuned/out/x.ckpt"'],
  ])('is refused: $2', ([a, b, message]) => {
    expect(() => environmentHosting(state, [member('b', b), member('a', a)])).toThrow(message);
  });
});
