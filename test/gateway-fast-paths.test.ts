import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import fc from 'fast-check';
import { describe, expect, it } from 'vitest';
import { allOperations } from '../src/gateway/operations.js';
import { Patience } from '../src/gateway/patience.js';
import { pageReply, RecordReplies } from '../src/gateway/record-json.js';
import { createRouter } from '../src/gateway/router.js';
import { AuditLog } from '../src/journal/audit-log.js';
import { Draft } from '../src/raft-view/draft.js';
import { Rows } from '../src/raft-view/state.js';
import { publicRecord } from '../src/resources/stored.js';
import { keptLog } from './support/corporate.js';
import { quietLog, tempDir, testScope } from './support/scope.js';

function entryOf(name, revision = 1, labels = {}) {
  const row = { kind: 'Rule', name, project: 'acme', labels, spec: {}, status: {}, internal: { tag: `t${revision}` } };
  return { id: name, row, revision, bytes: 10 };
}

describe('the router', () => {
  const routeOf = createRouter(allOperations());
  const find = (url, method = 'GET', host = 'weft-a:7443') => {
    const { operation, project, name, refusal, allow } = routeOf({ url, method, headers: { host } });
    return (refusal ? [refusal.code, allow] : [operation.id, project, name]).filter(Boolean).join(' ');
  };

  it('finds every operation', () => {
    for (const { id, method, path } of allOperations())
      expect(find(path.replace(/\{\w+\}/g, 'x'), method.toUpperCase()).split(' ')[0]).toBe(id);
  });

  it.each([
    [['/api/v1/projects/acme/rules/r?x=/../%2e'], 'getRule acme r'],
    [['/api/v1/flavors/f/', 'HEAD'], 'getFlavor f'],
    [['/api/v1/hosts/../flavors/./%66'], 'getFlavor f'],
    [['/api/v1/flavors/a%2Fb%2541'], 'getFlavor a/b%41'],
    [['/api/v1/flavors/%ff'], 'getFlavor %ff'],
    [['https://weft-a/api/v1/flavors'], 'listFlavors'],
    [['/api/v1/flavors', 'GET', '[::1]:17443'], 'listFlavors'],
    [['/api/v1/flavors', 'GET', 'WEFT-A'], 'listFlavors'],
    [['/api/v1/flavors/f', 'PATCH'], 'method_not_allowed GET, PUT, DELETE'],
    [['/'], 'not_found'],
    [['//api/v1/flavors'], 'not_found'],
    [['*', 'OPTIONS'], 'bad_request'],
    [['/api/v1/hosts/%2e%2e/flavors'], 'bad_request'],
    [['/api/v1\\flavors'], 'bad_request'],
    [['/api/v1/flavors', 'GET', ''], 'bad_request'],
    [['/flavors', 'GET', 'weft-a/api/v1'], 'bad_request'],
    [['/api/v1/flavors', 'GET', 'weft-a:17443'], 'listFlavors'],
    [['/api/v1/flavors', 'GET', 'weft-a:99999'], 'bad_request'],
    [['/api/v1/flavors', 'GET', 'a\xdf\xb8'], 'bad_request'],
  ])('takes %j as %s', (request, expected) => expect(find(...request)).toBe(expected));
});

describe('records as JSON', () => {
  it('are kept for one revision, and only up to a size', () => {
    const replies = new RecordReplies();
    const first = entryOf('r');
    const reply = replies.of(first);
    expect(replies.of(first)).toBe(reply);
    expect(replies.of(entryOf('r', 2))).toMatchObject({
      etag: '"t2"',
      json: expect.stringContaining('"revision":"2"'),
    });
    for (let n = 0; n < 12; n++) replies.of(entryOf('big', n, { text: 'x'.repeat(100_000) }));
    expect(replies.of(first)).not.toBe(reply);
    expect(replies.of(first)).toEqual(reply);
  });

  it.each([0, 1, 3000])(
    'make a page of %i as one stringify would, and let other work run in a large one',
    async (count) => {
      const entries = Array.from({ length: count }, (_, n) => entryOf(`r-${n}`, n, { note: 'zoë' }));
      const items = entries.map(({ row, revision }) => publicRecord(row, String(revision)));
      const next = entries.at(-1)?.id;
      let ran = false;
      setImmediate(() => {
        ran = true;
      });
      expect(String((await pageReply(entries, 7, next)).json)).toBe(
        `${JSON.stringify({ items, revision: '7', next })}\n`,
      );
      expect(ran).toBe(count === 3000);
    },
  );
});

