import {
  appendFileSync,
  cpSync,
  existsSync,
  mkdirSync,
  readdirSync,
  readFileSync,
  readlinkSync,
  realpathSync,
  statSync,
  writeFileSync,
} from 'node:fs';
import { dirname, join } from 'node:path';
import { beforeAll, describe, expect, it } from 'vitest';
import { systemctlCalls } from '../../src/cluster/host-units.js';
import { endOfLife } from '../../src/cluster/node-runtime.js';
import { readApplianceImage } from '../../src/runtime/appliance-image.js';
import { packageFile, userFolder } from '../../src/runtime/files.js';
import { runProgram } from '../../src/runtime/processes.js';
import { sha256 } from '../../src/runtime/secrets.js';
import { bundleFolder, fetchBundles, launcherPath } from '../../src/toolchain/cache.js';
import { launch, newUser, startDev, TINY, WEFT } from '../support/cli.js';
import { builtImage } from '../support/image.js';
import { programs } from '../support/programs.js';
import { suiteScope, tempDir, testScope } from '../support/scope.js';

const withSystemd = (path) => `env LD_LIBRARY_PATH="$LD_LIBRARY_PATH:$root/usr/lib/x86_64-linux-gnu/systemd" ${path}`;
const systemd = {
  name: 'systemd-tools',
  packages: ['systemd'],
  libraries: true,
  programs: {
    systemctl: withSystemd('"$(ls "$root/usr/bin/systemctl" "$root/bin/systemctl" 2>/dev/null | head -1)"'),
    'systemd-analyze': withSystemd('"$root/usr/bin/systemd-analyze"'),
  },
  elsewhere: 'run this on Debian',
};

const suite = suiteScope();
const text = (...path) => readFileSync(join(...path), 'utf8');
const modeOf = (...path) => statSync(join(...path)).mode & 0o7777;
const slow = { timeoutMs: 300_000 };
let image;
let tools;
let host;

beforeAll(async () => {
  tools = await programs();
  [image] = await Promise.all([builtImage(), fetchBundles([systemd], {})]);
  const dir = tempDir(suite);
  await runProgram(['tar', '-xf', join(image, 'weft-host.tar.gz'), '-C', dir], slow);
  expect(readdirSync(dir)).toEqual(['weft-host']);
  host = join(dir, 'weft-host');
}, 600_000);

