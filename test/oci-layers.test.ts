import { execFileSync } from 'node:child_process';
import { createHash, randomBytes } from 'node:crypto';
import { readdirSync, readFileSync, statSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { gzipSync } from 'node:zlib';
import { describe, expect, it } from 'vitest';
import { FileTree, TREE_LIMITS } from '../src/oci/file-tree.js';
import { archiveOf, importRequest, inspectDisk, layer, openCache } from './support/oci.js';
import { programs } from './support/programs.js';
import { seededRandom } from './support/random.js';
import { tempDir, testScope } from './support/scope.js';

const file = (name, content = name) => ({ name, content });
const symlink = (name, linkname) => ({ name, type: 'symlink', linkname });
const link = (name, linkname) => ({ name, type: 'link', linkname });

async function flatten(...stack) {
  const scope = testScope();
  const layers = stack.map((entries) => (Array.isArray(entries) ? layer(entries) : entries));
  const cache = await openCache(scope, { maxImageBytes: 2 ** 23 });
  const { disk } = await cache.acquire(importRequest(archiveOf(scope, { layers })));
  const image = await inspectDisk(disk);
  const extract = () => {
    const out = join(tempDir(scope), 'out');
    image.run('-d', out, disk);
    return out;
  };
  return { ...image, disk, extract };
}

async function zstd(input) {
  return execFileSync((await programs()).zstd, ['-c'], { input });
}

describe('layers', () => {
  it.each([
    [
      'a whiteout removes a file or a folder',
      [
        ['a', 'b/c', 'd'],
        ['.wh.a', '.wh.b', '.wh.none'],
      ],
      ['/d'],
    ],
    ['a whiteout spares its own layer', [['a/old'], ['a/new', '.wh.a', 'b', '.wh.b']], ['/a', '/a/new', '/b']],
    ['a removed folder comes back empty', [['a/old'], ['.wh.a'], ['a/']], ['/a']],
    [
      'an opaque folder hides lower layers, wherever its marker comes',
      [
        ['a/old', 'a/sub/old', 'b'],
        ['a/sub/new', 'a/.wh..wh..opq', 'a/z'],
      ],
      ['/a', '/a/sub', '/a/sub/new', '/a/z', '/b'],
    ],
    ['folders merge', [['a/x'], ['a/', 'a/y']], ['/a', '/a/x', '/a/y']],
    [
      'a file replaces a folder, and the reverse',
      [
        ['a/x', 'b'],
        ['a', 'b/', 'b/y'],
      ],
      ['/a', '/b', '/b/y'],
    ],
    ['names cannot leave the root', [['../../a', '/b', './c/../../d', '.wh...']], ['/a', '/b', '/d']],
    ['an image may be empty', [[]], []],
  ])('%s', async (_, stack, paths) => {
    expect((await flatten(...stack.map((names) => names.map((name) => ({ name }))))).paths).toEqual(paths);
  });

  it('apply in order, whether plain, gzip or zstd', async () => {
    const big = randomBytes(400_000).toString('hex');
    const image = await flatten(
      [file('a', '1'), file('b', big), file('c', '1')],
      gzipSync(layer([file('b', '2'), file('c', big), file('big', big)])),
      await zstd(layer([file('c', 'early'), file('c', '3'), file('large', big)])),
      Buffer.alloc(0),
    );
    expect(['a', 'b', 'c', 'big', 'large'].map(image.read)).toEqual(['1', '2', '3', big, big]);
    expect(statSync(image.disk).mode & 0o777).toBe(0o644);
  });

  it('keep the content of files that share blocks or tails', async () => {
    const random = seededRandom('tails');
    const piece = (name, outputLength) => createHash('shake256', { outputLength }).update(name).digest();
    const pick = (count) => Math.floor(random() * count);
    const files = Array.from({ length: 80 }, (_, index) => {
      const [block, tail] = [pick(12), pick(16)];
      const parts = [piece(`block ${block}`, block < 6 ? 2 ** 17 : 0), piece(`tail ${tail}`, tail * 1000)];
      return file(`f${index}`, Buffer.concat(parts));
    });
    const out = (await flatten(files)).extract();
    const wrong = files.filter(({ name, content }) => !readFileSync(join(out, name)).equals(content));
    expect(wrong.map(({ name }) => name)).toEqual([]);
  });

  it('keep owners, modes, times and special files', async () => {
    const image = await flatten(
      [
        { name: 'home/', mode: 0o700, uid: 1000, gid: 300_000 },
        { name: 'big', uid: 4_000_000_000, gid: 3_000_000, mode: 0 },
        { name: 'su', mode: 0o6755, mtime: 1_000_000_000 },
        { name: 'tmp/', mode: 0o1777 },
        { name: 'dev/null', type: 'character-device', devmajor: 1, devminor: 3, mode: 0o666 },
        { name: 'dev/pipe', type: 'fifo' },
      ],
      [file('home/x')],
    );
    expect(image.root).toBe('drwxr-xr-x 0/0');
    expect(image.list).toEqual([
      '---------- 4000000000/3000000 /big',
      'drwxr-xr-x 0/0 /dev',
      'crw-rw-rw- 0/0 /dev/null',
      'prw-r--r-- 0/0 /dev/pipe',
      'drwx------ 1000/300000 /home',
      '-rw-r--r-- 0/0 /home/x',
      '-rwsr-sr-x 0/0 /su',
      'drwxrwxrwt 0/0 /tmp',
    ]);
    expect(image.lines.join('\n')).toMatch(/1, +3 .* \/dev\/null.*2001-09-09 01:46 \/su/s);
  });

  it('may set the owner and mode of the root', async () => {
    const root = { name: './', mode: 0o750, uid: 7, gid: 8 };
    const image = await flatten([root, file('a'), link('d/b', 'a')]);
    expect([image.root, image.read('a'), image.read('d/b')]).toEqual(['drwxr-x--- 7/8', 'a', 'a']);
  });

  it('keep long and odd names', async () => {
    const long = `${'d'.repeat(200)}/${'é'.repeat(100)} =\n.txt`;
    const names = [long, ` ${'x'.repeat(99)}`, 'y'.repeat(99), 'naïve', '-e', '... a'];
    const image = await flatten([...names.map((name) => file(name)), symlink('s', long), link('h', long)]);
    const out = image.extract();
    const contents = [...names, 's', 'h'].map((name) => readFileSync(join(out, name), 'utf8'));
    expect(contents).toEqual([...names, long, long]);
  });

  it('keep hard links, also when the first name is removed or replaced', async () => {
    const image = await flatten(
      [file('a'), link('a2', 'a'), link('d/a3', './a2'), file('b'), link('b2', '/b'), symlink('s', 'b')],
      [file('.wh.a', ''), file('b', 'new'), link('a4', 'a2'), link('s2', 's')],
    );
    expect(['a2', 'd/a3', 'b', 'b2'].map(image.read)).toEqual(['a', 'a', 'new', 'b']);
    expect(image.paths).toContain('/s2 -> b');
    expect(statSync(join(image.extract(), 'a4')).nlink).toBe(3);
  });

  it('write through a symlinked parent, but replace a symlink itself', async () => {
    const image = await flatten(
      [file('usr/lib/old'), symlink('lib', 'usr/lib'), symlink('usr/up', '../../..'), symlink('f', 'usr/lib/x')],
      [file('lib/x'), file('lib/.wh.old', ''), file('usr/up/top'), file('f')],
    );
    expect(image.paths).toEqual([
      '/f',
      '/lib -> usr/lib',
      '/top',
      '/usr',
      '/usr/lib',
      '/usr/lib/x',
      '/usr/up -> ../../..',
    ]);
  });

  it.each([0, 7])('keep file capabilities, and no other attribute, under a root of user %i', async (uid) => {
    const capability = Buffer.from('0100000200240000000000000000000000000000', 'hex');
    const pax = { 'SCHILY.xattr.security.capability': capability, 'SCHILY.xattr.trusted.overlay.redirect': '/x' };
    const bytes = readFileSync(
      (
        await flatten([
          { name: './', uid },
          { name: 'ping', content: 'x', pax },
        ])
      ).disk,
    );
    // The superblock points to the table, which is one block that lz4 has little to take from.
    const table = Number(bytes.readBigUInt64LE(56));
    const stored = bytes.subarray(Number(bytes.readBigUInt64LE(table)), table);
    expect(stored.includes('capability') && stored.includes(capability.subarray(0, 6))).toBe(true);
    expect(stored.includes('overlay')).toBe(false);
  });
});

describe('a hostile layer', () => {
  it("neither writes nor reads the host's files", async () => {
    const outside = tempDir(testScope());
    const secret = join(outside, 'secret');
    writeFileSync(secret, 'of the host');
    const image = await flatten([
      symlink('out', outside),
      file('out/a'),
      file(`../../../../../..${outside}/b`),
      file('out/.wh.secret', ''),
    ]);
    expect(image.read(`${outside}/a`)).toBe('out/a');
    await expect(flatten([link('x', secret)])).rejects.toThrow('no file in the image');
    await expect(flatten([symlink('out', outside), link('x', 'out/secret')])).rejects.toThrow('no file in the image');
    expect(readdirSync(outside)).toEqual(['secret']);
  });

  const zeros = layer([file('a', Buffer.alloc(2 ** 22))]);
  it.each([
    ['claims a huge file', () => [[{ name: 'a', size: 2 ** 32 }]], 'limit of 8Mi'],
    ['is large together with others', () => [gzipSync(zeros), gzipSync(zeros)], 'limit of 8Mi'],
    ['is a bomb of padding', async () => [await zstd(Buffer.alloc(2 ** 25))], 'limit of 8Mi'],
    ['has a GNU sparse file', () => [[{ name: 'a', type: 'S' }]], 'sparse'],
    ['has a pax sparse file', () => [[{ name: 'a', pax: { 'GNU.sparse.size': '999999999999' } }]], 'sparse'],
    ['loops', () => [[symlink('a', 'b'), symlink('b', 'a'), file('a/x')]], 'loop'],
    ['links a folder', () => [[{ name: 'd/' }, link('d/x', 'd')]], 'hard link'],
    ['replaces the root', () => [[symlink('.', '/etc')]], 'replaces /'],
    ['has too long a name', () => [[file('x'.repeat(256))]], 'too long'],
    ['is too deep', () => [[file(`${'x/'.repeat(1000)}y`)]], 'too long'],
    ['has a negative owner', () => [[{ name: 'a', pax: { uid: '-1' } }]], 'owner'],
    ['is no tar', () => [Buffer.alloc(2048, 'junk')], 'damaged'],
    ['is cut short', () => [zeros.subarray(0, 2 ** 20)], 'damaged'],
    ['is a cut gzip', () => [gzipSync(zeros).subarray(0, 2000)], 'damaged'],
    ['is a cut zstd', async () => [(await zstd(zeros)).subarray(0, -9)], 'damaged'],
  ])('is refused if it %s', async (_, stack, why) => {
    await expect(flatten(...(await stack()))).rejects.toMatchObject({
      code: 'invalid',
      message: expect.stringContaining(why),
    });
  });

  it('cannot stall the reader with a size on what has no content', async () => {
    const image = await flatten([{ name: 'd/', size: 512 }, { ...symlink('s', 'd'), content: 'x' }, file('z')]);
    expect(image.paths).toEqual(['/d', '/s -> d', '/z']);
  });

  it.each(Object.keys(TREE_LIMITS))('runs into the bound on %s, even with implicit folders', (limit) => {
    const tree = new FileTree({ ...TREE_LIMITS, [limit]: 50 });
    const attributes = { type: 'file', mode: 0, uid: 0, gid: 0, mtimeSeconds: 0, size: 0 };
    expect(() => tree.apply('a/'.repeat(60), attributes, 0, 0)).toThrow('too many');
  });
});
