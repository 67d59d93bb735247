// Reads and durable writes of one record, beside Nomad's variables and Consul's keys. All have TLS, a token with only the
// rights that it needs, and a data folder.
import { join } from 'node:path';
import { Agent, request } from 'undici';
import { createAuthority, createKey, issueCertificate } from '../../dist/runtime/certificates.js';
import { fromConda } from './programs.js';
import { readsOf, weftStore, writesTo } from './record-load.js';
import { until } from './stage.js';
import { startWeft } from './weft.js';

/** An address with a certificate of the same kind as Weft's, and a way to call its HTTPS port. */
async function prepare(stage, name, port) {
  const address = stage.address();
  const authority = await createAuthority(name);
  const key = createKey();
  const cert = await issueCertificate(authority, { name, altNames: [address], publicKey: key });
  const origin = `https://${address}:${port}`;
  const dispatcher = new Agent({ connect: { ca: authority.cert } });
  stage.defer(() => dispatcher.destroy());
  const put = async (path, body, token) => {
    const headers = token && { authorization: `Bearer ${token}` };
    const answer = await request(origin + path, { dispatcher, method: 'PUT', headers, body: JSON.stringify(body) });
    const text = await answer.body.text();
    if (answer.statusCode !== 200) throw new Error(`${name} answered ${answer.statusCode}: ${text}`);
    return text && JSON.parse(text);
  };
  const files = {
    ca_file: stage.write(`${name}/ca.pem`, authority.cert),
    cert_file: stage.write(`${name}/cert.pem`, cert),
    key_file: stage.write(`${name}/key.pem`, key),
  };
  const common = {
    data_dir: join(stage.dir, name, 'data'),
    bind_addr: address,
    disable_update_check: true,
    log_level: 'warn',
  };
  return { address, origin, ca: authority.cert, files, common, put };
}

async function startNomad(stage) {
  const program = await fromConda('nomad');
  const { address, origin, ca, files, common, put } = await prepare(stage, 'nomad', 4646);
  const config = {
    ...common,
    advertise: { http: address, rpc: address, serf: address },
    server: { enabled: true, bootstrap_expect: 1 },
    acl: { enabled: true },
    tls: { http: true, ...files },
    // Its own address, where no Consul is, so that it never finds one of this machine.
    consul: { address: `${address}:8500`, auto_advertise: false, server_auto_join: false, client_auto_join: false },
  };
  stage.start('nomad', [program, 'agent', '-config', stage.write('nomad/config.json', JSON.stringify(config))]);
  const root = (await until('Nomad', () => put('/v1/acl/bootstrap'))).SecretID;
  const Rules = 'namespace "default" { variables { path "bench/*" { capabilities = ["read", "write"] } } }';
  await put('/v1/acl/policy/bench', { Name: 'bench', Rules }, root);
  const { SecretID } = await put('/v1/acl/token', { Type: 'client', Policies: ['bench'] }, root);
  await until("Nomad's keyring", () => put('/v1/var/bench/first', { Items: { value: 'first' } }, SecretID));
  return {
    origin,
    ca,
    headers: { authorization: `Bearer ${SecretID}` },
    path: '/v1/var/bench/',
    body: '{"Items":{"value":"%s"}}',
    read: ({ Items }) => Items.value,
  };
}

async function startConsul(stage) {
  const program = await fromConda('consul');
  const { address, origin, ca, files, common, put } = await prepare(stage, 'consul', 8501);
  const config = {
    ...common,
    node_name: 'bench',
    client_addr: address,
    server: true,
    bootstrap_expect: 1,
    ports: { https: 8501, http: -1, dns: -1, grpc: -1, serf_wan: -1 },
    connect: { enabled: false },
    performance: { raft_multiplier: 1 },
    acl: { enabled: true, default_policy: 'deny' },
    ...files,
  };
  stage.start('consul', [program, 'agent', '-config-file', stage.write('consul/config.json', JSON.stringify(config))]);
  const root = (await until('Consul', () => put('/v1/acl/bootstrap'))).SecretID;
  await put('/v1/acl/policy', { Name: 'bench', Rules: 'key_prefix "bench/" { policy = "write" }' }, root);
  const { SecretID } = await put('/v1/acl/token', { Policies: [{ Name: 'bench' }] }, root);
  return {
    origin,
    ca,
    headers: { authorization: `Bearer ${SecretID}` },
    path: '/v1/kv/bench/',
    body: '%s',
    read: ([{ Value }]) => atob(Value),
  };
}

export async function* contests(stage, wants) {
  const stores = { Weft: weftStore(await startWeft(stage)) };
  if (wants('Nomad')) stores.Nomad = await startNomad(stage);
  if (wants('Consul')) stores.Consul = await startConsul(stage);
  const entrantsOf = (load, each) =>
    Object.fromEntries(Object.entries(each).map(([name, store]) => [name, (seconds) => load(stage, store, seconds)]));
  yield {
    work: 'Reads of one record, with a token',
    entrants: entrantsOf(readsOf, stores),
    target: { entrant: 'Nomad', ratio: 1.1, p99: true },
  };
  yield {
    work: 'Durable writes, 32 clients, one DC',
    entrants: entrantsOf(writesTo, stores),
    target: { entrant: 'Nomad', ratio: 2, p99: true },
  };
  if (!wants('three-dcs')) return;

  const three = await startWeft(stage, { dcs: 3 });
  const { leader } = await three.client.cluster();
  const follower = three.dcs.find(({ name }) => name !== leader);
  yield {
    work: 'Durable writes through a follower, three DCs on the one core',
    entrants: entrantsOf(writesTo, { 'Weft, three DCs': weftStore(three, follower), 'Weft, one DC': stores.Weft }),
  };
}
