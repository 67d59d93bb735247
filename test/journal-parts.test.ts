import { appendFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, it } from 'vitest';
import { pointsOf } from '../src/journal/activity.js';
import { AuditLog } from '../src/journal/audit-log.js';
import { searchAudit } from '../src/journal/audit-search.js';
import { CallCounts, KEPT_MS, STEP_MS } from '../src/journal/call-counts.js';
import { quietLog, tempDir, testScope } from './support/scope.js';

describe('a search of the audit log', () => {
  const lineAt = (n) => ({
    time: new Date(n * 1000).toISOString(),
    dc: 'a',
    user: n % 1000 === 0 ? 'zoë' : 'ana',
    issuer: 'https://dex.example.com',
    subject: 'someone',
    operation: 'putRule',
    method: 'PUT',
    path: `/${n}`,
    projects: [n % 2 ? 'odd' : 'even'],
    read: n === 5998 || undefined,
    status: 200,
  });

  /** Two files of several chunks each, the older with a line that was cut off. */
  async function search(question) {
    const file = join(tempDir(testScope()), 'audit.log');
    const lines = (from) => Array.from({ length: 3000 }, (_, n) => `${JSON.stringify(lineAt(from + n))}\n`).join('');
    writeFileSync(`${file}.1`, lines(0));
    appendFileSync(`${file}.1`, JSON.stringify(lineAt(3000)).slice(0, 80));
    writeFileSync(file, lines(3000));
    return (await searchAudit(file, { limit: 1000, reads: false, ...question })).map(({ path }) =>
      Number(path.slice(1)),
    );
  }

  it.each([
    [{ limit: 2 }, [5997, 5999]],
    [{ limit: 2, reads: true }, [5998, 5999]],
    [{ user: 'zoë' }, [0, 1000, 2000, 3000, 4000, 5000]],
    [{ since: 2_998_000, until: 3_001_000 }, [2998, 2999, 3000, 3001]],
    [{ until: 4000, project: 'odd' }, [1, 3]],
    [{ project: 'ana' }, []],
    [{ until: 1_999_000 }, Array.from({ length: 1000 }, (_, n) => 1000 + n)],
  ])('for %j', async (question, expected) => {
    expect(await search(question)).toEqual(expected);
  });

  it('finds the line that was written after one that was cut off', async () => {
    const file = join(tempDir(testScope()), 'audit.log');
    writeFileSync(file, JSON.stringify(lineAt(1)).slice(0, 80));
    const audit = new AuditLog(file, quietLog);
    await audit.write(lineAt(2));
    audit.close();
    expect(await searchAudit(file, { limit: 10, reads: false })).toMatchObject([{ path: '/2' }]);
  });
});

describe('activity', () => {
  it('sums the calls of all gateways, but counts their shared replicas and stored calls once', () => {
    const gateways = [10, 1000].map((latencyMs, at) => {
      const counts = new CallCounts(() => STEP_MS + 1);
      for (let n = 0; n < (at ? 10 : 90); n++) counts.noteCall('pool', latencyMs, n === 0);
      counts.noteQueue('pool', 'waiting', 2);
      counts.noteQueue('pool', 'stored', 5);
      counts.noteReplicas('pool', 1, 4);
      counts.noteReplicas('pool', 4, 3);
      return counts.read(['pool'], 0);
    });
    const points = pointsOf(gateways.flat(), 0, 2 * STEP_MS, 3);
    expect(points).toMatchObject([
      { replicas: 1, calls: 0, medianMs: undefined },
      { replicas: 4, calls: 100, failed: 2, queued: 9 },
      { replicas: 3, calls: 0 },
    ]);
    expect(Math.abs(points[1].medianMs - 10)).toBeLessThanOrEqual(1);
    expect(Math.abs(points[1].p95Ms - 1000)).toBeLessThanOrEqual(100);
  });

  it('forgets what is an hour old', () => {
    let now = 0;
    const counts = new CallCounts(() => now);
    for (now of [0, STEP_MS, KEPT_MS]) counts.noteCall('pool', 1, false);
    expect(counts.read(['pool'], 0).map(({ at }) => at)).toEqual([STEP_MS, KEPT_MS]);
  });
});
