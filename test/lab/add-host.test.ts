import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, it } from 'vitest';
import { parse } from 'yaml';
import { newUser } from '../support/cli.js';
import { freshAddress, testScope } from '../support/scope.js';

it('joins a host with a bundle that pins the CA, and whose token works once and expires', async () => {
  const user = newUser(testScope(), { env: { WEFT_CONFIG: 'prod/client.yaml' } });
  const write = (name, value) => writeFileSync(join(user.home, name), JSON.stringify(value));
  const address = freshAddress();
  write('cluster.yaml', {
    name: 'prod',
    oidc: { issuer: `http://${address}:7457` },
    dcs: [{ name: 'a', address }],
    ports: { dns: 7053 },
    hosts: { publishedPorts: { from: 30000, to: 30099 }, confinement: { required: false } },
  });
  for (const out of ['prod', 'other']) await user.json('cluster', 'init', '-f', 'cluster.yaml', '--out', out);
  const agent = parse(readFileSync(join(user.home, 'prod/a/agent.yaml'), 'utf8'));
  write('agent.yaml', { ...agent, dataDir: 'data', pkiDir: 'prod/a' });
  user.start(['agent', '--config', 'agent.yaml']);
  user.env.WEFT_TOKEN = (await user.json('cluster', 'token', '--dir', 'prod')).token;
  await expect.poll(() => user.json('status').then(({ leader }) => leader, String)).toBe('a');

  const addHost = (name, ...more) =>
    user.json(
      'cluster',
      'add-host',
      name,
      '--dir',
      'prod',
      '--az',
      'a',
      '--address',
      freshAddress(),
      '--out',
      name,
      ...more,
    );
  const run = (bundle, dir) => user.start(['node', 'run', '--bundle', bundle, '--dir', dir]);
  const { expiresAt } = await addHost('late', '--ttl', '1s');
  await addHost('gpu-a2', '--rack', 'r2');
  run('gpu-a2', 'state');
  await expect
    .poll(() => user.json('host', 'get', 'gpu-a2'))
    .toMatchObject({ spec: { rack: 'r2' }, status: { phase: 'Ready', publishedPorts: { from: 30000 } } });
  expect((await run('gpu-a2', 'second').done).stderr).toContain('has been used');
  await expect.poll(Date.now).toBeGreaterThan(Date.parse(expiresAt));
  expect((await run('late', 'third').done).stderr).toContain('has expired');

  await addHost('fooled');
  writeFileSync(join(user.home, 'fooled/ca.pem'), readFileSync(join(user.home, 'other/ca.pem')));
  const fooled = run('fooled', 'fourth');
  await expect.poll(() => fooled.stderr).toMatch(/cannot join yet/);
  expect(fooled.stderr).toContain('certificate');
  await expect(addHost('stray', '--az', 'z')).rejects.toThrow('one of the DCs');
  await expect(addHost('stray', '--out', 'prod')).rejects.toThrow('is no bundle');
});
