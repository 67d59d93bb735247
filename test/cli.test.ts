import { readdirSync, readFileSync, statSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { beforeAll, describe, expect, it } from 'vitest';
import { parse } from 'yaml';
import { packageFile } from '../src/runtime/files.js';
import { launch, newUser, startDev, WEFT } from './support/cli.js';
import { freshAddress, suiteScope } from './support/scope.js';

const scope = suiteScope();
let admin;
let dev;

beforeAll(async () => {
  admin = newUser(scope);
  dev = await startDev(scope, admin);
});

/** Does what a person does in the browser: submits each form that comes up, with `fields` typed in. */
async function approveInBrowser(start, fields) {
  const cookies = new Map();
  let [url, body] = [start, undefined];
  for (let step = 0; step < 12; step++) {
    const headers = { cookie: [...cookies.values()].join('; ') };
    const response = await fetch(url, { method: body ? 'POST' : 'GET', body, headers, redirect: 'manual' });
    for (const [cookie] of response.headers.getSetCookie().map((line) => line.split(';')))
      cookies.set(cookie.split('=')[0], cookie);
    const page = await response.text();
    const next = response.headers.get('location') ?? /<form[^>]* action="([^"]+)"/.exec(page)?.[1];
    if (!next) return page;
    const inputs = [...page.matchAll(/<input[^>]* name="(\w+)" value="([^"]*)"/g)].map(([, name, value]) => [
      name,
      fields[name] ?? value,
    ]);
    [url, body] = [new URL(next, url), response.headers.has('location') ? undefined : new URLSearchParams(inputs)];
  }
  throw new Error('the sign-in pages go round in circles');
}

describe('weft login', () => {
  it('signs in by the device flow, refreshes an old token, and signs out', async () => {
    const user = newUser(scope);
    const login = user.start(['login', '--server', dev.ready.dcs[0].gateway, '--ca', dev.ready.ca]);
    await expect.poll(() => login.stderr).toContain('Waiting');
    expect(
      await approveInBrowser(/http\S+/.exec(login.stderr)[0], { login: 'ana', groups: 'weft:project:default:viewer' }),
    ).toContain('Signed in');
    expect((await login.done).code).toBe(0);
    expect(await user.json('whoami')).toMatchObject({ user: 'ana', admin: false, projects: { default: 'viewer' } });

    const logins = join(user.home, '.local/state/weft/logins');
    const file = join(logins, readdirSync(logins)[0]);
    expect(statSync(file).mode & 0o777).toBe(0o600);
    const expire = (saved) => writeFileSync(file, JSON.stringify({ ...saved, token: 'expired', expiresAt: 0 }));
    const saved = () => JSON.parse(readFileSync(file, 'utf8'));
    expire(saved());
    expect(await Promise.all([1, 2, 3].map(() => user.json('whoami')))).toMatchObject(
      Array(3).fill({ projects: { default: 'viewer' } }),
    );

    const last = saved();
    expect((await user.weft('logout')).code).toBe(0);
    expect(await user.weft('whoami')).toMatchObject({ code: 1, stderr: expect.stringContaining('not signed in') });
    expire(last);
    expect(await user.weft('whoami')).toMatchObject({ code: 1, stderr: expect.stringContaining('did not renew') });
  });

  it('says at once that a server is wrong, and saves nothing', async () => {
    const user = newUser(scope);
    expect((await user.weft('login', '--server', `https://${freshAddress()}:7443`)).stderr).toContain('ECONNREFUSED');
    expect((await user.weft('login', '--server', dev.ready.dcs[0].gateway)).stderr).toContain('certificate');
    expect(readdirSync(user.home)).toEqual([]);
  });
});

