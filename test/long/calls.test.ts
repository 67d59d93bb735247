// 200 calls at once to a function at zero, with something killed in the middle. Every call is accounted for.
import { randomUUID } from 'node:crypto';
import { jetstreamManager } from '@nats-io/jetstream';
import { beforeAll, describe, expect, it, onTestFinished } from 'vitest';
import { Nats } from '../../src/jetstream/connection.js';
import { createKey, issueCertificate } from '../../src/runtime/certificates.js';
import { pause } from '../../src/runtime/waiting.js';
import { startCluster } from '../faults/cluster.js';
import { runningQemus } from '../faults/workload.js';
import { suiteScope } from '../support/scope.js';

const CALLS = 200;
const CGI = `#!/bin/sh\nread -r body\nsleep 0.3\nprintf 'Content-Type: text/plain\\nContent-Length: %d\\n\\n%s' $((37 + \${#body})) "$HTTP_NVCF_REQID $body"\n`;
const FUNCTION = {
  image: 'busybox',
  flavor: 'tiny',
  command: [
    'sh',
    '-c',
    'mkdir -p /www/cgi-bin; echo "$CGI" > /www/cgi-bin/run; chmod +x /www/cgi-bin/run; exec httpd -f -p 80 -h /www',
  ],
  env: { CGI },
  port: 80,
  path: '/cgi-bin/run',
  scale: { max: 2, concurrency: 8 },
};

const scope = suiteScope();
let cluster;
let nats;

beforeAll(async () => {
  cluster = await startCluster(scope);
  const { keys, dcs } = cluster;
  const key = createKey();
  const cert = await issueCertificate(keys.agentsCa, { name: 'test', altNames: ['test'], publicKey: key });
  const servers = dcs.map(({ appliance: { address } }) => ({ address, port: 7422 }));
  nats = scope.add(new Nats(servers, { ca: keys.agentsCa.cert, cert, key, servername: 'api.weft.internal' }));
});

async function streamLeaders() {
  const manager = await jetstreamManager(await nats.connection());
  const streams = (await manager.streams.list().next()).filter(({ config }) => config.name.startsWith('weft-'));
  const whole = streams.filter(({ cluster }) => cluster.leader && cluster.replicas.every(({ current }) => current));
  expect(whole).toHaveLength(4);
  return Object.fromEntries(whole.map(({ config, cluster }) => [config.name, cluster.leader]));
}

/**
 * Even calls choose their id and hold the connection. Odd ones take a 202 at once. Either goes on to the next DC
 * when a gateway fails it, and polls in another DC than the one that accepted it.
 */
async function follow(call, id, over) {
  const { n, body } = call;
  const chosen = n % 2 === 0 ? randomUUID() : undefined;
  for (let turn = n; !call.answer && !over.aborted; turn++) {
    const signal = AbortSignal.timeout(40_000);
    const { call: send } = cluster.dcs[turn % 3];
    const headers = { 'nvcf-poll-seconds': chosen || call.id ? '30' : '0', 'weft-request-id': chosen };
    const answer = await (call.id
      ? send('GET', `/v2/nvcf/pexec/status/${call.id}`, { headers, signal })
      : send('POST', `/v2/nvcf/pexec/functions/${id}`, { raw: body, headers, signal })
    ).catch(() => undefined);
    if (answer?.status === 202) call.id = answer.headers['nvcf-reqid'];
    else if (!answer || answer.body?.code === 'unavailable') await pause(500);
    else Object.assign(call, { id: answer.headers['nvcf-reqid'], answer: `${answer.status} ${answer.text}` });
  }
}

/** `harm` gets a way to wait until so many calls have had a 202, or their answer. */
async function survives(name, harm) {
  const { admin } = cluster;
  await cluster.leader();
  await expect
    .poll(async () => (await admin.hosts.list()).items.map(({ status }) => status.phase))
    .toEqual(Array(3).fill('Ready'));
  await expect.poll(streamLeaders, { interval: 250 }).toBeDefined();
  const { status } = await admin.functions('lab').put(name, { spec: FUNCTION });
  const over = new AbortController();
  onTestFinished(async () => {
    over.abort();
    await cluster.heal();
    await admin.functions('lab').delete(name);
  });
  const calls = Array.from({ length: CALLS }, (_, n) => ({ n, body: `call ${n}` }));
  const count = (field) => calls.filter((call) => call[field]).length;
  const until = (field, least) => expect.poll(() => count(field), { interval: 10 }).toBeGreaterThanOrEqual(least);
  const done = Promise.all(calls.map((call) => follow(call, status.id, over.signal)));
  await harm(until);
  expect(count('answer')).toBeLessThan(CALLS);
  await expect.poll(() => count('answer'), { timeout: 180_000 }).toBe(CALLS);
  await done;
  expect(calls.filter(({ id, body, answer }) => answer !== `200 ${id} ${body}`).slice(0, 10)).toEqual([]);
  expect(new Set(calls.map(({ id }) => id)).size).toBe(CALLS);
}

describe(`${CALLS} calls to a function at zero all get their own answer`, () => {
  it("when a gateway dies with its whole DC, which is also the leader's", () =>
    survives('gateway', async (until) => {
      const leader = await cluster.leader();
      await until('id', CALLS / 4);
      await cluster.kill(leader, 'agent', 'etcd', 'nats', 'node');
    }));

  it("when the leader of the queue's stream dies, and then that of the calls' stream", () =>
    survives('nats', async (until) => {
      const leaders = await streamLeaders();
      const kill = (stream) =>
        cluster.kill(
          cluster.dcs.find(({ name }) => name === leaders[stream]),
          'nats',
        );
      await until('id', 10);
      await kill('weft-queue-v1');
      await until('answer', 20);
      await kill('weft-calls-v1');
    }));

  it('when a replica dies in the middle of its calls, and then a node daemon', () =>
    survives('worker', async (until) => {
      const replicas = () => runningQemus(cluster.dcs).filter(({ name }) => name.startsWith('worker'));
      await until('answer', 20);
      process.kill(replicas()[0].pid, 'SIGKILL');
      await until('answer', 80);
      await expect.poll(replicas).not.toEqual([]);
      await cluster.kill(
        cluster.dcs.find(({ host }) => host.name === replicas()[0].host),
        'node',
      );
    }));
});
