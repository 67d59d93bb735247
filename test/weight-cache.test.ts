import { execFileSync } from 'node:child_process';
import { randomBytes } from 'node:crypto';
import { readdirSync, readFileSync, statSync, utimesSync } from 'node:fs';
import { join } from 'node:path';
import { beforeAll, describe, expect, test } from 'vitest';
import { allowanceOf } from '../src/control/images.js';
import { Preparations } from '../src/node-daemon/preparations.js';
import { GiB, MiB } from '../src/resources/quantity.js';
import { Outbound } from '../src/runtime/outbound.js';
import { makeBlankDisk } from '../src/weights/blank-disk.js';
import { WeightCache } from '../src/weights/weight-cache.js';
import { eventually } from './support/eventually.js';
import { programs } from './support/programs.js';
import { suiteScope, tempDir } from './support/scope.js';
import { sendFile, sha256Of, startWeightsServer } from './support/weights-server.js';

const scope = suiteScope();
const never = new AbortController().signal;
let server, tools;

beforeAll(async () => {
  [server, tools] = await Promise.all([startWeightsServer(scope), programs()]);
});

const keyOf = (set, project = 'a') => `${project.repeat(20)}-${String(set).padStart(20, '0')}`;
const debugfs = (disk, command) =>
  execFileSync(tools.debugfs, ['-R', command, disk], { maxBuffer: 64 * MiB, stdio: 'pipe' });
const contentOf = (disk, path) => sha256Of(debugfs(disk, `cat "/${path}"`));

function served(name, bytes, handle?) {
  const { url, sha256 } = server.add(name, randomBytes(bytes), handle);
  return { path: name, url, bytes, checksum: `sha256:${sha256}`, allowed: allowanceOf(server.registry) };
}

function expectOn(disk, ...files) {
  for (const { path, checksum } of files) expect(`sha256:${contentOf(disk, path)}`, path).toBe(checksum);
}

async function openCache({ dir = tempDir(scope), ...options } = {}) {
  const used = new Set();
  const all = { tools, outbound: new Outbound(), maxBytes: GiB, inUse: () => used, ...options };
  const cache = scope.add(await WeightCache.open(dir, all));
  const get = (key, files, more?) => cache.acquire({ key, files, onProgress: () => {}, signal: never, ...more });
  return { cache, dir, used, get };
}

/** Sends the first `bytes` of what the first request asks for, and then calls `after`. */
function firstOnly(bytes, after, later = sendFile) {
  let asked = 0;
  return (request, response, data) => {
    if (asked++ > 0) return later(request, response, data);
    response.writeHead(200, { 'content-length': data.length }).write(data.subarray(0, bytes), () => after(response));
  };
}

const rangesOf = (name) => server.downloadsOf(name).map(({ range }) => range);

