import { randomBytes, randomUUID } from 'node:crypto';
import { once } from 'node:events';
import { createServer as httpServer } from 'node:http';
import { constants, createServer as http2Server } from 'node:http2';
import { request as httpsRequest } from 'node:https';
import { connect, createServer as tcpServer } from 'node:net';
import { PassThrough, Readable } from 'node:stream';
import { buffer, text } from 'node:stream/consumers';
import { Registry } from 'prom-client';
import { beforeAll, describe, test } from 'vitest';
import { Transport } from '../src/client/transport.js';
import { startServing } from '../src/node-daemon/serving.js';
import { VERSION_HEADER } from '../src/resources/invocation.js';
import { wire } from '../src/rpc/proxy-wire.js';
import { listen } from '../src/runtime/listen.js';
import { Teardown } from '../src/runtime/teardown.js';
import { pause } from '../src/runtime/waiting.js';
import { freshAddress, quietLog } from './support/scope.js';
import { ServerGuests } from './support/serving-host.js';
import { credentialFrom, warmKeys, warmSite } from './support/warm-site.js';

const NOTHING = Buffer.alloc(0);
let pki;
beforeAll(async () => {
  pki = await warmKeys();
});

function scenario(name, run, options?) {
  test.concurrent(name, async ({ expect, onTestFinished }) => {
    const scope = new Teardown();
    onTestFinished(() => scope.stop());
    const site = warmSite(scope, pki, options);
    const { signal } = scope;
    const ask = async (gateway, more?, body = NOTHING, until = signal) =>
      text((await gateway.request(site.call(more), body, until)).body);
    await run({ ...site, expect, scope, signal, ask });
  });
}

const says = (word) => (_, response) => response.end(word);
const echo = (request, response) => request.pipe(response);
const flowing = (content) => ({ stream: Readable.from([Buffer.from(content)]), length: undefined });
const codeOf = (promise) => promise.then(() => 'no error').catch(({ code }) => code);

/** Keeps each call to /hold open, and answers others with `word`. */
function holder(word = 'done') {
  const held = [];
  const guest = (request, response) => (request.url === '/hold' ? held.push(response) : response.end(word));
  return Object.assign(guest, { held });
}

