import { expect, test } from 'vitest';
import { batchesOf } from '../src/control/apply.js';
import { engineLaunch } from '../src/control/engines.js';
import { guestsToTry, withFailure, withSuccess } from '../src/control/pool-guests.js';
import { weightSetsOf } from '../src/resources/stored-pool.js';

const repository = (...paths) => ({ source: { huggingFace: 'a/b' }, files: paths.map((path) => ({ path })) });
const volume = (path?) => ({ source: { volume: 'tuned', path }, files: [] });
const launch = (engine, weights, profile = {}) =>
  engineLaunch({
    profile: { engine, ...profile },
    weights: weights ? [weights] : [],
    model: 'acme/chat',
    at: 'profile',
  });

test.for([
  [repository('README.md', 'q8.gguf', 'mmproj-f16.gguf'), '/weights/q8.gguf'],
  [repository('q4/m-00002-of-00002.gguf', 'q4/m-00001-of-00002.gguf'), '/weights/q4/m-00001-of-00002.gguf'],
  [{ source: { url: 'https://example.com/blob' }, files: [{ path: 'blob' }] }, '/weights/blob'],
  [volume('out/m.gguf'), '/volumes/tuned/out/m.gguf'],
])('llama.cpp is given the file to load (%#)', ([weights, path]) => {
  expect(launch('llama.cpp', weights, { args: ['--embeddings'] }).command.join(' ')).toBe(
    `--model ${path} --host 0.0.0.0 --port 8080 --alias acme/chat --embeddings`,
  );
});

test.for([
  ['llama.cpp', repository('m-00002-of-00002.gguf'), {}, 'spec.weights[0]: has no .gguf file'],
  ['llama.cpp', volume(), {}, 'spec.weights[0].path'],
  ['llama.cpp', volume('m.gguf'), { args: ['-t', '1', '--port', '1'] }, 'profile.args[2]'],
  ['vllm', volume(), { args: ['--api_key=mine'] }, /^profile.args\[0\]: --api-key is not/],
  ['vllm', volume(), { args: ['--served-model-name', 'llama'] }, "use the model's aliases"],
  ['vllm', volume(), { args: ['--host=127.0.0.1'] }, '--host is not'],
  ['llama.cpp', volume('m.gguf'), { args: ['--ssl-key-file', 'k'] }, '--ssl-key-file is not'],
  ['vllm', volume(), { secrets: [{ env: 'VLLM_API_KEY' }] }, 'profile.secrets'],
  ['vllm', undefined, { weights: [] }, 'profile.weights'],
])('a profile that %s cannot run is refused (%#)', ([engine, weights, profile, error]) => {
  expect(() => launch(engine, weights, profile)).toThrow(error);
});

test('vLLM is told the number of GPUs, unless the profile shares them out', () => {
  const gpusOptionFor = (...args) => launch('vllm', volume(), { args }).gpusOption;
  expect(gpusOptionFor('--max-model-len', '8192')).toBe('--tensor-parallel-size');
  for (const arg of ['-tp', '--data_parallel_size=2']) expect(gpusOptionFor(arg)).toBeUndefined();
});

test('any other server learns all from its variables', () => {
  expect(launch('openai', volume(), { port: 9000, healthPath: '/up' })).toMatchObject({
    command: [],
    env: { PORT: '9000', WEFT_MODEL: 'acme/chat', WEFT_WEIGHTS: '/volumes/tuned' },
    healthPath: '/up',
  });
});

test('a profile that has failed is left out, then tried last, and at length tried first again', () => {
  const version = { guest: 'a', profile: {}, alternatives: [{ guest: 'b' }] };
  const order = (each, now, isOnTrial = false) =>
    guestsToTry(each, isOnTrial, now)
      .map(({ guest }) => guest)
      .join('');
  const fail = (each, guest, now) => withFailure(each, guest, 'crashed', now, now);
  const failed = fail(version, 'a', 0);
  expect([1, 10_000, 400_000].map((now) => order(failed, now))).toEqual(['b', 'ba', 'ab']);
  expect(order(failed, 1, true)).toBe('ba');
  expect(order(fail(failed, 'b', 1), 2)).toBe('ab');
  expect(order(withSuccess(failed, 'a', 1), 2)).toBe('ab');
  const crashedOnce = fail(withSuccess(version, 'a', 0), 'a', 1);
  expect([order(crashedOnce, 2), order(fail(crashedOnce, 'a', 2), 3)]).toEqual(['ab', 'b']);
});

test("an apply is cut between projects' models, or else between environments", () => {
  const models = (project, count, spec = {}) =>
    Array.from({ length: count }, (_, index) => ({ kind: 'Model', project, name: `m${index}`, spec }));
  const cut = (...lists) => batchesOf(lists.flat(), false).map(({ length }) => length);
  expect(cut(models('a', 255), models('b', 2))).toEqual([255, 2]);
  expect(cut(models('a', 255), models('a', 2, { comfyui: { environment: 'art' } }))).toEqual([255, 2]);
});

test("a replica fetches from its own version's URLs", () => {
  const [current, next] = ['old', 'new'].map((guest) => ({ guest, weightSets: [{ id: 'same', files: [guest] }] }));
  const from = (replica) => weightSetsOf({ current, next }, replica).flatMap(({ files }) => files);
  expect([{ guest: 'old' }, { guest: 'new' }, { guest: 'old', proves: true }].flatMap(from)).toEqual([
    'old',
    'new',
    'new',
  ]);
});
