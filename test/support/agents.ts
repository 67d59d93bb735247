// Real `weft agent` processes on loopback, each with the read-only share of keys that a bundle has.
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { mkdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, onTestFailed } from 'vitest';
import { BlobStore } from '../../src/jetstream/blob-store.js';
import { Nats } from '../../src/jetstream/connection.js';
import { Etcd } from '../../src/raft-view/etcd.js';
import { createKey, issueCertificate } from '../../src/runtime/certificates.js';
import { packageFile } from '../../src/runtime/files.js';
import { loadOrCreateClusterKeys, sharedPkiFiles, signAdminToken } from '../../src/runtime/pki.js';
import { endSupervised } from '../../src/runtime/supervisor.js';
import { httpClient } from './http.js';
import { freshAddress, tempDir } from './scope.js';

/** The DCs a, b and c. Nothing is started. */
export async function prepareAgents(scope, settings = {}) {
  const root = tempDir(scope);
  const keys = await loadOrCreateClusterKeys(join(root, 'keys.json'));
  const ca = keys.agentsCa.cert;
  const token = await signAdminToken(keys, 'root', 3600);
  const pkiDir = join(root, 'pki');
  mkdirSync(pkiDir);
  for (const [file, text] of Object.entries(sharedPkiFiles(keys))) writeFileSync(join(pkiDir, file), text);
  const key = createKey();
  const cert = await issueCertificate(keys.agentsCa, { name: 'test', altNames: ['test'], publicKey: key });
  const tls = { ca, cert, key };
  const members = ['a', 'b', 'c'].map((name) => ({ name, address: freshAddress() }));

  const dcs = members.map(({ name, address }) => {
    const dir = join(root, name);
    let child;
    let exit;
    const etcd = new Etcd({ address, port: 7479 }, `weft-${name}.weft.internal`, tls);
    const dc = {
      name,
      address,
      dir,
      etcd,
      log: '',
      call: httpClient(scope, `https://${address}:7443`, ca, token),
      config: (overrides = {}) => ({
        dc: name,
        dcs: members,
        dataDir: dir,
        pkiDir,
        ports: { dns: 7053 },
        oidc: { issuer: `http://${address}:7457` },
        etcd: { heartbeat: '50ms', election: '500ms' },
        ...settings,
        ...overrides,
      }),
      /** Gives the exit code, once it ends. */
      start(overrides = {}) {
        const file = join(root, `${name}.yaml`);
        writeFileSync(file, JSON.stringify(dc.config(overrides)));
        dc.log = '';
        child = spawn(process.execPath, [packageFile('bin/weft.js'), 'agent', '--config', file]);
        for (const stream of [child.stdout, child.stderr]) stream.on('data', (text) => (dc.log += text));
        exit = once(child, 'close').then(([code]) => code);
        return exit;
      },
      stop() {
        child?.kill('SIGTERM');
        return exit;
      },
      async kill() {
        child?.kill('SIGKILL');
        await exit;
        for (const each of ['etcd', 'nats', 'nats-alone']) await endSupervised(dir, each, 0);
      },
      async loseDisk() {
        await dc.kill();
        rmSync(dir, { recursive: true });
      },
      killChild: (program) => process.kill(Number(readFileSync(join(dir, `${program}.pid`), 'utf8')), 'SIGKILL'),
      status: async (path) => (await dc.call('GET', path).catch(() => ({}))).status,
      async metric(metric) {
        const text = await (await fetch(`http://${address}:7490/metrics`)).text();
        return Number(new RegExp(`^${metric} (.*)$`, 'm').exec(text)[1]);
      },
      /** Through this DC's NATS server alone. It would make a bucket of one copy, so use it once there is one. */
      blobs: new BlobStore(scope.add(new Nats([{ address, port: 7422 }], { ...tls, servername: 'api.weft.internal' }))),
    };
    scope.defer(() => etcd.close());
    scope.defer(dc.kill);
    return dc;
  });

  /** Waits until each of `among` finds all of them healthy and names the same leader, and gives that DC. */
  async function healthy(among = dcs) {
    let leader;
    const agree = async () => {
      const views = await Promise.all(among.map(async ({ call }) => (await call('GET', '/cluster')).body));
      leader = among.find(({ name }) => name === views[0].leader);
      const sees = (view) => among.every(({ name }) => view.members?.find((each) => each.name === name)?.healthy);
      return Boolean(leader) && views.every((view) => view.leader === leader.name && sees(view));
    };
    await expect.poll(agree, { interval: 100 }).toBe(true);
    return leader;
  }

  const showLogsOnFailure = () => onTestFailed(() => console.log(dcs.map(({ log }) => log).join('\n')));
  return { root, pkiDir, keys, ca, token, tls, members, dcs, healthy, showLogsOnFailure };
}