describe('rows', () => {
  const steps = fc.array(fc.tuple(fc.constantFrom('put', 'delete', 'read'), fc.constantFrom(...'abcdefg')), {
    size: 'medium',
  });

  it('stay in order, whatever comes and goes between two lists', () => {
    fc.assert(
      fc.property(steps, (list) => {
        const rows = new Rows();
        for (const [step, id] of list) {
          if (step !== 'read') rows.set('rules', id, step === 'put' ? entryOf(id) : undefined);
          else
            expect([...rows.ordered('rules', '', id)].map((each) => each.id)).toEqual(
              rows
                .all('rules')
                .flatMap((each) => (each.id > id ? [each.id] : []))
                .sort(),
            );
        }
      }),
      { seed: 1 },
    );
  });

  it('are found through a draft, whenever it is first searched', () => {
    const rowsOf = (state) =>
      state
        .find('rules', 'project', 'acme')
        .map(({ row }) => JSON.stringify(row))
        .sort();
    fc.assert(
      fc.property(steps, (list) => {
        const [base, expected] = [new Rows(), new Rows()];
        for (const rows of [base, expected]) for (const id of 'abc') rows.set('rules', id, entryOf(id));
        const draft = new Draft(base);
        for (const [n, [step, id]] of list.entries()) {
          const entry = step === 'put' ? entryOf(id, n % 2) : undefined;
          if (step === 'read') expect(rowsOf(draft)).toEqual(rowsOf(expected));
          else if (entry) draft.put('rules', id, entry.row);
          else draft.delete('rules', id);
          if (step !== 'read') expected.set('rules', id, entry);
        }
      }),
      { seed: 1 },
    );
  });
});

describe('writes that wait together', () => {
  const never = new Promise(() => {});

  it('each get their own answer, and leave nothing running', async () => {
    let watching = true;
    const deadline = performance.now() + 60_000;
    const patience = new Patience(deadline, () => () => {
      watching = false;
    });
    expect([-1, 10, 1000].map((ms) => patience.suits(deadline + ms))).toEqual([false, true, false]);
    const answers = [patience.waitFor(Promise.resolve(1)), patience.waitFor(Promise.reject(2))];
    expect(await Promise.allSettled(answers)).toMatchObject([{ value: 1 }, { reason: 2 }]);
    await expect.poll(() => watching).toBe(false);
    expect([patience.suits(deadline), patience.signal.aborted]).toEqual([false, false]);
  });

  it.each([
    ['at the deadline', 10, () => undefined],
    ['when the leader changes', 60_000, (giveUp) => void setImmediate(giveUp)],
  ])('are all in doubt %s', async (_when, ms, watch) => {
    const patience = new Patience(performance.now() + ms, watch);
    const doubt = { reason: { code: 'maybe_applied' } };
    expect(await Promise.allSettled([patience.waitFor(never), patience.waitFor(never)])).toMatchObject([doubt, doubt]);
    expect(patience.signal.aborted).toBe(true);
  });
});

describe('audit lines that are written together', () => {
  it('are in the file, in order, before any caller goes on, or when it closes', async () => {
    const file = join(tempDir(testScope()), 'audit.log');
    const paths = () =>
      readFileSync(file, 'utf8')
        .trim()
        .split('\n')
        .map((line) => JSON.parse(line).path);
    const audit = new AuditLog(file, quietLog);
    await Promise.race(['/a', '/b'].map((path) => audit.write({ path })));
    expect(paths()).toEqual(['/a', '/b']);
    void audit.write({ path: '/c' });
    audit.close();
    expect(paths()).toEqual(['/a', '/b', '/c']);
  });

  it('all go to the log if the file cannot take them', async () => {
    const { log, text } = keptLog();
    const audit = new AuditLog(join(tempDir(testScope()), 'missing/audit.log'), log);
    await Promise.all(['/a', '/b'].map((path) => audit.write({ path })));
    expect(text()).toMatch(/"path":"\/a".*"path":"\/b"/s);
  });
});