describe('a call', () => {
  scenario('arrives as it was made, with the version, and its answer comes back', async (site) => {
    const { expect, gateway, replica, call, signal, version, ask } = site;
    await replica(async (request, response) => {
      const { method, url, headers } = request;
      response.writeHead(418, ['x-two', 'a', 'x-two', 'é', wire.outcome, 'full']);
      response.end(Buffer.from(JSON.stringify({ method, url, headers, body: await text(request) })));
    });
    const warm = gateway();
    const headers = ['host', 'api.example', VERSION_HEADER, 'mine', wire.ask, 'ping'];
    const answer = await warm.request(
      call({ method: 'PUT', path: '/a/../b?c=%20', headers }),
      Buffer.from('hi'),
      signal,
    );
    expect(answer.status).toBe(418);
    expect(answer.headers.slice(0, 5)).toEqual(['x-two', 'a', 'x-two', 'é', 'date']);
    expect(JSON.parse(await text(answer.body))).toEqual({
      method: 'PUT',
      url: '/a/../b?c=%20',
      body: 'hi',
      headers: { host: 'api.example', [VERSION_HEADER]: version, connection: 'close', 'content-length': '2' },
    });
    const sized = { ...flowing('abc'), length: 3 };
    expect(JSON.parse(await ask(warm, { path: undefined }, sized))).toMatchObject({
      url: '/own',
      body: 'abc',
      headers: { 'content-length': '3' },
    });
    expect(await ask(warm, { method: 'HEAD' })).toBe('');
    expect(await codeOf(ask(warm, { headers: ['bad name', '1'] }))).toBe('bad_request');
    expect(warm.isWarm(call())).toBe(true);
  });

  scenario('streams both ways at once, and the replica may speak first', async ({ expect, ...site }) => {
    await site.replica((request, response) => {
      response.write('first');
      request.pipe(response);
    });
    const warm = site.gateway();
    const stream = new PassThrough();
    const { body } = await warm.request(site.call(), { stream, length: undefined }, site.signal);
    const chunks = body.setEncoding('utf8')[Symbol.asyncIterator]();
    expect((await chunks.next()).value).toBe('first');
    stream.write('second');
    expect((await chunks.next()).value).toBe('second');
    stream.end();
    expect((await chunks.next()).done).toBe(true);
    const large = randomBytes(4 << 20);
    const answer = await warm.request(site.call(), large, site.signal);
    expect((await buffer(answer.body)).subarray(5).equals(large)).toBe(true);
  });

  scenario('is held back at the replica by a reader that is slow', async ({ expect, ...site }) => {
    const chunk = Buffer.alloc(1 << 16);
    let sent = 0;
    await site.replica((_, response) => {
      const read = () => {
        sent += chunk.length;
        endless.push(chunk);
      };
      const endless = new Readable({ read });
      endless.pipe(response);
    });
    const { body } = await site.gateway().request(site.call(), NOTHING, site.signal);
    for (let before = -1; before !== sent && sent < 2 ** 28; await pause(200)) before = sent;
    expect(sent).toBeLessThan(2 ** 27);
    const stalledAt = sent;
    for await (const _ of body) if (sent > stalledAt) break;
  });

  for (const way of ['request', 'upgrade', 'openStream'])
    scenario(
      `frees its slot after the timeout if the caller does not read (${way})`,
      async ({ expect, ...site }) => {
        const large = Buffer.alloc(32 << 20);
        const server =
          way === 'openStream'
            ? http2Server().on('stream', (stream) => {
                stream.on('error', () => {}).respond();
                stream.end(large);
              })
            : httpServer((_, response) => response.end(large)).on('upgrade', (_, socket) => {
                socket
                  .on('error', () => {})
                  .write('HTTP/1.1 101 OK\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n');
                socket.write(large);
              });
        await site.replica(server, { timeoutMs: 1000 });
        const warm = site.gateway();
        const start = () => warm[way](site.call(), ...(way === 'request' ? [NOTHING] : []), site.signal);
        await start();
        await expect(start()).resolves.toBeDefined();
      },
      { protocol: way === 'openStream' ? 'grpc' : 'http' },
    );

  scenario(
    'is served by a server that closes to end its answer, or closes unannounced',
    async ({ expect, ...site }) => {
      const answers = ['HTTP/1.0 200 OK\r\n\r\nok', 'HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok'];
      let calls = 0;
      await site.replica(
        tcpServer((socket) => socket.on('error', () => {}).once('data', () => socket.end(answers[calls++ % 2]))),
      );
      const warm = site.gateway();
      for (let round = 0; round < 20; round++) expect(await site.ask(warm)).toBe('ok');
    },
  );

  scenario('fails, and is not repeated, if the replica breaks off or stays silent', async ({ expect, ...site }) => {
    const seen = [];
    const guest = ({ url, socket }, response) => {
      seen.push(url);
      if (url === '/drop') socket.destroy();
      if (url === '/garble') socket.end('nonsense\r\n\r\n');
      if (url === '/half') response.write('half', () => socket.destroy());
      if (url === '/stall') response.write('half');
    };
    const host = await site.replica(guest, { timeoutMs: 1500, concurrency: 5 });
    const warm = site.gateway();
    const paths = ['/drop', '/garble', '/half', '/silent', '/stall'];
    const codes = await Promise.all(paths.map((path) => codeOf(site.ask(warm, { path }))));
    expect(codes).toEqual(paths.map((path) => (path === '/silent' ? 'function_timeout' : 'function_failed')));
    expect(seen.sort()).toEqual(paths);
    await expect.poll(() => host.load().inFlight).toBe(0);
  });

  scenario(
    'gets a stated result whatever a replica answers, and the next call is served',
    async ({ expect, ...site }) => {
      const answers = [
        ['101 Switching\r\nconnection: upgrade\r\nupgrade: x\r\n\r\n', 'function_failed'],
        ['099 Low\r\n\r\n', 'function_failed'],
        ['103 Hints\r\n\r\nHTTP/1.1 999 High\r\n\r\nok', 'ok'],
        ['304 Same\r\ncontent-length: 5\r\n\r\n', ''],
        ['200 OK\r\ncontent-length: 5\r\n\r\nok', 'function_failed'],
        ['200 OK\r\ncontent-length: 2\r\n\r\nok and more', expect.stringMatching(/^(ok|function_failed)$/)],
        ['200 OK\r\ncontent-length: 2\r\ntransfer-encoding: chunked\r\n\r\n0\r\n\r\n', 'function_failed'],
        ['200 OK\r\ntransfer-encoding: chunked\r\n\r\n2\r\nok\r\nnonsense', 'function_failed'],
        [`200 OK\r\nx-long: ${'x'.repeat(70_000)}\r\n\r\n`, 'function_failed'],
        ['200 OK\r\ncontent-length: 2\r\ncontent-disposition: é\r\n\r\nok', 'ok'],
        ['200 OK\r\n\r\nok', 'ok'],
      ];
      let next;
      await site.replica(
        tcpServer((socket) => socket.on('error', () => {}).once('data', () => socket.end(`HTTP/1.1 ${next}`))),
      );
      const warm = site.gateway();
      for (const [answer, result] of answers) {
        next = answer;
        expect(await site.ask(warm).catch(({ code }) => code), answer.slice(0, 80)).toEqual(result);
      }
    },
  );

  scenario('gets an answer that comes before its body was read', async ({ expect, ...site }) => {
    await site.replica(
      tcpServer((socket) =>
        socket
          .on('error', () => {})
          .once('data', () =>
            socket.write('HTTP/1.1 413 Too Large\r\ncontent-length: 2\r\n\r\nno', () => socket.destroy()),
          ),
      ),
    );
    const warm = site.gateway();
    const large = Buffer.alloc(8 << 20);
    const stream = Readable.from([large, large, large]);
    for (const body of [large, { stream, length: undefined }, large]) expect(await site.ask(warm, {}, body)).toBe('no');
    await expect.poll(() => stream.readableEnded).toBe(true);
  });

  scenario(
    'over gRPC gets a status from a replica that speaks something else',
    async ({ expect, ...site }) => {
      await site.replica(says('HTTP/1.1'));
      const stream = await site.gateway().openStream(site.call(), site.signal);
      expect((await once(stream.end(), 'response'))[0]['grpc-status']).toBe('14');
    },
    { protocol: 'grpc' },
  );

  scenario('is aborted and frees its slot when the caller leaves, streaming or not', async ({ expect, ...site }) => {
    const guest = holder();
    await site.replica(guest);
    const warm = site.gateway();
    for (const way of ['before the answer', 'during the answer', 'by dropping the answer', 'during the upload']) {
      const leaving = new AbortController();
      const stream = new PassThrough();
      const body = way === 'during the upload' ? { stream, length: undefined } : NOTHING;
      const answer = warm.request(site.call({ path: '/hold' }), body, leaving.signal);
      const outcome = answer.then((each) => text(each.body)).catch(() => 'failed');
      await expect.poll(() => guest.held.length).toBe(1);
      const response = guest.held.pop();
      const closed = once(response, 'close');
      if (!['before the answer', 'during the upload'].includes(way)) await Promise.all([response.write('.'), answer]);
      if (way === 'by dropping the answer') (await answer).body.destroy();
      else if (way === 'during the upload') stream.destroy();
      else leaving.abort();
      await closed;
      expect(await outcome, way).toBe('failed');
      expect(await site.ask(warm), way).toBe('done');
    }
  });

  scenario('can be upgraded, and holds its slot until the socket closes', async ({ expect, ...site }) => {
    const server = httpServer().on('upgrade', ({ url, headers }, socket) => {
      socket.on('error', () => {});
      if (url === '/no') return socket.end('HTTP/1.1 403 Forbidden\r\n\r\nnot you');
      socket.write(`HTTP/1.1 101 OK\r\nconnection: upgrade\r\nupgrade: ${headers.upgrade}\r\nx-a: b\r\n\r\nhello `);
      return socket.pipe(socket);
    });
    const host = await site.replica(server);
    const { headers, socket } = await site.gateway().upgrade(site.call({ method: 'GET' }), site.signal);
    expect(headers).toEqual(['x-a', 'b']);
    const other = site.gateway('b');
    const declined = other.upgrade(site.call({ method: 'GET', path: '/no' }), site.signal);
    await expect.poll(() => other.waiting()).toHaveLength(1);
    expect(await text(socket.end('again'))).toBe('hello again');
    expect((await declined).status).toBe(403);
    expect(await text((await declined).body)).toBe('not you');
    await expect.poll(() => host.load().inFlight).toBe(0);
  });

  scenario(
    'over gRPC keeps its trailers, an answer of trailers only, and its cancellation',
    async ({ expect, ...site }) => {
      const closed = [];
      const server = http2Server().on('stream', (stream, headers) => {
        const path = headers[':path'];
        stream.on('error', () => {}).on('close', () => closed.push(path));
        if (path === '/refuse') return stream.respond({ 'grpc-status': '5' }, { endStream: true });
        stream.respond({ 'x-version': headers[VERSION_HEADER] }, { waitForTrailers: true });
        stream.on('wantTrailers', () => stream.sendTrailers({ 'grpc-status': '0', 'x-last': headers['x-first'] }));
        if (path.startsWith('/grpc.health')) return stream.end(Buffer.from([0, 0, 0, 0, 2, 8, 1]));
        if (path === '/crash') return stream.write('.', () => stream.session.destroy());
        return path === '/early' ? stream.end('early') : stream.pipe(stream);
      });
      const host = await site.replica(server, { serve: { healthPath: '/grpc.health.v1.Health/Check' } });
      const warm = site.gateway();
      const run = async (path, act?) => {
        const stream = await warm.openStream(site.call({ path, headers: ['x-first', '1'] }), site.signal);
        const seen = { body: '' };
        stream.on('response', (headers) => Object.assign(seen, { headers }));
        stream.on('trailers', (trailers) => Object.assign(seen, { trailers }));
        stream.on('data', (chunk) => Object.assign(seen, { body: seen.body + chunk }));
        act?.(stream);
        await new Promise((resolve) => stream.on('close', resolve));
        return seen;
      };
      const large = 'x'.repeat(1 << 20);
      const whole = await run('/echo', (stream) => stream.end(large));
      expect(whole.body === large).toBe(true);
      expect(whole).toMatchObject({
        headers: { 'x-version': site.version },
        trailers: { 'grpc-status': '0', 'x-last': '1' },
      });
      expect(await run('/early')).toMatchObject({ body: 'early', trailers: { 'grpc-status': '0' } });
      expect(await run('/refuse')).toEqual({ body: '', headers: expect.objectContaining({ 'grpc-status': '5' }) });
      const crash = await run('/crash');
      expect({ ...crash.headers, ...crash.trailers }['grpc-status']).toBe('14');
      await run('/cancel', (stream) => stream.once('data', () => stream.close(constants.NGHTTP2_CANCEL)).write('.'));
      await expect.poll(() => closed).toContain('/cancel');
      await expect.poll(() => host.load().inFlight).toBe(0);
    },
    { protocol: 'grpc' },
  );
});

