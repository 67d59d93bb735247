// Stored calls across three real agents and NATS servers. The hosts' workers are real, and their guests servers here.

import { randomUUID } from 'node:crypto';
import { readdirSync } from 'node:fs';
import { join } from 'node:path';
import { text } from 'node:stream/consumers';
import { expect, test } from 'vitest';
import { WeftClient } from '../src/client/index.js';
import { Nats } from '../src/jetstream/connection.js';
import { prepareAgents } from './support/agents.js';
import { testScope } from './support/scope.js';
import { addServingHost } from './support/serving-host.js';

test('no stored call is lost with the DC that holds its caller, runs it and leads its stream', async () => {
  const scope = testScope();
  const { dcs, ca, token, tls, healthy, showLogsOnFailure } = await prepareAgents(scope);
  showLogsOnFailure();
  for (const dc of dcs) dc.start();
  await healthy();
  await expect.poll(() => dcs[0].metric('weft_blob_copies'), { interval: 200 }).toBe(3);
  const nats = scope.add(
    new Nats([{ address: dcs[0].address, port: 7422 }], { ...tls, servername: 'api.weft.internal' }),
  );
  const { config, cluster } = (await (await nats.connection()).request('$JS.API.STREAM.INFO.weft-calls-v1')).json();
  expect(config.num_replicas).toBe(3);
  // A stream that two agents made at once has two Raft groups, and splits at the next restart.
  const groupsOf = ({ dir }) =>
    readdirSync(join(dir, 'nats/jetstream/$SYS/_js_')).filter((name) => name.startsWith('S-'));
  expect(new Set(dcs.flatMap(groupsOf)).size).toBe(5);
  const lost = dcs.find(({ name }) => name === cluster.leader);
  const [near, far] = dcs.filter((dc) => dc !== lost);

  const servers = dcs.map(({ address }) => `https://${address}:7443`);
  const client = new WeftClient({ servers, ca, token });
  scope.defer(() => client.close());
  await client.projects.put('acme', { spec: {} });
  await client.flavors.put('tiny', { spec: { vcpu: 1, ram: '128Mi' } });
  const runs = [];
  let stuck = false;
  const boot = () => async (request, response) => {
    const body = await text(request);
    runs.push(request.headers['nvcf-reqid']);
    if (!stuck) response.end(body);
  };
  const leader = await healthy();
  await addServingHost(scope, { client, ca, call: leader.call }, 'host', boot, { az: lost.name, servers });
  const spec = { image: 'busybox', flavor: 'tiny', port: 80, azs: [lost.name], scale: { concurrency: 10 } };
  const { revision, status } = await client.functions('acme').put('fn', { spec });
  const invoke = (dc, raw, headers) =>
    dc.call('POST', `/v2/nvcf/pexec/functions/${status.id}`, {
      raw,
      headers: { 'weft-min-revision': revision, ...headers },
    });
  for (const dc of dcs) await expect.poll(() => dc.status('/projects/acme/functions/fn')).toBe(200);

  // The answer crosses from the agent of the host's DC to the caller's.
  const large = 'x'.repeat(2_000_000);
  expect((await invoke(near, large)).text).toHaveLength(large.length);
  await expect.poll(() => lost.metric('weft_worker_hosts')).toBe(1);
  await expect
    .poll(async () => (await near.metric('weft_worker_hosts')) + (await far.metric('weft_worker_hosts')))
    .toBe(0);
  expect((await invoke(far, large, { 'weft-request-id': randomUUID() })).text).toHaveLength(large.length);

  stuck = true;
  runs.length = 0;
  const ids = Array.from({ length: 60 }, () => randomUUID());
  const named = (id, seconds) => ({ 'weft-request-id': id, 'nvcf-poll-seconds': seconds });
  const accepted = await Promise.all(ids.map((id, index) => invoke(dcs[index % 3], id, named(id, '0'))));
  expect(new Set(accepted.map(({ status }) => status))).toEqual(new Set([202]));
  await expect.poll(() => runs).toHaveLength(10);
  const waiting = invoke(near, 'waited', named(randomUUID(), '100'));
  await expect.poll(() => far.metric('weft_stored_calls')).toBe(61);
  await lost.kill();
  stuck = false;

  const collect = async (id) => {
    const answer = await far.call('GET', `/v2/nvcf/pexec/status/${id}`);
    return [202, 503].includes(answer.status) ? collect(id) : answer.text;
  };
  expect(await Promise.all(ids.map(collect))).toEqual(ids);
  expect((await waiting).text).toBe('waited');
  expect(runs.length).toBeGreaterThanOrEqual(71);
  await expect.poll(() => near.metric('weft_stored_calls')).toBe(0);
});
