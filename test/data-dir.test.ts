import { X509Certificate } from 'node:crypto';
import { existsSync, mkdirSync, readdirSync, readFileSync, rmSync, statSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { Readable } from 'node:stream';
import { text } from 'node:stream/consumers';
import { Registry } from 'prom-client';
import { describe, expect, it, vi } from 'vitest';
import { startAgent } from '../src/agent/agent.js';
import { startBlobService } from '../src/agent/blob-service.js';
import { Disk } from '../src/agent/disk.js';
import { startEtcdMember } from '../src/agent/etcd-member.js';
import { openAgentPki } from '../src/agent/own-certificate.js';
import { readIdentity } from '../src/agent/wal-identity.js';
import { createAuthority, issueCertificate } from '../src/runtime/certificates.js';
import { prepareAppliance } from './support/appliance.js';
import { httpClient } from './support/http.js';
import { programs } from './support/programs.js';
import { freshAddress, quietLog, testScope } from './support/scope.js';

const withThree = (config) => ({
  ...config,
  dcs: [...config.dcs, ...['b', 'c'].map((name) => ({ name, address: freshAddress() }))],
});

function contentsOf(dir) {
  const stateOf = (path) => [path, statSync(path).mtimeMs, statSync(path).isFile() && readFileSync(path, 'base64')];
  return readdirSync(dir, { recursive: true }).map((name) => stateOf(join(dir, name)));
}

describe('a data folder', () => {
  it('in a newer format is refused, and stays as it is', async () => {
    const { dir, config } = await prepareAppliance(testScope());
    rmSync(join(dir, 'tls'), { recursive: true });
    mkdirSync(join(dir, 'etcd'));
    writeFileSync(join(dir, 'disk.json'), JSON.stringify({ format: 2, anything: 'else' }));
    const before = contentsOf(dir);
    await expect(startAgent(config, await programs(), quietLog)).rejects.toThrow('from a newer release');
    expect(contentsOf(dir)).toEqual(before);
  });

  it("with etcd's data and no state file is a member's, also behind NAT, and is blank once that data is gone", async () => {
    const scope = testScope();
    const { dir, address, config, ca, connectEtcd } = await prepareAppliance(scope);
    const tools = await programs();
    const etcd = connectEtcd();
    const bare = scope.add(await startEtcdMember(tools.etcd, config, address, quietLog));
    const { id } = await vi.waitFor(() => etcd.status(1000), { timeout: 60_000 });
    await bare.stop();
    expect((await readIdentity(join(dir, 'etcd'))).memberId).toBe(id);

    const advertised = freshAddress();
    const behindNat = { ...config, listenAddress: address, dcs: [{ name: 'a', address: advertised }] };
    const agent = scope.add(await startAgent(behindNat, tools, quietLog));
    const call = httpClient(scope, `https://${address}:7443`, ca);
    // The certificate names the advertised address.
    await expect(call('GET', '/healthz')).rejects.toMatchObject({ code: 'ERR_TLS_CERT_ALTNAME_INVALID' });
    await expect.poll(() => etcd.members()).toMatchObject([{ id, url: `https://${advertised}:7480` }]);
    const { state } = await Disk.read(behindNat);
    await expect(Disk.read({ ...withThree(config), dc: 'b' })).rejects.toThrow('holds the data of DC a');

    rmSync(join(dir, 'etcd'), { recursive: true });
    await expect(agent.failed).rejects.toThrow('is gone');
    await agent.stop();
    const blank = await Disk.read(config);
    expect(blank.identity).toBeUndefined();
    expect(blank.state.diskId).not.toBe(state.diskId);
  });

  it("of a founder keeps its decision across a restart, unless etcd's folder is gone", async () => {
    const config = withThree((await prepareAppliance(testScope())).config);
    const disk = await Disk.read(config);
    await disk.found({ a: disk.state.diskId, b: 'b1', c: 'c1' });
    expect((await Disk.read(config)).state).toEqual(disk.state);
    rmSync(disk.etcdDir, { recursive: true });
    const { diskId, founders } = (await Disk.read(config)).state;
    expect([diskId === disk.state.diskId, founders]).toEqual([false, undefined]);
  });

  it('serves its blobs while it waits to grow, and keeps them if it goes back to one DC', async () => {
    const scope = testScope();
    const { dir, config: alone, pki } = await prepareAppliance(scope);
    const blob = (id) => ({ project: 'acme', id, bytes: id.length });
    const written = [];
    for (const [id, config] of Object.entries({ first: alone, second: withThree(alone), third: alone })) {
      const disk = await Disk.read(config);
      const options = { program: (await programs()).nats, config, disk, tls: pki.tls, log: quietLog };
      const { blobs, serve, stop } = scope.add(await startBlobService({ ...options, metrics: new Registry() }));
      serve();
      await expect.poll(() => blobs.list()).toHaveLength(written.length);
      await blobs.put(blob(id), Readable.from([Buffer.from(id)]));
      written.push(id);
      for (const each of written) expect(await text(blobs.read(blob(each)))).toBe(each);
      expect(existsSync(join(dir, 'nats-alone'))).toBe(id === 'second');
      await stop();
    }
  });
});

describe("the agent's certificate", () => {
  async function open(config, log = quietLog) {
    const { pki, stop } = await openAgentPki(config, log);
    await stop();
    return pki.tls;
  }

  it('is kept while it is good, and made anew at the start when it is not', async () => {
    const { dir, config, keys } = await prepareAppliance(testScope());
    const { cert, key } = await open(config);
    expect((await open(config)).cert).toBe(cert);
    const altNames = new X509Certificate(cert).subjectAltName.split(', ').map((name) => name.split(':')[1]);
    expect(altNames).toEqual(expect.arrayContaining(['127.0.0.1', '10.0.2.2']));
    const wanted = { name: 'weft-a', altNames, publicKey: key };
    for (const bad of [
      await issueCertificate(keys.agentsCa, wanted, -1000),
      await issueCertificate(await createAuthority('other'), wanted, 86_400_000),
      await issueCertificate(keys.agentsCa, { ...wanted, altNames: altNames.slice(1) }, 86_400_000),
      await issueCertificate(keys.agentsCa, wanted),
      'damaged',
    ]) {
      writeFileSync(join(dir, 'tls/agent.pem'), bad);
      const made = await open(config);
      expect([made.cert === bad, made.key]).toEqual([false, key]);
    }
  });

  it("is the given one without the CA's key, with a warning near its end", async () => {
    const { config, keys, pki } = await prepareAppliance(testScope());
    rmSync(join(config.pkiDir, 'ca-key.pem'));
    const given = await issueCertificate(keys.agentsCa, { name: 'a', altNames: ['a'], publicKey: pki.tls.key }, 0);
    writeFileSync(join(config.pkiDir, 'agent.pem'), given);
    const warn = vi.fn();
    expect((await open(config, { warn })).cert).toBe(given);
    expect(warn).toHaveBeenCalledWith(expect.anything(), expect.stringContaining('nears its end'));
  });
});
