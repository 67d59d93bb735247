// What of the console needs no browser. The rest is in lab/console.test.ts.

import { gunzipSync } from 'node:zlib';
import fc from 'fast-check';
import { Agent, request } from 'undici';
import { beforeAll, describe, expect, it } from 'vitest';
import { shellWord } from '../src/cli/terminal.js';
import { placeErrors, valuesOf, wholeNumber, words } from '../src/console/parts/form-values.js';
import { invalidField } from '../src/resources/errors.js';
import { startAppliance } from './support/appliance.js';
import { suiteScope } from './support/scope.js';

describe('a gateway', () => {
  const scope = suiteScope();
  let site;
  let get;

  beforeAll(async () => {
    site = await startAppliance(scope);
    const dispatcher = new Agent({ connect: { ca: site.ca } });
    scope.defer(() => dispatcher.destroy());
    get = async (path, headers?) => {
      const answer = await request(site.origin + path, { dispatcher, headers });
      return { ...answer, bytes: Buffer.from(await answer.body.arrayBuffer()) };
    };
  });

  it('serves the page and all that it loads, under a policy that allows nothing from outside', async () => {
    const { headers, bytes } = await get('/');
    const loaded = String(bytes).match(/(?<=(href|src)=")[^"]+/g);
    expect(loaded).toHaveLength(3);
    for (const path of loaded) expect((await get(path)).statusCode).toBe(200);
    const policy = headers['content-security-policy'];
    expect(policy).toMatch(/^default-src 'none'; script-src 'self'; style-src 'self';.*frame-ancestors 'none'/);
    expect(policy.split('connect-src ')[1].split(' ')).toEqual([
      "'self'",
      'https://api.weft.internal:7443',
      'https://weft-a.weft.internal:7443',
      site.origin,
      site.issuer.url,
    ]);
    expect((await get('/console/absent.js')).statusCode).toBe(404);
  });

  it('packs a file for those who take that, and does not send it again', async () => {
    const plain = await get('/console/main.js');
    const packed = await get('/console/main.js', { 'accept-encoding': 'br, gzip' });
    expect(gunzipSync(packed.bytes).equals(plain.bytes)).toBe(true);
    expect((await get('/console/main.js', { 'if-none-match': plain.headers.etag })).statusCode).toBe(304);
  });

  it("lets the pages of the cluster's other gateways read its answers, and no other page", async () => {
    const allowed = async (method, origin) => {
      const headers = { origin, 'access-control-request-method': 'GET' };
      return (await site.call(method, '/cluster', { headers })).headers['access-control-allow-origin'];
    };
    for (const method of ['OPTIONS', 'GET']) {
      expect(await allowed(method, 'https://weft-a.weft.internal:7443')).toBe('https://weft-a.weft.internal:7443');
      for (const origin of ['https://web.acme.vm.weft.internal:7443', `https://${site.address}:20000`, 'null'])
        expect(await allowed(method, origin)).toBeUndefined();
    }
  });
});

describe('a form', () => {
  const fields = [
    { path: 'name', required: true },
    { path: 'spec.profiles[0].image' },
    { path: 'spec.scale.max', parse: wholeNumber },
    { path: 'spec', parse: JSON.parse },
  ];
  const submit = (typed) => valuesOf(fields, (path) => typed[path] ?? '');

  it('makes a request, in which free text adds to the fields and replaces none', () => {
    const spec = '{"scale": {"max": 9, "min": 1}, "profiles": [{"env": {"A": "b"}}]}';
    expect(submit({ name: ' web ', 'spec.profiles[0].image': 'busybox', 'spec.scale.max': '2', spec })).toEqual({
      name: 'web',
      spec: { profiles: [{ image: 'busybox', env: { A: 'b' } }], scale: { max: 2, min: 1 } },
    });
    expect(() => submit({})).toThrow('name: is required');
    expect(() => submit({ name: 'web', 'spec.scale.max': '1e3' })).toThrow('spec.scale.max: must be a whole number');
  });

  it.each([
    ['spec.scale.max', [['spec.scale.max', ['is wrong']]], false],
    ['spec.scale.min', [['spec', ['scale.min: is wrong']]], false],
    ['labels', [], true],
  ])("puts the server's error about %s in its place", (field, placed, general) => {
    expect(placeErrors(fields, invalidField(field, 'is wrong'))).toEqual({ byField: new Map(placed), general });
  });

  it('splits a command as a shell does', () => {
    expect(words(`sh -c 'echo "$A"' "b \\"c\\"" d\\ e ''`)).toEqual(['sh', '-c', 'echo "$A"', 'b "c"', 'd e', '']);
    expect(() => words(`echo ${'a'.repeat(100)}'`)).toThrow('not closed');
    const roundTrip = (command) => {
      expect(words(command.map(shellWord).join(' '))).toEqual(command);
    };
    fc.assert(fc.property(fc.array(fc.string()), roundTrip), { seed: 1 });
  });
});
