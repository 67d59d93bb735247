import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { json as readJson } from 'node:stream/consumers';
import { beforeAll, describe, expect, it } from 'vitest';
import { modelToDeploy } from '../src/cli/commands/model-spec.js';
import { modelRolloutOf } from '../src/cli/commands/models.js';
import { readManifests } from '../src/cli/manifests.js';
import { buildProgram } from '../src/cli/program.js';
import { packageFile } from '../src/runtime/files.js';
import { startAppliance } from './support/appliance.js';
import { launch, newUser, TINY, WEFT } from './support/cli.js';
import { suiteScope } from './support/scope.js';
import { addServingHost } from './support/serving-host.js';

const SUM = 'a'.repeat(64);

/** The spec that `weft model deploy m LINE` writes over `old`. */
function deployed(old, line) {
  const program = buildProgram();
  const deploy = program.commands
    .find((noun) => noun.name() === 'model')
    .commands.find((verb) => verb.name() === 'deploy');
  let said = '';
  let spec;
  deploy.configureOutput({ writeErr: (text) => (said += text) }).action((_, args, options) => {
    spec = modelToDeploy('acme/m', old, options, args);
  });
  try {
    program.parse(['model', 'deploy', 'm', ...line.split(' ').filter(Boolean)], { from: 'user' });
  } catch (error) {
    throw said ? new Error(said) : error;
  }
  return spec;
}

