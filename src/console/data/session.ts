// Signs in by OIDC's code flow with PKCE. Tokens stay in this tab's sessionStorage, and go with it.

import * as openid from 'openid-client';
import { z } from 'zod';
import { messageOf, WeftError } from '../../resources/errors.js';
import { bearerAmong } from '../../resources/issued-token.js';
import type { WellKnown } from '../../resources/messages.js';

const KEYS = { login: 'weft.login.v1', attempt: 'weft.attempt.v1' };
const RENEW_BEFORE_MS = 30_000;

const loginSchema = z.object({
  token: z.string(),
  expiresAt: z.number().optional(),
  refreshToken: z.string().optional(),
});
const attemptSchema = z.object({ verifier: z.string(), state: z.string(), nonce: z.string(), page: z.string() });

type Login = z.output<typeof loginSchema>;

function stored<Value>(key: string, schema: z.ZodType<Value>): Value | undefined {
  try {
    return schema.parse(JSON.parse(sessionStorage.getItem(key) ?? ''));
  } catch {
    return undefined;
  }
}

function causeOf(error: unknown): string {
  if (error instanceof openid.ResponseBodyError || error instanceof openid.AuthorizationResponseError)
    return error.error_description ?? error.error;
  // A browser does not say which of the two it is.
  if (error instanceof TypeError) return `it does not answer, or does not allow the origin ${location.origin}`;
  return messageOf(error);
}

/**
 * A tab asks for a refresh token only if signing out can revoke it. dex cannot, and it keeps one for each user and
 * client: the console's would end that user's sign-in with the CLI.
 */
export function scopesToAsk(scopes: readonly string[], issuer: { revocation_endpoint?: string }): string[] {
  return scopes.filter((scope) => scope !== 'offline_access' || issuer.revocation_endpoint !== undefined);
}

export class Session {
  #login = stored(KEYS.login, loginSchema);
  #renewing: Promise<void> | undefined;

  /** `onChange` is told when it begins or ends, and why it ended if the user did not ask for that. */
  constructor(
    readonly cluster: WellKnown,
    private readonly onChange: (notice?: string) => void,
  ) {}

  get signedIn(): boolean {
    return this.#login !== undefined;
  }

  /** Leaves the page, for the issuer's. */
  async begin(): Promise<void> {
    const [verifier, state, nonce] = [openid.randomPKCECodeVerifier(), openid.randomState(), openid.randomNonce()];
    const url = await this.#atIssuer(async (issuer) =>
      openid.buildAuthorizationUrl(issuer, {
        redirect_uri: `${location.origin}/`,
        scope: scopesToAsk(this.cluster.scopes, issuer.serverMetadata()).join(' '),
        code_challenge: await openid.calculatePKCECodeChallenge(verifier),
        code_challenge_method: 'S256',
        state,
        nonce,
      }),
    );
    sessionStorage.setItem(KEYS.attempt, JSON.stringify({ verifier, state, nonce, page: location.hash }));
    location.assign(url);
  }

  /** Does nothing unless the issuer has just sent the browser back. */
  async finish(): Promise<void> {
    const url = new URL(location.href);
    if (!url.searchParams.has('state')) return;
    const attempt = stored(KEYS.attempt, attemptSchema);
    sessionStorage.removeItem(KEYS.attempt);
    history.replaceState(null, '', `/${attempt?.page ?? ''}`);
    if (!attempt) throw new WeftError('unauthenticated', 'that sign-in was not begun in this tab: try again');
    const checks = { pkceCodeVerifier: attempt.verifier, expectedState: attempt.state, expectedNonce: attempt.nonce };
    await this.#atIssuer(async (issuer) => this.#take(await openid.authorizationCodeGrant(issuer, url, checks)));
  }

  /** For an API key, or the cluster's own token while the issuer is away. */
  adopt(token: string): void {
    this.#keep({ token });
    this.onChange();
  }

  async token(): Promise<string> {
    const { expiresAt = Number.POSITIVE_INFINITY, refreshToken } = this.#login ?? {};
    if (refreshToken && expiresAt - Date.now() < RENEW_BEFORE_MS) {
      // An issuer may take a second use of one refresh token for theft.
      this.#renewing ??= this.#renew(refreshToken).finally(() => {
        this.#renewing = undefined;
      });
      if (expiresAt <= Date.now() + 1000) await this.#renewing;
    }
    if (!this.#login) throw new WeftError('unauthenticated', 'you are signed out');
    return this.#login.token;
  }

  end(notice?: string): void {
    const login = this.#login;
    if (!login) return;
    this.#keep(undefined);
    this.onChange(notice);
    const { refreshToken } = login;
    if (refreshToken) this.#atIssuer((issuer) => openid.tokenRevocation(issuer, refreshToken)).catch(() => {});
  }

  /** If it fails, the old token is used for as long as the gateway takes it. */
  async #renew(refreshToken: string): Promise<void> {
    await this.#atIssuer(async (issuer) => {
      const tokens = await openid.refreshTokenGrant(issuer, refreshToken);
      if (this.#login?.refreshToken === refreshToken) this.#take(tokens, refreshToken);
    }).catch(() => {});
  }

  #take(tokens: openid.TokenEndpointResponse, refreshToken?: string): void {
    const { token, expiresAt } = bearerAmong(tokens, this.cluster.audience);
    // This machine's clock may be slow.
    const byOwnClock = Date.now() + 1000 * (tokens.expires_in ?? Number.POSITIVE_INFINITY);
    this.#keep({
      token,
      expiresAt: Math.min(expiresAt, byOwnClock),
      refreshToken: tokens.refresh_token ?? refreshToken,
    });
  }

  #keep(login: Login | undefined): void {
    this.#login = login;
    if (login) sessionStorage.setItem(KEYS.login, JSON.stringify(login));
    else sessionStorage.removeItem(KEYS.login);
  }

  async #atIssuer<Result>(work: (issuer: openid.Configuration) => Promise<Result>): Promise<Result> {
    const { issuer, clientId } = this.cluster;
    // An agent takes plain HTTP only for an issuer on loopback.
    const execute = issuer.startsWith('http:') ? [openid.allowInsecureRequests] : [];
    try {
      return await work(await openid.discovery(new URL(issuer), clientId, {}, openid.None(), { execute, timeout: 10 }));
    } catch (error) {
      throw new WeftError('unauthenticated', `cannot sign in at ${issuer}: ${causeOf(error)}`);
    }
  }
}
