// A real Debian, made by mmdebstrap, as tenants would bring it.
import { copyFileSync, mkdirSync, readdirSync, readFileSync, writeFileSync } from 'node:fs';
import { basename, join } from 'node:path';
import { gzipSync } from 'node:zlib';
import { beforeAll, describe, expect, it } from 'vitest';
import { packageFile } from '../../src/runtime/files.js';
import { runProgram } from '../../src/runtime/processes.js';
import { provide } from '../../src/toolchain/tools.js';
import { fetchText, newUser, startDev } from '../support/cli.js';
import { layer, writeLayout } from '../support/oci.js';
import { debian, programs } from '../support/programs.js';
import { startRegistry } from '../support/registry.js';
import { suiteScope, tempDir, testScope } from '../support/scope.js';

const labTools = {
  mmdebstrap: debian('mmdebstrap', 'mmdebstrap', 'usr/bin/mmdebstrap'),
  ssh: debian('ssh', 'openssh-client', 'usr/bin/ssh'),
  keygen: debian('ssh-keygen', 'openssh-client', 'usr/bin/ssh-keygen'),
};

describe('a Debian image', () => {
  const scope = suiteScope();
  let user;
  let dev;
  let tools;
  let layout;
  let image;

  const weft = async (...args) => {
    const { code, stdout, stderr } = await user.weft(...args);
    if (code !== 0) throw new Error(stderr);
    return stdout;
  };
  async function endpointOf(name, port) {
    const statusOf = async () => (await dev.client.microvms('default').get(name)).status;
    await expect.poll(statusOf, { timeout: 200_000 }).toMatchObject({ ready: true });
    return (await statusOf()).endpoints[port];
  }

  beforeAll(async () => {
    tools = { ...(await programs()), ...(await provide(labTools)) };
    const root = join(tempDir(scope), 'root.tar');
    const build = [
      tools.mmdebstrap,
      '--quiet',
      '--variant=essential',
      '--include=nginx-light,openssh-server',
      'bookworm',
      root,
    ];
    await runProgram(['unshare', '--mount', ...build], { timeoutMs: 500_000 });
    const top = layer([
      { name: 'var/www/html/.wh.index.nginx-debian.html' },
      { name: 'var/www/html/index.html', content: 'from the top layer\n' },
      { name: 'var/log/nginx/access.log', type: 'symlink', linkname: '/dev/stdout' },
    ]);
    layout = writeLayout(tempDir(scope), {
      layers: [gzipSync(readFileSync(root), { level: 1 }), top],
      config: { Cmd: ['nginx', '-g', 'daemon off;'] },
    });
    const registry = await startRegistry(scope);
    await registry.push(layout, 'library/nginx:1.27');
    image = `${registry.host}/library/nginx:1.27`;
    user = newUser(scope);
    dev = await startDev(scope, user);
    await weft('registry', 'set', 'local', '--host', registry.host, '--plain-http');
  }, 600_000);

  it('runs nginx from a registry, pulled once for two, with progress, and stops it in order', async () => {
    const run = await user.weft(
      'microvm',
      'run',
      'web',
      '--count',
      '2',
      '--image',
      image,
      '--flavor',
      'small',
      '--port',
      '80',
      '--wait',
    );
    expect(run).toMatchObject({ code: 0, stderr: expect.stringMatching(/pulling|unpacking/) });
    const files = readdirSync(join(dev.dir, 'a/node/images'), { recursive: true });
    expect(files.filter((file) => file.endsWith('.squashfs'))).toHaveLength(1);
    const endpoint = await endpointOf('web-1', 80);
    expect(await fetchText(endpoint)).toBe('from the top layer\n');
    expect(await fetchText(endpoint, '/index.nginx-debian.html')).toContain('404');
    expect(
      await weft('microvm', 'exec', 'web-1', '--', 'stat', '-c', '%a %U:%G', '/usr/bin/passwd', '/etc/shadow', '/tmp'),
    ).toBe('4755 root:root\n640 root:shadow\n1777 root:root\n');
    await weft('microvm', 'stop', 'web-1', '--wait');
    expect(await weft('microvm', 'logs', 'web-1')).toContain('"GET / HTTP/1.1" 200');
    await weft('microvm', 'rm', 'web-1', 'web-2');
  });

  it('runs examples/nginx.yaml', async () => {
    writeFileSync(
      join(user.home, 'nginx.yaml'),
      readFileSync(packageFile('examples/nginx.yaml'), 'utf8').replace('nginx:1.27', image),
    );
    await weft('apply', '-f', 'nginx.yaml');
    const endpoint = await endpointOf('site', 80);
    expect(await fetchText(endpoint)).toBe('Hello');
    await weft('microvm', 'config', 'set', 'site', 'index.html=Hello again', '--wait');
    expect(await fetchText(endpoint)).toBe('Hello again');
    await weft('microvm', 'rm', 'site');
  });

  it('runs examples/workstation.yaml, whose home and host key outlive it', async () => {
    const home = (file) => join(user.home, file);
    await runProgram([
      tools.skopeo,
      '--insecure-policy',
      'copy',
      `oci:${layout}`,
      `docker-archive:${home('saved.tar')}:debian:12`,
    ]);
    await weft('image', 'import', 'workstation', 'saved.tar');
    await runProgram([tools.keygen, '-q', '-t', 'ed25519', '-N', '', '-f', home('key')]);
    await weft('secret', 'set', 'ssh', '--from-file', 'authorized_keys=key.pub');
    const ssh = (endpoint, checking, command) => {
      const options = [
        'HostKeyAlias=desk',
        `UserKnownHostsFile=${home('known')}`,
        `StrictHostKeyChecking=${checking}`,
        'BatchMode=yes',
        'IdentitiesOnly=yes',
      ];
      return runProgram([
        tools.ssh,
        '-F',
        'none',
        '-i',
        home('key'),
        ...options.map((each) => `-o${each}`),
        `ssh://dev@${endpoint}`,
        command,
      ]);
    };
    await weft('apply', '-f', packageFile('examples/workstation.yaml'));
    await endpointOf('desk', 22);
    const forward = user.start(['microvm', 'port-forward', 'desk', ':22']);
    await expect.poll(() => forward.stdout).toContain('desk:22');
    await ssh(forward.stdout.split(' ')[0], 'accept-new', 'echo my work > notes; touch /tmp/passing');

    await weft('microvm', 'rm', 'desk', '--wait');
    await weft('apply', '-f', packageFile('examples/workstation.yaml'));
    expect(await ssh(await endpointOf('desk', 22), 'yes', 'cat notes; ls /tmp')).toBe('my work\n');
    await weft('microvm', 'rm', 'desk');
  });

  it("gets a kernel module, a library and a tool from its flavor's driver image", async () => {
    const dir = tempDir(scope);
    const release = basename(tools.modules);
    const importDriver = async (kernel) => {
      const tree = join(dir, `for-${kernel}`);
      for (const folder of ['bin', 'lib', `modules/${kernel}`]) mkdirSync(join(tree, folder), { recursive: true });
      const compile = (input, ...flags) => runProgram(['gcc', '-x', 'c', '-', ...flags], { input, cwd: tree });
      await compile(
        'int answer(void) { return 42; }',
        '-shared',
        '-fPIC',
        '-Wl,-soname,libcard.so.1',
        '-o',
        'lib/libcard.so.1',
      );
      await compile(
        '#include <stdio.h>\nint answer(void); int main(void) { printf("%d\\n", answer()); }',
        '-Llib',
        '-l:libcard.so.1',
        '-o',
        'bin/card-smi',
      );
      copyFileSync(join(tools.modules, 'kernel/drivers/net/dummy.ko'), join(tree, `modules/${kernel}/dummy.ko`));
      writeFileSync(join(tree, 'modules/load'), '# In this order.\ndummy numdummies=2');
      writeFileSync(join(tree, 'start'), 'card-smi > /dev/card0\n');
      await runProgram(['tar', '-c', '-f', `${tree}.tar`, '-C', tree, '.']);
      await weft(
        '--project',
        'weft-system',
        'image',
        'import',
        'card',
        writeLayout(`${tree}-layout`, { layers: [readFileSync(`${tree}.tar`)] }),
      );
      await weft(...'flavor set card --vcpu 1 --ram 512Mi --shm 300Mi --driver-image card'.split(' '));
    };
    const script =
      'ls /sys/class/net; cat /dev/card0; card-smi; env -i /usr/local/bin/card-smi; df -m --output=size /dev/shm | tail -1; exit 7';
    const run = (name) =>
      user.weft('microvm', 'run', name, '--image', image, '--flavor', 'card', '-u', 'nobody', '--', 'sh', '-c', script);
    const endOf = async (name) => {
      const statusOf = async () => (await dev.client.microvms('default').get(name)).status;
      await expect.poll(statusOf).toMatchObject({ phase: 'Failed' });
      return statusOf();
    };
    await weft('project', 'set', 'weft-system');
    await importDriver(release);
    await run('cuda');
    expect((await endOf('cuda')).console.join(' ').split(/\s+/)).toEqual([
      'dummy0',
      'dummy1',
      'eth0',
      'lo',
      '42',
      '42',
      '42',
      '300',
    ]);
    await importDriver('5.4.0');
    await run('mismatch');
    expect(await endOf('mismatch')).toMatchObject({
      reason: expect.stringContaining('driver image'),
      console: [expect.stringContaining(`no modules for this kernel, ${release}`)],
    });
    expect(await user.weft('--project', 'weft-system', 'image', 'rm', 'card')).toMatchObject({
      code: 1,
      stderr: expect.stringContaining('flavor card'),
    });
  });
});

describe("the guests' init", () => {
  it('builds with gcc too, without a warning', async () => {
    const sources = readdirSync(packageFile('images/init')).filter((file) => file.endsWith('.c'));
    const flags = ['-static', '-O2', '-Wall', '-Wextra', '-Werror', '-o', join(tempDir(testScope()), 'init')];
    await expect(runProgram(['gcc', ...flags, ...sources], { cwd: packageFile('images/init') })).resolves.toBe('');
  });
});