describe('routing', () => {
  scenario('tells a call that waits for one version when another has replaced it', async ({ expect, ...site }) => {
    const warm = site.gateway();
    const outcome = codeOf(site.ask(warm, { version: site.version }));
    await expect.poll(() => warm.waiting()).toHaveLength(1);
    site.put('pools', site.pool, { current: { version: randomUUID(), protocol: 'http' } });
    expect(await outcome).toBe('version_gone');
  });

  scenario(
    'prefers the own DC, spills into another that is allowed, and honours a version',
    async ({ expect, ask, ...site }) => {
      const near = holder('near');
      const version = randomUUID();
      await site.replica(near);
      await site.replica(says('far'), { az: 'b', version });
      await site.replica(says('forbidden'), { az: 'c' });
      const warm = site.gateway();
      expect([await ask(warm), await ask(warm, { version })]).toEqual(['near', 'far']);
      expect(await ask(site.gateway('c'))).not.toBe('forbidden');
      const held = ask(site.gateway(), { path: '/hold', version: site.version });
      await expect.poll(() => near.held.length).toBe(1);
      expect(await ask(warm, {}, flowing('once'))).toBe('far');
      near.held[0].end();
      await held;
      expect(warm.isWarm(site.call({ version: randomUUID() }))).toBe(false);
    },
    { azs: ['a', 'b'] },
  );

  scenario('never exceeds concurrency under three gateways and the buffer, and starves none', async (site) => {
    const { expect, ask } = site;
    let running = 0;
    let most = 0;
    const guest = async (request, response) => {
      most = Math.max(most, ++running);
      const [body] = await Promise.all([text(request), pause(2)]);
      running--;
      response.end(body);
    };
    const { replicas, instance, load } = await site.replica(guest, { concurrency: 2 });
    const served = { a: 0, b: 0, c: 0, buffer: 0 };
    const done = () => Object.values(served).every((count) => count >= 15);
    // As the worker does: it offers a slot, and takes one only later, when a call has come.
    let invited = false;
    const offers = setInterval(() => {
      invited ||= replicas.open()[0].free > 0;
    }, 5);
    site.scope.defer(() => clearInterval(offers));
    replicas.changed.listen(async () => {
      const slot = invited && !done() && replicas.take(instance, 'buffer');
      if (!slot) return;
      invited = false;
      await text(await slot.send(site.call(), Readable.from(['x']), 1, site.signal));
      served.buffer++;
      slot.release();
    });
    const callers = ['a', 'b', 'c'].flatMap((dc) => {
      const warm = site.gateway(dc);
      return [Buffer.from, Buffer.from, flowing, flowing].map(async (make) => {
        for (; !done(); served[dc]++) expect(await ask(warm, {}, make(dc))).toBe(dc);
      });
    });
    await Promise.all(callers);
    expect(most).toBeLessThanOrEqual(2);
    await expect.poll(() => load().inFlight).toBe(0);
  });

  scenario('lets callers wait in order, within a bound, as demand', async ({ expect, ask, ...site }) => {
    const warm = site.gateway('a', { waitingCalls: 3 });
    let grew = 0;
    warm.grew.listen(() => grew++);
    expect(await warm.request(site.call(), NOTHING, site.signal, true)).toBeUndefined();
    const leaving = new AbortController();
    const left = codeOf(ask(warm, {}, NOTHING, leaving.signal));
    const calls = ['/1', '/2'].map((path) => ask(warm, { path }));
    expect(await codeOf(ask(warm))).toBe('queue_full');
    leaving.abort();
    await left;
    expect([grew, warm.waiting()]).toEqual([3, [{ pool: site.pool, dc: 'a', calls: 2 }]]);
    let order = 0;
    const host = await site.replica((_, response) => response.end(String(++order)));
    expect(await Promise.all(calls)).toEqual(['1', '2']);
    host.unroute();
    expect(await codeOf(ask(site.gateway('a', { wait: '1s' })))).toBe('no_replica');
    const orphan = codeOf(ask(warm));
    site.put('pools', site.pool, undefined);
    expect([await orphan, warm.waiting()]).toEqual(['not_found', []]);
  });

  scenario('is not delayed by a replica that hangs, and then avoids it', async ({ expect, ask, ...site }) => {
    let hung = 0;
    await site.replica(() => hung++);
    await site.replica(says('well'), { az: 'b' });
    const warm = site.gateway();
    const leaving = new AbortController();
    const stuck = codeOf(ask(warm, {}, NOTHING, leaving.signal));
    await expect.poll(() => hung).toBe(1);
    expect(await Promise.all([ask(warm), ask(warm), pause(1100)])).toEqual(['well', 'well', undefined]);
    leaving.abort();
    await stuck;
    expect([await ask(warm), hung]).toEqual(['well', 1]);
  });

  scenario('goes round a host that is down, has another key, or lacks the replica', async ({ expect, ...site }) => {
    await (await site.replica(says('down'))).stop();
    (await site.replica(says('another key'))).listHost({ keyHash: '0'.repeat(64) });
    (await site.replica(says('gone'))).drain();
    const good = await site.replica(echo, { az: 'b' });
    for (const make of [Buffer.from, flowing]) expect(await site.ask(site.gateway(), {}, make('body'))).toBe('body');
    good.drain();
    expect(await site.gateway().request(site.call(), NOTHING, site.signal, true)).toBeUndefined();
  });

  scenario('gives up the calls on a host that freezes, and uses it again once it thaws', async (site) => {
    const { expect, ask } = site;
    const host = await site.replica(says('near'), { concurrency: 5 });
    await site.replica(says('far'), { az: 'b' });
    let frozen = false;
    const relay = tcpServer((outer) => {
      const inner = connect(host.endpoint.port, host.endpoint.address);
      const pass = (from, to) =>
        from
          .on('data', (chunk) => frozen || to.write(chunk))
          .on('error', () => {})
          .on('close', () => to.destroy());
      pass(outer, inner);
      pass(inner, outer);
    });
    site.scope.add(await listen(relay, 'a relay', { ...host.endpoint, port: 7448 }));
    host.listHost({ port: 7448 });
    const warm = site.gateway('a', { hostTimeout: '2s' });
    expect(await ask(warm)).toBe('near');
    await pause(50);
    frozen = true;
    // The first is on a connection that was open, and so may have been seen.
    expect(await Promise.all([codeOf(ask(warm)), ask(warm)])).toEqual(['host_unreachable', 'far']);
    frozen = false;
    await expect.poll(() => ask(warm)).toBe('near');
  });
});

