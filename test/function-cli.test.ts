import { writeFileSync } from 'node:fs';
import { createServer } from 'node:https';
import { join } from 'node:path';
import { Readable } from 'node:stream';
import { buffer } from 'node:stream/consumers';
import { beforeAll, describe, expect, it } from 'vitest';
import { specToDeploy } from '../src/cli/commands/function-spec.js';
import { rolloutOf } from '../src/cli/commands/functions.js';
import { WeftClient } from '../src/client/index.js';
import { clusterCertificateOptions } from '../src/gateway/tls-listeners.js';
import { WeftError } from '../src/resources/errors.js';
import { listen } from '../src/runtime/listen.js';
import { startAppliance } from './support/appliance.js';
import { launch, newUser, TINY, WEFT } from './support/cli.js';
import { suiteScope } from './support/scope.js';
import { addHost } from './support/scripted-host.js';

const scope = suiteScope();
let appliance;
let nextPort = 7600;

beforeAll(async () => {
  appliance = await startAppliance(scope);
  await addHost(scope, appliance, 'host-a');
});

function userOf(servers) {
  const user = newUser(scope, { env: { WEFT_TOKEN: appliance.adminToken, WEFT_CONFIG: 'client.yaml' } });
  writeFileSync(join(user.home, 'ca.pem'), appliance.ca);
  writeFileSync(
    join(user.home, 'client.yaml'),
    JSON.stringify({ version: 1, servers, caFile: 'ca.pem', project: 'acme' }),
  );
  return user;
}

/** A gateway that answers as it is told to. Without `answer`, nothing listens. */
async function gateway(answer?) {
  const endpoint = { address: appliance.address, port: nextPort++ };
  const calls = [];
  const server = createServer(clusterCertificateOptions(appliance.pki.tls), async (request, response) => {
    const { method, url, headers } = request;
    const body = await buffer(request);
    calls.push({ method, url, headers, body: String(body), response });
    answer(response, body);
  });
  if (answer) scope.add(await listen(server, 'a scripted gateway', endpoint));
  return { url: `https://${endpoint.address}:${endpoint.port}`, calls };
}

function functionsAt(...gateways) {
  const client = new WeftClient({ servers: gateways.map(({ url }) => url), ca: appliance.ca, token: 'token' });
  scope.defer(() => client.close());
  return client.functions('acme');
}

const echo = (response, body) => response.end(body);
const admitted = { 'weft-request-id': 'id' };
const refuse = (code, headers?) => (response) => {
  const problem = new WeftError(code, 'refused').toProblem();
  response.writeHead(problem.status, { 'weft-error': code, ...headers }).end(JSON.stringify(problem));
};

describe('invoke', () => {
  it.each([
    ['nothing listens', undefined, 'whole', 200],
    ['nothing listens', undefined, 'streamed', 200],
    ['it has no quorum', refuse('no_quorum'), 'whole', 200],
    ['it has no quorum', refuse('no_quorum'), 'streamed', 'no_quorum'],
    ['it gives up on a stored call', refuse('unavailable', admitted), 'whole', 'unavailable'],
    ['the rate is too high', refuse('rate_limited'), 'whole', 'rate_limited'],
    ['the replica died', refuse('function_failed', admitted), 'whole', 'function_failed'],
    ['the connection breaks', (response) => response.destroy(), 'whole', 'maybe_applied'],
    ['the function says 503', (response) => response.writeHead(503).end('{"code":"unavailable"}'), 'whole', 503],
  ])('at a gateway where %s, moves on only if the call did not arrive (%#)', async (_, answer, kind, expected) => {
    const [first, second] = [await gateway(answer), await gateway(echo)];
    const body = kind === 'whole' ? 'hi' : Readable.from([Buffer.from('hi')]);
    const result = await functionsAt(first, second)
      .invoke('f', { body })
      .catch((error) => error);
    expect(result.code ?? result.status).toBe(expected);
    expect(first.calls).toHaveLength(answer ? 1 : 0);
    expect(second.calls).toMatchObject(expected === 200 ? [{ method: 'POST', url: '/fn/acme/f/', body: 'hi' }] : []);
  });

  it('streams the answer, and says so when it breaks off', async () => {
    const only = await gateway((response) => response.write('first'));
    const answer = await functionsAt(only).invoke('f');
    const chunks = answer.body[Symbol.asyncIterator]();
    expect(String((await chunks.next()).value)).toBe('first');
    only.calls[0].response.destroy();
    await expect(chunks.next()).rejects.toMatchObject({ code: 'function_failed' });
  });

  it('waits until it is aborted', async () => {
    const stop = new AbortController();
    const functions = functionsAt(await gateway(() => stop.abort(new Error('enough'))));
    await expect(functions.invoke('f', { signal: stop.signal })).rejects.toThrow('enough');
  });

  it('encodes the path, and keeps it and the token where they belong', async () => {
    const only = await gateway(echo);
    const functions = functionsAt(only);
    const bad = [
      { path: '/../g/' },
      { path: 'a/%2E%2e' },
      { headers: { Authorization: 'x' } },
      { headers: { a: '\n' } },
    ];
    for (const options of bad) await expect(functions.invoke('f', options)).rejects.toMatchObject({ code: 'invalid' });
    await functions.invoke('f', { path: 'a b/é%20?to=../x' });
    expect(only.calls).toMatchObject([{ method: 'GET', url: '/fn/acme/f/a%20b/%C3%A9%20?to=../x' }]);
  });
});