describe('weft appliance build', () => {
  it('lists and checksums what it made, for anyone to read', async () => {
    const checked = await runProgram(['sha256sum', '-c', 'SHA256SUMS'], { cwd: image });
    const files = ['contents.txt', 'image.json', 'initrd.cpio', 'root.squashfs', 'vmlinuz', 'weft-host.tar.gz'];
    expect(checked).toBe(files.map((name) => `${name}: OK\n`).join(''));
    expect(readdirSync(image).map((name) => modeOf(image, name))).toEqual(Array(7).fill(0o644));
    const { version, dependencies, devDependencies } = JSON.parse(text(packageFile('package.json')));
    expect(await readApplianceImage(image)).toMatchObject({ version, node: process.versions.node });

    const contents = text(image, 'contents.txt');
    const debs = ['etcd-server', 'nats-server', 'skopeo', 'libc6', 'ca-certificates'];
    for (const name of [
      ...['weft', 'node', 'kernel'].map((each) => `all program ${each}`),
      ...debs.map((each) => `appliance deb ${each}`),
      'host deb qemu-system-x86',
      ...Object.keys(dependencies).map((each) => `all npm ${each}`),
    ])
      expect(contents).toMatch(new RegExp(`^${name} \\d`, 'm'));
    for (const name of Object.keys(devDependencies).filter((each) => !each.startsWith('@types/')))
      expect(contents).not.toContain(` ${name} `);
  });

  it("leaves in no secret, and nothing of the builder's", async () => {
    const root = join(tempDir(testScope()), 'root');
    await runProgram([tools.unsquashfs, '-d', root, join(image, 'root.squashfs')], slow);
    const trees = [root, host, join(image, 'initrd.cpio'), join(image, 'contents.txt')];
    const grep = (...args) => runProgram(['grep', '-rl', ...args, ...trees], { ...slow, okCodes: [0, 1] });
    const registry = (await runProgram(['npm', 'config', 'get', 'registry'])).trim();
    const traces = [packageFile('dist'), packageFile('node_modules'), userFolder('CACHE'), `"resolved": "${registry}`];
    expect(await grep('-F', ...traces.flatMap((trace) => ['-e', trace]))).toBe('');
    expect(await grep('-I', '-E', '-e', '^-----BEGIN [A-Z ]*PRIVATE KEY-----$')).toBe('');
    expect(readdirSync(join(root, 'etc')).sort()).toEqual(['group', 'nsswitch.conf', 'passwd', 'ssl', 'weft']);
    for (const folder of ['etc/weft', 'var/lib/weft', 'root']) expect(readdirSync(join(root, folder))).toEqual([]);
    expect(text(root, 'etc/ssl/certs/ca-certificates.crt').split('BEGIN CERTIFICATE').length).toBeGreaterThan(100);

    const marked = '( -name .* -o -name *.map -o -lname /* -o -type f -newermt 2020-01-02 )'.split(' ');
    expect(await runProgram(['find', root, host, ...marked])).toBe('');
  });

  it.each([
    ['20.20.2', '2026-04-30'],
    ['22.1.0', '2027-04-30'],
    ['23.11.0', '2025-06-01'],
    ['24.16.0', '2028-04-30'],
    ['26.0.0', '2029-04-30'],
  ])('knows that Node %s ends on %s', (version, day) => expect(endOfLife(version)).toBe(day));

  it('warns of a Node past its end of life, and leaves alone a folder that is no image', async () => {
    const scope = testScope();
    const user = newUser(scope);
    const end = endOfLife(process.versions.node);
    writeFileSync(join(user.home, 'notes.txt'), 'mine');
    const build = (days) => {
      const NODE_OPTIONS = `--import=data:text/javascript,Date.now=()=>${Date.parse(end) + days * 86_400_000}`;
      return user.start(['appliance', 'build', '--out', '.'], { NODE_OPTIONS }).done;
    };
    const [before, after] = await Promise.all([build(0), build(1)]);
    expect(before.stderr).not.toContain('warning');
    expect(after.stderr).toContain(`warning: Node ${process.versions.node} reached its end of life on ${end}`);
    expect(after).toMatchObject({
      code: 1,
      stderr: expect.stringContaining('notes.txt, which is no part of an image'),
    });
    expect(readdirSync(user.home)).toEqual(['notes.txt']);
  });

  it('refuses a --node that is missing, no Node, or too old', async () => {
    const user = newUser(testScope());
    const old = `int puts(const char *); int main(int n, char **_) { puts(n == 2 ? "v18.1.0" : "{\\"version\\":\\"18.1.0\\"}"); return 0; }`;
    writeFileSync(join(user.home, 'old.c'), old);
    await runProgram([tools.cc, '-static', '-o', 'old', 'old.c'], { cwd: user.home });
    const cases = {
      missing: 'ENOENT',
      'old.c': 'no x86-64 Linux program',
      '/bin/true': 'not Node',
      old: '20.19 or later',
    };
    for (const [node, why] of Object.entries(cases)) {
      const run = await user.weft('appliance', 'build', '--out', 'image', '--node', node);
      expect(run).toMatchObject({ code: 1, stderr: expect.stringContaining(why) });
    }
    expect(existsSync(join(user.home, 'image'))).toBe(false);
  });

  it('keeps the image that was there when it is interrupted', async () => {
    const scope = testScope();
    const user = newUser(scope, { env: { XDG_CACHE_HOME: tempDir(scope) } });
    cpSync(join(image, 'image.json'), join(user.home, 'image/image.json'));
    const run = user.start(['appliance', 'build', '--out', 'image']);
    await expect.poll(() => run.stderr).toContain('Fetching');
    run.child.kill('SIGINT');
    expect(await run.done).toMatchObject({ code: 1, stderr: expect.stringContaining('interrupted') });
    expect(readdirSync(user.home, { recursive: true })).toEqual(['image', 'image/image.json']);
  });
});

