import { PassThrough, Readable } from 'node:stream';
import fc from 'fast-check';
import { describe, expect, it } from 'vitest';
import { askedIn } from '../src/inference/call-input.js';
import { engineKeyOf } from '../src/runtime/engine-keys.js';
import { createKeyring } from '../src/runtime/secrets.js';
import { Bodies } from '../src/serving/bodies.js';
import { withMembers } from '../src/serving/json-source.js';
import { PoolRouter } from '../src/serving/pool-router.js';
import { choose } from '../src/serving/routes.js';

function replica(instance, { priority = 0, weight = 1, az = 'a', concurrency = 8, ...standing } = {}) {
  const target = { instance, az, concurrency, protocol: 'http', profile: { priority, weight } };
  return {
    target,
    link: { answers: true },
    inFlight: 0,
    inLine: 0,
    fullUntil: 0,
    goneUntil: 0,
    suspectUntil: 0,
    ...standing,
  };
}

/** Who gets each of `count` calls, none of which ends. */
function spread(count, routes, avoid?) {
  const takers = Array.from({ length: count }, () => {
    const route = choose(routes, { protocol: 'http', avoid }, 'a', 1);
    if (route) route.inFlight++;
    return route?.target.instance ?? '-';
  });
  return takers.join('');
}

describe("a model's next call", () => {
  it.each([
    [
      'goes to the least loaded, also in another DC',
      [replica('x', { inFlight: 2 }), replica('y', { az: 'b' })],
      'yyxy',
    ],
    ['stays in its DC among equals', [replica('x', { az: 'b' }), replica('y')], 'yxyx'],
    ['is shared by weight', [replica('x'), replica('y', { weight: 3 })], 'yyxyyyxy'],
    [
      'goes to a later priority only when the first is full',
      [replica('x', { priority: 1, weight: 9, concurrency: 1 }), replica('y', { concurrency: 2 })],
      'yyx-',
    ],
    [
      'takes one that has failed last',
      [replica('x', { suspectUntil: 9 }), replica('y', { priority: 9, concurrency: 1 })],
      'yx',
    ],
  ])('%s', (_, routes, takers) => {
    expect(spread(takers.length, routes)).toBe(takers);
  });

  it('does not go to a shared replica that lacks its files', () => {
    const old = replica('x');
    old.target.profile.members = ['first'];
    expect(['first', 'second'].map((member) => choose([old], { protocol: 'http', member }, 'a', 1))).toEqual([
      old,
      undefined,
    ]);
  });

  it('does not go back to a replica that has failed it', () => {
    expect(spread(2, [replica('x'), replica('y', { concurrency: 1 })], new Set('x'))).toBe('y-');
  });
});

it('does not hold a call that has a fallback for hosts that do not answer', async () => {
  const link = { answers: true };
  const router = new PoolRouter({ dc: 'a', serving: { wait: '1m' }, mostWaiting: 9, linkTo: () => link, onWait() {} });
  router.routes.set('x', replica('x', { link, inFlight: 8 }));
  const { signal } = new AbortController();
  const wish = { protocol: 'http', signal, cameAt: 0, until: performance.now() + 60_000, unlessCutOff: true };
  const waiting = router.acquire(wish);
  link.answers = false;
  router.review();
  await expect(waiting).rejects.toMatchObject({ code: 'host_unreachable' });
  expect(() => router.acquire(wish)).toThrow('cannot be reached');
});

describe('a body', () => {
  const read = (x) => askedIn(Buffer.from(`{"model":"m","stream":true,${x}}`), 'completions', 64);

  it.each([
    ['nested deeper than 64', `"stream_options":${'{"a":'.repeat(20_000)}1${'}'.repeat(20_000)}`],
    ['objects, arrays and strings', `"x":[${'{},'.repeat(250_000)}1]`],
    ['values', `"x":[${'1,'.repeat(2_000_000)}1]`],
    ['stream_options', `"stream_options":{"a":"${'x'.repeat(1024)}"}`],
  ])('is refused for: %s', (words, member) => {
    expect(() => read(member)).toThrow(words);
  });

  it('may hold many token ids, and any text', () => {
    expect(read(`"prompt":[${'1,'.repeat(299_999)}1],"x":"\\"${'{['.repeat(300_000)}"`).promptTokens).toBe(300_000);
  });

  it("takes the room of its model's project, whoever sent it", async () => {
    const bodies = new Bodies({ invocation: '128Ki', requestTime: '1s' });
    const [leaving, done] = [new AbortController(), new PassThrough()];
    const moved = [];
    const send = (owner) => {
      const body = { stream: Readable.from([Buffer.alloc(2 ** 17)]), length: 2 ** 17 };
      return bodies.with(
        async () => owner,
        body,
        leaving.signal,
        async (_, moveTo) => {
          await moveTo('acme');
          moved.push(owner);
          await new Promise((resolve) => done.once('close', resolve));
        },
      );
    };
    const calls = Promise.allSettled(['a', 'b', 'c', 'd'].map(send));
    await expect.poll(() => moved.length).toBe(3);
    leaving.abort();
    done.destroy();
    expect((await calls).map(({ reason }) => reason?.code)).toEqual([undefined, undefined, undefined, 'queue_full']);
  });
});

it('sets members of any JSON object, and leaves the others', () => {
  const objects = fc.dictionary(
    fc.oneof(fc.constant('model'), fc.string({ unit: 'grapheme' })),
    fc.jsonValue({ stringUnit: 'binary' }),
  );
  const holds = (object, indent) => {
    const text = JSON.stringify(object, null, indent);
    expect(JSON.parse(`${withMembers(Buffer.from(text), { model: 'é"' })}`)).toEqual({
      ...JSON.parse(text),
      model: 'é"',
    });
  };
  fc.assert(fc.property(objects, fc.nat(2), holds), { seed: 8 });
});

it('derives an engine key from the cluster and the replica, and the same one in every release', () => {
  const keyring = { current: 'k', keys: { k: Buffer.alloc(32).toString('base64') } };
  expect(engineKeyOf(keyring, 'one')).toBe('ef5690688b5ebcbec6a1965a551db67354d2280c1c479e5d150e8a8bd6b8b0dc');
  expect(
    new Set([engineKeyOf(keyring, 'one'), engineKeyOf(keyring, 'two'), engineKeyOf(createKeyring(), 'one')]).size,
  ).toBe(3);
});
