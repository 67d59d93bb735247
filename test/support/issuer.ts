import { generateKeyPairSync, randomUUID } from 'node:crypto';
import { createServer } from 'node:http';
import { createServer as createTlsServer } from 'node:https';
import { SignJWT } from 'jose';
import { listen } from '../../src/runtime/listen.js';

export function newKey() {
  const { privateKey, publicKey } = generateKeyPairSync('ec', { namedCurve: 'P-256' });
  const kid = randomUUID();
  return { kid, privateKey, jwk: { ...publicKey.export({ format: 'jwk' }), kid } };
}

/** Discovery, a key set that a test can rotate and take away, and a device flow that confirms itself as `signsIn`. */
export async function startIssuer(scope, address, tls?) {
  const url = `${tls ? 'https' : 'http'}://${address}:7457`;
  const issuer = {
    url,
    keys: [newKey()],
    down: false,
    keyFetches: 0,
    /** The key set is read, and then held back until this settles. */
    delay: undefined,
    discovery: {
      issuer: url,
      jwks_uri: `${url}/keys`,
      device_authorization_endpoint: `${url}/device`,
      token_endpoint: `${url}/token`,
    },
    signsIn: {},
    sign(claims = {}, key = issuer.keys.at(-1), header = {}) {
      return new SignJWT({ iss: url, aud: 'weft', sub: 'ana', exp: Math.floor(Date.now() / 1000) + 3600, ...claims })
        .setProtectedHeader({ alg: 'ES256', kid: key.kid, ...header })
        .sign(key.privateKey);
    },
  };
  const answers = {
    '/keys': () => ({ keys: issuer.keys.map(({ jwk }) => jwk) }),
    '/device': () => ({ device_code: 'device', user_code: 'CODE', verification_uri: url, expires_in: 60, interval: 1 }),
    '/token': async () => ({ token_type: 'bearer', access_token: await issuer.sign(issuer.signsIn) }),
  };
  const server = (tls ? createTlsServer(tls) : createServer()).on('request', async (request, response) => {
    if (issuer.down) return void response.writeHead(502).end();
    if (request.url === '/keys') issuer.keyFetches++;
    const body = JSON.stringify((await answers[request.url]?.()) ?? issuer.discovery);
    if (request.url === '/keys') await issuer.delay;
    response.setHeader('content-type', 'application/json').end(body);
  });
  scope.add(await listen(server, 'the test issuer', { address, port: 7457 }));
  return issuer;
}
