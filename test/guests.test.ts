import { existsSync, readdirSync, readFileSync, statSync, writeFileSync } from 'node:fs';
import { createServer } from 'node:http';
import { join } from 'node:path';
import { beforeAll, describe, expect, it } from 'vitest';
import { packageFile } from '../src/runtime/files.js';
import { listen } from '../src/runtime/listen.js';
import { identify, runProgram } from '../src/runtime/processes.js';
import { chooseAccelerator } from '../src/vmm/accelerator.js';
import { readConsole, trimConsole } from '../src/vmm/console-log.js';
import { fetchText, launch, newUser, startDev, TINY, WEFT } from './support/cli.js';
import { programs } from './support/programs.js';
import { suiteScope, tempDir, testScope } from './support/scope.js';

describe('real guests, through the CLI', () => {
  const scope = suiteScope();
  let user;
  let dev;
  let microvms;

  beforeAll(async () => {
    user = newUser(scope);
    dev = await startDev(scope, user);
    microvms = dev.client.microvms('default');
  });

  const run = (name, script, ...flags) =>
    user.json('microvm', 'run', name, ...TINY, '--wait', ...flags, '--', 'sh', '-c', script);
  const statusOf = async (name) => (await microvms.get(name)).status;
  const reaches = (name, phase) => expect.poll(async () => (await statusOf(name)).phase).toBe(phase);
  const logsOf = async (name, ...flags) => (await user.weft('microvm', 'logs', name, ...flags)).stdout;

  it("does what the README's first screen says", async () => {
    const readme = readFileSync(packageFile('README.md'), 'utf8');
    const line = /^npx weft (microvm run (?:.*\\\n)*.*)/m.exec(readme)[1];
    const { code, stdout, stderr } = await launch(scope, ['sh', '-c', `"$0" "$1" ${line}`, ...WEFT], { env: user.env })
      .done;
    expect({ code, stderr }).toMatchObject({
      code: 0,
      stderr: expect.stringMatching(/Starting on host-a \((TCG|KVM)/),
    });
    expect(await fetchText(/127[\d.]+:\d+/.exec(stdout)[0])).toBe('hello\n');
    const srv = await runProgram([
      (await programs()).dig,
      `@${dev.address}`,
      '-p',
      '7053',
      '+short',
      'SRV',
      '_weft._tcp.weft.internal',
    ]);
    expect(srv).toBe('0 33 7443 weft-a.weft.internal.\n');
  });

  it('stops with SIGTERM, keeps and grows the scratch disk, and removes it in the end', async () => {
    const script =
      'mkdir -p /www; echo boot >> /www/index.html; df -m / > /www/df; (trap "sleep 1; echo term >> /www/index.html; exit" TERM; httpd -p 80 -h /www; sleep 999 & wait); true';
    const endpoint = (await run('keeper', script, '--port', '80')).status.endpoints[80];
    expect((await user.json('microvm', 'stop', 'keeper', '--wait')).status).toMatchObject({
      phase: 'Stopped',
      exitCode: 143,
    });
    expect(dev.qemus().keeper).toBeUndefined();
    await user.json('microvm', 'start', 'keeper', '--wait');
    await user.json('flavor', 'set', 'tiny', '--scratch', '2Gi');
    await user.json('microvm', 'restart', 'keeper', '--wait');
    expect(await fetchText(endpoint)).toBe('boot\nterm\nboot\nterm\nboot\n');
    expect(Number(/overlay\s+(\d+)/.exec(await fetchText(endpoint, '/df'))[1])).toBeGreaterThan(1800);
    await user.json('flavor', 'set', 'tiny', '--scratch', '1Gi');
    const folders = () => readdirSync(join(dev.dir, 'a/node/guests')).length;
    const before = folders();
    expect((await user.weft('microvm', 'rm', 'keeper', '--wait')).code).toBe(0);
    expect(folders()).toBe(before - 1);
  });

  it('passes arguments and environment as they are, follows the log, and reports the exit code', async () => {
    const awkward = `it's "$HOME" \`id\`, a\\b;\nü -netdev`;
    const command = ['sh', '-c', 'printf "[%s][%s]\\n" "$1" "$V"; sleep 1; echo last >&2; exit 3', 'sh', awkward];
    await user.json('microvm', 'run', 'job', ...TINY, '--env', `V=${awkward}`, '--', ...command);
    expect(await logsOf('job', '-f')).toBe(`[${awkward}][${awkward}]\nlast\n`);
    await reaches('job', 'Failed');
    expect(await statusOf('job')).toMatchObject({ exitCode: 3, console: expect.arrayContaining(['last']) });
    expect(await logsOf('job', '--tail', '1')).toBe('last\n');
  });

  it('cuts a long grace time short when forced', async () => {
    await run(
      'stubborn',
      'trap "echo term" TERM; httpd -p 80; while :; do sleep 0.2; done',
      '-p',
      '80',
      '--stop-grace',
      '1h',
    );
    await microvms.stop('stubborn');
    await expect.poll(() => logsOf('stubborn')).toBe('term\n');
    expect(await user.weft('microvm', 'rm', 'stubborn', '--force', '--wait')).toMatchObject({ code: 0 });
  });

  it("cannot reach the host's loopback", async () => {
    let hits = 0;
    const server = createServer((_, response) => response.end(String(++hits)));
    testScope().add(await listen(server, 'the bait', { address: '127.0.0.1', port: 0 }));
    // Inside QEMU's user network, 10.0.2.2 stands for the host's 127.0.0.1.
    await run(
      'prowler',
      `ip address show eth0; timeout 3 wget -O - http://10.0.2.2:${server.address().port}/ || echo blocked`,
    );
    await reaches('prowler', 'Succeeded');
    expect(await logsOf('prowler')).toMatch(/10\.0\.2\.15.*blocked/s);
    expect(hits).toBe(0);
  });

  it('says why a guest cannot boot, with its last console lines', async () => {
    await user.json('flavor', 'set', 'starved', '--vcpu', '1', '--ram', '72Mi');
    const starved = await user.weft('microvm', 'run', 'starved', '--image', 'busybox', '--flavor', 'starved', '--wait');
    expect(starved).toMatchObject({
      code: 1,
      stderr: expect.stringMatching(/could not boot.*memory.*Last console lines:\n.+/is),
    });
    await user.json('microvm', 'run', 'typo', ...TINY, '--', 'htpd');
    await reaches('typo', 'Failed');
    expect(await statusOf('typo')).toMatchObject({
      exitCode: 127,
      console: ['weft: htpd: no such program in the image'],
    });
  });

  it('outlives the daemon, which adopts it, learns what ended meanwhile, and can stop it', async () => {
    const endpoint = (await run('steady', 'httpd -f -p 80 -h /etc', '--port', '80')).status.endpoints[80];
    const brief = (await run('brief', 'nc -l -p 81 -e true; echo leaving; exit 5', '--port', '81')).status
      .endpoints[81];
    const quitter = (await run('quitter', 'nc -l -p 82 -e true; poweroff -f', '--port', '82')).status.endpoints[82];
    const { instance } = await statusOf('steady');
    const qemu = dev.qemus().steady;
    const daemon = dev.pid('node');
    process.kill(daemon, 'SIGSTOP');
    for (const endpoint of [brief, quitter]) await fetchText(endpoint).catch(() => {});
    await expect.poll(() => dev.qemus().quitter).toBeUndefined();
    process.kill(daemon, 'SIGKILL');
    expect(await fetchText(endpoint, '/passwd')).toContain('root:');
    await expect.poll(() => statusOf('brief')).toMatchObject({ phase: 'Failed', exitCode: 5 });
    await reaches('quitter', 'Failed');
    expect(await logsOf('brief')).toBe('leaving\n');
    expect(await statusOf('steady')).toMatchObject({ phase: 'Running', instance });
    expect(dev.qemus().steady).toBe(qemu);
    await user.json('microvm', 'stop', 'steady', '--wait');
    expect(identify(qemu)).toBeUndefined();
  });

  it('is Unknown while QEMU is frozen, holds nothing else up, and fails when QEMU is killed', async () => {
    await run('frozen', 'sleep 999');
    const qemu = dev.qemus().frozen;
    process.kill(qemu, 'SIGSTOP');
    expect((await run('bystander', 'sleep 999')).status.phase).toBe('Running');
    await expect
      .poll(() => statusOf('frozen'))
      .toMatchObject({ phase: 'Unknown', reason: expect.stringContaining('monitor') });
    expect(dev.qemus().frozen).toBe(qemu);
    process.kill(qemu, 'SIGKILL');
    await expect
      .poll(() => statusOf('frozen'))
      .toMatchObject({ phase: 'Failed', reason: expect.stringContaining('killed') });
  });

  it('boots again after its QEMU was ended as a host that shuts down ends it', async () => {
    const { instance } = await statusOf('bystander');
    process.kill(dev.qemus().bystander, 'SIGTERM');
    await expect
      .poll(() => statusOf('bystander'))
      .toSatisfy((status) => status.phase === 'Running' && status.instance !== instance);
  });

  it('fails clearly when its published port has been taken', async () => {
    const [address, port] = (await statusOf('steady')).endpoints[80].split(':');
    testScope().add(await listen(createServer(), 'the squatter', { address, port: Number(port) }));
    expect(await user.weft('microvm', 'start', 'steady', '--wait')).toMatchObject({
      code: 1,
      stderr: expect.stringContaining(`${port}: the port is in use`),
    });
  });

  it("shows a guest's escape sequences as text on a terminal", async () => {
    await run('painter', "printf '\\033]0;owned\\007plain\\n'");
    await reaches('painter', 'Succeeded');
    const { stdout } = await launch(
      scope,
      ['script', '-qec', `"${WEFT.join('" "')}" microvm logs painter`, '/dev/null'],
      { env: user.env },
    ).done;
    expect(stdout).toContain('\ufffd]0;owned\ufffdplain');
  });
});

describe('the console log', () => {
  it('keeps its end, and gives the rest of the disk back', async () => {
    const dir = tempDir(testScope());
    writeFileSync(join(dir, 'console.log'), `${'x'.repeat(8 * 2 ** 20)}\nend\n`);
    await trimConsole(dir);
    expect(statSync(join(dir, 'console.log')).blocks * 512).toBeLessThan(3 * 2 ** 20);
    const { value } = await readConsole(dir, { follow: () => false }, testScope().signal).next();
    expect([value.length, value.includes(0), String(value.subarray(-4))]).toEqual([2 ** 20, false, 'end\n']);
  });
});

describe('the choice of KVM', () => {
  const choose = (flags, qemuScript, wanted = 'auto') => {
    const qemu = join(tempDir(testScope()), 'qemu');
    writeFileSync(qemu, `#!/bin/sh\ntouch "$0.ran"\n${qemuScript}\n`, { mode: 0o755 });
    const host = { cpuinfo: `flags\t: fpu ${flags}\nbogomips\t: 5000.00\n`, device: '/dev/null' };
    return chooseAccelerator(wanted, { qemu, kernel: 'vmlinuz' }, host).then((choice) => ({
      ...choice,
      tried: existsSync(`${qemu}.ran`),
    }));
  };

  it('needs the CPU flag, and then a trial boot that gets to its end', async () => {
    const boots = 'echo "Kernel panic - not syncing: VFS: Unable to mount root fs"';
    expect(await choose('', boots)).toMatchObject({
      kind: 'tcg',
      tscKhz: 2_500_000,
      tried: false,
      note: expect.stringContaining('vmx or svm'),
    });
    expect(await choose('vmx', 'echo no entry >&2; exit 1')).toMatchObject({
      kind: 'tcg',
      note: expect.stringContaining('no entry'),
    });
    expect(await choose('svm', boots)).toMatchObject({ kind: 'kvm', tried: true });
    await expect(choose('', boots, 'kvm')).rejects.toThrow('asks for KVM');
  });
});
