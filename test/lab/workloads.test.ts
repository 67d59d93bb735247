import { randomBytes } from 'node:crypto';
import {
  mkdirSync,
  readdirSync,
  readFileSync,
  readlinkSync,
  renameSync,
  statSync,
  symlinkSync,
  truncateSync,
  writeFileSync,
} from 'node:fs';
import { join } from 'node:path';
import { PassThrough } from 'node:stream';
import { beforeAll, describe, expect, it } from 'vitest';
import { fetchText, launch, newUser, startDev, TINY, WEFT } from '../support/cli.js';
import { layer, sha256, writeLayout } from '../support/oci.js';
import { programs } from '../support/programs.js';
import { startRegistry } from '../support/registry.js';
import { suiteScope, tempDir, testScope } from '../support/scope.js';

const SECRET = `it's a "secret",\n${randomBytes(8).toString('hex')}`;

const CAN_SETUID = { 'SCHILY.xattr.security.capability': Buffer.from('0100000280'.padEnd(40, '0'), 'hex') };

describe("tenants' workloads in real guests", () => {
  const scope = suiteScope();
  let user;
  let dev;
  let microvms;
  let layout;

  const weft = async (...args) => {
    const { code, stdout, stderr } = await user.weft(...args);
    if (code !== 0) throw new Error(stderr);
    return stdout;
  };
  const statusOf = async (name) => (await microvms.get(name)).status;
  async function exec(name, request, options?) {
    const result = { stdout: '', stderr: '' };
    for await (const { stdout = '', stderr = '', exitCode } of microvms.exec(name, request, options))
      Object.assign(result, { stdout: result.stdout + stdout, stderr: result.stderr + stderr, exitCode });
    return result;
  }
  const sh = async (name, script, more?) => {
    const { stdout, stderr } = await exec(name, { command: ['sh', '-c', script], builtin: true, ...more });
    return stdout + stderr;
  };

  beforeAll(async () => {
    user = newUser(scope, { env: { PASSWORD: SECRET } });
    dev = await startDev(scope, user);
    microvms = dev.client.microvms('default');
    // It has no shell: its one program is busybox under the name httpd.
    const base = layer([
      { name: 'opt/bin/httpd', content: readFileSync((await programs()).busybox), mode: 0o755, pax: CAN_SETUID },
      { name: 'etc/passwd', content: 'root:x:0:0::/root:\napp:x:1000:1001::/home/app:\n' },
      { name: 'etc/group', content: 'app:x:1001:\nvideo:x:44:app\n' },
      { name: 'site/index.html', content: 'old\n' },
      { name: 'site/gone', content: 'x' },
      { name: 'run/app/', uid: 1000, gid: 1001, mode: 0o750 },
      { name: 'data/', uid: 1000, gid: 1001, mode: 0o700 },
    ]);
    const top = layer([{ name: 'site/index.html', content: 'new\n' }, { name: 'site/.wh.gone' }]);
    const config = {
      Entrypoint: ['httpd', '-f'],
      Cmd: ['-p', '80'],
      Env: ['PATH=/opt/bin', 'A=image', 'B=image'],
      User: 'app',
      WorkingDir: '/site',
    };
    layout = writeLayout(tempDir(scope), { layers: [base, top], config });
  });

  it('pulls a private image with no shell, and runs it as Docker would, with its secrets, config and volume', async () => {
    const registry = await startRegistry(scope, { users: { ana: 'sesame' } });
    const digest = await registry.push(layout, 'team/app:1');
    await weft('registry', 'set', 'local', '--host', registry.host, '--plain-http');
    await dev.client.secrets('default').put('pull', { spec: { data: { username: 'ana', password: 'sesame' } } });
    await weft('secret', 'set', 'db', '--from-env', 'password=PASSWORD');
    await weft('volume', 'set', 'data', '--size', '32Mi');
    const flags =
      '--flavor tiny -p 80 --pull-secret pull -e B=mine --secret PW=db/password --secret /etc/db/pw=db/password -v data:/data --config mode=first --wait';
    const { status } = await user.json(
      'microvm',
      'run',
      'app',
      '--image',
      `${registry.host}/team/app:1`,
      ...flags.split(' '),
    );
    expect(status).toMatchObject({ ready: true, imageDigest: digest, configRevision: 1, appliedConfigRevision: 1 });
    expect(await fetchText(status.endpoints[80])).toBe('new\n');
    expect(
      await sh(
        'app',
        'id; pwd; ls; echo $HOME $A $B; stat -c "%u:%g %a" / /run/app /data /etc/db /etc/db/pw; ls -A /data; cat /run/weft/config/mode',
      ),
    ).toBe(
      'uid=1000(app) gid=1001(app) groups=44(video),1001(app)\n/site\nindex.html\n/home/app image mine\n0:0 755\n1000:1001 750\n1000:1001 700\n1000:1001 755\n1000:1001 400\nfirst',
    );
    expect(await sh('app', 'printf %s "$PW"; cat /etc/db/pw; sync')).toBe(SECRET + SECRET);
    expect(await sh('app', 'grep CapPrm /proc/$(pidof httpd)/status')).toMatch(/\t0+80\n$/);
    expect(await exec('app', { command: ['sh'] })).toMatchObject({
      exitCode: 127,
      stderr: 'weft: sh: no such program in the image\n',
    });
  });

  it("leaves the secret in no file of the cluster's, and in no process's arguments", () => {
    const files = readdirSync(dev.dir, { recursive: true }).map((file) => join(dev.dir, file));
    const processes = readdirSync('/proc')
      .filter(Number)
      .map((pid) => `/proc/${pid}/cmdline`);
    const holds = (file) => {
      try {
        return statSync(file).isFile() && readFileSync(file).includes(SECRET.slice(-16));
      } catch {
        return false;
      }
    };
    expect(files.some((file) => file.endsWith('scratch.img'))).toBe(true);
    expect([...files, ...processes].filter(holds)).toEqual([]);
  });

  it('swaps the whole config at once, without a restart', async () => {
    const { instance } = await statusOf('app');
    const set = (value) =>
      microvms.update('app', ({ spec }) => ({ spec: { ...spec, config: { mode: value, twin: value } } }));
    await set('0');
    await expect.poll(async () => (await statusOf('app')).appliedConfigRevision).toBe(2);
    const reader = sh(
      'app',
      'until [ "$a" = last ]; do cd /run/weft/config; read a <mode; read b <twin; echo "$a $b"; done | uniq',
    );
    for (const value of ['1', '2', '3', 'last']) {
      const { configRevision } = (await set(value)).status;
      await expect.poll(async () => (await statusOf('app')).appliedConfigRevision).toBe(configRevision);
    }
    expect(await reader).toMatch(/^((\w+) \2\n)+$/);
    await weft('microvm', 'config', 'set', 'app', 'app.yaml=a: "b"\nc: ü\\n', 'empty=');
    expect(await user.json('microvm', 'config', 'unset', 'app', 'twin', 'mode', '--wait')).toMatchObject({
      revision: 8,
      appliedRevision: 8,
    });
    expect(await sh('app', 'cd /run/weft/config; ls; cat *')).toBe('app.yaml\nempty\na: "b"\nc: ü\\n');
    expect(await weft('microvm', 'config', 'ls', 'app')).toContain('app.yaml');
    expect((await statusOf('app')).instance).toBe(instance);
  });

  it('runs a program with input, both outputs and the exit code, or on a terminal', async () => {
    const bytes = randomBytes(2 ** 21);
    writeFileSync(join(user.home, 'bytes'), bytes);
    const cli = `"${WEFT.join('" "')}" microvm exec app --builtin`;
    const inShell = (...command) => launch(scope, command, { env: user.env, cwd: user.home }).done;
    expect(
      await inShell(
        'sh',
        '-c',
        `${cli} -u 7:8 -w / -e A=mine -- sh -c 'cat; echo $(id -u) $(id -g) $PWD $A >/dev/stderr; exit 9' <bytes >copy`,
      ),
    ).toMatchObject({ code: 9, stderr: '7 8 / mine\n' });
    expect(sha256(readFileSync(join(user.home, 'copy')))).toBe(sha256(bytes));
    expect(await inShell('sh', '-c', `${cli} -- head -c 3 </dev/zero`)).toMatchObject({ code: 0, stdout: '\0\0\0' });
    expect(
      await inShell('script', '-qec', `stty rows 30 cols 90; ${cli} -- sh -c 'tty; stty size; exit 4'`, '/dev/null'),
    ).toMatchObject({ code: 4, stdout: expect.stringMatching(/\/dev\/pts\/\d+\r\n30 90/) });

    const input = new PassThrough({ objectMode: true });
    const script = 'trap "stty size" WINCH; echo ready; while :; do sleep 0.1; done';
    let screen = '';
    for await (const { stdout = '', exitCode } of microvms.exec(
      'app',
      { command: ['sh', '-c', script], builtin: true, terminal: { rows: 1, columns: 1 } },
      { input },
    )) {
      screen += stdout;
      if (screen.endsWith('ready\r\n')) input.write({ resize: { rows: 40, columns: 100 } });
      if (screen.endsWith('40 100\r\n')) input.write({ data: Buffer.from('\x03') });
      screen += exitCode ?? '';
    }
    expect(screen).toMatch(/40 100.*130$/s);
  });

  it('lets no unread session hold up another, and hangs up on the program when its caller leaves', async () => {
    const flood = microvms.exec('app', { command: ['yes'], builtin: true });
    await flood.next();
    expect(await Promise.all([1, 2, 3].map((n) => sh('app', `echo ${n}`)))).toEqual(['1\n', '2\n', '3\n']);
    expect(await sh('app', 'ps | grep -c [y]es$')).toBe('1\n');
    await flood.return();
    await expect.poll(() => sh('app', 'ps | grep -c [y]es$')).toBe('0\n');
    await expect(exec('app', { command: ['a\0'] })).rejects.toMatchObject({ code: 'invalid' });
    expect(readFileSync(join(dev.dir, 'a/audit.log'), 'utf8')).toMatch(/"operation":"execInMicroVM".*"status":101/);
  });

  it('copies files and folders in and out, and forwards a port that is not published', async () => {
    const site = join(user.home, 'my site');
    mkdirSync(join(site, 'deep'), { recursive: true });
    writeFileSync(join(site, 'deep/run.sh'), 'copied\n', { mode: 0o755 });
    symlinkSync('deep/run.sh', join(site, 'link'));
    await weft('microvm', 'cp', 'my site', 'app:/data');
    await weft('microvm', 'cp', 'my site/link', 'app:/data/kept');
    await weft('microvm', 'cp', 'app:/data/my site/', 'back');
    await weft('microvm', 'cp', 'app:index.html', 'back');
    const back = (path) => join(user.home, 'back', path);
    expect([
      readlinkSync(back('link')),
      statSync(back('link')).mode & 0o700,
      readFileSync(back('index.html'), 'utf8'),
    ]).toEqual(['deep/run.sh', 0o700, 'new\n']);
    expect(await user.weft('microvm', 'cp', 'app:/absent', '.')).toMatchObject({
      code: 1,
      stderr: expect.stringContaining('No such file'),
    });
    expect(await user.weft('microvm', 'cp', 'bytes', 'app:/etc')).toMatchObject({
      code: 1,
      stderr: expect.stringContaining('Permission denied'),
    });

    writeFileSync(join(user.home, 'endless'), '');
    truncateSync(join(user.home, 'endless'), 2 ** 32);
    await sh('app', 'echo old > /dev/shm/endless');
    expect((await user.weft('microvm', 'cp', 'endless', 'app:/dev/shm')).stderr).toContain('No space left');
    expect(await sh('app', 'cat /dev/shm/endless; ls -A /dev/shm')).toBe('old\nendless\n');

    await sh('app', 'httpd -p 127.0.0.1:81 -h /data');
    const forward = user.start(['microvm', 'port-forward', 'app', ':81', ':82']);
    await expect.poll(() => forward.stdout).toContain('app:82');
    const [open, closed] = forward.stdout.match(/127[\d.]+:\d+/g);
    expect(await Promise.all([1, 2, 3].map(() => fetchText(open, '/kept')))).toEqual(Array(3).fill('copied\n'));
    await expect(fetchText(closed)).rejects.toThrow();
    await expect.poll(() => forward.stderr).toContain('port 82: the guest refused: Connection refused');
    forward.child.kill('SIGINT');
    expect((await forward.done).code).toBe(0);
  });

  it('takes config and sessions again after its daemon was killed in the middle of one', async () => {
    const flood = exec('app', { command: ['yes'], builtin: true }).catch((error) => error.code);
    await expect.poll(() => sh('app', 'ps | grep -c [y]es$')).toBe('1\n');
    process.kill(dev.pid('node'), 'SIGKILL');
    expect(await flood).toBe('host_unreachable');
    await weft('microvm', 'config', 'set', 'app', 'after=wards', '--wait');
    expect(await sh('app', 'cat /run/weft/config/after; ps | grep -c [y]es$')).toBe('wards0\n');
  });

  it('hands a grown volume to the next microVM, runs an imported image, and caps the scratch disk', async () => {
    await microvms.delete('app');
    await weft('volume', 'set', 'data', '--size', '200Mi');
    await weft('volume', 'set', 'inner', '--size', '16Mi');
    await weft('image', 'import', 'mine', layout);
    await weft('flavor', 'set', 'cramped', '--vcpu', '1', '--ram', '128Mi', '--scratch', '16Mi', '--shm', '7Mi');
    await weft(
      ...'microvm run heir --image mine --flavor cramped -u root -v inner:/data/in -v data:/data --wait -- -p 8080'.split(
        ' ',
      ),
    );
    const sizes = (await sh('heir', 'df -m /data /data/in /dev/shm'))
      .split('\n')
      .slice(1, 4)
      .map((line) => Number(line.split(/ +/)[1]));
    expect([sizes[0] > 150, sizes[1] < 16, sizes[2]]).toEqual([true, true, 7]);
    expect(
      await sh('heir', 'cat /data/kept; ps | grep -c "[h]ttpd -f -p 8080"; dd if=/dev/zero of=/fill bs=1M count=32'),
    ).toMatch(/^copied\n1\n.*No space left/s);
    await weft('microvm', 'stop', 'heir', '--wait');
    const volumes = join(dev.dir, 'a/node/volumes');
    renameSync(volumes, `${volumes}.away`);
    expect((await user.weft('microvm', 'start', 'heir', '--wait')).stderr).toContain('is missing from its host');
    renameSync(`${volumes}.away`, volumes);
    await weft('microvm', 'start', 'heir', '--wait');
    expect(await sh('heir', 'rm /fill && touch /again && echo writable')).toBe('writable\n');
    await weft('microvm', 'rm', 'heir', '--wait');
    expect(readdirSync(join(dev.dir, 'a/node/volumes'))).toHaveLength(2);
    await weft('volume', 'rm', 'data', 'inner');
    await expect.poll(() => readdirSync(join(dev.dir, 'a/node/volumes'))).toEqual([]);
  });

  it('restarts with backoff while the control plane is away, and kills after the grace time', async () => {
    const script =
      'echo boot >> /boots; [ $(wc -l < /boots) -ge 2 ] || exec nc -l -p 80 -e false; trap "echo term" TERM; httpd -p 80 -h /; while :; do sleep 1; done';
    const { status } = await user.json(
      'microvm',
      'run',
      'phoenix',
      ...TINY,
      '-p',
      '80',
      '--restart',
      'on-failure',
      '--stop-grace',
      '1s',
      '--wait',
      '--',
      'sh',
      '-c',
      script,
    );
    const agent = dev.pid('agent');
    process.kill(agent, 'SIGSTOP');
    testScope().defer(() => process.kill(agent, 'SIGCONT'));
    await expect.poll(() => fetchText(status.endpoints[80], '/boots')).toBe('boot\nboot\n');
    process.kill(agent, 'SIGCONT');
    await expect
      .poll(() => statusOf('phoenix'))
      .toMatchObject({ phase: 'Running', restarts: 1, instance: status.instance });
    expect((await user.json('microvm', 'stop', 'phoenix', '--wait')).status.exitCode).toBe(137);
    expect(await weft('microvm', 'logs', 'phoenix')).toContain('term\n');
    expect(await user.weft('microvm', 'exec', 'phoenix', '--', 'true')).toMatchObject({
      code: 1,
      stderr: 'error: microvm phoenix is not running: it is Stopped\n',
    });
  });

  it('fails with the cause if the image is for another machine', async () => {
    const registry = await startRegistry(testScope());
    await registry.push(
      writeLayout(tempDir(scope), { layers: [layer([{ name: 'x' }])], architecture: 'arm64' }),
      'arm:1',
    );
    await dev.client.registries.put('arm', { spec: { host: registry.host, plainHttp: true } });
    expect(
      await user.weft('microvm', 'run', 'arm', '--image', `${registry.host}/arm:1`, '--flavor', 'tiny', '--wait'),
    ).toMatchObject({ code: 1, stderr: expect.stringContaining('arm64') });
  });
});
