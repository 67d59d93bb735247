// Functions and tasks in real guests, as the README has them.
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { beforeAll, describe, expect, it } from 'vitest';
import { packageFile } from '../src/runtime/files.js';
import { launch, newUser, startDev, TINY, WEFT } from './support/cli.js';
import { programs } from './support/programs.js';
import { suiteScope } from './support/scope.js';
import { taskCases } from './support/task-cases.js';

const scope = suiteScope();
let user;
let dev;

beforeAll(async () => {
  user = newUser(scope);
  dev = await startDev(scope, user);
});

describe('a function', () => {
  const replicas = async () => (await dev.client.microvms('default').list()).items;

  it("does what the README says, goes back to zero, and resumes from its snapshot for curl's calls", async () => {
    const [, block] = /## Functions and tasks.*?```sh\n(.*?)```/s.exec(readFileSync(packageFile('README.md'), 'utf8'));
    const { curl } = await programs();
    const script = block
      .replaceAll('npx weft', WEFT.join(' '))
      .replace('127.0.0.1', dev.address)
      .replace(/^curl/m, `${curl} --silent --show-error`);
    expect(await launch(scope, ['sh', '-ec', script], { env: user.env }).done).toMatchObject({
      code: 0,
      stdout: expect.stringMatching(/\nhello\nhello\n$/),
    });
    expect((await replicas()).map(({ status }) => status.endpoints)).toEqual([undefined]);

    const { status } = await user.json('function', 'deploy', 'hello', '--idle', '1s');
    await expect.poll(replicas).toEqual([]);
    await user.json('function', 'deploy', 'hello', '--idle', '5m');
    const asUser = ['--silent', '--cacert', join(dev.dir, 'ca.pem'), '-H', `Authorization: Bearer ${dev.token}`];
    const gateway = dev.ready.dcs[0].gateway;
    expect((await launch(scope, [curl, ...asUser, `${gateway}/fn/default/hello/`]).done).stdout).toBe('hello\n');
    await expect.poll(replicas).toMatchObject([{ status: { resumed: true, owner: 'Function/hello' } }]);
    // busybox serves no POST to a file.
    const posted = await launch(scope, [curl, ...asUser, '-d', '{}', `${gateway}/v2/nvcf/pexec/functions/${status.id}`])
      .done;
    expect(JSON.parse(posted.stdout)).toMatchObject({ status: 501, code: 'function_error' });
  });

  it('keeps serving when a new version does not come up, and says why', async () => {
    const broken = await user.weft(
      'function',
      'deploy',
      'hello',
      ...TINY,
      '--start-time',
      '1s',
      '--wait',
      '--',
      'sh',
      '-c',
      'echo no such port; sleep 999',
    );
    expect(broken).toMatchObject({ code: 1, stderr: expect.stringMatching(/healthy/) });
    expect((await user.weft('function', 'invoke', 'hello')).stdout).toBe('hello\n');
    expect((await user.weft('function', 'rollback', 'hello', '--wait')).code).toBe(0);
    await dev.client.functions('default').delete('hello');
    await expect.poll(replicas).toEqual([]);
  });
});

describe('a task', () => taskCases(() => ({ user, dev })));
