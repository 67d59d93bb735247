import { PassThrough } from 'node:stream';
import { expect, it, onTestFinished, vi } from 'vitest';
import { chunksOf } from '../src/gateway/uploads.js';

it("cuts an upload off for the caller's silence, and not for the reader's", async () => {
  vi.useFakeTimers({ toFake: ['setTimeout', 'clearTimeout'] });
  onTestFinished(() => vi.useRealTimers());
  const incoming = new PassThrough();
  const chunks = chunksOf(incoming, 1000);
  incoming.write('one');
  expect(String((await chunks.next()).value)).toBe('one');
  await vi.advanceTimersByTimeAsync(5000);
  expect(incoming.destroyed).toBe(false);

  const next = chunks.next().catch((error) => error);
  await vi.advanceTimersByTimeAsync(1000);
  expect(await next).toMatchObject({ code: 'bad_request', message: 'the body was cut off' });
});
