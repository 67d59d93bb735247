// Calls to an external model through the gateway, beside proxies that pass the same call to the same provider.
import assert from 'node:assert/strict';
import { fileURLToPath } from 'node:url';
import { Agent, request } from 'undici';
import { createKey, issueCertificate, publicKeyOf } from '../../dist/runtime/certificates.js';
import { ANSWER, addModel, ask, CHAT_PATH, chatLoad, checkAnswer, startNginx, startProvider, USAGE } from './chat.js';
import { fromConda, fromDebian } from './programs.js';
import { CORES, until } from './stage.js';
import { startWeft } from './weft.js';

const CONNECTIONS = 32;

async function startHaproxy(stage, { at, pem, provider, issuer }) {
  const key = stage.write('issuer.pem', issuer.publicKey.export({ type: 'spki', format: 'pem' }));
  const config = `
global
  nbthread 1
  maxconn 1000
defaults
  mode http
  timeout connect 5s
  timeout client 60s
  timeout server 60s
frontend gateway
  bind ${at} ssl crt ${pem} alpn http/1.1
  http-request set-var(txn.token) http_auth_bearer
  http-request set-var(txn.now) date()
  http-request deny status 401 unless { var(txn.token),jwt_header_query('$.alg') -m str RS256 }
  http-request deny status 401 unless { var(txn.token),jwt_payload_query('$.iss') -m str ${issuer.url} }
  http-request deny status 401 unless { var(txn.token),jwt_payload_query('$.aud') -m str weft }
  http-request deny status 401 unless { var(txn.token),jwt_payload_query('$.exp','int'),sub(txn.now) -m int gt 0 }
  http-request deny status 401 unless { var(txn.token),jwt_verify(RS256,"${key}") -m int 1 }
  http-request del-header authorization
  default_backend provider
backend provider
  http-reuse always
  server provider ${provider}
`;
  const haproxy = await fromDebian('haproxy', 'haproxy', 'usr/sbin/haproxy');
  stage.start('haproxy', [haproxy, '-db', '-f', stage.write('haproxy.cfg', config)]);
}

async function startTraefik(stage, { at, pem, provider }) {
  const routes = {
    http: {
      routers: { all: { rule: 'PathPrefix(`/`)', service: 'provider', tls: {} } },
      services: { provider: { loadBalancer: { servers: [{ url: `http://${provider}` }] } } },
    },
    tls: { stores: { default: { defaultCertificate: { certFile: pem, keyFile: pem } } } },
  };
  // In a file, because one in /etc would override flags.
  const settings = {
    global: { checkNewVersion: false, sendAnonymousUsage: false },
    entryPoints: { gateway: { address: at } },
    providers: { file: { filename: stage.write('traefik-routes.yaml', JSON.stringify(routes)) } },
  };
  const file = stage.write('traefik-settings.yaml', JSON.stringify(settings));
  stage.start('traefik', [await fromConda('traefik'), `--configFile=${file}`]);
}

function startNginxProxy(stage, { at, pem, provider }) {
  const http = `
    upstream provider { server ${provider}; keepalive ${CONNECTIONS}; keepalive_requests 1000000000; }
    server {
      listen ${at} ssl; ssl_protocols TLSv1.3; ssl_certificate ${pem}; ssl_certificate_key ${pem};
      location / {
        proxy_pass http://provider; proxy_http_version 1.1;
        proxy_set_header Connection ""; proxy_set_header Authorization "";
      }
    }`;
  return startNginx(stage, 'nginx', http);
}

const PEERS = [
  { name: 'HAProxy', start: startHaproxy, checksToken: true },
  { name: 'Traefik', start: startTraefik },
  { name: 'nginx', start: startNginxProxy },
];

/** The host and its guest are what the gateway calls, so they share the load's core. */
async function startFunction(stage, { client, ca, dcs: [{ origin }] }) {
  await client.hosts.put('bench', { spec: { az: 'a' } });
  const { token } = await client.hosts.createJoinToken('bench');
  const key = createKey();
  const dispatcher = new Agent({ connect: { ca } });
  stage.defer(() => dispatcher.destroy());
  const joined = await request(`${origin}/api/v1/hosts/bench/join`, {
    dispatcher,
    method: 'POST',
    headers: { authorization: `Bearer ${token}`, 'content-type': 'application/json' },
    body: JSON.stringify({ publicKey: publicKeyOf(key) }),
  });
  const tls = { ca, key, cert: (await joined.body.json()).certificate };
  const settings = stage.write('host.json', JSON.stringify({ address: stage.address(), origin, tls, answer: ANSWER }));
  const node = [process.execPath, ...(process.env.BENCH_NODE_ARGS?.split(' ') ?? [])];
  stage.start('host', [...node, fileURLToPath(new URL('function-host.js', import.meta.url)), settings], {
    core: CORES.load,
  });
  await until('the host', async () => (await client.hosts.get('bench')).status.phase === 'Ready');
  const spec = { image: 'busybox', flavor: 'tiny', port: 80, scale: { min: 1, max: 1, concurrency: 2 * CONNECTIONS } };
  await client.functions('acme').put('chat', { spec });
  await until('the function', async () => (await client.functions('acme').get('chat')).status.ready === 1);
  return `${origin}/fn/acme/chat${CHAT_PATH}`;
}

async function checkMetering([dc], answered) {
  const calls = await dc.metric('weft_model_calls_total{model="acme/small",outcome="ok"}');
  const tokens = await dc.metric('weft_model_tokens_total{model="acme/small",type="completion"}');
  // A call that wrk left at its end may have been answered too.
  const left = (await dc.metric('weft_model_calls_total{model="acme/small",outcome="aborted"}')) || 0;
  const metered = tokens / USAGE.completion_tokens;
  assert.ok(calls >= answered, `${answered} calls were answered, and ${calls} metered`);
  assert.ok(metered >= calls && metered <= calls + left, `${tokens} tokens were metered for ${calls} calls`);
}

export async function* contests(stage, wants) {
  const [provider, weft] = await Promise.all([startProvider(stage), startWeft(stage)]);
  const { ca, token, issuer, keys, dcs } = weft;
  const forged = token.replace(/.{8}$/, 'AAAAAAAA');
  const entrants = {};
  let answered = 0;
  const enter = async (name, url, checksToken) => {
    await until(name, () => checkAnswer(url, { ca, token }), 60_000);
    if (checksToken) assert.equal((await ask(url, { ca, token: forged })).status, 401, `${name} took a forged token`);
    entrants[name] = async (seconds) => {
      const result = await chatLoad(stage, url, token, { seconds, connections: CONNECTIONS });
      await checkAnswer(url, { ca, token });
      if (name === 'Weft') answered += result.requests;
      return result;
    };
  };

  await addModel(weft, 'acme', provider);
  await enter('Weft', dcs[0].origin + CHAT_PATH, true);
  for (const { name, start, checksToken } of PEERS.filter((peer) => wants(peer.name))) {
    const [address, key] = [stage.address(), createKey()];
    const cert = await issueCertificate(keys.agentsCa, { name, altNames: [address], publicKey: key });
    const at = `${address}:8443`;
    await start(stage, { at, pem: stage.write(`${name}.pem`, `${cert}\n${key}`), provider, issuer });
    await enter(name, `https://${at}${CHAT_PATH}`, checksToken);
  }
  if (wants('function')) await enter('Weft, to a warm function', await startFunction(stage, weft), true);
  yield {
    work: 'Calls to an external model',
    entrants,
    target: { entrant: 'HAProxy', ratio: 0.8 },
    check: () => checkMetering(dcs, answered),
  };
}
