import { execFileSync } from 'node:child_process';
import { existsSync, mkdirSync, readdirSync, readFileSync, statSync, truncateSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { gzipSync } from 'node:zlib';
import { describe, expect, it, vi } from 'vitest';
import { checkArchive } from '../src/oci/archive.js';
import {
  archiveOf,
  entriesOf,
  importRequest,
  inspectDisk,
  layer,
  openCache,
  sha256,
  writeLayout,
} from './support/oci.js';
import { programs } from './support/programs.js';
import { suiteScope, tempDir, testScope } from './support/scope.js';

const files = suiteScope();
const image = (content, more = {}) => ({ layers: [layer([{ name: 'a', content }])], ...more });
const archive = (content, more = {}) => archiveOf(files, image(content, more));

/** A request whose archive comes only after `open`. */
function gated(bytes, more = {}) {
  let open;
  const opened = new Promise((resolve) => {
    open = resolve;
  });
  const openBlob = vi.fn(async function* () {
    await opened;
    yield bytes;
  });
  return { ...importRequest(bytes, { openBlob, ...more }), open };
}

describe('an archive', () => {
  async function check(bytes) {
    const file = join(tempDir(files), 'image.tar');
    writeFileSync(file, bytes);
    await checkArchive(file, new AbortController().signal);
  }

  const hex = (digit) => digit.repeat(64);
  const config = { name: `${hex('c')}.json`, content: '{"os":"linux","architecture":"amd64","config":{"Cmd":["x"]}}' };
  const saved = (...images) => ({ name: 'manifest.json', content: JSON.stringify(images) });
  const layout = () => writeLayout(tempDir(files), image('hello', { config: { Cmd: ['x'] } }));

  it.each([
    ['an OCI layout', () => layer(entriesOf(layout(), './'))],
    [
      "skopeo's docker-archive",
      async () => {
        const home = tempDir(files);
        const env = { PATH: process.env.PATH, HOME: home, _CONTAINERS_ROOTLESS_UID: '65534' };
        const places = [`oci:${layout()}`, `docker-archive:${home}/a.tar:app:1`];
        execFileSync((await programs()).skopeo, ['--insecure-policy', 'copy', ...places], { env });
        return readFileSync(`${home}/a.tar`);
      },
    ],
    [
      'an old docker save, with a repeated layer',
      () =>
        layer([
          { name: `${hex('1')}/layer.tar`, type: 'symlink', linkname: `../${hex('2')}/layer.tar` },
          { name: `${hex('2')}/layer.tar`, content: image('hello').layers[0] },
          config,
          saved({ Config: config.name, Layers: [`${hex('2')}/layer.tar`, `${hex('1')}/layer.tar`] }),
        ]),
    ],
    [
      'a docker save since Docker 25',
      () => {
        const blob = (bytes) => `blobs/${sha256(bytes).replace(':', '/')}`;
        const manifest = saved({ Config: blob(config.content), Layers: image('hello').layers.map(blob) });
        return layer([...entriesOf(layout()), { ...config, name: blob(config.content) }, manifest]);
      },
    ],
  ])('may be %s', async (_, make) => {
    const bytes = await make();
    await check(bytes);
    const root = await (await openCache(testScope())).acquire(importRequest(bytes));
    expect(root.config).toEqual({ entrypoint: [], cmd: ['x'], env: [], user: '', workdir: '' });
    expect((await inspectDisk(root.disk)).read('a')).toBe('hello');
  });

  const outside = () => {
    const path = join(tempDir(files), 'layer.tar');
    writeFileSync(path, image('of the host').layers[0]);
    return path;
  };
  it.each([
    ['is empty', () => Buffer.alloc(0), 'neither'],
    ['is a plain file system', () => layer([{ name: 'etc/passwd' }]), 'docker export'],
    ['is compressed', () => gzipSync(archive('a')), 'Decompress'],
    ['is cut short', () => archive('a').subarray(0, 700), 'damaged'],
    ['is for another architecture', () => archive('a', { architecture: 'arm64' }), 'linux/arm64'],
    ['holds two images', () => layer([saved({ Config: 'a' }, { Config: 'b' })]), '2 images'],
    ["names a host's file", () => layer([config, saved({ Config: config.name, Layers: [outside()] })]), 'lacks'],
    [
      "links to a host's file",
      () => {
        const name = `${hex('1')}/layer.tar`;
        const link = { name, type: 'symlink', linkname: outside() };
        return layer([config, link, saved({ Config: config.name, Layers: [name] })]);
      },
      'lacks',
    ],
  ])('is refused if it %s', async (_, make, why) => {
    await expect(check(make())).rejects.toMatchObject({ code: 'invalid', message: expect.stringContaining(why) });
  });
});

describe('the image cache', () => {
  it('builds once for many, tells each of progress, and goes on when the first leaves', async () => {
    const cache = await openCache(testScope());
    const leaving = new AbortController();
    const first = gated(archive('a'), { signal: leaving.signal });
    const others = [1, 2].map(() => gated(archive('a'), { onProgress: vi.fn() }));
    const left = cache.acquire(first);
    const waiting = Promise.all(others.map((request) => cache.acquire(request)));
    leaving.abort(new Error('left'));
    await expect(left).rejects.toThrow('left');
    first.open();
    const [one, two] = await waiting;
    expect(one.disk).toBe(two.disk);
    for (const { openBlob, onProgress } of others) {
      expect(openBlob).not.toHaveBeenCalled();
      expect(onProgress).toHaveBeenCalledWith('unpacking layer 1 of 1');
    }
  });

  it('stops a build when all have left, and leaves nothing behind', async () => {
    const dir = tempDir(files);
    const cache = await openCache(testScope(), { dir });
    const leaving = new AbortController();
    const request = gated(archive('a'), { signal: leaving.signal });
    const left = cache.acquire(request);
    await expect.poll(() => request.openBlob.mock.calls.length).toBe(1);
    leaving.abort();
    await expect(left).rejects.toThrow();
    await expect.poll(() => readdirSync(dir, { recursive: true })).toEqual(['work']);
    expect(request.openBlob.mock.calls[0][0].aborted).toBe(true);
    await cache.acquire(importRequest(archive('a')));
  });

  it.each(['checking layer 1 of 1', 'unpacking layer 1 of 1'])('can be stopped while %s', async (step) => {
    const dir = tempDir(files);
    const cache = await openCache(testScope(), { dir });
    const onProgress = (text) => text === step && setImmediate(() => cache.stop());
    const request = importRequest(archive(Buffer.alloc(2 ** 23)), { onProgress });
    await expect(cache.acquire(request)).rejects.toMatchObject({ code: 'unavailable' });
    expect(readdirSync(dir, { recursive: true })).toEqual(['work']);
  });

  it('takes no room that is promised to guests, even for images in use', async () => {
    const cache = await openCache(testScope(), { limitBytes: 1000 });
    await expect(cache.acquire(importRequest(archive('a')))).rejects.toThrow('no room for the image');
  });

  it('runs two builds at a time for one project', async () => {
    const cache = await openCache(testScope());
    const requests = ['a', 'b', 'c'].map((content) => gated(archive(content), { onProgress: vi.fn() }));
    const all = Promise.all(requests.map((request) => cache.acquire(request)));
    await expect.poll(() => requests.map(({ openBlob }) => openBlob.mock.calls.length)).toEqual([1, 1, 0]);
    expect(requests[2].onProgress).toHaveBeenCalledWith('waiting for other images');
    for (const request of requests) request.open();
    await all;
  });

  it("gives nothing to a project that names another's digest", async () => {
    const cache = await openCache(testScope());
    const owner = importRequest(archive('private'));
    await cache.acquire(owner);
    const other = importRequest(archive('its own'), { project: 'other' });
    other.source.digest = owner.source.digest;
    expect(cache.has(other.source)).toBe(false);
    await expect(cache.acquire(other)).rejects.toThrow('does not match its digest');
  });

  it("passes on the blob store's error, to the request that met it", async () => {
    const cache = await openCache(testScope());
    const error = new Error('the store is down');
    const failing = importRequest(archive('a'), { openBlob: () => ({ [Symbol.asyncIterator]: () => ({ next }) }) });
    const next = () => Promise.reject(error);
    const results = await Promise.allSettled([cache.acquire(failing), cache.acquire(importRequest(archive('a')))]);
    expect(results[0].reason).toBe(error);
    expect(results[1].status).toBe('fulfilled');
  });

  it('evicts the least recently used, but none that is held or in use', async () => {
    const [a, b, c, d] = ['a', 'b', 'c', 'd'].map((content) => importRequest(archive(content)));
    const size = statSync((await (await openCache(testScope())).acquire(a)).disk).size;
    let inUse = [];
    const cache = await openCache(testScope(), { maxBytes: 2 * size, inUse: () => inUse });
    const cached = () => [a, b, c, d].map(({ source }) => cache.has(source));
    for (const request of [a, b, a]) (await cache.acquire(request)).release();
    const held = await cache.acquire(c);
    expect(cached()).toEqual([true, false, true, false]);
    inUse = [a.source];
    await cache.acquire(d);
    expect(cached()).toEqual([true, false, true, true]);
    held.release();
    await cache.evict();
    expect(cached()).toEqual([true, false, false, true]);
    expect(existsSync(held.disk)).toBe(false);
  });

  it('keeps whole entries over a restart, and clears the rest', async () => {
    const dir = tempDir(files);
    const [whole, damaged] = ['a', 'b'].map((content) => importRequest(archive(content)));
    const before = await openCache(testScope(), { dir });
    await before.acquire(whole);
    truncateSync((await before.acquire(damaged)).disk, 10);
    await before.stop();
    mkdirSync(join(dir, 'work/leftover'));
    const after = await openCache(testScope(), { dir });
    expect([after.has(whole.source), after.has(damaged.source)]).toEqual([true, false]);
    expect(readdirSync(join(dir, 'work'))).toEqual([]);
  });

  it('refuses before it fetches, if the image is too large or the disk lacks room', async () => {
    const request = gated(archive('a'));
    request.source.blob.bytes = 2 ** 51;
    await expect((await openCache(testScope())).acquire(request)).rejects.toMatchObject({ code: 'invalid' });
    await expect((await openCache(testScope(), { maxImageBytes: 2 ** 52 })).acquire(request)).rejects.toThrow(
      'no room',
    );
    expect(request.openBlob).not.toHaveBeenCalled();
  });
});
