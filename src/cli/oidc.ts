// The CLI's side of OIDC: the device flow, refresh and revocation.
import * as openid from 'openid-client';
import { isTrustedUrl } from '../resources/config.js';
import { messageOf, WeftError } from '../resources/errors.js';
import { bearerAmong } from '../resources/issued-token.js';
import type { WellKnown } from '../resources/messages.js';
import type { Login } from './sign-in-store.js';

type Issuer = Pick<Login, 'issuer' | 'clientId' | 'audience'>;

function causeOf(error: unknown): string {
  if (error instanceof openid.ResponseBodyError) return error.error_description ?? error.error;
  return error instanceof Error && error.cause instanceof Error ? messageOf(error.cause) : messageOf(error);
}

async function discover({ issuer, clientId }: Issuer): Promise<openid.Configuration> {
  if (!isTrustedUrl(issuer)) throw new Error('it is not an https URL');
  const execute = issuer.startsWith('http:') ? [openid.allowInsecureRequests] : [];
  return openid.discovery(new URL(issuer), clientId, undefined, openid.None(), { execute, timeout: 10 });
}

function loginFrom(
  { issuer, clientId, audience }: Issuer,
  tokens: openid.TokenEndpointResponse,
  refreshToken?: string,
): Login {
  const { token, expiresAt } = bearerAmong(tokens, audience);
  // This machine's clock may be slow.
  const byOwnClock = Date.now() + 1000 * (tokens.expires_in ?? Number.POSITIVE_INFINITY);
  return {
    issuer,
    clientId,
    audience,
    token,
    expiresAt: Math.min(expiresAt, byOwnClock),
    refreshToken: tokens.refresh_token ?? refreshToken,
  };
}

export async function deviceLogin(cluster: WellKnown, show: (url: string, code: string) => void): Promise<Login> {
  try {
    const config = await discover(cluster);
    if (!config.serverMetadata().device_authorization_endpoint)
      throw new Error('it does not offer the device flow: turn that on there, or set WEFT_TOKEN');
    // The console is the same client. Once that must use PKCE, Keycloak asks for it in this flow too.
    const verifier = openid.randomPKCECodeVerifier();
    const device = await openid.initiateDeviceAuthorization(config, {
      scope: cluster.scopes.join(' '),
      code_challenge: await openid.calculatePKCECodeChallenge(verifier),
      code_challenge_method: 'S256',
    });
    show(device.verification_uri_complete ?? device.verification_uri, device.user_code);
    return loginFrom(cluster, await openid.pollDeviceAuthorizationGrant(config, device, { code_verifier: verifier }));
  } catch (error) {
    throw new WeftError('unauthenticated', `cannot sign in at ${cluster.issuer}: ${causeOf(error)}`);
  }
}

export async function refreshLogin(login: Login): Promise<Login> {
  try {
    if (!login.refreshToken) throw new Error('it gave no refresh token');
    return loginFrom(
      login,
      await openid.refreshTokenGrant(await discover(login), login.refreshToken),
      login.refreshToken,
    );
  } catch (error) {
    throw new WeftError(
      'unauthenticated',
      `your sign-in has expired, and ${login.issuer} did not renew it (${causeOf(error)}): run "weft login"`,
    );
  }
}

export async function revokeLogin(login: Login): Promise<void> {
  const config = await discover(login);
  if (login.refreshToken && config.serverMetadata().revocation_endpoint)
    await openid.tokenRevocation(config, login.refreshToken);
}
