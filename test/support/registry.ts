import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { runProgram } from '../../src/runtime/processes.js';
import { pollUntil } from '../../src/runtime/waiting.js';
import { programs } from './programs.js';
import { freshAddress, tempDir } from './scope.js';

/** The registry takes only bcrypt, which Node lacks. Perl is in every Debian, and its `crypt` is the system's. */
function bcrypt(password) {
  return runProgram(['perl', '-e', 'print crypt(<STDIN>, q($2b$04$abcdefghijklmnopqrstuu))'], { input: password });
}

/** Debian's docker-registry, with plain HTTP on loopback. With `users`, it asks for one of them. */
export async function startRegistry(scope, { users } = {}) {
  const { registry, skopeo } = await programs();
  const dir = tempDir(scope);
  const host = `${freshAddress()}:5000`;
  const accounts = Object.entries(users ?? {});
  const lines = await Promise.all(accounts.map(async ([name, password]) => `${name}:${await bcrypt(password)}\n`));
  writeFileSync(join(dir, 'htpasswd'), lines.join(''));
  const config = {
    version: '0.1',
    log: { level: 'error', accesslog: { disabled: true } },
    storage: { filesystem: { rootdirectory: join(dir, 'data') } },
    http: { addr: host },
    ...(users && { auth: { htpasswd: { realm: 'test', path: join(dir, 'htpasswd') } } }),
  };
  writeFileSync(join(dir, 'config.yml'), JSON.stringify(config));

  const child = spawn(registry, ['serve', join(dir, 'config.yml')], { stdio: 'ignore' });
  const closed = once(child, 'close');
  scope.defer(() => {
    child.kill('SIGKILL');
    return closed;
  });
  const answers = () => fetch(`http://${host}/v2/`, { method: 'HEAD' }).then(Boolean, () => false);
  if (!(await pollUntil(answers, 30_000))) throw new Error(`docker-registry did not start on ${host}`);

  return {
    host,
    /** Gives the manifest's digest. */
    async push(layoutDir, name) {
      const home = tempDir(scope);
      const flags = ['--quiet', '--dest-tls-verify=false', `--digestfile=${join(home, 'digest')}`];
      if (accounts[0]) flags.push(`--dest-creds=${accounts[0].join(':')}`);
      // The last keeps root's skopeo from caching in /var/lib/containers.
      const env = { PATH: process.env.PATH, HOME: home, XDG_RUNTIME_DIR: home, _CONTAINERS_ROOTLESS_UID: '65534' };
      const places = [`oci:${layoutDir}`, `docker://${host}/${name}`];
      await runProgram([skopeo, '--insecure-policy', 'copy', ...flags, ...places], { env, timeoutMs: 180_000 });
      return readFileSync(join(home, 'digest'), 'utf8').trim();
    },
  };
}
