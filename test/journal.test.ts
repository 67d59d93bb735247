// Events, the audit log's search, activity and request ids, through a real appliance.

import { randomUUID } from 'node:crypto';
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { beforeAll, describe, expect, it } from 'vitest';
import { startAppliance } from './support/appliance.js';
import { newUser } from './support/cli.js';
import { startProvider } from './support/provider.js';
import { suiteScope, testScope } from './support/scope.js';
import { addServingHost } from './support/serving-host.js';

const scope = suiteScope();
const vm = { image: 'busybox', flavor: 'tiny' };
const tokens = {};
const held = [];
let site;

beforeAll(async () => {
  site = await startAppliance(scope);
  const answer = (request, response) =>
    request.url === '/hold' ? held.push(response) : response.writeHead(request.url === '/fail' ? 500 : 200).end();
  const gpus = ['0000:1b:00.0', '0000:1c:00.0', '0000:1d:00.0'].map((address) => ({
    type: 'h200',
    address,
    numaNode: 0,
  }));
  await addServingHost(scope, site, 'host-a', () => answer, { inventory: { gpus } });
  await site.client.projects.put('other', { spec: {} });
  for (const [sub, role] of Object.entries({ ana: 'member', vic: 'viewer', ada: 'admin' }))
    tokens[sub] = await site.issuer.sign({ sub, groups: [`weft:project:acme:${role}`] });
});

const as = (user, method, path, options = {}) => site.call(method, path, { token: tokens[user], ...options });
const eventsOf = async (query, user?) => (await as(user, 'GET', `/projects/acme/events?${query}`)).body.items;
const reaches = (name, phase) =>
  expect.poll(async () => (await site.client.microvms('acme').get(name)).status.phase).toBe(phase);

describe('events', () => {
  it("tell a microVM's life, and who asked for what", async () => {
    const { headers } = await as('ana', 'PUT', '/projects/acme/microvms/web', { body: { spec: vm } });
    await reaches('web', 'Running');
    await as('ada', 'DELETE', '/projects/acme/microvms/web');
    await expect
      .poll(() => eventsOf('kind=MicroVM&name=web', 'vic'))
      .toMatchObject([
        { type: 'Created', user: 'ana', requestId: headers['weft-request-id'], message: 'on host-a' },
        { type: 'Status', phase: 'Running' },
        { phase: 'Stopping', user: 'ada' },
        { type: 'Deleted' },
      ]);
    expect((await eventsOf('name=web'))[1].user).toBeUndefined();
  });

  it('name each author among writes that share a commit', async () => {
    const names = Array.from({ length: 40 }, (_, n) => `${n % 2 ? 'ana' : 'ada'}-${n}`);
    const body = { spec: { host: 'different' } };
    await Promise.all(names.map((name) => as(name.slice(0, 3), 'PUT', `/projects/acme/rules/${name}`, { body })));
    const authors = (await eventsOf('kind=Rule')).map(({ name, user }) => `${name} ${user}`);
    expect(authors.sort()).toEqual(names.map((name) => `${name} ${name.slice(0, 3)}`).sort());
  });

  it('name the fields that changed, and no value', async () => {
    for (const key of ['hunter2', 'hunter3']) await site.client.secrets('acme').put('db', { spec: { data: { key } } });
    const events = await eventsOf('kind=Secret');
    expect(events.map(({ type }) => type)).toEqual(['Created', 'Changed']);
    expect(JSON.stringify(events)).not.toContain('hunter');
  });

  it("show nothing that the caller could not read: another project's, an API key's, or an earlier project's", async () => {
    const { client } = site;
    await client.rules('other').put('theirs', { spec: { host: 'different' } });
    await client.apiKeys('acme').create('bot');
    expect(await eventsOf('name=theirs', 'ada')).toEqual([]);
    expect(await eventsOf('name=bot', 'ana')).toEqual([]);
    expect(await eventsOf('name=bot', 'ada')).toMatchObject([{ kind: 'ApiKey' }]);

    await client.projects.put('again', { spec: {} });
    await client.rules('again').put('old', { spec: { host: 'different' } });
    await client.rules('again').delete('old');
    await client.projects.delete('again');
    await client.projects.put('again', { spec: {} });
    expect((await client.events.list({ project: 'again' })).items).toMatchObject([
      { kind: 'Project', type: 'Created' },
    ]);
    expect((await client.audit({ project: 'again' })).items.map(({ operation }) => operation)).not.toContain('putRule');
  });

  it('are streamed, and resume in the middle of a commit', async () => {
    const records = ['one', 'two', 'three'].map((name) => ({
      kind: 'Volume',
      project: 'acme',
      name,
      spec: { size: '1Gi' },
    }));
    const watch = await site.call.watch('/projects/acme/events?watch=true&kind=Volume');
    await site.call('POST', '/apply', { body: { records } });
    await expect.poll(() => watch.events.length).toBe(3);
    const headers = { 'last-event-id': watch.events[0].id };
    const resumed = await site.call.watch('/events?watch=true&kind=Volume', { headers });
    await expect.poll(() => resumed.events).toEqual(watch.events.slice(1));
    for (const each of [watch, resumed]) each.close();
  });
});

