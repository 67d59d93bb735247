// Every route to a function, through a real appliance and a host's real proxy and worker. The guests are servers here.

import { createHash, randomBytes, randomUUID } from 'node:crypto';
import { once } from 'node:events';
import { createServer } from 'node:http';
import * as http2 from 'node:http2';
import { createServer as createTcpServer } from 'node:net';
import { PassThrough } from 'node:stream';
import { buffer, text } from 'node:stream/consumers';
import { connect as connectTls } from 'node:tls';
import { credentials, status as grpcStatus, Metadata } from '@grpc/grpc-js';
import { Agent, request } from 'undici';
import { beforeAll, describe, it } from 'vitest';
import { WebSocket, WebSocketServer } from 'ws';
import { signalProcess } from '../src/runtime/processes.js';
import { supervisedProcess } from '../src/runtime/supervisor.js';
import { startAppliance } from './support/appliance.js';
import { Echo, grpcEcho } from './support/grpc-echo.js';
import { suiteScope } from './support/scope.js';
import { addServingHost } from './support/serving-host.js';

const scope = suiteScope();
/** By the function's name: what makes the server of each replica. */
const servers = new Map();
let appliance;
let dispatcher;
let key;

beforeAll(async () => {
  appliance = await startAppliance(scope, { limits: { invocation: '4Mi' } });
  const boot = (guest) => servers.get(guest.launch.env.NAME)(guest);
  await addServingHost(scope, appliance, 'host-a', boot);
  await appliance.client.projects.put('other', { spec: {} });
  key = await newKey('app');
  dispatcher = new Agent({ connect: { ca: appliance.ca } });
  scope.defer(() => dispatcher.destroy());
});

async function newKey(name, spec = {}, project = 'acme') {
  return (await appliance.client.apiKeys(project).put(name, { spec })).status.key;
}

async function deployServer(name, server, spec = {}) {
  servers.set(name, server);
  const whole = { image: 'busybox', flavor: 'tiny', port: 80, env: { NAME: name }, scale: { concurrency: 8 }, ...spec };
  return (await appliance.client.functions('acme').put(name, { spec: whole })).status;
}
const deploy = (name, handler, spec?) => deployServer(name, () => handler, spec);
const warm = (expect, name) =>
  expect.poll(async () => (await appliance.client.functions('acme').get(name)).status.ready).toBe(1);

const call = (method, path, options?) => appliance.call(method, path, { token: key, ...options });
const open = (path, { headers, ...options } = {}) =>
  request(appliance.origin + path, { dispatcher, headers: { authorization: `Bearer ${key}`, ...headers }, ...options });
const sha = (bytes) => createHash('sha256').update(bytes).digest('hex');

/** Sends GETs on one connection, all at once. Each is a path, and more header lines. */
function pipeline(...calls) {
  const socket = connectTls({ host: appliance.address, port: 7443, ca: appliance.ca }).on('error', () => {});
  const head = ([path, more = '']) => `GET ${path} HTTP/1.1\r\nhost: x\r\nauthorization: Bearer ${key}\r\n${more}\r\n`;
  socket.write(calls.map(head).join(''));
  return socket;
}
const UPGRADE = 'connection: upgrade\r\nupgrade: h2c\r\n';

async function describeCall(incoming, outgoing) {
  const { method, url, headers } = incoming;
  const body = await text(incoming);
  outgoing.setHeader('content-type', 'application/json').end(JSON.stringify({ method, url, headers, body }));
}

