import { join } from 'node:path';
import { startAgent } from '../../src/agent/agent.js';
import { openAgentPki } from '../../src/agent/own-certificate.js';
import { WeftClient } from '../../src/client/index.js';
import { Etcd } from '../../src/raft-view/etcd.js';
import { agentConfigSchema } from '../../src/resources/config.js';
import { loadOrCreateClusterKeys, readAgentPki, writeAgentPki } from '../../src/runtime/pki.js';
import { pollUntil } from '../../src/runtime/waiting.js';
import { httpClient } from './http.js';
import { startIssuer } from './issuer.js';
import { programs } from './programs.js';
import { freshAddress, quietLog, tempDir } from './scope.js';

/** The config and keys of a one-DC appliance, and a way to reach its etcd. Nothing is started. */
export async function prepareAppliance(scope, { otherAddress, host, oidc, keysFile, ...settings } = {}) {
  const dir = tempDir(scope);
  const address = freshAddress();
  const dc = { name: 'a', address, otherAddress, host };
  const keys = await loadOrCreateClusterKeys(keysFile ?? join(dir, 'keys.json'));
  const config = agentConfigSchema.parse({
    dc: 'a',
    dcs: [dc],
    dataDir: dir,
    pkiDir: join(dir, 'pki'),
    ports: { dns: 7053 },
    oidc: { issuer: `http://${address}:7457`, ...oidc },
    etcd: { heartbeat: '20ms', election: '200ms' },
    ...settings,
  });
  await writeAgentPki(config.pkiDir, keys, dc, config.zone);
  const pki = await readAgentPki(config.pkiDir);
  // For tests that start etcd without an agent.
  await (await openAgentPki(config, quietLog)).stop();
  const connectEtcd = () => {
    const etcd = new Etcd({ address, port: config.ports.etcdClient }, 'weft-a.weft.internal', pki.tls);
    scope.defer(() => etcd.close());
    return etcd;
  };
  return { dir, address, keys, config, pki, ca: keys.agentsCa.cert, connectEtcd };
}

/** A real agent in this process, with its real etcd, the project `acme` and the flavor `tiny`. */
export async function startAppliance(scope, settings?) {
  const prepared = await prepareAppliance(scope, settings);
  const { address, config, ca } = prepared;
  const issuer = await startIssuer(scope, address);
  const adminToken = await issuer.sign({ sub: 'root', groups: ['weft:admin'] });
  const origin = `https://${address}:${config.ports.gateway}`;
  const call = httpClient(scope, origin, ca, adminToken);
  const client = new WeftClient({ servers: [origin], ca, token: adminToken });
  scope.defer(() => client.close());
  let agent;
  const start = async () => {
    agent = await startAgent(config, await programs(), quietLog);
    const ready = async () => (await call('GET', '/cluster').catch(() => ({}))).body?.leader === 'a';
    if (!(await pollUntil(ready, 60_000))) throw new Error('the appliance did not become ready');
  };
  const stop = () => agent?.stop();
  scope.defer(stop);
  await start();
  await client.projects.put('acme', { spec: {} });
  await client.flavors.put('tiny', { spec: { vcpu: 1, ram: '128Mi' } });
  return { ...prepared, issuer, adminToken, origin, call, client, start, stop };
}
