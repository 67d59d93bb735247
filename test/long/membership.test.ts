import { randomBytes } from 'node:crypto';
import { Resolver } from 'node:dns/promises';
import { once } from 'node:events';
import { existsSync, readdirSync, readFileSync, renameSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { buffer } from 'node:stream/consumers';
import { connect } from 'node:tls';
import { beforeAll, beforeEach, describe, expect, it } from 'vitest';
import { readIdentity } from '../../src/agent/wal-identity.js';
import { BlobStore } from '../../src/jetstream/blob-store.js';
import { Nats } from '../../src/jetstream/connection.js';
import { expiryOf } from '../../src/runtime/certificates.js';
import { pause } from '../../src/runtime/waiting.js';
import { prepareAgents } from '../support/agents.js';
import { httpClient } from '../support/http.js';
import { archiveOf, layer } from '../support/oci.js';
import { freshAddress, suiteScope, testScope } from '../support/scope.js';

const put = async (dc, name) => (await dc.call('PUT', `/projects/${name}`, { body: { spec: {} } })).status;
const copies = (dc) => expect.poll(() => dc.metric('weft_blob_copies'), { interval: 200 }).toBe(3);
const identityOf = (dc) => readIdentity(join(dc.dir, 'etcd'));
const ready = (dc) => expect.poll(() => dc.status('/readyz')).toBe(200);

async function importImage(dc, name) {
  const content = randomBytes(100_000);
  const raw = archiveOf(testScope(), { layers: [layer([{ name: 'file', content }])] });
  const path = `/projects/acme/images/${name}/archive`;
  await expect.poll(async () => (await dc.call('PUT', path, { raw })).status, { interval: 250 }).toBeLessThan(300);
  return raw.toString('base64');
}

async function blobsAt({ blobs }) {
  return Promise.all((await blobs.list()).map(async (blob) => (await buffer(blobs.read(blob))).toString('base64')));
}

/** Whether the DC's own disk has the blob. NATS would serve it from any DC. */
function holds({ dir }, blob) {
  const piece = Buffer.from(blob, 'base64').subarray(50_000, 50_064);
  const files = readdirSync(join(dir, 'nats'), { recursive: true }).filter(
    (file) => file.endsWith('.blk') && file.includes('$G'),
  );
  return files.some((file) => readFileSync(join(dir, 'nats', file)).includes(piece));
}

async function resolve(dc) {
  const resolver = new Resolver({ timeout: 1000, tries: 1 });
  resolver.setServers([`${dc.address}:7053`]);
  return resolver.resolve4('api.weft.internal');
}

describe('three DCs whose certificates last ten seconds', () => {
  const scope = suiteScope();
  let cluster;
  let a;
  let b;
  let c;
  let image;
  beforeAll(async () => {
    cluster = await prepareAgents(scope, { certificateLifetime: '10s', drainTime: '2s' });
    [a, b, c] = cluster.dcs;
  });
  beforeEach(() => cluster.showLogsOnFailure());

  it('found a cluster only once all three are there, and answer DNS and probes until then', async () => {
    for (const dc of [a, b]) dc.start();
    await expect.poll(() => a.log).toContain('b is blank, c does not answer');
    await expect.poll(() => a.status('/healthz')).toBe(200);
    expect(await a.status('/readyz')).toBe(503);
    expect(await resolve(a)).toHaveLength(3);
    expect(existsSync(join(a.dir, 'etcd'))).toBe(false);
    c.start();
    await cluster.healthy();
    expect(await put(b, 'acme')).toBe(201);
    image = await importImage(c, 'one');
  });

  it('make new connections of every kind after the first certificates have expired', async () => {
    const ends = cluster.dcs.map(({ dir }) => expiryOf(readFileSync(join(dir, 'tls/agent.pem'), 'utf8')));
    for (let n = 0; Date.now() < Math.max(...ends) + 1000; n++) {
      expect(await put(cluster.dcs[n % 3], `renewing-${n}`)).toBe(201);
      await pause(50);
    }
    expect(await a.metric('weft_certificate_expiry_timestamp_seconds')).toBeGreaterThan(Date.now() / 1000);
    for (const port of [7443, 7444, 7445, 7479, 7480]) {
      const socket = connect({ host: a.address, port, ...cluster.tls, ALPNProtocols: ['h2', 'http/1.1'] });
      await once(socket, 'secureConnect').finally(() => socket.destroy());
    }
    // These servers have run since before the renewal.
    expect(await blobsAt(a)).toEqual([image]);
    for (const dc of cluster.dcs) for (const program of ['etcd', 'nats']) dc.killChild(program);
    for (const dc of cluster.dcs) await expect.poll(() => put(dc, 'reconnected')).toBeLessThan(300);
    await cluster.healthy();
    await importImage(b, 'two');
  });

  it('fail no call of a plain client while the leader restarts', async () => {
    const leader = await cluster.healthy();
    const failures = [];
    let calls = 0;
    let over = false;
    const client = async (id) => {
      for (let n = 0; !over; n++) {
        // As any resolver does, it asks the next server if one is down.
        const addresses = await resolve(cluster.dcs[n % 3]).catch(() => resolve(cluster.dcs[(n + 1) % 3]));
        const dc = cluster.dcs.find(({ address }) => address === addresses[(n + id) % addresses.length]);
        const request =
          id === 0
            ? ['GET', '/flavors?consistency=linearizable']
            : ['PUT', `/projects/p${id}-${n}`, { body: { spec: {} } }];
        const { status, text } = await dc.call(...request).catch((error) => ({ text: String(error) }));
        if (!(status < 300)) failures.push(`${dc.name} ${request[1]}: ${text}`);
        calls++;
        await pause(10);
      }
    };
    const clients = Promise.all([0, 1, 2, 3].map(client));
    const stopped = leader.stop();
    await expect.poll(() => leader.status('/readyz')).toBe(503);
    expect(await stopped).toBe(0);
    expect(leader.log).toContain('handed Raft leadership over');
    leader.start();
    expect(await cluster.healthy()).not.toBe(leader);
    over = true;
    await clients;
    expect(calls).toBeGreaterThan(20);
    expect(failures).toEqual([]);
  });

  it('take a blank disk at a new address as a new member, with every record and blob, and so the old disk when it comes back', async () => {
    const old = await identityOf(c);
    await c.kill();
    renameSync(c.dir, `${c.dir}-old`);
    const address = freshAddress();
    cluster.members[2].address = address;
    Object.assign(c, {
      address,
      call: httpClient(scope, `https://${address}:7443`, cluster.ca, cluster.token),
      blobs: new BlobStore(
        scope.add(new Nats([{ address, port: 7422 }], { ...cluster.tls, servername: 'api.weft.internal' })),
      ),
    });
    for (const dc of [a, b]) {
      await dc.stop();
      dc.start();
      await ready(dc);
    }
    c.start();
    await cluster.healthy();
    const replacement = await identityOf(c);
    expect(replacement.clusterId).toBe(old.clusterId);
    expect(replacement.memberId).not.toBe(old.memberId);
    expect(await c.status('/projects/acme')).toBe(200);
    await expect.poll(() => holds(c, image)).toBe(true);
    await copies(a);
    await expect.poll(async () => (await resolve(b)).sort()).toEqual([a.address, b.address, address].sort());

    await c.loseDisk();
    renameSync(`${c.dir}-old`, c.dir);
    c.start();
    await cluster.healthy();
    expect(await readIdentity(join(c.dir, 'etcd.removed'))).toEqual(old);
    expect([old.memberId, replacement.memberId]).not.toContain((await identityOf(c)).memberId);
    expect((await a.etcd.members()).map(({ name, learner }) => [name, learner]).sort()).toEqual([
      ['a', false],
      ['b', false],
      ['c', false],
    ]);
    await expect.poll(() => blobsAt(c)).toContain(image);
  });

  it('found no second cluster when two disks are lost', async () => {
    await Promise.all([b.loseDisk(), c.kill()]);
    rmSync(join(c.dir, 'etcd'), { recursive: true });
    for (const dc of [b, c]) dc.start();
    await expect.poll(() => b.log).toMatch(/a has no quorum, c is blank.*A lost quorum/);
    await expect.poll(() => c.log).toMatch(/a has no quorum, b is blank/);
    for (const dc of [b, c]) expect(existsSync(join(dc.dir, 'etcd'))).toBe(false);
    expect(existsSync(join(b.dir, 'nats'))).toBe(false);
    await Promise.all(cluster.dcs.map((dc) => dc.kill()));
  });
});

describe('one DC', () => {
  it('grows to three with its records and blobs, and cannot go back', async () => {
    const cluster = await prepareAgents(testScope());
    cluster.showLogsOnFailure();
    const [a, b, c] = cluster.dcs;
    const alone = { dcs: cluster.members.slice(0, 1) };
    a.start(alone);
    await ready(a);
    expect(await put(a, 'acme')).toBe(201);
    const { clusterId } = await identityOf(a);
    const images = [await importImage(a, 'before')];
    await a.stop();

    a.start();
    await ready(a);
    images.push(await importImage(a, 'between'));
    expect((await a.call('GET', '/cluster/backup?withoutQuorum=true')).text).toMatch(/"missing":\s*\[\]/);
    for (const dc of [b, c]) dc.start();
    await cluster.healthy();
    expect((await identityOf(c)).clusterId).toBe(clusterId);
    expect(await c.status('/projects/acme/images/between')).toBe(200);
    await expect.poll(() => a.log).toContain('carried the blobs over');
    expect(existsSync(join(a.dir, 'nats-alone'))).toBe(false);
    expect((await blobsAt(b)).sort()).toEqual(images.sort());

    await a.kill();
    expect(await a.start(alone)).toBe(1);
    expect(a.log).toContain("the config lists the DCs a, but this cluster's members are a, b, c");
  });
});