describe('what deploy writes', () => {
  const token = { name: 's', key: 'a', env: 'TOKEN' };
  const first = { image: 'busybox', flavor: 'tiny', port: 80, env: { A: '1', B: '2' }, max: 3, snapshot: true };
  const old = specToDeploy(undefined, { ...first, secret: [token], rateLimit: '1-S', az: ['a', 'b'] }, ['httpd']);

  it.each([
    [{}, {}],
    [
      { image: 'other', min: 1 },
      { image: 'other', scale: { ...old.scale, min: 1 } },
    ],
    [
      { env: { B: '', C: '3' }, az: ['c'] },
      { env: { A: '1', B: '', C: '3' }, azs: ['c'] },
    ],
    [{ secret: [{ ...token, key: 'b' }] }, { secrets: [{ ...token, key: 'b' }] }],
    [{ secret: [{ ...token, env: 'MORE' }] }, { secrets: [token, { ...token, env: 'MORE' }] }],
    [
      { snapshot: false, unset: ['rateLimit', 'env.A', 'env.GONE'] },
      { snapshot: undefined, rateLimit: undefined, env: { B: '2' } },
    ],
    [
      { unset: ['scale.max', 'env'], env: { C: '3' } },
      { scale: { ...old.scale, max: undefined }, env: { C: '3' } },
    ],
  ])('changes only what %j gives', (options, changes) => {
    expect(specToDeploy(old, options, [])).toEqual({ ...old, ...changes });
  });

  it('names what is missing or wrong', () => {
    expect(() => specToDeploy(undefined, { image: 'busybox' }, [])).toThrow('--flavor, --port: must be given');
    for (const field of ['ratelimit', 'scale.most', 'port.x'])
      expect(() => specToDeploy(old, { unset: [field] }, [])).toThrow('has no field');
    expect(() => specToDeploy(old, { min: 4 }, [])).toThrow('scale.max');
  });
});

describe('what --wait makes of a status', () => {
  const at = (states, status = {}, generation = 2) => ({
    name: 'f',
    generation,
    spec: { scale: { min: 1 } },
    status: {
      ...{ id: 'id', observedGeneration: generation, phase: 'Ready', ready: 1, ...status },
      versions: states.map((state, index) => ({ state, number: 2 - index })),
    },
  });

  it.each([
    [at(['RollingOut', 'Serving']), 'waiting', 'version 2'],
    [at(['Serving', 'Retired']), 'done', 'version 2'],
    [at(['Serving'], { phase: 'Starting', ready: 0, reason: 'no room' }), 'waiting', 'no room'],
    [at(['Serving'], { phase: 'Failing', ready: 0, reason: 'exit 1' }), 'failed', 'exit 1'],
    [at(['Failed', 'Serving'], { reason: 'exit 1' }), 'failed', 'exit 1\n  version 1 still'],
    [at(['Serving'], {}, 3), 'failed', 'changed again'],
  ])('case %#', (now, state, text) => {
    expect(rolloutOf(at([]), now)).toEqual({ state, text: expect.stringContaining(text) });
  });
});

describe.concurrent('the CLI', () => {
  it('prints an API key and nothing else, and revokes it', async () => {
    const { weft } = userOf([appliance.origin]);
    const { stdout } = await weft('api-key', 'create', 'shop', '--function', 'f', '--ttl', '30d');
    expect(stdout).toMatch(/^weft_\w{64}\n$/);
    const { spec } = await appliance.client.apiKeys('acme').get('shop');
    expect(spec.functions).toEqual(['f']);
    expect(Math.round((Date.parse(spec.expiresAt) - Date.now()) / 86_400_000)).toBe(30);
    expect((await weft('api-key', 'revoke', 'shop')).code).toBe(0);
    expect((await appliance.call('GET', '/whoami', { token: stdout.trim() })).status).toBe(401);
  });

  it("pipes a body through as it is, and fails on the function's own error", async () => {
    const only = await gateway((response, body) => response.writeHead(500).end(body));
    const { home, env } = userOf([only.url]);
    const args = ['function', 'invoke', 'f', '/run?a=1', '-X', 'put', '-H', 'Content-Type: text/plain', '-d', '@-'];
    const run = launch(scope, [...WEFT, ...args], { cwd: home, env, stdio: 'pipe' });
    run.child.stdin.end('\x1b[31mred');
    expect(await run.done).toMatchObject({
      code: 1,
      stdout: '\x1b[31mred',
      stderr: expect.stringContaining('f answered 500'),
    });
    expect(only.calls).toMatchObject([
      { method: 'PUT', url: '/fn/acme/f/run?a=1', headers: { 'content-type': 'text/plain' } },
    ]);
  });

  it('deploys a function, changes it, and lists its versions', async () => {
    const { weft, json } = userOf([appliance.origin]);
    const { stderr } = await weft(
      'function',
      'deploy',
      'web',
      ...TINY,
      '--port',
      '80',
      '--max',
      '2',
      '--',
      'httpd',
      '-f',
    );
    expect(stderr).toContain(`${appliance.origin}/fn/acme/web/`);
    const { spec } = await json('function', 'deploy', 'web', '--port', '81');
    expect(spec).toMatchObject({ port: 81, scale: { max: 2 }, command: ['httpd', '-f'] });
    expect((await weft('function', 'versions', 'web')).stdout).toMatch(/^2 .* busybox /m);
  });
});
