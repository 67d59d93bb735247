import { existsSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, it } from 'vitest';
import { endProcess, isAlive, spawnRecorded } from '../src/runtime/processes.js';
import { ENDED_BY_ITSELF, extendLease, uptimeMs, watchdogCommand } from '../src/vmm/watchdog.js';
import { tempDir, testScope } from './support/scope.js';

async function watched(command, leaseEndsAt, dir = tempDir(testScope())) {
  const logFile = join(dir, 'log');
  const ids = {};
  const record = async (guest, watchdog) => void Object.assign(ids, { guest, watchdog });
  await spawnRecorded({
    command,
    cwd: dir,
    logFile,
    keeper: watchdogCommand(leaseEndsAt),
    diesWithParent: true,
    record,
  });
  return { ...ids, log: () => readFileSync(logFile, 'utf8') };
}

describe('the watchdog', () => {
  it('kills its guest when the latest lease ends, and not before', async () => {
    const start = uptimeMs();
    const { guest, watchdog, log } = await watched(['sleep', '999'], start + 3000);
    extendLease(watchdog, start + 4000);
    extendLease(watchdog, start + 100);
    await expect.poll(() => isAlive(guest)).toBe(false);
    expect(uptimeMs()).toBeGreaterThanOrEqual(start + 4000);
    expect(log()).toBe('');
  });

  it('takes its guest with it when it is killed', async () => {
    const { guest, watchdog } = await watched(['sleep', '999'], uptimeMs() + 600_000);
    await endProcess(watchdog, 0);
    await expect.poll(() => isAlive(guest)).toBe(false);
  });

  it('launches nothing on a lease that has ended', async () => {
    const dir = tempDir(testScope());
    await expect(watched(['touch', 'ran'], uptimeMs(), dir)).rejects.toThrow('ended at once');
    expect(existsSync(join(dir, 'ran'))).toBe(false);
  });

  it('says when the guest ended by itself', async () => {
    const { watchdog, log } = await watched(['true'], uptimeMs() + 600_000);
    await expect.poll(() => isAlive(watchdog)).toBe(false);
    expect(log()).toContain(ENDED_BY_ITSELF);
  });
});
