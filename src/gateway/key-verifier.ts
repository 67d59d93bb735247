import { checkKey, type Identity, identityOfKey } from '../control/grants.js';
import type { Replica } from '../raft-view/replica.js';
import { API_KEY_PREFIX } from '../resources/api-key.js';
import { WeftError } from '../resources/errors.js';
import { sha256 } from '../runtime/secrets.js';
import { sharedCatchUp } from './shared-catch-up.js';

const WELL_FORMED = new RegExp(`^${API_KEY_PREFIX}[0-9a-f]{64}$`);

/** Checks API keys against the view. Nothing is remembered, so a revoked key fails as soon as the view has the news. */
export class KeyVerifier {
  readonly #catchUp: () => Promise<void>;

  constructor(private readonly replica: Pick<Replica, 'view' | 'catchUp'>) {
    this.#catchUp = sharedCatchUp(replica);
  }

  async verify(token: string): Promise<Identity> {
    if (!WELL_FORMED.test(token))
      throw new WeftError('unauthenticated', `the API key is not whole: it has 64 hex digits after ${API_KEY_PREFIX}`);
    const { view } = this.replica;
    view.requireSynced();
    const hash = sha256(token);
    let [key] = view.find('api-keys', 'hash', hash);
    if (!key) {
      if (!view.fresh)
        throw new WeftError('no_quorum', 'this appliance does not know the API key, and cannot reach a quorum to ask');
      // It may have been made a moment ago, through another DC.
      await this.#catchUp();
      [key] = view.find('api-keys', 'hash', hash);
    }
    if (!key) throw new WeftError('unauthenticated', 'the API key is not known here, or was revoked');
    const identity = identityOfKey(key.row);
    checkKey(view, identity);
    return identity;
  }
}
