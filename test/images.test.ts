import { randomBytes } from 'node:crypto';
import { readFileSync } from 'node:fs';
import { createServer } from 'node:http';
import { join } from 'node:path';
import { Readable } from 'node:stream';
import { buffer } from 'node:stream/consumers';
import { jetstreamManager } from '@nats-io/jetstream';
import { connect } from '@nats-io/transport-node';
import { describe, expect, it } from 'vitest';
import { collectBlobs } from '../src/control/images.js';
import { BlobStore } from '../src/jetstream/blob-store.js';
import { Nats } from '../src/jetstream/connection.js';
import { BLOB_STREAM } from '../src/jetstream/streams.js';
import { Rows } from '../src/raft-view/state.js';
import { listen } from '../src/runtime/listen.js';
import { pause } from '../src/runtime/waiting.js';
import { archiveOf, layer, sha256, writeLayout } from './support/oci.js';
import { startRegistry } from './support/registry.js';
import { freshAddress, tempDir } from './support/scope.js';
import { withOneHost } from './support/scripted-host.js';

const imageWith = (content) => ({ layers: [layer([{ name: 'file', content }])] });
const importAs = (client, name, archive, project = 'acme') =>
  client.images(project).import(name, () => Readable.from([archive]));

describe('a registry reference', () => {
  it('is pinned when the microVM is created, and a repeat needs no registry', async () => {
    const { scope, client, call, put, microvms, host } = await withOneHost();
    const registry = await startRegistry(scope);
    await client.registries.put('local', { spec: { host: registry.host, plainHttp: true } });
    const push = (content) => registry.push(writeLayout(tempDir(scope), imageWith(content)), 'app:1');
    const image = `${registry.host}/app:1`;
    const first = await push('one');
    const create = () =>
      call('PUT', '/projects/acme/microvms/brief', {
        body: { spec: { image, flavor: 'tiny' } },
        headers: { 'idempotency-key': 'k' },
      });
    const created = await create();
    expect((await put('web', { image })).status.imageDigest).toBe(first);
    const second = await push('two');
    await put('web', { image, env: { A: 'b' } });
    await microvms.restart('web');
    await expect
      .poll(() => host.assignments.find(({ instance }) => instance?.launch.env.A)?.instance.launch.source.digest)
      .toBe(first);
    expect((await put('later', { image })).status.imageDigest).toBe(second);
    await expect(put('typo', { image: `${image}x` })).rejects.toMatchObject({
      code: 'invalid',
      errors: [{ field: 'spec.image' }],
    });

    await microvms.delete('brief');
    await expect.poll(async () => (await microvms.list()).items.length).toBe(2);
    await client.registries.delete('local');
    expect((await create()).text).toBe(created.text);
  });

  it("needs the project's own pull secret, even for a digest that another project runs", async () => {
    const { scope, client, put } = await withOneHost();
    const registry = await startRegistry(scope, { users: { ana: 'sesame' } });
    const image = `${registry.host}/private@${await registry.push(writeLayout(tempDir(scope), imageWith('x')), 'private:1')}`;
    await client.apply([
      { kind: 'MicroVM', project: 'acme', name: 'web', spec: { image, flavor: 'tiny', pullSecret: 'pull' } },
      { kind: 'Secret', project: 'acme', name: 'pull', spec: { data: { username: 'ana', password: 'sesame\n' } } },
      { kind: 'Registry', name: 'local', spec: { host: registry.host, plainHttp: true } },
      { kind: 'Project', name: 'other', spec: {} },
    ]);
    await put('again', { image, pullSecret: 'pull' });
    for (const pullSecret of [undefined, 'pull'])
      await expect(
        client.microvms('other').put('thief', { spec: { image, flavor: 'tiny', pullSecret } }),
      ).rejects.toMatchObject({ code: 'invalid' });
  });

  it('reaches an internal address only if an admin allows it, and never for a stranger', async () => {
    const { scope, client, call, put, issuer } = await withOneHost();
    let hits = 0;
    const address = freshAddress();
    const bait = createServer((_, response) => response.writeHead(404).end()).on('connection', () => hits++);
    scope.add(await listen(bait, 'the bait', { address, port: 5000 }));
    const spec = { image: `${address}:5000/app:1`, flavor: 'tiny' };
    await expect(put('web', spec)).rejects.toThrow('weft registry set');
    const registry = { kind: 'Registry', name: 'bait', spec: { host: `${address}:5000`, plainHttp: true } };
    const records = [registry, { kind: 'MicroVM', project: 'acme', name: 'web', spec }];
    const token = await issuer.sign({ groups: ['weft:project:acme:member'] });
    expect((await call('POST', '/apply', { token, body: { records } })).status).toBe(403);
    expect(hits).toBe(0);
    await expect(client.apply(records)).rejects.toThrow('microvm acme/web');
    expect(hits).toBeGreaterThan(0);
  });
});

