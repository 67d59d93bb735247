import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { beforeAll, describe, expect, it } from 'vitest';
import { admit } from '../src/control/admission.js';
import { authorizeCall, identityOfKey, mayCall } from '../src/control/grants.js';
import { KeyVerifier } from '../src/gateway/key-verifier.js';
import { Draft } from '../src/raft-view/draft.js';
import { Replica } from '../src/raft-view/replica.js';
import { View } from '../src/raft-view/view.js';
import { unseal } from '../src/runtime/secrets.js';
import { pollUntil } from '../src/runtime/waiting.js';
import { startAppliance } from './support/appliance.js';
import { quietLog, suiteScope } from './support/scope.js';

const scope = suiteScope();
const UNKNOWN = `weft_${'0'.repeat(64)}`;
let appliance;
let call;
let keys;
/** Follows the same etcd, as another DC's gateway would. */
let replica;

beforeAll(async () => {
  appliance = await startAppliance(scope);
  call = appliance.call;
  keys = appliance.client.apiKeys('acme');
  await appliance.client.projects.put('other', { spec: {} });
  replica = new Replica(appliance.connectEtcd(), quietLog, scope.signal);
  expect(await pollUntil(() => replica.view.synced, 60_000)).toBeTruthy();
});

const create = async (name, spec = {}) => (await keys.create(name, { spec })).status.key;
const statusOf = async (token, method, path, body?) => (await call(method, path, { token, body })).status;

async function identityOf(name) {
  await replica.catchUp(30_000);
  return identityOfKey(replica.view.get('api-keys', `acme/${name}`).row);
}

