// Real `weft agent` processes with their etcd and NATS, and an issuer that signs as dex does.
import { generateKeyPairSync } from 'node:crypto';
import { readFileSync } from 'node:fs';
import { createServer } from 'node:http';
import { join } from 'node:path';
import { SignJWT } from 'jose';
import { WeftClient } from '../../dist/client/index.js';
import { packageFile } from '../../dist/runtime/files.js';
import { listen } from '../../dist/runtime/listen.js';
import { loadOrCreateClusterKeys, sharedPkiFiles } from '../../dist/runtime/pki.js';
import { until } from './stage.js';

async function startIssuer(stage) {
  const endpoint = { address: stage.address(), port: 7457 };
  const url = `http://${endpoint.address}:${endpoint.port}`;
  const { privateKey, publicKey } = generateKeyPairSync('rsa', { modulusLength: 2048 });
  const keys = [{ ...publicKey.export({ format: 'jwk' }), kid: 'bench' }];
  const answer = (path) => (path === '/keys' ? { keys } : { issuer: url, jwks_uri: `${url}/keys` });
  const server = createServer((request, response) => response.end(JSON.stringify(answer(request.url))));
  stage.add(await listen(server, 'the issuer', endpoint));
  const sign = (sub, ...groups) =>
    new SignJWT({ iss: url, aud: 'weft', sub, groups })
      .setProtectedHeader({ alg: 'RS256', kid: 'bench' })
      .setExpirationTime('12h')
      .sign(privateKey);
  return { url, publicKey, sign };
}

/**
 * A cluster with the project `acme` and the flavor `tiny`. `token` is a member's, and `client` an admin's.
 * BENCH_NODE_ARGS, such as `--cpu-prof --cpu-prof-dir=DIR`, goes to each agent's Node.
 */
export async function startWeft(stage, { dcs: count = 1, settings, core } = {}) {
  const issuer = await startIssuer(stage);
  const members = ['a', 'b', 'c'].slice(0, count).map((name) => ({ name, address: stage.address() }));
  const folder = `weft-${members[0].address}`;
  const keys = await loadOrCreateClusterKeys(join(stage.dir, `${folder}.json`));
  for (const [file, text] of Object.entries(sharedPkiFiles(keys))) stage.write(`${folder}/pki/${file}`, text);
  const node = [process.execPath, ...(process.env.BENCH_NODE_ARGS?.split(' ') ?? [])];

  const dcs = members.map(({ name, address }) => {
    const config = {
      dc: name,
      dcs: members,
      dataDir: name,
      pkiDir: 'pki',
      ports: { dns: 7053 },
      oidc: { issuer: issuer.url },
    };
    const file = stage.write(`${folder}/${name}.yaml`, JSON.stringify({ ...config, ...settings }));
    const dir = join(stage.dir, folder, name);
    const start = () =>
      stage.start(`${folder}-${name}`, [...node, packageFile('bin/weft.js'), 'agent', '--config', file], { core });
    const dc = {
      name,
      address,
      dir,
      origin: `https://${address}:7443`,
      agent: start(),
      async restart() {
        await dc.agent.stop();
        dc.agent = start();
      },
      log: () => readFileSync(join(stage.dir, `${folder}-${name}.log`), 'utf8'),
      pids: () => [
        dc.agent.pid,
        ...['etcd', 'nats'].map((each) => Number(readFileSync(join(dir, `${each}.pid`), 'utf8'))),
      ],
      /** `series` is a metric's name, with its labels if it has any. */
      async metric(series) {
        const lines = (await (await fetch(`http://${address}:7490/metrics`)).text()).split('\n');
        return Number(
          lines
            .find((line) => line.startsWith(`${series} `))
            ?.split(' ')
            .at(-1),
        );
      },
    };
    return dc;
  });

  const ca = keys.agentsCa.cert;
  const adminToken = await issuer.sign('root', 'weft:admin');
  const client = new WeftClient({ servers: dcs.map(({ origin }) => origin), ca, token: adminToken });
  stage.defer(() => client.close());
  await until('Weft', async () => {
    const cluster = await client.cluster();
    return cluster.leader && cluster.members.every(({ healthy }) => healthy);
  });
  await client.projects.put('acme', { spec: {} });
  await client.flavors.put('tiny', { spec: { vcpu: 1, ram: '128Mi' } });
  return { dcs, keys, ca, issuer, client, adminToken, token: await issuer.sign('ana', 'weft:project:acme:member') };
}
