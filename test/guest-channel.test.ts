import { existsSync, readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { Readable } from 'node:stream';
import { describe, expect, it } from 'vitest';
import { unpackTo } from '../src/cli/tar-files.js';
import { dueToBoot, planHost, reportOn } from '../src/node-daemon/plan.js';
import { restartAfter } from '../src/node-daemon/restarts.js';
import { microVmKind } from '../src/resources/microvm.js';
import { commandOf } from '../src/vmm/guest-setup.js';
import { Sessions } from '../src/vmm/sessions.js';
import { layer } from './support/oci.js';
import { tempDir, testScope } from './support/scope.js';

describe('the command', () => {
  it.each([
    [undefined, [], ['entry', 'cmd']],
    [undefined, ['mine'], ['entry', 'mine']],
    [['other'], [], ['other']],
    [['other'], ['mine'], ['other', 'mine']],
    [[], ['mine'], ['mine']],
  ])('with the entrypoint %j and the command %j is %j', (args, command, expected) => {
    expect(commandOf({ entrypoint: args && { args }, command }, { entrypoint: ['entry'], cmd: ['cmd'] })).toEqual(
      expected,
    );
  });

  it('must come from somewhere', () => {
    expect(() => commandOf({ command: [] }, { entrypoint: [], cmd: [] })).toThrow('give the microVM a command');
  });
});

describe("a path or a key in a microVM's spec", () => {
  const accepts = (spec) => microVmKind.spec.safeParse({ image: 'busybox', flavor: 'tiny', ...spec }).success;

  it.each(['data', '/', '/a/../b', '/a/.', '/a//b', '/a/', '/a\nb', '/proc/1', '/run', '/run/weft/config'])(
    'cannot be %j',
    (path) => {
      expect(
        accepts({ volumes: [{ name: 'v', path }] }) || accepts({ secrets: [{ name: 's', key: 'k', file: path }] }),
      ).toBe(false);
    },
  );

  it.each(['..', '../x', 'a/b', '.hidden', '', 'a b'])('cannot be the key %j', (key) => {
    expect([accepts({ config: { [key]: 'x' } }), accepts({ config: { 'app.yaml': 'x' } })]).toEqual([false, true]);
  });
});

describe('a restart', () => {
  const ends = [
    { phase: 'exited', exitCode: 0 },
    { phase: 'exited', exitCode: 1 },
    { phase: 'failed' },
    { phase: 'stopped' },
  ];

  it.each([
    [undefined, [false, false, false, false]],
    ['on-failure', [false, true, true, false]],
    ['always', [true, true, true, false]],
  ])('follows the policy %s', (policy, expected) => {
    expect(ends.map((end) => restartAfter(policy, end, 0, undefined) !== undefined)).toEqual(expected);
  });

  it('backs off up to five minutes, and starts over after a long life', () => {
    let restarts;
    const delay = (livedMs) => {
      const next = restartAfter('always', ends[1], livedMs, restarts);
      restarts = next.restarts;
      return next.delayMs / 1000;
    };
    expect([...Array(10).fill(0), 60_000, 0].map(delay)).toEqual([1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 1, 2]);
    expect(restarts.count).toBe(12);
  });

  it('keeps the claim while it waits, and gives way to a stop', () => {
    const holding = (due) => [{ uid: 'u', instance: 'i', state: ends[1], restart: { delayMs: 2000, due } }];
    const wanted = (stop) => [{ uid: 'u', instance: { id: 'i', stop }, remove: false }];
    expect(reportOn(wanted(false), holding(false))[0].state).toEqual({
      phase: 'booting',
      exitCode: 1,
      reason: 'the command exited with code 1; restarting after 2 s',
    });
    expect(reportOn(wanted(true), holding(true))[0].state.phase).toBe('exited');
    expect(
      [
        dueToBoot(wanted(false), holding(false)),
        dueToBoot(wanted(true), holding(true)),
        dueToBoot(wanted(false), holding(true)),
      ].map(({ length }) => length),
    ).toEqual([0, 0, 1]);
  });
});

describe('boots', () => {
  it('are taken in turns by projects, and a guest whose kernel is up holds up none', () => {
    const wanted = ['a1', 'a2', 'a3', 'b1'].map((uid) => ({
      uid,
      remove: false,
      instance: { id: uid, launch: { project: uid[0] } },
    }));
    const hung = { uid: 'a1', instance: 'a1', state: { phase: 'booting' }, kernelUp: true };
    expect(planHost(wanted, [hung], 1, () => true)).toMatchObject([{ act: 'launch', uid: 'b1' }]);
  });
});

describe('a hostile guest', () => {
  it.each([
    [16_384, 9],
    [1, 289],
  ])('cannot make its host hold more than a window of output, in pieces of %i', async (size, most) => {
    let stream;
    const sessions = new Sessions({ send: (_, id) => (stream = id), closed: new Promise(() => {}) });
    const opening = sessions.open({ port: 80 }, Readable.from([]), testScope().signal);
    sessions.hear({ verb: 'opened', stream, payload: '' });
    const outputs = await opening;
    const taken = Array.from({ length: 1000 }, () => sessions.hear({ verb: 'out', stream, payload: 'x'.repeat(size) }));
    expect(taken.filter(Boolean)).toHaveLength(most);
    await expect(Readable.from(outputs).toArray()).rejects.toThrow('more than it was asked for');
  });

  it.each([
    ['a name that was not asked for', () => [{ name: 'loot' }]],
    ['..', () => [{ name: 'top/' }, { name: 'top/../loot' }]],
    [
      'a link to a folder outside',
      (dir) => [{ name: 'top/' }, { name: 'top/way', type: 'symlink', linkname: dir }, { name: 'top/way/loot' }],
    ],
    ['a link in place of the top', (dir) => [{ name: 'top', type: 'symlink', linkname: dir }, { name: 'top/loot' }]],
    [
      'a hard link through a link',
      () => [
        { name: 'top/' },
        { name: 'top/way', type: 'symlink', linkname: import.meta.filename },
        { name: 'top/loot', type: 'link', linkname: 'top/way' },
      ],
    ],
  ])('cannot use cp to reach outside its target with %s', async (_, entries) => {
    const dir = tempDir(testScope());
    await expect(unpackTo(Readable.from([layer(entries(dir))]), 'top', join(dir, 'target'))).rejects.toThrow();
    expect(readdirSync(dir).filter((name) => name !== 'target')).toEqual([]);
    expect(existsSync(join(dir, 'target/loot'))).toBe(false);
  });

  it('writes over a link that it made, and not through it', async () => {
    const dir = tempDir(testScope());
    const entries = [
      { name: 'top', type: 'symlink', linkname: join(dir, 'loot') },
      { name: 'top', content: 'mine' },
    ];
    await unpackTo(Readable.from([layer(entries)]), 'top', join(dir, 'target'));
    expect([readdirSync(dir), readFileSync(join(dir, 'target'), 'utf8')]).toEqual([['target'], 'mine']);
  });
});
