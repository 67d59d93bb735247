import { describe, expect, it } from 'vitest';
import { Guests } from '../src/node-daemon/guests.js';
import { planHost, reportOn } from '../src/node-daemon/plan.js';
import { pause } from '../src/runtime/waiting.js';
import { quietLog, tempDir, testScope } from './support/scope.js';

const want = (uid, id?, more = {}) => ({
  uid,
  instance: id && { id, stop: false, launch: {}, ...more },
  remove: more.remove ?? false,
});
const have = (uid, instance?, phase?) => ({ uid, instance, state: phase && { phase } });

describe('a host', () => {
  it.each([
    ['launches what is new', [want('a', '1')], [], ['launch a'], ['booting']],
    [
      'launches what needs a lease only under a grant',
      [want('a', '1', { leaseMs: 1 }), want('b', 'granted', { leaseMs: 1 })],
      [have('a')],
      ['launch b'],
      ['booting', 'booting'],
    ],
    ['leaves what runs', [want('a', '1')], [have('a', '1', 'running')], [], ['running']],
    ['launches again what went down with the host', [want('a', '1')], [have('a')], ['launch a'], ['booting']],
    ['never launches again what has ended', [want('a', '1')], [have('a', '1', 'exited')], [], ['exited']],
    [
      'does not launch beside a QEMU that is silent',
      [want('a', '1')],
      [have('a', '1', 'unresponsive')],
      [],
      ['unresponsive'],
    ],
    ['says nothing of an adopted guest until it answers', [want('a', '1')], [have('a', '1')], [], []],
    [
      'reports a stop only when the process is gone',
      [want('a', '1', { stop: true })],
      [have('a', '1', 'running')],
      ['stop a'],
      ['running'],
    ],
    ['confirms the stop of what it never launched', [want('a', '1', { stop: true })], [], [], ['stopped']],
    ['ends an old instance before a new one', [want('a', '2')], [have('a', '1', 'running')], ['stop a'], ['booting']],
    ['keeps the disk of what is stopped', [want('a')], [have('a', '1', 'stopped')], [], []],
    [
      'removes a disk once its guest has ended',
      [want('a', undefined, { remove: true })],
      [have('a', '1', 'stopped')],
      ['remove a'],
      [],
    ],
    ['confirms a removal once the disk is gone', [want('a', undefined, { remove: true })], [], [], ['removed']],
    [
      'stops guests that nobody wants before it launches',
      [want('a', '1')],
      [have('x', '9', 'running')],
      ['stop x'],
      ['booting'],
    ],
    [
      'boots only a few at a time',
      [want('a', '1'), want('b', '2'), want('c', '3')],
      [have('a', '1', 'booting')],
      ['launch b'],
      Array(3).fill('booting'),
    ],
  ])('%s', (_, assignments, holdings, actions, phases) => {
    expect(
      planHost(assignments, holdings, 2, ({ id, leaseMs }) => !leaseMs || id === 'granted').map(
        ({ act, uid }) => `${act} ${uid}`,
      ),
    ).toEqual(actions);
    expect(reportOn(assignments, holdings).map(({ state }) => state.phase)).toEqual(phases);
  });

  it('restores guests in turns of their own, beside those that boot', () => {
    const assignments = [...'abcde'].map((uid) => want(uid, uid));
    const launched = (holdings) =>
      planHost(
        assignments,
        holdings,
        1,
        () => true,
        ({ id }) => id > 'b',
      ).map(({ uid }) => uid);
    expect(launched([have('a', 'a', 'booting')])).toEqual(['c']);
    expect(launched([{ ...have('c', 'c', 'booting'), resuming: true }])).toEqual(['a']);
  });

  it('ignores a desired state older than one that it has applied, even after a restart', async () => {
    const scope = testScope();
    const options = {
      machine: { dir: tempDir(scope), accelerator: { kind: 'tcg' } },
      bootTimeoutMs: 1000,
      log: quietLog,
    };
    const state = (revision, letter) => ({ revision, assignments: [{ uid: letter.repeat(20), remove: true }] });
    const first = await Guests.open(options);
    first.want(state(10, 'a'));
    first.want(state(9, 'b'));
    await expect.poll(() => first.report()).toMatchObject([{ uid: 'a'.repeat(20) }]);
    await first.stop();
    const second = await Guests.open(options);
    second.want(state(9, 'b'));
    await pause(100);
    await second.stop();
    expect(second.report()).toMatchObject([{ uid: 'a'.repeat(20) }]);
  });
});
