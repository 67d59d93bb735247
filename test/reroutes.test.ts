import { expect, it } from 'vitest';
import { reroutes } from '../src/serving/routes.js';

const hostOf = ({ az = 'a', keyHash = 'old', ...status } = {}) => ({
  spec: { az },
  status: { phase: 'Ready', address: '10.0.0.1', proxyPort: 7447, ...status },
  internal: { keyHash },
});

it('makes routes anew only for a change in how a host is reached', () => {
  expect(reroutes(hostOf(), hostOf({ phase: 'Lost' }))).toBe(false);
  for (const change of [{ address: '10.0.0.2' }, { proxyPort: 7448 }, { keyHash: 'new' }, { az: 'b' }])
    expect(reroutes(hostOf(), hostOf(change))).toBe(true);
  expect([reroutes(undefined, hostOf()), reroutes(hostOf(), undefined)]).toEqual([true, true]);
});
