import type { Draft } from '../raft-view/draft.js';
import type { GroupCommit } from '../raft-view/group-commit.js';
import type { Keyring } from '../runtime/secrets.js';
import { type Answer, type Outcome, type WriteRequest, withRevision } from './commands.js';
import { authorize } from './grants.js';
import { once } from './idempotency.js';
import { issueJoinToken, join } from './joining.js';
import { act } from './lifecycle.js';
import { checkPrecondition, deleteRecord, putRecord, requireRecord, store } from './records.js';
import { recordUser } from './users.js';

function run(draft: Draft, { command, identity }: WriteRequest): Outcome {
  switch (command.op) {
    case 'put':
      return putRecord(draft, command.plural, command);
    case 'delete':
      return deleteRecord(draft, command.plural, command);
    case 'act': {
      const vm = requireRecord(draft, 'microvms', command).row;
      checkPrecondition(command, vm);
      return store(draft, 'microvms', act(draft, vm, command.action), 200);
    }
    case 'record-user':
      recordUser(draft, identity);
      return { status: 200, body: {} };
    case 'issue-join-token':
      return { status: 201, body: issueJoinToken(draft, command.name, command.ttlMs) };
    case 'join':
      join(draft, command.name, command.tokenHash, command.keyHash);
      return { status: 200, body: {} };
  }
}

/** Decides and commits one write, on the leader. */
export async function admit(
  term: GroupCommit,
  request: WriteRequest,
  keyring: Keyring,
  signal: AbortSignal,
): Promise<Answer> {
  const { value, revision } = await term.submit((draft) => {
    authorize(draft, request.identity, request.need);
    return once(draft, request, keyring, (attempt) => run(attempt, request));
  }, signal);
  return { ...withRevision(value, revision), revision };
}