describe.concurrent('passthrough', () => {
  it("passes a call on, cold and warm, without the caller's credentials or forgeries", async ({ expect }) => {
    const { id, version } = await deploy('mirror', describeCall);
    const headers = {
      cookie: 'a=b',
      'nvcf-sub': 'root',
      nvcf_sub: 'root',
      'weft-instance': 'x',
      'x-forwarded-for': '1.1.1.1',
      'x-own': 'kept',
    };
    for (const method of ['PUT', 'DELETE']) {
      const answer = await call(method, '/fn/acme/mirror/a%2Fb//c?q=1&q=%20', { raw: 'hello', headers });
      expect(answer.body).toMatchObject({ method, url: '/a%2Fb//c?q=1&q=%20', body: 'hello' });
      expect(answer.body.headers).toMatchObject({
        'x-own': 'kept',
        'nvcf-reqid': answer.headers['nvcf-reqid'],
        'nvcf-function-id': id,
        'nvcf-function-version-id': version,
      });
      expect(answer.text).not.toMatch(/authorization|weft_|cookie|root|1\.1\.1\.1|"weft-/);
      await warm(expect, 'mirror');
    }
    expect((await call('GET', '/fn/acme/mirror?x')).body.url).toBe('/?x');
    expect(await call('HEAD', '/fn/acme/mirror/')).toMatchObject({ status: 200, text: '' });
  });

  it("keeps an answer from running script, setting cookies or passing for Weft's own", async ({ expect }) => {
    const hostile = {
      'content-type': 'text/html',
      'set-cookie': 'session=stolen',
      'content-security-policy': 'sandbox allow-scripts allow-same-origin',
      'clear-site-data': '"*"',
      'weft-error': 'unavailable',
      'x-own': 'kept',
    };
    await deploy('hostile', (_, outgoing) => outgoing.writeHead(503, hostile).end('<script>steal()</script>'));
    const { status, headers } = await call('GET', '/fn/acme/hostile/');
    expect(status).toBe(503);
    expect(headers).toMatchObject({
      'content-security-policy': "sandbox; default-src 'none'",
      'x-content-type-options': 'nosniff',
      'x-own': 'kept',
    });
    for (const name of ['set-cookie', 'clear-site-data', 'weft-error']) expect(headers).not.toHaveProperty(name);
  });

  it('streams both ways at once, also from zero', async ({ expect }) => {
    await deploy('duplex', (incoming, outgoing) => incoming.pipe(outgoing));
    const input = new PassThrough();
    input.write('one');
    const { body } = await open('/fn/acme/duplex/', { method: 'POST', body: input });
    const chunks = body[Symbol.asyncIterator]();
    expect(`${(await chunks.next()).value}`).toBe('one');
    input.end('two');
    expect(`${(await chunks.next()).value}`).toBe('two');
    expect((await chunks.next()).done).toBe(true);
  });

  it('sends events as they come, cold and warm, and frees the only slot when the caller leaves', async ({ expect }) => {
    let ended = 0;
    const events = (_, outgoing) => {
      outgoing
        .on('close', () => ended++)
        .writeHead(200, { 'content-type': 'text/event-stream' })
        .write('data: 1\n\n');
    };
    const { id } = await deploy('events', events, { scale: { concurrency: 1 } });
    const paths = ['/fn/acme/events/', '/fn/acme/events/', `/v2/nvcf/pexec/functions/${id}`];
    for (const [index, path] of paths.entries()) {
      const { body } = await open(path, { method: 'POST', headers: { accept: 'text/event-stream' } });
      expect(`${await once(body, 'data')}`).toBe('data: 1\n\n');
      body.on('error', () => {}).destroy();
      await expect.poll(() => ended).toBe(index + 1);
      await warm(expect, 'events');
    }
  });

  it('stores a body that is larger than a NATS message, and streams one that is too large to store', async ({
    expect,
  }) => {
    const back = async (incoming, outgoing) => outgoing.end(await buffer(incoming));
    for (const [name, mebibytes] of [
      ['large', 3],
      ['larger', 5],
    ]) {
      await deploy(name, back);
      const body = randomBytes(mebibytes * 2 ** 20);
      const answer = await open(`/fn/acme/${name}/`, { method: 'POST', body });
      expect(sha(await buffer(answer.body))).toBe(sha(body));
    }
  });

  it('takes lines that end as CGI scripts end them, and no other sloppiness', async ({ expect }) => {
    const heads = {
      bare: 'Content-Type: text/plain\nContent-Length: 2',
      twice: 'Content-Length: 1\nTransfer-Encoding: chunked',
      control: 'X-Own: a\x01b',
    };
    const answer = (socket) =>
      socket
        .on('error', () => {})
        .once('data', (asked) => socket.end(`HTTP/1.1 200 OK\r\n${heads[/\/(\w*)/.exec(asked)[1]]}\n\nok`));
    await deployServer('sloppy', () => createTcpServer(answer));
    expect(await call('GET', '/fn/acme/sloppy/bare')).toMatchObject({ status: 200, text: 'ok' });
    for (const path of ['twice', 'control']) expect((await call('GET', `/fn/acme/sloppy/${path}`)).status).toBe(502);
  });

  it('aborts pipelined calls when the caller leaves, and outlives an upgrade among them', async ({ expect }) => {
    let running = 0;
    await deploy(
      'piped',
      (_, outgoing) => {
        running++;
        outgoing.on('close', () => running--).write('.');
      },
      { scale: { min: 1, concurrency: 8 } },
    );
    await warm(expect, 'piped');
    const path = '/fn/acme/piped/';
    const socket = pipeline([path], [path], [path]).resume();
    await expect.poll(() => running).toBe(3);
    socket.destroy();
    await expect.poll(() => running).toBe(0);
    await new Promise((resolve) => pipeline([path], [path, UPGRADE]).resume().on('close', resolve));
    await expect.poll(() => running).toBe(0);
  });

  it('gives a long answer to a call that asked for an upgrade in vain', async ({ expect }) => {
    await deploy('plain', (_, outgoing) => outgoing.end(`${'x'.repeat(300_000)}!`));
    expect(await text(pipeline(['/fn/acme/plain/', UPGRADE]))).toContain('x!');
  });

  it('keeps a file name in UTF-8, cold and warm, whenever the body comes', async ({ expect }) => {
    const line = 'content-disposition: attachment; filename="報告é.txt"\r\n';
    let guest;
    const answer = (socket) =>
      socket
        .on('error', () => {})
        .once('data', (asked) => {
          guest = socket;
          socket.write(`HTTP/1.1 200 OK\r\ncontent-length: 2\r\n${line}\r\n${asked.includes('/late') ? '' : 'ok'}`);
        });
    await deployServer('download', () => createTcpServer(answer));
    for (const path of ['cold', 'warm', 'late']) {
      const socket = pipeline([`/fn/acme/download/${path}`]);
      expect(`${await once(socket, 'data')}`).toContain(line);
      guest.end();
      socket.destroy();
      await warm(expect, 'download');
    }
  });

  it('shows an answer that broke off as broken', async ({ expect }) => {
    let cut;
    await deploy('broken', (incoming, outgoing) => {
      cut = () => incoming.socket.destroy();
      outgoing.write('half');
    });
    const { body } = await open('/fn/acme/broken/');
    cut();
    await expect(body.text()).rejects.toThrow();
  });

  it('opens a WebSocket from zero, and closes it when its key is revoked', async ({ expect }) => {
    await deployServer('socket', () => {
      const server = createServer();
      new WebSocketServer({ server }).on('connection', (socket, { url, headers }) => {
        socket.send(JSON.stringify({ url, authorization: headers.authorization ?? 'none' }));
        socket.on('message', (data) => socket.send(`${data}`.toUpperCase()));
      });
      return server;
    });
    const connect = (token) =>
      new WebSocket(`${appliance.origin.replace('https', 'wss')}/fn/acme/socket/room?n=1`, ['chat'], {
        ca: appliance.ca,
        headers: { authorization: `Bearer ${token}` },
      });
    const socket = connect(await newKey('socket'));
    expect(JSON.parse((await once(socket, 'message'))[0])).toEqual({ url: '/room?n=1', authorization: 'none' });
    expect(socket.protocol).toBe('chat');
    socket.send('hello');
    expect(`${(await once(socket, 'message'))[0]}`).toBe('HELLO');
    await Promise.all([once(socket, 'close'), appliance.client.apiKeys('acme').delete('socket')]);
    expect((await once(connect('wrong'), 'error'))[0].message).toMatch(/401/);
  });

  it('lets in only those who may, and hides a function from other projects', async ({ expect }) => {
    const { id } = await deploy('guarded', describeCall);
    const viewer = await appliance.issuer.sign({ sub: 'vera', groups: ['weft:project:acme:viewer'] });
    const member = await appliance.issuer.sign({ sub: 'mia\n€', groups: ['weft:project:acme:member'] });
    const cases = [
      ['', 401],
      ['weft_wrong', 401],
      [viewer, 403],
      [await newKey('narrow', { functions: ['mirror'] }), 403],
      [await newKey('stranger', {}, 'other'), 404],
      [member, 200],
    ];
    for (const [token, status] of cases) {
      expect((await call('POST', '/fn/acme/guarded/', { token })).status).toBe(status);
      const byId = await call('POST', `/v2/nvcf/pexec/functions/${id}`, { token });
      expect(byId.status).toBe(status);
      if (status === 404) expect(byId.text).not.toMatch(/acme|guarded/);
      if (status === 200) expect(byId.body.headers['nvcf-sub']).toBe('mia%0A%E2%82%AC');
    }
    expect((await call('GET', '/fn/acme/missing/')).headers['weft-error']).toBe('not_found');
  });

  it('limits the rate by caller and by function', async ({ expect }) => {
    await deploy('limited', describeCall, { rateLimit: '3-H', callerRateLimit: '2-H' });
    const second = await newKey('second');
    const answers = [];
    for (const token of [key, key, key, second, second])
      answers.push(await call('GET', '/fn/acme/limited/', { token }));
    expect(answers.map(({ status }) => status)).toEqual([200, 200, 429, 200, 429]);
    expect(answers[4].body.code).toBe('rate_limited');
    expect(Number(answers[4].headers['retry-after'])).toBeGreaterThan(3000);
  });

  it('never passes the concurrency in a burst from zero, and answers every call', async ({ expect }) => {
    const most = new Map();
    const server = ({ instance }) => {
      let now = 0;
      return (incoming, outgoing) => {
        most.set(instance, Math.max(most.get(instance) ?? 0, ++now));
        setTimeout(() => {
          now--;
          outgoing.end(incoming.url);
        }, 30);
      };
    };
    await deployServer('burst', server, { scale: { max: 3, concurrency: 2 } });
    const paths = Array.from({ length: 60 }, (_, n) => `/${n}`);
    expect(await Promise.all(paths.map(async (path) => (await call('GET', `/fn/acme/burst${path}`)).text))).toEqual(
      paths,
    );
    expect(most.size).toBeLessThanOrEqual(3);
    expect(Math.max(...most.values())).toBeLessThanOrEqual(2);
  });

  it('fails no call while a new version rolls out, and then refuses the old one by name', async ({ expect }) => {
    const server =
      ({ launch }) =>
      (_, outgoing) =>
        outgoing.end(launch.command[0]);
    const { id, version } = await deployServer('rolling', server, { command: ['one'] });
    const pinned = () => call('POST', `/v2/nvcf/pexec/functions/${id}/versions/${version}`);
    expect((await pinned()).text).toBe('one');
    const seen = [];
    const keepCalling = async () => {
      while (seen.length < 20 || seen.slice(-20).some((said) => said === 'one'))
        seen.push((await call('GET', '/fn/acme/rolling/')).text);
    };
    await Promise.all([keepCalling(), keepCalling(), deployServer('rolling', server, { command: ['two'] })]);
    expect(seen.filter((said) => said !== 'one' && said !== 'two')).toEqual([]);
    await expect.poll(async () => (await pinned()).body?.code).toBe('version_gone');
  });
});

describe.concurrent("NVIDIA Cloud Functions' routes", () => {
  it('deliver to the path, raw or wrapped', async ({ expect }) => {
    const { id } = await deploy('nvcf', describeCall, { path: '/run' });
    const raw = await call('POST', `/v2/nvcf/pexec/functions/${id}`, { raw: 'as it is' });
    expect(raw).toMatchObject({
      status: 200,
      headers: { 'nvcf-status': 'fulfilled' },
      body: { method: 'POST', url: '/run', body: 'as it is' },
    });
    const wrapped = await call('POST', `/v2/nvcf/exec/functions/${id}`, { body: { requestBody: { n: 1 } } });
    expect(wrapped.body).toMatchObject({
      reqId: wrapped.headers['nvcf-reqid'],
      status: 'fulfilled',
      response: { url: '/run', body: '{"n":1}' },
    });
    const exact = String.raw`{"seed": 12345678901234567890, "t": [1.0, "}\",\\"], "requestBody": 2}`;
    const whole = String.raw`{"requestBody": 0, "request\u0042ody" : ${exact} , "x": "requestBody"}`;
    expect((await call('POST', `/v2/nvcf/exec/functions/${id}`, { raw: whole })).body.response.body).toBe(exact);
  });

  it('answer 202 at the poll time, cold and warm, and keep the result for the project alone', async ({ expect }) => {
    const held = [];
    const { id } = await deploy('slow', (incoming, outgoing) =>
      held.push({ id: incoming.headers['nvcf-reqid'], outgoing }),
    );
    const stranger = await newKey('collector', {}, 'other');
    const narrow = await newKey('narrow-collector', { functions: ['mirror'] });
    const now = { 'nvcf-poll-seconds': '0' };
    for (const [round, seconds] of ['0', '1'].entries()) {
      const accepted = await call('POST', `/v2/nvcf/pexec/functions/${id}`, {
        headers: { 'nvcf-poll-seconds': seconds },
      });
      expect(accepted).toMatchObject({ status: 202, headers: { 'nvcf-status': 'in-progress' } });
      const reqId = accepted.headers['nvcf-reqid'];
      await expect.poll(() => held[round]?.id).toBe(reqId);
      expect(await call('GET', `/v2/nvcf/exec/status/${reqId}`, { headers: now })).toMatchObject({
        status: 202,
        body: { reqId, status: 'in-progress' },
      });
      held[round].outgoing.end('12345678901234567890');
      expect(await call('GET', `/v2/nvcf/pexec/status/${reqId}`)).toMatchObject({
        status: 200,
        text: '12345678901234567890',
      });
      expect((await call('GET', `/v2/nvcf/exec/status/${reqId}`)).text).toContain('"response":12345678901234567890}');
      for (const token of [stranger, narrow])
        expect((await call('GET', `/v2/nvcf/pexec/status/${reqId}`, { token })).status).toBe(404);
      await warm(expect, 'slow');
    }
    expect(held).toHaveLength(2);
  });

  it('run a call whose id the caller chose once, however often it is sent', async ({ expect }) => {
    let runs = 0;
    const { id } = await deploy('named', (_, outgoing) => outgoing.end(`run ${++runs}`));
    const headers = { 'weft-request-id': randomUUID() };
    expect((await call('POST', '/fn/acme/named/', { headers })).text).toBe('run 1');
    expect((await call('POST', `/v2/nvcf/pexec/functions/${id}`, { headers })).text).toBe('run 1');
    expect((await call('GET', `/v2/nvcf/pexec/status/${headers['weft-request-id']}`)).text).toBe('run 1');
  });

  it("keep the status of a function's error, as a problem", async ({ expect }) => {
    const { id } = await deploy('failing', (_, outgoing) => outgoing.writeHead(418).end('{"error": "no coffee"}'));
    expect(await call('POST', `/v2/nvcf/pexec/functions/${id}`)).toMatchObject({
      status: 418,
      headers: { 'nvcf-status': 'errored', 'content-type': 'application/problem+json' },
      body: { status: 418, detail: 'no coffee' },
    });
  });

  it('refuse bad input, and name the cause', async ({ expect }) => {
    const { id } = await deploy('strict', describeCall);
    const cases = [
      ['POST', `pexec/functions/${id}`, { headers: { 'nvcf-poll-seconds': '3601' } }, 400, /NVCF-POLL-SECONDS/],
      ['POST', `pexec/functions/${id}`, { headers: { 'weft-request-id': 'a.>' } }, 400, /UUID/],
      ['POST', `pexec/functions/${id}`, { raw: Buffer.alloc(5 * 2 ** 20) }, 413, /4Mi/],
      ['POST', `exec/functions/${id}`, { raw: '{' }, 400, /JSON/],
      ['POST', `exec/functions/${id}`, { body: {} }, 400, /requestBody/],
      ['POST', `pexec/functions/${id}/versions/${randomUUID()}`, {}, 404, /no version/],
      ['POST', `pexec/functions/${randomUUID()}`, {}, 404, /no function/],
      ['GET', `pexec/functions/${id}`, {}, 405, /POST/],
      ['GET', `pexec/status/${randomUUID()}`, {}, 404, /no stored call/],
    ];
    for (const [method, path, options, status, detail] of cases)
      expect((await call(method, `/v2/nvcf/${path}`, options)).body).toMatchObject({
        status,
        detail: expect.stringMatching(detail),
      });
    expect((await appliance.client.functions('acme').get('strict')).status.replicas).toBe(0);
  });
});

describe('gRPC', () => {
  it('carries unary and streaming calls, statuses, trailers and cancellation', async ({ expect }) => {
    const calls = [];
    const { id } = await deployServer('grpc', () => grpcEcho(calls), { protocol: 'grpc', scale: { concurrency: 1 } });
    const client = new Echo(`${appliance.address}:7443`, credentials.createSsl(Buffer.from(appliance.ca)), {
      'grpc.ssl_target_name_override': 'api.weft.internal',
      'grpc.enable_http_proxy': 0,
    });
    scope.defer(() => client.close());
    const metadata = (more?) =>
      Metadata.fromHttp2Headers({ authorization: `Bearer ${key}`, 'function-id': id, 'x-own': 'kept', ...more });
    const unary = async (text, more?) => {
      let answer;
      const started = client.once({ text }, metadata(more), (_, message) => {
        answer = message?.text;
      });
      const [{ code, details, metadata: trailers }] = await once(started, 'status');
      return { answer, code, details, trailers: trailers.getMap() };
    };
    const first = await unary('hello');
    expect(first).toMatchObject({ answer: 'hello', code: grpcStatus.OK });
    expect(first.trailers).toEqual({ 'x-length': '5' });
    expect(calls[0].metadata).toMatchObject({ 'x-own': 'kept', 'nvcf-function-id': id });
    expect(calls[0].metadata).not.toHaveProperty('authorization');
    expect((await unary('x'.repeat(3 * 2 ** 20))).answer).toHaveLength(3 * 2 ** 20);
    expect(await unary('fail now')).toMatchObject({ code: grpcStatus.OUT_OF_RANGE, details: 'fail now' });
    expect((await unary('hello', { authorization: 'Bearer wrong' })).code).toBe(grpcStatus.UNAUTHENTICATED);
    expect((await unary('hello', { 'function-id': randomUUID() })).code).toBe(grpcStatus.NOT_FOUND);

    // The function refuses it at its first bytes. The calls below need the only slot.
    expect((await unary('x'.repeat(8e6))).code).toBe(grpcStatus.RESOURCE_EXHAUSTED);

    const chat = client.chat(metadata()).on('error', () => {});
    chat.write({ text: 'one' });
    expect(await once(chat, 'data')).toEqual([{ text: 'ONE' }]);
    chat.cancel();
    await expect.poll(() => calls.at(-1).over).toBe(true);
    expect(await client.spell({ text: 'abc' }, metadata()).toArray()).toEqual([
      { text: 'a' },
      { text: 'b' },
      { text: 'c' },
    ]);
    expect((await call('GET', '/fn/acme/grpc/')).body.detail).toMatch(/protocol grpc/);
  });

  it('is all that HTTP/2 is for: another request is refused and closed, even if it never ends', async ({ expect }) => {
    const session = http2.connect(appliance.origin, { ca: appliance.ca });
    scope.defer(() => session.destroy());
    const stream = session.request({ ':method': 'POST', ':path': '/' });
    stream.write('half');
    let said = '';
    await once(
      stream.on('data', (chunk) => {
        said += chunk;
      }),
      'close',
    );
    expect(JSON.parse(said).detail).toMatch(/gRPC only/);
  });
});

describe('without NATS', () => {
  it('the API and warm calls go on, and a cold call waits at the gateway', async ({ expect, onTestFinished }) => {
    const { id } = await deploy('steady', describeCall, { scale: { min: 1 } });
    await warm(expect, 'steady');
    const nats = await supervisedProcess(appliance.dir, 'nats');
    signalProcess(nats, 'SIGSTOP');
    onTestFinished(() => signalProcess(nats, 'SIGCONT'));
    expect((await call('GET', '/fn/acme/steady/')).status).toBe(200);
    expect((await call('POST', `/v2/nvcf/pexec/functions/${id}`)).status).toBe(200);
    await deploy('unbuffered', describeCall);
    const named = call('POST', '/fn/acme/unbuffered/', { headers: { 'weft-request-id': randomUUID() } });
    expect((await call('POST', '/fn/acme/unbuffered/', { raw: 'held' })).body.body).toBe('held');
    expect(await named).toMatchObject({ status: 503, headers: { 'retry-after': '1' } });
  });
});
