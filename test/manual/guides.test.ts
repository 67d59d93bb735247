// Runs the shell blocks of the README and the guides, page after page, on one `weft dev --dcs 3`. The network namespace is
// empty, so the cluster has the addresses that the pages show, and no example reaches a real server.
import { cpSync, mkdirSync, readFileSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { afterEach, beforeAll, expect, it } from 'vitest';
import { packageFile } from '../../src/runtime/files.js';
import { runProgram } from '../../src/runtime/processes.js';
import { requireEmptyNamespace } from '../faults/network.js';
import { launch, newUser, startDev, WEFT } from '../support/cli.js';
import { httpClient } from '../support/http.js';
import { blocksOf, commandsOf, PAGES } from '../support/manual.js';
import { archiveOf, layer, writeLayout } from '../support/oci.js';
import { programs } from '../support/programs.js';
import { startRegistry } from '../support/registry.js';
import { suiteScope, tempDir } from '../support/scope.js';

/** What is not run here. test/manual.test.ts still checks its syntax. */
const NOT_RUN = {
  'other tests install, build and measure': /^npm |^grpcurl /,
  'the cluster of this test is signed in and found already':
    /^(export|unset) WEFT_CONFIG|^weft login|^WEFT_TOKEN=.*cluster token/,
  'test/deployed/, test/lab/ and test/long/ do it with real appliances and hosts':
    /appliance build|node (install|run)|cluster (upgrade|apply|add-host)|cluster restore \S+$|host (upgrade|rollback|discard)|^tar /,
  'it needs a public engine image, Hugging Face or another cluster':
    /model (deploy|chat|logs)|--image trainer|host engine|peer set/,
  'it needs Docker, a GPU or a production host':
    /^docker |nvidia-driver|mknod|^for minor|^done$|^major=|accept-gpu-host|^ip link/,
};

/** In order, since a page may use what one before it has made, and with something that each must print. */
const PRINTS = {
  'README.md': /^hello\n.*0 33 7443 weft-a.*^hello, we have 7.*web-2/ms,
  'docs/api.md': /"name":"medium"/,
  'docs/api-keys.md': /^hello\n.*shop/ms,
  'docs/microvms.md': /hello world.*1 +2 +10/s,
  'docs/images.md': /private.*app/s,
  'docs/data.md': /LOG_LEVEL.*desk/s,
  'docs/functions.md': /^nginx 1\.27$/m,
  'docs/command-line.md': /^token \d+$/m,
  'docs/scaling.md': /web/,
  'docs/tasks.md': /Completed/,
  'docs/charts.md': /hello, we have 7.*report +Completed/s,
  'docs/models.md': /No models|NAME/,
  'docs/weights.md': /models\.corp\.example/,
  'docs/manifests.md': /web-1/,
  'docs/placement.md': /worker-4.*nvidia-h200/s,
  'docs/monitoring.md': /hello/,
  'docs/console.md': /https:\/\/127\.0\.0\.\d:7443/,
  'docs/dev-mode.md': /^web +Running/m,
  'docs/gpu-hosts.md': /weft-system/,
  'docs/operating.md': /gpu-a1/,
  'docs/fleet.md': /new PDU.*fabric +ib.*MBIT/s,
  'docs/backup.md': /prod-.*\.backup/,
  'docs/upgrading.md': /before\.backup/,
  'docs/deploy.md': /prod/,
};

/** These go on until Ctrl-C. */
const ENDLESS = /^weft (events -f|(function|host) logs .*-f|microvm port-forward)/;

const scope = suiteScope();
let user;
let dev;
let standIns;

const toRun = (page) => commandsOf(page).filter((line) => !Object.values(NOT_RUN).some((rule) => rule.test(line)));

function write(files, mode = 0o644) {
  for (const [path, content] of Object.entries(files)) {
    mkdirSync(dirname(join(user.home, path)), { recursive: true });
    writeFileSync(join(user.home, path), content, { mode });
  }
}

beforeAll(async () => {
  await requireEmptyNamespace();
  await runProgram(['ip', 'link', 'set', 'lo', 'up']);
  const { busybox, curl, dig } = await programs();
  user = newUser(scope, { env: { BROWSER: 'true', REGISTRY_USER: 'ana', DB_USER: 'app' } });
  user.env.PATH = `${user.home}/bin:${user.env.PATH}`;
  const starting = startDev(scope, user, { address: '127.0.0.1', args: ['--dcs', '3'] });

  const webServer = (text) => ({
    layers: [
      layer([
        { name: 'bin/sh', content: readFileSync(busybox), mode: 0o755 },
        { name: 'bin/httpd', type: 'symlink', linkname: 'sh' },
        { name: 'www/index.html', content: `${text}\n` },
      ]),
    ],
    config: { Cmd: ['/bin/httpd', '-f', '-vv', '-h', '/www'] },
  });
  const registry = await startRegistry(scope);
  for (const tag of ['1.27', '1.28'])
    await registry.push(writeLayout(tempDir(scope), webServer(`nginx ${tag}`)), `nginx:${tag}`);
  dev = await starting;
  await dev.client.registries.put('hub', { spec: { host: registry.host, plainHttp: true } });
  await dev.client.flavors.put('ai-h200', { spec: { vcpu: 32, ram: '256Gi', gpu: 1, gpuType: 'nvidia-h200' } });

  cpSync(packageFile('examples'), join(user.home, 'examples'), { recursive: true });
  const script = (command) => `#!/bin/sh\nexec ${command} "$@"\n`;
  write(
    {
      'bin/weft': script(WEFT.join(' ')),
      'bin/dig': script(dig),
      'bin/curl': script(`${curl} --fail --silent --show-error --connect-to api.weft.internal::127.0.0.2:`),
      'backup.sh': script('echo token $WEFT_FENCING_TOKEN'),
    },
    0o755,
  );
  write({
    ...Object.fromEntries(['ca.pem', 'corp-ca.pem'].map((name) => [name, dev.ca])),
    ...Object.fromEntries(['notes.txt', 'site/index.html', 'nginx.conf'].map((name) => [name, 'two words\n'])),
    ...Object.fromEntries(['token.txt', 'password.txt', 'big.key'].map((name) => [name, 'secret'])),
    'app.tar': archiveOf(scope, webServer('app')),
    'cluster.yaml': blocksOf('docs/deploy.md', 'yaml')[0],
    'cluster/rule.yaml': '{ kind: Rule, name: near, spec: { az: same } }',
    'more.yaml': '{ kind: Volume, name: spare, spec: { size: 1Gi } }',
    'my-values.yaml': '{}',
  });
  standIns = [
    [/nginx:1\.2\d/, `${registry.host}/$&`],
    ['registry.example.com/team/app:3', `${registry.host}/nginx:1.27`],
    ['127.0.0.1:PORT', "$(weft microvm ls | grep -o '127[0-9.]*:[0-9]*')"],
    [/^weft dev (kill|revive) a$/, `WEFT_CONFIG=${dev.ready.config} $&`],
    ['/fn/acme/', '/fn/default/'],
    ['prod-2026-03-01.backup', 'prod-*.backup'],
    [/\bFILE\b/g, 'prod-*.backup'],
    ['3f9c0a7be41d', '--unused'],
    [/(?<!host (?:set|token) )gpu-([ab])1/g, 'host-$1'],
  ];
}, 400_000);

// An idle emulated guest takes a twentieth of a core, so only the one that later pages use stays.
afterEach(async () => {
  // A page may have revived a DC, which the next one calls with curl.
  for (const { gateway } of dev.ready.dcs)
    await expect.poll(async () => (await httpClient(scope, gateway, dev.ca)('GET', '/readyz')).status).toBe(200);
  const microvms = dev.client.microvms('default');
  for (const { name, status } of (await microvms.list()).items)
    if (!status.owner && name !== 'web') await microvms.delete(name, { force: true });
});

it('knows every page that has something to run', () => {
  const guides = PAGES.filter((page) => page !== 'docs/cli.md' && toRun(page).length > 0);
  expect(guides.sort()).toEqual(Object.keys(PRINTS).sort());
});

it.each(Object.keys(PRINTS))('runs %s', async (page) => {
  let printed = '';
  for (const line of toRun(page)) {
    const command = standIns.reduce((text, [from, to]) => text.replace(from, to), line);
    const endless = ENDLESS.test(line);
    const shell = ['bash', '-eo', 'pipefail', '-c', endless ? `exec ${command}` : command];
    const run = launch(scope, shell, { cwd: user.home, env: user.env });
    if (endless) {
      await expect.poll(() => run.stdout + run.stderr).not.toBe('');
      run.child.kill('SIGINT');
    }
    const { code, stdout, stderr } = await run.done;
    expect(endless ? [0, 'SIGINT'] : [0], `${command}\n${stderr}`).toContain(code);
    printed += stdout + stderr;
  }
  expect(printed).toMatch(PRINTS[page]);
});