describe('a host', () => {
  scenario('starts although the port of its proxy is taken, and then offers none', async ({ expect, scope }) => {
    const endpoint = { address: freshAddress(), port: 7447 };
    scope.add(await listen(tcpServer(), 'a squatter', endpoint));
    const transport = new Transport({ servers: [`https://${endpoint.address}:7443`] });
    scope.defer(() => transport.close());
    const source = scope.add(new ServerGuests(says('')));
    const options = { source, endpoint, tls: pki.tls, transport, log: quietLog, metrics: new Registry() };
    expect(scope.add(await startServing(options)).proxyPort).toBeUndefined();
  });

  scenario('answers agents only, also after its certificate is renewed', async ({ expect, ...site }) => {
    const host = await site.replica(says('ok'));
    const ping = (credential) =>
      new Promise((resolve) => {
        const { address, port } = host.endpoint;
        const options = { host: address, port, ca: pki.hostsCa.cert, checkServerIdentity: () => undefined };
        httpsRequest({ ...options, ...credential, agent: false, headers: { [wire.ask]: 'ping' } }, (answer) =>
          resolve(answer.resume().socket.getPeerCertificate().subject.CN),
        )
          .on('error', () => resolve('refused'))
          .end();
      });
    Object.assign(host.tls, await credentialFrom(pki.hostsCa, 'renewed')).renewed.notify();
    const { cert, key } = pki.tls;
    expect(await ping({ cert, key })).toBe('renewed');
    expect(await ping({})).toBe('refused');
    expect(await ping(await credentialFrom(pki.hostsCa, 'another-host'))).toBe('refused');
  });

  scenario('opens a replica once it is healthy, and closes it while it is not', async ({ expect, ...site }) => {
    let status = 503;
    let proceed;
    const beforeFirstCall = () => new Promise((resolve) => (proceed = resolve));
    const options = { serve: { healthPath: '/health' }, unready: true, checkEveryMs: 30, source: { beforeFirstCall } };
    const host = await site.replica((_, response) => response.writeHead(status).end(), options);
    await expect.poll(() => host.health().reason).toBe('the health check /health answered 503');
    status = 200;
    await expect.poll(() => proceed).toBeDefined();
    expect(host.replicas.open()).toEqual([]);
    proceed();
    await expect.poll(() => host.health().ready).toBe(true);
    status = 500;
    await expect.poll(host.health).toMatchObject({ ready: false, reason: expect.stringContaining('500') });
    expect(host.replicas.take(host.instance, 'buffer')).toBeUndefined();
    status = 204;
    expect(await site.ask(site.gateway())).toBe('');
  });

  scenario('does not fail a server that is too busy for health checks, only one that hangs', async (site) => {
    const { expect } = site;
    const held = [];
    const guest = (request, response) =>
      request.url === '/hold' || held.length > 0 ? held.push(response) : response.end();
    const host = await site.replica(guest, { serve: { healthPath: '/', healthTimeoutMs: 200 }, checkEveryMs: 30 });
    const answer = site.ask(site.gateway(), { path: '/hold' });
    await expect.poll(() => held.length).toBeGreaterThan(5);
    expect(host.health().ready).toBe(true);
    held[0].end();
    await answer;
    await expect.poll(() => host.health().reason).toContain('no answer');
  });

  scenario('counts idle time from the end of an answer, and drains before a stop', async ({ expect, ...site }) => {
    const guest = holder();
    const host = await site.replica(guest, { concurrency: 2 });
    const warm = site.gateway();
    const hold = async () => {
      const answer = site.ask(warm, { path: '/hold' });
      await expect.poll(() => guest.held.length).toBe(1);
      guest.held[0].write('whole ');
      return () => guest.held.pop().end('answer') && answer;
    };
    let finish = await hold();
    await pause(100);
    expect(host.load()).toMatchObject({ inFlight: 1, stored: 0, idleMs: 0 });
    const endedAt = performance.now();
    await finish();
    await expect.poll(() => host.load().idleMs).toBeGreaterThan(0);
    expect(host.load().idleMs).toBeLessThanOrEqual(performance.now() - endedAt);

    finish = await hold();
    host.drain();
    expect(await warm.request(site.call(), NOTHING, site.signal, true)).toBeUndefined();
    expect(host.health().phase).toBe('running');
    expect(await finish()).toBe('whole answer');
    await expect.poll(() => host.health().phase).toBe('removed');
  });

  scenario('stops a replica whose drain time is over', async ({ expect, ...site }) => {
    const guest = holder();
    const host = await site.replica(guest, { drainMs: 100 });
    const outcome = codeOf(site.ask(site.gateway(), { path: '/hold' }));
    await expect.poll(() => guest.held.length).toBe(1);
    host.drain();
    expect(await outcome).toBe('function_failed');
  });

  scenario("sends nothing to an address that is no longer the replica's", async ({ expect, ...site }) => {
    let calls = 0;
    const { replicas, instance, guests } = await site.replica(() => calls++);
    const answer = replicas.take(instance, 'buffer').send(site.call(), Readable.from([]), 0, site.signal);
    guests.replicas = () => [];
    expect([await codeOf(answer), calls]).toEqual(['function_failed', 0]);
  });
});
