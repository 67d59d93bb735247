import { existsSync, mkdirSync, readdirSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, it, vi } from 'vitest';
import { appliancePaths } from '../src/appliance-keeper/layout.js';
import { planAppliance } from '../src/appliance-keeper/plan.js';
import { Releases } from '../src/appliance-keeper/releases.js';
import { writeClusterFolder } from '../src/cluster/cluster-folder.js';
import { rollOut } from '../src/cluster/rollout.js';
import { bootParts, imageFiles } from '../src/resources/appliance-image.js';
import { clusterFileSchema } from '../src/resources/cluster-file.js';
import { WeftError } from '../src/resources/errors.js';
import { readBundle } from '../src/runtime/bundle.js';
import { sha256 } from '../src/runtime/secrets.js';
import { tempDir, testScope } from './support/scope.js';
import { imageIn } from './support/small-image.js';

describe('what a host does about its appliance', () => {
  const running = { wanted: true, ended: false, ageMs: 1000, health: 'ready', silentMs: 0 };
  const trial = { timeoutMs: 60_000, needsQuorum: true };
  it.each([
    ['leaves one alone that has no quorum', { health: 'alive', ageMs: 1e9 }, undefined, 'wait'],
    ['boots one that has crashed', { ended: 'it crashed' }, undefined, 'boot'],
    ['restarts one that hangs', { health: 'silent', silentMs: 200_000 }, undefined, 'stop'],
    ['gives a slow boot its time', { health: 'silent', silentMs: undefined, ageMs: 200_000 }, undefined, 'wait'],
    ['stops the old one for a trial, however ready it is', { wanted: false }, trial, 'stop'],
    ["does not blame a trial for the old one's end", { wanted: false, ended: 'it crashed' }, trial, 'boot'],
    ['boots a trial again that was stopped from outside', { ended: true }, trial, 'boot'],
    ['keeps a trial that is ready', {}, trial, 'keep-trial'],
    ['rolls back a trial that crashes', { ended: 'it crashed' }, trial, 'roll-back'],
    ['waits for a trial to reach the quorum', { health: 'alive' }, trial, 'wait'],
    ['rolls back one that never does', { health: 'alive', ageMs: 61_000 }, trial, 'roll-back'],
    [
      'asks no quorum of a trial if there was none before',
      { health: 'alive' },
      { ...trial, needsQuorum: false },
      'keep-trial',
    ],
  ])('%s', (_, sighting, tried, act) => {
    expect(planAppliance({ ...running, ...sighting }, tried).act).toBe(act);
  });
});

describe("a host's releases", () => {
  async function host() {
    const scope = testScope();
    const home = tempDir(scope);
    const paths = appliancePaths(join(home, 'state'));
    const init = async (out, settings = {}) => {
      const file = clusterFileSchema.parse({
        name: 'prod',
        oidc: { issuer: 'https://dex.example.com' },
        dcs: [{ name: 'a', address: '192.0.2.1' }],
        ...settings,
      });
      await writeClusterFolder(join(home, out), { file });
      return join(home, out, 'a');
    };
    const first = { bundle: await init('prod'), image: imageIn(home, '1').dir };
    let releases;
    scope.defer(() => releases?.stop());
    const restart = async (offer = {}) => {
      await releases?.stop();
      releases = undefined;
      releases = await Releases.open(join(home, 'state'), { ...first, ...offer });
      writeFileSync(paths.dataDisk, '');
      return releases;
    };
    return { home, paths, init, first, restart };
  }
  const terms = { image: undefined, bundle: undefined, timeoutMs: 1000, needsQuorum: true };

  async function tryImage(releases, image) {
    for (const part of bootParts)
      await releases.storeFile(image.sha256[part], [readFileSync(join(image.dir, imageFiles[part]))]);
    await releases.beginTrial({ ...terms, image });
  }

  it('outlast a restart with the old flags, and new flags are tried', async () => {
    const { home, paths, restart } = await host();
    await tryImage(await restart(), imageIn(home, '2'));
    const during = await restart();
    expect([during.current.image.version, during.trial.image.version]).toEqual(['1', '2']);
    await during.endTrial();
    expect((await restart()).wanted.image.version).toBe('2');
    const offered = await restart({ image: imageIn(home, '3').dir });
    expect([offered.current.image.version, offered.trial.image.version]).toEqual(['2', '3']);
    await offered.endTrial('it crashed');
    expect(await restart({ image: join(home, '3') })).toMatchObject({ trial: undefined, failure: 'it crashed' });
    expect(readdirSync(paths.files).sort()).toEqual(Object.values(imageIn(home, '2').sha256).sort());
  });

  it("refuse a damaged image, an edited bundle, and another cluster's bundle", async () => {
    const { home, init, first, restart } = await host();
    const releases = await restart();
    const image = imageIn(home, '2');
    await expect(releases.storeFile(image.sha256.root, [Buffer.from('ro')])).rejects.toThrow('checksum');
    await expect(releases.beginTrial({ ...terms, image })).rejects.toThrow('has not arrived');
    const foreign = await init('other');
    await expect(releases.beginTrial({ ...terms, bundle: await readBundle(foreign) })).rejects.toThrow(
      'another "weft cluster init"',
    );
    await expect(restart({ bundle: foreign })).rejects.toThrow('weft appliance reset');
    await expect(restart({ bundle: await init('prod', { appliance: { disk: '8Gi' } }) })).rejects.toThrow(
      'cannot shrink',
    );
    writeFileSync(join(image.dir, imageFiles.root), 'damaged');
    await expect(restart({ image: image.dir })).rejects.toThrow('root.squashfs is damaged');
    writeFileSync(join(first.bundle, 'node.yaml'), 'name: edited');
    await expect(restart()).rejects.toThrow('make changes in the cluster file');
  });

  it('in a newer format are refused untouched', async () => {
    const { paths, restart } = await host();
    mkdirSync(paths.home, { recursive: true });
    writeFileSync(paths.state, '{"format":2}');
    await expect(restart()).rejects.toThrow('newer release');
    expect([readFileSync(paths.state, 'utf8'), existsSync(paths.files)]).toEqual(['{"format":2}', false]);
  });
});

