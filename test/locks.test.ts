import { existsSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { beforeAll, describe, expect, it } from 'vitest';
import { identify } from '../src/runtime/processes.js';
import { startAppliance } from './support/appliance.js';
import { newUser } from './support/cli.js';
import { suiteScope } from './support/scope.js';

const scope = suiteScope();
let appliance;
let locks;
let user;

beforeAll(async () => {
  appliance = await startAppliance(scope);
  locks = appliance.client.locks('acme');
  const WEFT_CONFIG = join(appliance.dir, 'client.yaml');
  writeFileSync(WEFT_CONFIG, JSON.stringify({ servers: [appliance.origin], caFile: 'pki/ca.pem', project: 'acme' }));
  user = newUser(scope, { env: { WEFT_CONFIG, WEFT_TOKEN: appliance.adminToken } });
});

const tryAcquire = (name, ttl) => locks.acquire(name, { ttl }).catch(() => undefined);

describe('a lock', () => {
  it('has one holder, and a greater token for each', async () => {
    const post = (verb, body) => appliance.call('POST', `/projects/acme/locks/one/${verb}`, { body });
    const answers = await Promise.all(Array.from({ length: 10 }, () => post('acquire', { ttl: '1h' })));
    expect(answers.map(({ status }) => status).sort()).toEqual([200, ...Array(9).fill(409)]);
    const { lease, fencingToken } = answers.find(({ status }) => status === 200).body;
    expect((await post('renew', { lease })).body.fencingToken).toBe(fencingToken);
    expect((await locks.list()).items).toMatchObject([{ name: 'one', holder: 'root', fencingToken }]);
    expect(JSON.stringify(await locks.list())).not.toContain(lease);
    for (const verb of ['renew', 'release'])
      expect((await post(verb, { lease: 'guess' })).body.code).toBe('lease_lost');
    expect((await post('acquire', { ttl: 10 })).body.errors[0].field).toBe('ttl');
    expect((await appliance.call('DELETE', '/projects/acme')).body.detail).toContain('lock acme/one');
    expect((await post('release', { lease })).status).toBe(200);
    expect(BigInt((await post('acquire', { ttl: '1s' })).body.fencingToken)).toBeGreaterThan(BigInt(fencingToken));
  });

  it('runs out a TTL after its last renewal, and cannot be renewed after that', async () => {
    const { lease } = await locks.acquire('two', { ttl: '2s' });
    const renewedAt = performance.now();
    await locks.renew('two', lease);
    await expect.poll(() => tryAcquire('two', '1s')).toBeDefined();
    expect(performance.now() - renewedAt).toBeGreaterThan(2000);
    await expect(locks.renew('two', lease)).rejects.toMatchObject({ code: 'lease_lost' });
  });
});

describe('weft lock run', () => {
  const sleeper = async (name, ttl) => {
    const run = user.start([
      'lock',
      'run',
      name,
      '--ttl',
      ttl,
      '--',
      'sh',
      '-c',
      'trap "" TERM; sleep 999 & echo $!; wait',
    ]);
    await expect.poll(() => run.stdout).toMatch(/^\d+\n/);
    return { run, grandchild: Number(run.stdout) };
  };

  it('runs commands one after the other, past the TTL, with their tokens and exit codes', async () => {
    const script = 'echo in $WEFT_FENCING_TOKEN >> turns; sleep 3; echo out >> turns; exit 7';
    const runs = await Promise.all(
      [1, 2].map(() => user.weft('lock', 'run', 'turns', '--ttl', '2500ms', '--', 'sh', '-c', script)),
    );
    expect(runs.map(({ code }) => code)).toEqual([7, 7]);
    const [, first, second] = /^in (\d+)\nout\nin (\d+)\nout\n$/.exec(readFileSync(join(user.home, 'turns'), 'utf8'));
    expect(BigInt(second)).toBeGreaterThan(BigInt(first));
  });

  it('does not run the command without the lock, and frees the lock of a command that cannot run', async () => {
    expect(await user.weft('lock', 'run', 'busy', '--ttl', '1h', '--', './absent')).toMatchObject({
      code: 1,
      stderr: expect.stringContaining('cannot run'),
    });
    await locks.acquire('busy', { ttl: '1h' });
    expect(await user.weft('lock', 'run', 'busy', '--no-wait', '--', 'touch', 'ran')).toMatchObject({
      code: 1,
      stderr: expect.stringContaining('held by root'),
    });
    expect(existsSync(join(user.home, 'ran'))).toBe(false);
  });

  it('takes the command with it when it is killed', async () => {
    const { run, grandchild } = await sleeper('killed', '10s');
    run.child.kill('SIGKILL');
    await expect.poll(() => identify(grandchild)).toBeUndefined();
  });

  it('stops the command when the cluster is gone, even one that ignores SIGTERM; a new leader starts TTLs afresh', async () => {
    const { run, grandchild } = await sleeper('lost', '3s');
    await appliance.stop();
    expect(await run.done).toMatchObject({ code: 1, stderr: expect.stringContaining('lost the lock') });
    expect(identify(grandchild)).toBeUndefined();
    const restartedAt = performance.now();
    await appliance.start();
    await expect.poll(() => tryAcquire('lost', '1s')).toBeDefined();
    expect(performance.now() - restartedAt).toBeGreaterThan(3000);
  });
});