describe('what deploy writes', () => {
  const token = { name: 'hf', key: 'token' };
  const big = { engine: 'vllm', image: 'vllm', flavor: 'big', args: ['-x'], env: { A: '1' }, weight: 3 };
  const small = { engine: 'llama.cpp', image: 'llama', flavor: 'small', priority: 1, weights: [{ volume: 'v' }] };
  const repository = { huggingFace: 'org/a', revision: 'v1', files: ['*.json'], token };
  const lora = { url: 'https://a.example/lora', sha256: SUM, token };
  const one = { aliases: ['x'], profiles: [big], weights: [repository, lora], scale: { max: 3 }, wait: '5s' };
  const two = { ...one, profiles: [big, small] };
  const fetched = { profiles: [big], weights: [lora] };
  const external = { url: 'https://a.example/v1', model: 'b', keyFile: 'k' };

  it.each([
    [
      `--engine llama.cpp --image i --flavor f --weights https://a.example/m --sha256 ${SUM} --weights-token hf/token -- -c 8`,
      {
        profiles: [{ engine: 'llama.cpp', image: 'i', flavor: 'f', args: ['-c', '8'] }],
        weights: [{ url: 'https://a.example/m', sha256: SUM, token }],
      },
    ],
    ['--external https://a.example/v1 --key-file k --remote-model b', { external }],
    ['--peer lab --alias A:1', { peer: { name: 'lab', model: 'acme/m' }, aliases: ['A:1'] }],
  ])('makes a model of %s', (line, spec) => {
    expect(deployed(undefined, line)).toEqual(spec);
  });

  it.each([
    ['', two, {}],
    ['--min 1 --fallback a --fallback b', two, { scale: { min: 1, max: 3 }, fallbacks: ['a', 'b'] }],
    ['--call-wait 0s --token-rate-limit 9-M', one, { wait: '0s', tokenRateLimit: '9-M' }],
    ['-e B=2 -- -y', one, { profiles: [{ ...big, env: { A: '1', B: '2' }, args: ['-y'] }] }],
    ['--unset args --unset scale.max', one, { profiles: [{ ...big, args: undefined }], scale: undefined }],
    ['--weights hf://org/b', one, { weights: [{ ...repository, huggingFace: 'org/b', revision: undefined }, lora] }],
    ['--weights-file *.gguf', two, { weights: [{ ...repository, files: ['*.gguf'] }, lora] }],
    ['--weights volume:v/a/b', one, { weights: [{ volume: 'v', path: 'a/b' }, lora] }],
    ['--weights volume:v --unset weights', one, { weights: [{ volume: 'v' }] }],
    ['--weights volume:w', { profiles: [small] }, { profiles: [{ ...small, weights: [{ volume: 'w' }] }] }],
    ['--profile small --unset weights', two, { profiles: [big, { ...small, weights: undefined }] }],
    [
      '--profile small --unset weights --weights hf://org/b',
      two,
      { profiles: [big, { ...small, weights: [{ huggingFace: 'org/b' }] }] },
    ],
    [
      '--unset weights --weights volume:w',
      { profiles: [{ ...small, weights: [lora, lora] }] },
      { profiles: [{ ...small, weights: [{ volume: 'w' }] }] },
    ],
    ['--remove-profile small', two, { profiles: [big] }],
    ['--remove-profile big --priority 0 --weight 2', two, { profiles: [{ ...small, priority: 0, weight: 2 }] }],
    ['--no-stream-usage', { external }, { streamUsage: false }],
    ['--stream-usage', { external, streamUsage: false }, { streamUsage: true }],
    ['--alias a', { external, streamUsage: false }, { aliases: ['a'] }],
    ['--profile small --image new', two, { profiles: [big, { ...small, image: 'new' }] }],
    ['--profile big --flavor huge', two, { profiles: [{ ...big, name: 'big', flavor: 'huge' }, small] }],
    [
      '--profile cpu --engine llama.cpp --image i --flavor cpu --weights volume:v',
      { profiles: [big] },
      { profiles: [big, { engine: 'llama.cpp', image: 'i', flavor: 'cpu', weights: [{ volume: 'v' }] }] },
    ],
    [
      '--key-secret p/hf/token',
      { external },
      { external: { ...external, keyFile: undefined, keySecret: { project: 'p', ...token } } },
    ],
    [
      '--external https://a.example/v2 --unset external.model',
      { external },
      { external: { url: 'https://a.example/v2', keyFile: 'k' } },
    ],
    ['--peer lab --unset external', { external }, { external: undefined, peer: { name: 'lab', model: 'acme/m' } }],
  ])('changes only what "%s" gives, and nothing the second time', (line, old, changes) => {
    const spec = deployed(old, line);
    expect(spec).toEqual({ ...old, ...changes });
    expect(deployed(spec, line)).toEqual(spec);
  });

  it.each([
    ['--min 1', undefined, '--engine, --external or --peer: must be given'],
    ['--image i', undefined, '--engine, --flavor: must be given'],
    ['--image i', two, '--profile: must say which one to change: big, small'],
    ['--remove-profile big', one, 'would leave no profile'],
    ['--remove-profile big --profile big', two, 'must not name the same profile'],
    ['--engine comfyui --image i --flavor f', undefined, 'examples/comfyui.yaml'],
    ['--weights ./m.gguf', one, 'must be an https URL, hf://'],
    ['--weights https://a.example/other', fetched, '--sha256: must be given'],
    [`--weights https://b.example/lora --sha256 ${SUM}`, fetched, 'is for another server'],
    ['--external https://b.example/v1', { external }, 'the key would go to https://b.example'],
    ['--external https://b.example/v1', one, 'only one of profiles and external'],
    ['--key-file k', one, 'only for a model with --external'],
    ['--min 1', { external }, 'scale: is only for a model with profiles'],
    ['--unset scale.most', one, 'has a field "scale.most"'],
    ['--weights-token hf_pasted', one, /^(?!.*hf_pasted).*SECRET\/KEY/s],
  ])('refuses %s (%#)', (line, old, message) => {
    expect(() => deployed(old, line)).toThrow(message);
  });
});

describe('what --wait makes of a status', () => {
  const at = (status, min = 1, generation = 2) => ({
    ...{ name: 'm', generation, spec: { scale: { min } } },
    status: { observedGeneration: 2, phase: 'Ready', ready: 1, replicas: 1, ...status },
  });

  it.each([
    [at({}), 'done', 'is ready'],
    [at({ observedGeneration: 1 }), 'waiting', 'm'],
    [at({ rollout: 'RollingOut', phase: 'Failing' }), 'waiting', 'm'],
    [at({}, 2), 'waiting', 'm'],
    [at({ phase: 'Idle', ready: 0, replicas: 0 }, 0), 'done', 'first call'],
    [at({ phase: 'Starting', ready: 0, reason: 'fetching' }), 'waiting', 'fetching'],
    [at({ phase: 'Failing', ready: 0, reason: 'exit 1' }), 'failed', 'exit 1'],
    [at({}, 1, 3), 'failed', 'changed again'],
  ])('case %#', (now, state, text) => {
    expect(modelRolloutOf(at({}), now)).toEqual({ state, text: expect.stringContaining(text) });
  });
});

