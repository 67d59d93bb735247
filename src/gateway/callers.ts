import type { IncomingMessage } from 'node:http';
import type { Identity } from '../control/grants.js';
import { dcOfBundle, requireJoinToken, requirePinnedKey } from '../control/joining.js';
import { isRecorded } from '../control/users.js';
import { WeftError } from '../resources/errors.js';
import { parseSize } from '../resources/quantity.js';
import { keyHashOf } from '../runtime/certificates.js';
import { keyOfHostProof } from '../runtime/host-proof.js';
import { CLUSTER_ISSUER } from '../runtime/pki.js';
import { sha256 } from '../runtime/secrets.js';
import { pause } from '../runtime/waiting.js';
import type { Services } from './operation.js';

const RECORD_WAIT_MS = 500;

export const nobody: Identity = { user: '', issuer: '', subject: '', groups: [], admin: false };

/** Finds out who is calling. */
export class Callers {
  readonly #recording = new Set<string>();
  readonly #tokenLimit: number;

  constructor(private readonly services: Services) {
    this.#tokenLimit = parseSize(services.config.limits.token);
  }

  bearerToken(incoming: Pick<IncomingMessage, 'headers'>): string {
    const { authorization = '' } = incoming.headers;
    // A pattern over the whole token would take longer than the rest of its check.
    const token = /^Bearer /i.test(authorization) && authorization.slice('Bearer '.length).trimStart();
    if (!token || token.includes(' '))
      throw new WeftError(
        'unauthenticated',
        'send a token as "Authorization: Bearer TOKEN": an API key, or what "weft token" prints',
      );
    if (token.length > this.#tokenLimit) {
      throw new WeftError(
        'unauthenticated',
        `the token is larger than the limit of ${this.services.config.limits.token}`,
      );
    }
    return token;
  }

  async joiningHost(name: string, token: string): Promise<Identity> {
    const { view, replica } = this.services;
    // The token may have been made a moment ago, through another DC.
    await replica.catchUp();
    if (!dcOfBundle(this.services.config, name, sha256(token))) requireJoinToken(view, name, sha256(token));
    return { ...nobody, user: `host/${name}`, issuer: 'weft:join', subject: name };
  }

  async renewingHost(name: string, proof: string): Promise<Identity> {
    const { view, replica } = this.services;
    const keyHash = keyHashOf(await keyOfHostProof(name, proof));
    // The host may have been removed a moment ago, through another DC.
    await replica.catchUp();
    requirePinnedKey(view, name, keyHash);
    return { ...nobody, user: `host/${name}`, issuer: 'weft:host-key', subject: name };
  }

  /** Whether this is a user's first sign-in, and it can be recorded now. */
  isNew(identity: Identity): boolean {
    const { view } = this.services;
    if (identity.issuer === CLUSTER_ISSUER || identity.apiKey || isRecorded(view, identity)) return false;
    return view.fresh && !this.#recording.has(identity.user);
  }

  /** For an identity that `isNew`. A request never fails, or waits long, because its user cannot be recorded. */
  async record(identity: Identity): Promise<void> {
    const { write } = this.services;
    const done = write({ identity, need: { access: 'signed-in' }, command: { op: 'record-user' } })
      .catch(() => pause(5000))
      .finally(() => this.#recording.delete(identity.user));
    this.#recording.add(identity.user);
    await Promise.race([done, pause(RECORD_WAIT_MS)]);
  }
}