describe('the CLI', () => {
  it('sets a flavor as typed, changes only what is given, and prints it three ways', async () => {
    const { stdout } = await admin.weft(
      ...'flavor set ai-h200 --vcpu 32 --ram 256Gi --gpu 1 --gpu-type nvidia-h200'.split(' '),
    );
    expect(stdout).toMatch(/^NAME +VCPU +RAM +SCRATCH +GPU +AGE\nai-h200 +32 +256Gi +1Gi +1 x nvidia-h200/);
    const record = await admin.json('flavor', 'set', 'ai-h200', '--scratch', '200Gi', '-l', 'on=yes');
    expect(record.spec).toEqual({ vcpu: 32, ram: '256Gi', gpu: 1, gpuType: 'nvidia-h200', scratch: '200Gi' });
    expect(parse((await admin.weft('flavor', 'get', 'ai-h200', '-o', 'yaml')).stdout, { version: '1.1' })).toEqual(
      record,
    );
    expect(await admin.json('flavor', 'ls', '--label', 'on=yes')).toMatchObject({ items: [record] });
  });

  it('grants and revokes roles, which a dev token then has', async () => {
    const { token: WEFT_TOKEN } = await newUser(scope).json(
      'dev',
      'token',
      '--dir',
      dev.dir,
      '--sub',
      'bo',
      '--group',
      'ml',
    );
    const listAsBo = () => admin.start(['microvm', 'ls'], { WEFT_TOKEN, WEFT_PROJECT: 'acme' }).done;
    await admin.json('project', 'set', 'acme');
    await admin.json('project', 'grant', 'acme', '--group', 'ml', '--role', 'viewer');
    expect(await listAsBo()).toMatchObject({ code: 0, stdout: '', stderr: 'No microvms in the project acme.\n' });
    await admin.json('project', 'revoke', 'acme', '--group', 'ml');
    expect(await listAsBo()).toMatchObject({ code: 1, stderr: 'error: there is no project "acme"\n' });
    expect((await admin.start(['microvm', 'ls'], { WEFT_TOKEN }).done).stderr).toContain('Give --project');
  });

  it('applies a manifest with a diff, takes back what it printed, and runs a counted group', async () => {
    const inAcme = (...args) => admin.weft('--project', 'acme', ...args);
    await dev.client.hosts.cordon('host-a');
    expect((await inAcme('apply', '-f', packageFile('examples/spread.yaml'))).stdout).toMatch(
      /rule acme\/spread created\nmicrovm acme\/web-1 created \(Pending: .*cordoned/,
    );
    const pipeline =
      '"$0" "$1" microvm ls -o yaml | sed "s/GREETING: hello/GREETING: bye/" | "$0" "$1" apply --dry-run -f -';
    const { stdout } = await launch(scope, ['sh', '-c', pipeline, ...WEFT], {
      env: { ...admin.env, WEFT_PROJECT: 'acme' },
    }).done;
    expect(stdout).toContain('spec.env.GREETING: "hello" -> "bye"');
    expect((await admin.weft('project', 'quota', 'acme', '--vcpu', '4')).stdout).toContain('2/4');
    const run = (count) => inAcme('microvm', 'run', 'n', '--image', 'busybox', '--flavor', 'tiny', '--count', count);
    expect(await run('3')).toMatchObject({ code: 1, stderr: expect.stringContaining('quota') });
    expect((await run('2')).stdout).toMatch(/n-1 +Pending.*n-2 +Pending/s);
    expect((await inAcme('capacity')).stdout).toMatch(/vcpu +4 +4.*tiny +0/s);
  });

  it('prints changes as they come', async () => {
    const watch = admin.start(['project', 'ls', '--watch']);
    const lines = admin.start(['project', 'ls', '--watch', '-o', 'json']);
    for (const run of [watch, lines]) await expect.poll(() => run.stdout).toContain('default');
    await dev.client.projects.put('fresh', { spec: {} });
    await expect.poll(() => watch.stdout).toMatch(/^EVENT {3}NAME .*^put {5}fresh/ms);
    await expect.poll(() => lines.stdout).toMatch(/"fresh".*\n/);
    const [list, ...changes] = lines.stdout
      .trim()
      .split('\n')
      .map((line) => JSON.parse(line));
    expect(list.items).toContainEqual(expect.objectContaining({ name: 'default' }));
    expect(changes).toContainEqual({ type: 'put', record: expect.objectContaining({ name: 'fresh' }) });
  });

  it("replaces a secret's keys, and keeps its labels", async () => {
    await admin.json('secret', 'set', 'db', '--from-env', 'old=HOME', '-l', 'team=ml');
    expect(await admin.json('secret', 'set', 'db', '--from-env', 'new=HOME')).toMatchObject({
      labels: { team: 'ml' },
      status: { keys: ['new'] },
    });
  });

  it.each([
    [['flavor', 'set', 'x', '--vcpu', '1', '--ram', '12 parsecs'], 2, '--ram'],
    [['flavor', 'set', 'x', '--vcpu', 'two'], 2, '--vcpu'],
    [['flavor', 'set', 'x', '--vcpu', '1'], 1, 'ram: is required'],
    [['flavour', 'ls'], 2, 'Did you mean'],
    [['flavor', 'ls', '-o', 'xml'], 2, 'table, json, yaml'],
    [['flavor', 'get', '../hosts'], 1, 'not a DNS label'],
    [['microvm', 'run', 'x', '--image', 'busybox'], 2, '--flavor'],
    [['microvm', 'run', 'x', '--image', 'busybox', '--flavour', 'tiny'], 2, "unknown option '--flavour', and required"],
    [['microvm', 'run', 'x', '--image', 'busybox', '--flavor', 'giant'], 1, 'there is no flavor "giant"'],
    [['microvm', 'logs', 'absent', '-f'], 1, 'there is no microvm'],
    [['agent', '--config', 'absent.yaml'], 1, 'absent.yaml: it does not exist'],
  ])('refuses %j', async (args, code, cause) => {
    const result = await admin.weft(...args);
    expect(result).toMatchObject({ code, stdout: '', stderr: expect.stringContaining(cause) });
    expect(result.stderr).not.toMatch(/^\s+at /m);
  });

  it('deletes what it can of several names, and names the rest', async () => {
    for (const name of ['one', 'two']) await dev.client.rules('default').put(name, { spec: { az: 'same' } });
    const { code, stdout, stderr } = await admin.weft(
      'rule',
      'rm',
      'one',
      'lost',
      'Bad_Name',
      'two',
      'gone',
      '-o',
      'json',
    );
    expect([code, JSON.parse(stdout)]).toEqual([1, { deleted: ['one', 'two'] }]);
    expect(stderr).toMatch(/^error: .*lost".*gone"/m);
    expect((await dev.client.rules('default').list()).items).toEqual([]);
  });

  it('has help with examples, and completes its commands', async () => {
    expect((await admin.weft('microvm', 'run', '--help')).stdout).toContain('Examples:');
    const script = `${(await admin.weft('completion', 'bash')).stdout}\nCOMP_WORDS=(weft microvm re); COMP_CWORD=2; _weft; echo $COMPREPLY`;
    expect((await launch(scope, ['bash', '-c', script]).done).stdout).toBe('restart\n');
  });
});
