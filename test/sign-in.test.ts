// Signing in at issuers that differ from the dev issuer.

import { createHash } from 'node:crypto';
import { createServer } from 'node:http';
import { text } from 'node:stream/consumers';
import { UnsecuredJWT } from 'jose';
import { describe, expect, it } from 'vitest';
import { deviceLogin } from '../src/cli/oidc.js';
import { scopesToAsk } from '../src/console/data/session.js';
import { listen } from '../src/runtime/listen.js';
import { freshAddress, testScope } from './support/scope.js';

/** It insists on PKCE, says "pending" once with a 401 as dex long did, and has a clock that is a day ahead. */
async function startIssuer({ deviceFlow }) {
  const address = freshAddress();
  const issuer = `http://${address}:7456`;
  const token = new UnsecuredJWT().setAudience('weft').setExpirationTime('25h').encode();
  let challenge;
  let polls = 0;
  const answer = (path, form) => {
    if (path === '/device') {
      if (form.get('code_challenge_method') !== 'S256') return [400, { error: 'invalid_request' }];
      challenge = form.get('code_challenge');
      return [200, { device_code: 'd', user_code: 'ABCD', verification_uri: issuer, expires_in: 60, interval: 0.01 }];
    }
    if (path === '/token') {
      if (++polls === 1) return [401, { error: 'authorization_pending' }];
      const proof = createHash('sha256').update(form.get('code_verifier') ?? '');
      if (proof.digest('base64url') !== challenge) return [400, { error: 'invalid_grant' }];
      return [200, { access_token: token, token_type: 'bearer', expires_in: 3600 }];
    }
    const device = deviceFlow && { device_authorization_endpoint: `${issuer}/device` };
    return [200, { issuer, token_endpoint: `${issuer}/token`, ...device }];
  };
  const server = createServer(async (request, response) => {
    const [status, body] = answer(request.url, new URLSearchParams(await text(request)));
    response.writeHead(status, { 'content-type': 'application/json' }).end(JSON.stringify(body));
  });
  testScope().add(await listen(server, 'an issuer', { address, port: 7456 }));
  return { token, signIn: () => deviceLogin({ issuer, clientId: 'weft', audience: 'weft', scopes: [] }, () => {}) };
}

describe('weft login', () => {
  it('uses PKCE, waits through a 401, and counts the life of a token on its own clock', async () => {
    const { token, signIn } = await startIssuer({ deviceFlow: true });
    const login = await signIn();
    expect(login.token).toBe(token);
    expect(login.expiresAt).toBeLessThanOrEqual(Date.now() + 3_600_000);
  });

  it('says what to do about an issuer without the device flow', async () => {
    const { signIn } = await startIssuer({ deviceFlow: false });
    await expect(signIn()).rejects.toThrow('does not offer the device flow');
  });
});

it('has the console ask for a refresh token only where it can be revoked', () => {
  const scopes = ['openid', 'offline_access'];
  expect(scopesToAsk(scopes, { revocation_endpoint: 'https://issuer.invalid/revoke' })).toEqual(scopes);
  expect(scopesToAsk(scopes, {})).toEqual(['openid']);
});
