import { X509Certificate } from 'node:crypto';
import { existsSync, mkdirSync, readdirSync, readFileSync, symlinkSync, writeFileSync } from 'node:fs';
import { createServer } from 'node:net';
import { join } from 'node:path';
import { describe, expect, it } from 'vitest';
import { listen } from '../src/runtime/listen.js';
import { identify } from '../src/runtime/processes.js';
import { findOnPath } from '../src/toolchain/cache.js';
import { fetchText, newUser, startDev, TINY } from './support/cli.js';
import { startIssuer } from './support/issuer.js';
import { freshAddress, tempDir, testScope } from './support/scope.js';

const COUNTER = [
  ...TINY,
  '--port',
  '80',
  '--wait',
  '--',
  'sh',
  '-c',
  'echo boot >> /tmp/index.html; httpd -f -p 80 -h /tmp',
];

describe('weft dev', () => {
  it('stops all that it started, brings guests back with their disks and ports, and survives a SIGKILL', async () => {
    const scope = testScope();
    const user = newUser(scope);
    const first = await startDev(scope, user);
    const { dir, address } = first;
    expect(first.ready).toEqual({
      ca: `${dir}/ca.pem`,
      config: `${dir}/client.yaml`,
      dcs: [{ name: 'a', address, gateway: `https://${address}:7443` }],
    });
    expect(new X509Certificate(readFileSync(join(dir, 'a/pki/agent.pem'))).subjectAltName).toContain(
      `DNS:weft-a.weft.internal, DNS:api.weft.internal, IP Address:${address}`,
    );
    const endpoint = (await user.json('microvm', 'run', 'web', ...COUNTER)).status.endpoints[80];
    await user.json('microvm', 'run', 'resting', ...TINY);
    await user.json('microvm', 'stop', 'resting', '--wait');
    expect(await user.weft('dev', '--address', freshAddress())).toMatchObject({
      code: 1,
      stderr: expect.stringContaining(`already running in ${dir}`),
    });
    expect(await user.weft('dev', 'reset')).toMatchObject({
      code: 1,
      stderr: expect.stringContaining('already running'),
    });

    // A job that ends while no daemon watches must not run again after the restart.
    const job = await user.json('microvm', 'run', 'job', ...COUNTER.slice(0, -1), 'nc -l -p 80 -e true; echo done');
    process.kill(first.pid('node'), 'SIGSTOP');
    await fetchText(job.status.endpoints[80]).catch(() => {});
    const guests = join(dir, 'a/node/guests');
    await expect
      .poll(() =>
        readdirSync(guests)
          .map((uid) => join(guests, uid, 'console.log'))
          .filter(existsSync)
          .map((log) => readFileSync(log))
          .join(),
      )
      .toContain('done');
    await user.weft('dev', 'kill', 'a', '--node');
    const stranger = newUser(scope, { env: { WEFT_CONFIG: first.ready.config } });
    expect((await stranger.weft('dev', 'kill', 'a', '--node')).stderr).toContain('is down already');
    const pids = [...['agent', 'etcd'].map((name) => first.pid(name)), first.qemus().web];
    expect(pids.filter(identify)).toHaveLength(3);
    expect((await first.stop('SIGTERM')).code).toBe(0);
    expect(pids.filter(identify)).toEqual([]);
    expect(existsSync(join(dir, 'dev.json'))).toBe(false);
    expect(await user.weft('microvm', 'ls')).toMatchObject({
      code: 1,
      stderr: expect.stringContaining('start a local one'),
    });
    expect((await stranger.weft('status')).stderr).toContain(`in ${dir}, which is not running`);
    expect(await stranger.weft('dev', 'reset')).toMatchObject({ code: 1, stderr: expect.stringContaining('--dir') });

    const second = await startDev(scope, user, { address });
    await expect.poll(() => fetchText(endpoint).catch(String)).toBe('boot\nboot\n');
    expect((await user.json('microvm', 'get', 'resting')).status.phase).toBe('Stopped');
    expect((await user.json('microvm', 'get', 'job')).status.phase).toBe('Succeeded');

    const { web } = second.qemus();
    await second.stop('SIGKILL');
    const third = await startDev(scope, user, { address });
    expect(third.qemus()).toEqual({ web });
    await expect.poll(async () => (await user.json('microvm', 'get', 'web')).status.phase).toBe('Running');

    await third.stop('SIGKILL');
    writeFileSync(join(dir, 'notes.txt'), 'mine');
    expect((await user.weft('dev', 'reset')).code).toBe(0);
    expect(identify(web)).toBeUndefined();
    expect(readdirSync(dir).filter((name) => !name.endsWith('.lock'))).toEqual(['notes.txt']);
  });

  it('starts etcd and the agent again when they die, and trusts another issuer if told to', async () => {
    const scope = testScope();
    const user = newUser(scope);
    const address = freshAddress();
    const issuer = await startIssuer(scope, address);
    const dev = await startDev(scope, user, { address, args: ['--oidc-issuer', issuer.url] });
    for (const name of ['etcd', 'agent']) {
      process.kill(dev.pid(name), 'SIGKILL');
      await dev.client.projects.put(`after-${name}`, { spec: {} });
    }
    const { stdout } = await user.start(['project', 'ls'], {
      WEFT_TOKEN: await issuer.sign({ groups: ['weft:admin'] }),
    }).done;
    expect(stdout).toMatch(/after-agent.*after-etcd.*default/s);
    for (const log of ['agent', 'node']) {
      for (const line of readFileSync(join(dev.dir, `a/${log}.log`), 'utf8')
        .trim()
        .split('\n'))
        expect(JSON.parse(line)).toHaveProperty('msg');
    }
  });

  it('names a port that is in use, as the doctor does, and stores nothing', async () => {
    const scope = testScope();
    const user = newUser(scope);
    const address = freshAddress();
    const healthy = await user.json('doctor', '--address', address);
    expect(healthy.items.map(({ check }) => check)).toEqual(
      expect.arrayContaining(['etcd', 'qemu', 'kernel', 'ports', 'KVM', 'IOMMU', 'clock']),
    );
    scope.add(await listen(createServer(), 'the squatter', { address, port: 7443 }));
    const inUse = expect.stringContaining(`${address}:7443: the port is in use`);
    expect(await user.weft('dev', '--address', address)).toMatchObject({ code: 1, stderr: inUse });
    expect(await user.weft('doctor', '--address', address)).toMatchObject({ code: 1, stdout: inUse });
    expect((await user.weft('dev', 'reset')).stderr).toContain('There is no dev cluster');
  });

  it('refuses what would be unsafe', async () => {
    const user = newUser(testScope());
    expect(await user.weft('dev', '--address', '0.0.0.0')).toMatchObject({
      code: 2,
      stderr: expect.stringContaining('loopback'),
    });
    expect(await user.weft('dev', '--oidc-issuer', 'http://issuer.invalid')).toMatchObject({
      code: 2,
      stderr: expect.stringContaining('https'),
    });
    mkdirSync(join(user.home, 'a'));
    expect(await user.weft('dev', 'reset', '--dir', user.home)).toMatchObject({
      code: 1,
      stderr: expect.stringContaining('nothing was deleted'),
    });
    expect(await user.weft('dev', '--dir', user.home)).toMatchObject({
      code: 1,
      stderr: expect.stringContaining("not dev mode's"),
    });
  });

  it('names what to install on a system without apt', async () => {
    const scope = testScope();
    const bin = tempDir(scope);
    symlinkSync(findOnPath('flock'), join(bin, 'flock'));
    const user = newUser(scope, { env: { PATH: bin, XDG_CACHE_HOME: tempDir(scope), WEFT_KERNEL: '' } });
    const { code, stderr } = await user.weft('dev', '--address', freshAddress());
    expect(code).toBe(1);
    expect(stderr).toMatch(/install etcd.*install QEMU.*set WEFT_KERNEL/s);
  });
});