it.each(['vllm', 'llama-cpp', 'fine-tune'])('examples/%s.yaml is valid', async (name) => {
  expect(await readManifests([packageFile(`examples/${name}.yaml`)], 'acme', 2 ** 20)).not.toHaveLength(0);
});

describe.concurrent('the CLI', () => {
  const scope = suiteScope();
  const OWN_SERVER = ['--engine', 'openai', ...TINY, '--port', '80'];
  let appliance;
  let user;
  let finishLoading;
  const loaded = new Promise((resolve) => (finishLoading = resolve));

  /** It streams its prompt as it is, so that each test writes its own answer. */
  async function engine(request, response) {
    if (request.method === 'GET') return response.end();
    const { content } = (await readJson(request)).messages.at(-1);
    if (content === 'refuse')
      return response.writeHead(400).end('{"error":{"code":400,"message":"too \\u001b[2Jlong"}}');
    response.writeHead(200, { 'content-type': 'text/event-stream' }).end(content);
  }
  const event = (data) => `data: ${JSON.stringify(data)}\n\n`;
  const says = (content) => event({ choices: [{ delta: { content } }] });
  const DONE = 'data: [DONE]\n\n';

  beforeAll(async () => {
    appliance = await startAppliance(scope);
    await addServingHost(scope, appliance, 'host-a', async ({ launch }) => {
      if (JSON.stringify(launch).includes('--broken')) throw new Error('no such argument');
      if (JSON.stringify(launch).includes('--slow')) await loaded;
      return engine;
    });
    user = newUser(scope, { env: { WEFT_TOKEN: appliance.adminToken, WEFT_CONFIG: 'client.yaml' } });
    writeFileSync(join(user.home, 'ca.pem'), appliance.ca);
    const config = { version: 1, servers: [appliance.origin], caFile: 'ca.pem', project: 'acme' };
    writeFileSync(join(user.home, 'client.yaml'), JSON.stringify(config));
  });

  it('chats through the 503s of a start, with a key for that model', async ({ expect }) => {
    const { stderr } = await user.weft('model', 'deploy', 'slow', ...OWN_SERVER, '--call-wait', '0s', '--', '--slow');
    expect(stderr).toContain(`${appliance.origin}/v1 and the model acme/slow`);
    expect(await user.weft('model', 'logs', 'slow')).toMatchObject({
      code: 0,
      stdout: '',
      stderr: expect.stringContaining('slow has no replica now'),
    });
    const { spec, status } = await user.json('api-key', 'create', 'bot', '--model', 'slow');
    expect(spec.models).toEqual(['slow']);
    const env = { ...user.env, WEFT_TOKEN: status.key };
    const run = launch(scope, [...WEFT, 'model', 'chat', 'acme/slow', '-'], { cwd: user.home, env, stdio: 'pipe' });
    run.child.stdin.end(says(null) + says('Hel') + says('lo') + DONE);
    await expect.poll(() => run.stderr).toMatch(/^Waiting: .*starting/);
    finishLoading();
    expect(await run.done).toMatchObject({ code: 0, stdout: 'Hello\n' });
  });

  it('says why a model does not come up while the call is held', async ({ expect }) => {
    await user.json('model', 'deploy', 'doomed', ...OWN_SERVER, '--call-wait', '5m', '--', '--broken');
    const run = user.start(['model', 'chat', 'acme/doomed', 'hi']);
    await expect.poll(() => run.stderr).toMatch(/^Failing: .*no such argument/m);
    run.child.kill('SIGINT');
    await user.json('model', 'rm', 'doomed');
    expect(await user.weft('model', 'chat', 'No/name', 'hi')).toMatchObject({ code: 1 });
  });

  it('waits for a replica, and tells a broken answer from a whole one', async () => {
    const { status } = await user.json('model', 'deploy', 'warm', ...OWN_SERVER, '--min', '1', '--wait');
    expect(status).toMatchObject({ phase: 'Ready', ready: 1 });
    const ask = async (name, prompt) => {
      for await (const _ of appliance.client.models('acme').chat(name, prompt));
    };
    await expect(ask('warm', says('a'))).rejects.toMatchObject({ code: 'model_failed' });
    await expect(ask('warm', says('a') + event({ error: { message: 'no memory' } }) + DONE)).rejects.toThrow(
      'no memory',
    );
    await expect(ask('none', 'a')).rejects.toMatchObject({ status: 404, code: 'model_not_found' });
    expect(await user.weft('model', 'chat', 'warm', 'refuse')).toMatchObject({
      code: 1,
      stderr: 'error: too \ufffd[2Jlong\n',
    });
  });

  it('tells of thinking and of an answer that was cut short, and prints data with -o', async () => {
    const profiles = [{ engine: 'openai', image: 'busybox', flavor: 'tiny', port: 80 }];
    await appliance.client.models('acme').put('thinker', { spec: { profiles } });
    const thinks = event({ choices: [{ delta: { reasoning_content: 'hm' } }] });
    const cut = event({ choices: [{ delta: {}, finish_reason: 'length' }] }) + DONE;
    const chat = (...args) => user.weft('model', 'chat', 'thinker', '--max-tokens', '2', ...args);
    const [none, some] = await Promise.all([chat(thinks + thinks + cut), chat(says('a') + cut, '-o', 'json')]);
    expect(none).toMatchObject({
      code: 1,
      stderr: expect.stringMatching(/^(Starting: .*\n)*Thinking\nerror: .*--max-tokens 2/),
    });
    expect(some).toMatchObject({ code: 0, stderr: expect.stringContaining('cut short') });
    expect(JSON.parse(some.stdout)).toEqual({ text: 'a', finishReason: 'length' });
  });

  it('shows the usage of the day before --until', async () => {
    const { stderr } = await user.weft('usage', '--until', '2020-02-01');
    expect(stderr).toContain('no usage from 2020-01-31T00:00:00.000Z to 2020-02-01T00:00:00.000Z');
  });

  it('says why a model does not come up', async () => {
    const failed = { code: 1, stderr: expect.stringMatching(/does not come up.*no such argument/) };
    const options = [...OWN_SERVER, '--min', '1', '--call-wait', '0s', '--wait', '--', '--broken'];
    expect(await user.weft('model', 'deploy', 'broken', ...options)).toMatchObject(failed);
    expect(await user.weft('model', 'chat', 'acme/broken', 'hi')).toMatchObject(failed);
  });

  it('fails when a change does not come up, although the replica from before still serves', async () => {
    await user.json('model', 'deploy', 'kept', ...OWN_SERVER, '--min', '1', '--wait');
    expect(await user.weft('model', 'deploy', 'kept', '--wait', '--', '--broken')).toMatchObject({
      code: 1,
      stderr: expect.stringContaining('the latest change failed'),
    });
  });

  it('sets a peer, changes it, and names a model of it', async () => {
    const servers = [appliance.origin];
    await user.json('peer', 'set', 'lab', '--server', servers[0], '--key-file', 'lab.key', '--ca', 'ca.pem');
    const { spec } = await user.json('peer', 'set', 'lab', '--forward-tags');
    expect(spec).toEqual({ servers, keyFile: 'lab.key', ca: appliance.ca, forwardTags: true });
    const model = await user.json('model', 'deploy', 'far', '--peer', 'lab', '--remote-model', 'research/qwen');
    expect(model.spec).toEqual({ peer: { name: 'lab', model: 'research/qwen' } });
    expect(await user.json('model', 'rm', 'far')).toEqual({ deleted: ['far'] });
    expect((await user.weft('peer', 'ls')).stdout).toMatch(/^lab +(Unknown|Unavailable) +https:/m);
  });
});