describe('the host package', () => {
  it('runs a jailed guest with no network and an empty cache, and stops it once the daemon is gone', async () => {
    const scope = testScope();
    const cache = tempDir(scope);
    const weft = join(host, 'bin/weft');
    // Dev mode stands in for the cluster, and these two are no part of a host.
    const PATH = [dirname(tools.etcd), dirname(tools.nats), '/usr/bin', '/bin'].join(':');
    const command = ['unshare', '--net', 'sh', '-c', '"$0" link set lo up && exec "$@"'];
    const ip = launcherPath(join(host, 'programs'), 'ip');
    const user = newUser(scope, { command: [...command, ip, weft], env: { XDG_CACHE_HOME: cache, PATH } });
    const dev = await startDev(scope, user);
    const inside = (...args) =>
      launch(scope, ['nsenter', `--net=/proc/${dev.run.child.pid}/ns/net`, weft, ...args], { env: user.env }).done;
    expect(await inside('microvm', 'run', 'idle', ...TINY, '--wait')).toMatchObject({ code: 0 });
    const qemu = `/proc/${dev.qemus().idle}`;
    expect(readlinkSync(`${qemu}/exe`)).toBe(join(host, 'programs/usr/bin/qemu-system-x86_64'));
    expect(text(qemu, 'status')).not.toMatch(/^Uid:\t0\t/m);
    expect(readdirSync(`${qemu}/root`)).not.toContain('root');
    expect(readdirSync(cache)).toEqual([]);
    for (const program of ['nft', 'skopeo', 'zstd'])
      await runProgram([launcherPath(join(host, 'programs'), program), '--version']);

    const stopGuests = () => inside('node', 'stop-guests', '--dir', join(dev.dir, 'a/node'));
    expect(await stopGuests()).toMatchObject({ code: 1, stderr: expect.stringContaining('already running') });
    await inside('dev', 'kill', 'a', '--node');
    expect(dev.qemus()).toHaveProperty('idle');
    expect(await stopGuests()).toMatchObject({ code: 0 });
    expect(dev.qemus()).toEqual({});
  });
});