describe.concurrent("a host's weights", () => {
  test('are one disk that anyone can read, and that holds each file once', async () => {
    const { cache, dir, get } = await openCache();
    const big = served('big', 3 * MiB + 17);
    const config = Buffer.from('{}\n');
    const files = [
      big,
      { ...served('odd', 4096), path: 'a folder/deeper/-é (1).bin' },
      { ...served('empty', 0), path: 'lost+found' },
      { ...big, path: 'again' },
    ];
    const inGit = {
      ...big,
      ...server.add('config', config),
      path: 'config.json',
      bytes: 3,
      checksum: 'git:0967ef424bce6791893e9a57bb952f80fd536e93',
    };
    const disk = await get(keyOf(1), [...files, inGit]);
    expectOn(disk, ...files);
    expect(contentOf(disk, 'config.json')).toBe(sha256Of(config));
    expect(String(debugfs(disk, 'ls -p "/a folder/deeper"'))).toMatch(/040555\/0\/0\/\.\/.*100444\/0\/0\/-é/s);
    expect(rangesOf('big')).toHaveLength(1);
    expect(readdirSync(join(dir, keyOf(1))).sort()).toEqual(['weights.img', 'weights.json']);
    expect(readFileSync(join(dir, keyOf(1), 'weights.json'), 'utf8')).not.toContain(server.origin);
    expect(cache.held()).toEqual([keyOf(1)]);
    await cache.stop();
    expect(await (await openCache({ dir })).get(keyOf(1), [])).toBe(disk);
  });

  test('can have a file of hundreds of GiB beside hundreds of small ones', async () => {
    const disk = join(tempDir(scope), 'disk');
    const small = Array.from({ length: 511 }, (_, index) => ({
      path: `${'d'.repeat(200)}${index % 40}/${'n'.repeat(250)}${index}`,
      bytes: 1,
    }));
    const [runs] = await makeBlankDisk(disk, [{ path: 'huge', bytes: 300 * GiB }, ...small], tools, never);
    expect(runs.reduce((sum, [, bytes]) => sum + bytes, 0)).toBe(300 * GiB);
    expect(statSync(disk).blocks * 512).toBeLessThan(GiB);
  });

  test('are fetched once for a project, whatever sets they are in, and again for another project', async () => {
    const { get } = await openCache();
    const [shared, own, added] = [served('shared', 2 * MiB), served('own', 10), served('added', 10)];
    const disks = await Promise.all([get(keyOf(1), [shared]), get(keyOf(1), [shared]), get(keyOf(2), [own, shared])]);
    for (const disk of disks) expectOn(disk, shared);
    expectOn(await get(keyOf(3), [added, own, shared]), added, own, shared);
    expect(['shared', 'own', 'added'].map((name) => rangesOf(name).length)).toEqual([1, 1, 1]);
    const guessed = { ...shared, url: `${server.origin}/files/nothing` };
    await expect(get(keyOf(1, 'b'), [guessed])).rejects.toThrow(/was not found/);
  });

  test('resume after a break, after a stall, and from a server that ignores ranges', async () => {
    const { get } = await openCache({ idleMs: 1000 });
    const cut = (response) => response.socket.end();
    const files = [
      served('broken', 2 * MiB, firstOnly(1_200_000, cut)),
      served(
        'stalled',
        2 * MiB,
        firstOnly(5000, () => {}),
      ),
      served(
        'rangeless',
        2 * MiB,
        firstOnly(1_200_000, cut, (_, response, data) => response.end(data)),
      ),
    ];
    // On a loaded machine an honest answer may pass for a stall too. A host then tries again.
    await eventually(() => get(keyOf(1), files), expect.any(String));
    expectOn(await get(keyOf(1), []), ...files);
    for (const name of ['broken', 'stalled']) expect(rangesOf(name).at(-1)).toMatch(/^bytes=[1-9]\d*-2097151$/);
  });

  test('tell their progress, and resume after a restart, also into another set', async () => {
    const { cache, dir, get } = await openCache();
    const file = served(
      'slow',
      4 * MiB,
      firstOnly(2.5 * MiB, () => {}),
    );
    const told = [];
    const first = get(keyOf(1), [file], { onProgress: (text) => told.push(text) }).catch((error) => error);
    await eventually(() => told.at(-1), expect.stringMatching(/^fetching weights: [56]\d% of 4Mi$/));
    expect(cache.held()).toEqual([]);
    await cache.stop();
    expect(await first).toMatchObject({ code: 'unavailable' });
    const next = await openCache({ dir });
    expectOn(await next.get(keyOf(2), [file]), file);
    expectOn(await next.get(keyOf(1), [file]), file);
    expect(rangesOf('slow')).toEqual(['bytes=0-4194303', expect.stringMatching(/^bytes=2\d{6}-/)]);
  });

  test('with a wrong checksum or size fail for good, and are not fetched again at once', async () => {
    const { cache, get } = await openCache();
    const right = served('right', 1000);
    const wrong = { ...right, url: served('wrong', 1000).url };
    for (const set of [1, 1, 2]) {
      const failure = { code: 'invalid', message: expect.stringMatching(/^weights: "right" has the wrong checksum/) };
      await expect(get(keyOf(set), [wrong])).rejects.toMatchObject(failure);
    }
    expect([rangesOf('wrong').length, cache.held()]).toEqual([1, []]);
    expectOn(await get(keyOf(1), [right]), right);
    const chunked = (_, response, data) => response.write(data, () => response.end());
    for (const [index, [bytes, handle]] of [[999], [1001], [999, chunked], [1001, chunked]].entries()) {
      const file = { ...served(`size${index}`, 1000, handle), bytes };
      await expect(get(keyOf(10 + index), [file])).rejects.toThrow(`no longer has the ${bytes} bytes`);
    }
  });

  test('do not blame a URL for the part that another one sent', async () => {
    const { get } = await openCache();
    const right = served('mirror', 9000);
    const down = (_, response) => response.writeHead(503).end();
    const { url } = served(
      'liar',
      9000,
      firstOnly(5000, (response) => response.socket.end(), down),
    );
    await expect(get(keyOf(1), [{ ...right, url }])).rejects.toMatchObject({ code: 'registry_unreachable' });
    expectOn(await get(keyOf(1), [right]), right);
  });

  test('make room by evicting the sets that were used longest ago, and never one in use', async () => {
    const { cache, used, get } = await openCache({ maxBytes: 3500 });
    const fetch = (set, bytes = 1000) => get(keyOf(set), [served(`lru${set}`, bytes)]);
    used.add(keyOf(1));
    for (const set of [1, 2, 3]) await fetch(set);
    await get(keyOf(2), []);
    await fetch(4);
    expect(cache.held()).toEqual([1, 2, 4].map((set) => keyOf(set)));
    await expect(fetch(5, 3000)).rejects.toMatchObject({
      code: 'environment',
      message: expect.stringContaining('weights.cache'),
    });
    expect([cache.held().length, rangesOf('lru5')]).toEqual([3, []]);
    const roomy = await openCache({ maxBytes: 2 ** 52 });
    await expect(roomy.get(keyOf(6), [{ ...served('vast', 1), bytes: 2 ** 51 }])).rejects.toThrow(/disk is too full/);
  });

  test("evict nothing for a dead URL, and a project's own sets before those that others have used lately", async () => {
    const { cache, dir, get } = await openCache({ maxBytes: 3500 });
    const keys = [keyOf(1, 'b'), keyOf(1, 'c'), keyOf(1)];
    for (const key of keys) await get(key, [served(`fair${key}`, 1000)]);
    const dead = served('dead', 3000, (_, response) => response.writeHead(404).end());
    await expect(get(keyOf(2), [dead])).rejects.toThrow('was not found');
    expect(readdirSync(dir).sort()).toEqual(keys.toSorted());
    await get(keyOf(3), [served('fair3', 1000)]);
    expect(cache.held()).toEqual([keyOf(3), keyOf(1, 'b'), keyOf(1, 'c')]);
    await cache.stop();
    utimesSync(join(dir, keyOf(1, 'c'), 'weights.img'), 1, 1);
    const later = await openCache({ dir, maxBytes: 3500 });
    await later.get(keyOf(4), [served('fair4', 1000)]);
    expect(later.cache.held()).toEqual([keyOf(3), keyOf(4), keyOf(1, 'b')]);
  });

  test('count with their folders, and leave nothing if their disk cannot be made', async () => {
    const { cache, dir, get } = await openCache({ maxBytes: MiB });
    const empty = served('hollow', 0);
    await get(
      keyOf(1),
      Array.from({ length: 20 }, (_, index) => ({ ...empty, path: `${index}/${'d/'.repeat(14)}f` })),
    );
    await cache.evict();
    const broken = await openCache({ dir, tools: { ...tools, mke2fs: 'false' } });
    await expect(broken.get(keyOf(2), [empty])).rejects.toThrow();
    expect(readdirSync(dir)).toEqual([]);
  });

  test('fail their replica when they get no further, and keep what has come', async () => {
    const { cache, get } = await openCache();
    let down = true;
    const later = (request, response, data) =>
      down ? response.writeHead(503).end() : sendFile(request, response, data);
    const file = served(
      'blocked',
      9000,
      firstOnly(5000, (response) => response.socket.end(), later),
    );
    const sources = {
      builtIn: new Map([['busybox', {}]]),
      weights: cache,
      supplier: { supplies: async () => ({ secrets: [], weights: [{ files: [file], allowed: file.allowed }] }) },
    };
    const preparations = new Preparations(sources, () => {}, 200);
    scope.defer(() => preparations.keep([]));
    const [projectUid, id] = keyOf(1).split('-');
    preparations.keep([{ id: 'one', launch: { image: 'busybox', secrets: [], projectUid, weights: { id } } }]);
    await eventually(() => preparations.resultOf('one')?.message, expect.stringMatching(/\(503\); no progress for/));
    down = false;
    expectOn(await get(keyOf(1), [file]), file);
    expect(rangesOf('blocked').at(-1)).toBe('bytes=5000-8999');
  });

  test.each([
    ['retry-after', '1'],
    ['ratelimit', '"resolvers";r=0;t=1'],
  ])('wait for as long as %s says', async (header, value) => {
    const { get } = await openCache();
    const times = [];
    const file = served(header, 100, (request, response, data) =>
      times.push(performance.now()) > 1
        ? sendFile(request, response, data)
        : response.writeHead(429, { [header]: value }).end(),
    );
    expectOn(await get(keyOf(1), [file]), file);
    expect(times[1] - times[0]).toBeGreaterThan(900);
  });

  test.each([
    ['reset', (response) => response.socket.destroy(), 'cannot reach CDN (to which'],
    ['denied', (response) => response.writeHead(403).end(), 'leads to CDN, which refuses it (403)'],
    ['busy', (response) => response.writeHead(503).end(), '(503 from CDN)'],
  ])('blame the host that a redirect led to: %s', async (name, answer, why) => {
    const { get } = await openCache();
    const location = served(`cdn-${name}`, 1, (_, response) => answer(response)).url.replace(server.origin, server.cdn);
    const file = served(`hub-${name}`, 1, (_, response) => response.writeHead(302, { location }).end());
    await expect(get(keyOf(1), [file])).rejects.toThrow(why.replace('CDN', new URL(server.cdn).host));
  });

  test('come from no internal address that is not allowed, and their token goes to the first origin alone', async () => {
    const { get } = await openCache();
    const target = served('target', 100);
    const location = target.url.replace(server.origin, server.cdn);
    const { url } = served('moved', 0, (_, response) => response.writeHead(302, { location }).end());
    const moved = { ...target, url, token: 'sesame\n' };
    await expect(get(keyOf(1), [{ ...moved, allowed: undefined }])).rejects.toThrow(/is on an internal address/);
    expect(rangesOf('moved')).toEqual([]);
    const alone = { ...moved, allowed: { ...moved.allowed, otherHosts: [] } };
    await expect(get(keyOf(1), [alone])).rejects.toThrow(/points to .* internal address/);
    expect(rangesOf('target')).toEqual([]);
    expectOn(await get(keyOf(1), [moved]), moved);
    const sent = (name) => server.downloadsOf(name).at(-1).authorization;
    expect([sent('moved'), sent('target')]).toEqual(['Bearer sesame', undefined]);
  });
});
