import { spawnSync } from 'node:child_process';
import { createHash, randomBytes } from 'node:crypto';
import { once } from 'node:events';
import { connect as connectPlainly } from 'node:net';
import { buffer } from 'node:stream/consumers';
import { connect } from 'node:tls';
import fc from 'fast-check';
import { describe, expect, it } from 'vitest';
import { FrameWriter, readFrames } from '../src/gateway/socket-frames.js';
import { listenTls } from '../src/gateway/tls-listeners.js';
import { listenTlsOnThread } from '../src/gateway/tls-thread.js';
import { createAuthority, createKey, issueCertificate } from '../src/runtime/certificates.js';
import { pause } from '../src/runtime/waiting.js';
import { freshAddress, testScope } from './support/scope.js';

const MiB = 2 ** 20;
const port = 7443;
const digest = (bytes) => createHash('sha256').update(bytes).digest('hex');
const closed = (socket) => new Promise((resolve) => (socket.closed ? resolve() : socket.once('close', resolve)));

it('frames come out as they went in, whatever their sizes', () => {
  const piece = fc.tuple(
    fc.constantFrom('a', 'é', '😀'),
    fc.constantFrom(0, 1, 900, 30_000, 65_525, 65_526),
    fc.boolean(),
  );
  const frame = fc.tuple(
    fc.constantFrom('data', 'open', 'drained'),
    fc.maxSafeNat(),
    fc.array(piece, { maxLength: 2 }),
  );
  const holds = (frames) => {
    const got = [];
    const take = (kind, id, payload) => got.push([kind, id, digest(payload)]);
    const writer = new FrameWriter({ postMessage: (batch) => readFrames(batch, take) });
    const sent = frames.map(([kind, number, pieces]) => {
      const texts = pieces.map(([letter, count]) => letter.repeat(count));
      const chunks = texts.map((text, at) => ({ chunk: pieces[at][2] ? text : Buffer.from(text) }));
      expect(writer.send(kind, number % 2 ** 48, chunks)).toBe(Buffer.byteLength(texts.join('')));
      return [kind, number % 2 ** 48, digest(texts.join(''))];
    });
    writer.flush();
    expect(got).toEqual(sent);
  };
  fc.assert(fc.property(fc.array(frame, { maxLength: 12 }), holds), { seed: 1, numRuns: 40 });
});

describe.each([
  ['on its own thread', listenTlsOnThread],
  ["on the agent's thread", listenTls],
])('TLS %s', (_, listen) => {
  async function start(handshakeMs = 30_000) {
    const address = freshAddress();
    const authority = await createAuthority('test');
    const issue = async (name, key = createKey()) => ({
      key,
      cert: await issueCertificate(authority, { name, altNames: [address], publicKey: key }),
    });
    const taken = [];
    const settings = { addresses: [address], port, handshakeMs, cluster: await issue('first') };
    const listeners = testScope().add(await listen(settings, (socket) => taken.push(socket.on('error', () => {}))));
    const open = async (options) => {
      const client = connect({ host: address, port, ca: authority.cert, ...options }).on('error', () => {});
      await once(client, 'secureConnect');
      await expect.poll(() => taken.length, { interval: 5 }).toBe(1);
      return { client, server: taken.pop() };
    };
    return { address, settings, listeners, issue, open };
  }

  it('carries bytes both ways to their end, and passes on how a connection ends', async () => {
    const { open } = await start();
    const bytes = randomBytes(8 * MiB);
    const echo = await open({ ALPNProtocols: ['h2'] });
    expect(echo.server).toMatchObject({ alpnProtocol: 'h2', localPort: port, remoteAddress: echo.client.localAddress });
    let left = bytes.length;
    echo.server.pipe(echo.server).on('data', ({ length }) => {
      left -= length;
      if (left === 0) echo.server.destroySoon();
    });
    echo.client.write(bytes);
    expect(digest(await buffer(echo.client))).toBe(digest(bytes));
    await closed(echo.server);

    const half = await open();
    half.client.end('last words');
    expect(String(await buffer(half.server))).toBe('last words');
    await closed(half.client.resume());

    const cut = await open();
    cut.server.write('a refusal', () => cut.server.destroy());
    expect(String(await buffer(cut.client))).toBe('a refusal');

    const gone = await open();
    gone.client.destroy();
    await closed(gone.server.resume());

    const idle = await open();
    await once(idle.server.setTimeout(20), 'timeout');
  });

  it('holds a writer back while the other end does not read', async () => {
    const { client, server } = await (await start()).open();
    const piece = Buffer.alloc(16 * 1024);
    const fill = async (from) => {
      let bytes = 0;
      for (let moves = true; moves && bytes < 64 * MiB; bytes += piece.length)
        moves = from.write(piece) || (await Promise.race([once(from, 'drain'), pause(300)]));
      return bytes;
    };
    const [up, down] = await Promise.all([fill(client), fill(server)]);
    expect(Math.max(up, down)).toBeLessThan(64 * MiB);
    const got = { up: 0, down: 0 };
    server.on('data', ({ length }) => (got.up += length));
    client.on('data', ({ length }) => (got.down += length));
    await expect.poll(() => got).toEqual({ up, down });
  });

  it('renews its certificate, says why it cannot listen, and closes all when it stops', async () => {
    const { settings, listeners, issue, open } = await start();
    await expect(listen(settings, () => {})).rejects.toThrow('the port is in use');
    const { client, server } = await open();
    listeners.renew(await issue('second'));
    await expect.poll(async () => (await open()).client.getPeerCertificate().subject.CN).toBe('second');
    await new Promise((resolve) => server.write('the last answer', resolve));
    await listeners.stop();
    expect(String(await buffer(client))).toBe('the last answer');
    await closed(server);
  });

  it('shakes no hands while the agent hangs, and does again afterwards', async () => {
    const { address } = await start();
    // Tries until a handshake stays unanswered. This thread is blocked meanwhile.
    const script = `(function again() {
      const socket = require('tls').connect({ host: '${address}', port: ${port}, rejectUnauthorized: false });
      const timer = setTimeout(() => process.exit(7), 1000);
      socket.on('secureConnect', () => (clearTimeout(timer), socket.destroy(), setTimeout(again, 300)));
    })()`;
    expect(spawnSync(process.execPath, ['-e', script], { timeout: 20_000 }).status).toBe(7);
    await once(
      connect({ host: address, port, rejectUnauthorized: false }).on('error', () => {}),
      'secureConnect',
    );
  });

  it('drops a caller who never shakes hands', async () => {
    const { address } = await start(100);
    expect(await buffer(connectPlainly(port, address))).toHaveLength(0);
  });
});
