import { Draft } from '../raft-view/draft.js';
import type { GroupCommit } from '../raft-view/group-commit.js';
import type { View } from '../raft-view/view.js';
import type { AgentConfig } from '../resources/config.js';
import { WeftError } from '../resources/errors.js';
import { formatSize } from '../resources/quantity.js';
import { recordId } from '../resources/stored.js';
import type { Keyring } from '../runtime/secrets.js';
import { applyBatch, authorizeRecords } from './apply.js';
import { type Answer, type Outcome, ownerOf, type policiesOf, type WriteRequest, withRevision } from './commands.js';
import { rollBack } from './functions.js';
import { authorize, knownAs } from './grants.js';
import { actOnHost } from './hosts.js';
import { once } from './idempotency.js';
import { dcOfBundle, issueJoinToken, join, joinFromBundle } from './joining.js';
import { hurried } from './lifecycle.js';
import type { Locks } from './locks.js';
import { actOn } from './microvm-admission.js';
import { authorizeModel } from './models.js';
import { checkPrecondition, deleteRecord, putRecord, requireRecord, store } from './records.js';
import { refuseWhileRestoring, restoreStep } from './restore.js';
import { discardStray } from './strays.js';
import { cancelTask } from './tasks.js';
import { recordUsage } from './usage.js';
import { recordUser } from './users.js';

export interface Admission {
  term: GroupCommit;
  locks: Locks;
  keyring: Keyring;
  config: AgentConfig;
  policyOf: ReturnType<typeof policiesOf>;
  quotaBytes: number;
  view: View;
}

function run(draft: Draft, { command, identity, pins }: WriteRequest, admission: Admission): Outcome {
  const { locks, config } = admission;
  const policy = admission.policyOf(identity, pins);
  switch (command.op) {
    case 'put':
      return putRecord(draft, command.plural, command, policy);
    case 'import-image': {
      const { project, name } = command;
      const labels = draft.get('images', recordId(command))?.row.labels ?? {};
      return putRecord(draft, 'images', { op: 'put', plural: 'images', project, name, spec: {}, labels }, policy);
    }
    case 'apply':
      return { status: 200, body: applyBatch(draft, command.records, command.together, policy) };
    case 'delete':
      return deleteRecord(draft, command.plural, command);
    case 'act': {
      const vm = requireRecord(draft, 'microvms', command).row;
      checkPrecondition(command, vm);
      return store(
        draft,
        'microvms',
        actOn(draft, hurried(vm, command.force && command.action !== 'start'), command.action),
        200,
        policy,
      );
    }
    case 'roll-back': {
      const { row } = requireRecord(draft, 'functions', command);
      checkPrecondition(command, row);
      return store(draft, 'functions', rollBack(draft, row, command.to), 200, policy);
    }
    case 'cancel-task': {
      const { row } = requireRecord(draft, 'tasks', command);
      checkPrecondition(command, row);
      return store(draft, 'tasks', cancelTask(draft, row), 200, policy);
    }
    case 'act-on-host': {
      const { row } = requireRecord(draft, 'hosts', command);
      checkPrecondition(command, row);
      return store(draft, 'hosts', actOnHost(row, command.action), 200, policy);
    }
    case 'restore':
      return { status: 200, body: { stage: restoreStep(draft, command, admission) } };
    case 'discard-stray':
      discardStray(draft, requireRecord(draft, 'hosts', command).id, command.id);
      return { status: 202 };
    case 'record-user':
      recordUser(draft, identity);
      return { status: 200, body: {} };
    case 'record-usage':
      recordUsage(draft, command.dc, command.batch, admission);
      return { status: 200 };
    case 'issue-join-token':
      return { status: 201, body: issueJoinToken(draft, command.name, command.ttlMs) };
    case 'join': {
      const dc = dcOfBundle(config, command.name, command.tokenHash);
      if (dc) joinFromBundle(draft, command.name, dc, command.keyHash, policy);
      else join(draft, command.name, command.tokenHash, command.keyHash);
      return { status: 200, body: {} };
    }
    case 'acquire':
      return locks.acquire(draft, command, command.ttl, identity.user);
    case 'renew':
    case 'release':
      return locks[command.op](draft, command, command.lease);
    default:
      throw new WeftError('unavailable', 'the leader runs an older release, which does not know this request');
  }
}

/** A refusal is an answer like any other, and changes nothing. */
function refusing(draft: Draft, work: (draft: Draft) => Outcome): Outcome {
  const attempt = new Draft(draft);
  try {
    const outcome = work(attempt);
    draft.absorb(attempt);
    return outcome;
  } catch (error) {
    if (!(error instanceof WeftError)) throw error;
    return { status: error.status, body: error.toProblem() };
  }
}

/** etcd's own limit would stop deletes too, and even elections. So this one comes well before it. */
function checkRoom({ command, identity, idempotency }: WriteRequest, { quotaBytes, view }: Admission): void {
  const frees =
    ['delete', 'release', 'cancel-task'].includes(command.op) || (command.op === 'act' && command.action === 'stop');
  // What frees something goes on for longer.
  if (idempotency && !identity.admin && view.bytesOf('replies', 'user', identity.user) > quotaBytes / (frees ? 4 : 8)) {
    throw new WeftError(
      'too_many_requests',
      `the answers kept for your idempotency keys exceed ${formatSize(Math.floor(quotaBytes / 8))}: wait until some expire`,
    );
  }
  if (
    !['put', 'apply', 'roll-back', 'import-image', 'acquire', 'record-user'].includes(command.op) ||
    view.bytes < quotaBytes
  )
    return;
  throw new WeftError(
    'store_full',
    `the cluster's store is full (${formatSize(quotaBytes)}): delete records, wait for the answers kept for idempotency keys to expire, or raise etcd.quota on every appliance`,
  );
}

/** Decides and commits one write, on the leader. */
export async function admit(
  admission: Admission,
  request: WriteRequest,
  signal: AbortSignal | undefined,
): Promise<Answer> {
  const decide = (draft: Draft): Outcome => {
    checkRoom(request, admission);
    return run(draft, request, admission);
  };
  const { value, revision } = await admission.term.submit(
    (batch) =>
      refusing(batch, (draft) => {
        authorize(draft, request.identity, request.need);
        if (request.command.op !== 'restore') refuseWhileRestoring(draft);
        // Here, and not only record by record, so that a repeat is authorized again.
        if (request.command.op === 'apply') authorizeRecords(draft, request.identity, request.command.records);
        if ('plural' in request.command && request.command.plural === 'models')
          authorizeModel(draft, request.identity, request.command);
        return once(draft, request, admission.keyring, () => refusing(draft, decide));
      }),
    signal,
    ownerOf(request),
    request.identity.user
      ? { user: request.identity.user, knownAs: knownAs(request.identity), requestId: request.requestId }
      : undefined,
  );
  return { ...withRevision(value, revision), revision };
}
