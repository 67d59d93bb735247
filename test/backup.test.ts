import { randomBytes } from 'node:crypto';
import { readdirSync, readFileSync, statSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { Readable } from 'node:stream';
import { buffer } from 'node:stream/consumers';
import { beforeAll, describe, expect, it, vi } from 'vitest';
import { BlobStore } from '../src/jetstream/blob-store.js';
import { Replica } from '../src/raft-view/replica.js';
import { WeftError } from '../src/resources/errors.js';
import { kinds } from '../src/resources/kinds.js';
import { archiveMethod, suppliesMethod } from '../src/rpc/contract.js';
import { dialRpc } from '../src/rpc/transport.js';
import { readBackup, verifyBackup, writeBackup } from '../src/runtime/backup-file.js';
import { sha256 } from '../src/runtime/secrets.js';
import { startAppliance } from './support/appliance.js';
import { newUser } from './support/cli.js';
import { eventually } from './support/eventually.js';
import { loseCluster, restoreFrom, takeBackup } from './support/lost-cluster.js';
import { archiveOf, layer } from './support/oci.js';
import { suiteScope, tempDir, testScope } from './support/scope.js';
import { addHost, connectHost } from './support/scripted-host.js';

const PASSWORD = 'correct-horse-battery';
const verify = (bytes) => verifyBackup(Readable.from([bytes]));

function flipped(bytes, at) {
  const copy = Buffer.from(bytes);
  copy[at] ^= 1;
  return copy;
}

/** A sound file with another header. */
function withHeader(backup, change) {
  async function* pieces() {
    for await (const piece of readBackup(Readable.from([backup])))
      yield piece.header ? { ...piece, header: { ...piece.header, ...change } } : piece;
  }
  return buffer(writeBackup(pieces()));
}

function spy(object, method) {
  const spied = vi.spyOn(object, method);
  testScope().defer(() => spied.mockRestore());
  return spied;
}

// The tests follow one cluster, in order: it is backed up, lost and restored.
describe('a backup', () => {
  const scope = suiteScope();
  const folder = tempDir(scope);
  const file = join(folder, 'prod.backup');
  // Larger than one part of a blob.
  const archive = archiveOf(scope, { layers: [layer([{ name: 'noise', content: randomBytes(4_500_000) }])] });
  let appliance;
  let host;
  let user;
  let backup;
  let records;
  let fencingToken;

  let apiKey;

  async function allRecords() {
    const all = {};
    for (const { plural, inProject } of Object.values(kinds)) {
      const { body } = await appliance.call('GET', `${inProject ? '/projects/acme' : ''}/${plural}?limit=1000`);
      all[plural] = body.items?.map((record) => ({ ...record, revision: undefined }));
    }
    return all;
  }
  const revision = async () => (await appliance.client.flavors.list()).revision;
  const failedCalls = async () => (await appliance.client.usage({ project: 'acme' })).total.failed;
  const upload = (raw) => appliance.call('POST', '/cluster/restore', { raw });

  beforeAll(async () => {
    appliance = await startAppliance(scope, { hostTimeout: '5m' });
    const { client, origin, adminToken, dir } = appliance;
    host = await addHost(scope, appliance, 'host-a', { startedAt: '2026-01-01T00:00:00Z' });
    await client.registries.put('own', { spec: { host: 'registry.example.com' } });
    await client.secrets('acme').put('db', { spec: { data: { password: PASSWORD } } });
    await client.volumes('acme').put('data', { spec: { size: '1Gi' } });
    // More than one entry, and one transaction, holds.
    const rule = (_, n) => ({ kind: 'Rule', project: 'acme', name: `rule-${n}`, spec: { host: 'different' } });
    await client.apply(Array.from({ length: 450 }, rule));
    await client.images('acme').import('app', () => Readable.from([archive]));
    const uses = { secrets: [{ name: 'db', key: 'password', env: 'P' }], volumes: [{ name: 'data', path: '/data' }] };
    await client.microvms('acme').put('web', { spec: { image: 'app', flavor: 'tiny', ports: [80], ...uses } });
    await eventually(async () => (await client.microvms('acme').get('web')).status.phase, 'Running');
    const guest = { image: 'busybox', flavor: 'tiny' };
    await client.functions('acme').put('hello', { spec: { ...guest, port: 80 } });
    // It waits for the volume, and so is cancelled before it has a microVM.
    await client.tasks('acme').put('job', { spec: { ...guest, volumes: uses.volumes } });
    await client.tasks('acme').cancel('job');
    await eventually(async () => (await client.microvms('acme').list()).items.length, 1);
    apiKey = (await client.apiKeys('acme').put('app', { spec: {} })).status.key;
    // Neither has its key, so nothing is called, and the call counts as failed.
    await client.peers.put('west', { spec: { servers: ['https://west.invalid'], keyFile: 'absent.key' } });
    await client.models('acme').put('far', { spec: { peer: { name: 'west', model: 'shared/big' } } });
    await appliance.call('POST', '/v1/completions', { body: { model: 'far' } });
    await eventually(failedCalls, 1);
    await client.hosts.put('spare', { spec: { az: 'a' } });
    await client.holds.put('work', { spec: { host: 'spare', reason: 'new PDU' } });
    await client.powerBudgets.put('hall', { spec: { az: 'a', watts: 9000 } });
    await client.locks('acme').acquire('held', { ttl: '1h' });
    const config = join(tempDir(scope), 'client.yaml');
    writeFileSync(config, JSON.stringify({ servers: [origin], caFile: join(dir, 'pki/ca.pem') }));
    user = newUser(scope, { env: { WEFT_CONFIG: config, WEFT_TOKEN: adminToken } });
  });

  it('is one private file, without a secret in the clear, and is audited', async () => {
    expect(await user.json('cluster', 'backup', '--out', file)).toMatchObject({
      confirmed: true,
      blobs: 1,
      missing: [],
    });
    backup = readFileSync(file);
    records = await allRecords();
    ({ fencingToken } = await appliance.client.locks('acme').acquire('later'));
    expect(Object.keys(records).filter((plural) => records[plural].length === 0)).toEqual([]);
    expect(statSync(file).mode & 0o777).toBe(0o600);
    expect(backup.includes(PASSWORD)).toBe(false);
    expect(backup.includes(apiKey)).toBe(false);
    expect(backup.subarray(-1536).toString()).toContain(sha256(backup.subarray(0, -1536)));
    expect(readFileSync(join(appliance.dir, 'audit.log'), 'utf8')).toContain('"operation":"getBackup"');
  });

  it('that fails half-way leaves the earlier file alone, and no other', async () => {
    spy(BlobStore.prototype, 'read').mockImplementation(async function* () {
      yield archive.subarray(0, 1000);
      throw new Error('no answer');
    });
    const { code, stderr } = await user.weft('cluster', 'backup', '--out', file);
    expect([code, stderr]).toEqual([1, expect.stringContaining('cannot read the archive of image acme/app')]);
    expect(readdirSync(folder)).toEqual(['prod.backup']);
    expect(readFileSync(file).equals(backup)).toBe(true);
  });

  it('needs a quorum, unless it is told to go without, and then says what it lacks', async () => {
    spy(Replica.prototype, 'catchUp').mockRejectedValue(new WeftError('no_quorum', 'no quorum'));
    spy(BlobStore.prototype, 'has').mockRejectedValue(new Error('no answer'));
    expect((await appliance.call('GET', '/cluster/backup')).body.code).toBe('no_quorum');
    expect(await verify(await takeBackup(appliance, { withoutQuorum: true }))).toMatchObject({
      confirmed: false,
      missing: [{ usedBy: ['image acme/app', 'microvm acme/web'] }],
    });
  });

  it('is not restored over a cluster that has records', async () => {
    await expect(restoreFrom(appliance, backup)).rejects.toThrow('this cluster is not empty: it has projects/acme');
  });

  it('is refused before anything changes if it is damaged, foreign, newer or ahead of the clock', async () => {
    host.stop();
    await loseCluster(appliance);
    // Signing in writes a record.
    await expect.poll(async () => (await appliance.client.users.list()).items).toHaveLength(1);
    const before = await revision();
    const { length } = backup;
    // In the first tar header, the first entry, its padding, the rows, a blob, the checksum and the tar's end.
    const places = [3, 600, 1020, 2000, length >> 1, length - 2040, length - 1530, length - 1];
    const spoiled = [
      ...places.map((at) => flipped(backup, at)),
      ...[0, 700, length >> 1, length - 2048, length - 512].map((end) => backup.subarray(0, end)),
      Buffer.concat([backup, Buffer.alloc(512)]),
      archive,
    ];
    for (const bytes of spoiled) await expect(verify(bytes)).rejects.toThrow('damaged');
    for (const bytes of [spoiled[4], spoiled[7], spoiled[10]])
      expect((await upload(bytes)).body).toMatchObject({ status: 422, detail: expect.stringContaining('damaged') });
    const refusals = [
      [{ keyIds: ['0123'] }, 'it needs the key 0123, which these appliances lack'],
      [{ format: 2 }, 'from a newer release'],
      [{ storeFormat: 2 }, 'from a newer release'],
      [{ revision: Number(before) + 1000 }, 'set the clock right'],
      [{ rowBytes: 2 ** 30 }, 'etcd.quota is 256Mi'],
    ];
    for (const [change, message] of refusals)
      await expect(restoreFrom(appliance, await withHeader(backup, change))).rejects.toThrow(message);
    expect(await revision()).toBe(before);
    expect(readdirSync(join(appliance.dir, 'uploads'))).toEqual([]);
  });

  it('of the empty cluster does not replace an earlier file', async () => {
    const { code, stderr } = await user.weft('cluster', 'backup', '--out', file);
    expect([code, stderr]).toEqual([1, expect.stringContaining('the cluster is empty')]);
    expect(readdirSync(folder)).toEqual(['prod.backup']);
    expect(readFileSync(file).equals(backup)).toBe(true);
  });

  it('holds off writes, hosts and other backups while its restore is unfinished, under a new leader too', async () => {
    spy(BlobStore.prototype, 'put').mockRejectedValue(new Error('no answer'));
    await expect(restoreFrom(appliance, backup)).rejects.toThrow('repeat it to finish it');
    await appliance.stop();
    await appliance.start();
    const underWay = { status: 503, detail: expect.stringContaining('a restore is under way') };
    expect((await appliance.call('PUT', '/projects/new', { body: { spec: {} } })).body).toMatchObject(underWay);
    expect((await appliance.call('GET', '/cluster/backup')).body).toMatchObject(underWay);
    const early = connectHost(scope, appliance, host.credential);
    await expect.poll(() => early.error?.details).toContain('a restore is under way');
    const other = await withHeader(backup, { id: 'f'.repeat(20) });
    await expect(restoreFrom(appliance, other)).rejects.toThrow('is being restored from another backup');
  });

  it('brings back every record, secret and blob when the restore is repeated', async () => {
    const { client, address, config, ca } = appliance;
    expect(await user.weft('cluster', 'restore', file)).toMatchObject({
      code: 0,
      stderr: expect.stringContaining('trusted again'),
    });
    expect((await client.hosts.get('host-a')).status.phase).toBe('Unknown');
    const held = { revision: host.revision, assignments: host.assignments };
    connectHost(scope, appliance, host.credential, { startedAt: '2026-01-01T00:00:00Z' }, { held });
    await expect.poll(async () => (await client.microvms('acme').get('web')).status.phase).toBe('Running');
    // The admin signed in to the empty cluster too, and the backup's row has won.
    expect(await allRecords()).toEqual(records);
    expect(await failedCalls()).toBe(1);
    expect((await appliance.call('GET', '/whoami', { token: apiKey })).body.apiKey.name).toBe('app');

    const tls = { ca, ...host.credential };
    const rpc = dialRpc({ address, port: config.ports.node }, tls, { name: 'weft-a.weft.internal' });
    scope.defer(() => rpc.close());
    const ask = ({ path, requestSerialize, responseDeserialize }, request) =>
      rpc.makeServerStreamRequest(path, requestSerialize, responseDeserialize, request).toArray();
    const { id: instance, launch } = held.assignments[0].instance;
    expect(await ask(suppliesMethod, { instance })).toMatchObject([{ secrets: [PASSWORD] }]);
    const chunks = await ask(archiveMethod, { instance, blob: launch.source.blob.id });
    expect(Buffer.concat(chunks.map(({ data }) => data)).equals(archive)).toBe(true);
  });

  it('frees every lock, and gives higher fencing tokens than any before', async () => {
    const grant = await appliance.client.locks('acme').acquire('held');
    expect(BigInt(grant.fencingToken)).toBeGreaterThan(BigInt(fencingToken));
  });

  it('changes nothing when it is restored once more', async () => {
    await appliance.client.registries.delete('own');
    const before = await allRecords();
    await restoreFrom(appliance, backup);
    expect(await allRecords()).toEqual(before);
  });
});