describe('a rollout', () => {
  function cluster({
    leader = 'a',
    down = [],
    silent = [],
    unknown = [],
    failing = [],
    trying = [],
    blobCopies = 3,
  } = {}) {
    const home = tempDir(testScope());
    const restarted = [];
    const hosts = ['a', 'b', 'c'].map((dc) => {
      const state = { current: { image: imageIn(home, '1'), bundle: sha256(dc) }, ready: true, files: [] };
      const answers = trying.includes(dc) ? [{ ...state, trial: { ...state.current, image: imageIn(home, '2') } }] : [];
      if (trying.includes(dc)) state.failure = 'it reached no quorum';
      return {
        place: { dc, name: dc },
        state: async () =>
          silent.includes(dc)
            ? Promise.reject(new WeftError('host_unreachable', `${dc} is silent`))
            : (answers.shift() ?? state),
        storeFile: async () => {},
        async tryRelease({ image }) {
          restarted.push(dc);
          down = down.filter((each) => each !== dc);
          if (failing.includes(dc)) state.failure = 'it crashed';
          else state.current = { ...state.current, image };
        },
      };
    });
    const client = {
      cluster: async () => ({
        leader,
        blobCopies,
        members: hosts.map(({ place: { dc } }) => ({ name: dc, healthy: !down.includes(dc) })),
      }),
      hosts: { get: async (name) => unknown.includes(name) && Promise.reject(new WeftError('not_found', '')) },
    };
    const run = (force = false) =>
      rollOut({ hosts, client, force, image: imageIn(home, '2'), timeoutMs: 1, progress: vi.fn() });
    return { restarted, run };
  }

  it.each([
    [{ leader: 'a' }, ['b', 'c', 'a']],
    [{ leader: 'b' }, ['a', 'c', 'b']],
    [{ leader: 'a', down: ['c'] }, ['c', 'b', 'a']],
    [{ down: ['b', 'c'], silent: ['b', 'c'], unknown: ['b', 'c'] }, ['a']],
  ])('with %j restarts %j, once', async (facts, order) => {
    const { restarted, run } = cluster(facts);
    await run();
    await run();
    expect(restarted).toEqual(order);
  });

  it('stops at the first DC that is rolled back', async () => {
    const { restarted, run } = cluster({ failing: ['c'] });
    await expect(run()).rejects.toThrow(/DC c was rolled back.*it crashed/);
    expect(restarted).toEqual(['b', 'c']);
  });

  it('reports the rollback of a trial that an interrupted run began, and does not try again', async () => {
    const { restarted, run } = cluster({ trying: ['b'] });
    await expect(run()).rejects.toThrow(/DC b was rolled back.*no quorum/);
    expect(restarted).toEqual([]);
  });

  it('restarts nothing while a second DC is down, unless it is forced', async () => {
    for (const facts of [
      { down: ['b', 'c'] },
      { blobCopies: 2 },
      { silent: ['c'] },
      { silent: ['c'], unknown: ['c'] },
    ]) {
      const { restarted, run } = cluster(facts);
      await expect(run()).rejects.toThrow('--force');
      expect(restarted).toEqual([]);
      await run(true);
      expect(restarted).toContain('a');
    }
  });
});
