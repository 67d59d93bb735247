import { createHmac } from 'node:crypto';
import { type Draft, UNCOMMITTED } from '../raft-view/draft.js';
import type { GroupCommit } from '../raft-view/group-commit.js';
import type { State } from '../raft-view/state.js';
import { WeftError } from '../resources/errors.js';
import { type Keyring, seal, sha256, unseal } from '../runtime/secrets.js';
import { type Outcome, type WriteRequest, withRevision } from './commands.js';

/** Keys that only someone who knows `secret` can make. */
function boundTo(secret: string, { current, keys }: Keyring): Keyring {
  const bound = Object.entries(keys).map(([id, key]) => [
    id,
    createHmac('sha256', key).update(secret).digest('base64'),
  ]);
  return { current, keys: Object.fromEntries(bound) };
}

/** Runs `work` once for each idempotency key. The answer is stored in the same transaction as what it changed. */
export function once(draft: Draft, request: WriteRequest, clusterKeys: Keyring, work: () => Outcome): Outcome {
  const { identity, idempotency, command } = request;
  if (!idempotency) return work();
  const id = sha256(JSON.stringify([identity.issuer, identity.subject, idempotency.key])).slice(0, 40);
  // With the key, which is not stored, so that the hash is no way to test guesses at a secret.
  const requestHash = sha256(JSON.stringify([idempotency.key, command])).slice(0, 40);
  // A backup holds these answers. Even with the cluster's keys, it must not give away an API key.
  const keyring =
    command.op === 'put' && command.plural === 'api-keys' ? boundTo(idempotency.key, clusterKeys) : clusterKeys;
  const first = draft.get('replies', id);
  if (first && Date.now() < first.row.expiresAt) {
    if (first.row.requestHash !== requestHash) {
      throw new WeftError('idempotency_key_reused', 'Idempotency-Key: this key was used for another request');
    }
    const outcome: Outcome = JSON.parse(unseal(keyring, first.row.outcome, id));
    return first.revision === UNCOMMITTED ? outcome : withRevision(outcome, first.revision);
  }
  const outcome = work();
  // A refusal is the first answer too: the repeat must not succeed because the state has moved on.
  // One for lack of room is not: it takes room, and is worth trying again.
  if (outcome.status >= 429) return outcome;
  draft.put('replies', id, {
    user: identity.user,
    requestHash,
    expiresAt: Date.now() + idempotency.keptMs,
    outcome: seal(keyring, JSON.stringify(outcome), id),
  });
  return outcome;
}

export async function expireReplies(state: State, term: GroupCommit, now = Date.now()): Promise<void> {
  const expired = (from: State, id: string): boolean => now > (from.get('replies', id)?.row.expiresAt ?? now);
  const ids = state.all('replies').flatMap(({ id, row }) => (now > row.expiresAt ? [id] : []));
  while (ids.length > 0) {
    const some = ids.splice(-256);
    await term.submit((draft) => {
      for (const id of some) if (expired(draft, id)) draft.delete('replies', id);
    });
  }
}