describe('a request id', () => {
  it('that the caller chose is in the answer, the event and the audit log', async () => {
    const requestId = randomUUID();
    const options = { body: { spec: { host: 'different' } }, headers: { 'weft-request-id': requestId.toUpperCase() } };
    expect((await as('ana', 'PUT', '/projects/acme/rules/traced', options)).headers['weft-request-id']).toBe(requestId);
    expect(await eventsOf('name=traced')).toMatchObject([{ requestId }]);
    expect((await site.client.audit({ requestId })).items).toMatchObject([{ user: 'ana', operation: 'putRule' }]);
  });

  it('is refused unless it is a UUID, and the refusal has one', async () => {
    const { status, headers, body } = await site.call('GET', '/flavors', { headers: { 'weft-request-id': 'mine' } });
    expect([status, body.errors]).toEqual([422, [{ field: 'Weft-Request-Id', message: 'must be a UUID' }]]);
    expect(headers['weft-request-id']).toMatch(/^[\da-f-]{36}$/);
  });
});

describe('the audit log', () => {
  it("shows a project's admin the refusals too, and nothing of other projects", async () => {
    await as('vic', 'DELETE', '/projects/acme/rules/any');
    const records = ['acme', 'other'].map((project) => ({ kind: 'Rule', project, name: 'both', spec: { az: 'same' } }));
    await site.call('POST', '/apply', { body: { records } });
    await site.client.rules('other').delete('both');
    const { text, body } = await as('ada', 'GET', '/projects/acme/audit?limit=2');
    expect(body).toMatchObject({
      items: [
        { user: 'vic', operation: 'deleteRule', status: 403 },
        { user: 'root', operation: 'apply', projects: ['acme'] },
      ],
      missing: [],
    });
    expect(text).not.toContain('other');
  });

  it('has an apply that was refused before any part of it was written', async () => {
    const records = Array.from({ length: 600 }, (_, n) => ({
      kind: 'Rule',
      project: 'acme',
      name: `r${n}`,
      spec: { az: 'same' },
    }));
    await as('vic', 'POST', '/apply', { body: { records } });
    expect((await site.client.audit({ project: 'acme', limit: 1 })).items).toMatchObject([
      { user: 'vic', status: 403 },
    ]);
  });
});

describe('activity', () => {
  const totals = async (path) => {
    const { points } = (await as('vic', 'GET', `${path}/activity?span=5m`)).body;
    const most = (name) => Math.max(...points.map((point) => point[name] ?? 0));
    const sum = (name) => points.reduce((total, point) => total + point[name], 0);
    const tokenCounts = [sum('promptTokens'), sum('completionTokens')];
    const peaks = { replicas: most('replicas'), queued: most('queued'), timed: most('p95Ms') > 0 };
    return { calls: sum('calls'), failed: sum('failed'), tokenCounts, ...peaks };
  };

  it("counts a function's replicas, queue, calls and failures, and its events hold its replicas'", async () => {
    const path = '/projects/acme/functions/hello';
    await site.call('PUT', path, { body: { spec: { ...vm, port: 80, scale: { max: 1, concurrency: 1 } } } });
    expect(await totals(path)).toMatchObject({ calls: 0, replicas: 0, queued: 0, timed: false });
    for (const route of ['', 'fail']) await site.call('GET', `/fn/acme/hello/${route}`);
    const calls = [site.call('GET', '/fn/acme/hello/hold')];
    await expect.poll(() => held.length).toBe(1);
    for (const _ of [1, 2]) calls.push(site.call('GET', '/fn/acme/hello/'));
    await expect.poll(async () => (await totals(path)).queued).toBeGreaterThanOrEqual(2);
    held.pop().end();
    await Promise.all(calls);
    await expect.poll(() => totals(path)).toMatchObject({ calls: 5, failed: 1, replicas: 1, timed: true });
    expect(await eventsOf('kind=Function&name=hello')).toContainEqual(
      expect.objectContaining({ kind: 'MicroVM', owner: 'Function/hello', phase: 'Running' }),
    );
  });

  it("counts a model's tokens", async () => {
    const external = { url: `${(await startProvider(testScope())).origin}/v1`, model: 'far' };
    await site.client.models('acme').put('far', { spec: { external } });
    const body = { model: 'far', messages: [{ role: 'user', content: 'Hello' }] };
    for (const _ of [1, 2]) await as('ana', 'POST', '/v1/chat/completions', { body });
    await expect.poll(() => totals('/projects/acme/models/far')).toMatchObject({ calls: 2, tokenCounts: [6, 4] });
  });
});

