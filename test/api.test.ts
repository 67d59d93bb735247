import { readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { Readable } from 'node:stream';
import { text } from 'node:stream/consumers';
import { connect } from 'node:tls';
import { beforeAll, describe, expect, it } from 'vitest';
import { startAgent } from '../src/agent/agent.js';
import { AuditLog } from '../src/journal/audit-log.js';
import { ALL_ROWS } from '../src/raft-view/keys.js';
import { packageFile } from '../src/runtime/files.js';
import { startAppliance } from './support/appliance.js';
import { quietLog, suiteScope, tempDir, testScope } from './support/scope.js';
import { addHost } from './support/scripted-host.js';

const scope = suiteScope();
let appliance;
let call;
let client;

beforeAll(async () => {
  appliance = await startAppliance(scope, { limits: { requestTime: '2s' } });
  ({ call, client } = appliance);
  await addHost(scope, appliance, 'host-a');
});

const flavor = (vcpu = 1, labels?) => ({ body: { spec: { vcpu, ram: '1Gi' }, labels } });
const vm = (spec) => ({ body: { spec: { image: 'busybox', flavor: 'tiny', ...spec } } });

describe('records', () => {
  it('are created, replaced, read and deleted', async () => {
    const created = await call('PUT', '/flavors/life', { body: { spec: { vcpu: 2, ram: '2048 MiB' } } });
    expect(created).toMatchObject({ status: 201, headers: { 'weft-revision': created.body.revision } });
    expect(created.body).toEqual({
      kind: 'Flavor',
      name: 'life',
      labels: {},
      spec: { vcpu: 2, ram: '2Gi', scratch: '1Gi' },
      status: { observedGeneration: 1, createdAt: expect.any(String) },
      revision: expect.stringMatching(/^\d+$/),
      generation: 1,
    });
    expect(await call('PUT', '/flavors/life', { body: created.body })).toMatchObject({
      status: 200,
      body: created.body,
    });
    expect(
      (await call('PUT', '/flavors/life', { body: { ...created.body, labels: { a: 'b' } } })).body.generation,
    ).toBe(1);
    const changed = await call('PUT', '/flavors/life', flavor(4));
    expect(changed.body).toMatchObject({ generation: 2, status: { observedGeneration: 2 } });
    expect((await call('GET', '/flavors/life?consistency=linearizable')).body).toEqual(changed.body);
    expect((await call('DELETE', '/flavors/life')).status).toBe(204);
    expect((await call('GET', '/flavors/life')).body.code).toBe('not_found');
  });

  it('let exactly one of many racing compare-and-sets win', async () => {
    const race = async (headers) => {
      const answers = await Promise.all(
        Array.from({ length: 12 }, (_, n) =>
          call('PUT', '/flavors/race', { ...flavor(1, { n: `${n}${Object.keys(headers)}` }), headers }),
        ),
      );
      return answers.map(({ status }) => status).sort();
    };
    expect(await race({ 'if-none-match': '*' })).toEqual([201, ...Array(11).fill(412)]);
    const { etag } = (await call('GET', '/flavors/race')).headers;
    expect(await race({ 'if-match': etag })).toEqual([200, ...Array(11).fill(412)]);
    expect((await call('DELETE', '/flavors/race', { headers: { 'if-match': etag } })).status).toBe(412);
  });

  it('keep their ETag when only the status changes', async () => {
    const { headers, body } = await call('PUT', '/projects/acme/microvms/tagged', vm());
    const read = () => call('GET', '/projects/acme/microvms/tagged');
    await expect.poll(async () => (await read()).body.status.phase).toBe('Running');
    expect((await read()).headers.etag).toBe(headers.etag);
    expect((await read()).body.revision).not.toBe(body.revision);
  });

  it('are listed in pages, by label', async () => {
    await Promise.all(
      ['e', 'c', 'a', 'd', 'b'].map((name) =>
        call('PUT', `/flavors/page-${name}`, flavor(1, { set: 'x=y', odd: String('ace'.includes(name)) })),
      ),
    );
    const page = async (query) => {
      const { items, next } = (await call('GET', `/flavors?label=set=x=y&${query}`)).body;
      return [items.map(({ name }) => name.at(-1)).join(''), next];
    };
    expect(await page('limit=3')).toEqual(['abc', 'page-c']);
    expect(await page('limit=2&after=page-c')).toEqual(['de', undefined]);
    expect(await page('label=odd=true')).toEqual(['ace', undefined]);
  });

  it('cannot be deleted while in use, and the refusal names the user', async () => {
    await call('PUT', '/projects/acme/microvms/holder', vm());
    for (const path of ['/flavors/tiny', '/projects/acme', '/hosts/host-a']) {
      expect(await call('DELETE', path)).toMatchObject({
        status: 409,
        body: { code: 'in_use', detail: expect.stringContaining('microvm acme/holder') },
      });
    }
  });

  it('are not found in a project whose name is no DNS label, whatever their kind', async () => {
    const bodies = { microvms: vm(), rules: { body: { spec: { az: 'same' } } } };
    for (const [plural, body] of Object.entries(bodies))
      expect((await call('PUT', `/projects/No_Label/${plural}/x`, body)).body.code, plural).toBe('not_found');
  });

  it("can be read with a quorum's word through a host's routes too", async () => {
    for (const route of ['drain', 'strays', 'microvms'])
      expect((await call('GET', `/hosts/host-a/${route}?consistency=linearizable`)).status, route).toBe(200);
  });

  it('include each user from their first sign-in', async () => {
    const token = await appliance.issuer.sign({ sub: 'Opaque|42', email: 'bo@example.com', email_verified: true });
    const { user } = (await call('GET', '/whoami', { token })).body;
    await expect
      .poll(async () => (await call('GET', `/users/${user}`)).body.status)
      .toMatchObject({ subject: 'Opaque|42', email: 'bo@example.com' });
    await client.projects.put('mail', { spec: { members: [{ user: 'Bo@example.com', role: 'member' }] } });
    expect((await call('GET', '/whoami', { token })).body.projects).toEqual({ mail: 'member' });
    expect((await call('DELETE', `/users/${user}`)).body.detail).toContain('project mail');
  });
});

describe('bad input', () => {
  const big = JSON.stringify({ spec: { pad: 'x'.repeat(2 ** 20) } });
  it.each([
    ['/flavors/bad', { body: { spec: { vcpu: 1, ram: '12 parsecs' } } }, 422, 'spec.ram: "12 parsecs" is not a size'],
    ['/flavors/bad', { body: { spec: { vcpu: 1, ram: 512 } } }, 422, 'spec.ram: needs a unit'],
    ['/flavors/bad', { body: { spec: { vcpu: 1, ram: '1Gi', cpus: 2 } } }, 422, 'spec.cpus: unknown field'],
    ['/flavors/bad', { body: { spec: { vcpu: 1.5, ram: '1Gi' } } }, 422, 'spec.vcpu'],
    ['/flavors/bad', { body: { spec: { vcpu: 1, ram: '1Gi', gpu: 1 } } }, 422, 'spec.gpuType: is required'],
    ['/flavors/bad', { body: { ...flavor().body, name: 'other' } }, 422, 'name: does not match the path'],
    ['/flavors/bad', flavor(1, { 'a b': 'c' }), 422, 'labels["a b"]'],
    ['/flavors/bad', flavor(1, { a: '\x1b[2J' }), 422, 'labels.a: must not hold control characters'],
    ['/flavors/bad', {}, 422, 'spec: is required'],
    ['/flavors/bad', { raw: '[]' }, 422, 'expected object'],
    ['/flavors/bad', { raw: '{"spec": ' }, 400, 'not valid JSON'],
    ['/flavors/bad', { raw: Buffer.from([0x22, 0xff, 0x22]) }, 400, 'not valid UTF-8'],
    ['/flavors/bad', { raw: '{"labels": {"__proto__": "x"}}' }, 400, '__proto__'],
    ['/flavors/bad', { raw: '['.repeat(100_000) + ']'.repeat(100_000) }, 400, 'deeper than 64'],
    ['/flavors/bad', { raw: big }, 413, 'limit of 1Mi'],
    ['/flavors/bad', { raw: Readable.from([big]) }, 413, 'limit of 1Mi'],
    ['/flavors/bad', { ...flavor(), headers: { 'idempotency-key': 'k'.repeat(300) } }, 422, 'Idempotency-Key'],
    ['/flavors/bad?dryRun=true', flavor(), 422, 'dryRun: unknown field'],
    ['/flavors/Bad_Name', flavor(), 422, 'name: must be a DNS label'],
    ['/flavors/a%2Fb', flavor(), 422, 'name: must be a DNS label'],
    ['/projects/absent/microvms/bad', vm(), 404, 'no project "absent"'],
    ['/projects/acme/microvms/bad', vm({ flavor: 'absent' }), 422, 'spec.flavor: there is no flavor "absent"'],
    ['/projects/acme/microvms/bad', vm({ image: 'absent' }), 422, 'spec.image: there is no image "absent"'],
    ['/projects/acme/microvms/bad', vm({ ports: [80, 70_000] }), 422, 'spec.ports[1]'],
    ['/projects/acme/microvms/bad', vm({ command: ['a\0b'] }), 422, 'spec.command[0]'],
    ['/flavors', flavor(), 405, 'use GET'],
    ['/nothing', flavor(), 404, 'no route'],
  ])('to %s gets a problem that names the cause, and changes nothing (%#)', async (path, options, status, cause) => {
    const answer = await call('PUT', path, options);
    expect(answer).toMatchObject({
      status,
      headers: { 'content-type': 'application/problem+json' },
      body: { status, detail: expect.stringContaining(cause) },
    });
    expect(answer.text).not.toMatch(/\bat .*\.[jt]s:\d/);
    expect((await call('GET', path.split('?')[0])).body.spec).toBeUndefined();
  });

  it.each(['limit=0', 'limit=x', 'label=novalue', 'watch=yes', 'consistency=eventual', 'lable=a=b'])(
    'in the query %s is named',
    async (query) => {
      expect(await call('GET', `/flavors?${query}`)).toMatchObject({
        status: 422,
        body: { errors: [{ field: expect.stringContaining(query.split('=')[0]) }] },
      });
    },
  );

  it('does not include a token with hundreds of groups, but one past the limit is', async () => {
    const withGroups = async (count) =>
      call('GET', '/flavors', { token: await appliance.issuer.sign({ groups: Array(count).fill('g'.repeat(47)) }) });
    expect((await withGroups(460)).status).toBe(200);
    expect((await withGroups(550)).body.detail).toContain('limit of 32Ki');
    expect(await withGroups(1000)).toMatchObject({ status: 431, body: { detail: expect.stringContaining('32Ki') } });
  });

  it('that is only half sent times out', async () => {
    const socket = connect({ host: appliance.address, port: 7443, ca: appliance.ca });
    socket.write('GET /healthz HTTP/1.1\r\nHost: x');
    expect(await text(socket)).toContain('408');
  });
});

describe('an idempotency key', () => {
  const keyed = (key, options?) => ({ ...options, headers: { 'idempotency-key': key } });

  it('gives a repeat the first answer, changes nothing, and refuses another request', async () => {
    const [first, twin] = await Promise.all([1, 2].map(() => call('PUT', '/flavors/once', keyed('k1', flavor(1)))));
    await call('PUT', '/flavors/once', flavor(2));
    const repeat = await call('PUT', '/flavors/once', keyed('k1', flavor(1)));
    for (const answer of [twin, repeat])
      expect(answer).toMatchObject({ status: 201, body: first.body, headers: { etag: first.headers.etag } });
    expect((await client.flavors.get('once')).spec.vcpu).toBe(2);
    expect(await call('PUT', '/flavors/once', keyed('k1', flavor(3)))).toMatchObject({
      status: 422,
      body: { code: 'idempotency_key_reused' },
    });
  });

  it('keeps a refusal too', async () => {
    expect((await call('DELETE', '/flavors/later', keyed('k2'))).status).toBe(404);
    await call('PUT', '/flavors/later', flavor());
    expect((await call('DELETE', '/flavors/later', keyed('k2'))).status).toBe(404);
  });

  it("is one caller's own, and is authorized again", async () => {
    const as = async (sub, groups) =>
      call('PUT', '/flavors/mine', keyed('k3', { ...flavor(), token: await appliance.issuer.sign({ sub, groups }) }));
    expect((await as('one', ['weft:admin'])).status).toBe(201);
    expect((await as('two', ['weft:admin'])).status).toBe(200);
    expect((await as('one', [])).status).toBe(403);
  });

  it('does not leave a secret readable in etcd', async () => {
    const { token } = (await call('POST', '/hosts/host-a/token', keyed('k4'))).body;
    expect((await call('POST', '/hosts/host-a/token', keyed('k4'))).body.token).toBe(token);
    const { kvs } = await appliance.connectEtcd().range(ALL_ROWS, 5000);
    expect(kvs.map(({ value }) => value).join()).not.toContain(token);
  });
});

describe('a watch', () => {
  it('streams puts and deletes, and resumes after any event', async () => {
    const path = '/flavors?watch=true&label=w=1';
    const live = await call.watch(path);
    await Promise.all(['w1', 'w2', 'w3'].map((name) => call('PUT', `/flavors/${name}`, flavor(1, { w: '1' }))));
    await call('PUT', '/flavors/unseen', flavor());
    await call('PUT', '/flavors/w1', flavor(1, { w: '2' }));
    await call('DELETE', '/flavors/w2');
    await expect.poll(() => live.events.length).toBe(5);
    expect(live.events.slice(3)).toMatchObject([
      { event: 'delete', name: 'w1' },
      { event: 'delete', name: 'w2' },
    ]);
    for (const [index, { id }] of live.events.slice(0, -1).entries()) {
      const resumed = await call.watch(path, { headers: { 'last-event-id': id } });
      await expect.poll(() => resumed.events).toEqual(live.events.slice(index + 1));
      resumed.close();
    }
    await expect.poll(() => live.comments.length).toBeGreaterThan(1);
    live.close();
  });

  it('answers 410 for a revision that it no longer holds', async () => {
    expect(await call('GET', '/flavors?watch=true', { headers: { 'last-event-id': '1' } })).toMatchObject({
      status: 410,
      body: { code: 'revision_gone' },
    });
  });

  it('answers 503 for a revision that it has not reached', async () => {
    expect((await call('GET', '/flavors?watch=true', { headers: { 'last-event-id': '9'.repeat(16) } })).status).toBe(
      503,
    );
  });

  it('ends when the grant is taken away, or the token expires', async () => {
    await client.projects.put('brief', { spec: { members: [{ user: 'ana', role: 'viewer' }] } });
    const granted = await call.watch('/projects/brief/microvms?watch=true', { token: await appliance.issuer.sign() });
    const expiring = await call.watch('/flavors?watch=true', {
      token: await appliance.issuer.sign({ exp: Math.ceil(Date.now() / 1000) + 2 }),
    });
    expect([granted.status, expiring.status]).toEqual([200, 200]);
    await client.projects.put('brief', { spec: {} });
    await expect.poll(() => granted.ended && expiring.ended).toBe(true);
  });
});

describe('the appliance', () => {
  it('serves the OpenAPI file that is committed (run "npm run docs" after a change)', async () => {
    expect((await call('GET', '/openapi.json')).body).toEqual(
      JSON.parse(readFileSync(packageFile('docs/openapi.json'), 'utf8')),
    );
  });

  it('cordons a host only if its tag still matches', async () => {
    const { headers } = await call('PUT', '/hosts/tagged', { body: { spec: { az: 'a' } } });
    const act = (action) =>
      call('POST', `/hosts/tagged/${action}`, { body: {}, headers: { 'if-match': headers.etag } });
    expect([(await act('cordon')).status, (await act('uncordon')).status]).toEqual([200, 412]);
    await call('DELETE', '/hosts/tagged');
  });

  it('answers 503 rather than from before Weft-Min-Revision', async () => {
    const ahead = String(BigInt((await call('GET', '/flavors')).body.revision) + 1000n);
    expect(await call('GET', '/flavors', { headers: { 'weft-min-revision': ahead } })).toMatchObject({
      status: 503,
      headers: { 'retry-after': '1' },
    });
  });

  it('audits writes, refused ones too, without their tokens or bodies', async () => {
    const token = await appliance.issuer.sign({ sub: 'eve\n{"forged":1}' });
    await call('PUT', '/flavors/audited', { ...flavor(), token });
    const { revision } = (await call('PUT', '/flavors/audited', flavor(1, { private: 'matter' }))).body;
    await call('GET', '/flavors/audited');
    const log = readFileSync(join(appliance.dir, 'audit.log'), 'utf8');
    expect(
      log
        .trim()
        .split('\n')
        .map((line) => JSON.parse(line))
        .filter(({ path }) => path.endsWith('/audited')),
    ).toMatchObject([
      { subject: 'eve\n{"forged":1}', operation: 'putFlavor', status: 403 },
      { user: 'root', method: 'PUT', status: 201, revision },
    ]);
    expect(log).not.toMatch(/matter|eyJ/);
  });

  it('keeps a bounded number of audit files', async () => {
    const dir = tempDir(testScope());
    const audit = new AuditLog(join(dir, 'audit.log'), quietLog, 100);
    for (let n = 0; n < 30; n++) await audit.write({ path: `/${n}` });
    audit.close();
    expect(readdirSync(dir)).toHaveLength(5);
    expect(readFileSync(join(dir, 'audit.log'), 'utf8')).toContain('/29');
  });

  it('serves metrics', async () => {
    const metrics = await (await fetch(`http://${appliance.address}:7490/metrics`)).text();
    for (const line of [
      'weft_leader 1',
      'weft_hosts{phase="Ready"} 1',
      'weft_http_request_seconds_count{operation="putFlavor",status="201"}',
    ]) {
      expect(metrics).toContain(line);
    }
  });

  it('gives an error while it has no state, never an empty list, and resumes watches after a restart', async () => {
    const { revision } = await client.flavors.list();
    await client.flavors.put('before-restart', flavor().body);
    await appliance.stop();
    const withoutEtcd = await startAgent(appliance.config, { etcd: '/bin/false' }, quietLog);
    await expect.poll(async () => (await call('GET', '/healthz').catch(() => ({}))).status).toBe(200);
    expect([(await call('GET', '/flavors')).status, (await call('GET', '/readyz')).status]).toEqual([503, 503]);
    await withoutEtcd.stop();
    await appliance.start();
    expect((await client.flavors.watch({ after: revision, signal: testScope().signal }).next()).value.record.name).toBe(
      'before-restart',
    );
  });
});