describe('an imported image', () => {
  const openStore = ({ scope, address, config, pki }) =>
    new BlobStore(
      scope.add(
        new Nats([{ address, port: config.ports.natsClient }], { ...pki.tls, servername: 'api.weft.internal' }),
      ),
    );

  it("is its project's alone, is pinned, and is collected once nothing names it", async () => {
    const cluster = await withOneHost();
    const { scope, client, put, host } = cluster;
    const [big, small] = [randomBytes(9 * 2 ** 20), 'new'].map((content) => archiveOf(scope, imageWith(content)));
    expect((await importAs(client, 'app', big)).status).toMatchObject({ digest: sha256(big), bytes: big.length });
    expect((await importAs(client, 'app', big)).generation).toBe(1);
    await client.projects.put('other', { spec: {} });
    await expect(client.microvms('other').put('web', { spec: { image: 'app', flavor: 'tiny' } })).rejects.toThrow(
      'there is no image "app"',
    );
    await put('web', { image: 'app' });
    expect((await importAs(client, 'app', small)).generation).toBe(2);
    await expect(client.images('acme').delete('app')).rejects.toThrow('in use by microvm acme/web');

    await expect.poll(() => host.assignments.length).toBe(1);
    const { source } = host.assignments[0].instance.launch;
    const store = openStore(cluster);
    expect(sha256(await buffer(store.read(source.blob)))).toBe(sha256(big));
    const state = new Rows();
    state.set('microvms', 'acme/web', {
      id: 'acme/web',
      row: { spec: {}, status: {}, internal: { source, size: {} } },
    });
    const term = { submit: async (work) => ({ value: work(state) }) };
    await collectBlobs(store, term);
    expect(await store.list()).toHaveLength(2);
    await collectBlobs(store, term, Date.now() + 3_600_000);
    const [kept] = await store.list();
    expect(await store.list()).toMatchObject([source.blob]);
    const { streams } = await jetstreamManager(await store.nats.connection());
    const { state: left } = await streams.info(BLOB_STREAM, { subjects_filter: '$O.*.M.>' });
    expect(Object.keys(left.subjects)).toHaveLength(kept.parts.length);

    await store.put(source.blob, [big]);
    await store.remove(kept);
    expect(await store.list(), 'written again since it was listed').toMatchObject([source.blob]);
  });

  it('is refused if it is no image, too large, or past the cap of its project; a slow upload is not', async () => {
    const { scope, client, call } = await withOneHost(
      {},
      { limits: { archive: '64Ki', projectBlobs: '80Ki', requestTime: '1s' } },
    );
    const archive = (bytes) => archiveOf(scope, imageWith('x'.repeat(bytes)));
    await expect(importAs(client, 'app', layer([{ name: 'notes.txt' }]))).rejects.toMatchObject({ code: 'invalid' });
    await expect(importAs(client, 'app', archive(30_000_000))).rejects.toMatchObject({ code: 'too_large' });
    await expect(client.images('acme').put('app', { spec: {} })).rejects.toThrow('weft image import');
    await client.images('acme').import('app', async function* () {
      for (let at = 0, whole = archive(40_000); at < whole.length; at += 8000)
        yield await pause(250).then(() => whole.subarray(at, at + 8000));
    });
    expect((await call('PUT', '/projects/acme/images/two/archive', { raw: archive(40_001) })).body.code).toBe(
      'quota_exceeded',
    );
  });

  it('waits for NATS, which needs mTLS and is restarted, while the control API goes on', async () => {
    const { scope, client, call, put, reaches, dir, address, config, ca } = await withOneHost();
    const archive = archiveOf(scope, imageWith('x'));
    await importAs(client, 'app', archive);
    await expect(
      connect({
        servers: `${address}:${config.ports.natsClient}`,
        tls: { ca, servername: 'api.weft.internal' },
        reconnect: false,
      }),
    ).rejects.toThrow();
    const pid = Number(readFileSync(join(dir, 'nats.pid'), 'utf8'));
    process.kill(pid, 'SIGSTOP');
    await put('web', { image: 'app' });
    await reaches('web', 'Running');
    expect((await call('GET', '/readyz')).status).toBe(200);
    process.kill(pid, 'SIGKILL');
    expect((await importAs(client, 'second', archive)).status.digest).toBe(sha256(archive));
  });
});
