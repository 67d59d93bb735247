import { createPublicKey, type KeyObject } from 'node:crypto';
import { decodeJwt, errors, type JWTPayload, type JWTVerifyGetKey, type JWTVerifyOptions, jwtVerify } from 'jose';
import type { Identity } from '../control/grants.js';
import type { Replica } from '../raft-view/replica.js';
import { API_KEY_PREFIX } from '../resources/api-key.js';
import type { AgentConfig } from '../resources/config.js';
import { messageOf, WeftError } from '../resources/errors.js';
import { DNS_LABEL } from '../resources/names.js';
import { HASHED_USER_NAME } from '../resources/user.js';
import { CLUSTER_ISSUER } from '../runtime/pki.js';
import { sha256 } from '../runtime/secrets.js';
import type { JwksCache } from './jwks-cache.js';
import { KeyVerifier } from './key-verifier.js';

const ASYMMETRIC = [
  'RS256',
  'RS384',
  'RS512',
  'PS256',
  'PS384',
  'PS512',
  'ES256',
  'ES384',
  'ES512',
  'EdDSA',
  'Ed25519',
];
const CLOCK_SKEW_SECONDS = 30;
/** A token is filed under the end of its signature: to hash all of it takes far longer than to compare it. */
const KEY_LENGTH = 32;
const MOST_CACHED_BYTES = 16 * 2 ** 20;

/** A subject that is a DNS label is its own user name. Others, such as dex's, get one made from a hash. */
function userName(issuer: string, subject: string): string {
  const plain = issuer !== CLUSTER_ISSUER && DNS_LABEL.test(subject) && !HASHED_USER_NAME.test(subject);
  return plain ? subject : `u-${sha256(JSON.stringify([issuer, subject])).slice(0, 20)}`;
}

interface Verified {
  identity: Identity;
  expiresAtMs: number;
  /** The issuer's keys that it was checked with. Undefined for a token of the cluster's own. */
  keys?: JWTVerifyGetKey;
}

/** Checks bearer tokens, which are JWTs or API keys, without calling anyone. It remembers the JWTs that passed. */
export class TokenVerifier {
  readonly #adminKey: KeyObject;
  readonly #apiKeys: KeyVerifier;
  readonly #passed = new Map<string, Verified & { token: string }>();
  #passedBytes = 0;

  constructor(
    private readonly oidc: AgentConfig['oidc'],
    private readonly jwks: JwksCache,
    adminPublicKey: string,
    replica: Replica,
  ) {
    this.#apiKeys = new KeyVerifier(replica);
    this.#adminKey = createPublicKey(adminPublicKey);
  }

  /** Who a JWT stands for, if it has passed before, has not expired, and its issuer's keys are unchanged and young enough. */
  known(token: string): Identity | undefined {
    const passed = this.#passed.get(token.slice(-KEY_LENGTH));
    const holds =
      passed?.token === token && passed.expiresAtMs > Date.now() && (!passed.keys || passed.keys === this.jwks.current);
    return holds ? passed.identity : undefined;
  }

  async verify(token: string): Promise<Identity> {
    if (token.startsWith(API_KEY_PREFIX)) return this.#apiKeys.verify(token);
    const known = this.known(token);
    if (known) return known;
    const verified = await this.#check(token).catch((error) => {
      if (error instanceof WeftError) throw error;
      const why = error instanceof errors.JWTExpired ? 'it has expired' : messageOf(error);
      throw new WeftError('unauthenticated', `the token is not valid: ${why}`);
    });
    this.#passedBytes += token.length;
    if (this.#passedBytes > MOST_CACHED_BYTES) {
      this.#passed.clear();
      this.#passedBytes = 0;
    }
    this.#passed.set(token.slice(-KEY_LENGTH), { ...verified, token });
    return verified.identity;
  }

  async #check(token: string): Promise<Verified> {
    const common = { algorithms: ASYMMETRIC, requiredClaims: ['exp', 'sub'], clockTolerance: CLOCK_SKEW_SECONDS };
    const { iss } = decodeJwt(token);
    if (iss === CLUSTER_ISSUER) {
      const { payload } = await jwtVerify(token, this.#adminKey, { ...common, issuer: iss, audience: CLUSTER_ISSUER });
      return this.#read(iss, payload, 'groups');
    }
    const { issuer, audience, groupsClaim } = this.oidc;
    // Checked first, so that another issuer's token does not use up the refetch.
    if (iss !== issuer) throw new Error(`its issuer is not ${issuer}`);
    const attempt = async (keys: JWTVerifyGetKey): Promise<Verified> => {
      const payload = await verifyWithAny(token, keys, { ...common, issuer, audience });
      return { ...this.#read(issuer, payload, groupsClaim), keys };
    };
    return attempt(this.jwks.current ?? (await this.jwks.refetch())).catch(async (error) => {
      if (error instanceof errors.JWKSNoMatchingKey) return attempt(await this.jwks.refetch());
      throw error;
    });
  }

  #read(issuer: string, payload: JWTPayload, groupsClaim: string): Verified {
    const { sub: subject, exp = 0, email, email_verified } = payload;
    if (typeof subject !== 'string' || subject === '' || subject.length > 1024)
      throw new Error('its "sub" claim is not usable');
    // The skew is for a token that is a little early. One that has expired is over.
    if (exp * 1000 <= Date.now()) throw new Error('it has expired');
    const groups = [payload[groupsClaim]].flat().filter((group) => typeof group === 'string');
    const identity = {
      user: userName(issuer, subject),
      issuer,
      subject,
      email: email_verified === true && typeof email === 'string' ? email : undefined,
      groups,
      admin: groups.some((group) => group === 'weft:admin' || this.oidc.adminGroups.includes(group)),
    };
    return { identity, expiresAtMs: exp * 1000 };
  }
}

/** A token without a `kid` may match several keys. */
async function verifyWithAny(token: string, keys: JWTVerifyGetKey, options: JWTVerifyOptions): Promise<JWTPayload> {
  try {
    return (await jwtVerify(token, keys, options)).payload;
  } catch (error) {
    if (!(error instanceof errors.JWKSMultipleMatchingKeys)) throw error;
    for await (const key of error) {
      const result = await jwtVerify(token, key, options).catch((failure) => {
        if (!(failure instanceof errors.JWSSignatureVerificationFailed)) throw failure;
      });
      if (result) return result.payload;
    }
    throw new errors.JWSSignatureVerificationFailed();
  }
}
