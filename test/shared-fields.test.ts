import { expect, it } from 'vitest';
import { agentConfigSchema } from '../src/resources/config.js';
import { kinds } from '../src/resources/kinds.js';
import { validate } from '../src/resources/validation.js';

it.each([
  ['registries', { host: 'registry.example.com' }],
  ['peers', { servers: ['https://peer.example.com'], keyFile: 'peer.key' }],
])('refuses a private key in the ca of %s', (plural, spec) => {
  const ca = '-----BEGIN CERTIFICATE-----\n';
  expect(validate(kinds[plural].spec, { ...spec, ca }).ca).toBe(ca);
  expect(() => validate(kinds[plural].spec, { ...spec, ca: `${ca}-----BEGIN EC PRIVATE KEY-----\n` })).toThrow(
    'ca: must hold certificates only',
  );
});

it.each([
  ['holds', 'until', { az: 'a', reason: 'repairs' }],
  ['api-keys', 'expiresAt', {}],
])('shows how a time is written in %s', (plural, field, spec) => {
  expect(() => validate(kinds[plural].spec, { ...spec, [field]: 'tomorrow' })).toThrow(
    `${field}: must be a time such as`,
  );
});

it("refuses an agent's timing with which etcd would not start", () => {
  const parse = (etcd) =>
    validate(agentConfigSchema, {
      dc: 'a',
      dcs: [{ name: 'a', address: '192.0.2.1' }],
      dataDir: 'data',
      pkiDir: 'pki',
      oidc: { issuer: 'https://dex.example.com' },
      etcd,
    });
  expect(parse({ heartbeat: '200ms' }).etcd.election).toBe('1s');
  expect(() => parse({ heartbeat: '201ms' })).toThrow('etcd.election: must be at least five times');
  expect(() => parse({ election: 'soon' })).toThrow(/is not a duration such as 10s or 5m$/);
});
