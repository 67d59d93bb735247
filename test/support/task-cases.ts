import { readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, it, vi } from 'vitest';
import { TINY } from './cli.js';

/** `expect.poll` loses track of tests that run side by side. */
const until = (check) => vi.waitFor(check, { timeout: 60_000, interval: 50 });

/** Tests with real guests. `running` gives the user of a `weft dev` that is up. */
export function taskCases(running) {
  const run = (name, script, ...flags) =>
    running().user.weft('task', 'run', name, ...TINY, ...flags, '--', 'sh', '-c', script);
  const statusOf = async (name) => (await running().dev.client.tasks('default').get(name)).status;
  const gone = async (name) => {
    const microvms = running().dev.client.microvms('default');
    const owners = async () => (await microvms.list()).items.map(({ status }) => status.owner);
    await until(async () => expect(await owners()).not.toContain(`Task/${name}`));
  };

  it.concurrent('runs a task again after a failure, and has its results and log once the guest is gone', async () => {
    const { user } = running();
    const script = `echo "attempt $WEFT_TASK_ATTEMPT of $NVCT_TASK_NAME"; [ $WEFT_TASK_ATTEMPT = 2 ] || exit 3
      cd $NVCT_RESULTS_DIR; mkdir deep; echo $NVCT_TASK_ID > deep/id; seq 100000 > numbers; echo done`;
    const first = await run('twice', script, '--retries', '1', '--user', '1000', '--wait');
    expect(first).toMatchObject({ code: 0, stdout: expect.stringContaining('Completed') });
    await gone('twice');
    const { id, ...status } = await statusOf('twice');
    expect(status).toMatchObject({ attempt: 2, exitCode: 0, progress: 100, results: { phase: 'Stored' } });
    const [logs, results] = await Promise.all([
      user.weft('task', 'logs', 'twice'),
      user.weft('task', 'results', 'twice'),
    ]);
    expect(logs.stdout).toContain('attempt 2 of twice\ndone\n');
    expect(results.code).toBe(0);
    const read = (file) => readFileSync(join(user.home, 'twice-results', file), 'utf8');
    expect(read('deep/id')).toBe(`${id}\n`);
    expect(read('numbers')).toBe(Array.from({ length: 100_000 }, (_, index) => `${index + 1}\n`).join(''));
  });

  it.concurrent('shows progress, and after a cancel keeps the files that fit and says that some did not', async () => {
    const { user } = running();
    const script = `cd $NVCT_RESULTS_DIR; for name in a b c; do head -c 40000 /dev/zero > $name; done
      echo '{"percentComplete": 42.5}' > $NVCT_PROGRESS_FILE_PATH; echo working; trap '' TERM; sleep 1000`;
    await run('slow', script, '--max-results-size', '100Ki', '--stop-grace', '0s');
    const follower = user.start(['task', 'logs', 'slow', '-f']);
    await until(async () => expect(await statusOf('slow')).toMatchObject({ phase: 'Running', progress: 42 }));
    await until(() => expect(follower.stdout).toContain('working\n'));
    expect((await user.json('task', 'cancel', 'slow', '--wait')).status).toMatchObject({
      phase: 'Cancelled',
      results: { phase: 'Partial' },
    });
    expect((await follower.done).code).toBe(0);
    const out = join(user.home, 'slow-out');
    expect(await user.weft('task', 'results', 'slow', out)).toMatchObject({
      code: 1,
      stderr: expect.stringContaining('larger than the limit of 100Ki'),
    });
    expect(readdirSync(out).map((name) => readFileSync(join(out, name)).length)).toEqual([40000, 40000]);
    await gone('slow');
  });
}
