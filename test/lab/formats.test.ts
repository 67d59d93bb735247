// What each release has stored must open whole. The samples in test/formats/ never change: if this fails, write a migration.

import { copyFileSync, mkdirSync, readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, it } from 'vitest';
import { Releases } from '../../src/appliance-keeper/releases.js';
import { bundleFiles } from '../../src/resources/bundle.js';
import { clusterFileSchema } from '../../src/resources/cluster-file.js';
import { agentConfigSchema, nodeConfigSchema } from '../../src/resources/config.js';
import { readConfig } from '../../src/runtime/config-file.js';
import { packageFile } from '../../src/runtime/files.js';
import { runProgram } from '../../src/runtime/processes.js';
import { operatorOf } from '../formats/site.js';
import { startAppliance } from '../support/appliance.js';
import { fetchText, newUser } from '../support/cli.js';
import { httpClient } from '../support/http.js';
import { tempDir, testScope } from '../support/scope.js';

const releases = readdirSync(packageFile('test/formats')).filter((name) => /^\d/.test(name));

describe.each(releases)('what %s wrote', (release) => {
  const sample = (name) => packageFile(`test/formats/${release}/${name}`);
  const textOf = (path) => readFileSync(path, 'utf8');
  const expected = JSON.parse(textOf(sample('expected.json')));

  it('is a cluster file that means the same, and keys that still make its bundles', async () => {
    expect(await readConfig(sample('cluster.yaml'), clusterFileSchema)).toMatchObject(expected.cluster);
    const user = newUser(testScope());
    mkdirSync(join(user.home, 'prod'));
    copyFileSync(sample('cluster-keys.json'), join(user.home, 'prod/cluster-keys.json'));
    await user.json('cluster', 'init', '-f', sample('cluster.yaml'), '--out', 'prod');
    expect(textOf(join(user.home, 'prod/ca.pem'))).toBe(JSON.parse(textOf(sample('cluster-keys.json'))).agentsCa.cert);
  });

  it("is an appliance's host, which keeps its image, and a bundle whose settings both programs read", async () => {
    const scope = testScope();
    const dir = tempDir(scope);
    await runProgram(['tar', '-xf', sample('appliance-host.tar.gz'), '--no-same-owner', '-C', dir]);
    const releases = scope.add(await Releases.open(join(dir, 'keeper'), { bundle: join(dir, 'prod/a') }));
    expect(releases.wanted).toEqual(expected.release);
    const bundle = releases.bundleFolder(releases.current.bundle);
    expect(await readConfig(join(bundle, bundleFiles.node), nodeConfigSchema)).toMatchObject({ name: 'gpu-a1' });
    expect(await readConfig(join(bundle, bundleFiles.agent), agentConfigSchema)).toMatchObject({
      dc: 'a',
      oidc: expected.cluster.oidc,
    });
  });

  it('is a backup with every record and blob, and a host whose guest boots again on its disks', async () => {
    const scope = testScope();
    const appliance = await startAppliance(scope, { keysFile: sample('cluster-keys.json') });
    const { home, nodeDir, startNode, weft } = operatorOf(scope, appliance, appliance.adminToken);
    await appliance.client.projects.delete('acme');
    await appliance.client.flavors.delete('tiny');
    await weft('cluster', 'restore', sample('cluster.backup'));

    const { apiKey, records } = expected;
    for (const [path, record] of Object.entries(records))
      expect((await appliance.call('GET', path)).body, path).toMatchObject(record);
    expect(await weft('task', 'logs', 'count')).toContain('counting');
    await weft('task', 'results', 'count', 'out');
    expect(textOf(join(home, 'out/n'))).toBe('1\n2\n3\n');

    mkdirSync(nodeDir);
    await runProgram(['tar', '-xf', sample('node.tar.gz'), '--no-same-owner', '-C', nodeDir]);
    startNode();
    const withKey = httpClient(scope, appliance.origin, appliance.ca, apiKey);
    const page = async (path) =>
      fetchText((await withKey('GET', '/projects/acme/microvms/web')).body.status.endpoints[80], path);
    await expect.poll(() => page('/scratch.txt'), { timeout: 200_000 }).toBe('sesame\nsesame\n');
    expect(await page('/data/volume.txt')).toBe('sesame\nsesame\n');
    expect(await weft('function', 'invoke', 'shop')).toBe('hello, we have 7\n');
  });
});