describe('weft node install', () => {
  function setUp(weft = [join(host, 'bin/weft')]) {
    const scope = testScope();
    const PATH = `${launcherPath(bundleFolder(systemd), '')}:${process.env.PATH}`;
    const user = newUser(scope, { command: weft, env: { PATH } });
    const root = tempDir(scope);
    const bundle = (folder, name, more = {}) => {
      const files = {
        'node.yaml': `{ name: ${name}, address: 192.0.2.1, caFile: ca.pem }`,
        'join.token': name,
        ...more,
      };
      mkdirSync(join(user.home, folder));
      for (const [file, content] of Object.entries(files)) writeFileSync(join(user.home, folder, file), content);
      const sums = Object.entries(files).map(([file, content]) => `${sha256(content)}  ${file}\n`);
      writeFileSync(join(user.home, folder, 'SHA256SUMS'), sums.join(''));
    };
    bundle('a', 'host-a', { 'bundle.json': '{ "format": 1 }' });
    bundle('plain', 'gpu-1');
    return { root, user, install: (...args) => user.weft('node', 'install', '--root', root, ...args) };
  }

  const refused = (why) => ({ code: 1, stderr: expect.stringContaining(why) });

  it('writes nothing when it refuses', async () => {
    const { root, user, install } = setUp();
    expect(await install()).toMatchObject(refused('needs --bundle'));
    expect(await install('--bundle', '.')).toMatchObject(refused('holds no bundle'));
    expect(await install('--bundle', 'a')).toMatchObject(refused('--appliance'));
    expect(await install('--bundle', 'a', '--appliance', 'a')).toMatchObject(refused('holds no appliance image'));
    expect(await install('--bundle', 'plain', '--dir', '/a\nb')).toMatchObject(refused('control character'));
    writeFileSync(join(user.home, 'a/join.token'), 'cut short');
    expect(await install('--bundle', 'a', '--appliance', image)).toMatchObject(refused('copy it again'));
    expect(readdirSync(root)).toEqual([]);
    expect(await setUp(WEFT).install('--bundle', 'plain')).toMatchObject(refused('only the host package'));
  });

  it('sets up units that systemd accepts, can be repeated, and upgrades', async () => {
    const { root, install } = setUp();
    const dir = '/srv/we ft/%h$HOME"x';
    const units = join(root, 'etc/systemd/system');
    const names = ['weft-node.service', 'weft-guests.service'];
    const release = (link) => realpathSync(join(root, 'opt/weft', link));
    expect(await install('--bundle', 'a', '--appliance', image, '--dir', dir)).toMatchObject({ code: 0 });
    const unit = text(units, 'weft-node.service');
    expect(unit).toContain(
      'node run --bundle "/etc/weft/bundle" --appliance "/opt/weft/appliance" --dir "/srv/we ft/%%h$$HOME\\"x"\n',
    );
    expect(readdirSync(join(units, 'multi-user.target.wants')).sort()).toEqual(names.toSorted());
    expect([modeOf(root, 'etc/weft/bundle'), modeOf(root, 'etc/weft/bundle/join.token')]).toEqual([0o700, 0o600]);
    expect(await readApplianceImage(join(root, 'opt/weft/appliance'))).toEqual(await readApplianceImage(image));
    const command = join(root, readlinkSync(join(root, 'usr/local/bin/weft')));
    expect(await runProgram([command, '--version'])).toBe(await runProgram([...WEFT, '--version']));

    for (const folder of ['lib/systemd/system', 'usr/lib/systemd/system']) {
      const from = join(bundleFolder(systemd), folder);
      if (existsSync(from)) cpSync(from, join(root, folder), { recursive: true, verbatimSymlinks: true });
    }
    cpSync('/bin/true', join(root, 'bin/true'));
    const verify = [launcherPath(bundleFolder(systemd), 'systemd-analyze'), 'verify', '--man=no', `--root=${root}`];
    expect(await launch(testScope(), [...verify, ...names]).done).toMatchObject({ code: 0, stdout: '', stderr: '' });

    const first = release('current');
    expect(await install()).toMatchObject({ code: 0 });
    expect(readdirSync(join(root, 'opt/weft/releases'))).toHaveLength(1);
    writeFileSync(join(root, dir, 'identity'), '');
    expect(await install('--dir', '/other')).toMatchObject(refused('keeps its state in'));
    expect(await install('--bundle', 'plain')).toMatchObject(refused('holds the state of host-a'));

    // Each added line makes the package another build.
    const sums = text(host, 'SHA256SUMS');
    testScope().defer(() => writeFileSync(join(host, 'SHA256SUMS'), sums));
    const upgrade = (line) => {
      appendFileSync(join(host, 'SHA256SUMS'), `${line}\n`);
      return install();
    };
    mkdirSync(join(root, 'opt/weft/releases/0.0.1+00000000'));
    expect(await upgrade(sums.split('\n')[0])).toMatchObject({ code: 0 });
    const second = release('current');
    expect([release('previous'), second === first]).toEqual([first, false]);
    expect(await upgrade(`${'0'.repeat(64)}  ./LICENSE`)).toMatchObject(refused('is damaged'));
    expect(release('current')).toBe(second);
    expect(readdirSync(join(root, 'opt/weft/releases'))).toHaveLength(2);
    expect(text(units, 'weft-node.service')).toBe(unit);
  });

  it("never restarts the guests' unit", () => {
    const restarts = (start) => systemctlCalls('/', start).filter(([verb]) => verb === 'restart');
    expect([restarts(true), restarts(false)]).toEqual([[['restart', 'weft-node.service']], []]);
  });
});
