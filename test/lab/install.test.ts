import { chmodSync, chownSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, it } from 'vitest';
import { packageFile } from '../../src/runtime/files.js';
import { runProgram } from '../../src/runtime/processes.js';
import { fetchText, HELLO, launch, newUser, startDev, TINY, WEFT } from '../support/cli.js';
import { tempDir, testScope } from '../support/scope.js';

const checkout = packageFile('');
const NOBODY = 65534;

function npm(cwd, ...args) {
  const env = Object.fromEntries(
    Object.entries(process.env).filter(([name]) => !/^npm_(package|lifecycle|command|config_local_prefix)/.test(name)),
  );
  return runProgram(['npm', ...args], { cwd, env, timeoutMs: 500_000 });
}

async function bootsAGuest(scope, user) {
  const dev = await startDev(scope, user);
  const { status } = await user.json('microvm', 'run', 'web', ...TINY, '--port', '80', '--wait', '--', ...HELLO);
  expect(await fetchText(status.endpoints[80])).toBe('hello\n');
  return dev;
}

describe('installed outside the checkout', () => {
  it('from npm pack: a user without root fetches the programs, boots a guest, and uses the typed client', async () => {
    const scope = testScope();
    const dir = tempDir(scope);
    chmodSync(dir, 0o755);
    const tarball = (await npm(checkout, 'pack', '--silent', '--pack-destination', dir)).trim();
    writeFileSync(join(dir, 'package.json'), '{ "type": "module" }');
    await npm(dir, 'install', `./${tarball}`);
    const command = [
      'setpriv',
      `--reuid=${NOBODY}`,
      `--regid=${NOBODY}`,
      '--clear-groups',
      join(dir, 'node_modules/.bin/weft'),
    ];
    const user = newUser(scope, { command, env: { XDG_CACHE_HOME: '', http_proxy: process.env.http_proxy } });
    chownSync(user.home, NOBODY, NOBODY);
    const dev = await bootsAGuest(scope, user);
    expect(dev.run.stderr).toContain('Fetching programs through apt');

    const example = /```js\n(.*?)```/s.exec(readFileSync(packageFile('docs/clients.md'), 'utf8'))[1];
    writeFileSync(join(dir, 'example.js'), example.replace('127.0.0.1', dev.address));
    const env = { HOME: user.home, WEFT_TOKEN: dev.token };
    expect(await runProgram([process.execPath, 'example.js'], { cwd: dir, env })).toContain('Succeeded');

    const typed =
      "import { WeftClient } from 'weft-appliance';\nconst ram: number = (await new WeftClient().flavors.get('x')).spec.ram;";
    writeFileSync(join(dir, 'typed.ts'), typed);
    const tsc = [
      packageFile('node_modules/.bin/tsc'),
      '--noEmit',
      '--strict',
      '--skipLibCheck',
      '--module',
      'nodenext',
      'typed.ts',
    ];
    expect((await runProgram(tsc, { cwd: dir, okCodes: [1, 2] })).trim()).toMatch(
      /^typed.ts.*'string' is not assignable to type 'number'.$/,
    );
  });

  it('from a git URL, as the README says', async () => {
    const scope = testScope();
    const dir = tempDir(scope);
    await npm(dir, 'install', '--global', '--install-links', '--prefix', dir, `git+file://${checkout}`);
    await bootsAGuest(scope, newUser(scope, { command: [join(dir, 'bin/weft')] }));
  });
});

describe('once set up', () => {
  it('runs without a network, on IPv6 too', async () => {
    const scope = testScope();
    const offline = ['unshare', '--net', 'sh', '-c', 'ip link set lo up && exec "$@"', 'sh', ...WEFT];
    const user = newUser(scope, { command: offline });
    const dev = await startDev(scope, user, { address: '::1' });
    const inside = (...command) =>
      launch(scope, ['nsenter', `--net=/proc/${dev.run.child.pid}/ns/net`, ...command], { env: user.env }).done;
    const { stdout } = await inside(
      ...WEFT,
      'microvm',
      'run',
      'web',
      ...TINY,
      '--port',
      '80',
      '--wait',
      '--',
      ...HELLO,
    );
    const get = `fetch('http://${/127[\d.]+:\d+/.exec(stdout)}').then((response) => response.text()).then(console.log)`;
    expect((await inside(process.execPath, '-e', get)).stdout).toContain('hello');
  });
});
