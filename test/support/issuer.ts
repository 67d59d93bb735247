import { generateKeyPairSync, randomUUID } from 'node:crypto';
import { createServer } from 'node:http';
import { SignJWT } from 'jose';
import { listen } from '../../src/runtime/listen.js';

export function newKey() {
  const { privateKey, publicKey } = generateKeyPairSync('ec', { namedCurve: 'P-256' });
  const kid = randomUUID();
  return { kid, privateKey, jwk: { ...publicKey.export({ format: 'jwk' }), kid } };
}

/** Discovery and a key set that a test can rotate and take away. */
export async function startIssuer(scope, address) {
  const url = `http://${address}:7457`;
  const issuer = {
    url,
    keys: [newKey()],
    down: false,
    keyFetches: 0,
    discovery: { issuer: url, jwks_uri: `${url}/keys` },
    sign(claims = {}, key = issuer.keys.at(-1), header = {}) {
      return new SignJWT({ iss: url, aud: 'weft', sub: 'ana', exp: Math.floor(Date.now() / 1000) + 3600, ...claims })
        .setProtectedHeader({ alg: 'ES256', kid: key.kid, ...header })
        .sign(key.privateKey);
    },
  };
  const server = createServer((request, response) => {
    if (issuer.down) return void response.writeHead(502).end();
    if (request.url === '/keys') issuer.keyFetches++;
    response.end(
      JSON.stringify(request.url === '/keys' ? { keys: issuer.keys.map(({ jwk }) => jwk) } : issuer.discovery),
    );
  });
  scope.add(await listen(server, 'the test issuer', { address, port: 7457 }));
  return issuer;
}
