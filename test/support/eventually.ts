import { expect, vi } from 'vitest';

/** Like `expect.poll`, which does not work in `beforeAll`. */
export function eventually(read, expected) {
  return vi.waitFor(async () => expect(await read()).toEqual(expected), { timeout: 60_000, interval: 100 });
}
