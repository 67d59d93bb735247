import { decodeJwt } from 'jose';

/** The token to send to a gateway. Some issuers' access tokens are opaque, and then it is the ID token. */
export function bearerAmong(
  tokens: { access_token?: string; id_token?: string },
  audience: string,
): { token: string; expiresAt: number } {
  for (const token of [tokens.access_token, tokens.id_token]) {
    const claims = token?.startsWith('ey') && token.split('.').length === 3 ? decodeJwt(token) : undefined;
    if (token && claims?.exp && [claims.aud].flat().includes(audience)) return { token, expiresAt: claims.exp * 1000 };
  }
  throw new Error(`it gave no JWT with the audience ${audience}`);
}
