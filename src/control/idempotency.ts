import { Draft, UNCOMMITTED } from '../raft-view/draft.js';
import type { GroupCommit } from '../raft-view/group-commit.js';
import type { State } from '../raft-view/state.js';
import { WeftError } from '../resources/errors.js';
import { type Keyring, seal, sha256, unseal } from '../runtime/secrets.js';
import { type Outcome, type WriteRequest, withRevision } from './commands.js';

const KEPT_MS = 24 * 3_600_000;

/** Runs `work` once for each idempotency key. The answer is stored in the same transaction as what it changed. */
export function once(draft: Draft, request: WriteRequest, keyring: Keyring, work: (draft: Draft) => Outcome): Outcome {
  const { identity, idempotencyKey, command } = request;
  if (idempotencyKey === undefined) return work(draft);
  const id = sha256(JSON.stringify([identity.issuer, identity.subject, idempotencyKey])).slice(0, 40);
  const requestHash = sha256(JSON.stringify(command)).slice(0, 40);
  const first = draft.get('replies', id);
  if (first && Date.now() - first.row.at < KEPT_MS) {
    if (first.row.requestHash !== requestHash) {
      throw new WeftError('idempotency_key_reused', 'Idempotency-Key: this key was used for another request');
    }
    const outcome: Outcome = JSON.parse(unseal(keyring, first.row.outcome, id));
    return first.revision === UNCOMMITTED ? outcome : withRevision(outcome, first.revision);
  }
  const attempt = new Draft(draft);
  let outcome: Outcome;
  try {
    outcome = work(attempt);
    draft.absorb(attempt);
  } catch (error) {
    // A refusal is the first answer too: the repeat must not succeed because the state has moved on.
    if (!(error instanceof WeftError) || error.status >= 500) throw error;
    outcome = { status: error.status, body: error.toProblem() };
  }
  draft.put('replies', id, { requestHash, at: Date.now(), outcome: seal(keyring, JSON.stringify(outcome), id) });
  return outcome;
}

export async function expireReplies(state: State, term: GroupCommit, now = Date.now()): Promise<void> {
  const expired = (from: State, id: string): boolean => now - (from.get('replies', id)?.row.at ?? now) >= KEPT_MS;
  const ids = state.all('replies').flatMap(({ id }) => (expired(state, id) ? [id] : []));
  while (ids.length > 0) {
    const some = ids.splice(-256);
    await term.submit((draft) => {
      for (const id of some) if (expired(draft, id)) draft.delete('replies', id);
    });
  }
}