describe('an API key', () => {
  it('is shown once, and to a repeat of that request, and is kept nowhere', async () => {
    const path = '/projects/acme/api-keys';
    const watch = await call.watch(`${path}?watch=true`);
    const put = (headers?) => call('PUT', `${path}/once`, { body: { spec: {} }, headers });
    const first = await put({ 'idempotency-key': 'first' });
    const { key } = first.body.status;
    expect(first).toMatchObject({ status: 201, body: { spec: { role: 'invoker' }, status: { createdBy: 'root' } } });
    expect(key).toMatch(/^weft_[0-9a-f]{64}$/);
    expect((await put({ 'idempotency-key': 'first' })).body).toEqual(first.body);
    await expect(create('once')).rejects.toThrow('cannot be shown again');
    await expect.poll(() => watch.events).toHaveLength(1);
    watch.close();

    await replica.catchUp(30_000);
    const { kvs } = await appliance.connectEtcd().range({ key: Buffer.from([0]), range_end: Buffer.from([0]) }, 30_000);
    const opened = replica.view.all('replies').map(({ id, row }) => {
      try {
        return unseal(appliance.pki.keyring, row.outcome, id);
      } catch {
        return '';
      }
    });
    const answers = [await put(), await call('GET', path), await call('GET', `${path}/once`)];
    const everything = [
      ...answers.map(({ text }) => text),
      ...kvs.map(({ value }) => value),
      ...opened,
      readFileSync(join(appliance.dir, 'audit.log')),
    ].join();
    expect(opened.join()).toContain('Flavor');
    expect(everything).not.toContain(key.slice(5));
    expect(await statusOf(key, 'GET', '/whoami')).toBe(200);
  });

  it('cannot be made by apply, which can change one', async () => {
    const records = [{ kind: 'ApiKey', project: 'acme', name: 'applied', spec: { role: 'viewer' } }];
    for (const dryRun of [true, false])
      await expect(appliance.client.apply(records, { dryRun })).rejects.toThrow('weft api-key create applied');
    const key = await create('applied');
    expect((await appliance.client.apply(records)).results).toMatchObject([{ action: 'changed' }]);
    expect(await statusOf(key, 'GET', '/projects/acme/rules')).toBe(200);
  });

  it.each([
    [{ role: 'admin' }, 'spec.role'],
    [{ role: 'member', functions: ['hello'] }, 'spec.functions'],
    [{ functions: [] }, 'spec.functions'],
    [{ expiresAt: '30d' }, 'spec.expiresAt'],
    [{ expiresAt: '2020-01-01T00:00:00Z' }, 'spec.expiresAt'],
  ])('is refused with %j', async (spec, field) => {
    await expect(create('bad', spec)).rejects.toMatchObject({ code: 'invalid', errors: [{ field }] });
  });

  it.each([
    ['invoker', [200, 403, 403, 403, 403, 403, 403, 404, 403]],
    ['viewer', [200, 200, 200, 403, 403, 403, 403, 404, 403]],
    ['member', [200, 200, 200, 201, 403, 403, 403, 404, 403]],
  ])('may do what a(n) %s may, in its own project', async (role, expected) => {
    const key = await create(role, { role });
    const asked = [
      ['GET', '/whoami'],
      ['GET', '/flavors'],
      ['GET', '/projects/acme/rules'],
      ['PUT', '/projects/acme/rules/by-key', { spec: { host: 'different' } }],
      ['PUT', '/projects/acme', { spec: {} }],
      ['PUT', '/projects/acme/api-keys/child', { spec: {} }],
      ['GET', '/projects/acme/api-keys'],
      ['GET', '/projects/other/rules'],
      ['GET', '/hosts'],
    ];
    expect(await Promise.all(asked.map((each) => statusOf(key, ...each)))).toEqual(expected);
  });

  it('goes by its name, and is no user and no member', async () => {
    const token = await create('named', { role: 'member' });
    const { user, subject } = await identityOf('named');
    const members = [user, subject, 'named'].map((name) => ({ user: name, role: 'admin' }));
    await appliance.client.projects.put('lists-it', { spec: { members } });
    const { body } = await call('GET', '/whoami', { token });
    expect(body).toMatchObject({
      user: 'api-key/acme/named',
      apiKey: { project: 'acme', name: 'named', role: 'member' },
    });
    expect(body.projects).toEqual({ acme: 'member' });
    expect(await statusOf(token, 'GET', '/projects/lists-it')).toBe(404);
    await call('POST', '/projects/acme/locks/job/acquire', { token, body: {} });
    expect(readFileSync(join(appliance.dir, 'audit.log'), 'utf8')).toContain('"user":"api-key/acme/named"');
    expect((await appliance.client.users.list()).items.map(({ name }) => name)).toEqual(['root']);
  });

  it('decides, as a role does, who may invoke and collect', async () => {
    const specs = { any: {}, one: { functions: ['hello'] }, reads: { role: 'viewer' }, writes: { role: 'member' } };
    const callers = {};
    for (const [name, spec] of Object.entries(specs))
      callers[name] = await create(name, spec).then(() => identityOf(name));
    for (const role of ['viewer', 'member'])
      callers[role] = { user: role, subject: role, groups: [`weft:project:acme:${role}`], admin: false };
    const decide = (identity, project, name) => {
      const collects = mayCall(replica.view, identity, { plural: 'functions', project, name });
      try {
        authorizeCall(replica.view, identity, { plural: 'functions', project, name });
        return collects && 'ok';
      } catch ({ status }) {
        return collects || status;
      }
    };
    await keys.delete('writes');
    const decideAll = (who) => [
      decide(who, 'acme', 'hello'),
      decide(who, 'acme', 'more'),
      decide(who, 'other', 'hello'),
    ];
    await replica.catchUp(30_000);
    callers.revoked = callers.writes;
    callers.writes = await create('writes', specs.writes).then(() => identityOf('writes'));
    expect(Object.fromEntries(Object.entries(callers).map(([name, who]) => [name, decideAll(who)]))).toEqual({
      any: ['ok', 'ok', 404],
      one: ['ok', 403, 404],
      reads: [403, 403, 404],
      writes: ['ok', 'ok', 404],
      revoked: [401, 401, 401],
      viewer: [403, 403, 404],
      member: ['ok', 'ok', 404],
    });
  });

  it('is over when it is revoked: for reads, for open watches, and at the leader', async () => {
    const token = await create('leaked', { role: 'member' });
    const identity = await identityOf('leaked');
    const watch = await call.watch('/projects/acme/rules?watch=true', { token });
    expect(watch.status).toBe(200);
    await keys.delete('leaked');
    await create('leaked', { role: 'member' });
    expect(await statusOf(token, 'GET', '/whoami')).toBe(401);
    await expect.poll(() => watch.ended).toBe(true);

    // A write that a gateway let in just before.
    await replica.catchUp(30_000);
    const term = { submit: async (decide) => ({ value: decide(new Draft(replica.view)), revision: 1 }) };
    const command = { op: 'delete', plural: 'rules', project: 'acme', name: 'by-key' };
    const answer = await admit({ term }, { identity, need: { access: 'member', project: 'acme' }, command });
    expect(answer).toMatchObject({ status: 401, body: { detail: 'the API key was revoked' } });
  });

  it('is over when it expires, until it is given more time', async () => {
    const token = await create('brief', { role: 'viewer' });
    const watch = await call.watch('/projects/acme/rules?watch=true', { token });
    const expireIn = (ms) =>
      keys.put('brief', { spec: { role: 'viewer', expiresAt: new Date(Date.now() + ms).toISOString() } });
    await expect.poll(() => expireIn(500)).toBeDefined();
    await expect.poll(() => watch.ended).toBe(true);
    expect(await call('GET', '/whoami', { token })).toMatchObject({
      status: 401,
      body: { detail: 'the API key has expired' },
    });
    await expireIn(3_600_000);
    expect(await statusOf(token, 'GET', '/whoami')).toBe(200);
  });
});

describe('a gateway whose view is behind', () => {
  it('catches up for a key that it does not know, once for many, and never for one that it knows', async () => {
    const token = await create('new');
    await replica.catchUp(30_000);
    const { row } = replica.view.get('api-keys', 'acme/new');
    const view = new View(100);
    view.confirm(performance.now());
    let catchUps = 0;
    const catchUp = async () => view.apply(++catchUps, [{ table: 'api-keys', id: 'acme/new', row, bytes: 1 }]);
    const verifier = new KeyVerifier({ view, catchUp });
    const results = await Promise.allSettled(
      [token, ...Array(100).fill(UNKNOWN), 'weft_cut'].map((each) => verifier.verify(each)),
    );
    expect(results.map(({ value, reason }) => value?.user ?? reason.status)).toEqual([
      'api-key/acme/new',
      ...Array(101).fill(401),
    ]);
    await verifier.verify(token);
    expect(catchUps).toBe(1);
  });

  it('does not call a key bad when it cannot know', async () => {
    const view = new View();
    const verifier = new KeyVerifier({ view });
    await expect(verifier.verify(UNKNOWN)).rejects.toMatchObject({ status: 503 });
    view.confirm(performance.now() - 60_000);
    await expect(verifier.verify(UNKNOWN)).rejects.toMatchObject({ status: 503 });
  });
});