it('says who holds each GPU, and counts them for Prometheus', async () => {
  const { client, call, address } = site;
  await client.hosts.put('host-a', { spec: { az: 'a', disabledGpus: ['0000:1d:00.0'] } });
  await client.flavors.put('gpu', { spec: { vcpu: 2, ram: '1Gi', gpu: 1, gpuType: 'h200' } });
  const { status } = await client.microvms('other').put('train', { spec: { ...vm, flavor: 'gpu' } });
  const [host] = (await call('GET', '/occupancy')).body.items;
  expect(host.gpus.map(({ state }) => state).sort()).toEqual(['free', 'held', 'out-of-service']);
  expect(host.gpus.find(({ holder }) => holder)).toMatchObject({
    address: status.gpus[0],
    holder: { project: 'other', name: 'train' },
  });
  expect((await call('GET', '/hosts/host-a/microvms')).body.items.map(({ name }) => name)).toContain('train');
  expect(await (await fetch(`http://${address}:7490/metrics`)).text()).toContain(
    'weft_gpus{type="h200",state="held"} 1',
  );
});

it('names a user whose subject is opaque by their verified email address', async () => {
  const claims = { sub: 'CiQwOGE4/Ng==', email: 'eve@example.com', groups: ['weft:project:acme:member'] };
  tokens.eve = await site.issuer.sign({ ...claims, email_verified: true });
  tokens.unverified = await site.issuer.sign({ ...claims, sub: 'Other/==' });
  for (const user of ['eve', 'unverified'])
    await as(user, 'PUT', `/projects/acme/rules/by-${user}`, { body: { spec: { az: 'same' } } });
  const author = { user: expect.stringMatching(/^u-/), knownAs: claims.email };
  expect(await eventsOf('name=by-eve')).toMatchObject([author]);
  expect((await eventsOf('name=by-unverified'))[0].knownAs).toBeUndefined();
  expect((await site.client.audit({ user: claims.email })).items).toMatchObject([author]);
});

it('is shown by "weft events -f" and "weft audit"', async () => {
  const own = testScope();
  const user = newUser(own, { env: { WEFT_TOKEN: tokens.ada, WEFT_PROJECT: 'acme' } });
  user.env.WEFT_CONFIG = join(user.home, 'client.yaml');
  writeFileSync(join(user.home, 'ca.pem'), site.ca);
  writeFileSync(user.env.WEFT_CONFIG, JSON.stringify({ servers: [site.origin], caFile: 'ca.pem' }));
  await as('ana', 'PUT', '/projects/acme/rules/seen', { body: { spec: { az: 'same' } } });
  const following = user.start(['events', '-f', 'rule', 'seen']);
  await expect.poll(() => following.stdout + following.stderr).toMatch(/Z {2}rule seen +ana +Created\n$/);
  await as('ada', 'DELETE', '/projects/acme/rules/seen');
  await expect.poll(() => following.stdout).toMatch(/Created\n.* rule seen +ada +Deleted\n$/);
  following.child.kill('SIGINT');
  expect((await following.done).code).toBe(0);

  const { stdout } = await user.weft('audit', '--user', 'ana', '--since', '1h', '--limit', '1');
  expect(stdout).toMatch(/^TIME .*REQUEST ID\n\S+ +ana +putRule +\/projects\/acme\/rules\/seen +201 +a .*\n$/);
  expect(await user.weft('audit', '-A')).toMatchObject({ code: 1, stderr: expect.stringContaining('admin') });
});
