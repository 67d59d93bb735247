import { randomBytes } from 'node:crypto';
import type { Draft } from '../raft-view/draft.js';
import type { GroupCommit } from '../raft-view/group-commit.js';
import type { Entry, State } from '../raft-view/state.js';
import { WeftError } from '../resources/errors.js';
import { parseDuration } from '../resources/quantity.js';
import { recordId, type StoredLock } from '../resources/stored.js';
import { sha256 } from '../runtime/secrets.js';
import { COMMIT_REVISION, type Outcome, type Target } from './commands.js';
import { requireProject } from './grants.js';
import { Tenures } from './tenures.js';

/** Lock leases, for one term of office. A lock's fencing token is the revision at which it was acquired. */
export class Locks {
  readonly #tenures = new Tenures();

  acquire(draft: Draft, target: Target, ttl: string, holder: string): Outcome {
    requireProject(draft, target.project);
    const held = this.#held(draft, recordId(target));
    if (held) throw new WeftError('lock_held', `lock ${held.id} is held by ${held.row.holder}`);
    const lease = randomBytes(18).toString('base64url');
    const { project, name } = target;
    draft.put('locks', recordId(target), {
      project,
      name,
      holder,
      ttl,
      leaseHash: sha256(lease),
      acquiredAt: new Date().toISOString(),
    });
    this.#tenures.renew(sha256(lease));
    return { status: 200, body: { lease, fencingToken: COMMIT_REVISION, ttl } };
  }

  /** Writes nothing. The answer still waits for the batch's guard, so a deposed leader renews nothing. */
  renew(draft: Draft, target: Target, lease: string): Outcome {
    const { row, revision } = this.#require(draft, target, lease);
    this.#tenures.renew(row.leaseHash);
    return { status: 200, body: { lease, fencingToken: String(revision), ttl: row.ttl } };
  }

  release(draft: Draft, target: Target, lease: string): Outcome {
    draft.delete('locks', this.#require(draft, target, lease).id);
    return { status: 200, body: {} };
  }

  /** Deletes the locks whose leases have lapsed, so that the next leader does not start them afresh. */
  async expire(state: State, term: GroupCommit): Promise<void> {
    const locks = state.all('locks');
    this.#tenures.keepOnly(new Set(locks.map(({ row }) => row.leaseHash)));
    const drop = (id: string): Promise<void> =>
      term.reconcile((draft) => {
        if (!this.#held(draft, id)) draft.delete('locks', id);
      });
    await Promise.all(locks.filter(({ id }) => !this.#held(state, id)).map(({ id }) => drop(id)));
  }

  #held(state: State, id: string): Entry<StoredLock> | undefined {
    const lock = state.get('locks', id);
    return lock && !this.#tenures.hasLapsed(lock.row.leaseHash, parseDuration(lock.row.ttl)) ? lock : undefined;
  }

  #require(state: State, target: Target, lease: string): Entry<StoredLock> {
    requireProject(state, target.project);
    const held = this.#held(state, recordId(target));
    if (held?.row.leaseHash === sha256(lease)) return held;
    throw new WeftError(
      'lease_lost',
      `this lease does not hold lock ${recordId(target)}: it has run out, or was released`,
    );
  }
}
